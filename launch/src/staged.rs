//! The files of a staged job: its plans, renumbered for their groups, and their index.

use std::collections::{BTreeMap, HashMap};

use anyhow::Context;
use collsynth_client::{Client, v1};
use collsynth_model::PlanId;
use collsynth_proto::job::{UsedPlan, parts_of, tie_of, used_plan};
use collsynth_proto::objects::runtime_name;
use collsynth_proto::{decode_plan, decode_program, encode_plan, objects};
use collsynth_renumber::renumbered;
use collsynth_verify::verify;
use serde_json::{Value, json};

pub const INDEX: &str = "job.json";
const FORMAT_VERSION: u32 = 1;

/// The name under which this plan file is staged.
pub fn plan_name(file: &[u8]) -> String {
    format!("{}.plan", PlanId::of(file))
}

/// Fetches the job's plans, and gives `write` each file's name and content, the index last.
pub async fn write_files(
    client: &Client,
    id: &str,
    job: &v1::Job,
    mut write: impl FnMut(&str, &[u8]) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut names = HashMap::new();
    for key in job.bindings.iter().filter_map(used_plan) {
        if names.contains_key(&key) {
            continue;
        }
        let file = client.fetch_plan(key.0).await?;
        let new_rank: Vec<_> = key.1.iter().map(|&rank| rank as usize).collect();
        let renumber = move || match &new_rank[..] {
            // A tie's plan is in the job's own numbering.
            [] => anyhow::Ok(verify(decode_program(&file)?).map(|_| file)?),
            _ => Ok(encode_plan(&renumbered(decode_plan(&file)?, &new_rank)?)),
        };
        let file = tokio::task::spawn_blocking(renumber)
            .await?
            .with_context(|| format!("plan {:.12}", key.0))?;
        let name = plan_name(&file);
        write(&name, &file)?;
        names.insert(key, name);
    }
    let index = index(id, job, &names).context("the server's job is incomplete")?;
    write(INDEX, format!("{index:#}\n").as_bytes())
}

fn index(id: &str, job: &v1::Job, names: &HashMap<UsedPlan, String>) -> Option<Value> {
    let spec = job.spec.as_ref()?;
    let mut groups = BTreeMap::<_, Vec<Value>>::new();
    for binding in &job.bindings {
        let (set, group, need) = parts_of(spec, binding)?;
        let mut object = objects::binding(binding, need);
        object["plan_id"] = json!(used_plan(binding).map(|(id, _)| id));
        object["file"] = json!(used_plan(binding).and_then(|used| names.get(&used)));
        if let Some(tie) = tie_of(set, binding) {
            object["tied_groups"] = json!(tie.groups);
        }
        groups.entry((&set.name, &group.ranks, binding.group)).or_default().push(object);
    }
    let groups = groups.into_iter().map(
        |((set, ranks, number), bindings)| json!({ "set": set, "number": number, "ranks": ranks, "bindings": bindings }),
    );
    let places = spec.ranks.iter().map(|place| json!({ "node": place.node, "gpu": place.gpu }));
    Some(json!({
        "format_version": FORMAT_VERSION,
        "id": id,
        "job_version": job.version,
        "runtime": runtime_name(spec.runtime),
        "ranks": Value::from_iter(places),
        "groups": Value::from_iter(groups),
    }))
}
