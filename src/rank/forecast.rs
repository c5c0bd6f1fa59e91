//! The forecast: a mixture model of 12 normalized features, fitted by expectation-maximization.
//!
//! Each feature is a distribution over ids. The fit maximizes the likelihood of the requests in past periods.

use std::iter::Sum;
use std::ops::{Mul, Range};

use super::history::{History, PeriodCount};
use super::sample::Sample;
use crate::common::calendar::Period;
use crate::common::time::{DAY, HOUR, Interval};

const FEATURE_COUNT: usize = 12;

/// The members of `blend` in the JSON of `backtest`, by feature index.
pub const FEATURE_NAMES: [&str; FEATURE_COUNT] = [
    "half_life_1",
    "half_life_3",
    "half_life_7",
    "half_life_21",
    "damped_1",
    "damped_3",
    "damped_7",
    "damped_21",
    "last_period",
    "same_season",
    "last_hours",
    "new_ids",
];

/// In periods. The first features are the hits, decayed at each of these.
const HALF_LIVES: [f32; 4] = [1.0, 3.0, 7.0, 21.0];
/// `half_life_7`, which substitutes in training for a feature that is zero for every id.
const FALLBACK_FEATURE: usize = 2;
/// `half_life_21`, which is positive for every id that has a hit in the history.
const LONGEST_HALF_LIFE_FEATURE: usize = 3;
/// The square roots of the hits, decayed at each half-life. They reduce the effect of bursts.
const DAMPED_FEATURES: Range<usize> = 4..8;
const LAST_PERIOD_FEATURE: usize = 8;
/// The hits at the same phase of earlier cycles: the hour of the day, the weekday, or the time of the year.
const SEASONAL_FEATURE: usize = 9;
/// The hits in the last hours of the last period.
const RECENCY_FEATURE: usize = 10;
/// The hits of the ids that occur only in the last period.
const NEW_ID_FEATURE: usize = 11;

type FeatureVector = [f32; FEATURE_COUNT];

/// The mixture weights without training data.
const PRIOR_WEIGHTS: FeatureVector = [0.04, 0.15, 0.35, 0.2, 0.02, 0.04, 0.06, 0.06, 0.03, 0.02, 0.02, 0.01];
/// The strength of the prior, in requests.
const PRIOR_PSEUDOCOUNT: f64 = 20.0;
const ITERATION_COUNT: usize = 60;
/// Only the newest periods are training targets. Older ones have too little history to be representative.
const MAX_TRAINING_PERIODS: usize = 14;
/// Examples are summed as `f32` in chunks of this size, and the chunks as `f64`, to limit the rounding error.
const SUMMATION_CHUNK_SIZE: usize = 256;

pub struct MixtureWeights(pub FeatureVector);

/// Computes an id's features from a range of periods, to predict the period that follows it.
pub struct FeatureExtractor {
    periods: Range<usize>,
    /// For each of `periods`, the contribution of one hit to each feature.
    coefficients: Vec<FeatureVector>,
    /// Normalizes each feature to sum to 1 over all ids. Zero for a feature that is zero for every id.
    scales: FeatureVector,
}

impl FeatureExtractor {
    pub fn new(history: &History, sample: &Sample, periods: Range<usize>) -> FeatureExtractor {
        let coefficients = periods.clone().map(|index| compute_coefficients(history, index, periods.end)).collect();
        let mut extractor = FeatureExtractor { periods, coefficients, scales: [1.0; FEATURE_COUNT] };
        let mut totals = [0f64; FEATURE_COUNT];
        for id in sample.iter() {
            for (total, feature) in totals.iter_mut().zip(extractor.extract_features(id.counts)) {
                *total += f64::from(feature * id.sample_weight);
            }
        }
        extractor.scales = totals.map(|total| if total > 0.0 { (1.0 / total) as f32 } else { 0.0 });
        extractor
    }

    #[inline]
    fn extract_features(&self, counts: &[PeriodCount]) -> FeatureVector {
        let mut features = FeatureVector::default();
        let mut active_period_count = 0;
        for count in counts.iter().filter(|count| self.periods.contains(&count.period_index)) {
            let coefficients = &self.coefficients[count.period_index - self.periods.start];
            let damped_hits = count.hits.sqrt();
            for index in 0..FEATURE_COUNT {
                let hits = if DAMPED_FEATURES.contains(&index) { damped_hits } else { count.hits };
                features[index] += coefficients[index] * hits;
            }
            features[RECENCY_FEATURE] = coefficients[LAST_PERIOD_FEATURE] * count.recency;
            active_period_count += 1;
        }
        features[NEW_ID_FEATURE] = if active_period_count == 1 { features[LAST_PERIOD_FEATURE] } else { 0.0 };
        std::array::from_fn(|index| features[index] * self.scales[index])
    }

