//! The needs in a profile's JSON, for `job create`.

use std::path::Path;

use anyhow::Context;
use collsynth_client::v1;
use collsynth_formats::input::{MAX_FILE_BYTES, read_text};
use collsynth_model::Kind;
use collsynth_proto::WireEnum;
use serde::Deserialize;

#[derive(Deserialize)]
struct Profile {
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

pub struct ProfiledGroup {
    pub gpus: usize,
    pub ranks: Option<Vec<u32>>,
}

impl ProfiledGroup {
    /// Whether it may be the group of these ranks.
    pub fn is(&self, ranks: &[u32]) -> bool {
        self.ranks.as_ref().map_or(ranks.len() == self.gpus, |known| known == ranks)
    }
}

pub fn read_needs(path: &Path) -> anyhow::Result<Vec<(ProfiledGroup, v1::Need)>> {
    let read = || {
        let profile: Profile = serde_json::from_str(&read_text(path, MAX_FILE_BYTES)?)?;
        let needs = profile.needs.into_iter().map(
            |Need { collective, root, gpus, ranks, min_size, max_size }| {
                let kind = collective.parse::<Kind>()?.to_wire();
                Ok((
                    ProfiledGroup { gpus, ranks },
                    v1::Need { kind, root: root.unwrap_or(0), in_place: false, min_size, max_size },
                ))
            },
        );
        needs.collect::<anyhow::Result<_>>()
    };
    read().with_context(|| {
        format!("{} is not what `collsynth profile --json` prints", path.display())
    })
}
