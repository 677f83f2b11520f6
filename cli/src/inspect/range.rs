//! Neighbouring chunks, as listings name them.

use collsynth_model::Slot;

pub fn describe_range(first: Slot, count: u32) -> String {
    match count {
        1 => first.to_string(),
        _ => first
            .to_string()
            .replace(']', &format!("..{}]", u64::from(first.index) + u64::from(count))),
    }
}
