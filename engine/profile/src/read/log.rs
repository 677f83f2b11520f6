//! `NCCL_DEBUG` logs. Writers share a file, so a record may start anywhere in a line, or be torn.

use std::sync::LazyLock;

use itertools::Itertools;
use memchr::memmem::Finder;
use rustc_hash::FxHashMap;

use super::ReadError;
use crate::Profile;
use crate::call::{Call, MAX_BYTES, MAX_COMMUNICATOR_RANKS, Method, Op, size_class};
use crate::member::{Gpu, Member, Routes};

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
    /// By the communicator's address, which processes may have in common.
    members: FxHashMap<u64, Vec<usize>>,
    /// By address too: the last call's writer as it was written, its ranks, and its member.
    last_calls: FxHashMap<u64, (Vec<u8>, u32, usize)>,
    /// By host, process and thread: what has been logged of a communicator that is still being set up.
    routes: FxHashMap<(Vec<u8>, u64, u64), Routes>,
}

/// The `host:pid:tid [device]` before a message. Other output may stick to the front of the host.
#[derive(Clone, Copy)]
struct Writer<'a> {
    text: &'a [u8],
    host: &'a [u8],
    pid: u64,
    thread: u64,
    device: u64,
}

impl Writer<'_> {
    fn key(&self) -> (Vec<u8>, u64, u64) {
        (self.host.to_vec(), self.pid, self.thread)
    }

    fn drives(&self, gpu: &Gpu) -> bool {
        gpu.pid.is_none_or(|known| known == self.pid)
            && (self.host.ends_with(gpu.host.as_bytes())
                || gpu.host.as_bytes().ends_with(self.host))
    }
}

