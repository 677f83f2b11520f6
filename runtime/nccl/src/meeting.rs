//! How ranks talk, without the GPUs or NCCL: through a file in their node's shared memory. Where
//! there are several nodes, the first rank to sign each file speaks for its node at the hub.
//!
//! In a round every rank posts a message and gets those of all. Any rank may cancel the rounds of
//! a call instead. The file's lock makes the two exclusive, so a round succeeds on all ranks or on
//! none, and no rank needs to wait for ever.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use collsynth_model::Rank;
use collsynth_runtime::digest;
use nix::fcntl::{FcntlArg, fcntl};
use prost::Message;

use crate::hub::{Answer, Link, Said};

/// On one node.
pub const MOST_RANKS: usize = 64;
/// For the speaker's word, which is longer than it waits for the hub itself.
const SPEAKER_PATIENCE: Duration = Duration::from_secs(300);

// The file starts with these words. The messages follow, one after the other.
const SIGNATURES: usize = 0;
/// The number of the last call whose rounds were cancelled.
const CANCELLED: usize = 1;
/// A random number, which tells this node from the others. Their host names may be the same.
const NODE: usize = 2;
/// Two rows of posts, which rounds take in turn: a rank may post before all have read the last.
const POSTS: usize = 3;
/// The call's number, the round's, and the start and length of the message.
const POST_WORDS: usize = 4;
const WORDS: usize = POSTS + 2 * MOST_RANKS * POST_WORDS;

fn row_of(round: u64) -> usize {
    POSTS + (round % 2) as usize * MOST_RANKS * POST_WORDS
}

struct Shared(File);

impl Shared {
    fn locked<T>(&self, action: impl FnOnce([u64; WORDS]) -> io::Result<T>) -> io::Result<T> {
        while let Err(error) = self.0.lock() {
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        // A new file is empty, which reads as zeros.
        let mut bytes = [[0; 8]; WORDS];
        let read = self.0.read_at(bytes.as_flattened_mut(), 0);
        let outcome = read.and_then(|_| action(bytes.map(u64::from_ne_bytes)));
        let _ = self.0.unlock();
        outcome
    }

    fn set(&self, first: usize, words: &[u64]) -> io::Result<()> {
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        self.0.write_all_at(&bytes, 8 * first as u64)
    }
}

/// The file, while ranks still come to it. Its name goes when this does.
pub struct Room {
    file: Arc<Shared>,
    path: PathBuf,
    node: u64,
    /// How many ranks signed before this one.
    place: usize,
}

impl Room {
    pub fn sign_in(name: &str) -> io::Result<Self> {
        let name = digest(&[name.as_bytes(), crate::process::host_id().as_encoded_bytes()]);
        let path = PathBuf::from(format!("/dev/shm/collsynth-{name}"));
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let file = options.open(&path)?;
        if file.metadata()?.uid() != nix::unistd::geteuid().as_raw() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let mut room = Self { file: Arc::new(Shared(file)), path, node: 0, place: 0 };
        let random = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        (room.node, room.place) = room.file.locked(|mut words| {
            let place = words[SIGNATURES] as usize;
            words[SIGNATURES] += 1;
            if place == 0 {
                words[NODE] = random;
            }
            room.file.set(0, &words).map(|()| (words[NODE], place))
        })?;
        Ok(room)
    }

    pub fn signatures(&self) -> usize {
        self.file.locked(|words| Ok(words[SIGNATURES] as usize)).unwrap_or(0)
    }

    pub fn signed_first(&self) -> bool {
        self.place == 0
    }

    /// `link` is for ranks on several nodes.
    pub fn into_meeting(self, rank: Rank, link: Option<Link>) -> Meeting {
        let mut meeting = self.into_meeting_of_node(rank);
        match link {
            None => (meeting.place, meeting.role) = (rank, Role::AllAreHere),
            Some(link) => meeting.link_up(link),
        }
        meeting
    }

    /// For ranks on several nodes that have yet to learn where their hub is.
    pub fn into_meeting_of_node(self, rank: Rank) -> Meeting {
        let (file, present, place) = (self.file.clone(), self.signatures(), self.place);
        Meeting { file, role: Role::Listens, node: self.node, rank, place, present, rounds: 0 }
    }

