//! Jobs: fixed once, but for plans that are withdrawn, held until they end or expire, and then let go.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use collsynth_model::PlanId;
use collsynth_proto::v1;
use prost::Message;
use sha2::{Digest, Sha256};
use sqlx::PgConnection;
use sqlx::types::chrono::{DateTime, Utc};

use crate::runs::{self, NewRun};
use crate::{Error, Registered, Result, Store};

/// A job whose bindings have been chosen.
pub struct NewJob<'a> {
    pub id: &'a str,
    pub team: &'a str,
    pub spec: &'a v1::JobSpec,
    pub bindings: Vec<v1::Binding>,
    /// The plans that the bindings use.
    pub plans: BTreeSet<PlanId>,
    /// Each with the job's GPUs on it.
    pub nodes: Vec<(v1::Staging, Vec<u32>)>,
    /// The nodes as they were when the plans were chosen.
    pub wirings: Vec<&'a Registered>,
    pub runs: Vec<NewRun>,
    pub lifetime: Duration,
}

/// A job must match every field that is set.
#[derive(Debug, Default)]
pub struct JobFilter<'a> {
    pub only_live: bool,
    pub node: Option<&'a str>,
    pub team: Option<&'a str>,
    /// Only jobs whose number is lower.
    pub before: Option<i64>,
}

#[derive(sqlx::FromRow)]
struct Summary {
    id: String,
    team: String,
    number: i64,
    is_live: bool,
    ended: bool,
    ranks: i32,
    nodes: i64,
    staged_nodes: i64,
    nodes_without_agent: i64,
    bindings: i32,
    fallbacks: i32,
    created_at: DateTime<Utc>,
    ends_at: DateTime<Utc>,
}

impl From<Summary> for v1::JobSummary {
    fn from(row: Summary) -> Self {
        let state = match (row.ended, row.is_live) {
            (true, _) => v1::JobState::Ended,
            (false, true) => v1::JobState::Live,
            (false, false) => v1::JobState::Expired,
        };
        Self {
            id: row.id,
            team: row.team,
            state: state.into(),
            ranks: row.ranks as u32,
            nodes: row.nodes as u32,
            ready_nodes: (row.staged_nodes + row.nodes_without_agent) as u32,
            nodes_without_agent: row.nodes_without_agent as u32,
            bindings: row.bindings as u32,
            fallbacks: row.fallbacks as u32,
            create_time: Some(SystemTime::from(row.created_at).into()),
            end_time: Some(SystemTime::from(row.ends_at).into()),
        }
    }
}

macro_rules! select_summaries {
    ($rest:literal) => {
        sqlx::query_as::<_, Summary>(concat!(
            "select id, team, number, ends_at > now() as is_live, ended, ranks, bindings, fallbacks,
                created_at, ends_at, nodes, staged_nodes, nodes_without_agent
            from jobs, lateral (
                select count(*) as nodes,
                    count(*) filter (where state = $1) as staged_nodes,
                    count(*) filter (where state = $2) as nodes_without_agent
                from job_nodes where job = id
            ) nodes ",
            $rest
        ))
        .bind(v1::StagingState::Staged as i32)
        .bind(v1::StagingState::NotNeeded as i32)
    };
}

fn hash(spec: &v1::JobSpec) -> [u8; 32] {
    Sha256::digest(spec.encode_to_vec()).into()
}

/// The spec's hash under each name of its runtime.
fn hashes(spec: &v1::JobSpec) -> Vec<[u8; 32]> {
    let names = [v1::Runtime::Agent as i32, v1::Runtime::Torch as i32];
    match names.contains(&spec.runtime) {
        true => names.map(|runtime| hash(&v1::JobSpec { runtime, ..spec.clone() })).into(),
        false => vec![hash(spec)],
    }
}

fn no_job(id: &str) -> Error {
    Error::NotFound(format!("job {id}"))
}

