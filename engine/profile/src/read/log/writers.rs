//! Tells which rank has written a line.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::cursor::{Cursor, split_tail};
use crate::member::{Gpu, Member};
use crate::{Profile, ReadError};

/// What stands further to the left is no part of a host's name.
const LONGEST_HOST: usize = 255;
const MOST_TEXTS: usize = 1 << 20;

/// The `host:pid:tid [device]` before a message. Other output may stick to the front of the host.
#[derive(Clone, Copy)]
pub struct Writer<'a> {
    host: &'a [u8],
    pub pid: u64,
    thread: u64,
    device: u64,
}

impl<'a> Writer<'a> {
    /// The one that `text` ends with.
    pub fn before(text: &'a [u8]) -> Option<Self> {
        let mut rest = text;
        let mut number_before = |end: &[u8]| {
            let digits;
            (rest, digits) = split_tail(rest.strip_suffix(end)?, u8::is_ascii_digit);
            Cursor(digits).number(10)
        };
        let (device, thread, pid) =
            (number_before(b"]")?, number_before(b" [")?, number_before(b":")?);
        let is_in_name =
            |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'.');
        let (before, mut host) = split_tail(rest.strip_suffix(b":")?, is_in_name);
        // A terminal's code, such as the `ESC[0m` that ends a colour, runs up to its first letter.
        if split_tail(before, |byte| byte.is_ascii_digit() || *byte == b';').0.ends_with(b"\x1b[") {
            host = &host[host.iter().position(u8::is_ascii_alphabetic).map_or(0, |at| at + 1)..];
        }
        Some(Self { host: &host[host.len().saturating_sub(LONGEST_HOST)..], pid, thread, device })
    }

    pub fn thread(&self) -> (Vec<u8>, u64, u64) {
        (self.host.to_vec(), self.pid, self.thread)
    }
}

type TextAndSeat = (Box<[u8]>, usize);

/// A seat is one address in one process, which holds one communicator at a time. Thousands of
/// processes may have the same address and process id, so no lookup walks through them.
#[derive(Default)]
pub struct Writers {
    /// Each seat's latest member.
    seats: Vec<usize>,
    /// By address, process id and the host's name backwards, so names that end alike are neighbours.
    by_host: BTreeMap<(u64, u64, Vec<u8>), usize>,
    /// By address and a hash of a writer as it was written. It spares most calls the rest.
    by_text: FxHashMap<(u64, u64), TextAndSeat>,
    /// By seat and size, since a line that two writers have spliced may have a wrong size.
    members: FxHashMap<(usize, u32), usize>,
    /// By address and size, for a line that has lost its writer.
    latest: FxHashMap<(u64, u32), usize>,
}

impl Writers {
    /// The member that this writer has at an address.
    pub fn known(&self, writer: Writer, address: u64) -> Option<usize> {
        self.seat(writer, address).map(|seat| self.seats[seat])
    }

    /// Of two spellings of one host, one ends with the other.
    fn seat(&self, Writer { host, pid, .. }: Writer, address: u64) -> Option<usize> {
        let mut key = (address, pid, backwards(host));
        if let Some((longer, &seat)) = self.by_host.range(&key..).next()
            && (longer.0, longer.1) == (address, pid)
            && longer.2.starts_with(&key.2)
        {
            return Some(seat);
        }
        while key.2.pop().is_some() {
            if let Some(&seat) = self.by_host.get(&key) {
                return Some(seat);
            }
        }
        None
    }

    fn take_seat(&mut self, writer: Writer, address: u64) -> usize {
        let seat = self.seat(writer, address).unwrap_or(self.seats.len());
        self.by_host.insert((address, writer.pid, backwards(writer.host)), seat);
        seat
    }
}

fn backwards(host: &[u8]) -> Vec<u8> {
    host.iter().rev().copied().collect()
}

/// The member that has made a call. `before` is what stands before the message.
pub fn caller(
    profile: &mut Profile,
    before: &[u8],
    (address, ranks): (u64, u32),
) -> Result<usize, ReadError> {
    // A writer has one space, before its device.
    let text = &before[memchr::memrchr_iter(b' ', before).nth(1).map_or(0, |space| space + 1)..];
    let (key, writers) = ((address, FxBuildHasher.hash_one(text)), &profile.log.writers);
    if let Some((known, seat)) = writers.by_text.get(&key)
        && **known == *text
        && profile.members[writers.seats[*seat]].ranks == ranks
    {
        return Ok(writers.seats[*seat]);
    }
    let Some(writer) = Writer::before(text) else {
        let latest = writers.latest.get(&(address, ranks)).copied();
        return latest.map_or_else(|| new_member(profile, address, ranks), Ok);
    };
    let index = member(profile, writer, (address, ranks), |_| false)?;
    let writers = &mut profile.log.writers;
    if writers.by_text.len() < MOST_TEXTS && text.len() <= LONGEST_HOST {
        let seat = writers.seat(writer, address);
        writers.by_text.extend(seat.map(|seat| (key, (text.into(), seat))));
    }
    Ok(index)
}

/// The member that a line is from. `is_over` tells whether a known one's communicator has ended.
pub fn member(
    profile: &mut Profile,
    writer: Writer,
    (address, ranks): (u64, u32),
    is_over: impl Fn(&Member) -> bool,
) -> Result<usize, ReadError> {
    let writers = &mut profile.log.writers;
    let seat = writers.take_seat(writer, address);
    let fits = |&index: &usize| !is_over(&profile.members[index]);
    let nameless = writers.latest.get(&(address, ranks)).copied();
    let nameless = nameless.filter(|&index| profile.members[index].gpu.pid.is_none());
    let known = writers.members.get(&(seat, ranks)).copied().or(nameless).filter(fits);
    let index = known.map_or_else(|| new_member(profile, address, ranks), Ok)?;
    let Writers { seats, members, .. } = &mut profile.log.writers;
    seats.resize(seats.len().max(seat + 1), index);
    seats[seat] = index;
    members.insert((seat, ranks), index);
    let gpu = &mut profile.members[index].gpu;
    if gpu.pid.is_none() || writer.host.len() < gpu.host.len() {
        let host = String::from_utf8_lossy(writer.host).into_owned();
        *gpu = Gpu { host, pid: Some(writer.pid), device: gpu.device.or(Some(writer.device)) };
    }
    Ok(index)
}

fn new_member(profile: &mut Profile, address: u64, ranks: u32) -> Result<usize, ReadError> {
    let index = profile.add_member(Member { ranks, ..Member::default() })?;
    profile.log.writers.latest.insert((address, ranks), index);
    Ok(index)
}
