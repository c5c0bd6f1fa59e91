//! Parses the timestamp formats of logs and spreadsheets.

use std::ops::Range;

use chrono::{DateTime, Datelike, FixedOffset, NaiveDate, NaiveDateTime, NaiveTime};
use chrono_tz::{OffsetName, Tz};

use super::utc_offset::parse_utc_offset;
use crate::common::byte_search::are_bytes_equal;
use crate::common::calendar::resolve_local_time;
use crate::common::time::{DAY, Interval, MINUTE, SECOND, Timestamp};

const MAX_TIMESTAMP_BYTES: usize = 96;
/// A date outside this range was parsed with the wrong format, such as `%Y` for a two-digit year.
const VALID_YEARS: Range<i32> = 1970..3000;
const MICROSECOND_DIGITS: usize = 6;

const DATE_FORMATS: [&str; 16] = [
    "%Y-%m-%d",
    "%d/%b/%Y",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d.%m.%y",
    "%d-%B-%Y",
    "%d-%b-%y",
    "%d %B %Y",
    "%B %d, %Y",
    "%B %d %Y",
    "%a, %d %B %Y",
    "%a %B %d %Y",
    "%A, %B %d, %Y",
    "%Y年%m月%d日",
    "%Y%m%d",
];
const DAY_FIRST_FORMATS: [&str; 4] = ["%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y", "%d-%m-%y"];
const MONTH_FIRST_FORMATS: [&str; 4] = ["%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y", "%m-%d-%y"];
const ASCTIME_FORMATS: [&str; 2] = ["%a %b %e %H:%M:%S%.f %Y", "%b %e %H:%M:%S%.f %Y"];
const TIME_FORMATS: [&str; 5] = ["%I:%M:%S%.f %p", "%H:%M:%S%.f", "%I:%M %p", "%H:%M", "%H%M%S%.f"];

/// How a file's ambiguous dates, such as `01/02/2026`, are interpreted.
#[derive(Clone, Copy, PartialEq)]
pub enum DateOrder {
    /// Such dates are rejected.
    Unknown,
    DayFirst,
    MonthFirst,
}

/// Caches the last timestamp and the last minute, which consecutive lines usually share.
#[derive(Clone)]
pub struct TimestampParser {
    /// The zone of timestamps that have no UTC offset.
    pub zone: Tz,
    /// A UTC offset that the file declares, which replaces `zone`.
    pub fixed_offset: Option<FixedOffset>,
    pub date_order: DateOrder,
    /// A strftime format. If `None`, the format is detected.
    format: Option<String>,
    last_text: Vec<u8>,
    last_timestamp: Timestamp,
    last_minute: CachedMinute,
}

#[derive(Clone, Default)]
struct CachedMinute {
    start: Timestamp,
    /// The text before the seconds. Empty until a minute is cached.
    prefix: Vec<u8>,
    /// The text after the seconds.
    suffix: Vec<u8>,
}

/// Parses a command-line argument.
pub fn parse_timestamp_argument(text: &str, zone: Tz) -> Option<Timestamp> {
    TimestampParser::new(zone, None).parse_timestamp(text.as_bytes())
}

impl TimestampParser {
    pub fn new(zone: Tz, format: Option<String>) -> TimestampParser {
        TimestampParser {
            zone,
            fixed_offset: None,
            date_order: DateOrder::Unknown,
            format,
            last_text: Vec::new(),
            last_timestamp: Timestamp::EPOCH,
            last_minute: CachedMinute::default(),
        }
    }

    /// `text` is a zone's name or an offset. Other text is ignored.
    pub fn set_stated_zone(&mut self, text: &str) {
        match text.parse() {
            Ok(zone) => self.zone = zone,
            Err(_) => self.fixed_offset = parse_utc_offset(text),
        }
    }

    #[inline(always)]
    pub fn parse_timestamp(&mut self, text: &[u8]) -> Option<Timestamp> {
        if !text.is_empty() && are_bytes_equal(&self.last_text, text) {
            return Some(self.last_timestamp);
        }
        self.parse_changed_text(text)
    }

    fn parse_changed_text(&mut self, text: &[u8]) -> Option<Timestamp> {
        let timestamp = if let Some(timestamp) = self.last_minute.parse_timestamp(text) {
            timestamp
        } else if self.format.is_none()
            && let Some(timestamp) = parse_unix_time(text)
        {
            // Too cheap to be worth caching.
            return Some(timestamp);
        } else {
            let timestamp = self.parse_uncached(text)?;
            if let Some(minute) = CachedMinute::from_timestamp(text, timestamp) {
                self.last_minute = minute;
            }
            timestamp
        };
        self.last_text.clear();
        self.last_text.extend_from_slice(text);
        self.last_timestamp = timestamp;
        Some(timestamp)
    }

