//! What the server answers over plain HTTP, on its one port: pages, metrics and probes.

mod pages;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use collsynth_store::Store;
use tokio::net::TcpListener;
use tonic::service::Interceptor;
use tonic::transport::server::TcpIncoming;
use tonic::{Code, Status};

use crate::access::Gate;
use crate::tokens::Role;
use crate::{Shared, metrics};

/// The pages have no scripts, and load nothing.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

type Server = State<Arc<Shared>>;

pub fn routes(shared: &Arc<Shared>, gate: &Arc<Gate>) -> Router {
    let guard = |least| from_fn_with_state((gate.clone(), least), admit);
    let pages = Router::new()
        .route("/", get(async |shared: Server| html(shared.overview("").await)))
        .route(
            "/before/{token}",
            get(async |shared: Server, token: Path<String>| html(shared.overview(&token).await)),
        )
        .route(
            "/entries/{key}",
            get(async |shared: Server, key: Path<String>| html(shared.entry_page(&key).await)),
        )
        .route(
            "/plans/{id}",
            get(async |shared: Server, id: Path<String>| html(shared.plan_page(&id).await)),
        )
        .route(
            "/jobs/{id}",
            get(async |shared: Server, id: Path<String>| html(shared.job_page(&id).await)),
        )
        .route_layer(guard(Role::Operator));
    Router::new()
        .merge(pages)
        .route("/metrics", get(scrape).route_layer(guard(Role::Agent)))
        .route("/healthz", get(async || "alive\n"))
        .route("/readyz", get(async |shared: Server| readiness(shared.is_ready())))
        .route("/favicon.ico", get(async || StatusCode::NO_CONTENT))
        .with_state(shared.clone())
}

async fn admit(
    State((gate, least)): State<(Arc<Gate>, Role)>,
    request: Request,
    next: Next,
) -> Response {
    let (head, body) = request.into_parts();
    let call = tonic::Request::from_http(axum::http::Request::from_parts(head.clone(), ()));
    match gate.admitting(least).call(call) {
        Ok(_) => next.run(Request::from_parts(head, body)).await,
        Err(status) => refusal(&status),
    }
}

fn html(page: Result<String, Status>) -> Response {
    match page {
        Ok(page) => ([(header::CONTENT_SECURITY_POLICY, POLICY)], Html(page)).into_response(),
        Err(status) => refusal(&status),
    }
}

fn refusal(status: &Status) -> Response {
    let text = format!("{}\n", status.message());
    let code = match status.code() {
        // A browser then asks for a name and a password, also after a token of too low a role.
        Code::Unauthenticated | Code::PermissionDenied => {
            let ask = [(header::WWW_AUTHENTICATE, "Basic realm=\"collsynth\"")];
            return (StatusCode::UNAUTHORIZED, ask, text).into_response();
        }
        Code::InvalidArgument => StatusCode::BAD_REQUEST,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::FailedPrecondition | Code::DataLoss => StatusCode::GONE,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    (code, text).into_response()
}

async fn scrape(shared: Server) -> impl IntoResponse {
    let stats =
        async { Some((shared.store.stats().await.ok()?, shared.fleet().await.ok()?)) }.await;
    let expiry = shared.tls.as_ref().map(|tls| tls.now().expiry);
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], shared.metrics.to_text(stats, expiry))
}

/// For a process that has no server. It is ready while its database takes writes.
pub async fn serve_worker_probes(listener: TcpListener, store: Store) -> anyhow::Result<()> {
    let routes = Router::new()
        .route("/healthz", get(async || "alive\n"))
        .route("/readyz", get(async move || readiness(store.takes_writes())));
    let server = tonic::transport::Server::builder().accept_http1(true).add_routes(routes.into());
    Ok(server.serve_with_incoming(TcpIncoming::from(listener)).await?)
}

fn readiness(is_ready: bool) -> (StatusCode, &'static str) {
    if is_ready {
        (StatusCode::OK, "ready\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "not ready\n")
    }
}

/// gRPC reports an unknown call with the HTTP status 200, which would pass for a probe's success.
pub async fn not_found(request: Request) -> Response {
    let kind = request.headers().get(header::CONTENT_TYPE);
    match kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
        true => Status::unimplemented("").into_http(),
        false => StatusCode::NOT_FOUND.into_response(),
    }
}
