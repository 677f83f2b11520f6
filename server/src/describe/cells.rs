//! Values as the tables write them.

/// The text of a cell that has no value.
pub const NOTHING: &str = "-";

pub fn time(us: f64) -> String {
    match us {
        ..1e3 => format!("{us:.1} us"),
        ..1e6 => format!("{:.2} ms", us / 1e3),
        _ => format!("{:.2} s", us / 1e6),
    }
}

pub fn collective_name(name: &str, root: u32, in_place: bool) -> Vec<String> {
    let details = [
        Some(name.into()),
        (root != 0).then(|| format!("root {root}")),
        in_place.then(|| "in place".into()),
    ];
    details.into_iter().flatten().collect()
}

pub fn percent(share: Option<f64>) -> String {
    share.map_or(NOTHING.into(), |share| format!("{:.1}%", share * 100.0))
}

pub fn date(time: Option<prost_types::Timestamp>) -> String {
    time.map_or(NOTHING.into(), |time| prost_types::Timestamp { nanos: 0, ..time }.to_string())
}

/// Such as `0-3,7`.
pub fn list(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    if numbers.is_empty() { NOTHING.into() } else { runs.collect::<Vec<_>>().join(",") }
}
