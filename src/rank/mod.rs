//! From counts to each period's hot set and the next generation of the plan.

mod commit;
mod count_input;
pub mod evaluation;
pub mod forecast;
mod forecaster;
pub mod history;
pub mod hot_set;
mod id_range;
pub mod miss_cost;
mod not_found;
mod outliers;
mod plan;
mod planner;
pub mod probability;
pub mod requests;
pub mod sample;
pub mod savings;
mod staleness;
pub mod strays;
mod tail;
#[cfg(test)]
mod tests;
pub mod threshold;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use chrono::{DateTime, Utc};
use rayon::current_num_threads;
use serde::Serialize;

use crate::common::parallel::{join_thread, map_in_parallel};
use crate::common::progress::Progress;
use crate::common::time::Timestamp;
use crate::config::{Job, RankingMethod, compute_digest};
use crate::count::ownership;
use crate::count::recount::MergeMode;
use crate::store::ranked::RankedTable;
use crate::store::{CountFile, Generation, HotFile, Manifest, PlanFile, QuerySavings, Skew, Store};
pub use not_found::NOT_FOUND_STATUSES;
use not_found::NotFoundCounts;
use planner::CachePlanner;
use threshold::compute_threshold;

#[derive(Debug, Default, Clone)]
pub struct RankOptions {
    /// Makes the generation a trial, which uses only the events before this time.
    pub until: Option<Timestamp>,
    /// The output directory of the Spark job, whose counts replace the store's.
    pub summed_directory: Option<PathBuf>,
}

#[derive(Debug, Default, Serialize)]
pub struct RankReport {
    pub generation: u64,
    pub method: RankingMethod,
    pub until: Option<DateTime<Utc>>,
    pub periods_ranked: usize,
    pub planned: u64,
    pub caches: Vec<CacheReport>,
    pub notes: Vec<String>,
    #[serde(rename = "attention")]
    pub warnings: Vec<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct CacheReport {
    pub cache: String,
    /// The period that `skew` describes: the newest complete one.
    pub period: Option<String>,
    #[serde(flatten)]
    pub skew: Skew,
    pub planned: u64,
    /// What such plans saved in the backtest. With `backtested_coverage` set, `None` means that counts cannot show it.
    pub savings: Option<QuerySavings>,
    pub backtested_coverage: Option<f64>,
    pub last_plan_coverage: Option<f64>,
}

/// The inputs of one ranking.
struct RankContext<'a> {
    job: &'a Job,
    store: &'a Store,
    manifest: &'a Manifest,
    until: Option<Timestamp>,
    /// A period is complete if it ends at or before this time.
    now: Timestamp,
    has_summed_counts: bool,
    not_found_counts: NotFoundCounts,
}

/// The result of a ranking, before it is committed.
struct StagedRanking {
    report: RankReport,
    hot_sets: Vec<HotFile>,
    generation: Generation,
}

/// Updates the hot sets, and commits a new generation of the plan.
pub fn rank_keys(job: &Job, store: &Store, options: &RankOptions, progress: &dyn Progress) -> Result<RankReport> {
    let merge_mode = if options.summed_directory.is_none() { MergeMode::Merge } else { MergeMode::Append };
    let notes = crate::ingest::reconcile_counts(job, store, merge_mode)?;
    let StagedRanking { mut report, hot_sets, generation } = store.read_with_retry(|manifest| {
        if options.until.is_none() {
            ownership::check_rank_settings(job, manifest)?;
        }
        let has_summed_counts = options.summed_directory.is_some();
        let context = RankContext { has_summed_counts, ..RankContext::new(job, store, manifest, options.until) };
        match &options.summed_directory {
            Some(directory) => context.stage_ranking(&count_input::read_summed_counts(directory, manifest)?, progress),
            None => context.stage_ranking(&manifest.counts, progress),
        }
    })?;
    store.run_transaction(|transaction| {
        commit::add_hot_sets(transaction, &hot_sets, job.get_calendar());
        report.generation = commit::add_generation(transaction, generation.clone());
        Ok(true)
    })?;
    tracing::info!(generation = report.generation, id_count = report.planned, "committed plan");
    report.notes = notes;
    Ok(report)
}

/// Returns the plans that a ranking at `until` would have built. Their files are staged and not committed.
pub fn build_trial_plans(job: &Job, store: &Store, manifest: &Manifest, until: Timestamp) -> Result<Vec<PlanFile>> {
    let context = RankContext::new(job, store, manifest, Some(until));
    let mut plans = Vec::new();
    for planner in context.create_planners(&manifest.counts)? {
        plans.extend(planner.plan_cache()?.plan);
    }
    Ok(plans)
}

