//! What a job's bindings mean. Server and agent must agree on it, or ranks hang.

use crate::v1;

/// What a binding's indices point to.
pub fn parts_of<'a>(
    spec: &'a v1::JobSpec,
    binding: &v1::Binding,
) -> Option<(&'a v1::GroupSet, &'a v1::Group, &'a v1::Need)> {
    let set = spec.group_sets.get(binding.group_set as usize)?;
    Some((set, set.groups.get(binding.group as usize)?, set.needs.get(binding.need as usize)?))
}

/// A plan's id, and the rank in the group of each of its ranks.
pub type UsedPlan<'a> = (&'a str, &'a [u32]);

/// `None` if the group uses NCCL, as it may even where there is a plan.
pub fn used_plan(binding: &v1::Binding) -> Option<UsedPlan<'_>> {
    let plan = binding.plan.as_ref().filter(|_| binding.fallback.is_none())?;
    Some((&plan.id, &binding.group_ranks))
}
