//! The flags of `serve` and `worker`, and the settings that they stand for.

use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use collsynth_model::{Fabric, MAX_RANKS, parse_size};
use collsynth_server::{Engine, Limits, Reloaded, Tls, Tokens};
use collsynth_topology::{ClusterNetwork, load_network, parse_ratio};
use humantime::parse_duration;

use crate::parse::parse_time_limit;
use collsynth_client::DEFAULT_ADDRESS;

pub const CHILD_COMMAND: &str = "solver-process";

const MAX_SLOTS: i64 = 1024;

#[derive(clap::Args)]
pub struct ServeArguments {
    /// Port 0 takes a free one
    #[arg(long, env = "COLLSYNTH_LISTEN", value_name = "HOST:PORT", default_value = DEFAULT_ADDRESS)]
    pub listen: String,
    /// A Postgres database. Without it, the server runs a private one. Give a password through the
    /// variable, PGPASSWORD or ~/.pgpass, since others can read a command line
    #[arg(long, env = "COLLSYNTH_DATABASE_URL", hide_env_values = true, value_name = "URL")]
    pub database_url: Option<String>,
    /// Where the private Postgres keeps its data [default: ~/.local/share/collsynth, or
    /// /var/lib/collsynth for root]
    #[arg(long, env = "COLLSYNTH_DATA_DIR", value_name = "DIR", conflicts_with = "database_url")]
    pub data_dir: Option<PathBuf>,
    /// The syntheses of each stage that this process runs at once. 0 leaves all to `collsynth worker`
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = slots())]
    pub workers: u16,
    /// How long an entry or a replaced plan is kept after its last use
    #[arg(long, value_name = "TIME", default_value = "30d", value_parser = parse_duration)]
    retention: Duration,
    #[command(flatten)]
    pub solver: SolverArguments,
    #[command(flatten)]
    network: NetworkArguments,
    #[command(flatten)]
    limits: LimitArguments,
    #[command(flatten)]
    access: AccessArguments,
}

#[derive(clap::Args)]
pub struct WorkerArguments {
    /// The Postgres database of the servers. Give a password through the variable, PGPASSWORD or
    /// ~/.pgpass, since others can read a command line
    #[arg(long, env = "COLLSYNTH_DATABASE_URL", hide_env_values = true, value_name = "URL")]
    pub database_url: String,
    /// Answer the probes /healthz and /readyz here, over plain HTTP
    #[arg(long, value_name = "HOST:PORT")]
    pub listen: Option<String>,
    /// First plans to work on at once, and as many again for requests of up to 128 GPUs
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = slots())]
    pub quick_slots: u16,
    /// Searches for better plans to run at once
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = slots())]
    pub deep_slots: u16,
    #[command(flatten)]
    pub solver: SolverArguments,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
pub struct SolverArguments {
    /// The memory that one synthesis may take
    #[arg(long, value_name = "SIZE", default_value = "16G", value_parser = parse_size)]
    solver_memory: u64,
    /// The time that a first plan may take
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_time_limit)]
    quick_timeout: Duration,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
struct LimitArguments {
    /// The most GPUs in a request
    #[arg(long, value_name = "N", default_value_t = MAX_RANKS)]
    max_ranks: usize,
    /// The longest search that a request may ask for
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = parse_time_limit)]
    max_budget: Duration,
    /// The most requests that each stage may have queued or running
    #[arg(long, value_name = "N", default_value = "10000")]
    max_queued: NonZeroU32,
    /// The most calls a second for each token or, without tokens, each local user or other address
    #[arg(long, value_name = "N", default_value = "50000")]
    max_rate: NonZeroU32,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The network that jobs are priced on")]
