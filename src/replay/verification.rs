//! Shows whether a replay had an effect, from a second response for a sample of its URLs.

use std::time::Duration;

use serde::Serialize;

use super::ReplayReport;
use super::response::{CacheStatus, ResponseSummary};

const MAX_SAMPLE_SIZE: usize = 10;
/// Without a cache header, the sample counts as cached if its median latency fell below this fraction.
const MAX_CACHED_LATENCY_RATIO: f64 = 0.7;

pub struct ResponsePair<'a> {
    pub first: &'a ResponseSummary,
    pub second: ResponseSummary,
}

#[derive(Debug, Serialize)]
pub struct Verification {
    /// The `replay.url`.
    pub url: String,
    #[serde(rename = "urls")]
    pub url_count: usize,
    /// The median latency of the first responses.
    pub first_ms: f64,
    pub second_ms: f64,
    /// The number of second responses whose headers report a cache hit.
    #[serde(rename = "hits")]
    pub hit_count: usize,
    #[serde(rename = "misses")]
    pub miss_count: usize,
}

/// Returns up to [`MAX_SAMPLE_SIZE`] evenly spaced items.
pub fn select_sample<T>(items: &[T]) -> impl Iterator<Item = &T> {
    items.iter().step_by(items.len().div_ceil(MAX_SAMPLE_SIZE).max(1))
}

impl Verification {
    /// Returns `None` if `pairs` is empty.
    pub(super) fn from_pairs(url: &str, pairs: &[ResponsePair]) -> Option<Verification> {
        let count_statuses = |status| pairs.iter().filter(|pair| pair.second.cache_status == Some(status)).count();
        Some(Verification {
            url: url.into(),
            url_count: pairs.len(),
            first_ms: compute_median_millis(pairs.iter().map(|pair| pair.first.latency).collect())?,
            second_ms: compute_median_millis(pairs.iter().map(|pair| pair.second.latency).collect())?,
            hit_count: count_statuses(CacheStatus::Hit),
            miss_count: count_statuses(CacheStatus::Miss),
        })
    }

    pub(super) fn add_to_report(self, report: &mut ReplayReport) {
        let Verification { url, url_count, miss_count, .. } = &self;
        let is_faster = self.second_ms <= MAX_CACHED_LATENCY_RATIO * self.first_ms;
        // A header can describe a proxy in front of the cache that was warmed, so a lower latency overrides it.
        if !is_faster && 2 * miss_count > *url_count {
            report.warnings.push(format!(
                "{url} reported a cache miss for {miss_count} of {url_count} URLs on the second request, so it does \
                 not cache the replayed responses"
            ));
        } else if !is_faster && self.hit_count == 0 {
            report.notes.push(format!(
                "{url} was not clearly faster on the second request: the URLs were already cached, or are not cached"
            ));
        }
        report.verifications.push(self);
    }
}

fn compute_median_millis(mut latencies: Vec<Duration>) -> Option<f64> {
    latencies.sort();
    latencies.get(latencies.len() / 2).map(|latency| latency.as_secs_f64() * 1000.0)
}