impl<'a> RankContext<'a> {
    fn new(job: &'a Job, store: &'a Store, manifest: &'a Manifest, until: Option<Timestamp>) -> Self {
        let now = until.unwrap_or_else(Timestamp::now);
        let not_found_counts = NotFoundCounts::default();
        RankContext { job, store, manifest, until, now, has_summed_counts: false, not_found_counts }
    }

    fn is_trial(&self) -> bool {
        self.until.is_some()
    }

    /// Identifies the cutoff rule and `files`, which are immutable. The result is stored in the manifest.
    fn compute_counts_digest(&self, files: &[CountFile]) -> String {
        let paths: Vec<_> = files.iter().map(|counts| &counts.file.path).collect();
        compute_digest(&format!("{:?} {paths:?}", self.job.rank.cutoff_rule))
    }

    fn stage_ranking(&self, all_files: &[CountFile], progress: &dyn Progress) -> Result<StagedRanking> {
        let planners = self.create_planners(all_files)?;
        let (hot_sets, planned_caches) = std::thread::scope(|scope| {
            let planner_thread =
                scope.spawn(|| map_in_parallel(current_num_threads(), &planners, CachePlanner::plan_cache));
            let hot_sets = self.stage_hot_sets(all_files, progress);
            (hot_sets, join_thread(planner_thread))
        });
        let hot_sets = hot_sets?;
        let mut report = RankReport {
            method: self.job.rank.method,
            until: self.until.map(Timestamp::to_datetime),
            periods_ranked: hot_sets.len(),
            warnings: self.collect_warnings(&planners),
            ..RankReport::default()
        };
        let mut plans = Vec::new();
        for planned_cache in planned_caches? {
            report.planned += planned_cache.report.planned;
            report.caches.push(planned_cache.report);
            plans.extend(planned_cache.plan);
        }
        let generation = Generation {
            // Assigned in the commit.
            number: 0,
            created_at: Utc::now(),
            until: report.until,
            job_digest: self.job.digest.clone(),
            store_version: self.manifest.version,
            method: self.job.rank.method,
            rule: self.job.rank.cutoff_rule,
            plans,
        };
        Ok(StagedRanking { report, hot_sets, generation })
    }

    fn create_planners(&self, all_files: &[CountFile]) -> Result<Vec<CachePlanner<'_>>> {
        let mut planners = Vec::new();
        for cache in self.job.caches.iter().filter(|cache| cache.uses_log_ids()) {
            let files = count_input::get_cache_counts(self, &cache.name, all_files)?;
            planners.push(CachePlanner { context: self, cache, files });
        }
        Ok(planners)
    }

    fn collect_warnings(&self, planners: &[CachePlanner]) -> Vec<String> {
        if self.is_trial() {
            let empty_caches = planners.iter().filter(|planner| planner.files.is_empty());
            return empty_caches
                .map(|planner| format!("cache `{}` has no request before `--until`", planner.cache.name))
                .collect();
        }
        let cache_warnings = planners
            .iter()
            .filter_map(|planner| staleness::check_cache_matches(self, &planner.cache.name, &planner.files));
        cache_warnings.chain(staleness::check_hosts(self)).collect()
    }

    /// Builds the hot set of each period whose counts or cutoff rule have changed.
    fn stage_hot_sets(&self, all_files: &[CountFile], progress: &dyn Progress) -> Result<Vec<HotFile>> {
        let compute_digest = |counts: &CountFile| self.compute_counts_digest(std::slice::from_ref(counts));
        let ranked_digests: BTreeSet<_> = self.manifest.hot.iter().map(|hot_set| &hot_set.input_digest).collect();
        let is_stale =
            |counts: &CountFile| counts.file.is_staged() || !ranked_digests.contains(&compute_digest(counts));
        let mut stale_files: Vec<_> = all_files.iter().filter(|counts| is_stale(counts)).collect();
        // Largest first, so that the threads finish at about the same time.
        stale_files.sort_by_key(|counts| Reverse(counts.file.row_count));

        let row_count = stale_files.iter().map(|counts| counts.file.row_count).sum();
        progress.start_stage("rank", row_count);
        tracing::info!(period_count = stale_files.len(), row_count, "ranking periods");
        map_in_parallel(current_num_threads(), &stale_files, |counts| {
            let threshold = compute_threshold(self.store, std::slice::from_ref(*counts), self.job.rank.cutoff_rule)?;
            let file = hot_set::write_hot_set(self.store, counts, &threshold, RankedTable::Hot)?;
            progress.add_progress(counts.file.row_count);
            tracing::debug!(
                cache = counts.cache.as_str(),
                period = self.job.get_calendar().format_period(counts.period),
                hot_id_count = file.row_count,
                "ranked period"
            );
            Ok(HotFile {
                file,
                cache: counts.cache.clone(),
                period: counts.period,
                input_digest: compute_digest(counts),
                skew: threshold.skew,
            })
        })
    }
}
