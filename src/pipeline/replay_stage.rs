//! Replays the plan of the caches that have `replay`.

use anyhow::Result;

use super::LoadStageOptions;
use crate::common::progress::Progress;
use crate::common::stop_flag::StopFlag;
use crate::config::Job;
use crate::load::plan::{Plan, PlanIndex};
use crate::replay::{self, PlannedId, ReplayOptions, ReplayReport};

/// Every cache of `job` has `replay`.
pub(super) fn replay_plan(job: &Job, options: &LoadStageOptions, progress: &dyn Progress) -> Result<ReplayReport> {
    let plan = Plan::read(job, options.generation, usize::MAX)?;
    let get_planned_id = |index: PlanIndex| {
        let cache_index = usize::from(index.cache_index);
        PlannedId { cache_index, id: plan.caches[cache_index].get(index.rank) }
    };
    let ids: Vec<_> = plan.order_by_score().into_iter().map(get_planned_id).collect();
    let replay_options = ReplayOptions {
        is_dry_run: options.is_dry_run,
        waits_for_lock: options.waits_for_lock,
        are_ids_repeated: false,
        stop_flag: StopFlag::install_signal_handlers()?,
    };
    let mut report = replay::replay_ids(job, &ids, &replay_options, progress)?;
    report.generation = plan.generation;
    Ok(report)
}
