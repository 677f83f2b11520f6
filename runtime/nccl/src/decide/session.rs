//! The rounds of one decision.

use std::fmt::Display;
use std::time::{Duration, Instant};

use collsynth_model::Rank;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::comm::Comm;
use crate::meeting::{Meeting, Presence, poll_for};

/// For any one stage, once all ranks have come. Compiling a kernel takes longest.
const PATIENCE: Duration = Duration::from_secs(120);

/// Why a decision ended early. All ranks get the same.
pub enum Stop {
    /// A later call may try again.
    Missed,
    /// This class goes to NCCL.
    Class(String),
    /// Every call does.
    Communicator(String),
}

impl Stop {
    /// For a stage whose failure says nothing about other classes.
    pub fn of_class_only(self) -> Self {
        if let Self::Communicator(cause) = self { Self::Class(cause) } else { self }
    }
}

pub struct Session<'a> {
    meeting: &'a mut Meeting,
    pub comm: &'a Comm,
    /// In a tie, those of its groups come one after another.
    pub rank: Rank,
    pub groups: usize,
    call: u64,
}

impl<'a> Session<'a> {
    pub fn new(meeting: &'a mut Meeting, comm: &'a Comm, groups: usize, call: u64) -> Self {
        Self { rank: meeting.rank, meeting, comm, groups, call }
    }

    /// Every rank's value, or the first rank's failure.
    pub fn share<T: Serialize + DeserializeOwned>(
        &mut self,
        own: Result<T, impl Display>,
    ) -> Result<Vec<T>, Stop> {
        self.share_within(PATIENCE, own)
    }

    pub fn share_within<T: Serialize + DeserializeOwned>(
        &mut self,
        patience: Duration,
        own: Result<T, impl Display>,
    ) -> Result<Vec<T>, Stop> {
        let message =
            serde_json::to_vec(&own.map_err(|cause| cause.to_string())).or(Err(Stop::Missed))?;
        let start = Instant::now();
        let (is_late, is_stopped) = (|| start.elapsed() > patience, || self.comm.is_stopped());
        let messages =
            self.meeting.round(self.call, &message, is_late, is_stopped).ok_or(Stop::Missed)?;
        let read = |message: &Vec<u8>| {
            serde_json::from_slice(message)
                .unwrap_or_else(|_| Err("the ranks run different releases of collsynth".into()))
        };
        messages.iter().map(read).collect::<Result<_, String>>().map_err(Stop::Communicator)
    }

    /// This rank's own value, once all ranks have theirs.
    pub fn confirm<T>(&mut self, own: Result<T, impl Display>) -> Result<T, Stop> {
        self.share(own.as_ref().map(drop))?;
        own.or(Err(Stop::Missed))
    }

    /// The first rank's reason not to go on, if any has one. That is no failure, and gets no warning.
    pub fn objection(&mut self, own: Option<String>) -> Result<Option<String>, Stop> {
        Ok(self.share(Ok::<_, String>(own))?.into_iter().flatten().next())
    }

    /// The value that one rank makes.
    pub fn hear<T: Serialize + DeserializeOwned>(
        &mut self,
        speaker: Rank,
        make: impl FnOnce() -> Result<T, String>,
    ) -> Result<T, Stop> {
        // A list, since JSON cannot tell a missing value from one that is `None`.
        let own =
            if self.rank == speaker { make().map(|value| vec![value]) } else { Ok(Vec::new()) };
        self.share(own)?.swap_remove(speaker).pop().ok_or(Stop::Missed)
    }

    /// Waits for something on this rank alone.
    pub fn wait(&self, mut is_done: impl FnMut() -> bool) -> Result<(), Stop> {
        let in_time = poll_for(PATIENCE, || self.comm.is_stopped() || is_done());
        if in_time && !self.comm.is_stopped() { Ok(()) } else { Err(Stop::Missed) }
    }

    /// For a call of CUDA's that waits for the whole GPU. A kernel of the job's may be waiting there
    /// for a later call, so we must be able to walk away.
    pub fn aside<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Stop> {
        let thread = std::thread::Builder::new().name("collsynth".into());
        let thread = thread.spawn(work).or(Err(Stop::Missed))?;
        self.wait(|| thread.is_finished())?;
        thread.join().or(Err(Stop::Missed))
    }

    /// The same for all ranks of one node, and for no others.
    pub fn node(&self) -> u64 {
        self.meeting.node
    }

    pub fn presence(&self) -> Presence {
        self.meeting.presence()
    }
}
