//! Values that several commands take.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{bail, ensure};
use collsynth_model::parse_size;

const LONGEST_BUDGET: Duration = Duration::from_secs(24 * 3600);
/// No clock overflows on this.
const LONGEST_TIME: Duration = Duration::from_secs(365 * 24 * 3600);

/// Behind an alias, clap takes a list as one value and not as a repeated flag.
pub type List<T> = Vec<T>;

pub fn parse_sizes(text: &str) -> anyhow::Result<RangeInclusive<u64>> {
    let (least, most) = text.split_once("..").unwrap_or((text, text));
    let (least, most) = (parse_size(least)?, parse_size(most)?);
    if least > most {
        bail!("the smaller size comes first");
    }
    Ok(least..=most)
}

pub fn parse_budget(text: &str) -> anyhow::Result<Duration> {
    let budget = humantime::parse_duration(text)?;
    if budget > LONGEST_BUDGET {
        bail!("the limit is {}", humantime::format_duration(LONGEST_BUDGET));
    }
    Ok(budget)
}

pub fn parse_time_limit(text: &str) -> anyhow::Result<Duration> {
    let limit = humantime::parse_duration(text)?;
    ensure!(limit <= LONGEST_TIME, "the longest is a year");
    Ok(limit)
}
