//! A person's hints on the shape of a plan, as in TACCL (arXiv 2111.04867).

/// All nodes are alike, and but for `symmetries` a GPU is named by its number within its node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sketch {
    pub nodes: usize,
    /// Groups of GPUs in which each has one port for all that it sends, and one to receive.
    pub switches: Vec<Vec<usize>>,
    pub policy: Option<Policy>,
    pub crossings: Crossings,
    /// (GPU, sender): that GPU's chunks pass between nodes only through its senders here. If this
    /// is empty, any sender will do.
    pub relays: Vec<(usize, usize)>,
    /// Whether a sender ships its own chunks before those that it relays.
    pub own_chunks_first: bool,
    /// (offset, group): the plan stays the same when each run of `group` ranks turns by `offset`.
    pub symmetries: Vec<(usize, usize)>,
    /// The chunks that each part is cut into.
    pub chunks: u32,
}

/// Decides between plans that are about as fast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// As few pairs as possible talk through a switch, as in a ring.
    FewestPeers,
    MostPeers,
    /// The busiest link inside a node carries as little as possible.
    LowestPeak,
    /// The idlest link inside a node carries as much as possible.
    HighestFloor,
}

/// Which GPUs may send to which GPUs of every other node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Crossings {
    All,
    SameNumber,
    /// (sender, receiver).
    Listed(Vec<(usize, usize)>),
}

impl Crossings {
    pub fn allow(&self, sender: usize, receiver: usize) -> bool {
        match self {
            Crossings::All => true,
            Crossings::SameNumber => sender == receiver,
            Crossings::Listed(pairs) => pairs.contains(&(sender, receiver)),
        }
    }
}

impl Sketch {
    /// The method of the plans that obey a sketch without a solver.
    pub const GREEDY_METHOD: &str = "sketch-greedy";

    /// One that rules out nothing but a detour through a third node.
    pub fn open(nodes: usize) -> Self {
        Self {
            nodes,
            switches: Vec::new(),
            policy: None,
            crossings: Crossings::All,
            relays: Vec::new(),
            own_chunks_first: false,
            symmetries: Vec::new(),
            chunks: 1,
        }
    }

    /// Makes two sketches that differ only in the order of their lists equal.
    pub fn normalized(mut self) -> Self {
        fn tidy<T: Ord>(list: &mut Vec<T>) {
            list.sort_unstable();
            list.dedup();
        }
        self.switches.iter_mut().for_each(tidy);
        tidy(&mut self.switches);
        if let Crossings::Listed(pairs) = &mut self.crossings {
            tidy(pairs);
        }
        tidy(&mut self.relays);
        tidy(&mut self.symmetries);
        self
    }
}
