//! What agents say, and the runs that they are asked for.

use std::collections::HashMap;
use std::time::Duration;

use collsynth_model::printable;
use collsynth_proto::v1::run_report::Ending;
use collsynth_proto::{decode_plan, v1};
use collsynth_renumber::canonical;
use collsynth_store::{Error, NewRun, Registered};
use collsynth_topology::{ClusterNetwork, Member, Node};
use itertools::Itertools;
use prost::Message;
use sha2::{Digest, Sha256};
use tokio::time::Instant;
use tonic::Status;

use super::cannot_run;
use super::rewiring::Rewiring;
use crate::Shared;
use crate::arguments::{check_name, duration};
use crate::errors::{invalid, of_store, over_limit};
use crate::sources::read_node;

pub const USUAL_RUN_TIME: Duration = Duration::from_secs(120);
const LONGEST_RUN_TIME: Duration = Duration::from_secs(3600);
/// How long a check-in waits for news.
const HOLD: Duration = Duration::from_secs(3);
const MOST_NODE_GPUS: usize = 256;
const MOST_TOPOLOGY_BYTES: usize = 1 << 20;
const LONGEST_MESSAGE: usize = 500;

pub fn spans_nodes(nodes: usize) -> String {
    format!("the plan spans {nodes} nodes, and an agent runs only plans within its own")
}

impl Shared {
    pub async fn register_node(
        &self,
        mut call: v1::RegisterNodeRequest,
    ) -> Result<Vec<String>, Status> {
        check_name("node", &call.node)?;
        check_device(&call.device)?;
        (call.agent, call.host) = (one_line(&call.agent), one_line(&call.host));
        let source = call.topology.clone().unwrap_or_default();
        if source.encoded_len() > MOST_TOPOLOGY_BYTES {
            return Err(over_limit("a node's topology may have at most 1 MiB"));
        }
        let (machine, wiring, notes) = self.compute(move || describe(&source)).await?;
        let node = v1::Node { gpus: machine.gpus() as u32, wiring, ..v1::Node::default() };
        let condition = machine.condition.clone();
        let health = |best: &str| crate::fleet::health(&condition, best);
        let judge = |old: &[u8]| {
            let mut rewiring = Rewiring::new(&call.node, machine, old);
            move |spec: &v1::JobSpec, binding: &v1::Binding| rewiring.harm(spec, binding)
        };
        self.store.register_node(&call, &node, health, judge).await.map_err(of_store)?;
        tracing::info!(call.node, call.host, node.gpus, node.wiring, call.device, "registered");
        Ok(notes)
    }

    pub async fn check_in(&self, call: v1::CheckInRequest) -> Result<v1::CheckInResponse, Status> {
        let v1::CheckInRequest { node, mut jobs, run, agent } = call;
        check_name("node", &node)?;
        for job in &mut jobs {
            check_name("job", &job.id)?;
            if job.version.is_empty() {
                return Err(invalid(format!("job {} has no version: upgrade the agent", job.id)));
            }
            (job.state, job.message) = (job.state().into(), one_line(&job.message));
            job.version = one_line(&job.version);
        }
        let mut changes = self.changes.of_node(&node);
        self.store.check_in(&node, &one_line(&agent), &jobs).await.map_err(of_store)?;
        if let Some(v1::RunReport { id, ending: Some(ending) }) = &run {
            self.end_run(&node, *id, ending).await?;
        }
        let known: HashMap<_, _> = jobs.iter().map(|job| (&job.id, &job.version)).collect();
        let is_known = |(id, version): &(String, String)| known.get(id) == Some(&version);
        let until = Instant::now() + HOLD;
        loop {
            let jobs = self.store.jobs_on(&node).await.map_err(of_store)?;
            let next = self.store.next_run(&node).await.map_err(of_store)?;
            let is_news = known.len() != jobs.len()
                || !jobs.iter().all(is_known)
                || next.as_ref().map(|run| run.id) != run.as_ref().map(|run| run.id);
            if !is_news {
                self.unless_stopping(changes.next_within(until - Instant::now())).await?;
            }
            // A change that is missed here shows at the next check-in, which follows at once.
            if is_news || Instant::now() >= until {
                let ids = jobs.iter().map(|(id, _)| id.clone()).collect();
                let versions = jobs.into_iter().collect();
                return Ok(v1::CheckInResponse { jobs: ids, run: next, versions });
            }
        }
    }

    async fn end_run(&self, node: &str, id: u64, ending: &Ending) -> Result<(), Status> {
        let ended = match ending {
            Ending::Measurement(measured) => {
                check_device(&measured.device)?;
                let mut times =
                    measured.predicted_in_graph_us.into_iter().chain([measured.measured_us]);
                if let Some(us) = times.find(|us| !(0.0..f64::INFINITY).contains(us)) {
                    return Err(invalid(format!("{us} us is not a time")));
                }
                self.store.end_run(node, id, Ok(measured)).await
            }
            Ending::Failure(why) => self.store.end_run(node, id, Err(&one_line(why))).await,
            Ending::WrongResult(why) => {
                let run = self.store.next_run(node).await.map_err(of_store)?;
                if let Some(run) = run.filter(|run| run.id == id) {
                    let plan = v1::HeldPlan { id: run.plan_id, marks: Vec::new() };
                    self.ban_wrong_plan(node, &plan, &one_line(why)).await?;
                }
                self.store.end_run(node, id, Err(&one_line(why))).await
            }
            _ => return Err(invalid("this ending of a run is unknown")),
        };
        ended.map_err(of_store)
    }

