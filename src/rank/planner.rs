//! Selects the periods that a cache's plan is built from, and reuses the previous plan if its inputs are unchanged.

use anyhow::Result;

use super::forecaster::build_forecast_plan;
use super::history::{get_lookback_count, is_partial_period};
use super::plan::{BuiltPlan, build_last_period_plan, measure_coverage};
use super::savings::PlanSettings;
use super::threshold::{compute_skew, compute_threshold};
use super::{CacheReport, RankContext, not_found, outliers, strays};
use crate::config::{CacheConfig, CutoffRule, RankingMethod, compute_digest};
use crate::store::{CountFile, DataFile, PlanFile, Skew};

pub struct CachePlanner<'a> {
    pub context: &'a RankContext<'a>,
    pub cache: &'a CacheConfig,
    /// The cache's counts, oldest first.
    pub files: Vec<CountFile>,
}

pub struct PlannedCache {
    pub plan: Option<PlanFile>,
    pub report: CacheReport,
}

impl CachePlanner<'_> {
    pub fn plan_cache(&self) -> Result<PlannedCache> {
        let calendar = self.context.job.get_calendar();
        let reference = strays::find_reference_period(&self.files, calendar, self.context.now);
        let Some(reference) = reference else { return self.retain_previous_plan() };

        let input_digest = self.compute_input_digest(reference);
        let previous_plan = self.iter_previous_plans().next();
        let reusable_plan =
            previous_plan.filter(|plan| plan.input_digest == input_digest && !reference.file.is_staged());
        let plan = match reusable_plan {
            Some(plan) => self.copy_plan(plan)?,
            None => self.build_plan(reference, input_digest)?,
        };
        let is_reused = reusable_plan.is_some();
        tracing::info!(cache = self.cache.name.as_str(), id_count = plan.file.row_count, is_reused, "planned cache");
        let report = CacheReport {
            cache: self.cache.name.clone(),
            period: Some(calendar.format_period(reference.period)),
            skew: self.get_skew(reference)?,
            planned: plan.file.row_count,
            savings: plan.savings,
            backtested_coverage: plan.backtested_coverage,
            last_plan_coverage: plan.last_plan_coverage,
        };
        Ok(PlannedCache { plan: Some(plan), report })
    }

    /// For a cache without counts, the previous plan remains in use. A trial has no plan.
    fn retain_previous_plan(&self) -> Result<PlannedCache> {
        let plan = match self.iter_previous_plans().next() {
            Some(plan) if !self.context.is_trial() => Some(self.copy_plan(plan)?),
            _ => None,
        };
        let id_count = plan.as_ref().map_or(0, |plan| plan.file.row_count);
        tracing::info!(cache = self.cache.name.as_str(), retained_id_count = id_count, "cache has no counts");
        let report = CacheReport { cache: self.cache.name.clone(), planned: id_count, ..CacheReport::default() };
        Ok(PlannedCache { plan, report })
    }

    /// `reference` is the newest complete period or, if there is none, the newest period.
    fn build_plan(&self, reference: &CountFile, input_digest: String) -> Result<PlanFile> {
        let RankContext { job, store, .. } = *self.context;
        let calendar = job.get_calendar();
        let mut input_files = self.select_input_files(reference).to_vec();
        let built_plan = match job.rank.method {
            RankingMethod::Last => self.plan_last_period(reference)?,
            RankingMethod::Forecast => {
                self.remove_anomalies(&mut input_files)?;
                build_forecast_plan(store, &input_files, calendar, self.get_settings())?
            }
        };
        let newest_input = input_files.last().filter(|counts| !is_partial_period(counts, calendar));
        let earlier_plan = self.iter_previous_plans().find(|plan| plan.period < reference.period);
        Ok(PlanFile {
            file: built_plan.file,
            cache: self.cache.name.clone(),
            params: self.cache.parameters.clone(),
            period: newest_input.unwrap_or(reference).period,
            total_score: built_plan.total_score,
            hot_id_count: built_plan.hot_id_count,
            input_digest,
            savings: built_plan.savings,
            backtested_coverage: built_plan.backtested_coverage,
            last_plan_coverage: earlier_plan.map(|plan| measure_coverage(store, plan, reference)).transpose()?,
        })
    }

    /// For normal traffic, the checks for anomalies use only the manifest and the threshold's histogram.
    fn plan_last_period(&self, reference: &CountFile) -> Result<BuiltPlan> {
        let RankContext { job, store, has_summed_counts, .. } = *self.context;
        let rule = job.rank.cutoff_rule;
        let find_threshold = |counts: &CountFile| compute_threshold(store, std::slice::from_ref(counts), rule);
        if has_summed_counts {
            return build_last_period_plan(store, reference, &find_threshold(reference)?);
        }
        let end_index = self.files.partition_point(|counts| counts.period < reference.period);
        let earlier_files = &self.files[end_index.saturating_sub(get_lookback_count(job.rank.period))..end_index];
        let cleaned = not_found::remove_period_flood(self.context, reference, earlier_files)?;
        let counts = cleaned.as_ref().unwrap_or(reference);
        let threshold = find_threshold(counts)?;
        // The other rules count ids, so an outlier takes only its own rank.
        if matches!(rule, CutoffRule::Coverage(_))
            && let Some(capped) = outliers::cap_period_outliers(store, counts, &threshold.histogram, earlier_files)?
        {
            return build_last_period_plan(store, &capped, &find_threshold(&capped)?);
        }
        build_last_period_plan(store, counts, &threshold)
    }

    fn get_settings(&self) -> PlanSettings {
        PlanSettings::new(&self.context.job.rank, self.cache)
    }

    /// Replaces the files that would distort the forecast with corrected copies. Stored counts do not change.
    fn remove_anomalies(&self, files: &mut [CountFile]) -> Result<()> {
        let RankContext { job, store, .. } = *self.context;
        // Spark's sums have only the hottest ids of each period.
        if self.context.has_summed_counts {
            return Ok(());
        }
        not_found::remove_floods(self.context, files)?;
        outliers::cap_outliers(store, files)?;
        if let Some(last_counts) = files.last_mut()
            && let Some(clamped) = strays::clamp_stray_times(store, last_counts, job.get_calendar())?
        {
            *last_counts = clamped;
        }
        Ok(())
    }

    fn select_input_files<'a>(&'a self, reference: &'a CountFile) -> &'a [CountFile] {
        let settings = &self.context.job.rank;
        match settings.method {
            RankingMethod::Last => std::slice::from_ref(reference),
            RankingMethod::Forecast => {
                let files = strays::trim_stray_periods(&self.files, self.context.job.get_calendar());
                &files[files.len().saturating_sub(get_lookback_count(settings.period))..]
            }
        }
    }

    fn compute_input_digest(&self, reference: &CountFile) -> String {
        let version = env!("CARGO_PKG_VERSION");
        let settings = self.get_settings();
        let reference_digest = self.context.compute_counts_digest(std::slice::from_ref(reference));
        let files_digest = self.context.compute_counts_digest(self.select_input_files(reference));
        compute_digest(&format!("{version} {settings:?} {reference_digest} {files_digest}"))
    }

    /// Returns the cache's plans with the same parameters, newest first, excluding trials.
    fn iter_previous_plans(&self) -> impl Iterator<Item = &PlanFile> {
        let generations = self.context.manifest.generations.iter().rev();
        generations
            .filter(|generation| generation.until.is_none())
            .filter_map(|generation| generation.find_plan(&self.cache.name))
            .filter(|plan| plan.params == self.cache.parameters)
    }

    fn get_skew(&self, counts: &CountFile) -> Result<Skew> {
        let counts_digest = self.context.compute_counts_digest(std::slice::from_ref(counts));
        match self.context.manifest.hot.iter().find(|hot_set| hot_set.input_digest == counts_digest) {
            Some(hot_set) => Ok(hot_set.skew),
            None => compute_skew(self.context.store, counts, self.context.job.rank.cutoff_rule),
        }
    }

    fn copy_plan(&self, plan: &PlanFile) -> Result<PlanFile> {
        let path = self.context.store.stage_copy(&plan.file)?;
        Ok(PlanFile { file: DataFile { path, ..plan.file.clone() }, ..plan.clone() })
    }
}
