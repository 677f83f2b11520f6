//! Canonical numberings, in which groups that are renumbered copies of each other ask alike.

use std::sync::Arc;

use collsynth_model::{Collective, Kind, MAX_RANKS, Request, Topology};
use collsynth_proto::v1;
use collsynth_renumber::canonical;
use prost::Message;
use sha2::{Digest, Sha256};

/// A group's topology in its canonical numbering, in which the root is rank 0.
pub struct Numbering {
    topology: Topology,
    pub hash: [u8; 32],
    pub group_ranks: Vec<u32>,
}

impl Numbering {
    /// The request that all groups with this numbering share.
    pub fn request(&self, kind: Kind, size: u64) -> anyhow::Result<Request> {
        let collective = Collective::new(kind, self.topology.gpus(), 0)?;
        Ok(Request::new(self.topology.clone(), collective, size)?)
    }
}

/// Those found lately. That takes seconds for thousands of ranks, which the next such job is spared.
pub struct Numberings(quick_cache::sync::Cache<([u8; 32], Option<usize>), Arc<Numbering>, Routes>);

#[derive(Clone)]
struct Routes;

impl<Key> quick_cache::Weighter<Key, Arc<Numbering>> for Routes {
    fn weight(&self, _: &Key, numbering: &Arc<Numbering>) -> u64 {
        // A small numbering's links weigh more than its routes.
        numbering.topology.gpus().pow(2).max(1000) as u64
    }
}

impl Default for Numberings {
    fn default() -> Self {
        // With so few items expected there is one shard, so one numbering may take all the room.
        Self(quick_cache::sync::Cache::with_weighter(32, 3 * MAX_RANKS.pow(2) as u64, Routes))
    }
}

impl Numberings {
    pub fn of(&self, topology: &Topology, root: Option<usize>) -> Arc<Numbering> {
        let find = || {
            let canonical = canonical(topology, root);
            Ok::<_, std::convert::Infallible>(Arc::new(Numbering {
                hash: hash(&canonical.topology),
                group_ranks: canonical.original.iter().map(|&rank| rank as u32).collect(),
                topology: canonical.topology,
            }))
        };
        let Ok(numbering) = self.0.get_or_insert_with(&(hash(topology), root), find);
        numbering
    }
}

fn hash(topology: &Topology) -> [u8; 32] {
    Sha256::digest(v1::Topology::from(topology).encode_to_vec()).into()
}
