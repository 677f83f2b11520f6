//! One rank's connection to the hub, for one communicator.

use std::io::{self, ErrorKind, Read};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use super::Hub;
use super::frame::{self, Answer, Post, Request, Said, SignIn, Wish};

/// For the hub to take a rank in, and to count the ranks.
const PATIENCE: Duration = Duration::from_secs(20);
/// For the hub's word on a round that this rank has cancelled. The round may have succeeded.
const LAST_PATIENCE: Duration = Duration::from_secs(120);
const NAP: Duration = Duration::from_millis(50);

pub struct Link {
    pub hub: Hub,
    /// `None` once it has failed. The hub then cancels all rounds of the others.
    socket: Option<TcpStream>,
    read: Vec<u8>,
}

impl Link {
    pub fn sign_in(hub: Hub, room: &str, speaks: bool) -> io::Result<Self> {
        let socket = TcpStream::connect_timeout(&hub.address, PATIENCE)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(NAP))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        let mut link = Self { hub, socket: Some(socket), read: Vec::new() };
        link.ask(Wish::SignIn(SignIn { secret: hub.secret.into(), room: room.into(), speaks }))?;
        Ok(link)
    }

    pub fn signatures(&mut self) -> io::Result<usize> {
        Ok(self.ask(Wish::Count(()))?.signatures as usize)
    }

    /// The hub alone says whether a round took place, so all nodes hear the same.
    pub fn round(
        &mut self,
        call: u64,
        said: Vec<Said>,
        is_late: impl Fn() -> bool,
        is_stopped: impl Fn() -> bool,
    ) -> Answer {
        self.send(Wish::Post(Post { call, said }));
        let answer = self.receive(|| is_late() || is_stopped()).or_else(|_| {
            self.cancel(call);
            let start = Instant::now();
            self.receive(|| is_stopped() || start.elapsed() > LAST_PATIENCE)
        });
        answer.inspect_err(|_| self.socket = None).unwrap_or_default()
    }

    pub fn cancel(&mut self, call: u64) {
        self.send(Wish::Cancel(call));
    }

    fn ask(&mut self, wish: Wish) -> io::Result<Answer> {
        let start = Instant::now();
        self.send(wish);
        self.receive(|| start.elapsed() > PATIENCE)
    }

    fn send(&mut self, wish: Wish) {
        let bytes = frame::encode(&Request { wish: Some(wish) });
        self.socket.take_if(|socket| io::Write::write_all(socket, &bytes).is_err());
    }

    fn receive(&mut self, gives_up: impl Fn() -> bool) -> io::Result<Answer> {
        let socket = self.socket.as_mut().ok_or(ErrorKind::NotConnected)?;
        let mut bytes = [0; 16 << 10];
        loop {
            if let Some(answer) = frame::take(&mut self.read) {
                return Ok(answer?);
            }
            match socket.read(&mut bytes) {
                Ok(0) => return Err(ErrorKind::ConnectionAborted.into()),
                Ok(length) => self.read.extend(&bytes[..length]),
                Err(error)
                    if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    return Err(error);
                }
                Err(_) if gives_up() => return Err(ErrorKind::TimedOut.into()),
                Err(_) => {}
            }
        }
    }
}
