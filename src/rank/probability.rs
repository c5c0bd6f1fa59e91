//! The probability that an id is requested in the next period: a logistic regression that calibrates the forecast.
//!
//! The forecast is fitted to requests, most of which are for hot ids. This fit gives each id one vote, so it also
//! learns whether rarely requested ids return.

use std::ops::Range;

use super::forecast::{FeatureExtractor, MixtureWeights, compute_dot_product};
use super::history::{History, PeriodCount, sum_hits_in};
use super::sample::Samples;

const FEATURE_COUNT: usize = 5;
/// Without training data, the odds of a request are the forecast's expected hits.
const PRIOR_COEFFICIENTS: Vector = [0.0, 1.0, 0.0, 0.0, 0.0];
/// The inverse variance of the Gaussian prior of each coefficient.
const PRIOR_PRECISION: f64 = 4.0;
const MAX_TRAINING_PERIODS: usize = 7;
/// No older period is added to a training set that has this many examples.
const SUFFICIENT_EXAMPLE_COUNT: usize = 50_000;
const MAX_ITERATION_COUNT: usize = 25;
/// Limits the change of a coefficient in one iteration, because Newton's method can overshoot.
const MAX_STEP: f64 = 1.0;
const CONVERGED_STEP: f64 = 0.01;

type Vector = [f64; FEATURE_COUNT];

/// The forecast of the period that follows a range of periods.
pub struct Predictor<'a> {
    extractor: FeatureExtractor,
    weights: &'a MixtureWeights,
    periods: Range<usize>,
    typical_hits: f32,
}

impl<'a> Predictor<'a> {
    pub fn new(history: &History, samples: &Samples, periods: Range<usize>, weights: &'a MixtureWeights) -> Self {
        Predictor {
            extractor: FeatureExtractor::new(history, &samples.by_hits, periods.clone()),
            weights,
            typical_hits: history.get_typical_hits(&periods) as f32,
            periods,
        }
    }

    #[inline]
    pub fn predict_share(&self, counts: &[PeriodCount]) -> f32 {
        self.extractor.predict_share(self.weights, counts)
    }

    /// Returns `None` for an id without a hit in the periods.
    #[inline]
    fn extract_features(&self, counts: &[PeriodCount], share: f32) -> Option<Vector> {
        let mut active_periods = counts.iter().map(|count| count.period_index).filter(|i| self.periods.contains(i));
        let age = self.periods.end - active_periods.next_back()?;
        let active_count = 1 + active_periods.count();
        let log_expected_hits = (share * self.typical_hits).max(f32::EPSILON).ln();
        let log_active_share = (active_count as f32 / self.periods.len() as f32).ln();
        let is_active_once = f32::from(active_count == 1);
        Some([1.0, log_expected_hits, log_active_share, is_active_once, (age as f32).ln()].map(f64::from))
    }
}

struct TrainingExample {
    features: Vector,
    /// The logarithm of the target period's hits, relative to a typical period's.
    offset: f64,
    is_requested: bool,
}

pub struct RequestModel {
    coefficients: Vector,
}

impl RequestModel {
    /// Maximizes the posterior probability of which ids were requested in the newest of `periods`.
    pub fn fit(history: &History, samples: &Samples, periods: Range<usize>, weights: &MixtureWeights) -> RequestModel {
        let examples = collect_examples(history, samples, periods, weights);
        let mut coefficients = PRIOR_COEFFICIENTS;
        for _ in 0..MAX_ITERATION_COUNT {
            let step = compute_newton_step(&examples, &coefficients);
            let step_length = step.iter().map(|change| change.abs()).fold(0.0, f64::max);
            let scale = (MAX_STEP / step_length).min(1.0);
            coefficients = std::array::from_fn(|index| coefficients[index] + scale * step[index]);
            if step_length < CONVERGED_STEP {
                break;
            }
        }
        RequestModel { coefficients }
    }

    /// Returns the rate per period of a Poisson process with the predicted probability: `-ln(1 - probability)`.
    #[inline]
    pub fn predict_rate(&self, predictor: &Predictor, counts: &[PeriodCount], share: f32) -> f32 {
        let Some(features) = predictor.extract_features(counts, share) else { return 0.0 };
        let log_odds = compute_dot_product(&features, &self.coefficients) as f32;
        log_odds.max(0.0) + (-log_odds.abs()).exp().ln_1p()
    }
}

fn collect_examples(
    history: &History,
    samples: &Samples,
    periods: Range<usize>,
    weights: &MixtureWeights,
) -> Vec<TrainingExample> {
    let mut examples = Vec::new();
    for target_index in (periods.start + 1..periods.end).rev().take(MAX_TRAINING_PERIODS) {
        let predictor = Predictor::new(history, samples, periods.start..target_index, weights);
        let offset = (history.count_hits(target_index) as f64 / f64::from(predictor.typical_hits)).ln();
        examples.extend(samples.uniform.iter().filter_map(|id| {
            let features = predictor.extract_features(id.counts, predictor.predict_share(id.counts))?;
            let is_requested = sum_hits_in(id.counts, &(target_index..target_index + 1)) > 0.0;
            Some(TrainingExample { features, offset, is_requested })
        }));
        if examples.len() >= SUFFICIENT_EXAMPLE_COUNT {
            break;
        }
    }
    examples
}

fn compute_newton_step(examples: &[TrainingExample], coefficients: &Vector) -> Vector {
    let mut gradient = Vector::default();
    let mut hessian = [Vector::default(); FEATURE_COUNT];
    for index in 0..FEATURE_COUNT {
        gradient[index] = PRIOR_PRECISION * (PRIOR_COEFFICIENTS[index] - coefficients[index]);
        hessian[index][index] = PRIOR_PRECISION;
    }
    for example in examples {
        let log_odds = compute_dot_product(&example.features, coefficients) + example.offset;
        let probability = 1.0 / (1.0 + (-log_odds).exp());
        add_scaled(&mut gradient, &example.features, f64::from(example.is_requested) - probability);
        for (row, feature) in hessian.iter_mut().zip(example.features) {
            add_scaled(row, &example.features, feature * probability * (1.0 - probability));
        }
    }
    solve_linear_system(hessian, gradient)
}

/// Gauss-Jordan elimination. `matrix` is positive definite, so it needs no pivoting.
fn solve_linear_system(mut matrix: [Vector; FEATURE_COUNT], mut constants: Vector) -> Vector {
    for pivot in 0..FEATURE_COUNT {
        let pivot_row = matrix[pivot];
        for row in (0..FEATURE_COUNT).filter(|&row| row != pivot) {
            let factor = -matrix[row][pivot] / pivot_row[pivot];
            add_scaled(&mut matrix[row], &pivot_row, factor);
            constants[row] += factor * constants[pivot];
        }
    }
    std::array::from_fn(|index| constants[index] / matrix[index][index])
}

#[inline]
fn add_scaled(sum: &mut Vector, vector: &Vector, factor: f64) {
    for (total, element) in sum.iter_mut().zip(vector) {
        *total += factor * element;
    }
}