pub fn read(profile: &mut Profile, line: &[u8]) -> Result<(), ReadError> {
    let mut mention = CALL_FINDER.find(line);
    if mention.is_none() {
        for at in INFO_FINDER.find_iter(line) {
            if let Some(writer) = writer(&line[..at]) {
                other_message(profile, writer, Cursor(&line[at + INFO.len()..]))?;
            }
        }
    }
    let mut is_torn = false;
    while let Some(at) = mention {
        let mut rest = Cursor(&line[at + CALL.len()..]);
        match call(&line[..at], &mut rest) {
            Some((before, address, ranks, call)) => {
                let member = caller(profile, before, address, ranks)?;
                profile.add(member, call, true);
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

fn writer(text: &[u8]) -> Option<Writer<'_>> {
    let mut rest = text;
    let mut number_before = |end: &[u8]| {
        let digits;
        (rest, digits) = split_tail(rest.strip_suffix(end)?, u8::is_ascii_digit);
        Cursor(digits).number(10)
    };
    let (device, thread, pid) = (number_before(b"]")?, number_before(b" [")?, number_before(b":")?);
    let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'.');
    let (before, mut host) = split_tail(rest.strip_suffix(b":")?, is_in_name);
    // A terminal's code, such as the `ESC[0m` that ends a colour, runs up to its first letter.
    if split_tail(before, |byte| byte.is_ascii_digit() || *byte == b';').0.ends_with(b"\x1b[") {
        host = &host[host.iter().position(u8::is_ascii_alphabetic).map_or(0, |last| last + 1)..];
    }
    let text = &text[rest.len() - 1 - host.len()..];
    Some(Writer { text, host, pid, thread, device })
}

fn split_tail(text: &[u8], belongs: impl Fn(&u8) -> bool) -> (&[u8], &[u8]) {
    text.split_at(text.iter().rposition(|byte| !belongs(byte)).map_or(0, |last| last + 1))
}

/// The member that made a call. Most come from the writer of the last one at their address.
fn caller(
    profile: &mut Profile,
    before: &[u8],
    address: u64,
    ranks: u32,
) -> Result<usize, ReadError> {
    if let Some((text, last_ranks, index)) = profile.log.last_calls.get(&address)
        && *last_ranks == ranks
        && before.ends_with(text)
    {
        return Ok(*index);
    }
    let writer = writer(before);
    let index = member(profile, writer, address, ranks)?;
    if let Some(writer) = writer {
        profile.log.last_calls.insert(address, (writer.text.to_vec(), ranks, index));
    }
    Ok(index)
}

fn member(
    profile: &mut Profile,
    writer: Option<Writer>,
    address: u64,
    ranks: u32,
) -> Result<usize, ReadError> {
    let is_it = |&index: &usize| {
        let Member { gpu, ranks: known_ranks, .. } = &profile.members[index];
        *known_ranks == ranks && writer.is_none_or(|writer| writer.drives(gpu))
    };
    let known =
        profile.log.members.get(&address).and_then(|members| members.iter().copied().rfind(is_it));
    let index = known.map_or_else(|| new_member(profile, address, ranks), Ok)?;
    let gpu = &mut profile.members[index].gpu;
    if let Some(writer) =
        writer.filter(|writer| gpu.pid.is_none() || writer.host.len() < gpu.host.len())
    {
        let host = String::from_utf8_lossy(writer.host).into_owned();
        *gpu = Gpu { host, pid: Some(writer.pid), device: gpu.device.or(Some(writer.device)) };
    }
    Ok(index)
}

fn new_member(profile: &mut Profile, address: u64, ranks: u32) -> Result<usize, ReadError> {
    let index = profile.add_member(Member { ranks, ..Member::default() })?;
    profile.log.members.entry(address).or_default().push(index);
    profile.log.last_calls.remove(&address);
    Ok(index)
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
        let mut index = member(profile, Some(writer), init.address, init.ranks)?;
        // A new communicator may get the address of one that has been destroyed.
        if !profile.members[index].counts.is_empty() && profile.members[index].has_start {
            new_member(profile, init.address, init.ranks)?;
            index = member(profile, Some(writer), init.address, init.ranks)?;
        }
        let id_of_split = init.split.and_then(|(parent, part)| {
            let mut parents =
                profile.log.members.get(&parent)?.iter().map(|&it| &profile.members[it]);
            Some(format!("{}/{part}", parents.rfind(|it| writer.drives(&it.gpu))?.id.as_ref()?))
        });
        let member = &mut profile.members[index];
        (member.rank, member.has_start) = (Some(init.rank), true);
        member.gpu.device = init.device.or(member.gpu.device);
        member.id = init.id.or(id_of_split).or(member.id.take());
        if init.is_complete {
            member.routes = profile.log.routes.remove(&writer.key()).unwrap_or_default();
        }
    } else if ["Channel ", "Ring ", "Trees "].iter().any(|it| message.0.starts_with(it.as_bytes()))
    {
        note_routes(profile.log.routes.entry(writer.key()).or_default(), message);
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

/// `[NAME] comm P rank R nranks N cudaDev D [nvmlDev D] ... [commId ID] - Init START|COMPLETE`.
fn init(mut message: Cursor) -> Option<Init> {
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
        Some((parent, format!("{}/{}", field("splitCount")?, field("color")?)))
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

/// Each byte's value as a digit. A table has no branches, which addresses would mispredict.
const DIGITS: [u8; 256] = {
    let (mut digits, mut byte) = ([u8::MAX; 256], 0u8);
    while byte.is_ascii() {
        if let Some(digit) = (byte as char).to_digit(16) {
            digits[byte as usize] = digit as u8;
        }
        byte += 1;
    }
    digits
};

/// The unread rest of a message.
#[derive(Clone, Copy)]
struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    #[inline(always)]
    fn after(&mut self, text: &str) -> Option<&mut Self> {
        self.0 = self.0.strip_prefix(text.as_bytes())?;
        Some(self)
    }

    #[inline(always)]
    fn number(&mut self, radix: u64) -> Option<u64> {
        let (mut length, mut value) = (0, 0u64);
        for digit in self.0.iter().map(|&byte| u64::from(DIGITS[usize::from(byte)])) {
            if digit >= radix {
                break;
            }
            (length, value) = (length + 1, value.wrapping_mul(radix).wrapping_add(digit));
        }
        self.0 = &self.0[length..];
        (1..=16).contains(&length).then_some(value)
    }

    #[inline(always)]
    fn rank(&mut self) -> Option<u32> {
        self.number(10)
            .filter(|&rank| rank <= MAX_COMMUNICATOR_RANKS.into())
            .map(|rank| rank as u32)
    }

    fn address(&mut self) -> Option<u64> {
        if self.after("(nil)").is_some() { Some(0) } else { self.after("0x")?.number(16) }
    }

    fn word(&mut self) -> &'a [u8] {
        let word;
        (word, self.0) = self.0.split_at(memchr::memchr(b' ', self.0).unwrap_or(self.0.len()));
        word
    }
}