    pub async fn run_plan(&self, call: v1::RunPlanRequest) -> Result<v1::Run, Status> {
        let v1::RunPlanRequest { node, plan_id, mut gpus, timeout } = call;
        check_name("node", &node)?;
        let timeout = duration("timeout", timeout, USUAL_RUN_TIME, LONGEST_RUN_TIME)?;
        let plan = self.find_plan(&plan_id).await?;
        let entry = self.entry(self.find_entry(&plan.to_string()).await?).await?;
        let known = self.store.registered(&[&node]).await.map_err(of_store)?.pop();
        let known = known.ok_or_else(|| of_store(Error::NotFound(format!("node {node}"))))?;
        if entry.nodes > 1 {
            return Err(cannot_run(spans_nodes(entry.nodes as usize)));
        }
        if known.silent {
            return Err(cannot_run(format!("the agent of {node} is silent")));
        }
        if gpus.is_empty() {
            gpus = (0..entry.ranks as u32).collect();
        }
        if gpus.len() != entry.ranks as usize || !gpus.iter().all_unique() {
            return Err(invalid(format!("the plan needs {} different GPUs", entry.ranks)));
        }
        gpus.iter().try_for_each(|&gpu| check_gpu(&known, gpu))?;
        let (file, picked) = (self.plan_file(&plan.to_string()).await?.1, gpus.clone());
        self.compute(move || {
            check_wiring(&file, &known.topology, &picked).map_err(|why| cannot_run(why.to_string()))
        })
        .await?;

        let mut changes = self.changes.of_node(&node);
        let run = NewRun { node, plan, gpus, timeout, refusal: None };
        let id = self.store.queue_run(run).await.map_err(of_store)?;
        tracing::info!(run = id, %plan, "queued a run");
        loop {
            // A wrong result has the plan banned, and its runs go with it.
            self.find_plan(&plan.to_string()).await?;
            let run = self.store.run(id).await.map_err(of_store)?;
            if run.ending.is_some() {
                return Ok(run);
            }
            self.unless_stopping(changes.next()).await?;
        }
    }
}

/// A time on other links than the plan's would say nothing about its prediction.
fn check_wiring(plan_file: &[u8], node: &[u8], gpus: &[u32]) -> anyhow::Result<()> {
    let (plan, node) = (decode_plan(plan_file)?, read_node(&v1::TopologySource::decode(node)?)?);
    let member = Member {
        name: "",
        node: &node,
        domain: 0,
        gpus: gpus.iter().map(|&gpu| gpu as usize).collect(),
    };
    let topology = ClusterNetwork::default().topologies(&[vec![member]]).remove(0)?;
    for (from, to) in plan.program.pairs() {
        let [here, priced] = [&topology, &plan.request.topology]
            .map(|it| it.route(from, to).map_or(0.0, |route| route.bandwidth));
        anyhow::ensure!(
            here >= priced,
            "the plan counts on {priced} GB/s from GPU {} to GPU {}, which have {here}: give GPUs \
             that are wired as its ranks are",
            gpus[from],
            gpus[to]
        );
    }
    Ok(())
}

/// A node, a short hash of how it is wired, and the notes on how it was read.
fn describe(source: &v1::TopologySource) -> Result<(Node, String, Vec<String>), Status> {
    let node = read_node(source).map_err(invalid)?;
    if node.gpus() > MOST_NODE_GPUS {
        return Err(over_limit(format!("a node may have at most {MOST_NODE_GPUS} GPUs")));
    }
    let pair = node.pair().map_err(invalid)?;
    let wiring = v1::Topology::from(&canonical(&pair.topology, None).topology);
    let hash = Sha256::digest(wiring.encode_to_vec());
    let hash = hex::encode(&hash[..4]);
    Ok((node, hash, [pair.warnings, pair.assumptions].concat()))
}

fn check_device(device: &str) -> Result<(), Status> {
    match device {
        "cuda" | "host" => Ok(()),
        _ => Err(invalid("the device must be cuda or host")),
    }
}

/// An agent's text is shown in terminals.
fn one_line(text: &str) -> String {
    printable(&text[..text.floor_char_boundary(LONGEST_MESSAGE)].replace(char::is_control, " "))
}

pub fn check_gpu(node: &Registered, gpu: u32) -> Result<(), Status> {
    if gpu >= node.gpus as u32 {
        let (name, last) = (&node.name, node.gpus - 1);
        return Err(invalid(format!("{name} has GPUs 0 to {last}, and no GPU {gpu}")));
    }
    Ok(())
}
