//! What a job's bindings mean. Server and agent must agree on it, or ranks hang.

use std::collections::BTreeMap;

use crate::v1;

/// What a binding's indices point to.
pub fn parts_of<'a>(
    spec: &'a v1::JobSpec,
    binding: &v1::Binding,
) -> Option<(&'a v1::GroupSet, &'a v1::Group, &'a v1::Need)> {
    let set = spec.group_sets.get(binding.group_set as usize)?;
    Some((set, set.groups.get(binding.group as usize)?, set.needs.get(binding.need as usize)?))
}

/// The groups whose ranks the binding's plan is for, if that is more than its own.
pub fn tie_of<'a>(set: &v1::GroupSet, binding: &'a v1::Binding) -> Option<&'a v1::Tie> {
    binding.tie.as_ref().filter(|_| set.lockstep)
}

/// A plan's id, and the rank in the group of each of its ranks. A tie's plan has none of those.
pub type UsedPlan<'a> = (&'a str, &'a [u32]);

/// `None` if the group uses NCCL, as it may even where there is a plan.
pub fn used_plan(binding: &v1::Binding) -> Option<UsedPlan<'_>> {
    let plan = binding.plan.as_ref().filter(|_| binding.fallback.is_none())?;
    Some((&plan.id, &binding.group_ranks))
}

/// The size that a binding's plan is tuned for: the power of two in the middle of its range.
pub fn tuned_size(binding: &v1::Binding) -> u64 {
    if binding.min_size == binding.max_size {
        return binding.min_size;
    }
    let power = |size: u64| size.next_power_of_two().ilog2();
    1 << (power(binding.min_size) + power(binding.max_size)).div_ceil(2)
}

/// The size that the times of a binding's plan are for. A request's size is rounded up.
pub fn priced_size(binding: &v1::Binding) -> Option<u64> {
    binding.plan.as_ref().map(|_| tuned_size(binding).next_power_of_two())
}

/// The time of one call, on the plan or on NCCL, whichever the group uses.
pub fn predicted_us(binding: &v1::Binding) -> Option<f64> {
    let plan = binding.plan.as_ref()?;
    if binding.fallback.is_none() { Some(plan.predicted_us) } else { plan.nccl_us }
}

/// The predicted time of one call for each piece of each need. A set takes as long as its slowest
/// group, and groups without a prediction are left out.
pub struct Gain<'a> {
    pub predicted_us: f64,
    pub nccl_us: f64,
    /// How many bindings have a prediction.
    pub counted: usize,
    /// The sets that would gain from a promise of lockstep, each with what the first figure would then be.
    pub in_lockstep: Vec<(&'a str, f64)>,
}

/// `None` if nothing is predicted.
pub fn gain(job: &v1::Job) -> Option<Gain<'_>> {
    let total = |time_us: &dyn Fn(&v1::Binding) -> Option<f64>| {
        let mut slowest = BTreeMap::<_, f64>::new();
        for binding in job.bindings.iter().filter(|it| nccl_us(it).is_some()) {
            let piece =
                slowest.entry((binding.group_set, binding.need, binding.min_size)).or_default();
            *piece = piece.max(time_us(binding).unwrap_or(0.0));
        }
        slowest.values().sum::<f64>()
    };
    let mut gain = Gain {
        predicted_us: total(&predicted_us),
        nccl_us: total(&nccl_us),
        counted: job.bindings.iter().filter_map(nccl_us).count(),
        in_lockstep: Vec::new(),
    };
    for (index, set) in (0..).zip(&job.spec.as_ref()?.group_sets).filter(|(_, set)| !set.lockstep) {
        let tied_us = |it: &v1::Binding| {
            Some(it.tie.as_ref().filter(|_| it.group_set == index)?.predicted_us)
        };
        if job.bindings.iter().any(|binding| tied_us(binding).is_some()) {
            gain.in_lockstep.push((&set.name, total(&|it| tied_us(it).or(predicted_us(it)))));
        }
    }
    (gain.predicted_us > 0.0).then_some(gain)
}

fn nccl_us(binding: &v1::Binding) -> Option<f64> {
    binding.plan.as_ref()?.nccl_us
}