impl Store {
    /// Whether the job is there. Fails if its id belongs to another job, or to one that is over.
    pub async fn has_job(&self, id: &str, spec: &v1::JobSpec) -> Result<bool> {
        let found =
            sqlx::query_as("select spec_hash = any($2), ends_at > now() from jobs where id = $1");
        match found.bind(id).bind(hashes(spec)).fetch_optional(&self.pool).await? {
            None => Ok(false),
            Some((true, true)) => Ok(true),
            Some((false, _)) => Err(Error::JobDiffers(id.into())),
            Some((true, false)) => Err(Error::JobOver(id.into())),
        }
    }

    /// Does nothing if the id is taken, or if a plan has gone or a node has changed since the choice.
    pub async fn fix_job(&self, job: NewJob<'_>) -> Result<()> {
        let NewJob { id, team, spec, bindings, plans, nodes, wirings, runs, lifetime } = job;
        let plans: Vec<_> = plans.into_iter().map(|plan| plan.0).collect();
        let fallbacks = bindings.iter().filter(|binding| binding.fallback.is_some()).count();
        let fixed = v1::Job { spec: Some(spec.clone()), bindings, ..v1::Job::default() };
        let insert = sqlx::query(
            "insert into jobs (id, spec_hash, fixed, ranks, bindings, fallbacks, ends_at, team)
            values ($1, $2, $3, $4, $5, $6, now() + make_interval(secs => $7), $8)
            on conflict do nothing",
        )
        .bind(id)
        .bind(hash(spec))
        .bind(fixed.encode_to_vec())
        .bind(spec.ranks.len() as i32)
        .bind(fixed.bindings.len() as i32)
        .bind(fallbacks as i32)
        .bind(lifetime.as_secs_f64())
        .bind(team);
        let mut transaction = self.pool.begin().await?;
        if insert.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(());
        }
        let unchanged = sqlx::query(
            "select from nodes join unnest($1::text[], $2::bytea[]) known (name, hash) using (name)
            where sha256(topology) = hash order by name for share of nodes",
        )
        .bind(Vec::from_iter(wirings.iter().map(|node| node.name.as_str())))
        .bind(Vec::from_iter(wirings.iter().map(|node| Sha256::digest(&node.topology).to_vec())));
        if unchanged.execute(&mut *transaction).await?.rows_affected() < wirings.len() as u64 {
            return Ok(());
        }
        let hold = sqlx::query(
            "insert into job_plans
            select $1, id from plans where id = any($2) order by id for key share",
        );
        let held = hold.bind(id).bind(&plans).execute(&mut *transaction).await?;
        if held.rows_affected() < plans.len() as u64 {
            return Ok(());
        }
        insert_nodes(&mut transaction, id, nodes).await?;
        runs::insert(&mut transaction, Some(id), &runs).await?;
        Ok(transaction.commit().await?)
    }

    pub async fn job(&self, id: &str) -> Result<v1::Job> {
        let fixed = sqlx::query_as("select fixed, version from jobs where id = $1").bind(id);
        let (fixed, version): (Vec<u8>, _) =
            fixed.fetch_optional(&self.pool).await?.ok_or_else(|| no_job(id))?;
        let nodes = "select node, state, message from job_nodes where job = $1 order by node";
        let nodes = sqlx::query_as(nodes).bind(id).fetch_all(&self.pool).await?;
        let nodes =
            nodes.into_iter().map(|(node, state, message)| v1::Staging { node, state, message });
        Ok(v1::Job {
            summary: Some(self.job_summary(id).await?),
            stagings: nodes.collect(),
            version,
            runs: self.runs_of_job(id).await?,
            ..v1::Job::decode(fixed.as_slice()).map_err(Error::database)?
        })
    }

    pub async fn job_summary(&self, id: &str) -> Result<v1::JobSummary> {
        let summary = select_summaries!("where id = $3").bind(id).fetch_optional(&self.pool);
        Ok(summary.await?.ok_or_else(|| no_job(id))?.into())
    }

    /// Newest first, each with its number.
    pub async fn jobs(
        &self,
        filter: &JobFilter<'_>,
        limit: usize,
    ) -> Result<Vec<(i64, v1::JobSummary)>> {
        let jobs = select_summaries!(
            "where number < $3 and (not $4 or not released and ends_at > now())
                and ($5::text is null or exists (select from job_nodes where job = id and node = $5))
                and ($7::text is null or team = $7)
            order by number desc limit $6"
        )
        .bind(filter.before.unwrap_or(i64::MAX))
        .bind(filter.only_live)
        .bind(filter.node)
        .bind(limit as i64)
        .bind(filter.team);
        let jobs = jobs.fetch_all(&self.pool).await?;
        Ok(jobs.into_iter().map(|job| (job.number, job.into())).collect())
    }

    /// Does nothing to a job that is over.
    pub async fn end_job(&self, id: &str) -> Result<v1::JobSummary> {
        let end = "update jobs set ended = true, ends_at = now() where id = $1 and ends_at > now()";
        sqlx::query(end).bind(id).execute(&self.pool).await?;
        self.release_jobs().await?;
        self.job_summary(id).await
    }

    /// Has the jobs that are over let go of their plans, nodes and runs.
    pub async fn release_jobs(&self) -> Result<()> {
        let release = sqlx::query(
            "with over as (
                update jobs set released = true where id in (
                    select id from jobs where not released and ends_at <= now() order by id for update
                ) returning id
            ), nodes as (
                update job_nodes set released = true where job in (select id from over)
            ), runs as (
                update runs set failure = 'the job is over'
                where is_open and job in (select id from over)
            )
            delete from job_plans where job in (select id from over)",
        );
        release.execute(&self.pool).await?;
        Ok(())
    }
}

