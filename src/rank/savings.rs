//! The database queries that a plan removes after a flush, estimated from the counts of a past period.
//!
//! A cold cache makes one query for each distinct id. Counts have no times, so an id's hits are taken to be uniform
//! over their period. That is false for ids that appear and peak within hours, so there is no estimate if they are common.
//! `simulate` replays the requests instead.

use std::ops::Range;

use super::evaluation::{CoverageEvaluation, Cutoff};
use super::history::{History, PeriodCount, sum_hits_in};
use super::probability::{Predictor, RequestModel};
use super::sample::Samples;
use super::tail::TailLimits;
use crate::common::time::{HOUR, Interval, SECOND};
use crate::config::{CacheConfig, CutoffRule, RankConfig, RankingMethod};
use crate::store::QuerySavings;

/// Queries are counted for this long after a flush, or for the TTL if that is shorter.
pub const RECOVERY_DURATION: Interval = HOUR;

/// Replaces an estimate that [`QueryTotals::convert_to_savings`] does not give.
pub const UNKNOWN_SAVINGS_MESSAGE: &str =
    "many ids appear within a period, so counts do not show the queries that a plan removes: run `preheat simulate`";
/// The largest share of the queries that may depend on when new ids appeared. It limits the error from that cause.
const MAX_UNDATED_SHARE: f64 = 0.1;

/// The settings that determine the plan of one cache.
#[derive(Debug, Clone, Copy)]
pub struct PlanSettings {
    pub method: RankingMethod,
    pub rule: CutoffRule,
    pub has_tail: bool,
    /// The longest TTL of the cache's entries, or one period if it has no entries.
    pub ttl: Interval,
}

impl PlanSettings {
    pub fn new(rank: &RankConfig, cache: &CacheConfig) -> PlanSettings {
        let ttl = cache.entries.iter().map(|entry| entry.ttl).max().unwrap_or(rank.period.get_duration());
        PlanSettings { method: rank.method, rule: rank.cutoff_rule, has_tail: rank.has_tail, ttl: ttl.into() }
    }
}

/// A time range that ends with the last event of a range of periods.
pub struct Window {
    /// By period index, the fraction of the period that is in the window.
    overlaps: Vec<f64>,
}

impl Window {
    pub fn new(history: &History, periods: Range<usize>, duration: Interval) -> Window {
        let end = history.get_event_span(periods.end - 1).end;
        let mut overlaps = vec![0.0; history.count_periods()];
        for index in periods {
            let span = history.get_event_span(index);
            let overlap_micros = duration.as_micros() - (end - span.end).as_micros();
            let span_micros = (span.end - span.start).max(SECOND).as_micros();
            overlaps[index] = (overlap_micros as f64 / span_micros as f64).clamp(0.0, 1.0);
        }
        Window { overlaps }
    }

    /// Returns the probability that the id has a request in the window.
    pub fn compute_presence(&self, counts: &[PeriodCount]) -> f64 {
        let overlapping = counts.iter().filter(|count| self.overlaps[count.period_index] > 0.0);
        let absences = overlapping.map(|count| (1.0 - self.overlaps[count.period_index]).powf(count.hits.into()));
        1.0 - absences.product::<f64>()
    }
}

/// The plan that `periods` would have produced, as a predicate on sampled ids.
pub struct TrialPlan<'a> {
    history: &'a History<'a>,
    samples: &'a Samples,
    periods: Range<usize>,
    settings: PlanSettings,
    predictor: &'a Predictor<'a>,
    /// The scores and ranks of the hot set.
    pub evaluation: CoverageEvaluation,
    hot_key_count: f64,
    hot_cutoff: Cutoff,
    tail: Option<TrialTail<'a>>,
}

struct TrialTail<'a> {
    model: &'a RequestModel,
    cutoff: Cutoff,
}

