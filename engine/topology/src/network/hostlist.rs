//! Slurm's short form of a list of names: `gpu[01-04,07],login`.

use itertools::Itertools;

use crate::error::{Error, Result, quoted};

/// The most names in one list, and in one file. The largest clusters have about 160,000 nodes.
pub(super) const MAX_NAMES: usize = 250_000;
const MAX_NAME_LENGTH: usize = 255;

/// Expands a hostlist, in the order written. Leading zeros are kept.
pub fn parse_hosts(text: &str) -> Result<Vec<String>> {
    let wrong = |what: String| Error::new(format!("the hostlist {} {what}", quoted(text)));
    let mut in_brackets = false;
    let patterns = text.split(|c: char| {
        in_brackets = c == '[' || (in_brackets && c != ']');
        !in_brackets && (c == ',' || c.is_whitespace())
    });
    let mut names = Vec::new();
    for pattern in patterns.filter(|pattern| !pattern.is_empty()) {
        names.extend(expand(pattern, MAX_NAMES - names.len()).map_err(wrong)?);
    }
    if names.is_empty() { Err(wrong("is empty".into())) } else { Ok(names) }
}

/// The hostlist of these names, in their order.
pub fn fold_hosts(names: &[&str]) -> String {
    let split = names.iter().map(|name| {
        let (stem, digits) =
            name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        (stem, digits, digits.parse::<u32>().ok())
    });
    let split = split.collect_vec();
    let patterns = split.chunk_by(|a, b| a.0 == b.0 && a.2.and(b.2).is_some()).map(|same| {
        let follows = |a: &(&str, &str, Option<u32>), b: &(&str, &str, Option<u32>)| {
            b.1 == format!("{:01$}", u64::from(a.2.unwrap_or(0)) + 1, a.1.len())
        };
        let mut ranges = same.chunk_by(follows).map(|run| match run {
            [first, .., last] => format!("{}-{}", first.1, last.1),
            _ => run[0].1.into(),
        });
        match same {
            [(stem, digits, _)] => format!("{stem}{digits}"),
            _ => format!("{}[{}]", same[0].0, ranges.join(",")),
        }
    });
    patterns.format(",").to_string()
}

fn expand(pattern: &str, room: usize) -> Result<Vec<String>, String> {
    let too_many = || format!("has more than {MAX_NAMES} names");
    let unmatched = || "has an unmatched bracket".to_owned();
    let mut pieces = pattern.split('[');
    let prefix = pieces.next().unwrap_or_default();
    let mut names = vec![prefix.to_owned()];
    let mut longest = prefix.len();
    for piece in pieces {
        let (ranges, suffix) = piece.split_once(']').ok_or_else(unmatched)?;
        let mut endings = Vec::new();
        for range in ranges.split(',').map(str::trim) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let width = first.len();
            let ends = first.parse::<u32>().ok().zip(last.parse::<u32>().ok());
            let Some((first, last)) = ends.filter(|(first, last)| first <= last) else {
                let range = quoted(range);
                return Err(format!("has {range}, which is not a rising range of numbers"));
            };
            if (endings.len() + (last - first) as usize + 1).saturating_mul(names.len()) > room {
                return Err(too_many());
            }
            check_length(width + suffix.len())?;
            endings.extend((first..=last).map(|number| format!("{number:0width$}{suffix}")));
        }
        longest += endings.iter().map(String::len).max().unwrap_or(0);
        check_length(longest)?;
        names = names.iter().cartesian_product(&endings).map(|(a, b)| format!("{a}{b}")).collect();
    }
    check_length(longest)?;
    match names.len() {
        _ if names[0].contains(']') => Err(unmatched()),
        count if count > room => Err(too_many()),
        _ => Ok(names),
    }
}

fn check_length(length: usize) -> Result<(), String> {
    match length {
        ..=MAX_NAME_LENGTH => Ok(()),
        _ => Err(format!("has a name of more than {MAX_NAME_LENGTH} characters")),
    }
}
