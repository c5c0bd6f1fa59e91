//! The job file's syntax for durations, sizes, fractions, time zones and lists.

use std::time::Duration;

use chrono_tz::Tz;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use toml::Value;

/// 100 years. The limit keeps timestamp arithmetic from overflowing.
const MAX_DURATION: Duration = Duration::from_hours(100 * 365 * 24);

/// A duration with a unit, such as `"90s"`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct HumanDuration(pub Duration);

impl TryFrom<Value> for HumanDuration {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<HumanDuration, Self::Error> {
        match value.as_str().map(humantime::parse_duration) {
            Some(Ok(duration)) if duration <= MAX_DURATION => Ok(HumanDuration(duration)),
            _ => Err(r#"expected a duration with its unit, such as "90s", "26h" or "7d""#),
        }
    }
}

/// A duration, or `"off"`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct OptionalDuration(pub Option<Duration>);

impl TryFrom<Value> for OptionalDuration {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<OptionalDuration, Self::Error> {
        if value.as_str().is_some_and(|text| text.eq_ignore_ascii_case("off")) {
            return Ok(OptionalDuration(None));
        }
        let HumanDuration(duration) = HumanDuration::try_from(value)?;
        Ok(OptionalDuration(Some(duration)))
    }
}

/// A number of bytes, or a size with a unit, such as `"512KiB"`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct ByteCount(pub u64);

impl TryFrom<Value> for ByteCount {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<ByteCount, Self::Error> {
        let byte_count = match value {
            Value::Integer(byte_count) => u64::try_from(byte_count).ok(),
            Value::String(text) => text.parse::<bytesize::ByteSize>().ok().map(|size| size.0),
            _ => None,
        };
        byte_count.map(ByteCount).ok_or(r#"expected a size, such as "512KiB" or "2GB""#)
    }
}

/// A number from 0 to 1.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub struct Fraction(pub f64);

impl TryFrom<f64> for Fraction {
    type Error = String;

    fn try_from(number: f64) -> Result<Fraction, String> {
        if !(0.0..=1.0).contains(&number) {
            return Err(format!("expected a fraction from 0 to 1, such as 0.8, found {number}"));
        }
        Ok(Fraction(number))
    }
}

/// An IANA time zone name, in any letter case.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Timezone(pub Tz);

impl TryFrom<String> for Timezone {
    type Error = String;

    fn try_from(name: String) -> Result<Timezone, String> {
        match chrono_tz::TZ_VARIANTS.into_iter().find(|timezone| timezone.name().eq_ignore_ascii_case(&name)) {
            Some(timezone) => Ok(Timezone(timezone)),
            None => Err(format!(r#"`{name}` is not a time zone: use an IANA name such as "Europe/Berlin""#)),
        }
    }
}

/// Accepts an array, or a single item in place of a one-item array.
pub fn deserialize_list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Vec<T>, D::Error> {
    let items = match Value::deserialize(deserializer)? {
        Value::Array(items) => items,
        item => vec![item],
    };
    items.into_iter().map(|item| T::deserialize(item).map_err(|error| D::Error::custom(error.message()))).collect()
}

/// Returns a string's content, or the TOML representation of any other value.
pub fn convert_to_string(value: Value) -> String {
    match value {
        Value::String(text) => text,
        other => other.to_string(),
    }
}