    fn parse_uncached(&self, bytes: &[u8]) -> Option<Timestamp> {
        let text = str::from_utf8(bytes).ok().filter(|text| text.len() <= MAX_TIMESTAMP_BYTES)?;
        let timestamp = if let Some(format) = &self.format {
            self.parse_with_format(text.trim(), format)
        } else if text.contains(['e', 'E'])
            && let Ok(number) = text.parse::<f64>()
        {
            // Unix time in scientific notation.
            parse_unix_time(number.to_string().as_bytes())
        } else {
            let text = text.trim_matches([' ', '[', ']']);
            self.detect_and_parse(text).or_else(|| self.parse_asctime(text)).or_else(|| self.parse_unix_date(text))
        };
        timestamp.filter(|&timestamp| timestamp >= Timestamp::EPOCH)
    }

    fn parse_with_format(&self, text: &str, format: &str) -> Option<Timestamp> {
        if format.starts_with("%s") {
            return parse_unix_time(text.as_bytes()).or_else(|| parse_relative_seconds(text));
        }
        if let Ok(datetime) = DateTime::parse_from_str(text, format) {
            return Some(datetime.into());
        }
        let parse_date = |_| NaiveDate::parse_from_str(text, format).map(NaiveDateTime::from);
        self.convert_local_time(NaiveDateTime::parse_from_str(text, format).or_else(parse_date).ok()?)
    }

    /// Parses a date, an optional time and an optional UTC offset, each in the first format that matches.
    fn detect_and_parse(&self, text: &str) -> Option<Timestamp> {
        let ambiguous_formats: &[&str] = match self.date_order {
            DateOrder::Unknown => &[],
            DateOrder::DayFirst => &DAY_FIRST_FORMATS,
            DateOrder::MonthFirst => &MONTH_FIRST_FORMATS,
        };
        let date_formats = DATE_FORMATS.iter().chain(ambiguous_formats);
        let mut dates = date_formats.filter_map(|format| NaiveDate::parse_and_remainder(text, format).ok());
        let (date, time_text) = dates.find(|(date, _)| VALID_YEARS.contains(&date.year()))?;

        let time_text = time_text.trim_start_matches([' ', '\t', 'T', ':', ',', '_', '@', '-']).replace(',', ".");
        if time_text.is_empty() {
            return self.convert_local_time(date.into());
        }
        let (time, offset_text) =
            TIME_FORMATS.iter().find_map(|format| NaiveTime::parse_and_remainder(&time_text, format).ok())?;
        let local_time = date.and_time(time);
        match offset_text.trim() {
            "" => self.convert_local_time(local_time),
            zone_text => self.convert_zoned_time(local_time, zone_text),
        }
    }

    /// An abbreviation that `zone` has at `time` means that zone, even if other zones have it too.
    fn convert_zoned_time(&self, time: NaiveDateTime, zone_text: &str) -> Option<Timestamp> {
        let candidates = time.and_local_timezone(self.zone);
        let mut zoned_times = [candidates.earliest(), candidates.latest()].into_iter().flatten();
        match zoned_times.find(|zoned| zoned.offset().abbreviation() == Some(zone_text)) {
            Some(zoned) => Some(zoned.into()),
            None => time.and_local_timezone(parse_utc_offset(zone_text)?).single().map(Timestamp::from),
        }
    }

    /// Parses `Sat Mar 14 10:00:01 2026`. Syslog omits the year, which is then the latest that is not in the future.
    fn parse_asctime(&self, text: &str) -> Option<Timestamp> {
        let parse = |text: &str| self.convert_local_time(parse_local_asctime(text)?);
        parse(text).or_else(|| {
            let max_timestamp = Timestamp::now() + DAY;
            let year = max_timestamp.to_datetime().year();
            let mut timestamps = [year, year - 1].into_iter().filter_map(|year| parse(&format!("{text} {year}")));
            timestamps.find(|&timestamp| timestamp <= max_timestamp)
        })
    }

    /// Parses `Sat Mar 14 10:00:01 CET 2026`, as `date` and Java print it.
    fn parse_unix_date(&self, text: &str) -> Option<Timestamp> {
        let (rest, year) = text.rsplit_once(' ')?;
        let (time_text, zone_text) = rest.rsplit_once(' ')?;
        self.convert_zoned_time(parse_local_asctime(&format!("{time_text} {year}"))?, zone_text)
    }

