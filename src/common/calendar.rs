//! Ranking periods in a time zone. A period is identified by its start.

use std::ops::Range;
use std::time::Duration;

use chrono::{DateTime, Datelike, Days, Months, NaiveDate, NaiveDateTime, NaiveTime, Offset, TimeDelta, TimeZone};
use chrono_tz::Tz;
use serde::{Deserialize, Serialize};

use super::time::{HOUR, SECOND, Timestamp};

/// The `Debug` names of the variants are part of the digests in a store's manifest.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Period {
    Hour,
    #[default]
    Day,
    Week,
    Month,
}

impl Period {
    /// The nominal duration. Actual periods follow the calendar.
    pub fn get_duration(self) -> Duration {
        Duration::from_hours(match self {
            Period::Hour => 1,
            Period::Day => 24,
            Period::Week => 7 * 24,
            Period::Month => 31 * 24,
        })
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Calendar {
    pub zone: Tz,
    pub period: Period,
}

/// Resolves an ambiguous local time to its first occurrence, and a skipped one to the same time an hour later.
pub fn resolve_local_time(time: NaiveDateTime, zone: Tz) -> Option<DateTime<Tz>> {
    let resolve = |time| zone.from_local_datetime(&time).earliest();
    resolve(time).or_else(|| resolve(time.checked_add_signed(TimeDelta::hours(1))?))
}

impl Calendar {
    /// Returns the period that contains `timestamp`.
    pub fn get_period_bounds(self, timestamp: Timestamp) -> Range<Timestamp> {
        let local_time = timestamp.to_datetime().with_timezone(&self.zone);
        let date = local_time.date_naive();
        let dates = match self.period {
            Period::Hour => {
                let utc_offset = i64::from(local_time.offset().fix().local_minus_utc()) * SECOND;
                let start = (timestamp + utc_offset).truncate_to(HOUR) - utc_offset;
                return start..start + HOUR;
            }
            Period::Day => date..date + Days::new(1),
            Period::Week => {
                let monday = date - Days::new(date.weekday().num_days_from_monday().into());
                monday..monday + Days::new(7)
            }
            Period::Month => {
                let first_day = date - Days::new(date.day0().into());
                first_day..first_day + Months::new(1)
            }
        };
        self.get_day_start(dates.start)..self.get_day_start(dates.end)
    }

    pub fn get_period_start(self, timestamp: Timestamp) -> Timestamp {
        self.get_period_bounds(timestamp).start
    }

    pub fn get_period_end(self, timestamp: Timestamp) -> Timestamp {
        self.get_period_bounds(timestamp).end
    }

    /// Searches in steps of half an hour, because an offset change can skip midnight or a whole day.
    fn get_day_start(self, date: NaiveDate) -> Timestamp {
        let mut candidates = (0..100).map(|step| date.and_time(NaiveTime::MIN) + TimeDelta::minutes(30 * step));
        let start = candidates.find_map(|time| self.zone.from_local_datetime(&time).earliest());
        start.map_or(Timestamp::EPOCH, Timestamp::from)
    }

    /// Formats the local start. An hour includes its UTC offset, because the end of daylight saving repeats one.
    pub fn format_period(self, start: Timestamp) -> String {
        let local_time = start.to_datetime().with_timezone(&self.zone);
        if self.period == Period::Hour { local_time.to_rfc3339() } else { local_time.date_naive().to_string() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn period_bounds_follow_offset_changes() {
        let cases = [
            ("Europe/Berlin", Period::Day, "2026-03-29T12:00:00Z", "2026-03-29", 23),
            ("Europe/Berlin", Period::Day, "2026-10-24T22:00:00Z", "2026-10-25", 25),
            ("Europe/Berlin", Period::Hour, "2026-10-25T00:30:00Z", "2026-10-25T02:00:00+02:00", 1),
            ("Europe/Berlin", Period::Hour, "2026-10-25T01:30:00Z", "2026-10-25T02:00:00+01:00", 1),
            ("Asia/Kolkata", Period::Hour, "2026-01-01T00:00:00Z", "2026-01-01T05:00:00+05:30", 1),
            ("America/Santiago", Period::Day, "2026-09-06T12:00:00Z", "2026-09-06", 23),
            ("Europe/Berlin", Period::Week, "2026-03-29T12:00:00Z", "2026-03-23", 167),
            ("UTC", Period::Month, "2024-02-29T23:59:59Z", "2024-02-01", 29 * 24),
        ];
        for (zone, period, time, expected_label, expected_hours) in cases {
            let calendar = Calendar { zone: zone.parse().unwrap(), period };
            let bounds = calendar.get_period_bounds(DateTime::parse_from_rfc3339(time).unwrap().into());
            assert_eq!(calendar.format_period(bounds.start), expected_label, "{time} in {zone}");
            assert_eq!((bounds.end - bounds.start) / HOUR, expected_hours, "{time} in {zone}");
        }
    }
}
