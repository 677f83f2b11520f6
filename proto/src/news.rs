//! The rules for what jobs report, which the library, the agent and the server share.

use collsynth_model::PlanId;

use crate::{is_name, v1};

/// The agent's folder is named by this variable, or else is the usual one.
pub const FOLDER_VARIABLE: &str = "COLLSYNTH_STAGE_DIR";
pub const USUAL_FOLDER: &str = "/run/collsynth";
/// In that folder.
pub const SOCKET: &str = "agent.sock";

/// In one report. With the limits below, that fits in one message.
pub const MOST_JOBS: usize = 48;
const MOST_PLANS: usize = 1024;
const MOST_VERDICTS: usize = 100;
const MOST_WRONG_PLANS: usize = 16;
const MOST_MARKS: usize = 2;
const MOST_TEXT_BYTES: usize = 128;
const MOST_CALLS: u64 = 1 << 36;
const MOST_GPU_SECONDS: f64 = 1e9;
const MOST_SIZE: u64 = 1 << 40;

const WORTHWHILE_GAIN: f64 = 1.1;

pub fn plan_wins(plan_us: f64, nccl_us: f64) -> bool {
    plan_us * WORTHWHILE_GAIN <= nccl_us
}

fn is_short_line(text: &str) -> bool {
    text.len() <= MOST_TEXT_BYTES && !text.contains(char::is_control)
}

impl v1::Conditions {
    pub fn is_sound(&self) -> bool {
        is_short_line(&self.software) && is_short_line(&self.calls)
    }
}

impl v1::Verdict {
    pub fn is_sound(&self) -> bool {
        self.plan_id.parse::<PlanId>().is_ok()
            && self.conditions.as_ref().is_some_and(v1::Conditions::is_sound)
            && is_short_line(&self.ran_on)
            && (1..=MOST_SIZE).contains(&self.size)
            && [self.plan_us, self.nccl_us].iter().all(|us| (1e-3..1e12).contains(us))
    }

    pub fn plan_wins(&self) -> bool {
        plan_wins(self.plan_us, self.nccl_us)
    }
}

impl v1::HeldPlan {
    pub fn is_sound(&self) -> bool {
        self.id.parse::<PlanId>().is_ok() && self.marks.len() <= MOST_MARKS
    }
}

impl v1::JobNews {
    pub fn has_names(&self) -> bool {
        is_name(&self.job) && is_short_line(&self.user)
    }

    /// Leaves out whatever is unsound or past a limit.
    pub fn add(&mut self, more: Self) {
        let (sum, new) = (self.savings.get_or_insert_default(), more.savings.unwrap_or_default());
        sum.on_plan = sum.on_plan.saturating_add(new.on_plan).min(MOST_CALLS);
        sum.on_nccl = sum.on_nccl.saturating_add(new.on_nccl).min(MOST_CALLS);
        if new.gpu_seconds > 0.0 {
            sum.gpu_seconds = (sum.gpu_seconds + new.gpu_seconds).min(MOST_GPU_SECONDS);
        }
        self.verdicts.extend(more.verdicts.into_iter().filter(v1::Verdict::is_sound));
        self.verdicts.truncate(MOST_VERDICTS);
        for (plans, new, most) in [
            (&mut self.plans, more.plans, MOST_PLANS),
            (&mut self.wrong_plans, more.wrong_plans, MOST_WRONG_PLANS),
        ] {
            plans.extend(new.into_iter().filter(v1::HeldPlan::is_sound));
            plans.sort_by(|a, b| a.id.cmp(&b.id));
            plans.dedup_by(|a, b| a.id == b.id);
            plans.truncate(most);
        }
    }

    /// Without whatever is unsound or past a limit.
    pub fn checked(self) -> Self {
        let mut checked =
            Self { job: self.job.clone(), user: self.user.clone(), ..Self::default() };
        checked.add(self);
        checked
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn news_of_any_size_and_content_fit_in_a_report() {
        let text = || "x".repeat(MOST_TEXT_BYTES);
        let plan = |n: usize| v1::HeldPlan { id: format!("{n:064x}"), marks: vec![-1; n % 4] };
        let verdict = |n: usize| v1::Verdict {
            plan_id: plan(n).id,
            conditions: Some(v1::Conditions { software: text(), calls: text() }),
            ran_on: text(),
            size: 1,
            plan_us: [1.0, f64::NAN, -1.0][n % 3],
            nccl_us: 2.0,
            ..Default::default()
        };
        let mut news = v1::JobNews { job: text(), user: text(), ..Default::default() };
        for gpu_seconds in [1.5, f64::NAN, -7.0, 2.0] {
            news.add(v1::JobNews {
                savings: Some(v1::Savings { on_plan: u64::MAX, on_nccl: 1, gpu_seconds }),
                plans: (0..5000).map(plan).collect(),
                wrong_plans: (0..5000).map(plan).collect(),
                verdicts: (0..5000).map(verdict).collect(),
                ..Default::default()
            });
        }
        let expected = v1::Savings { on_plan: MOST_CALLS, on_nccl: 4, gpu_seconds: 3.5 };
        assert_eq!((news.savings, news.plans.len()), (Some(expected), MOST_PLANS));
        assert!(news.verdicts.iter().all(|verdict| verdict.plan_us == 1.0));
        assert!(MOST_JOBS * news.encoded_len() < 8 << 20);
    }
}
