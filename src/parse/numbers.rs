//! Parses statuses, sizes and durations.

use super::conventions::DurationUnit;
use crate::common::byte_search::parse_decimal;

/// The exclusive limit of a duration, in the log's unit.
const MAX_DURATION: f64 = 1e18;

#[inline(always)]
pub fn parse_integer(text: &[u8]) -> Option<i64> {
    if text.is_empty() {
        return None;
    }
    parse_decimal(text).or_else(|| parse_formatted_integer(text))
}

/// Accepts `200 OK`, and the forms that dataframes and spreadsheets export: `200.0`, `2E+02` and `27,245`.
#[cold]
fn parse_formatted_integer(text: &[u8]) -> Option<i64> {
    let (digits, suffix) = text.split_at(text.iter().position(|byte| !byte.is_ascii_digit())?);
    match suffix {
        [b'.' | b',', b'0'] | [b'.' | b',', b'0', b'0'] => parse_decimal(digits),
        [b' ', b'A'..=b'Z', b'a'..=b'z', ..] | b" OK" => parse_decimal(digits),
        // This can be a fraction or a group of thousands.
        b".000" => None,
        _ => str::from_utf8(text).ok().and_then(|text| parse_digit_groups(text).or_else(|| parse_exponent(text))),
    }
}

fn parse_digit_groups(text: &str) -> Option<i64> {
    let groups: Vec<_> = text.split([',', '.', ' ', '\'', '\u{A0}', '\u{202F}']).collect();
    let is_grouped = (1..=3).contains(&groups[0].len()) && groups[1..].iter().all(|group| group.len() == 3);
    parse_decimal(groups.concat().as_bytes()).filter(|_| is_grouped && !text.starts_with('0'))
}

fn parse_exponent(text: &str) -> Option<i64> {
    let number: f64 = text.parse().ok()?;
    parse_decimal(number.to_string().as_bytes())
}

/// `unit` applies unless `text` has its own.
#[inline(always)]
pub fn parse_duration_ms(text: &[u8], unit: DurationUnit) -> Option<f64> {
    if text.is_empty() {
        return None;
    }
    let text = bstr::ByteSlice::to_str(text).ok()?;
    parse_number_as_millis(text, unit).or_else(|| parse_duration_with_unit(text))
}

/// Returns milliseconds.
pub fn parse_duration_with_unit(text: &str) -> Option<f64> {
    let (number, suffix) = text.split_at(text.find(char::is_alphabetic)?);
    let unit = match suffix {
        "s" => DurationUnit::SECONDS,
        "ms" => DurationUnit::MILLISECONDS,
        "us" | "µs" => DurationUnit::MICROSECONDS,
        "ns" => DurationUnit::NANOSECONDS,
        _ => return None,
    };
    parse_number_as_millis(number.trim_end(), unit)
}

#[inline(always)]
fn parse_number_as_millis(text: &str, unit: DurationUnit) -> Option<f64> {
    let duration: f64 = text.parse().ok()?;
    (0.0..MAX_DURATION).contains(&duration).then(|| unit.convert_to_millis(duration))
}

#[cfg(test)]
mod tests {
    #[test]
    fn exported_integers_are_parsed_unless_ambiguous() {
        for text in ["27245", "27245.0", "27,245", "27.245", "27 245", "2.7245E+04"] {
            assert_eq!(super::parse_integer(text.as_bytes()), Some(27245), "{text}");
        }
        for text in ["27.000", "27.5", "0.012", "-1", "NaN", "1e400", "n/a"] {
            assert_eq!(super::parse_integer(text.as_bytes()), None, "{text}");
        }
    }
}
