//! Timestamps and signed intervals in microseconds, the store's resolution.
//!
//! They wrap one `i64`, so the per-event arithmetic is cheaper than with `chrono`'s types.

use std::ops::{Add, Div, Mul, Sub};
use std::time::Duration;

use chrono::{DateTime, TimeZone, Utc};
use serde::{Deserialize, Serialize};

pub const SECOND: Interval = Interval(1_000_000);
pub const MINUTE: Interval = Interval(60 * SECOND.0);
pub const HOUR: Interval = Interval(60 * MINUTE.0);
pub const DAY: Interval = Interval(24 * HOUR.0);

/// Microseconds since the Unix epoch. Serialized as that integer; the default is the epoch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Timestamp(i64);

/// The signed difference between two timestamps.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Interval(i64);

impl Timestamp {
    pub const MIN: Timestamp = Timestamp(i64::MIN);
    pub const EPOCH: Timestamp = Timestamp(0);
    pub const MAX: Timestamp = Timestamp(i64::MAX);

    pub fn now() -> Timestamp {
        Utc::now().into()
    }

    pub const fn from_micros(micros: i64) -> Timestamp {
        Timestamp(micros)
    }

    pub const fn as_micros(self) -> i64 {
        self.0
    }

    /// Returns the epoch for a timestamp outside `chrono`'s range.
    pub fn to_datetime(self) -> DateTime<Utc> {
        DateTime::from_timestamp_micros(self.0).unwrap_or_default()
    }

    /// Rounds down to a multiple of `unit` since the epoch.
    pub const fn truncate_to(self, unit: Interval) -> Timestamp {
        Timestamp(self.0 - self.0.rem_euclid(unit.0))
    }
}

impl Interval {
    pub const fn from_micros(micros: i64) -> Interval {
        Interval(micros)
    }

    pub const fn as_micros(self) -> i64 {
        self.0
    }
}

impl<Zone: TimeZone> From<DateTime<Zone>> for Timestamp {
    fn from(datetime: DateTime<Zone>) -> Timestamp {
        Timestamp(datetime.timestamp_micros())
    }
}

impl From<Duration> for Interval {
    fn from(duration: Duration) -> Interval {
        Interval(duration.as_micros().try_into().unwrap_or(i64::MAX))
    }
}

impl Add<Interval> for Timestamp {
    type Output = Timestamp;

    fn add(self, interval: Interval) -> Timestamp {
        Timestamp(self.0 + interval.0)
    }
}

impl Sub<Interval> for Timestamp {
    type Output = Timestamp;

    fn sub(self, interval: Interval) -> Timestamp {
        Timestamp(self.0 - interval.0)
    }
}

impl Sub for Timestamp {
    type Output = Interval;

    fn sub(self, earlier: Timestamp) -> Interval {
        Interval(self.0 - earlier.0)
    }
}

impl Mul<Interval> for i64 {
    type Output = Interval;

    fn mul(self, interval: Interval) -> Interval {
        Interval(self * interval.0)
    }
}

impl Div<i64> for Interval {
    type Output = Interval;

    fn div(self, divisor: i64) -> Interval {
        Interval(self.0 / divisor)
    }
}

impl Div for Interval {
    type Output = i64;

    fn div(self, unit: Interval) -> i64 {
        self.0 / unit.0
    }
}
