//! The requests of a past period that a scoring function would have covered, estimated from a sample.

use super::history::{PeriodCount, sum_hits_in};
use super::sample::Sample;
use super::threshold::apply_share;
use crate::config::CutoffRule;

pub struct CoverageEvaluation {
    /// The ids with a positive score, highest first.
    ids: Vec<ScoredId>,
    /// All requests in the period, including those for ids without a score.
    pub request_count: f64,
}

struct ScoredId {
    score: f64,
    sample_weight: f64,
    /// The id's requests in the period, multiplied by `sample_weight`.
    weighted_hits: f64,
}

/// The totals of a prefix of the ranking.
#[derive(Default)]
struct PrefixTotals {
    key_count: f64,
    request_count: f64,
}

/// The end of a prefix of the ranking, in a form that applies to the ids of another sample.
pub struct Cutoff {
    min_score: f64,
    /// The fraction of the ids at `min_score` that are in the prefix.
    tie_share: f64,
}

impl Cutoff {
    /// Returns the probability that an id with `score` is in the prefix.
    pub fn compute_inclusion(&self, score: f32) -> f64 {
        let score = f64::from(score);
        if score == self.min_score { self.tie_share } else { f64::from(score > self.min_score) }
    }
}

impl CoverageEvaluation {
    pub fn new(sample: &Sample, period_index: usize, score_id: impl Fn(&[PeriodCount]) -> f32) -> CoverageEvaluation {
        let target_periods = period_index..period_index + 1;
        let scored_ids = sample.iter().map(|id| ScoredId {
            score: score_id(id.counts).into(),
            sample_weight: id.sample_weight.into(),
            weighted_hits: (id.sample_weight * sum_hits_in(id.counts, &target_periods)).into(),
        });
        let mut ids: Vec<_> = scored_ids.collect();
        let request_count = ids.iter().map(|id| id.weighted_hits).sum();
        ids.retain(|id| id.score > 0.0);
        ids.sort_by(|left, right| right.score.total_cmp(&left.score));
        CoverageEvaluation { ids, request_count }
    }

    /// Returns the number of keys that `rule` selects. `top_share` is a share of `distinct_id_count`.
    pub fn count_planned_keys(&self, rule: CutoffRule, distinct_id_count: u64) -> f64 {
        match rule {
            CutoffRule::Coverage(share) => {
                let get_weighted_score = |id: &ScoredId| id.score * id.sample_weight;
                let total_score: f64 = self.ids.iter().map(get_weighted_score).sum();
                self.sum_prefix(share * total_score, get_weighted_score).key_count
            }
            CutoffRule::Top(limit) => self.sum_prefix(f64::INFINITY, |_| 0.0).key_count.min(limit as f64),
            CutoffRule::TopShare(share) => apply_share(share, distinct_id_count) as f64,
        }
    }

    pub fn find_cutoff(&self, key_count: f64) -> Cutoff {
        let mut cutoff = Cutoff { min_score: f64::INFINITY, tie_share: 0.0 };
        let mut remaining_count = key_count;
        for ties in self.ids.chunk_by(|left, right| left.score == right.score) {
            if remaining_count <= 0.0 {
                break;
            }
            let tie_count: f64 = ties.iter().map(|id| id.sample_weight).sum();
            cutoff = Cutoff { min_score: ties[0].score, tie_share: (remaining_count / tie_count).min(1.0) };
            remaining_count -= tie_count;
        }
        cutoff
    }

    pub fn count_covered_requests(&self, key_count: f64) -> f64 {
        self.sum_prefix(key_count, |id| id.sample_weight).request_count
    }

    pub fn count_keys_to_cover(&self, request_count: f64) -> f64 {
        self.sum_prefix(request_count, |id| id.weighted_hits).key_count
    }

    /// Sums the shortest prefix in which the total of `measure_id` reaches `target`.
    fn sum_prefix(&self, target: f64, measure_id: impl Fn(&ScoredId) -> f64) -> PrefixTotals {
        let mut totals = PrefixTotals::default();
        let mut measured_total = 0.0;
        for id in &self.ids {
            if measured_total >= target {
                break;
            }
            measured_total += measure_id(id);
            totals.key_count += id.sample_weight;
            totals.request_count += id.weighted_hits;
        }
        totals
    }
}
