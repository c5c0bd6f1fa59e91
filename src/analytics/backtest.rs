//! Scores the job's plan on past periods, and compares ranking methods.
//!
//! Each method gets as many keys as the previous period's hot set has.

use std::ops::Range;

use anyhow::Result;
use indexmap::IndexMap;
use rayon::prelude::*;
use serde::Serialize;

use super::StoreSnapshot;
use crate::common::number_format::{format_count, format_percent};
use crate::common::time::Timestamp;
use crate::config::{CacheConfig, Job};
use crate::rank::evaluation::CoverageEvaluation;
use crate::rank::forecast::{FEATURE_NAMES, MixtureWeights, TrainingSet};
use crate::rank::history::{History, get_lookback_count, sum_hits_in};
use crate::rank::probability::{Predictor, RequestModel};
use crate::rank::sample::Samples;
use crate::rank::savings::{PlanSettings, QueryTotals, TrialPlan};
use crate::rank::strays::trim_stray_periods;
use crate::store::{CountFile, QuerySavings};

const SAMPLE_SIZE: usize = 50_000;
/// The number of periods that the sliding-window baseline sums.
pub const WINDOW_PERIOD_COUNT: usize = 7;

/// `last`, `window`, `forecast` and `hindsight` are the shares of the period's requests that each method covered.
#[derive(Debug, Default, Clone, Serialize)]
pub struct PeriodScore {
    pub period: String,
    /// What the job's plan saves after a flush at the start of the period. `None` if counts cannot show it.
    pub savings: Option<QuerySavings>,
    #[serde(skip)]
    queries: QueryTotals,
    pub requests: u64,
    pub keys: u64,
    pub last: f64,
    pub window: f64,
    pub forecast: f64,
    pub hindsight: f64,
    /// The keys that the forecast needs to cover as much as `last`, as a share of `keys`.
    pub keys_needed: f64,
}

#[derive(Debug, Serialize)]
pub struct Backtest {
    pub cache: String,
    /// Whether the scores are estimated from a weighted sample of the ids.
    pub estimated: bool,
    pub periods: Vec<PeriodScore>,
    pub overall: PeriodScore,
    /// The forecast's weight for each feature in the last period.
    #[serde(rename = "blend")]
    pub mixture_weights: IndexMap<&'static str, f32>,
}

impl Backtest {
    /// Returns the cells of the table of queries removed. Periods without an estimate have no row.
    pub fn format_savings_rows(&self) -> impl Iterator<Item = Vec<String>> {
        self.periods.iter().chain([&self.overall]).filter_map(|score| {
            let savings = score.savings?;
            Some(vec![
                score.period.clone(),
                format_percent(savings.queries_removed),
                format_count(savings.planned_keys),
                format_percent(savings.never_flushed),
                format_count(savings.never_flushed_keys),
            ])
        })
    }
}

/// Scores the newest `period_count` complete periods of each cache.
pub fn backtest_caches(job: &Job, period_count: usize) -> Result<Vec<Backtest>> {
    let snapshot = StoreSnapshot::open(job)?;
    let caches = job.caches.iter().filter(|cache| cache.uses_log_ids());
    caches.map(|cache| backtest_cache(job, &snapshot, cache, period_count)).collect()
}

pub(super) fn backtest_cache(
    job: &Job,
    snapshot: &StoreSnapshot,
    cache: &CacheConfig,
    period_count: usize,
) -> Result<Backtest> {
    let cache_name = cache.name.as_str();
    let calendar = job.get_calendar();
    let lookback_count = get_lookback_count(job.rank.period);
    let now = Timestamp::now();
    let is_selected = |counts: &&CountFile| counts.cache == cache_name && calendar.get_period_end(counts.period) <= now;
    let files: Vec<_> = snapshot.manifest.counts.iter().filter(is_selected).cloned().collect();
    let files = trim_stray_periods(&files, calendar);
    let history = History::new(&files[files.len().saturating_sub(period_count + lookback_count)..], calendar);
    let samples = Samples::draw(&snapshot.store, &history, SAMPLE_SIZE)?;

    let end_index = history.count_periods();
    let start_index = end_index.saturating_sub(period_count).max(1);
    tracing::info!(cache = cache_name, period_count = (start_index..end_index).len(), "backtesting");
    let scorer = PeriodScorer { history, samples, settings: PlanSettings::new(&job.rank, cache), lookback_count };
    let (periods, weights): (Vec<_>, Vec<_>) = (start_index..end_index)
        .into_par_iter()
        .map(|period_index| {
            let weights = scorer.fit_weights(period_index);
            (scorer.score_period(period_index, &weights), weights.0)
        })
        .unzip();
    let last_weights = weights.last().into_iter().flatten().copied();
    Ok(Backtest {
        cache: cache_name.into(),
        estimated: !scorer.samples.is_complete,
        overall: average_scores(&periods),
        periods,
        mixture_weights: FEATURE_NAMES.into_iter().zip(last_weights).collect(),
    })
}

