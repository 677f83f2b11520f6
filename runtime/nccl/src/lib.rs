//! The library that answers to NCCL's names inside a job. `docs/library.md` says how it behaves.
//!
//! A call comes in through [`exports`], waits in [`group`] until its group ends, and then takes the
//! route that its [`comm`] has for its class. The first call of a class makes the ranks [`decide`]
//! on that route together, in a [`meeting`]. Across nodes they meet through a [`hub`], and their
//! plans send over [`wires`]. Where the node has an [`agent`], a server gives plans and gets news, and
//! a [`ban`] can end a route.
//!
//! Every route is chosen from what all ranks know. One that differed between two would hang them.

mod agent;
mod ban;
mod call;
mod chain;
mod comm;
mod decide;
mod exports;
mod group;
mod hub;
mod lockstep;
mod meeting;
mod process;
mod real;
mod report;
mod roll_call;
mod wires;