impl<'a> TrialPlan<'a> {
    /// Selects the hot set. `predictor` must have been built from `periods`.
    pub fn new(
        history: &'a History<'a>,
        samples: &'a Samples,
        periods: Range<usize>,
        settings: PlanSettings,
        predictor: &'a Predictor<'a>,
    ) -> TrialPlan<'a> {
        let score_id = |counts: &[PeriodCount]| compute_score(settings.method, predictor, &periods, counts);
        let evaluation = CoverageEvaluation::new(&samples.by_hits, periods.end, score_id);
        let distinct_id_count = history.get_counts(periods.end - 1).file.row_count;
        let hot_key_count = evaluation.count_planned_keys(settings.rule, distinct_id_count);
        let hot_cutoff = evaluation.find_cutoff(hot_key_count);
        TrialPlan { history, samples, periods, settings, predictor, evaluation, hot_key_count, hot_cutoff, tail: None }
    }

    pub fn add_tail(&mut self, model: &'a RequestModel) {
        let limits = TailLimits::new(self.history, self.samples, &self.periods, self.settings.ttl);
        let candidates = CoverageEvaluation::new(&self.samples.uniform, self.periods.end, |counts| {
            let share = self.predictor.predict_share(counts);
            let rate = model.predict_rate(self.predictor, counts, share);
            if self.hot_cutoff.compute_inclusion(share) < 1.0 && rate >= limits.min_rate { rate } else { 0.0 }
        });
        let cutoff = candidates.find_cutoff(limits.max_key_count as f64 - self.hot_key_count);
        self.tail = Some(TrialTail { model, cutoff });
    }

    /// Returns the probability that the plan has the id. It is fractional for an id that is tied at a cutoff.
    fn compute_inclusion(&self, counts: &[PeriodCount]) -> f64 {
        let score = compute_score(self.settings.method, self.predictor, &self.periods, counts);
        let in_hot_set = self.hot_cutoff.compute_inclusion(score);
        let Some(tail) = &self.tail else { return in_hot_set };
        let rate = tail.model.predict_rate(self.predictor, counts, score);
        in_hot_set.max(tail.cutoff.compute_inclusion(rate))
    }

    /// Returns the requests of the next period that are for planned ids.
    pub fn count_covered_requests(&self) -> f64 {
        if self.tail.is_none() {
            return self.evaluation.count_covered_requests(self.hot_key_count);
        }
        let target = self.periods.end..self.periods.end + 1;
        let count_covered =
            |counts: &[PeriodCount]| self.compute_inclusion(counts) * f64::from(sum_hits_in(counts, &target));
        self.samples.by_hits.estimate_total(count_covered)
    }

    /// Estimates the queries after a flush at the start of the next period.
    pub fn estimate_queries(&self) -> QueryTotals {
        let ttl = self.settings.ttl;
        let before_flush = Window::new(self.history, self.periods.clone(), ttl);
        let after_flush = Window::new(self.history, self.periods.end..self.periods.end + 1, ttl.min(RECOVERY_DURATION));
        let window_share = after_flush.overlaps[self.periods.end];
        let mut totals = QueryTotals::default();
        for id in self.samples.uniform.iter() {
            let sample_weight = f64::from(id.sample_weight);
            let cold_queries = sample_weight * after_flush.compute_presence(id.counts);
            let inclusion = self.compute_inclusion(id.counts);
            let presence = before_flush.compute_presence(id.counts);
            totals.cold_queries += cold_queries;
            totals.removed_by_plan += cold_queries * inclusion;
            totals.removed_without_flush += cold_queries * presence;
            totals.planned_keys += sample_weight * inclusion;
            totals.never_flushed_keys += sample_weight * presence;
            if cold_queries > 0.0 && sum_hits_in(id.counts, &self.periods) == 0.0 {
                // An id's first request is a query in any cache, and is in the window with this probability.
                totals.undated_queries += cold_queries - sample_weight * window_share;
            }
        }
        totals
    }
}

fn compute_score(method: RankingMethod, predictor: &Predictor, periods: &Range<usize>, counts: &[PeriodCount]) -> f32 {
    match method {
        RankingMethod::Last => sum_hits_in(counts, &(periods.end - 1..periods.end)),
        RankingMethod::Forecast => predictor.predict_share(counts),
    }
}

#[derive(Debug, Default, Clone, Copy)]
pub struct QueryTotals {
    cold_queries: f64,
    /// The queries for ids that first appear in the period, after their first request. A cache that was never flushed
    /// and a recent plan remove them, and counts do not show how many fall in the window.
    undated_queries: f64,
    removed_by_plan: f64,
    removed_without_flush: f64,
    planned_keys: f64,
    never_flushed_keys: f64,
}

impl QueryTotals {
    pub fn compute_mean(periods: &[QueryTotals]) -> QueryTotals {
        let mut means = QueryTotals::default();
        let weight = 1.0 / periods.len() as f64;
        for totals in periods {
            means.cold_queries += weight * totals.cold_queries;
            means.undated_queries += weight * totals.undated_queries;
            means.removed_by_plan += weight * totals.removed_by_plan;
            means.removed_without_flush += weight * totals.removed_without_flush;
            means.planned_keys += weight * totals.planned_keys;
            means.never_flushed_keys += weight * totals.never_flushed_keys;
        }
        means
    }

    /// Returns `None` without queries, or if more than [`MAX_UNDATED_SHARE`] of them are undated.
    pub fn convert_to_savings(&self) -> Option<QuerySavings> {
        let is_known = self.cold_queries > 0.0 && self.undated_queries <= MAX_UNDATED_SHARE * self.cold_queries;
        is_known.then(|| QuerySavings {
            cold_queries: self.cold_queries,
            queries_removed: self.removed_by_plan / self.cold_queries,
            never_flushed: self.removed_without_flush / self.cold_queries,
            planned_keys: self.planned_keys.round() as u64,
            never_flushed_keys: self.never_flushed_keys.round() as u64,
        })
    }
}
