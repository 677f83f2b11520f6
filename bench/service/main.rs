//! The service under load, on a Postgres of its own. Usage: `service COLLSYNTH [SOAK_SECONDS]`.

mod agents;
mod bare;
#[expect(dead_code, reason = "the tests use more of it")]
#[path = "../../cli/tests/service/postgres.rs"]
mod postgres;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use collsynth_model::{Collective, Kind, Request};
use collsynth_proto::v1;
use collsynth_proto::v1::cache_client::CacheClient;
use collsynth_proto::v1::planner_client::PlannerClient;
use collsynth_topology as topology;
use collsynth_topology::Options;
use futures::future::try_join_all;
use itertools::Itertools;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use postgres::Postgres;

const CALLERS: usize = 32;
const CONNECTIONS: usize = 4;
/// The two servers take turns, so that both meet the same moods of the machine.
const TURNS: usize = 4;
/// As long as our server waits between its writes of the counts of hits.
const TURN: Duration = Duration::from_secs(10);
const SIZES: usize = 25;

type Calls = Vec<v1::RequestPlanRequest>;

struct Server {
    process: Child,
    url: String,
}

impl Server {
    fn start(command: &mut Command) -> Result<Self> {
        let mut process = command.env("COLLSYNTH_LOG", "error").stdout(Stdio::piped()).spawn()?;
        let line = BufReader::new(process.stdout.take().context("no stdout")?).lines().next();
        let url = line.context("it did not start")??.replace("listening on ", "");
        Ok(Self { process, url })
    }

    /// The latency of each call. Every call must hit.
    async fn load(&self, calls: &Calls, time: Duration) -> Result<Vec<Duration>> {
        let clients = (0..CONNECTIONS).map(|_| PlannerClient::connect(self.url.clone()));
        let (clients, until) = (try_join_all(clients).await?, Instant::now() + time);
        let callers = clients.into_iter().cycle().take(CALLERS).map(async |mut client| {
            let mut latencies = Vec::new();
            while Instant::now() < until {
                let (began, call) = (Instant::now(), calls[fastrand::usize(..calls.len())].clone());
                ensure!(client.request_plan(call).await?.into_inner().cached, "a call missed");
                latencies.push(began.elapsed());
            }
            Ok(latencies)
        });
        Ok(try_join_all(callers).await?.concat())
    }

