//! Logs on stderr, and traces over OTLP where OpenTelemetry's usual variables name a receiver.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Context;
use opentelemetry::trace::TracerProvider;
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{
    Protocol, SpanExporter, WithExportConfig, WithHttpConfig, WithTonicConfig,
};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};
use ureq::tls::{Certificate, TlsConfig};

const USUAL_LOG_FILTER: &str = "info,graphile_worker=warn,sqlx=error,opentelemetry=warn";
const EXPORT_TIME: Duration = Duration::from_secs(10);
const FLUSH_TIME: Duration = Duration::from_secs(2);

/// Dropping it sends the last spans.
pub struct Telemetry(Option<SdkTracerProvider>);

impl Telemetry {
    pub fn start(service: &'static str, json: bool) -> anyhow::Result<Self> {
        let filter = std::env::var("COLLSYNTH_LOG").unwrap_or(USUAL_LOG_FILTER.into());
        let logs = fmt::layer()
            .with_writer(std::io::stderr)
            .with_ansi(std::io::stderr().is_terminal())
            // Reporting that stderr is closed, on stderr, would panic.
            .log_internal_errors(false);
        let logs = if json { logs.json().boxed() } else { logs.boxed() };
        let logs = logs.with_filter(EnvFilter::try_new(filter).context("COLLSYNTH_LOG")?);

        let is_off = variable("OTEL_SDK_DISABLED").is_some_and(|value| value == "true");
        let exports = !is_off && otlp_variable("ENDPOINT").is_some();
        let provider = exports.then(|| provider(service)).transpose()?;
        let traces = provider.as_ref().map(|provider| {
            let ours = Targets::new().with_target("collsynth", Level::INFO);
            tracing_opentelemetry::layer()
                .with_tracer(provider.tracer("collsynth"))
                .with_filter(ours)
        });
        tracing_subscriber::registry().with(logs).with(traces).init();
        Ok(Self(provider))
    }
}

/// In lower case. An empty one counts as unset.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_lowercase()).filter(|it| !it.is_empty())
}

fn otlp_variable(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// Sends over HTTP. It may block, since the exporter has a thread of its own.
#[derive(Debug)]
struct Poster(ureq::Agent);

impl Poster {
    fn new() -> Self {
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned());
        #[expect(deprecated, reason = "it is the provider that the clients and sqlx link")]
        let ring = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(roots.into())
            .unversioned_rustls_crypto_provider(ring.into());
        let config =
            ureq::Agent::config_builder().tls_config(tls.build()).http_status_as_error(false);
        Self(config.timeout_global(Some(EXPORT_TIME)).build().into())
    }
}

#[async_trait::async_trait]
impl HttpClient for Poster {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let (head, mut body) = self.0.run(request.map(Vec::from))?.into_parts();
        Ok(Response::from_parts(head, body.read_to_vec()?.into()))
    }
}

fn provider(service: &'static str) -> anyhow::Result<SdkTracerProvider> {
    let exporter = match otlp_variable("PROTOCOL").as_deref() {
        None | Some("grpc") => {
            let tls = ClientTlsConfig::new().with_enabled_roots();
            SpanExporter::builder()
                .with_tonic()
                .with_protocol(Protocol::Grpc)
                .with_tls_config(tls)
                .build()
        }
        // Every receiver that takes JSON takes protobuf too.
        Some("http/protobuf" | "http/json") => {
            let builder = SpanExporter::builder().with_http().with_protocol(Protocol::HttpBinary);
            builder.with_http_client(Poster::new()).build()
        }
        Some(other) => {
            anyhow::bail!("the protocol of OTLP must be grpc or http/protobuf, not {other:?}")
        }
    };
    let exporter = exporter.context("cannot export traces")?;
    let resource = Resource::builder().with_service_name(service).build();
    Ok(SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build())
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        // A receiver that is down must not keep the process from ending.
        self.0.iter().for_each(|provider| _ = provider.shutdown_with_timeout(FLUSH_TIME));
    }
}
