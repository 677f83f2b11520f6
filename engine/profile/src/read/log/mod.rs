//! `NCCL_DEBUG` logs. Writers share a file, so a record may start anywhere in a line, or be torn.

mod cursor;
mod writers;

use std::sync::LazyLock;

use itertools::Itertools;
use memchr::memmem::Finder;
use rustc_hash::FxHashMap;

use self::cursor::{Cursor, split_tail};
use self::writers::{Writer, Writers, caller, member};
use super::ReadError;
use crate::Profile;
use crate::call::{Call, MAX_BYTES, Method, Op, size_class};
use crate::member::{Member, Routes};

const INFO: &[u8] = b" NCCL INFO ";
const CALL: &[u8] = b"opCount";
static INFO_FINDER: LazyLock<Finder> = LazyLock::new(|| Finder::new(INFO));
static CALL_FINDER: LazyLock<Finder> = LazyLock::new(|| Finder::new(CALL));
/// By the number of `ncclDataType_t`.
const TYPE_BYTES: [u64; 12] = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1];
const MOST_CHANNELS: u64 = 128;

/// It lasts from file to file, since one process's log may be cut into several.
#[derive(Default)]
pub struct LogState {
    writers: Writers,
    /// By host, process and thread: what has been logged of a communicator that is still being set up.
    routes: FxHashMap<(Vec<u8>, u64, u64), Routes>,
}

pub fn read(profile: &mut Profile, line: &[u8]) -> Result<(), ReadError> {
    let mut mention = CALL_FINDER.find(line);
    if mention.is_none() {
        for at in INFO_FINDER.find_iter(line) {
            if let Some(writer) = Writer::before(&line[..at]) {
                other_message(profile, writer, Cursor(&line[at + INFO.len()..]))?;
            }
        }
    }
    let mut is_torn = false;
    while let Some(at) = mention {
        let mut rest = Cursor(&line[at + CALL.len()..]);
        match call(&line[..at], &mut rest) {
            Some((before, address, ranks, call)) => {
                let member = caller(profile, before, (address, ranks))?;
                profile.add(member, &call);
                profile.compare(member, &call);
            }
            None => (is_torn, rest) = (true, Cursor(&line[at + CALL.len()..])),
        }
        mention = CALL_FINDER.find(rest.0).map(|next| line.len() - rest.0.len() + next);
    }
    profile.skipped_lines += u64::from(is_torn);
    Ok(())
}

/// What stands before the message, the communicator's address and ranks, and the call.
fn call<'a>(before: &'a [u8], rest: &mut Cursor) -> Option<(&'a [u8], u64, u32, Call)> {
    let (before, name) = split_tail(before.strip_suffix(b": ")?, u8::is_ascii_alphabetic);
    let op = Op::of_nccl(name)
        .or_else(|| (1..name.len()).find_map(|start| Op::of_nccl(&name[start..])))?;
    rest.after(" ")?.number(16)?;
    rest.after(" sendbuff ")?.word();
    rest.after(" recvbuff ")?.word();
    rest.after(" acc ").map(Cursor::word);
    let count = rest.after(" count ")?.number(10)?;
    let type_bytes = TYPE_BYTES.get(rest.after(" datatype ")?.number(10)? as usize)?;
    rest.after(" op ")?.number(10)?;
    let other = rest.after(" root ")?.rank()?;
    let address = rest.after(" comm ")?.address()?;
    let ranks = rest.after(" [nranks=")?.rank()?;
    rest.after("]")?;
    let call = Call::new(op, count.checked_mul(*type_bytes)?, Some(other), ranks)?;
    Some((before.strip_suffix(INFO).unwrap_or_default(), address, ranks, call))
}

struct Init {
    address: u64,
    rank: u32,
    ranks: u32,
    device: Option<u64>,
    id: Option<String>,
    /// The address of the communicator that this one is split from, and which part of it this is.
    split: Option<(u64, String)>,
    is_complete: bool,
}

