//! Decodes two values of one key, and describes how they differ.

use std::borrow::Cow;
use std::sync::Arc;

use bstr::ByteSlice;

use super::time_mask::is_equal_outside_times;
use super::{Difference, Differences};
use crate::config::{CacheConfig, Encoding, EntryConfig};
use crate::encode::{self, CLASS_MEMBER, TextType, Value};

const VALUE_MISMATCH: &str = "has another value";
const MAX_MISSING_FIELDS: usize = 20;
/// The member in which Jackson names an object's class.
const JAVA_CLASS_MEMBER: &str = "@class";

/// Compares the `expected` bytes, which a load would write, with the `actual` ones in Redis.
///
/// `time_variants` are the `expected` bytes at other times. The parts in which they differ are not compared.
pub fn find_differences(
    config: &EntryConfig,
    expected: &[u8],
    actual: &[u8],
    time_variants: &[Vec<u8>],
) -> Differences {
    if expected == actual {
        return Differences::new();
    }
    let actual = match encode::extract_payload(config, actual) {
        Ok(payload) => payload,
        Err(predicate) => return [Difference::in_shape(format!("the application's entry {predicate}"))].into(),
    };
    let extract_payload = |bytes| encode::extract_payload(config, bytes).unwrap_or(Cow::Borrowed(bytes));
    let variants: Vec<_> = time_variants.iter().map(|variant| extract_payload(variant)).collect();
    let variants: Vec<&[u8]> = variants.iter().map(AsRef::as_ref).collect();
    let mut differences = compare_payloads(config.encoding, &extract_payload(expected), &actual, &variants);
    for path in config.value.find_time_paths() {
        differences.remove(&describe_value_mismatch(&path));
    }
    differences
}

fn compare_payloads(encoding: Encoding, expected: &[u8], actual: &[u8], variants: &[&[u8]]) -> Differences {
    // The bytes of a command can be in any encoding.
    let decode_expected = |encoding| Some((encoding, encode::decode_payload(encoding, expected)?));
    let decoded = decode_expected(encoding).or_else(|| decode_expected(encode::detect_encoding(expected)?));
    let Some((encoding, expected)) = decoded else {
        return compare_opaque_bytes(expected, actual, variants).into_iter().collect();
    };
    let Some(actual) = encode::decode_payload(encoding, actual) else {
        return [Difference::in_shape("the application's entry is in another encoding")].into();
    };
    let variants: Vec<_> = variants.iter().filter_map(|variant| encode::decode_payload(encoding, variant)).collect();
    let mut comparer = Comparer { encoding, differences: Differences::new() };
    comparer.compare_values("", &expected, &actual, &Vec::from_iter(&variants));
    comparer.differences
}

/// Binary formats start with a magic byte, so a different first byte that is not text means another format.
fn compare_opaque_bytes(expected: &[u8], actual: &[u8], variants: &[&[u8]]) -> Option<Difference> {
    let starts_with_ascii = |bytes: &[u8]| bytes.first().is_some_and(u8::is_ascii);
    if is_equal_outside_times(expected, actual, variants) {
        None
    } else if expected.first() == actual.first() || (starts_with_ascii(expected) && starts_with_ascii(actual)) {
        Some(Difference::in_value("the bytes differ"))
    } else {
        Some(Difference::in_shape("the application's entry begins with other bytes"))
    }
}

fn format_path(path: &str) -> String {
    if path.is_empty() { "the entry".into() } else { format!("`{path}`") }
}

fn describe_value_mismatch(path: &str) -> Difference {
    Difference::in_value(format!("{} {VALUE_MISMATCH}", format_path(path)))
}

/// Whether `difference` is in the value of a member that has the name of a `volatile` column.
pub fn is_volatile_difference(cache: &CacheConfig, difference: &Difference) -> bool {
    let path = difference.description.strip_suffix(VALUE_MISMATCH).map(|path| path.trim_matches(['`', ' ']));
    path.and_then(|path| path.rsplit('.').next()).is_some_and(|name| cache.is_volatile(name))
}

type Members = [(Arc<str>, Value)];

fn find_member<'a>(members: &'a Members, name: &str) -> Option<&'a Value> {
    members.iter().find(|(member_name, _)| **member_name == *name).map(|(_, value)| value)
}

struct Comparer {
    encoding: Encoding,
    differences: Differences,
}

impl Comparer {
    /// `variants` are the values at `path` in the time variants.
    fn compare_values(&mut self, path: &str, expected: &Value, actual: &Value, variants: &[&Value]) {
        if expected == actual {
            return;
        }
        let expected_type = self.describe_type(expected);
        let actual_type = self.describe_type(actual);
        if expected_type != actual_type && *expected != Value::Null && *actual != Value::Null {
            return self.add_type_mismatch(path, &expected_type, &actual_type);
        }
        match (expected, actual) {
            (Value::Map(expected), Value::Map(actual)) => self.compare_maps(path, expected, actual, variants),
            (Value::List(expected), Value::List(actual)) => self.compare_lists(path, expected, actual, variants),
            (Value::Text(_) | Value::Bytes(_), Value::Text(_) | Value::Bytes(_)) => {
                self.compare_strings(path, &expected.to_text(), &actual.to_text(), variants);
            }
            _ if variants.iter().any(|variant| *variant != expected) || is_same_number(expected, actual) => {}
            _ => _ = self.differences.insert(describe_value_mismatch(path)),
        }
    }

