//! The read-only pages: the overview, an entry, a job, and a plan's picture.

use crate::describe::{self, Table};
use askama::Template;
use collsynth_model::format_size;
use collsynth_proto::{decode_plan, v1};
use collsynth_report::ProgramPage;
use collsynth_store::{Error, Filter, JobFilter, NodeFilter};
use tonic::{Code, Status};

use crate::arguments::{check_name, cut_page, number_token, token_of_number};
use crate::errors::{self, of_store};
use crate::{Shared, messages};

const ENTRIES: usize = 100;
const JOBS: usize = 100;
const NODES: usize = 5000;

#[derive(Template)]
#[template(path = "page.html")]
struct Page {
    title: String,
    tables: Vec<Section>,
}

struct Section {
    title: &'static str,
    header: &'static [&'static str],
    rows: Vec<Vec<Cell>>,
    /// Where the rows go on.
    more: Option<Cell>,
}

struct Cell {
    text: String,
    link: Option<String>,
}

impl Section {
    /// A cell of a column that names something leads to that thing's page.
    fn new(title: &'static str, Table { header, rows }: Table) -> Self {
        let cell = |(column, text): (&&str, String)| {
            let folder = match *column {
                "key" => Some("entries"),
                "plan" => Some("plans"),
                "job" => Some("jobs"),
                _ => None,
            };
            let folder = folder.filter(|_| text != describe::NOTHING);
            Cell { link: folder.map(|folder| format!("/{folder}/{text}")), text }
        };
        let rows = rows.into_iter().map(|row| header.iter().zip(row).map(cell).collect());
        Self { title, header, rows: rows.collect(), more: None }
    }

    fn cut_short(self, most: usize, command: &str) -> Self {
        let text = format!("These are the first {most}. `collsynth {command}` has all.");
        Self { more: (self.rows.len() >= most).then_some(Cell { text, link: None }), ..self }
    }
}

fn render(title: String, tables: Vec<Section>) -> String {
    Page { title, tables }.render().expect("nothing on the page can fail to print")
}

impl Shared {
    pub async fn overview(&self, page_token: &str) -> Result<String, Status> {
        self.record_usage().await;
        let stats = messages::stats(self.store.stats().await.map_err(of_store)?);
        let filter = Filter { before: number_token(page_token)?, ..Filter::default() };
        let mut entries = self.store.list(&filter, ENTRIES + 1).await.map_err(of_store)?;
        let older = cut_page(&mut entries, ENTRIES, |entry| token_of_number(entry.number));
        let link = Some(format!("/before/{older}"));
        let more = (!older.is_empty()).then(|| Cell { text: "older entries".into(), link });
        let queue = self.store.in_progress(ENTRIES).await.map_err(of_store)?;
        let jobs = self.store.jobs(&JobFilter::default(), JOBS).await.map_err(of_store)?;
        let jobs: Vec<_> = jobs.into_iter().map(|(_, job)| job).collect();
        let nodes = self.nodes(NodeFilter::default(), None, NODES).await?;
        let table = |entries: Vec<_>| {
            describe::entries(&Vec::from_iter(entries.into_iter().map(messages::entry)))
        };
        let verdicts = self.store.latest_verdicts(None).await.map_err(of_store)?;
        let sections = vec![
            Section::new("Totals", describe::stats(&stats)),
            Section::new("Queue", table(queue)).cut_short(ENTRIES, "cache list --state queued"),
            Section { more, ..Section::new("Cache", table(entries)) },
            Section::new("Jobs", describe::jobs(&jobs)).cut_short(JOBS, "job list --all"),
            self.savings_section("Saved by job", v1::Grouping::Unspecified, "").await?,
            self.savings_section("Saved by team", v1::Grouping::Team, "").await?,
            self.savings_section("Saved by date", v1::Grouping::Date, "").await?,
            Section::new("Races", describe::verdicts(&verdicts)),
            Section::new("Agents", describe::nodes(&nodes)).cut_short(NODES, "node list"),
        ];
        Ok(render("collsynth".into(), sections))
    }

    /// Of the last week, or of all the time of one `job`.
    async fn savings_section(
        &self,
        title: &'static str,
        grouping: v1::Grouping,
        job: &str,
    ) -> Result<Section, Status> {
        let call = v1::ListSavingsRequest {
            grouping: grouping.into(),
            start_time: (!job.is_empty()).then(Default::default),
            job: job.into(),
            team: String::new(),
        };
        let mut rows = self.savings(&call).await?;
        rows.truncate(JOBS);
        Ok(Section::new(title, describe::savings(grouping, &rows)).cut_short(JOBS, "job list"))
    }

    pub async fn entry_page(&self, key: &str) -> Result<String, Status> {
        let v1::GetEntryResponse { entry, plans, runs, bans, verdicts, holders } =
            self.entry_in_full(key).await?;
        let sections = vec![
            Section::new("Request", describe::entries(entry.as_slice())),
            Section::new("Plans", describe::plans(&plans)),
            Section::new("Races", describe::verdicts(&verdicts)),
            Section::new("Holders", describe::holders(&holders)),
            Section::new("Runs", describe::runs(&runs)),
            Section::new("Bans", describe::bans(&bans)),
        ];
        Ok(render(format!("Entry {}", entry.as_ref().map_or(key, |entry| &entry.key)), sections))
    }

    pub async fn job_page(&self, id: &str) -> Result<String, Status> {
        check_name("job", id)?;
        let savings = self.savings_section("Saved", v1::Grouping::Date, id).await?;
        let job = match self.store.job(id).await {
            // Nobody has declared it.
            Err(Error::NotFound(_)) if !savings.rows.is_empty() => {
                return Ok(render(format!("Job {id}"), vec![savings]));
            }
            job => job.map_err(of_store)?,
        };
        let sections = vec![
            Section::new("Job", describe::jobs(job.summary.as_slice())),
            savings,
            Section::new("Bindings", describe::bindings(&job)),
            Section::new("Gain", describe::gain(&job)),
            Section::new("Nodes", describe::staging(&job)),
            Section::new("Runs", describe::runs(&job.runs)),
        ];
        Ok(render(format!("Job {id}"), sections))
    }

    pub async fn plan_page(&self, id: &str) -> Result<String, Status> {
        let (id, file) = self.plan_file(id).await?;
        let draw = move || -> anyhow::Result<String> {
            let plan = decode_plan(&file)?;
            let request = &plan.request;
            let facts = [
                ("id", id.to_string()),
                ("size", format_size(request.size)),
                ("method", plan.method.clone()),
                ("predicted time", describe::time(plan.predicted_us)),
                (
                    "bound",
                    format!("{}, limited by {}", describe::time(plan.bound_us), plan.limited_by),
                ),
                ("NCCL, predicted", plan.nccl_us.map_or(describe::NOTHING.into(), describe::time)),
            ];
            let page = ProgramPage {
                title: &format!(
                    "{} on {} ranks",
                    request.collective.name(),
                    request.topology.gpus()
                ),
                facts: &facts,
                program: &plan.program,
                topology: &request.topology,
                size: request.size,
                runtime: request.runtime,
            };
            Ok(page.to_html()?)
        };
        self.compute(move || {
            draw().map_err(|error| errors::status(Code::Internal, "INTERNAL", error))
        })
        .await
    }
}
