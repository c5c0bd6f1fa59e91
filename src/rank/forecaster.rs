//! Builds a plan from the forecast: scores every id, selects the hot set and the tail, and backtests the selection.

use anyhow::Result;
use foldhash::HashMap;

use super::forecast::{MixtureWeights, TrainingSet};
use super::history::{History, PeriodCount};
use super::hot_set::{MAX_BUFFERED_TIES, select_hot_ids};
use super::plan::BuiltPlan;
use super::probability::{Predictor, RequestModel};
use super::sample::Samples;
use super::savings::{PlanSettings, QueryTotals, TrialPlan};
use super::tail::TailLimits;
use super::threshold::{Threshold, apply_share, compute_threshold};
use crate::common::calendar::Calendar;
use crate::common::parallel::{join_thread, map_in_parallel};
use crate::config::CutoffRule;
use crate::store::counts::{Count, CountCursor, CountReader, CountWriter};
use crate::store::ranked::{RankedTable, RankedWriter};
use crate::store::{CountFile, QuerySavings, Store};

/// The number of ids that the forecast is fitted on.
const SAMPLE_SIZE: usize = 10_000;
/// Scores are ranked as integer multiples of this, so that their sums are exact.
const SCORE_UNIT: f64 = 1.0 / 65_536.0;
/// The number of newest periods that the backtest excludes from training and evaluates.
const HOLDOUT_PERIOD_COUNT: usize = 3;

/// A hot id's score is its expected requests in the next period, if that has as many requests as the last.
pub fn build_forecast_plan(
    store: &Store,
    files: &[CountFile],
    calendar: Calendar,
    settings: PlanSettings,
) -> Result<BuiltPlan> {
    let history = History::new(files, calendar).merge_partial_period();
    let samples = Samples::draw(store, &history, SAMPLE_SIZE)?;
    let training_set = TrainingSet::new(&history, &samples.by_hits, 0..history.count_periods());
    let forecaster = Forecaster { store, history, samples, training_set, settings };
    std::thread::scope(|scope| {
        let backtest_thread = scope.spawn(|| forecaster.backtest_plan());
        let plan = forecaster.write_plan()?;
        let HoldoutResult { coverage, savings } = join_thread(backtest_thread);
        Ok(BuiltPlan { backtested_coverage: coverage, savings, ..plan })
    })
}

struct Forecaster<'a> {
    store: &'a Store,
    history: History<'a>,
    samples: Samples,
    training_set: TrainingSet,
    settings: PlanSettings,
}

struct HoldoutResult {
    coverage: Option<f64>,
    savings: Option<QuerySavings>,
}

/// The ids that are outside the hot set and have at least the tail's minimum rate.
struct TailCandidates {
    /// `hits` is the rate, in multiples of [`SCORE_UNIT`].
    rates: CountFile,
    /// The sum of the hot set's scores and of all other ids' rates.
    total_weight: u64,
    /// How many of them the plan has.
    selected_count: u64,
}