    fn convert_local_time(&self, time: NaiveDateTime) -> Option<Timestamp> {
        match self.fixed_offset {
            Some(offset) => time.and_local_timezone(offset).single().map(Timestamp::from),
            None => resolve_local_time(time, self.zone).map(Timestamp::from),
        }
    }
}

impl CachedMinute {
    /// Returns `None` unless the seconds of `timestamp` can be located in `text`.
    fn from_timestamp(text: &[u8], timestamp: Timestamp) -> Option<CachedMinute> {
        // The seconds follow the last `:MM:`. An earlier match can be the hour, as in `2026:11:00:07`.
        let minute_index = text.array_windows().rposition(|window| matches!(window, [b':', b'0'..=b'9', _, b':']))?;
        let (prefix, rest) = text.split_at(minute_index + ":MM:".len());
        let (seconds, suffix) = parse_seconds(rest)?;
        let start = timestamp.truncate_to(MINUTE);
        // A zero could be another field that equals the seconds by coincidence.
        let is_seconds_field = timestamp - start == seconds && seconds >= SECOND;
        is_seconds_field.then(|| CachedMinute { start, prefix: prefix.to_vec(), suffix: suffix.to_vec() })
    }

    /// Returns `None` unless `text` differs from the cached text only in its seconds.
    #[inline]
    fn parse_timestamp(&self, text: &[u8]) -> Option<Timestamp> {
        if self.prefix.is_empty() {
            return None;
        }
        let (seconds, suffix) = parse_seconds(text.strip_prefix(&self.prefix[..])?)?;
        (suffix == self.suffix).then(|| self.start + seconds)
    }
}

fn parse_local_asctime(text: &str) -> Option<NaiveDateTime> {
    ASCTIME_FORMATS.iter().find_map(|format| NaiveDateTime::parse_from_str(text, format).ok())
}

/// Parses a number of seconds that is too small to be a recent Unix time, as anonymized traces have.
fn parse_relative_seconds(text: &str) -> Option<Timestamp> {
    let (seconds, fraction) = text.split_at(count_leading_digits(text.as_bytes()));
    let (millionths, []) = parse_fraction(fraction.as_bytes()) else { return None };
    Some(Timestamp::from_micros(i64::from(seconds.parse::<u32>().ok()?) * SECOND.as_micros() + millionths))
}

/// Parses two digits and an optional fraction. Also returns the remaining text.
#[inline]
fn parse_seconds(text: &[u8]) -> Option<(Interval, &[u8])> {
    let [tens @ b'0'..=b'5', ones @ b'0'..=b'9', rest @ ..] = text else { return None };
    let seconds = i64::from((tens - b'0') * 10 + (ones - b'0'));
    let (micros, rest) = parse_fraction(rest);
    Some((Interval::from_micros(seconds * SECOND.as_micros() + micros), rest))
}

/// Parses an optional decimal fraction as millionths. Also returns the remaining text.
#[inline]
fn parse_fraction(text: &[u8]) -> (i64, &[u8]) {
    let [b'.' | b',', digits @ ..] = text else { return (0, text) };
    let digit_count = count_leading_digits(digits);
    let get_digit = |index| if index < digit_count { i64::from(digits[index] - b'0') } else { 0 };
    let millionths = (0..MICROSECOND_DIGITS).fold(0, |value, index| value * 10 + get_digit(index));
    (millionths, &digits[digit_count..])
}

/// Infers the unit from the number of digits. 8 and 14 digits are a date without separators, not a Unix time.
#[inline]
fn parse_unix_time(text: &[u8]) -> Option<Timestamp> {
    let digit_count = count_leading_digits(text);
    let (millionths, []) = parse_fraction(&text[digit_count..]) else { return None };
    let parse_digits = |count: usize| text[..count].iter().fold(0, |value, byte| value * 10 + i64::from(byte - b'0'));
    let micros = match digit_count {
        // Seconds
        9 | 10 => parse_digits(digit_count) * SECOND.as_micros() + millionths,
        // Milliseconds
        12 | 13 => parse_digits(digit_count) * 1000 + millionths / 1000,
        // Microseconds, or nanoseconds without their last three digits
        16 | 19 => parse_digits(16),
        _ => return None,
    };
    Some(Timestamp::from_micros(micros))
}

#[inline]
fn count_leading_digits(text: &[u8]) -> usize {
    text.iter().take_while(|byte| byte.is_ascii_digit()).count()
}
