//! The service, with real processes and a real Postgres.

mod access;
mod cache;
mod crashes;
mod faulty_nodes;
mod files;
mod jobs;
#[path = "../../../tests/needs.rs"]
mod needs;
mod observe;
mod outages;
mod postgres;
mod proxy;
mod queue;
mod racks;
mod recovery;
mod reports;
mod stale;
mod stored;
mod support;
mod teams;
