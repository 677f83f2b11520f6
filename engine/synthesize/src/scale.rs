//! Refuses a request whose plan would be too large, before any of it is built.

use collsynth_bound::graph;
use collsynth_formats::msccl_xml::{MOST_ELEMENTS, MOST_RANKS};
use collsynth_model::{Kind, Request};

use crate::SynthesisError;
use crate::quick::Overlay;

/// The most transfers that can be compiled.
pub const MOST_TRANSFERS: usize = 1 << 23;

pub fn check_scale(request: &Request) -> Result<(), SynthesisError> {
    let (gpus, runtime) = (request.topology.gpus(), request.runtime);
    if runtime.reads_xml() && gpus > MOST_RANKS {
        return Err(SynthesisError::TooManyRanks { runtime, gpus });
    }
    // Only an alltoall grows faster than the square of the GPUs.
    if request.collective.kind() != Kind::Alltoall {
        return Ok(());
    }
    let at_most = |limit: usize, hops: Vec<Vec<u16>>| {
        let transfers = hops.iter().flatten().map(|&hops| usize::from(hops)).sum();
        match transfers > limit {
            true => Err(SynthesisError::TooLarge { transfers, limit, runtime }),
            false => Ok(()),
        }
    };
    if runtime.reads_xml() {
        // There a transfer is two steps, and relayed chunks are seldom neighbours that share them.
        let peers = graph::peers(&request.topology, |_| true);
        at_most(gpus * MOST_ELEMENTS / 2, graph::all_hops(&peers))?;
    }
    // A GPU has too few blocks for all the peers of a large cluster, so chunks are relayed there too.
    at_most(MOST_TRANSFERS, Overlay::thinned(&request.topology).hops)
}
