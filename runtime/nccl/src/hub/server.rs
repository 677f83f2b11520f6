//! The hub: one thread, which counts each communicator's ranks and says how each round ends.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Mutex;
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::socket::{Backlog, listen};
use rustc_hash::FxHashMap;

use super::frame::{self, Answer, MOST_REQUEST_BYTES, Post, Request, Said, SignIn, Wish};
use super::{Hub, Secret};
use crate::meeting::poll_for;
use crate::process::lock;

/// What a connection may send before it has shown the secret.
const MOST_STRANGER_BYTES: usize = 256;
/// A rank that has posted is reading, so a write waits only for one that is gone.
const WRITE_PATIENCE: Duration = Duration::from_secs(30);

/// With the process that it runs in, since a forked child has no such thread.
static STARTED: Mutex<Option<(u32, Hub)>> = Mutex::new(None);
/// Held while the ranks are told of a round, so that an exit does not come between two of them.
static TELLING: Mutex<()> = Mutex::new(());

pub fn start(host: SocketAddr) -> io::Result<Hub> {
    extern "C" fn at_exit() {
        if STARTED.try_lock().is_ok_and(|it| it.is_some_and(|it| it.0 == std::process::id())) {
            poll_for(Duration::from_secs(1), || TELLING.try_lock().map(std::mem::forget).is_ok());
        }
    }
    let mut started = lock(&STARTED);
    let is_ours = |it: &(u32, Hub)| it.0 == std::process::id() && it.1.address.ip() == host.ip();
    if let Some((_, hub)) = started.filter(is_ours) {
        return Ok(hub);
    }
    let listener = TcpListener::bind(host)?;
    // All ranks come at once.
    listen(&listener, Backlog::MAXALLOWABLE)?;
    listener.set_nonblocking(true)?;
    let mut hub = Hub { address: listener.local_addr()?, secret: Secret::default() };
    getrandom::fill(&mut hub.secret).map_err(|error| io::Error::other(error.to_string()))?;
    let events = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    events.add(&listener, readable(listener.as_raw_fd()))?;
    let (guests, rooms) = Default::default();
    let server = Server { listener, events, secret: hub.secret, guests, rooms };
    std::thread::Builder::new().name("collsynth-hub".into()).spawn(|| server.run())?;
    // SAFETY: a preloaded library stays until the process ends.
    unsafe { libc::atexit(at_exit) };
    *started = Some((std::process::id(), hub));
    Ok(hub)
}

fn readable(socket: RawFd) -> EpollEvent {
    EpollEvent::new(EpollFlags::EPOLLIN, socket as u64)
}

struct Guest {
    socket: TcpStream,
    read: Vec<u8>,
    room: Option<String>,
    speaks: bool,
}

#[derive(Default)]
struct Room {
    signatures: u32,
    /// Those that are still connected.
    present: u32,
    /// The number of the last call whose rounds were cancelled.
    cancelled: u64,
    posts: Vec<(RawFd, Post)>,
}

fn all_said(posts: &[(RawFd, Post)]) -> impl Iterator<Item = &Said> {
    posts.iter().flat_map(|(_, post)| &post.said)
}

struct Server {
    listener: TcpListener,
    events: Epoll,
    secret: Secret,
    guests: FxHashMap<RawFd, Guest>,
    rooms: FxHashMap<String, Room>,
}

impl Server {
    fn run(mut self) {
        let mut events = [EpollEvent::empty(); 64];
        loop {
            let count = self.events.wait(&mut events, EpollTimeout::NONE).unwrap_or(0);
            for socket in events[..count].iter().map(|event| event.data() as RawFd) {
                if socket != self.listener.as_raw_fd() {
                    self.hear(socket).unwrap_or_else(|| self.part_with(socket));
                } else if self.accept().is_err() {
                    std::thread::sleep(Duration::from_millis(1));
                }
            }
        }
    }

    fn accept(&mut self) -> io::Result<()> {
        let (socket, _) = self.listener.accept()?;
        // The job needs descriptors too. A communicator whose ranks are turned away stays on NCCL.
        if (self.guests.len() as u64) < getrlimit(Resource::RLIMIT_NOFILE)?.0 / 2 {
            socket.set_nodelay(true)?;
            socket.set_write_timeout(Some(WRITE_PATIENCE))?;
            self.events.add(&socket, readable(socket.as_raw_fd()))?;
            self.guests.insert(
                socket.as_raw_fd(),
                Guest { socket, read: Vec::new(), room: None, speaks: false },
            );
        }
        Ok(())
    }