impl Forecaster<'_> {
    fn get_last_counts(&self) -> &CountFile {
        self.history.get_counts(self.history.count_periods() - 1)
    }

    /// Returns `None` for a plan without a tail.
    fn fit_request_model(&self, end_index: usize, weights: &MixtureWeights) -> Option<RequestModel> {
        self.settings.has_tail.then(|| RequestModel::fit(&self.history, &self.samples, 0..end_index, weights))
    }

    fn write_plan(&self) -> Result<BuiltPlan> {
        let score_files = self.write_scores()?;
        // `top_share` is a share of one period's ids, but the scores are those of the whole history.
        let rule = match self.settings.rule {
            CutoffRule::TopShare(share) => CutoffRule::Top(apply_share(share, self.get_last_counts().file.row_count)),
            rule => rule,
        };
        let threshold = compute_threshold(self.store, &score_files, rule)?;
        let mut writer = RankedWriter::new(self.store, RankedTable::Plan { score_unit: SCORE_UNIT })?;
        let tail = std::thread::scope(|scope| {
            let tail_thread =
                self.settings.has_tail.then(|| scope.spawn(|| self.write_tail_candidates(&score_files, &threshold)));
            select_hot_ids(self.store, &score_files, &threshold, MAX_BUFFERED_TIES, |batch| writer.write_batch(batch))?;
            tail_thread.map(join_thread).transpose()
        })?;
        if let Some(tail) = &tail {
            self.append_tail(tail, &threshold, &mut writer)?;
        }
        let total_weight = tail.map_or(threshold.skew.hits, |tail| tail.total_weight);
        Ok(BuiltPlan {
            file: writer.finish()?,
            total_score: total_weight as f64 * SCORE_UNIT,
            hot_id_count: self.settings.has_tail.then_some(threshold.skew.hot_keys),
            backtested_coverage: None,
            savings: None,
        })
    }

    /// Writes a staged count file for each range of ids. `hits` is the score and `recency` is the calibrated rate, both
    /// in multiples of [`SCORE_UNIT`].
    fn write_scores(&self) -> Result<Vec<CountFile>> {
        let period_count = self.history.count_periods();
        let weights = self.training_set.fit_weights(period_count);
        let predictor = Predictor::new(&self.history, &self.samples, 0..period_count, &weights);
        let model = self.fit_request_model(period_count, &weights);
        let last_counts = self.get_last_counts();
        let ranges = self.history.split_id_ranges(self.store)?;
        let score_id = |counts: &[PeriodCount]| {
            let share = predictor.predict_share(counts);
            let weight = convert_to_weight(f64::from(share) * last_counts.hits as f64).max(1);
            let rate = model.as_ref().map_or(0.0, |model| model.predict_rate(&predictor, counts, share));
            Count { hits: weight, recency: convert_to_weight(rate.into()) }
        };
        map_in_parallel(ranges.len(), &ranges, |range| {
            let mut writer = CountWriter::new_temporary(self.store)?;
            let mut total_weight = 0;
            // Most ids of a large history have one hit, which has one of a few recency weights in its period.
            let mut single_hit_scores = HashMap::default();
            self.history.for_each_id_in(self.store, range, |id, counts| {
                let score = match *counts {
                    [PeriodCount { period_index, hits: 1.0, recency }] => {
                        *single_hit_scores.entry((period_index, recency.to_bits())).or_insert_with(|| score_id(counts))
                    }
                    _ => score_id(counts),
                };
                total_weight += score.hits as u64;
                writer.push(id, score)
            })?;
            Ok(CountFile { file: writer.finish()?, hits: total_weight, ..last_counts.clone() })
        })
    }

    /// Appends the tail, by descending rate.
    fn append_tail(&self, tail: &TailCandidates, hot_set: &Threshold, writer: &mut RankedWriter) -> Result<()> {
        if tail.selected_count == 0 {
            return Ok(());
        }
        let rate_files = std::slice::from_ref(&tail.rates);
        let threshold = compute_threshold(self.store, rate_files, CutoffRule::Top(tail.selected_count))?;
        select_hot_ids(self.store, rate_files, &threshold, MAX_BUFFERED_TIES, |mut batch| {
            batch.ranks = batch.ranks.unary(|rank| rank + hot_set.skew.hot_keys as i64);
            // Scores must not increase with the rank.
            batch.weights = batch.weights.unary(|weight| weight.min(hot_set.weight as i64));
            writer.write_batch(batch)
        })
    }

    fn write_tail_candidates(&self, score_files: &[CountFile], hot_set: &Threshold) -> Result<TailCandidates> {
        let limits =
            TailLimits::new(&self.history, &self.samples, &(0..self.history.count_periods()), self.settings.ttl);
        let min_weight = convert_to_weight(limits.min_rate.into()).max(1);
        let hot_weight = hot_set.weight as i64;
        let max_count = limits.max_key_count.saturating_sub(hot_set.skew.hot_keys);
        let mut remaining_tie_count = hot_set.tie_count;
        let mut total_weight = hot_set.skew.hot_hits;
        let mut writer = CountWriter::new_temporary(self.store)?;
        for scores in score_files {
            let mut reader = CountReader::new(self.store, &scores.file)?;
            while reader.advance()? {
                let Count { hits: score_weight, recency: rate_weight } = reader.count();
                if score_weight == hot_weight && remaining_tie_count > 0 {
                    remaining_tie_count -= 1;
                } else if score_weight <= hot_weight {
                    total_weight += rate_weight.min(hot_weight) as u64;
                    if rate_weight >= min_weight && max_count > 0 {
                        writer.push(reader.id(), Count { hits: rate_weight, recency: 0 })?;
                    }
                }
            }
        }
        let rates = CountFile { file: writer.finish()?, hits: total_weight, ..self.get_last_counts().clone() };
        let selected_count = max_count.min(rates.file.row_count);
        Ok(TailCandidates { rates, total_weight, selected_count })
    }

    /// Evaluates the plans that would have been built before each holdout period.
    fn backtest_plan(&self) -> HoldoutResult {
        let period_count = self.history.count_periods();
        let holdout_start = period_count.saturating_sub(HOLDOUT_PERIOD_COUNT).max(period_count.div_ceil(2));
        let weights = self.training_set.fit_weights(holdout_start);
        let model = self.fit_request_model(holdout_start, &weights);
        let mut covered_count = 0.0;
        let mut request_count = 0.0;
        let mut period_queries = Vec::new();
        for period_index in holdout_start..period_count {
            let predictor = Predictor::new(&self.history, &self.samples, 0..period_index, &weights);
            let mut plan = TrialPlan::new(&self.history, &self.samples, 0..period_index, self.settings, &predictor);
            if let Some(model) = &model {
                plan.add_tail(model);
            }
            covered_count += plan.count_covered_requests();
            request_count += plan.evaluation.request_count;
            period_queries.push(plan.estimate_queries());
        }
        HoldoutResult {
            coverage: (request_count > 0.0).then(|| covered_count / request_count),
            savings: QueryTotals::compute_mean(&period_queries).convert_to_savings(),
        }
    }
}

#[inline]
fn convert_to_weight(score: f64) -> i64 {
    (score / SCORE_UNIT) as i64
}
