//! Agents that check in and report as real ones do, each on a connection of its own.

use std::time::Duration;

use anyhow::Result;
use collsynth_proto::v1;
use collsynth_proto::v1::dispatch_client::DispatchClient;
use tokio::task::JoinSet;
use tokio::time::sleep;

pub const AGENTS: usize = 1000;
const NODES_OF_A_JOB: usize = 8;
const PLANS_OF_A_JOB: usize = 20;
const REPORT_EVERY: Duration = Duration::from_secs(10);

/// They run until the set is dropped. One that ends has failed.
pub async fn start(url: &str) -> Result<JoinSet<Result<()>>> {
    let mut agents = JoinSet::new();
    for number in 0..AGENTS {
        let (mut client, node) =
            (DispatchClient::connect(url.to_owned()).await?, format!("n{number}"));
        let source = Some(v1::topology_source::Source::Name("dgx-h100".into()));
        let topology = Some(v1::TopologySource { source, ..Default::default() });
        let register = v1::RegisterNodeRequest {
            node: node.clone(),
            topology,
            device: "cuda".into(),
            ..Default::default()
        };
        client.register_node(register).await?;

        let (mut checking, check_in) =
            (client.clone(), v1::CheckInRequest { node: node.clone(), ..Default::default() });
        agents.spawn(async move {
            loop {
                checking.check_in(check_in.clone()).await?;
            }
        });
        let plan = |number| v1::HeldPlan { id: format!("{number:064x}"), marks: Vec::new() };
        let news = v1::JobNews {
            job: format!("job-{}", number / NODES_OF_A_JOB),
            savings: Some(v1::Savings { on_plan: 900, on_nccl: 100, gpu_seconds: 0.1 }),
            plans: (0..PLANS_OF_A_JOB).map(plan).collect(),
            ..Default::default()
        };
        agents.spawn(async move {
            sleep(REPORT_EVERY.mul_f64(fastrand::f64())).await;
            for id in 1.. {
                client
                    .report(v1::ReportRequest { node: node.clone(), id, jobs: vec![news.clone()] })
                    .await?;
                sleep(REPORT_EVERY).await;
            }
            Ok(())
        });
    }
    Ok(agents)
}
