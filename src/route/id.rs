//! An id is the canonical values of a cache's parameters, joined by `/`.

use uuid::Uuid;

use crate::common::byte_search::is_decimal;
use crate::config::pattern::ParameterType;

/// The longest parameter value that matches a route. Longer values come from vulnerability scanners.
pub const MAX_VALUE_BYTES: usize = 1024;

const I64_MIN_DIGITS: &[u8] = b"9223372036854775808";
const U64_MAX_DIGITS: &[u8] = b"18446744073709551615";

/// Appends the canonical form of `value` to `output`. Returns false if `value` is not valid for `parameter_type`.
#[inline(always)]
pub fn append_canonical_value(parameter_type: ParameterType, value: &[u8], output: &mut Vec<u8>) -> bool {
    if value.len() > MAX_VALUE_BYTES {
        return false;
    }
    match parameter_type {
        ParameterType::Text => {
            output.extend_from_slice(value);
            true
        }
        ParameterType::Int => append_canonical_integer(value, output),
        ParameterType::Uuid => append_canonical_uuid(value, output),
    }
}

/// Accepts `i64::MIN..=u64::MAX`, and removes leading zeros.
#[inline(always)]
fn append_canonical_integer(value: &[u8], output: &mut Vec<u8>) -> bool {
    let digits = value.strip_prefix(b"-").unwrap_or(value);
    if !is_decimal(digits) {
        return false;
    }
    let is_negative = digits.len() < value.len();
    let leading_zero_count = digits.iter().position(|&digit| digit != b'0').unwrap_or(digits.len() - 1);
    let digits = &digits[leading_zero_count..];
    let limit = if is_negative { I64_MIN_DIGITS } else { U64_MAX_DIGITS };
    if digits.len() > limit.len() || (digits.len() == limit.len() && digits > limit) {
        return false;
    }
    if is_negative && digits != b"0" {
        output.push(b'-');
    }
    output.extend_from_slice(digits);
    true
}

#[inline(always)]
fn append_canonical_uuid(value: &[u8], output: &mut Vec<u8>) -> bool {
    let Ok(uuid) = Uuid::try_parse_ascii(value) else { return false };
    output.extend_from_slice(uuid.hyphenated().encode_lower(&mut Uuid::encode_buffer()).as_bytes());
    true
}

/// Builds an id. A single value is returned unchanged; in several values, `%` and `/` are percent-encoded.
#[inline(always)]
pub fn join_values<'a, V: AsRef<[u8]>>(values: &'a [V], buffer: &'a mut Vec<u8>) -> &'a [u8] {
    if let [value] = values { value.as_ref() } else { join_escaped_values(values, buffer) }
}

fn join_escaped_values<'a, V: AsRef<[u8]>>(values: &[V], buffer: &'a mut Vec<u8>) -> &'a [u8] {
    buffer.clear();
    for (index, value) in values.iter().enumerate() {
        if index > 0 {
            buffer.push(b'/');
        }
        for &byte in value.as_ref() {
            match byte {
                b'%' => buffer.extend_from_slice(b"%25"),
                b'/' => buffer.extend_from_slice(b"%2F"),
                _ => buffer.push(byte),
            }
        }
    }
    buffer
}

/// Returns the values that were joined into `id`.
pub fn split_values(id: &str, parameter_count: usize) -> Vec<String> {
    match parameter_count {
        0 => Vec::new(),
        1 => vec![id.to_owned()],
        _ => id.split('/').map(|value| value.replace("%2F", "/").replace("%25", "%")).collect(),
    }
}