/// Has each binding that uses a plan fall back if `objection` gives a reason. The job's nodes then
/// stage it again.
pub(crate) async fn withdraw_plans(
    transaction: &mut PgConnection,
    id: &str,
    mut objection: impl FnMut(&v1::JobSpec, &v1::Binding) -> Option<v1::Failure>,
) -> Result<()> {
    let fixed =
        sqlx::query_scalar("select fixed from jobs where id = $1 for no key update").bind(id);
    let fixed: Vec<u8> = fixed.fetch_one(&mut *transaction).await?;
    let mut job = v1::Job::decode(fixed.as_slice()).map_err(Error::database)?;
    let (spec, mut withdrawn) = (job.spec.as_ref().ok_or_else(|| no_job(id))?, 0);
    for binding in job.bindings.iter_mut().filter(|binding| binding.fallback.is_none()) {
        binding.fallback = objection(spec, binding);
        withdrawn += i32::from(binding.fallback.is_some());
    }
    if withdrawn > 0 {
        tracing::warn!(job = id, withdrawn, "bindings of a live job fall back to NCCL");
        // Setting `released` tells the agents.
        sqlx::query(
            "with job as (
                update jobs set fixed = $2, fallbacks = fallbacks + $3, version = default
                where id = $1
            )
            update job_nodes set state = $4, message = '', released = released
            where job = $1 and state <> $5",
        )
        .bind(id)
        .bind(job.encode_to_vec())
        .bind(withdrawn)
        .bind(v1::StagingState::Waiting as i32)
        .bind(v1::StagingState::NotNeeded as i32)
        .execute(transaction)
        .await?;
    }
    Ok(())
}

async fn insert_nodes(
    transaction: &mut PgConnection,
    job: &str,
    nodes: Vec<(v1::Staging, Vec<u32>)>,
) -> Result<()> {
    let names: Vec<_> = nodes.iter().map(|(staging, _)| staging.node.as_str()).collect();
    let gpus: Vec<_> = nodes.iter().map(|(_, gpus)| runs::array_literal(gpus)).collect();
    let states: Vec<_> = nodes.iter().map(|(staging, _)| staging.state).collect();
    let messages: Vec<_> = nodes.iter().map(|(staging, _)| staging.message.as_str()).collect();
    let insert = sqlx::query(
        "insert into job_nodes (job, node, gpus, state, message)
        select $1, node, gpus::integer[], state, message
        from unnest($2::text[], $3::text[], $4::integer[], $5::text[]) new (node, gpus, state, message)",
    );
    insert
        .bind(job)
        .bind(names)
        .bind(gpus)
        .bind(states)
        .bind(messages)
        .execute(transaction)
        .await?;
    Ok(())
}
