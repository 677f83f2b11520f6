//! The nodes' problems. They depend on each node's peers, so they are found when they are asked for.

use std::collections::HashMap;

use collsynth_proto::v1;
use collsynth_store::{Health, NodeFilter};
use collsynth_topology::{Condition, Problem};
use itertools::Itertools;
use tonic::Status;

use crate::Shared;
use crate::errors::of_store;

/// For each state of health, how many nodes are in it, and their problems.
pub struct Fleet(HashMap<Health, (usize, Vec<Problem>)>);

/// An empty text is a node of which nothing is known.
fn read(text: &str) -> Condition {
    serde_json::from_str(text).unwrap_or_default()
}

/// What to store of a node that is in this condition, and whose best so far is that.
pub fn health(condition: &Condition, best: &str) -> Health {
    let write = |it: &Condition| serde_json::to_string(it).expect("its keys are numbers");
    Health { condition: write(condition), best: write(&condition.best_since(&read(best))) }
}

impl Fleet {
    fn new(counts: Vec<(Health, usize)>) -> Self {
        let conditions = counts.iter().map(|(health, nodes)| (read(&health.condition), *nodes));
        let conditions = conditions.collect_vec();
        let usual = Condition::usual_of_each_kind(&conditions);
        let judged =
            counts.into_iter().zip(&conditions).map(|((health, nodes), (condition, _))| {
                let problems = condition.problems(&read(&health.best), &usual);
                (health, (nodes, problems))
            });
        Self(judged.collect())
    }

    /// How many nodes have a problem that `counts`.
    pub fn nodes_with(&self, counts: impl Fn(&Problem) -> bool) -> usize {
        self.0.values().filter(|(_, problems)| problems.iter().any(&counts)).map(|it| it.0).sum()
    }
}

impl Shared {
    pub async fn fleet(&self) -> Result<Fleet, Status> {
        let counts = self.store.fleet().await.map_err(of_store)?;
        self.compute(|| Ok(Fleet::new(counts))).await
    }

    /// With `problem`, only those that have one with this text.
    pub async fn nodes(
        &self,
        filter: NodeFilter<'_>,
        problem: Option<&str>,
        limit: usize,
    ) -> Result<Vec<v1::Node>, Status> {
        let Fleet(judged) = self.fleet().await?;
        let among = problem.map(str::to_lowercase).map(|wanted| {
            let fits = |problem: &Problem| problem.text.to_lowercase().contains(&wanted);
            judged.iter().filter(|(_, (_, all))| all.iter().any(fits)).map(|it| it.0).collect()
        });
        let nodes = self.store.nodes(&NodeFilter { among, ..filter }, limit).await;
        let complete = |(mut node, health): (v1::Node, Health)| {
            let problems = judged.get(&health).into_iter().flat_map(|(_, problems)| problems);
            node.problems = problems.map(|problem| problem.text.clone()).collect();
            let nic = |(number, device, bandwidth): (usize, Option<&str>, f64)| v1::Nic {
                number: number as u32,
                device: device.unwrap_or_default().into(),
                bandwidth,
            };
            node.nics = read(&health.condition).nics().map(nic).collect();
            node
        };
        Ok(nodes.map_err(of_store)?.into_iter().map(complete).collect())
    }
}