    fn cpu_seconds(&self) -> Result<f64> {
        const TICKS_A_SECOND: f64 = 100.0;
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.process.id()))?;
        let ticks = stat.split(' ').skip(13).take(2).map(str::parse::<f64>);
        Ok(ticks.sum::<Result<f64, _>>()? / TICKS_A_SECOND)
    }

    fn memory_mb(&self) -> Result<u64> {
        let pages = std::fs::read_to_string(format!("/proc/{}/statm", self.process.id()))?;
        Ok(pages.split(' ').nth(1).context("no resident size")?.parse::<u64>()? / 256)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

/// A key and its call. They differ in their sizes and in the speed of their NICs.
fn distinct_requests(count: usize) -> Result<Vec<(String, v1::RequestPlanRequest)>> {
    let mut all = Vec::new();
    for speed in 100..100 + count / SIZES {
        let nic_bandwidth = format!("{speed}Gb/s");
        let options = Options {
            nodes: Some(2),
            nic_bandwidth: Some(topology::parse_bandwidth(&nic_bandwidth)?),
            ..Options::default()
        };
        let topology = topology::named_with("dgx-a100", &options)?.topology;
        let source = Some(v1::topology_source::Source::Name("dgx-a100".into()));
        let source =
            v1::TopologySource { source, nodes: Some(2), nic_bandwidth, ..Default::default() };
        for size in (0..SIZES).map(|power| 1024 << power) {
            let request =
                Request::new(topology.clone(), Collective::new(Kind::Allreduce, 16, 0)?, size)?;
            let machine = Some(v1::request::Machine::TopologySource(source.clone()));
            let message = Some(v1::Request { machine, ..(&request).into() });
            let call = v1::RequestPlanRequest {
                request: message,
                budget: Some(Default::default()),
                no_wait: false,
            };
            all.push((request.key().to_string(), call));
        }
    }
    Ok(all)
}

/// Copies the rows of the first entry. A hit reads no plan's file.
async fn fill(postgres: &Postgres, keys: &[String]) {
    let keys = keys.join(",");
    let sql = format!(
        "create temporary table new as select decode(unnest('{{{keys}}}'::text[]), 'hex') as key
            except select key from entries;
        insert into entries (key, request, kind, collective, root, ranks, nodes, size, in_place,
                runtime, only_method, engine_version, state)
            select new.key, request, kind, collective, root, ranks, nodes, size, in_place, runtime,
                only_method, engine_version, 'done'
            from new, (select * from entries order by number limit 1) first;
        insert into plans select sha256(new.key), new.key, program_hash, engine_version, method,
                predicted_us, bound_us, limited_by, nccl_us, use_nccl, file_bytes
            from new, (select * from plans limit 1) first;
        update entries set best_id = sha256(key) where best_id is null"
    );
    postgres.execute(&sql).await;
    postgres.execute("vacuum analyze").await;
}

fn pgbench(postgres: &Postgres, entries: usize) -> Result<f64> {
    let mut script = tempfile::NamedTempFile::new()?;
    writeln!(
        script,
        "\\set n random(1, {entries})\nselect best_id from entries where number = :n"
    )?;
    let mut pgbench = Command::new("pgbench");
    pgbench.args(["-n", "-Mprepared", "-c10", "-T5", "-f"]).arg(script.path()).arg(&postgres.url);
    let output = String::from_utf8(pgbench.output()?.stdout)?;
    let rate = output.split("tps = ").nth(1).and_then(|rest| rest.split(' ').next());
    Ok(rate.context("pgbench printed no rate")?.parse()?)
}

/// Calls a second, and the 99th percentile in milliseconds.
fn summary(mut latencies: Vec<Duration>, after_turns: Duration) -> (f64, f64) {
    latencies.sort();
    let rate = latencies.len() as f64 / (TURN * TURNS as u32 + after_turns).as_secs_f64();
    (rate, latencies[latencies.len() * 99 / 100].as_secs_f64() * 1e3)
}

/// The whole command, with the server and without. Each size is a new request.
fn misses(collsynth: &str, url: &str) -> Result<()> {
    let mut seconds = [0.0; 2];
    for (power, (total, server)) in
        (26..=32).cartesian_product([(0, &[][..]), (1, &["--server", url])])
    {
        let words =
            format!("plan allgather -t dgx-a100 --nodes 8 --budget 0s -s {}", 1u64 << power);
        let began = Instant::now();
        let output = Command::new(collsynth)
            .args(words.split(' '))
            .args(server)
            .env_remove("COLLSYNTH_SERVER")
            .output()?;
        ensure!(output.status.success(), "{output:?}");
        seconds[total] += began.elapsed().as_secs_f64() / 7.0;
    }
    let [alone, served] = seconds;
    println!(
        "\nA miss for 64 GPUs: {served:.3} s, against {alone:.3} s in-process: {:.2} times",
        served / alone
    );
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn compare(collsynth: &str, soak: Duration) -> Result<()> {
    let postgres = Postgres::start();
    let arguments = ["serve", "--listen=127.0.0.1:0", "--database-url", &postgres.url];
    let ours = Server::start(Command::new(collsynth).args(arguments))?;
    let bare = Server::start(Command::new(std::env::current_exe()?).args(["bare", &postgres.url]))?;
    let (keys, calls): (Vec<_>, Calls) = distinct_requests(100_000)?.into_iter().unzip();
    let mut client = PlannerClient::connect(ours.url.clone()).await?;
    let mut cache = CacheClient::connect(ours.url.clone()).await?;
    client.request_plan(calls[0].clone()).await?;

    let (_, files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, files, files)?;
    let mut agents = agents::start(&ours.url).await?;
    let (mut memory, cpu_before, began) = (Vec::new(), ours.cpu_seconds()?, Instant::now());
    for _ in 0..10 {
        tokio::time::sleep(soak / 10).await;
        memory.push(ours.memory_mb()?);
    }
    let cores = (ours.cpu_seconds()? - cpu_before) / began.elapsed().as_secs_f64();
    println!(
        "\n{} agents for {soak:?}: {cores:.3} of a core, and these MB: {memory:?}",
        agents::AGENTS
    );

    println!(
        "\n| Cached plans | Hits a second | Bare handler | Share | p99 | Bare p99 | pgbench |"
    );
    println!("|---|---|---|---|---|---|---|");
    for entries in [10_000, 100_000] {
        fill(&postgres, &keys[..entries]).await;
        let our_calls = calls[..entries].to_vec();
        let bare_calls = keys[..entries].iter().cloned().map(bare::call).collect();
        // A server reads a request's topology the first time that it meets the request.
        for batch in our_calls.chunks(1000) {
            client.request_plans(v1::RequestPlansRequest { requests: batch.to_vec() }).await?;
        }
        cache.list_entries(v1::ListEntriesRequest::default()).await?;
        let (mut hits, mut reads, mut counting) = (Vec::new(), Vec::new(), Duration::ZERO);
        for _ in 0..TURNS {
            hits.extend(ours.load(&our_calls, TURN).await?);
            // This call writes the counts that are left, which is our server's work too.
            let began = Instant::now();
            cache.list_entries(v1::ListEntriesRequest::default()).await?;
            counting += began.elapsed();
            reads.extend(bare.load(&bare_calls, TURN).await?);
        }
        let ((rate, p99), (bare_rate, bare_p99)) =
            (summary(hits, counting), summary(reads, Duration::ZERO));
        println!(
            "| {entries} | {rate:.0} | {bare_rate:.0} | {:.0}% | {p99:.1} ms | {bare_p99:.1} ms | {:.0} |",
            100.0 * rate / bare_rate,
            pgbench(&postgres, entries)?
        );
    }
    ensure!(agents.try_join_next().is_none(), "an agent has failed");
    agents.shutdown().await;
    misses(collsynth, &ours.url)?;
    let mut memory = Vec::new();
    for _ in 0..10 {
        ours.load(&calls, soak / 10).await?;
        memory.push(ours.memory_mb()?);
    }
    println!("The server's MB through {soak:?} of hits: {memory:?}");
    Ok(())
}

fn main() -> Result<()> {
    let arguments = std::env::args().skip(1).collect_vec();
    match &arguments.iter().map(String::as_str).collect_vec()[..] {
        ["bare", database_url] => {
            tokio::runtime::Runtime::new()?.block_on(bare::serve(database_url))
        }
        [collsynth] => compare(collsynth, Duration::from_secs(600)),
        [collsynth, seconds] => compare(collsynth, Duration::from_secs(seconds.parse()?)),
        _ => anyhow::bail!("usage: service COLLSYNTH [SOAK_SECONDS]"),
    }
}
