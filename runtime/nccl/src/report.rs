//! Which calls ran where, and why.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Mutex, OnceLock};

use collsynth_model::format_size;
use serde::Serialize;
use serde_json::{Value, json};

use crate::comm::{self, Identity, State};
use crate::decide::Times;
use crate::process::{self, SETTINGS, WARNINGS, lock};

#[derive(Clone, Copy, Default, Serialize)]
pub struct Tally {
    min_size: u64,
    max_size: u64,
    on_plan: u64,
    on_nccl: u64,
    /// The sum of the sizes.
    bytes: u64,
    /// The calls on the plan and on NCCL that the agent's news have counted.
    #[serde(skip)]
    counted: (u64, u64),
}

impl Tally {
    #[inline]
    pub fn add(&mut self, size: u64, on_plan: bool) {
        let is_first = self.on_plan + self.on_nccl == 0;
        self.min_size = if is_first { size } else { self.min_size.min(size) };
        self.max_size = self.max_size.max(size);
        self.bytes = self.bytes.saturating_add(size);
        *if on_plan { &mut self.on_plan } else { &mut self.on_nccl } += 1;
    }

    /// The calls on the plan and on NCCL since this was last asked.
    pub fn take_uncounted(&mut self) -> (u64, u64) {
        let (on_plan, on_nccl) = std::mem::replace(&mut self.counted, (self.on_plan, self.on_nccl));
        (self.on_plan - on_plan, self.on_nccl - on_nccl)
    }
}

/// One class of calls on one communicator.
#[derive(Clone, Serialize)]
struct Row {
    collective: &'static str,
    communicator: String,
    rank: usize,
    rank_count: usize,
    /// `None` where the ranks have not met.
    nodes: Option<usize>,
    /// The `RANK` of each rank's process, where all have one.
    ranks: Option<Vec<usize>>,
    root: Option<usize>,
    #[serde(rename = "type")]
    data_type: Option<&'static str>,
    operator: Option<&'static str>,
    #[serde(flatten)]
    tally: Tally,
    reason: Option<String>,
    plan_id: Option<String>,
    in_lockstep: bool,
    times: Option<Times>,
}

/// The rows of communicators that have ended.
static KEPT: Mutex<Vec<Row>> = Mutex::new(Vec::new());

pub fn keep(identity: &Identity, state: &State) {
    lock(&KEPT).extend(rows(identity, state));
}

fn rows(identity: &Identity, state: &State) -> Vec<Row> {
    let mut routes: Vec<_> = state
        .routes
        .iter()
        .filter(|(_, route)| route.tally.on_plan + route.tally.on_nccl > 0)
        .collect();
    routes.sort_by_key(|(class, route)| {
        (class.kind.name(), route.tally.min_size, format!("{class:?}"))
    });
    let rows = routes.into_iter().map(|(class, route)| {
        let own = Some(&*route.reason).filter(|reason| !reason.is_empty());
        let reason =
            if route.is_decided && route.plan.is_none() { own } else { state.barred().or(own) };
        let has_arithmetic = class.kind.sums() && class.refusal.is_none();
        Row {
            collective: class.kind.name(),
            communicator: collsynth_runtime::digest(&[identity.name.as_bytes()])[..12].into(),
            rank: identity.rank,
            rank_count: identity.ranks,
            nodes: state.team.as_ref().and_then(|team| team.nodes()),
            ranks: state.team.as_ref().and_then(|team| team.job_ranks()),
            root: class.kind.has_root().then_some(class.root),
            data_type: has_arithmetic.then(|| class.data_type.name()),
            operator: has_arithmetic.then(|| class.operator.name()),
            tally: route.tally,
            reason: (route.tally.on_nccl > 0)
                .then(|| reason.unwrap_or("the communicator was ended").into()),
            plan_id: route.plan_id.clone(),
            in_lockstep: route.plan.as_ref().is_some_and(|plan| plan.is_tied),
            times: route.times,
        }
    });
    rows.collect()
}

fn all_rows() -> Vec<Row> {
    let mut all = lock(&KEPT).clone();
    for comm in comm::all() {
        all.extend(comm.try_lock().iter().flat_map(|state| rows(&comm.identity, state)));
    }
    all
}

pub fn json() -> Value {
    let (calls, warnings) = (all_rows(), lock(&WARNINGS).clone());
    json!({
        "host": process::host(),
        "pid": std::process::id(),
        "nccl_version": crate::real::version(),
        "calls": calls,
        "warnings": warnings,
    })
}

/// Writes the file that `--report` asks for.
pub fn write() {
    static FAILED: OnceLock<()> = OnceLock::new();
    if let Some(folder) = SETTINGS.as_ref().ok().and_then(|settings| settings.report.as_ref())
        && let Err(error) = write_into(folder)
        && FAILED.set(()).is_ok()
    {
        process::say(&format!(
            "collsynth: warning: cannot write a report in {folder:?}: {error}\n"
        ));
    }
}

fn write_into(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = tempfile::Builder::new()
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(folder)?;
    file.write_all(format!("{:#}\n", json()).as_bytes())?;
    // Containers can have the same host name and process id.
    let (host, (random, pid)) = (process::host().replace('/', "_"), process::identity());
    file.persist(folder.join(format!("{host}-{pid}-{:04x}.json", random as u16)))?;
    Ok(())
}

fn print() {
    let mut text = String::new();
    for row in all_rows() {
        let Tally { min_size, max_size, on_plan, on_nccl, .. } = row.tally;
        let mut sizes = vec![format_size(min_size), format_size(max_size)];
        sizes.dedup();
        let what = [Some(row.collective), row.operator, row.data_type].into_iter().flatten();
        text += &format!(
            "collsynth: rank {} of {}: {} of {}: {on_plan} on a plan, {on_nccl} on NCCL",
            row.rank,
            row.rank_count,
            what.collect::<Vec<_>>().join(" "),
            sizes.join(" to "),
        );
        text.extend(
            row.reason.map(|reason| format!(" ({})", reason.replace(char::is_control, " "))),
        );
        text.extend(row.times.map(|times| {
            let (Times { plan_us, nccl_us, .. }, size) = (times, format_size(times.size));
            format!("; measured at {size}: {plan_us:.1} us on the plan, {nccl_us:.1} on NCCL")
        }));
        text.push('\n');
    }
    process::say(&text);
}

pub fn write_at_exit() {
    static OWNER: OnceLock<u32> = OnceLock::new();
    extern "C" fn at_exit() {
        // A forked child has a copy of the counts, but made none of the calls.
        if OWNER.get() == Some(&std::process::id()) {
            let _ = std::panic::catch_unwind(|| {
                crate::decide::warn_if_staged_in_vain();
                write();
                crate::agent::send_last_news();
                if process::is_on("COLLSYNTH_REPORT") {
                    print();
                }
            });
        }
    }
    if OWNER.set(std::process::id()).is_ok() {
        // SAFETY: a preloaded library stays until the process ends.
        unsafe { libc::atexit(at_exit) };
    }
}
