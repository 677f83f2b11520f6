//! Traffic over time, for all ranks in the inputs together.

use itertools::Itertools;
use serde::Serialize;

const BINS: usize = 200;
/// Calls with less than this between them are one burst.
const BURST_GAP_US: f64 = 1000.0;

#[derive(Clone, Copy)]
pub struct Span {
    pub start_us: f64,
    pub duration_us: f32,
    pub bytes: f32,
}

/// All of it is measured. Bytes are the calls' sizes.
#[derive(Debug, Serialize)]
pub struct Timing {
    pub duration_us: f64,
    /// For each of 200 equal stretches of that time.
    pub gigabytes_per_second: Vec<f64>,
    pub mean_gigabytes_per_second: f64,
    pub peak_gigabytes_per_second: f64,
    pub bursts: usize,
    pub median_burst_bytes: u64,
    pub largest_burst_bytes: u64,
    pub median_gap_us: Option<f64>,
    pub longest_gap_us: Option<f64>,
}

pub fn timing(mut spans: Vec<Span>) -> Option<Timing> {
    spans.retain(|span| span.start_us.abs() < 1e18 && (0.0..1e15).contains(&span.duration_us));
    spans.sort_unstable_by(|a, b| a.start_us.total_cmp(&b.start_us));
    let first_us = spans.first()?.start_us;
    let ends = |span: &Span| {
        (span.start_us - first_us, span.start_us - first_us + f64::from(span.duration_us))
    };
    let duration_us = spans.iter().map(|span| ends(span).1).fold(1.0, f64::max);
    let bin_us = duration_us / BINS as f64;
    let bin_of = |us: f64| ((us / bin_us) as usize).min(BINS - 1);

    let (mut bins, mut bursts, mut gaps, mut busy_until) =
        (vec![0.0; BINS], vec![0.0], Vec::new(), 0.0);
    for span in &spans {
        let ((start, end), bytes) = (ends(span), f64::from(span.bytes));
        let (first, last) = (bin_of(start), bin_of(end));
        for (bin, total) in (first..).zip(&mut bins[first..=last]) {
            let overlap = end.min((bin + 1) as f64 * bin_us) - start.max(bin as f64 * bin_us);
            *total += if first == last { bytes } else { bytes * overlap / (end - start) };
        }
        if start - busy_until >= BURST_GAP_US {
            gaps.push(start - busy_until);
            bursts.push(0.0);
        }
        *bursts.last_mut()? += bytes;
        busy_until = end.max(busy_until);
    }
    let rates = bins.iter().map(|bytes| bytes / bin_us / 1e3).collect_vec();
    bursts.sort_by(f64::total_cmp);
    gaps.sort_by(f64::total_cmp);
    Some(Timing {
        duration_us,
        mean_gigabytes_per_second: rates.iter().sum::<f64>() / BINS as f64,
        peak_gigabytes_per_second: rates.iter().copied().fold(0.0, f64::max),
        gigabytes_per_second: rates,
        bursts: bursts.len(),
        median_burst_bytes: bursts[bursts.len() / 2] as u64,
        largest_burst_bytes: *bursts.last()? as u64,
        median_gap_us: gaps.get(gaps.len() / 2).copied(),
        longest_gap_us: gaps.last().copied(),
    })
}
