//! `job`: what a scheduler does.

use std::time::{Duration, SystemTime};

use collsynth_client::{Client, retry, v1};
use collsynth_server::describe;
use humantime::parse_duration;
use tokio::time::{Instant, sleep};

use super::job_spec::SpecArguments;
use super::paging::{PageArguments, print_page};
use crate::failure::{Answer, Blame, Failure, Outcome};
use crate::output::{print_all_described, print_described, print_json, spinner};
use crate::remote::{RESTART_TIME, ServerArguments};
use collsynth_proto::objects;

const STAGING_POLL: Duration = Duration::from_millis(100);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Fix a plan, or NCCL, for each need of each group, and have the agents stage the plans
    Create(Box<CreateArguments>),
    /// Print a job's plans, and each node's state and reasons to use NCCL
    Show(JobArguments),
    /// List the live jobs, newest first, and then what all jobs have saved
    List(ListArguments),
    /// Let go of a job's plans and GPUs
    End(JobArguments),
}

#[derive(clap::Args)]
pub struct ListArguments {
    /// Also those that have ended or expired
    #[arg(long)]
    all: bool,
    /// Only those with a rank on this node, and no savings
    #[arg(long, conflicts_with_all = ["by", "since"])]
    node: Option<String>,
    /// Only this team's
    #[arg(long, value_name = "NAME")]
    team: Option<String>,
    /// What the savings are summed by
    #[arg(long, value_enum, default_value = "job")]
    by: Grouping,
    /// The first day of the savings: a date in UTC such as 2026-05-31, or a time ago
    #[arg(long, value_name = "DATE|TIME", default_value = "7d", value_parser = parse_since)]
    since: SystemTime,
    #[command(flatten)]
    page: PageArguments,
    #[command(flatten)]
    server: ServerArguments,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Grouping {
    Job,
    Team,
    Date,
}

fn parse_since(text: &str) -> Result<SystemTime, &'static str> {
    let ago = parse_duration(text).ok().and_then(|ago| SystemTime::now().checked_sub(ago));
    let time = ago.or_else(|| humantime::parse_rfc3339(&format!("{}T00:00:00Z", text.trim())).ok());
    Ok(time
        .ok_or("write a date such as 2026-05-31, or a time such as 30d")?
        .max(SystemTime::UNIX_EPOCH))
}

#[derive(clap::Args)]
pub struct JobArguments {
    /// The job's id: letters, digits, dots, dashes and underscores
    id: String,
    #[command(flatten)]
    server: ServerArguments,
}

#[derive(clap::Args)]
pub struct CreateArguments {
    /// When to fix the plans that there are, and NCCL for the rest. The wait for staging ends then too
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = crate::parse::parse_budget)]
    deadline: Duration,
    /// How long to search for better plans afterwards, for later jobs
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_duration)]
    budget: Duration,
    #[command(flatten)]
    spec: SpecArguments,
    #[command(flatten)]
    job: JobArguments,
}

pub async fn run(command: Command, json: bool) -> Outcome {
    match command {
        Command::Create(arguments) => print_job(&create(*arguments).await?, json),
        Command::Show(JobArguments { id, server }) => {
            print_job(&server.connect().await?.job(&id).await?, json);
        }
        Command::List(arguments) => list(arguments, json).await?,
        Command::End(JobArguments { id, server }) => {
            let end = || async { server.connect().await?.end_job(&id).await };
            match retry(RESTART_TIME, end).await? {
                job if json => print_json(&objects::job_summary(&job)),
                job => print_described(describe::jobs(&[job])),
            }
        }
    }
    Ok(Answer::Done)
}

async fn list(arguments: ListArguments, json: bool) -> Result<(), Failure> {
    let ListArguments { all, node, team, by, since, page, server } = arguments;
    let (client, team) = (server.connect().await?, team.unwrap_or_default());
    let grouping = match by {
        Grouping::Job => v1::Grouping::Unspecified,
        Grouping::Team => v1::Grouping::Team,
        Grouping::Date => v1::Grouping::Date,
    };
    let mut savings = Vec::new();
    if node.is_none() && page.page.is_none() {
        let (grouping, start_time, team) = (grouping.into(), Some(since.into()), team.clone());
        let call = v1::ListSavingsRequest { grouping, start_time, team, job: String::new() };
        savings = client.list_savings(call).await?;
    }
    let (page_size, page_token) = (page.limit, page.page.unwrap_or_default());
    let call =
        v1::ListJobsRequest { page_size, page_token, all, node: node.unwrap_or_default(), team };
    let v1::ListJobsResponse { jobs, next_page_token } = client.list_jobs(call).await?;
    let lists = [
        ("jobs", jobs.iter().map(objects::job_summary).collect(), describe::jobs(&jobs)),
        (
            "savings",
            savings.iter().map(objects::savings_row).collect(),
            describe::savings(grouping, &savings),
        ),
    ];
    print_page(lists, &next_page_token, json);
    Ok(())
}

async fn create(arguments: CreateArguments) -> Result<v1::Job, Failure> {
    let CreateArguments { deadline, budget, spec, job: JobArguments { id, server } } = arguments;
    let until = Instant::now() + deadline;
    let call = v1::CreateJobRequest {
        id: id.clone(),
        spec: Some(spec.spec().bad_input()?),
        wait: deadline.try_into().ok(),
        budget: budget.try_into().ok(),
    };
    let _progress = spinner(format!("finding and staging the plans of {id}"));
    let attempt = || async {
        let (client, left) =
            (server.connect().await?, until.saturating_duration_since(Instant::now()));
        let job = client.create_job_within(call.clone(), left).await?;
        Ok((client, job))
    };
    let (client, job) = retry(deadline, attempt).await?;
    Ok(staged(&client, &id, job, until).await)
}

/// The job is fixed by now, so nothing here can fail it.
async fn staged(client: &Client, id: &str, mut job: v1::Job, until: Instant) -> v1::Job {
    // The job's own work must not start on GPUs that are still being measured.
    while job.stagings.iter().any(|node| node.state() == v1::StagingState::Waiting)
        || job.runs.iter().any(|run| run.ending.is_none())
    {
        if Instant::now() >= until {
            eprintln!("warning: some nodes have not staged or measured their plans yet");
            break;
        }
        sleep(STAGING_POLL).await;
        if let Ok(Ok(newer)) = tokio::time::timeout_at(until, client.job(id)).await {
            job = newer;
        }
    }
    job
}

fn print_job(job: &v1::Job, json: bool) {
    if json {
        return print_json(&objects::job(job));
    }
    let summary = describe::jobs(job.summary.as_slice());
    print_all_described([
        summary,
        describe::bindings(job),
        describe::gain(job),
        describe::staging(job),
        describe::runs(&job.runs),
    ]);
}