    /// Predicts an id's share of the next period's requests for ids that occur in the history.
    #[inline]
    pub fn predict_share(&self, weights: &MixtureWeights, counts: &[PeriodCount]) -> f32 {
        compute_dot_product(&self.extract_features(counts), &weights.0)
    }
}

/// Returns the contribution of one hit in the period `period_index` to the features that predict `target_index`.
fn compute_coefficients(history: &History, period_index: usize, target_index: usize) -> FeatureVector {
    let age = (target_index - 1 - period_index) as f32;
    let mut coefficients = FeatureVector::default();
    for (index, half_life) in HALF_LIVES.into_iter().enumerate() {
        let decay = (-age / half_life).exp2();
        coefficients[index] = decay;
        coefficients[DAMPED_FEATURES.start + index] = decay;
    }
    coefficients[LAST_PERIOD_FEATURE] = f32::from(age == 0.0);
    let distance = history.period_starts[target_index] - history.period_starts[period_index];
    coefficients[SEASONAL_FEATURE] = f32::from(is_same_phase(history.calendar.period, distance));
    coefficients
}

/// Whether `distance` is a whole number of seasonal cycles, to within half a period.
fn is_same_phase(period: Period, distance: Interval) -> bool {
    let cycle = match period {
        Period::Hour => DAY,
        Period::Day => 7 * DAY,
        Period::Week | Period::Month => 365 * DAY,
    };
    let tolerance_micros = (Interval::from(period.get_duration()).max(HOUR) / 2).as_micros();
    (distance.as_micros() + tolerance_micros) % cycle.as_micros() < 2 * tolerance_micros
}

#[inline]
pub(super) fn compute_dot_product<T: Copy + Mul<Output = T> + Sum, const N: usize>(left: &[T; N], right: &[T; N]) -> T {
    left.iter().zip(right).map(|(&left, &right)| left * right).sum()
}

/// An id's features before a period, and its hits in that period.
struct TrainingExample {
    period_index: usize,
    features: FeatureVector,
    weighted_hits: f32,
}

pub struct TrainingSet {
    examples: Vec<TrainingExample>,
}

impl TrainingSet {
    pub fn new(history: &History, sample: &Sample, periods: Range<usize>) -> TrainingSet {
        let mut examples = Vec::new();
        for period_index in (periods.start + 1..periods.end).rev().take(MAX_TRAINING_PERIODS) {
            let extractor = FeatureExtractor::new(history, sample, periods.start..period_index);
            for id in sample.iter() {
                let Some(target) = id.counts.iter().find(|count| count.period_index == period_index) else { continue };
                let mut features = extractor.extract_features(id.counts);
                // Without this, the fit would penalize a feature for periods in which it had no data.
                for index in (0..FEATURE_COUNT).filter(|&index| extractor.scales[index] == 0.0) {
                    features[index] = features[FALLBACK_FEATURE];
                }
                if features[LONGEST_HALF_LIFE_FEATURE] > 0.0 {
                    let weighted_hits = target.hits * id.sample_weight;
                    examples.push(TrainingExample { period_index, features, weighted_hits });
                }
            }
        }
        TrainingSet { examples }
    }

    /// Fits the weights to the examples from periods before `end_index`.
    pub fn fit_weights(&self, end_index: usize) -> MixtureWeights {
        let mut weights = PRIOR_WEIGHTS;
        for _ in 0..ITERATION_COUNT {
            let responsibilities = self.sum_responsibilities(&weights, end_index);
            let total: f64 = responsibilities.iter().sum();
            weights = responsibilities.map(|responsibility| (responsibility / total) as f32);
        }
        MixtureWeights(weights)
    }

    /// The expectation step: returns the requests attributed to each feature, including the prior's.
    fn sum_responsibilities(&self, weights: &FeatureVector, end_index: usize) -> [f64; FEATURE_COUNT] {
        let mut responsibilities = PRIOR_WEIGHTS.map(|weight| f64::from(weight) * PRIOR_PSEUDOCOUNT);
        for chunk in self.examples.chunks(SUMMATION_CHUNK_SIZE) {
            let mut sums = FeatureVector::default();
            for example in chunk.iter().filter(|example| example.period_index < end_index) {
                let factor = example.weighted_hits / compute_dot_product(&example.features, weights);
                for (sum, feature) in sums.iter_mut().zip(&example.features) {
                    *sum += feature * factor;
                }
            }
            for index in 0..FEATURE_COUNT {
                responsibilities[index] += f64::from(sums[index] * weights[index]);
            }
        }
        responsibilities
    }
}