struct PeriodScorer<'a> {
    history: History<'a>,
    samples: Samples,
    settings: PlanSettings,
    lookback_count: usize,
}

impl PeriodScorer<'_> {
    fn get_lookback_range(&self, period_index: usize) -> Range<usize> {
        period_index.saturating_sub(self.lookback_count)..period_index
    }

    fn fit_weights(&self, period_index: usize) -> MixtureWeights {
        TrainingSet::new(&self.history, &self.samples.by_hits, self.get_lookback_range(period_index))
            .fit_weights(period_index)
    }

    fn estimate_queries(&self, period_index: usize, predictor: &Predictor, weights: &MixtureWeights) -> QueryTotals {
        let periods = self.get_lookback_range(period_index);
        let fit_model = || RequestModel::fit(&self.history, &self.samples, periods.clone(), weights);
        let model = self.settings.has_tail.then(fit_model);
        let mut plan = TrialPlan::new(&self.history, &self.samples, periods, self.settings, predictor);
        if let Some(model) = &model {
            plan.add_tail(model);
        }
        plan.estimate_queries()
    }

    fn score_period(&self, period_index: usize, weights: &MixtureWeights) -> PeriodScore {
        let predictor = Predictor::new(&self.history, &self.samples, self.get_lookback_range(period_index), weights);
        let sample = &self.samples.by_hits;
        let forecast = CoverageEvaluation::new(sample, period_index, |counts| predictor.predict_share(counts));
        let evaluate_hits_in = |periods: Range<usize>| {
            CoverageEvaluation::new(sample, period_index, |counts| sum_hits_in(counts, &periods))
        };
        let last = evaluate_hits_in(period_index - 1..period_index);
        let window = evaluate_hits_in(period_index.saturating_sub(WINDOW_PERIOD_COUNT)..period_index);
        let hindsight = evaluate_hits_in(period_index..period_index + 1);

        let key_count =
            last.count_planned_keys(self.settings.rule, self.history.get_counts(period_index - 1).file.row_count);
        let compute_coverage =
            |evaluation: &CoverageEvaluation| evaluation.count_covered_requests(key_count) / forecast.request_count;
        let counts = self.history.get_counts(period_index);
        let queries = self.estimate_queries(period_index, &predictor, weights);
        PeriodScore {
            period: self.history.calendar.format_period(counts.period),
            savings: queries.convert_to_savings(),
            queries,
            requests: counts.hits,
            keys: key_count.round() as u64,
            last: compute_coverage(&last),
            window: compute_coverage(&window),
            forecast: compute_coverage(&forecast),
            hindsight: compute_coverage(&hindsight),
            keys_needed: forecast.count_keys_to_cover(last.count_covered_requests(key_count)) / key_count,
        }
    }
}

/// Weights each coverage by the period's requests, and `keys_needed` by its keys.
fn average_scores(scores: &[PeriodScore]) -> PeriodScore {
    let request_count: u64 = scores.iter().map(|score| score.requests).sum();
    let key_count: u64 = scores.iter().map(|score| score.keys).sum();
    let average_coverage = |get_coverage: fn(&PeriodScore) -> f64| {
        let covered_count: f64 = scores.iter().map(|score| get_coverage(score) * score.requests as f64).sum();
        covered_count / request_count.max(1) as f64
    };
    let needed_key_count: f64 = scores.iter().map(|score| score.keys_needed * score.keys as f64).sum();
    let period_queries: Vec<_> = scores.iter().map(|score| score.queries).collect();
    let queries = QueryTotals::compute_mean(&period_queries);
    PeriodScore {
        period: "all".into(),
        savings: queries.convert_to_savings(),
        queries,
        requests: request_count,
        keys: key_count,
        last: average_coverage(|score| score.last),
        window: average_coverage(|score| score.window),
        forecast: average_coverage(|score| score.forecast),
        hindsight: average_coverage(|score| score.hindsight),
        keys_needed: needed_key_count / key_count.max(1) as f64,
    }
}
