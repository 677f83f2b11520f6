//! The arguments that several calls take: names, times and pages.

use std::time::{Duration, SystemTime};

use collsynth_proto::is_name;
use tonic::Status;

use crate::errors::{invalid, over_limit};

const LONGEST_LINE: usize = 1000;
const USUAL_PAGE: usize = 100;
const LARGEST_PAGE: usize = 1000;

pub fn check_name(what: &str, name: &str) -> Result<(), Status> {
    if is_name(name) {
        return Ok(());
    }
    Err(invalid(format!(
        "{:?} cannot name a {what}: use 1 to 128 letters, digits, dots, dashes and underscores, \
         starting with a letter or a digit",
        format!("{name:.140}")
    )))
}

pub fn check_line(what: &str, text: &str) -> Result<(), Status> {
    if text.len() > LONGEST_LINE || text.contains(char::is_control) {
        return Err(invalid(format!(
            "the {what} must be one line of at most {LONGEST_LINE} bytes"
        )));
    }
    Ok(())
}

/// A time that is yet to come counts as now.
pub fn past_time(given: prost_types::Timestamp) -> Result<SystemTime, Status> {
    let time = SystemTime::try_from(given).ok().filter(|&time| time >= SystemTime::UNIX_EPOCH);
    Ok(time.ok_or_else(|| invalid("a time must be from 1970 on"))?.min(SystemTime::now()))
}

pub fn duration(
    what: &str,
    given: Option<prost_types::Duration>,
    usual: Duration,
    most: Duration,
) -> Result<Duration, Status> {
    match given.map(Duration::try_from) {
        None => Ok(usual.min(most)),
        Some(Ok(given)) if given <= most => Ok(given),
        Some(Ok(given)) => {
            Err(over_limit(format!("the {what} is {given:?}, and this server's limit is {most:?}")))
        }
        Some(Err(_)) => Err(invalid(format!("the {what} must not be negative"))),
    }
}

pub fn page_size(asked: i32) -> Result<usize, Status> {
    match usize::try_from(asked) {
        Ok(0) => Ok(USUAL_PAGE),
        Ok(size) => Ok(size.min(LARGEST_PAGE)),
        Err(_) => Err(invalid("the page size must not be negative")),
    }
}

/// Takes rows that were read with room for one more than `size`, and returns the next page's token.
pub fn cut_page<T>(rows: &mut Vec<T>, size: usize, token: impl Fn(&T) -> String) -> String {
    let has_more = rows.len() > size;
    rows.truncate(size);
    rows.last().filter(|_| has_more).map(token).unwrap_or_default()
}

pub fn token_of_number(number: i64) -> String {
    format!("{number:x}")
}

pub fn number_token(token: &str) -> Result<Option<i64>, Status> {
    let number = (!token.is_empty()).then(|| i64::from_str_radix(token, 16)).transpose();
    number.map_err(|_| invalid("the page token is not one that a list has returned"))
}
