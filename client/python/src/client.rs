//! The gRPC client. Answers cross to Python as JSON, which `collsynth/client.py` gives types.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use collsynth_client::{Client, ConnectOptions, Error, retry, v1};
use collsynth_model::{Collective, Kind, Request, Runtime};
use collsynth_proto::{WireEnum, code_name, objects};
use futures::StreamExt;
use futures::stream::BoxStream;
use pyo3::prelude::*;
use serde_json::json;

use crate::compiled::Compiled;
use crate::topology::Wired;
use crate::{ServerError, bad_value};

const SIGNAL_POLL: Duration = Duration::from_millis(100);

/// A collective, its root, the least and the most size.
type Need = (String, u32, u64, u64);
/// Its name, its groups, its needs, and whether they are in lockstep.
type GroupSet = (String, Vec<Vec<u32>>, Vec<Need>, bool);

#[pyclass(frozen)]
pub struct Connection {
    client: Client,
    threads: Arc<tokio::runtime::Runtime>,
    patience: Duration,
}

impl Connection {
    fn call<T: Send, Call>(&self, py: Python, call: impl FnMut() -> Call + Send) -> PyResult<T>
    where
        Call: Future<Output = Result<T, Error>> + Send,
    {
        wait(py, &self.threads, retry(self.patience, call))
    }
}

/// The fields of a request but for its topology.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Question {
    collective: String,
    root: usize,
    size: u64,
    in_place: bool,
    runtime: String,
    method: Option<String>,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct JobSpec {
    ranks: Vec<(String, u32)>,
    sets: Vec<GroupSet>,
    runtime: String,
    prefer_plans: bool,
    lifetime: Option<f64>,
}

#[pymethods]
impl Connection {
    #[new]
    fn new(
        py: Python,
        url: &str,
        token_file: Option<PathBuf>,
        ca_file: Option<PathBuf>,
        insecure: bool,
        patience: f64,
    ) -> PyResult<Self> {
        let threads =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let (options, patience) =
            (ConnectOptions { token_file, ca_file, insecure }, seconds(patience)?);
        let client = wait(py, &threads, retry(patience, || Client::connect(url, &options)))?;
        Ok(Self { client, threads: Arc::new(threads), patience })
    }

    fn plan(
        &self,
        py: Python,
        machine: &Wired,
        question: Question,
        budget: f64,
    ) -> PyResult<String> {
        let Question { collective, root, size, in_place, runtime, method } = question;
        let collective =
            Collective::new(collective.parse().map_err(bad_value)?, machine.0.gpus(), root);
        let request = Request::new(machine.0.clone(), collective.map_err(bad_value)?, size)
            .map_err(bad_value)?;
        let request =
            Request { in_place, runtime: runtime.parse().map_err(bad_value)?, method, ..request }
                .at(size);
        let budget = seconds(budget)?;
        let answer = self.call(py, || self.client.request_plan(&request, budget))?;
        Ok(json!({ "key": answer.entry.key, "plan": objects::plan(&answer.plan), "cached": answer.cached }).to_string())
    }

    fn watch(&self, py: Python, key: &str) -> PyResult<Watch> {
        let entries = self.call(py, || self.client.watch_entry(key))?.boxed().into();
        Ok(Watch { entries, threads: self.threads.clone() })
    }

    fn fetch(&self, py: Python, id: &str) -> PyResult<Vec<u8>> {
        self.call(py, || self.client.fetch_plan(id))
    }

    fn submit(
        &self,
        py: Python,
        compiled: &Compiled,
        machine: &Wired,
        size: u64,
        runtime: &str,
        pin: bool,
    ) -> PyResult<String> {
        let request = Some((&compiled.request(machine, size, runtime)?).into());
        let call = v1::SubmitProgramRequest { request, program: Some((&*compiled.0).into()), pin };
        let answer = self.call(py, || self.client.submit_program(call.clone()))?;
        let (plan, entry) = (answer.plan.unwrap_or_default(), answer.entry.unwrap_or_default());
        let served = entry.plan.as_ref() == Some(&plan);
        Ok(json!({ "key": entry.key, "plan": objects::plan(&plan), "served": served }).to_string())
    }

    fn create_job(&self, py: Python, id: String, spec: JobSpec, deadline: f64) -> PyResult<String> {
        let need = |(collective, root, min_size, max_size): Need| {
            let kind = collective.parse::<Kind>().map_err(bad_value)?.to_wire();
            Ok(v1::Need { kind, root, in_place: false, min_size, max_size })
        };
        let sets = spec.sets.into_iter().map(|(name, groups, needs, lockstep)| {
            let groups = groups.into_iter().map(|ranks| v1::Group { ranks }).collect();
            Ok(v1::GroupSet {
                name,
                groups,
                lockstep,
                needs: needs.into_iter().map(need).collect::<PyResult<_>>()?,
            })
        });
        let spec = v1::JobSpec {
            ranks: spec.ranks.into_iter().map(|(node, gpu)| v1::Place { node, gpu }).collect(),
            group_sets: sets.collect::<PyResult<_>>()?,
            runtime: spec.runtime.parse::<Runtime>().map_err(bad_value)?.to_wire(),
            prefer_plans: spec.prefer_plans,
            measure: false,
            lifetime: spec.lifetime.map(seconds).transpose()?.and_then(|time| time.try_into().ok()),
        };
        let deadline = seconds(deadline)?;
        let call = v1::CreateJobRequest {
            id,
            spec: Some(spec),
            wait: deadline.try_into().ok(),
            budget: None,
        };
        let job = self.call(py, || self.client.create_job_within(call.clone(), deadline))?;
        Ok(objects::job(&job).to_string())
    }

    fn job(&self, py: Python, id: &str) -> PyResult<String> {
        Ok(objects::job(&self.call(py, || self.client.job(id))?).to_string())
    }

    fn end_job(&self, py: Python, id: &str) -> PyResult<()> {
        self.call(py, || self.client.end_job(id)).map(drop)
    }
}

/// Iterates over an entry's states.
#[pyclass(frozen)]
pub struct Watch {
    entries: tokio::sync::Mutex<BoxStream<'static, Result<v1::Entry, Error>>>,
    threads: Arc<tokio::runtime::Runtime>,
}

#[pymethods]
impl Watch {
    fn __iter__(watch: Py<Self>) -> Py<Self> {
        watch
    }

    fn __next__(&self, py: Python) -> PyResult<Option<String>> {
        let next = async { self.entries.lock().await.next().await.transpose() };
        Ok(wait(py, &self.threads, next)?.map(|entry| objects::entry(&entry).to_string()))
    }
}

fn seconds(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| bad_value(format!("{seconds} is not a number of seconds")))
}

/// Lets other Python threads run, and Ctrl-C through.
fn wait<T: Send>(
    py: Python,
    threads: &tokio::runtime::Runtime,
    call: impl Future<Output = Result<T, Error>> + Send,
) -> PyResult<T> {
    let mut call = std::pin::pin!(call);
    let error = loop {
        match py.detach(|| {
            threads.block_on(async { tokio::time::timeout(SIGNAL_POLL, &mut call).await })
        }) {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(error)) => break error,
            Err(_) => py.check_signals()?,
        }
    };
    let raised = ServerError::new_err(error.to_string());
    raised.value(py).setattr("code", code_name(error.code()))?;
    raised.value(py).setattr("reason", error.reason())?;
    Err(raised)
}
