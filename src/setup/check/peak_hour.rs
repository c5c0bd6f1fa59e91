//! Checks that loaded keys do not expire before the daily traffic peak ends.

use std::time::Duration;

use anyhow::Result;
use arrow_array::TimestampMicrosecondArray;
use chrono::{DateTime, Timelike, Utc};
use chrono_tz::Tz;

use super::{CheckReport, Level};
use crate::common::time::{DAY, MINUTE, Timestamp};
use crate::config::Job;
use crate::store::{Store, parquet_io, runs};

const HOURS_PER_DAY: usize = 24;
const SECONDS_PER_HOUR: u64 = 3600;
const SECONDS_PER_DAY: u64 = 86_400;
const HISTORY_DAY_COUNT: i64 = 7;
/// The busiest hour is a peak only if it has more than this percentage of the requests.
const MIN_PEAK_PERCENT: usize = 5;

/// Assumes that loads run daily at the time of the last load or, if there was none, at the current time.
pub fn check_ttls_cover_peak(job: &Job, report: &mut CheckReport) -> Result<()> {
    let Some(store) = Store::open_if_exists(&job.store)? else { return Ok(()) };
    let Some(peak_hour) = find_peak_hour(&count_requests_by_hour(&store, job.timezone)?) else { return Ok(()) };
    let load_time = get_last_load_time(&store)?.unwrap_or_else(Utc::now).with_timezone(&job.timezone);
    let peak_end_second = SECONDS_PER_HOUR * (peak_hour as u64 + 1);
    let load_second = u64::from(load_time.num_seconds_from_midnight());
    let required_ttl = Duration::from_secs((peak_end_second + SECONDS_PER_DAY - load_second) % SECONDS_PER_DAY);
    for cache in &job.caches {
        if cache.has_redis_ttl && cache.entries[0].ttl.mul_f64(1.0 - cache.jitter) < required_ttl {
            let message = format!(
                "keys loaded at {} expire before the daily peak at {peak_hour:02}:00 ends: \
                 run `preheat load` just before the peak, or increase `ttl`",
                load_time.format("%H:%M")
            );
            report.add_finding(Level::Warning, &cache.name, message);
        }
    }
    Ok(())
}

fn count_requests_by_hour(store: &Store, timezone: Tz) -> Result<[usize; HOURS_PER_DAY]> {
    let manifest = store.read_manifest()?;
    let newest_event = manifest.get_newest_event_time();
    // UTC offsets are multiples of 15 minutes, so one conversion is valid for a whole quarter hour.
    let get_quarter_hour = |micros: &i64| Timestamp::from_micros(*micros).truncate_to(15 * MINUTE);
    let mut request_counts = [0; HOURS_PER_DAY];
    for events in manifest.events.iter().filter(|events| Some(events.newest + HISTORY_DAY_COUNT * DAY) > newest_event) {
        for batch in parquet_io::read_batches(store, &events.file, &["ts"])? {
            let timestamps = parquet_io::get_column::<TimestampMicrosecondArray>(&batch?, "ts")?;
            for chunk in timestamps.values().chunk_by(|left, right| get_quarter_hour(left) == get_quarter_hour(right)) {
                let local_time = Timestamp::from_micros(chunk[0]).to_datetime().with_timezone(&timezone);
                request_counts[local_time.hour() as usize] += chunk.len();
            }
        }
    }
    Ok(request_counts)
}

fn find_peak_hour(request_counts: &[usize; HOURS_PER_DAY]) -> Option<usize> {
    let busiest_hour = (0..HOURS_PER_DAY).max_by_key(|&hour| request_counts[hour])?;
    let total_count: usize = request_counts.iter().sum();
    (100 * request_counts[busiest_hour] > MIN_PEAK_PERCENT * total_count).then_some(busiest_hour)
}

fn get_last_load_time(store: &Store) -> Result<Option<DateTime<Utc>>> {
    Ok(runs::find_last_load(&runs::read_recent_records(store)?).map(|record| record.start_time))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flat_traffic_has_no_peak_hour() {
        let mut request_counts = [100; HOURS_PER_DAY];
        assert_eq!(find_peak_hour(&request_counts), None);
        request_counts[19] = 150;
        assert_eq!(find_peak_hour(&request_counts), Some(19));
    }
}