    /// `None` for a guest that has gone, or that is none of ours.
    fn hear(&mut self, socket: RawFd) -> Option<()> {
        let (guest, mut bytes) = (self.guests.get_mut(&socket)?, [0; 16 << 10]);
        let length = match guest.socket.read(&mut bytes) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Some(()),
            read => read.ok().filter(|&length| length > 0)?,
        };
        guest.read.extend(&bytes[..length]);
        let most = if guest.room.is_some() { MOST_REQUEST_BYTES } else { MOST_STRANGER_BYTES };
        (guest.read.len() <= most).then_some(())?;
        while let Some(request) = frame::take::<Request>(&mut self.guests.get_mut(&socket)?.read) {
            self.grant(socket, request.ok()?.wish?)?;
        }
        Some(())
    }

    fn grant(&mut self, socket: RawFd, wish: Wish) -> Option<()> {
        let guest = self.guests.get_mut(&socket)?;
        if let (Wish::SignIn(SignIn { secret, room, speaks }), None) = (&wish, &guest.room) {
            (*secret == self.secret).then_some(())?;
            let room = self.rooms.entry(guest.room.insert(room.clone()).clone()).or_default();
            guest.speaks = *speaks;
            room.signatures += 1;
            room.present += 1;
        }
        let name = guest.room.clone()?;
        let room = self.rooms.get_mut(&name)?;
        match wish {
            Wish::SignIn(_) | Wish::Count(()) => {
                let answer = Answer { signatures: room.signatures, ..Answer::default() };
                guest.socket.write_all(&frame::encode(&answer)).ok()?;
            }
            Wish::Cancel(call) => self.cancel(&name, call),
            Wish::Post(post) => {
                // A rank that is at a later call will not come back for an earlier one.
                let at = room.posts.first().map_or(post.call, |(_, first)| first.call);
                let over = if at == post.call { 0 } else { at.min(post.call) };
                let is_over = over > 0 || post.call <= room.cancelled;
                room.posts.push((socket, post));
                if is_over {
                    self.cancel(&name, over);
                } else if room.posts.iter().map(|(_, post)| post.said.len()).sum::<usize>()
                    == room.signatures as usize
                {
                    let posts = std::mem::take(&mut room.posts);
                    self.tell(&posts, &all_messages(&posts));
                }
            }
        }
        Some(())
    }

    fn cancel(&mut self, name: &str, call: u64) {
        let Some(Room { cancelled, posts, .. }) = self.rooms.get_mut(name) else { return };
        *cancelled = call.max(*cancelled);
        let ended = Vec::from_iter(posts.extract_if(.., |(_, post)| post.call <= *cancelled));
        self.tell(&ended, &Answer::default());
    }

    fn tell(&mut self, posts: &[(RawFd, Post)], answer: &Answer) {
        let (answer, _telling) = (frame::encode(answer), lock(&TELLING));
        for guest in posts.iter().filter_map(|(socket, _)| self.guests.get(socket)) {
            if (&guest.socket).write_all(&answer).is_err() {
                let _ = guest.socket.shutdown(std::net::Shutdown::Both);
            }
        }
    }

    fn part_with(&mut self, socket: RawFd) {
        let Some(guest) = self.guests.remove(&socket) else { return };
        // A forked child may keep the socket open, and so among the events.
        let _ = self.events.delete(&guest.socket);
        let Some(name) = guest.room else { return };
        // No round can succeed without it.
        if guest.speaks {
            self.cancel(&name, u64::MAX);
        }
        let Some(room) = self.rooms.get_mut(&name) else { return };
        room.present -= 1;
        if room.present == 0 {
            self.rooms.remove(&name);
        }
    }
}

fn all_messages(posts: &[(RawFd, Post)]) -> Answer {
    let mut answer = Answer { said: vec![u32::MAX; all_said(posts).count()], ..Answer::default() };
    let mut known = FxHashMap::default();
    for Said { rank, message } in all_said(posts) {
        let which = *known.entry(message).or_insert_with(|| {
            answer.messages.push(message.clone());
            answer.messages.len() as u32 - 1
        });
        answer.said.get_mut(*rank as usize).into_iter().for_each(|said| *said = which);
    }
    answer
}
