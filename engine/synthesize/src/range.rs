//! The few plans that cover a range of sizes.

use std::ops::RangeInclusive;

use collsynth_model::Plan;
use collsynth_target::{TargetError, reprice};

/// A plan serves the next size too, unless that size's own plan is faster by this factor.
const WORTH_ANOTHER_PLAN: f64 = 1.05;

/// One plan, and its price at each of the sizes that it serves.
pub struct Stretch<T> {
    pub found: T,
    pub priced: Vec<Plan>,
}

/// The range's ends, and the powers of two that round neither.
pub fn sizes_to_cover(range: &RangeInclusive<u64>) -> Vec<u64> {
    let next =
        |&size: &u64| Some(2 * size.next_power_of_two()).filter(|&next| next / 2 < *range.end());
    std::iter::successors(Some(*range.start()), next).map(|size| size.min(*range.end())).collect()
}

/// `plans` has one for each size, in rising order.
pub fn cover<T: AsRef<Plan>>(plans: Vec<T>) -> Result<Vec<Stretch<T>>, TargetError> {
    let mut stretches: Vec<Stretch<T>> = Vec::new();
    for found in plans {
        let own = found.as_ref().clone();
        if let Some(last) =
            stretches.last_mut().filter(|it| own.request.runs(&it.priced[0].program))
        {
            let stretched =
                reprice(Plan { request: own.request.clone(), ..last.priced[0].clone() })?;
            if stretched.predicted_us <= own.predicted_us * WORTH_ANOTHER_PLAN {
                last.priced.push(stretched);
                continue;
            }
        }
        stretches.push(Stretch { found, priced: vec![own] });
    }
    Ok(stretches)
}
