//! What Prometheus scrapes: this server's calls, and the state of the whole cache.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use collsynth_store::Stats;
use collsynth_topology::Part;
use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use prost::Message;
use prost_types::FileDescriptorSet;
use tonic::Code;

use crate::Shared;
use crate::fleet::Fleet;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels<const N: usize> = [(&'static str, String); N];

pub struct Metrics {
    /// Only these are counted, so that a caller cannot make up labels.
    methods: HashSet<String>,
    calls: Family<Labels<2>, Counter>,
    seconds: Family<Labels<1>, Histogram>,
}

impl Default for Metrics {
    fn default() -> Self {
        let files = FileDescriptorSet::decode(collsynth_proto::DESCRIPTORS);
        let services =
            files.expect("the build has made them").file.into_iter().flat_map(|file| file.service);
        let methods = services.flat_map(|service| {
            let methods = service.method.iter();
            methods
                .map(|method| format!("{}/{}", service.name(), method.name()))
                .collect::<Vec<_>>()
        });
        let histogram = || Histogram::new(exponential_buckets(0.000_25, 4.0, 11));
        Self {
            methods: methods.collect(),
            calls: Family::default(),
            seconds: Family::new_with_constructor(histogram),
        }
    }
}

/// Counts a call when its answer begins.
pub async fn count_call(
    State(shared): State<Arc<Shared>>,
    request: Request,
    next: Next,
) -> Response {
    let Metrics { methods, calls, seconds } = &shared.metrics;
    let method =
        request.uri().path().strip_prefix("/collsynth.v1.").and_then(|name| methods.get(name));
    let began = Instant::now();
    let response = next.run(request).await;
    if let Some(method) = method {
        let status = response.headers().get("grpc-status");
        let code = status.map_or(Code::Ok, |status| Code::from_bytes(status.as_bytes()));
        calls
            .get_or_create(&[("rpc", method.clone()), ("code", collsynth_proto::code_name(code))])
            .inc();
        seconds.get_or_create(&[("rpc", method.clone())]).observe(began.elapsed().as_secs_f64());
    }
    response
}

impl Metrics {
    /// `stats` is `None` while the database is down.
    pub fn to_text(&self, stats: Option<(Stats, Fleet)>, expiry: Option<SystemTime>) -> String {
        let mut registry = Registry::with_prefix("collsynth");
        registry.register("calls", "Calls to this server", self.calls.clone());
        registry.register("call_seconds", "The time until an answer began", self.seconds.clone());
        registry.register(
            "database_up",
            "1 if it answers",
            ConstGauge::new(i64::from(stats.is_some())),
        );
        if let Some(time) = expiry.and_then(|it| it.duration_since(SystemTime::UNIX_EPOCH).ok()) {
            let time = ConstGauge::new(time.as_secs() as i64);
            registry.register("certificate_expiry_seconds", "As a Unix time", time);
        }
        if let Some((stats, fleet)) = stats {
            register_reports(&mut registry, &stats);
            register_stats(&mut registry, &stats);
            register_problems(&mut registry, &fleet);
        }
        let mut text = String::new();
        encode_registry(&mut text, &registry)
            .and_then(|()| encode_eof(&mut text))
            .expect("a string grows");
        text
    }
}

fn register_problems(registry: &mut Registry, fleet: &Fleet) {
    let all = ConstGauge::new(fleet.nodes_with(|_| true) as i64);
    registry.register("nodes_with_problems", "Nodes that lack a GPU, an NVLink or a NIC", all);
    let by_part = Family::<Labels<1>, Gauge>::default();
    for part in Part::ALL {
        let nodes = fleet.nodes_with(|problem| problem.part == part);
        by_part.get_or_create(&[("part", part.name().into())]).set(nodes as i64);
    }
    registry.register("node_problems", "Those with a problem in this part", by_part);
}

fn register_reports(registry: &mut Registry, stats: &Stats) {
    for (name, help, value) in [
        ("job_calls_on_plans", "Collectives that jobs ran on plans", stats.on_plan),
        ("job_calls_on_nccl", "Those that they ran on NCCL", stats.on_nccl),
        ("saved_gpu_seconds", "What the plans saved, as their races measured", stats.gpu_seconds),
        ("wrong_results", "Checks in which a plan gave a wrong result", stats.wrong_results as f64),
    ] {
        registry.register(name, help, ConstCounter::new(value));
    }
    if let Some(error) = stats.model_error {
        let help = "The median distance of measured from predicted times";
        registry.register("model_error_ratio", help, ConstGauge::new(error));
    }
}

fn register_stats(registry: &mut Registry, stats: &Stats) {
    registry.register("hits", "Requests that found a plan", ConstCounter::new(stats.hits as u64));
    registry.register("misses", "Requests that found none", ConstCounter::new(stats.misses as u64));
    let faults = ConstCounter::new(stats.engine_faults as u64);
    registry.register("engine_faults", "Schedules that a bug in the engine has cost", faults);
    for (name, help, value) in [
        ("entries", "Requests in the cache", stats.entries),
        ("failed_entries", "Those whose last synthesis failed", stats.failed_entries),
        ("plans", "Stored plans", stats.plans),
        ("plan_bytes", "The size of their files", stats.plan_bytes),
        ("live_jobs", "Jobs that have neither ended nor expired", stats.live_jobs),
        ("nodes", "Registered nodes", stats.nodes),
        ("silent_nodes", "Those whose agents are silent", stats.silent_nodes),
    ] {
        registry.register(name, help, ConstGauge::new(value));
    }
    let syntheses = Family::<Labels<2>, Gauge>::default();
    for (stage, state, count) in [
        ("quick", "queued", stats.quick_queued),
        ("quick", "running", stats.quick_running),
        ("deep", "queued", stats.deep_queued),
        ("deep", "running", stats.deep_running),
    ] {
        syntheses.get_or_create(&[("stage", stage.into()), ("state", state.into())]).set(count);
    }
    registry.register("syntheses", "Those that wait for a worker, or have one", syntheses);
    for (name, gap) in
        [("median_gap_ratio", stats.median_gap), ("largest_gap_ratio", stats.largest_gap)]
    {
        if let Some(gap) = gap {
            registry.register(name, "Predicted time over bound, minus 1", ConstGauge::new(gap));
        }
    }
}
