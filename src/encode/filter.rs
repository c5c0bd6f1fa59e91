//! The filters of a placeholder, such as `lower` in `{name|lower}`.

use std::fmt::Write;

use base64::prelude::*;
use bstr::ByteSlice;
use chrono::DateTime;
use chrono_tz::Tz;
use sha2::Digest;

use super::datetime::{IsoDateTime, IsoTime};
use super::{TextType, Value};
use crate::common::calendar::resolve_local_time;
use crate::config::template::Filter;

/// A .NET tick is 100 ns, counted from the year 1.
const TICKS_PER_MICROSECOND: i64 = 10;
const TICKS_AT_UNIX_EPOCH: i64 = 621_355_968_000_000_000;

/// The strings that the `bool` filter converts to false, in lower case.
const FALSE_STRINGS: [&str; 5] = ["", "f", "false", "n", "no"];

/// Returns `None` if `filter` cannot convert `value`. A datetime without an offset is in `timezone`.
pub fn apply_filter(filter: &Filter, value: &Value, timezone: Tz) -> Option<Value> {
    let bytes = value.to_text();
    let text = bytes.to_str().ok();
    Some(match filter {
        Filter::Default(default) if *value == Value::Null => Value::Text(default.clone()),
        Filter::Default(_) => value.clone(),
        _ if *value == Value::Null => Value::Null,
        Filter::Lower => Value::Text(text?.to_lowercase()),
        Filter::Upper => Value::Text(text?.to_uppercase()),
        Filter::Md5 => Value::Text(hex::encode(md5::Md5::digest(&bytes))),
        Filter::Sha256 => Value::Text(hex::encode(sha2::Sha256::digest(&bytes))),
        Filter::Base64 => Value::Text(BASE64_STANDARD.encode(&bytes)),
        Filter::Text => Value::from_bytes(bytes.to_vec()),
        Filter::Int => convert_to_integer(text?)?,
        Filter::Float => Value::Float(text?.parse().ok()?),
        Filter::Bool => Value::Bool(!is_false(text?)),
        Filter::Decimal(scale) => Value::Decimal(convert_to_decimal(value, *scale)?),
        Filter::Date => Value::Typed(TextType::Date, IsoDateTime::parse(text?)?.local.date().to_string()),
        Filter::Time => Value::Typed(TextType::Time, IsoTime::parse(text?)?.to_string()),
        Filter::Datetime => Value::Typed(TextType::DateTime, IsoDateTime::parse(text?)?.to_string()),
        Filter::Utc => Value::Typed(TextType::DateTime, IsoDateTime::parse(text?)?.to_utc()?.to_string()),
        Filter::Uuid => Value::Typed(TextType::Uuid, convert_to_uuid(value)?.to_string()),
        Filter::Json => Value::from_json(&bytes)?,
        Filter::ToJson => Value::from_bytes(value.to_json()),
        Filter::Unix => Value::Int(convert_to_datetime(value, timezone)?.timestamp()),
        Filter::UnixMs => Value::Int(convert_to_datetime(value, timezone)?.timestamp_millis()),
        Filter::Ticks => {
            let micros = convert_to_datetime(value, timezone)?.timestamp_micros();
            Value::Int(micros.checked_mul(TICKS_PER_MICROSECOND)?.checked_add(TICKS_AT_UNIX_EPOCH)?)
        }
        Filter::Format(pattern) => {
            let mut formatted = String::new();
            write!(formatted, "{}", convert_to_datetime(value, timezone)?.format(pattern)).ok()?;
            Value::Text(formatted)
        }
    })
}

fn is_false(text: &str) -> bool {
    FALSE_STRINGS.contains(&text.to_lowercase().as_str()) || text.parse() == Ok(0.0)
}

/// Returns a number with `scale` fractional digits, or else with those that it has. Only a float is rounded.
fn convert_to_decimal(value: &Value, scale: Option<u8>) -> Option<String> {
    let digits = match (value, scale.map(usize::from)) {
        (Value::Float(number), Some(scale)) => format!("{number:.scale$}"),
        (Value::Float(number), None) => number.to_string(),
        _ => value.to_text().trim_ascii().to_str().ok()?.into(),
    };
    let has_exponent = digits.contains(['e', 'E']);
    if has_exponent || Value::from_json(digits.as_bytes())?.get_type_name() != "number" {
        return None;
    }
    let Some(scale) = scale.map(usize::from) else { return Some(digits) };
    let (integer_part, fraction) = digits.split_once('.').unwrap_or((&digits, ""));
    let fraction = fraction.trim_end_matches('0');
    let separator = if scale == 0 { "" } else { "." };
    (fraction.len() <= scale).then(|| format!("{integer_part}{separator}{fraction:0<scale$}"))
}

/// Accepts 16 bytes, or hexadecimal digits with or without hyphens.
fn convert_to_uuid(value: &Value) -> Option<uuid::Uuid> {
    match value {
        Value::Bytes(bytes) => uuid::Uuid::from_slice(bytes).ok(),
        other => uuid::Uuid::try_parse_ascii(&other.to_text()).ok(),
    }
}

/// Accepts an integer, a boolean, or a decimal whose fractional part is zero.
fn convert_to_integer(text: &str) -> Option<Value> {
    if let Ok(flag) = text.parse::<bool>() {
        return Some(Value::Int(flag.into()));
    }
    match text.split_once('.') {
        Some((integer_part, fraction)) if fraction.bytes().all(|digit| digit == b'0') => {
            Value::parse_integer(integer_part)
        }
        _ => Value::parse_integer(text),
    }
}

/// Accepts seconds since the Unix epoch, or an ISO 8601 date or datetime.
fn convert_to_datetime(value: &Value, timezone: Tz) -> Option<DateTime<Tz>> {
    let datetime = match value {
        Value::Int(seconds) => return Some(DateTime::from_timestamp(*seconds, 0)?.with_timezone(&timezone)),
        Value::Text(text) | Value::Typed(_, text) => IsoDateTime::parse(text)?,
        _ => return None,
    };
    match datetime.offset {
        Some(_) => Some(datetime.to_utc()?.local.and_utc().with_timezone(&timezone)),
        None => resolve_local_time(datetime.local, timezone),
    }
}
