//! The node's agent, where there is one: it has the server's plans, verdicts and bans, and takes news.
//!
//! Every question has a time limit, and an agent that does not answer is the same as none.

mod news;

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use collsynth_proto::news::{FOLDER_VARIABLE, SOCKET, USUAL_FOLDER};
use collsynth_proto::v1;
use collsynth_proto::v1::local_question::About;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};
use prost::Message;

pub use self::news::{count_calls, note, send_last_news, start_reporting};
use crate::process::{self, lock};

/// The server itself waits up to 5 s for a first plan.
const PLAN_PATIENCE: Duration = Duration::from_secs(8);
const VERDICT_PATIENCE: Duration = Duration::from_secs(2);
/// After a question that took too long, there is no other for this long.
const REST: Duration = Duration::from_secs(600);
/// No larger plan fits a communicator's budget.
const MOST_ANSWER_BYTES: usize = 32 << 20;

static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
    PathBuf::from(process::variable(FOLDER_VARIABLE).unwrap_or(USUAL_FOLDER.into())).join(SOCKET)
});

pub fn is_expected() -> bool {
    PATH.exists()
}

/// `None` also if the server has no plan yet. Once it has been waited for in vain, it no longer is.
pub fn offer(call: v1::OfferPlanRequest) -> Option<v1::OfferPlanResponse> {
    static IS_SLOW: AtomicBool = AtomicBool::new(false);
    let call = v1::OfferPlanRequest { wait: !IS_SLOW.load(Relaxed), ..call };
    let offer = ask(About::Offer(call.into()), PLAN_PATIENCE)?.offer?;
    let is_empty = offer == v1::OfferPlanResponse::default();
    IS_SLOW.fetch_or(is_empty, Relaxed);
    (!is_empty).then_some(offer)
}

pub fn plan_file(id: &str) -> Option<Vec<u8>> {
    ask(About::File(id.into()), PLAN_PATIENCE)?.file
}

pub fn verdict(call: v1::GetVerdictRequest) -> Option<v1::GetVerdictResponse> {
    ask(About::Verdict(call), VERDICT_PATIENCE)?.verdict
}

/// For a question that a job waits for.
fn ask(about: About, patience: Duration) -> Option<v1::LocalAnswer> {
    static TIMED_OUT: Mutex<Option<Instant>> = Mutex::new(None);
    if lock(&TIMED_OUT).is_some_and(|when| when.elapsed() < REST) {
        return None;
    }
    let answer = send(about, patience).and_then(|socket| receive(socket, patience));
    if answer.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
        *lock(&TIMED_OUT) = Some(Instant::now());
    }
    answer.ok()
}

fn send(about: About, patience: Duration) -> io::Result<UnixStream> {
    let socket = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    let mut socket = UnixStream::from(socket);
    // This also limits the wait to connect to an agent that is stopped.
    socket.set_write_timeout(Some(patience))?;
    connect(socket.as_raw_fd(), &UnixAddr::new(&*PATH)?)?;
    socket.write_all(&v1::LocalQuestion { about: Some(about) }.encode_to_vec())?;
    socket.shutdown(Shutdown::Write)?;
    Ok(socket)
}

fn receive(mut socket: UnixStream, patience: Duration) -> io::Result<v1::LocalAnswer> {
    let (start, mut answer, mut bytes) = (Instant::now(), Vec::new(), [0; 16 << 10]);
    while answer.len() <= MOST_ANSWER_BYTES {
        // A job's signals must not start the time again.
        let left = patience.checked_sub(start.elapsed()).ok_or(io::ErrorKind::WouldBlock)?;
        socket.set_read_timeout(Some(left))?;
        match socket.read(&mut bytes) {
            Ok(0) => return Ok(v1::LocalAnswer::decode(&answer[..])?),
            Ok(length) => answer.extend(&bytes[..length]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Err(io::ErrorKind::FileTooLarge.into())
}
