//! What an operator sees: the pages, metrics, traces and reflection.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use collsynth_browser::Browser;
use futures::StreamExt;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;

use crate::postgres::Postgres;
use crate::support::*;

#[tokio::test]
async fn the_pages_lead_from_the_overview_to_a_job_and_a_plans_picture() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let _agent = Agent::start(&server.url, "a", "-t dgx1").await;
    server.json("job create train --ranks a,gone:0-3 --tp 4 --need tp:allreduce:1M --prefer-plans --budget 0s");
    postgres.execute("update job_nodes set message = '<img src=x>' where node = 'gone'").await;
    let mut browser = Browser::start();
    browser.open(&server.url);
    assert_eq!(
        browser.texts("h2"),
        [
            "Totals",
            "Queue",
            "Cache",
            "Jobs",
            "Saved by job",
            "Saved by team",
            "Saved by date",
            "Races",
            "Agents"
        ]
    );
    assert_eq!(browser.texts("#agents td")[..2], ["a", "8"]);
    assert!(!browser.overflows_at(400));
    assert_eq!(browser.texts("#jobs td")[3], "1 of 2 (1 without an agent)");
    browser.click("#jobs a");
    browser.wait_until("document.querySelector('#bindings a')");
    assert_eq!(browser.texts("#nodes td")[3..], ["gone", "none: <img src=x>", "UNKNOWN_NODE"]);
    browser.click("#bindings a");
    browser.wait_until("document.querySelector('svg')");
    assert_eq!(browser.texts("h1"), ["allreduce on 4 ranks"]);
    assert_eq!(browser.problems(), [""; 0]);
}

#[tokio::test]
async fn metrics_count_calls_and_reflection_lists_the_services() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let client = server.client().await;
    client.request_plan(&small(0), NO_SEARCH).await.unwrap();
    client.fetch_plan("abcd").await.unwrap_err();
    let scraped =
        Command::new("curl").args(["--noproxy", "*", &format!("{}/metrics", server.url)]).output();
    let metrics = String::from_utf8(scraped.unwrap().stdout).unwrap();
    for line in [
        r#"collsynth_calls_total{rpc="Planner/RequestPlan",code="OK"} 1"#,
        r#"collsynth_calls_total{rpc="Planner/FetchPlan",code="NOT_FOUND"} 1"#,
        r#"collsynth_syntheses{stage="deep",state="queued"} 0"#,
        "collsynth_entries 1",
    ] {
        assert!(metrics.lines().any(|found| found == line), "{line} is not in {metrics}");
    }

    let channel =
        tonic::transport::Endpoint::from_shared(server.url.clone()).unwrap().connect_lazy();
    let list = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let answers = ServerReflectionClient::new(channel)
        .server_reflection_info(futures::stream::iter([list]))
        .await;
    let services = format!("{:?}", answers.unwrap().into_inner().next().await);
    assert!(
        ["Planner", "Dispatch", "Cache"]
            .iter()
            .all(|name| services.contains(&format!("collsynth.v1.{name}")))
    );
}

#[derive(Clone, Default)]
struct Receiver(Arc<Mutex<Vec<Span>>>);

#[tonic::async_trait]
impl TraceService for Receiver {
    async fn export(
        &self,
        call: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let scopes =
            call.into_inner().resource_spans.into_iter().flat_map(|resource| resource.scope_spans);
        self.0.lock().unwrap().extend(scopes.flat_map(|scope| scope.spans));
        Ok(Response::new(Default::default()))
    }
}

#[tokio::test]
async fn one_trace_runs_from_the_request_through_the_queue_to_both_solvers() {
    let (postgres, receiver) = (Postgres::start(), Receiver::default());
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let endpoint = format!("http://{}", incoming.local_addr().unwrap());
    let receiving =
        tonic::transport::Server::builder().add_service(TraceServiceServer::new(receiver.clone()));
    tokio::spawn(receiving.serve_with_incoming(incoming));
    let traced = |arguments: &str| {
        let mut command = collsynth(&format!("{arguments} --database-url {}", postgres.url));
        command.env("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint);
        command
    };
    let (mut server, mut worker) =
        (Server::start(&mut traced("serve --workers 0")), Process::start(&mut traced("worker")));
    server.client().await.request_plan(&endless(0), Duration::from_secs(1)).await.unwrap();
    until(async || postgres.count("entries where state = 'done'").await == 1).await;
    tokio::join!(server.process.stop(), worker.stop());

    let spans = receiver.0.lock().unwrap();
    let mut names: Vec<_> = spans.iter().map(|span| span.name.as_str()).collect();
    names.sort_unstable();
    assert_eq!(names, ["call", "solver", "solver", "synthesis", "synthesis", "task", "task"]);
    assert_eq!(spans.iter().map(|span| &span.trace_id).collect::<BTreeSet<_>>().len(), 1);
}

#[tokio::test]
async fn traces_go_over_http_or_nowhere_and_a_failed_export_is_logged() {
    let postgres = Postgres::start();
    let receiver = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", receiver.local_addr().unwrap());
    let traced = async |disabled: &str| {
        let mut command = collsynth(&format!("serve --database-url {}", postgres.url));
        command.env("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint).env("NO_PROXY", "*");
        command
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
            .env("OTEL_SDK_DISABLED", disabled);
        let server = Server::start(command.env_remove("COLLSYNTH_LOG").stderr(Stdio::piped()));
        server.client().await.stats().await.unwrap();
        server.process
    };
    traced("TRUE").await.stop().await;
    receiver.set_nonblocking(true).unwrap();
    assert!(receiver.accept().is_err());

    let mut server = traced("false").await;
    let mut socket = BufReader::new(eventually(async || receiver.accept().ok()).await.0);
    let head =
        Vec::from_iter((&mut socket).lines().map(Result::unwrap).take_while(|it| !it.is_empty()));
    assert_eq!(head[0], "POST /v1/traces HTTP/1.1");
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    let mut body = vec![0; length.parse().unwrap()];
    socket.read_exact(&mut body).unwrap();
    let sent = ExportTraceServiceRequest::decode(&body[..]).unwrap();
    assert_eq!(sent.resource_spans[0].scope_spans[0].spans[0].name, "call");
    socket.get_mut().write_all(b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n").unwrap();
    server.signal(nix::sys::signal::Signal::SIGTERM);
    let log = server.refusal(0);
    assert!(log.lines().any(|line| line.contains("ERROR") && line.contains("403")), "{log}");
}
