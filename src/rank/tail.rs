//! The tail of a default plan: the ids after the forecast's hot set that are likely to be requested within their TTL.

use std::ops::Range;

use super::history::{History, compute_median};
use super::sample::Samples;
use super::savings::Window;
use crate::common::time::Interval;

/// A row in a batched read costs the database about this fraction of a query of its own.
const MIN_REQUEST_PROBABILITY: f64 = 0.02;
/// The tail ends when the plan has this multiple of the keys of a cache that was never flushed.
const MAX_KEY_RATIO: f64 = 3.0;
/// The size of that cache is the median of its sizes at the ends of this many periods.
const SIZE_PERIOD_COUNT: usize = 7;

pub struct TailLimits {
    /// In requests per period.
    pub min_rate: f32,
    /// Includes the hot set.
    pub max_key_count: u64,
}

impl TailLimits {
    pub fn new(history: &History, samples: &Samples, periods: &Range<usize>, ttl: Interval) -> TailLimits {
        let period = Interval::from(history.calendar.period.get_duration());
        let periods_per_ttl = ttl.as_micros() as f64 / period.as_micros() as f64;
        let sizes = periods.clone().rev().take(SIZE_PERIOD_COUNT).map(|last_index| {
            let window = Window::new(history, periods.start..last_index + 1, ttl);
            samples.uniform.estimate_total(|counts| window.compute_presence(counts)).round() as u64
        });
        TailLimits {
            min_rate: (-(1.0 - MIN_REQUEST_PROBABILITY).ln() / periods_per_ttl) as f32,
            max_key_count: (MAX_KEY_RATIO * compute_median(sizes) as f64) as u64,
        }
    }
}
