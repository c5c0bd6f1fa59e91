//! The dynamically typed tree that represents rows and cache values.

use std::borrow::Cow;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::ser::Error;
use serde::{Serialize, Serializer};

/// A map with this member is an object, and the member's value is its class name.
pub const CLASS_MEMBER: &str = "__class";

/// The terms of the size estimate: the quotes of a string, the `"":,` of a member, and any other scalar.
const STRING_OVERHEAD_BYTES: usize = 2;
const MEMBER_OVERHEAD_BYTES: usize = 4;
const SCALAR_BYTES: usize = 8;

/// A type that pickle represents as an object, and the other encodings as a string.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum TextType {
    Date,
    Time,
    DateTime,
    /// As in `P0M1DT30.5S`.
    Interval,
    Uuid,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub enum Value {
    #[default]
    Null,
    Bool(bool),
    Int(i64),
    /// An integer above `i64::MAX`.
    Unsigned(u64),
    Float(f64),
    /// A SQL decimal, in JSON syntax.
    Decimal(String),
    /// A JSON number that a float would not reproduce digit for digit, such as `19.90`. It is a float in the encodings
    /// that have a binary one.
    JsonNumber(String),
    Text(String),
    /// A UUID, or a date, time or interval in ISO 8601.
    Typed(TextType, String),
    Bytes(Vec<u8>),
    List(Vec<Value>),
    Map(Vec<(Arc<str>, Value)>),
}

impl Value {
    pub fn from_u64(number: u64) -> Value {
        i64::try_from(number).map_or(Value::Unsigned(number), Value::Int)
    }

    pub fn parse_integer(text: &str) -> Option<Value> {
        text.parse().map(Value::Int).or_else(|_| text.parse().map(Value::Unsigned)).ok()
    }

    /// Converts through the decimal representation, because a cast turns 0.1 into 0.10000000149.
    pub fn from_f32(number: f32) -> Value {
        Value::Float(number.to_string().parse().unwrap_or(number.into()))
    }

    /// Returns `Text` for valid UTF-8, and `Bytes` otherwise.
    pub fn from_bytes(bytes: Vec<u8>) -> Value {
        String::from_utf8(bytes).map_or_else(|error| Value::Bytes(error.into_bytes()), Value::Text)
    }

    /// Returns an object of the class `class_name`.
    pub(super) fn from_class(class_name: &str, members: Vec<(Arc<str>, Value)>) -> Value {
        let class_member = (CLASS_MEMBER.into(), Value::Text(class_name.into()));
        Value::Map(std::iter::once(class_member).chain(members).collect())
    }

    /// Returns a member of a map. Falls back to a case-insensitive match, because databases fold column names.
    pub fn get_member(&self, name: &str) -> Option<&Value> {
        let Value::Map(members) = self else { return None };
        let exact_match = members.iter().find(|(key, _)| **key == *name);
        let (_, member) = exact_match.or_else(|| members.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)))?;
        Some(member)
    }

    /// Returns the representation within a key or a string. Null is empty, and a list or map is JSON.
    pub fn to_text(&self) -> Cow<'_, [u8]> {
        match self {
            Value::Null => Cow::Borrowed(&[]),
            Value::Text(text) | Value::Typed(_, text) | Value::Decimal(text) | Value::JsonNumber(text) => {
                text.as_bytes().into()
            }
            Value::Bytes(bytes) => bytes.into(),
            Value::Int(number) => itoa::Buffer::new().format(*number).as_bytes().to_vec().into(),
            other => other.to_json().into(),
        }
    }

    /// Estimates the serialized size in bytes.
    pub fn estimate_size(&self) -> usize {
        match self {
            Value::Text(text) | Value::Typed(_, text) | Value::Decimal(text) | Value::JsonNumber(text) => {
                text.len() + STRING_OVERHEAD_BYTES
            }
            Value::Bytes(bytes) => bytes.len(),
            Value::List(items) => items.iter().map(Value::estimate_size).sum(),
            Value::Map(members) => {
                members.iter().map(|(name, member)| name.len() + MEMBER_OVERHEAD_BYTES + member.estimate_size()).sum()
            }
            _ => SCALAR_BYTES,
        }
    }

    pub fn get_type_name(&self) -> &'static str {
        match self {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Int(_) | Value::Unsigned(_) | Value::Float(_) | Value::JsonNumber(_) => "number",
            Value::Decimal(_) => "decimal",
            Value::Text(_) | Value::Bytes(_) => "text",
            Value::Typed(text_type, _) => text_type.into(),
            Value::List(_) => "list",
            Value::Map(_) => "map",
        }
    }
}

impl Hash for Value {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::mem::discriminant(self).hash(state);
        match self {
            Value::Null => {}
            Value::Bool(flag) => flag.hash(state),
            Value::Int(number) => number.hash(state),
            Value::Unsigned(number) => number.hash(state),
            Value::Float(number) => number.to_bits().hash(state),
            Value::Text(text) | Value::Typed(_, text) | Value::Decimal(text) | Value::JsonNumber(text) => {
                text.hash(state)
            }
            Value::Bytes(bytes) => bytes.hash(state),
            Value::List(items) => items.hash(state),
            Value::Map(members) => members.hash(state),
        }
    }
}

/// For MessagePack. A decimal is serialized as a string, which preserves its digits.
impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Value::Null => serializer.serialize_unit(),
            Value::Bool(flag) => serializer.serialize_bool(*flag),
            Value::Int(number) => serializer.serialize_i64(*number),
            Value::Unsigned(number) => serializer.serialize_u64(*number),
            Value::Float(number) => serializer.serialize_f64(*number),
            Value::JsonNumber(digits) => serializer.serialize_f64(digits.parse().map_err(S::Error::custom)?),
            Value::Text(text) | Value::Typed(_, text) | Value::Decimal(text) => serializer.serialize_str(text),
            Value::Bytes(bytes) => serializer.serialize_bytes(bytes),
            Value::List(items) => serializer.collect_seq(items),
            Value::Map(members) => serializer.collect_map(members.iter().map(|(name, value)| (&**name, value))),
        }
    }
}
