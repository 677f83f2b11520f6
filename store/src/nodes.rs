//! Nodes, as their agents describe them.

use std::time::{Duration, SystemTime};

use collsynth_proto::v1;
use prost::Message;
use sqlx::types::chrono::{DateTime, Utc};

use crate::{Error, Result, Store, jobs};

/// A node whose agent has not called for this long gets no plans and no runs.
pub(crate) const SILENCE: Duration = Duration::from_secs(15);

/// A node that has been in one condition for this long is no longer held to its past.
const MEMORY: Duration = Duration::from_secs(30 * 24 * 3600);

/// What a node has now, and what it had at its best. The server writes and reads both.
#[derive(Clone, Debug, PartialEq, Eq, Hash, sqlx::FromRow)]
pub struct Health {
    pub condition: String,
    pub best: String,
}

/// A node must match every field that is set.
#[derive(Default)]
pub struct NodeFilter<'a> {
    pub name: Option<&'a str>,
    /// Only nodes whose names come later.
    pub after: &'a str,
    pub among: Option<Vec<&'a Health>>,
}

#[derive(Clone, sqlx::FromRow)]
pub struct Registered {
    pub name: String,
    /// A `v1::TopologySource`.
    pub topology: Vec<u8>,
    pub gpus: i32,
    pub silent: bool,
}

impl Store {
    /// Of `node`, this keeps the GPUs and the wiring. `health` gets the node's best so far. If the
    /// topology has changed, `judge` gets the old one, and makes what objects to the plans of live
    /// jobs that do not fit the new one.
    pub async fn register_node<Objection>(
        &self,
        call: &v1::RegisterNodeRequest,
        node: &v1::Node,
        health: impl FnOnce(&str) -> Health,
        judge: impl FnOnce(&[u8]) -> Objection,
    ) -> Result<()>
    where
        Objection: FnMut(&v1::JobSpec, &v1::Binding) -> Option<v1::Failure>,
    {
        // An agent that comes back must not pick up a run that it was too silent to keep.
        self.fail_runs_of_silent_nodes().await?;
        let name = call.node.as_str();
        let topology = call.topology.as_ref().map(Message::encode_to_vec).unwrap_or_default();
        let mut transaction = self.pool.begin().await?;
        // This locks the row, and returns it as it was.
        let (old, agent, host, silent, best): (Vec<u8>, String, String, bool, String) = sqlx::query_as(
            "insert into nodes (name, topology, gpus, wiring, device) values ($1, $2, 0, '', '')
            on conflict (name) do update set gpus = nodes.gpus
            returning topology, agent, host, seen_at <= now() - $3,
                case when condition_since > now() - $4 then best else condition end",
        )
        .bind(name)
        .bind(&topology)
        .bind(SILENCE)
        .bind(MEMORY)
        .fetch_one(&mut *transaction)
        .await?;
        // A new row names no agent, nor does one from release 0.1, and a caller need not.
        let both_are_named = !agent.is_empty() && !call.agent.is_empty();
        let is_same_agent = if both_are_named { agent == call.agent } else { old == topology };
        if !silent && !is_same_agent {
            return Err(Error::NameTaken { node: name.into(), host });
        }
        let Health { condition, best } = health(&best);
        sqlx::query(
            "update nodes set topology = $2, gpus = $3, wiring = $4, device = $5, agent = $6, host = $7,
                seen_at = now(), condition = $8, best = $9,
                condition_since = case when condition = $8 then condition_since else now() end
            where name = $1",
        )
        .bind(name)
        .bind(&topology)
        .bind(node.gpus as i32)
        .bind(&node.wiring)
        .bind(&call.device)
        .bind(&call.agent)
        .bind(&call.host)
        .bind(condition)
        .bind(best)
        .execute(&mut *transaction)
        .await?;
        if old != topology {
            let live = "select job from job_nodes where node = $1 and not released order by job";
            let live: Vec<String> =
                sqlx::query_scalar(live).bind(name).fetch_all(&mut *transaction).await?;
            let mut objection = judge(&old);
            for job in live {
                jobs::withdraw_plans(&mut transaction, &job, &mut objection).await?;
            }
        }
        Ok(transaction.commit().await?)
    }

    /// Those of the named nodes that have registered.
    pub async fn registered(&self, names: &[&str]) -> Result<Vec<Registered>> {
        let nodes = sqlx::query_as(
            "select name, topology, gpus, seen_at <= now() - $2 as silent
            from nodes where name = any($1)",
        );
        Ok(nodes.bind(names).bind(SILENCE).fetch_all(&self.pool).await?)
    }