fn other_message(profile: &mut Profile, writer: Writer, message: Cursor) -> Result<(), ReadError> {
    if let Some((op, size, method)) = tuning(message) {
        profile.methods.insert((Some(writer.pid), op, size_class(size)), method);
    } else if let Some(init) = init(message) {
        // A new communicator may get the address of one that has been destroyed.
        let is_over = |member: &Member| !member.counts.is_empty() && member.has_start;
        let index = member(profile, writer, (init.address, init.ranks), is_over)?;
        let id_of_split = init.split.and_then(|(parent, part)| {
            let parent = &profile.members[profile.log.writers.known(writer, parent)?];
            Some(format!("{}/{part}", parent.id.as_ref()?))
        });
        let member = &mut profile.members[index];
        (member.rank, member.has_start) = (Some(init.rank), true);
        member.gpu.device = init.device.or(member.gpu.device);
        member.id = init.id.or(id_of_split).or(member.id.take());
        if init.is_complete {
            member.routes = profile.log.routes.remove(&writer.thread()).unwrap_or_default();
        }
    } else if ["Channel ", "Ring ", "Trees "].iter().any(|it| message.0.starts_with(it.as_bytes()))
    {
        note_routes(profile.log.routes.entry(writer.thread()).or_default(), message);
    }
    Ok(())
}

/// `AllReduce: 64 Bytes -> Algo RING proto LL`, or without the name and with numbers.
fn tuning(mut message: Cursor) -> Option<(Option<Op>, u64, Method)> {
    let mut op = None;
    if !message.0.first()?.is_ascii_digit() {
        op = Some(Op::of_nccl(message.word().strip_suffix(b":")?)?);
        message.after(" ")?;
    }
    let size = message.number(10).filter(|&size| size <= MAX_BYTES)?;
    let algorithm = str::from_utf8(message.after(" Bytes -> Algo ")?.word()).ok()?;
    Some((op, size, Method::new(algorithm, str::from_utf8(message.after(" proto ")?.word()).ok()?)))
}

/// `[[Rank R]] [NAME] comm P rank R nranks N cudaDev D [nvmlDev D] ... [commId ID] - Init START|COMPLETE`.
fn init(mut message: Cursor) -> Option<Init> {
    if message.after("[Rank ").is_some() {
        message.rank()?;
        message.after("] ")?;
    }
    if message.0.starts_with(b"nccl") {
        message.word();
        message.after(" ")?;
    }
    let address = message.after("comm ")?.address()?;
    let (rank, ranks) = (message.after(" rank ")?.rank()?, message.after(" nranks ")?.rank()?);
    let (fields, stage) =
        str::from_utf8(message.0).ok()?.split_once("- Init ").filter(|_| rank < ranks)?;
    let field = |name: &str| fields.split(' ').skip_while(|&word| word != name).nth(1);
    let device = field("nvmlDev").or(field("cudaDev")).and_then(|number| number.parse().ok());
    // A split has no id of its own in older logs.
    let id = field("commId").filter(|&id| id != "0x0").map(|id| match field("color") {
        Some(color) => format!("{id}/{color}"),
        None => id.into(),
    });
    // Newer ones give it none at all.
    let split = || {
        let parent = Cursor(field("parent")?.as_bytes()).address()?;
        // NCCL 2.29.2 renamed it.
        let number = field("childCount").or(field("splitCount"))?;
        Some((parent, format!("{number}/{}", field("color")?)))
    };
    let is_complete = stage.starts_with("COMPLETE");
    Some(Init { address, rank, ranks, device, id, split: split(), is_complete })
}

/// `Channel 00/24 : 0 1 2`, `Ring 00 : 2 -> 0 -> 1` or `Trees [0] 1/-1/-1->0->2 [1] ...`.
fn note_routes(routes: &mut Routes, mut message: Cursor) -> Option<()> {
    let channel =
        |message: &mut Cursor| message.number(10).filter(|&channel| channel < MOST_CHANNELS);
    if message.after("Channel ").is_some() {
        let channel = channel(&mut message)?;
        message.after("/")?.number(10)?;
        let ranks = str::from_utf8(message.after(" :")?.0).ok()?.split_whitespace();
        routes.rings.insert(channel, ranks.map(str::parse).try_collect().ok()?);
    } else if message.after("Ring ").is_some() {
        let channel = channel(&mut message)?;
        message.after(" : ")?.rank()?;
        message.after(" -> ")?.rank()?;
        routes.next.insert(channel, message.after(" -> ")?.rank()?);
    } else {
        message.after("Trees")?;
        while message.after(" [").is_some() {
            let channel = channel(&mut message)?;
            let tree = str::from_utf8(message.after("] ")?.word()).ok()?;
            let (children, _, parent) = tree.split('|').next()?.split("->").collect_tuple()?;
            let peers = children.split('/').chain([parent]).filter_map(|rank| rank.parse().ok());
            routes.tree.insert(channel, peers.collect());
        }
    }
    Some(())
}