struct NetworkArguments {
    /// One switch, rails, or Slurm's topology.conf or topology.yaml. FILE:NAME takes one of the
    /// latter's topologies
    #[arg(long, env = "COLLSYNTH_NETWORK", value_name = "flat|rails|FILE", default_value = "flat")]
    network: String,
    /// Of the leaf switches, such as 2:1; further ratios are for the levels above
    #[arg(long, value_name = "RATIO", value_delimiter = ',', value_parser = parse_ratio)]
    oversubscription: Vec<f64>,
    /// Its kind, which sets the cost of a message [default: what the agents find]
    #[arg(long, value_name = "infiniband|roce|efa|slingshot|tcp")]
    fabric: Option<Fabric>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Access")]
struct AccessArguments {
    /// Who may call: lines of `ROLE TOKEN [NAME]`, where ROLE is agent, scheduler or operator, and
    /// an agent's NAME lists its nodes
    #[arg(long, env = "COLLSYNTH_TOKENS", value_name = "FILE")]
    tokens: Option<PathBuf>,
    /// The server's certificate chain, as PEM
    #[arg(long, env = "COLLSYNTH_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, as PEM
    #[arg(long, env = "COLLSYNTH_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Listen beyond loopback without TLS or without tokens
    #[arg(long)]
    insecure: bool,
}

fn slots() -> clap::builder::RangedI64ValueParser<u16> {
    clap::value_parser!(u16).range(..=MAX_SLOTS)
}

impl ServeArguments {
    pub fn server_config(&self, address: SocketAddr) -> anyhow::Result<collsynth_server::Config> {
        let AccessArguments { tokens, tls_cert, tls_key, insecure } = &self.access;
        let is_guarded = tokens.is_some() && tls_cert.is_some();
        if !(address.ip().is_loopback() || is_guarded || *insecure) {
            bail!(
                "other machines can reach {address}: give --tls-cert, --tls-key and --tokens, \
                 or else --insecure"
            );
        }
        let tokens = tokens
            .clone()
            .map(|path| Reloaded::new(vec![path], |texts| Ok(texts[0].parse::<Tokens>()?)));
        let tls = tls_cert.clone().zip(tls_key.clone()).map(|(certificates, key)| {
            Reloaded::new(vec![certificates, key], |texts| {
                Tls::new(texts[0].as_bytes(), texts[1].as_bytes())
            })
        });
        let NetworkArguments { network, oversubscription, fabric } = &self.network;
        let (shape, oversubscription) = (load_network(network)?, oversubscription.clone());
        let network = ClusterNetwork { shape, oversubscription, fabric: *fabric };
        network.check()?;
        Ok(collsynth_server::Config {
            network,
            engine: Engine {
                pricer: collsynth_worker::PRICER,
                check: |request| collsynth_solve::check(request).map_err(|error| error.to_string()),
            },
            limits: Limits {
                ranks: self.limits.max_ranks,
                budget: self.limits.max_budget,
                queued: self.limits.max_queued.get(),
                calls_per_second: self.limits.max_rate,
            },
            retention: self.retention,
            tokens: tokens.transpose()?,
            tls: tls.transpose()?,
        })
    }
}

impl SolverArguments {
    pub fn worker_config(&self, quick_slots: u16, deep_slots: u16) -> collsynth_worker::Config {
        let child = || {
            // This very program, even after an upgrade has replaced its file.
            let mut command = tokio::process::Command::new("/proc/self/exe");
            command.arg0("collsynth").arg(CHILD_COMMAND);
            command
        };
        collsynth_worker::Config {
            quick_slots: quick_slots.into(),
            deep_slots: deep_slots.into(),
            memory_cap: self.solver_memory,
            quick_timeout: self.quick_timeout,
            child: Box::new(child),
        }
    }
}

pub fn resolve(listen: &str) -> anyhow::Result<SocketAddr> {
    let first = listen.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    first.with_context(|| {
        format!("--listen takes HOST:PORT, such as {DEFAULT_ADDRESS}, not `{listen}`")
    })
}

pub fn usual_data_dir() -> anyhow::Result<PathBuf> {
    let shared = match std::env::var_os("XDG_DATA_HOME").filter(|folder| !folder.is_empty()) {
        Some(folder) => folder.into(),
        None if nix::unistd::geteuid().is_root() => PathBuf::from("/var/lib"),
        None => std::env::home_dir().context("give --data-dir")?.join(".local/share"),
    };
    Ok(shared.join("collsynth"))
}