    /// How many nodes are in each state of health.
    pub async fn fleet(&self) -> Result<Vec<(Health, usize)>> {
        let rows = sqlx::query_as(
            "select condition, case when condition_since > now() - $1 then best else condition end,
                count(*)
            from nodes group by 1, 2",
        );
        let rows: Vec<(_, _, i64)> = rows.bind(MEMORY).fetch_all(&self.pool).await?;
        let counted = |(condition, best, nodes)| (Health { condition, best }, nodes as usize);
        Ok(rows.into_iter().map(counted).collect())
    }

    /// By name. They have neither problems nor NICs, which follow from their health.
    pub async fn nodes(
        &self,
        filter: &NodeFilter<'_>,
        limit: usize,
    ) -> Result<Vec<(v1::Node, Health)>> {
        type Row = (String, i32, String, String, bool, i64, DateTime<Utc>, String, String);
        let among = |field: fn(&Health) -> &str| {
            filter.among.as_ref().map(|all| Vec::from_iter(all.iter().map(|health| field(health))))
        };
        let rows: Vec<Row> = sqlx::query_as(
            "select name, gpus, wiring, device, seen_at <= now() - $3, (
                select count(*) from job_nodes n join jobs on id = job
                where node = name and not n.released and ends_at > now()
            ), seen_at, condition, past
            from nodes, lateral (
                select case when condition_since > now() - $4 then best else condition end as past
            ) remembered
            where name > $1 and ($5::text is null or name = $5)
                and ($6::text[] is null or (condition, past) in (select * from unnest($6, $7::text[])))
            order by name limit $2",
        )
        .bind(filter.after)
        .bind(limit as i64)
        .bind(SILENCE)
        .bind(MEMORY)
        .bind(filter.name)
        .bind(among(|health| &health.condition))
        .bind(among(|health| &health.best))
        .fetch_all(&self.pool)
        .await?;
        let node = |(name, gpus, wiring, device, silent, jobs, seen_at, condition, best): Row| {
            let seen_time = Some(SystemTime::from(seen_at).into());
            let (gpus, live_jobs) = (gpus as u32, jobs as u32);
            let node = v1::Node {
                name,
                gpus,
                wiring,
                device,
                silent,
                live_jobs,
                seen_time,
                ..Default::default()
            };
            (node, Health { condition, best })
        };
        Ok(rows.into_iter().map(node).collect())
    }

    /// Notes that the agent lives, and how far it is with its jobs. One that was silent must
    /// register again, since its node may have changed meanwhile.
    pub async fn check_in(&self, node: &str, agent: &str, jobs: &[v1::JobReport]) -> Result<()> {
        let seen = sqlx::query(
            "with seen as (
                update nodes set seen_at = now()
                where name = $1 and seen_at > now() - $2 and agent = $7 returning name
            ), staging as (
                update job_nodes old set state = new.state, message = new.message
                from seen, jobs, unnest($3::text[], $4::integer[], $5::text[], $6::text[])
                    new (job, state, message, version)
                where old.job = new.job and id = new.job and node = name and not old.released
                    and new.version = jobs.version
                    and (old.state, old.message) <> (new.state, new.message)
            )
            select from seen",
        )
        .bind(node)
        .bind(SILENCE)
        .bind(jobs.iter().map(|job| job.id.as_str()).collect::<Vec<_>>())
        .bind(jobs.iter().map(|job| job.state).collect::<Vec<_>>())
        .bind(jobs.iter().map(|job| job.message.as_str()).collect::<Vec<_>>())
        .bind(jobs.iter().map(|job| job.version.as_str()).collect::<Vec<_>>())
        .bind(agent);
        match seen.execute(&self.pool).await?.rows_affected() {
            0 => Err(Error::NotFound(format!("live registration of node {node}"))),
            _ => Ok(()),
        }
    }

    /// The id and the version of each of the node's live jobs, oldest first.
    pub async fn jobs_on(&self, node: &str) -> Result<Vec<(String, String)>> {
        let jobs = sqlx::query_as(
            "select id, version from job_nodes n join jobs on id = job
            where node = $1 and not n.released and ends_at > now() order by number",
        );
        Ok(jobs.bind(node).fetch_all(&self.pool).await?)
    }
}