    fn add_type_mismatch(&mut self, path: &str, expected_type: &str, actual_type: &str) {
        let path = format_path(path);
        let description = format!("{path} is {expected_type} in ours and {actual_type} in the application's");
        self.differences.insert(Difference::in_shape(description));
    }

    /// Names the type of `value`, as far as a reader of the encoding distinguishes it.
    fn describe_type(&self, value: &Value) -> Cow<'static, str> {
        if let Some(class_name) = value.get_member(CLASS_MEMBER).or_else(|| value.get_member(JAVA_CLASS_MEMBER)) {
            return format!("an object of class {}", class_name.to_text().as_bstr()).into();
        }
        Cow::Borrowed(match (self.encoding, value) {
            (Encoding::Pickle | Encoding::Php, Value::Float(_)) => "float",
            (Encoding::Pickle | Encoding::Php, Value::Int(_) | Value::Unsigned(_)) => "integer",
            (Encoding::Pickle | Encoding::Msgpack, Value::Bytes(_)) => "bytes",
            (_, Value::Typed(TextType::DateTime, text)) if text.ends_with('Z') => "datetime with a time zone",
            _ => value.get_type_name(),
        })
    }

    /// Compares JSON within a string by its members.
    fn compare_strings(&mut self, path: &str, expected: &[u8], actual: &[u8], variants: &[&Value]) {
        let variants: Vec<_> = variants.iter().map(|variant| variant.to_text()).collect();
        let variants: Vec<&[u8]> = variants.iter().map(AsRef::as_ref).collect();
        let is_container = |json: &Option<Value>| matches!(json, Some(Value::Map(_) | Value::List(_)));
        let expected_json = Value::from_json(expected);
        let actual_json = Value::from_json(actual);
        let has_container = is_container(&expected_json) || is_container(&actual_json);
        match (expected_json, actual_json) {
            (Some(expected), Some(actual)) if has_container || expected.get_type_name() != actual.get_type_name() => {
                let variants: Vec<_> = variants.iter().filter_map(|variant| Value::from_json(variant)).collect();
                let outer_encoding = std::mem::replace(&mut self.encoding, Encoding::Json);
                self.compare_values(path, &expected, &actual, &Vec::from_iter(&variants));
                self.encoding = outer_encoding;
            }
            (Some(_), None) if has_container && !actual.is_empty() => self.add_type_mismatch(path, "JSON", "not JSON"),
            (None, Some(_)) if has_container && !expected.is_empty() => {
                self.add_type_mismatch(path, "not JSON", "JSON");
            }
            _ if is_equal_outside_times(expected, actual, &variants) => {}
            _ => _ = self.differences.insert(describe_value_mismatch(path)),
        }
    }

    fn compare_lists(&mut self, path: &str, expected: &[Value], actual: &[Value], variants: &[&Value]) {
        if expected.len() != actual.len() {
            self.differences.insert(describe_value_mismatch(path));
        }
        let item_path = format!("{path}[]");
        for (index, (expected, actual)) in expected.iter().zip(actual).enumerate() {
            let item_variants = variants.iter().filter_map(|variant| match variant {
                Value::List(items) => items.get(index),
                _ => None,
            });
            self.compare_values(&item_path, expected, actual, &Vec::from_iter(item_variants));
        }
    }

    fn compare_maps(&mut self, path: &str, expected: &Members, actual: &Members, variants: &[&Value]) {
        let join_path = |name: &str| if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") };
        for (name, expected_value) in expected {
            match find_member(actual, name) {
                Some(actual_value) => {
                    let variants: Vec<_> = variants.iter().filter_map(|variant| variant.get_member(name)).collect();
                    self.compare_values(&join_path(name), expected_value, actual_value, &variants);
                }
                // Many serializers omit nulls.
                None if *expected_value == Value::Null => {}
                None => {
                    self.differences.insert(Difference::in_shape(format!("`{}` is only in ours", join_path(name))));
                }
            }
        }
        let missing_members = actual.iter().filter(|(name, _)| find_member(expected, name).is_none());
        for (name, _) in missing_members.take(MAX_MISSING_FIELDS) {
            self.differences.insert(Difference::in_shape(format!("`{}` is missing from ours", join_path(name))));
        }
    }
}

/// Whether two spellings, such as `3` and `3.0`, denote one float. Integers and decimals must be equal exactly.
fn is_same_number(expected: &Value, actual: &Value) -> bool {
    let parse_float = |value: &Value| value.to_text().to_str().ok()?.parse::<f64>().ok();
    let is_float = |value: &Value| match value {
        Value::JsonNumber(digits) => digits.contains(['.', 'e', 'E']),
        other => matches!(other, Value::Float(_)),
    };
    (is_float(expected) || is_float(actual))
        && parse_float(expected).zip(parse_float(actual)).is_some_and(|(left, right)| left.total_cmp(&right).is_eq())
}
