//! Spanning trees, one per chunk, and the schedule that they stand for.

use collsynth_model::{Arrival, Collective, Kind, Rank, Schedule, Transfer};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// Sums flow to the root.
    Inward,
    /// Copies flow from the root.
    Outward,
}

/// Which tree a chunk needs.
#[derive(Clone, Copy)]
pub struct TreeRoot {
    pub chunk: u32,
    pub root: Rank,
    pub direction: Direction,
}

/// The trees that a collective needs with this many chunks per part. An allreduce may root its
/// chunks anywhere, and takes `centres` in turn.
pub fn tree_roots(collective: &Collective, chunks: u32, centres: &[Rank]) -> Vec<TreeRoot> {
    let kind = collective.kind();
    let directions: &[Direction] = match kind {
        Kind::Allreduce => &[Direction::Inward, Direction::Outward],
        Kind::ReduceScatter | Kind::Reduce => &[Direction::Inward],
        _ => &[Direction::Outward],
    };
    let root = |chunk: u32| match kind {
        Kind::Allreduce => centres[chunk as usize / (chunks as usize).div_ceil(centres.len())],
        Kind::Broadcast | Kind::Reduce => collective.root(),
        _ => (chunk / chunks) as Rank,
    };
    let trees = itertools::iproduct!(0..collective.addresses() as u32 * chunks, directions);
    trees.map(|(chunk, &direction)| TreeRoot { chunk, root: root(chunk), direction }).collect()
}

/// For each vertex, the most edges from it down to a leaf. The root is its own parent.
pub fn heights(parents: &[u32]) -> Vec<u32> {
    let mut children = vec![0; parents.len()];
    parents.iter().for_each(|&parent| children[parent as usize] += 1);
    let mut heights = vec![0; parents.len()];
    let mut done: Vec<usize> = (0..parents.len()).filter(|&vertex| children[vertex] == 0).collect();
    while let Some(vertex) = done.pop() {
        let parent = parents[vertex] as usize;
        heights[parent] = heights[parent].max(heights[vertex] + 1);
        children[parent] -= 1;
        if children[parent] == 0 {
            done.push(parent);
        }
    }
    heights
}

/// Sums leave as early as they can and copies as late. Then the edges to and from the leaves,
/// which are most edges, all share one step, and so share their thread blocks.
pub fn schedule(
    collective: &Collective,
    chunks: u32,
    trees: impl Iterator<Item = (TreeRoot, Vec<u32>)>,
) -> Schedule {
    let mut transfers = Vec::new();
    let (mut inward_steps, mut outward_steps) = (0, 0);
    for (TreeRoot { chunk, root, direction }, parents) in trees {
        let heights = heights(&parents);
        let steps =
            if direction == Direction::Inward { &mut inward_steps } else { &mut outward_steps };
        *steps = heights[root].max(*steps);
        for (child, &parent) in parents.iter().enumerate().filter(|&(child, _)| child != root) {
            let (from, to, arrival) = match direction {
                Direction::Inward => (child, parent as Rank, Arrival::Reduce),
                Direction::Outward => (parent as Rank, child, Arrival::Copy),
            };
            transfers.push(Transfer { step: heights[child], from, to, chunk, arrival });
        }
    }
    for copy in transfers.iter_mut().filter(|transfer| transfer.arrival == Arrival::Copy) {
        copy.step = inward_steps + outward_steps - 1 - copy.step;
    }
    Schedule { collective: collective.clone(), chunks, transfers }
}
