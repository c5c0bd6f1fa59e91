//! Warnings that a plan is built from incomplete data: a cache that no longer matches, or a host that no longer logs.

use super::RankContext;
use super::count_input::sum_hits;
use crate::common::time::{Interval, Timestamp};
use crate::store::{CountFile, Manifest};

/// If at least this many matches were expected, their absence is statistically significant.
const MIN_EXPECTED_MATCHES: f64 = 10.0;
/// A host with no event for this multiple of `max_age` is assumed to be decommissioned.
const DECOMMISSIONED_AGE_FACTOR: i64 = 5;
const MATCH_HINT: &str = "`preheat explain` shows why a line does not match";

/// Returns a warning if the cache has never matched a request, or has stopped matching.
pub fn check_cache_matches(context: &RankContext, cache_name: &str, files: &[CountFile]) -> Option<String> {
    let calendar = context.job.get_calendar();
    let newest_event = context.manifest.get_newest_event_time()?;
    let Some(last_counts) = files.last() else {
        return Some(format!("cache `{cache_name}` matches no request: {MATCH_HINT}"));
    };

    let later_events = count_events_after(context.manifest, last_counts.newest);
    let earlier_events = count_events_after(context.manifest, Timestamp::MIN) - later_events;
    let is_significant = later_events * sum_hits(files) as f64 >= MIN_EXPECTED_MATCHES * earlier_events;

    let is_contiguous = files.windows(2).all(|pair| calendar.get_period_end(pair[0].period) == pair[1].period);
    let next_period = calendar.get_period_end(last_counts.period);
    let has_empty_period = newest_event >= next_period && calendar.get_period_end(next_period) <= context.now;

    let is_stale = is_significant || (is_contiguous && has_empty_period);
    let last_match = format_timestamp(last_counts.newest);
    is_stale.then(|| format!("cache `{cache_name}` has matched no request since {last_match}: {MATCH_HINT}"))
}

/// Returns a warning for each regular host whose newest event is more than `max_age` older than the store's.
pub fn check_hosts(context: &RankContext) -> Vec<String> {
    let Some(max_age) = context.job.get_max_event_age().map(Interval::from) else { return Vec::new() };
    let Some(newest_event) = context.manifest.get_newest_event_time() else { return Vec::new() };
    let mut warnings = Vec::new();
    for (name, host) in &context.manifest.hosts {
        let age = newest_event - host.newest;
        if host.is_recurring && age > max_age && age / DECOMMISSIONED_AGE_FACTOR < max_age {
            warnings.push(format!("the host {name} has sent no event since {}", format_timestamp(host.newest)));
        }
    }
    warnings
}

/// Counts the events in the files that start after `timestamp`.
fn count_events_after(manifest: &Manifest, timestamp: Timestamp) -> f64 {
    manifest.events.iter().filter(|events| events.oldest > timestamp).map(|events| events.file.row_count as f64).sum()
}

fn format_timestamp(timestamp: Timestamp) -> impl std::fmt::Display {
    timestamp.to_datetime().format("%F %T UTC")
}
