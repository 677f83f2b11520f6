//! The yardstick: tonic and sqlx, reading one row by its primary key and doing nothing else.

use collsynth_proto::v1;
use collsynth_proto::v1::planner_server::{Planner, PlannerServer};
use futures::stream::Empty;
use sqlx::PgPool;
use sqlx::postgres::PgPoolOptions;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

type Reply<T> = Result<Response<T>, Status>;

struct Bare(PgPool);

pub async fn serve(database_url: &str) -> anyhow::Result<()> {
    let pool = PgPoolOptions::new().test_before_acquire(false).connect(database_url).await?;
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
    println!("listening on http://{}", incoming.local_addr()?);
    let server = Server::builder().add_service(PlannerServer::new(Bare(pool)));
    Ok(server.serve_with_incoming(incoming).await?)
}

/// The key travels in the field `method`.
pub fn call(key: String) -> v1::RequestPlanRequest {
    let request = v1::Request { method: key, ..Default::default() };
    v1::RequestPlanRequest { request: Some(request), ..Default::default() }
}

#[tonic::async_trait]
impl Planner for Bare {
    type WatchEntryStream = Empty<Result<v1::WatchEntryResponse, Status>>;
    type FetchPlanStream = Empty<Result<v1::FetchPlanResponse, Status>>;

    async fn request_plan(
        &self,
        call: Request<v1::RequestPlanRequest>,
    ) -> Reply<v1::RequestPlanResponse> {
        let key = call.into_inner().request.unwrap_or_default().method;
        let read = sqlx::query_scalar(
            "select encode(best_id, 'hex') from entries where key = decode($1, 'hex')",
        );
        let id = read
            .bind(key)
            .fetch_one(&self.0)
            .await
            .map_err(|error| Status::internal(error.to_string()))?;
        Ok(Response::new(v1::RequestPlanResponse { cached: true, notes: vec![id], entry: None }))
    }

    async fn request_plans(
        &self,
        _: Request<v1::RequestPlansRequest>,
    ) -> Reply<v1::RequestPlansResponse> {
        Err(Status::unimplemented(""))
    }

    async fn watch_entry(
        &self,
        _: Request<v1::WatchEntryRequest>,
    ) -> Reply<Self::WatchEntryStream> {
        Err(Status::unimplemented(""))
    }

    async fn renumber_plan(
        &self,
        _: Request<v1::RenumberPlanRequest>,
    ) -> Reply<v1::RenumberPlanResponse> {
        Err(Status::unimplemented(""))
    }

    async fn fetch_plan(&self, _: Request<v1::FetchPlanRequest>) -> Reply<Self::FetchPlanStream> {
        Err(Status::unimplemented(""))
    }
}
