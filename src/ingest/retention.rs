//! Applies `retain`.

use std::collections::BTreeMap;

use anyhow::Result;

use super::compaction::rewrite_files;
use crate::common::time::{DAY, Interval, Timestamp};
use crate::config::Job;
use crate::store::{Manifest, Store};

/// The newest days are outliers while their events are fewer than the median day's divided by this.
const MEDIAN_DAY_DIVISOR: u64 = 10;
/// The same for the busiest day, because outliers can be most of the days.
const BUSIEST_DAY_DIVISOR: u64 = 100;
/// A burst other than the newest is an outlier if it is smaller than the median day divided by this.
const BURST_DIVISOR: u64 = 2;

struct DayTotal {
    event_count: u64,
    oldest: Timestamp,
    newest: Timestamp,
}

/// Returns the days that have events, in ascending order.
fn list_day_totals(manifest: &Manifest) -> Vec<DayTotal> {
    let mut totals_by_day = BTreeMap::<Timestamp, DayTotal>::new();
    for events in &manifest.events {
        let empty_total = DayTotal { event_count: 0, oldest: events.oldest, newest: events.newest };
        let total = totals_by_day.entry(events.oldest.truncate_to(DAY)).or_insert(empty_total);
        total.event_count += events.file.row_count;
        total.oldest = total.oldest.min(events.oldest);
        total.newest = total.newest.max(events.newest);
    }
    totals_by_day.into_values().collect()
}

/// `days` must not be empty.
fn find_median_count(days: &[DayTotal]) -> u64 {
    let mut counts: Vec<_> = days.iter().map(|day| day.event_count).collect();
    counts.sort_unstable();
    counts[counts.len() / 2]
}

/// Removes the bursts at the end of `days`. A burst follows a day without events, and spans less than a day.
///
/// No count tells the newest burst from resumed traffic in a small store, so it is removed whatever its size.
fn remove_final_bursts(mut days: &[DayTotal]) -> &[DayTotal] {
    let day_count = days.len();
    let has_gap = |[left, right]: &[DayTotal; 2]| left.oldest.truncate_to(DAY) + DAY < right.oldest.truncate_to(DAY);
    while let Some(gap_index) = days.array_windows().rposition(has_gap) {
        let (earlier_days, last_days) = days.split_at(gap_index + 1);
        let is_burst = last_days.iter().all(|day| day.newest < last_days[0].oldest + DAY);
        let event_count: u64 = last_days.iter().map(|day| day.event_count).sum();
        let is_small = event_count * BURST_DIVISOR < find_median_count(earlier_days);
        if !is_burst || days.len() < day_count && !is_small {
            break;
        }
        days = earlier_days;
    }
    days
}

/// Returns the time of the newest event that is not an outlier, such as a few current lines among old logs.
fn find_reference_time(days: &[DayTotal]) -> Option<Timestamp> {
    let days = remove_final_bursts(days);
    let busiest_count = days.iter().map(|day| day.event_count).max()?;
    let threshold = (find_median_count(days) / MEDIAN_DAY_DIVISOR).max(busiest_count / BUSIEST_DAY_DIVISOR);
    let mut newer_event_count = 0;
    for day in days.iter().rev() {
        newer_event_count += day.event_count;
        if newer_event_count > threshold {
            return Some(day.newest);
        }
    }
    None
}

/// Returns the start of the oldest period that `retain` keeps, if any event precedes it.
///
/// `retain` is measured from the newest events, so the store does not empty when logs stop arriving.
pub fn find_expiry_cutoff(job: &Job, manifest: &Manifest) -> Option<Timestamp> {
    let retention = Interval::from(job.retention?);
    let oldest_retained = find_reference_time(&list_day_totals(manifest))? - retention;
    let cutoff = job.get_calendar().get_period_start(oldest_retained.max(Timestamp::EPOCH));
    manifest.events.iter().any(|file| file.oldest < cutoff).then_some(cutoff)
}

/// Removes the events and counts before `cutoff`, and returns the number of events removed.
pub fn delete_expired_data(store: &Store, manifest: &mut Manifest, cutoff: Timestamp) -> Result<u64> {
    tracing::info!(cutoff = %cutoff.to_datetime(), "deleting expired events and counts");
    let previous_event_count = manifest.count_events();
    manifest.counts.retain(|file| file.period >= cutoff);
    manifest.events.retain(|file| file.newest >= cutoff);
    manifest.sequences.retain(|file| file.newest >= cutoff);
    manifest.lost_events.retain(|file| file.newest >= cutoff);
    let partly_expired = manifest.events.extract_if(.., |file| file.oldest < cutoff).map(|file| vec![file]).collect();
    rewrite_files(store, manifest, partly_expired, |event, _| event.timestamp >= cutoff)?;
    Ok(previous_event_count - manifest.count_events())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each element of `bursts` is an hour, and its number of events. Returns the hour of the reference time.
    fn find_reference_hour(bursts: &[(i64, u64)]) -> i64 {
        let hour_micros = DAY.as_micros() / 24;
        let build_total = |&(hour, event_count): &(i64, u64)| {
            let time = Timestamp::from_micros(hour * hour_micros);
            DayTotal { event_count, oldest: time, newest: time }
        };
        let days: Vec<_> = bursts.iter().map(build_total).collect();
        find_reference_time(&days).unwrap().as_micros() / hour_micros
    }

    #[test]
    fn bursts_after_gap_are_outliers_in_store_of_any_size() {
        assert_eq!(find_reference_hour(&[(0, 10), (24, 10), (2400, 40)]), 24);
        assert_eq!(find_reference_hour(&[(0, 100), (24, 100), (2399, 40), (2400, 40)]), 24, "across midnight");
        assert_eq!(find_reference_hour(&[(0, 100), (24, 100), (2400, 40), (9600, 40)]), 24, "at two dates");
    }

    #[test]
    fn continued_traffic_moves_reference_time() {
        assert_eq!(find_reference_hour(&[(0, 100), (24, 100), (48, 40)]), 48);
        assert_eq!(find_reference_hour(&[(0, 100), (24, 100), (2400, 40), (2424, 40)]), 2424);
        assert_eq!(find_reference_hour(&[(0, 100), (168, 100), (336, 90), (504, 100)]), 336, "weekly logs");
    }
}
