//! The needs in a profile's JSON, for `job create`.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use collsynth_client::v1;
use collsynth_formats::input::{MAX_FILE_BYTES, read_text};
use collsynth_model::Kind;
use collsynth_proto::WireEnum;
use itertools::Itertools;
use serde::Deserialize;

#[derive(Deserialize)]
struct Profile {
    gpus: Option<usize>,
    needs: Vec<Need>,
}

#[derive(Deserialize)]
struct Need {
    collective: String,
    root: Option<u32>,
    gpus: usize,
    ranks: Option<Vec<u32>>,
    min_size: u64,
    max_size: u64,
}

impl Need {
    /// A log may know only how large a group is.
    fn may_be_of(&self, group: &v1::Group) -> bool {
        self.ranks.as_ref().map_or(group.ranks.len() == self.gpus, |known| *known == group.ranks)
    }

    fn to_wire(&self) -> anyhow::Result<v1::Need> {
        let &Self { min_size, max_size, root, .. } = self;
        let kind = self.collective.parse::<Kind>()?.to_wire();
        Ok(v1::Need { kind, root: root.unwrap_or(0), in_place: false, min_size, max_size })
    }
}

/// Gives each need to the set that has its group, or else to a new set. Warns where the job's calls
/// are likely to miss them.
pub fn add_needs(
    path: &Path,
    job_ranks: usize,
    sets: &mut Vec<v1::GroupSet>,
) -> anyhow::Result<()> {
    let not_a_profile =
        || format!("{} is not what `collsynth profile --json` prints", path.display());
    let text = read_text(path, MAX_FILE_BYTES).with_context(not_a_profile)?;
    let profile: Profile = serde_json::from_str(&text).with_context(not_a_profile)?;
    if profile.needs.is_empty() {
        let why = "the profile has no call that a plan could take: see its notes";
        ensure!(sets.iter().any(|set| !set.needs.is_empty()), why);
        eprintln!("warning: {why}");
    } else if let Some(gpus) = profile.gpus.filter(|&gpus| gpus != job_ranks) {
        eprintln!(
            "warning: the profile has {gpus} ranks and the job {job_ranks}. Its plans serve only \
             the groups and sizes that were profiled, so they may match none of the job's calls"
        );
    }
    let declared = sets.len();
    for need in &profile.needs {
        let known = sets.iter().position(|set| set.groups.iter().any(|it| need.may_be_of(it)));
        let index = match (known, &need.ranks) {
            (Some(index), _) => index,
            (None, Some(ranks)) => {
                let name = format!("profiled-{}", sets.len());
                let groups = vec![v1::Group { ranks: ranks.clone() }];
                sets.push(v1::GroupSet { name, groups, ..Default::default() });
                sets.len() - 1
            }
            (None, None) => bail!(
                "the profile has a group of {} GPUs, but not its ranks: name it with --tp, --pp, --dp or --groups",
                need.gpus
            ),
        };
        let need = need.to_wire().with_context(not_a_profile)?;
        if !sets[index].needs.contains(&need) {
            sets[index].needs.push(need);
        }
    }
    // A profile of some ranks has only their groups, and the others' would get nothing.
    let covered = sets[declared..].iter().flat_map(|set| &set.groups[0].ranks).unique().count();
    if declared < sets.len() && covered < job_ranks {
        eprintln!(
            "warning: the profile has groups that are none of the job's, with {covered} of its \
             {job_ranks} ranks. Other groups like them get no plans unless --tp, --pp, --dp or \
             --groups names them"
        );
    }
    Ok(())
}