    /// For a room in which no meeting is held. It has use only once all ranks have made theirs.
    pub fn board(&self) -> io::Result<Board> {
        fcntl(&self.file.0, FcntlArg::F_OFD_SETLK(&byte(self.place, libc::F_RDLCK)))?;
        Ok(Board { file: self.file.clone(), place: self.place })
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

enum Role {
    AllAreHere,
    Speaks(Link),
    Listens,
}

pub struct Meeting {
    file: Arc<Shared>,
    role: Role,
    pub node: u64,
    pub rank: Rank,
    /// This rank's among those of the node, and their number.
    place: usize,
    present: usize,
    /// Those on the node that have succeeded.
    rounds: u64,
}

impl Meeting {
    pub fn is_first_on_node(&self) -> bool {
        self.place == 0
    }

    pub fn link_up(&mut self, link: Link) {
        if self.is_first_on_node() {
            self.role = Role::Speaks(link);
        }
    }

    /// The messages by rank, or `None` on all ranks. Calls are numbered from 1.
    pub fn round(
        &mut self,
        call: u64,
        message: &[u8],
        is_late: impl Fn() -> bool,
        is_stopped: impl Fn() -> bool,
    ) -> Option<Vec<Vec<u8>>> {
        let gives_up = || is_late() || is_stopped();
        if matches!(self.role, Role::AllAreHere) {
            return self.on_node(call, message, gives_up);
        }
        let own = Said { rank: self.rank as u32, message: message.into() };
        let gathered = self.on_node(call, &own.encode_to_vec(), gives_up)?;
        let mut answer = Vec::new();
        if let Role::Speaks(link) = &mut self.role {
            let said = gathered.iter().flat_map(|it| Said::decode(&it[..])).collect();
            answer = link.round(call, said, is_late, &is_stopped).encode_to_vec();
        }
        // The round may have succeeded on the other nodes, so it is too late to give up.
        let start = Instant::now();
        let told =
            self.on_node(call, &answer, || is_stopped() || start.elapsed() > SPEAKER_PATIENCE)?;
        Answer::decode(&told.first()?[..]).ok()?.messages()
    }

    /// A round of this node's ranks alone. The messages are in the order in which those signed in.
    pub fn on_node(
        &mut self,
        call: u64,
        message: &[u8],
        gives_up: impl Fn() -> bool,
    ) -> Option<Vec<Vec<u8>>> {
        let (Shared(file), round) = (&*self.file, self.rounds);
        let row = row_of(round);
        let posted = self.file.locked(|words| {
            if words[CANCELLED] >= call {
                return Err(io::ErrorKind::TimedOut.into());
            }
            let start = file.metadata()?.len();
            file.write_all_at(message, start)?;
            self.file
                .set(row + self.place * POST_WORDS, &[call, round, start, message.len() as u64])
        });
        let look = |words: [u64; WORDS]| {
            let posts = words[row..].chunks(POST_WORDS).take(self.present);
            if posts.clone().all(|post| post[..2] == [call, round]) {
                let read = |post: &[u64]| {
                    let mut message = vec![0; post[3] as usize];
                    file.read_exact_at(&mut message, post[2]).map(|()| message)
                };
                return posts.map(read).collect::<io::Result<_>>().map(Some);
            }
            if words[CANCELLED] >= call || gives_up() {
                self.file.set(CANCELLED, &[call.max(words[CANCELLED])])?;
                return Err(io::ErrorKind::TimedOut.into());
            }
            Ok(None)
        };
        let messages = posted.and_then(|()| poll(|| self.file.locked(look).transpose()));
        match messages {
            Ok(_) => self.rounds += 1,
            Err(_) => self.cancel(call),
        }
        messages.ok()
    }

    /// Ends the rounds of this call that this rank has not joined.
    pub fn cancel(&mut self, call: u64) {
        if let Role::Speaks(link) = &mut self.role {
            link.cancel(call);
        }
        let _ = self.file.locked(|words| self.file.set(CANCELLED, &[call.max(words[CANCELLED])]));
    }

    pub fn presence(&self) -> Presence {
        Presence(self.file.clone())
    }
}

/// Tells which ranks may still touch each other's memory. It is a lock on the file, so a rank that
/// dies has left too.
pub struct Presence(Arc<Shared>);

impl Presence {
    pub fn enter(&self) -> io::Result<()> {
        Ok(fcntl(&self.0.0, FcntlArg::F_OFD_SETLK(&byte(0, libc::F_RDLCK))).map(drop)?)
    }

    pub fn leave(&self) {
        let _ = fcntl(&self.0.0, FcntlArg::F_OFD_SETLK(&byte(0, libc::F_UNLCK)));
    }

    pub fn others_have_left(&self) -> bool {
        is_unlocked(&self.0, 0)
    }
}

pub type Note = [u64; POST_WORDS];

/// Short notes of a node's ranks. Unlike a meeting's messages they take no more room over time, since
/// each replaces the one before the last.
pub struct Board {
    file: Arc<Shared>,
    place: usize,
}

impl Board {
    pub fn post(&self, round: u64, note: Note) -> io::Result<()> {
        self.file.locked(|_| self.file.set(row_of(round) + self.place * POST_WORDS, &note))
    }

    /// For each rank, the note of this round, or an older one.
    pub fn read(&self, round: u64) -> io::Result<Vec<Note>> {
        self.file.locked(|words| {
            let notes = words[row_of(round)..].as_chunks().0;
            Ok(notes
                .iter()
                .take(words[SIGNATURES].min(MOST_RANKS as u64) as usize)
                .copied()
                .collect())
        })
    }

    /// Whether that rank has dropped its board, or has died.
    pub fn has_left(&self, place: usize) -> bool {
        place != self.place && is_unlocked(&self.file, place)
    }
}

impl Drop for Board {
    /// A forked child may keep the file open.
    fn drop(&mut self) {
        let _ = fcntl(&self.file.0, FcntlArg::F_OFD_SETLK(&byte(self.place, libc::F_UNLCK)));
    }
}

fn is_unlocked(Shared(file): &Shared, place: usize) -> bool {
    let mut lock = byte(place, libc::F_WRLCK);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok() && i32::from(lock.l_type) == libc::F_UNLCK
}

fn byte(place: usize, kind: i32) -> libc::flock {
    libc::flock { l_type: kind as i16, l_whence: 0, l_start: place as i64, l_len: 1, l_pid: 0 }
}

/// Asks until there is an answer, and sleeps ever longer in between.
pub fn poll<T>(mut ask: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(answer) = ask() {
            return answer;
        }
        let nap = start.elapsed() / 4;
        std::thread::sleep(nap.clamp(Duration::from_micros(50), Duration::from_millis(10)));
    }
}

/// Whether `is_done` came true in time.
pub fn poll_for(patience: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    poll(|| if is_done() { Some(true) } else { (start.elapsed() > patience).then_some(false) })
}
