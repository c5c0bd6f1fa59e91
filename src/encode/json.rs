//! Converts between [`Value`] and JSON, preserving every digit of a number.

use base64::prelude::*;
use indexmap::IndexMap;
use serde::ser::Error;
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use super::Value;

const MAX_JSON_DEPTH: usize = 128;
/// Added to the estimated size of the output, for brackets and escapes.
const EXTRA_CAPACITY_BYTES: usize = 16;

impl Value {
    /// Returns `None` for invalid JSON, and for nesting deeper than [`MAX_JSON_DEPTH`].
    pub fn from_json(json: &[u8]) -> Option<Value> {
        parse_raw_value(serde_json::from_slice(json).ok()?, 0)
    }

    pub fn to_json(&self) -> Vec<u8> {
        let mut output = Vec::with_capacity(self.estimate_size() + EXTRA_CAPACITY_BYTES);
        serde_json::to_writer(&mut output, &JsonAdapter(self)).expect("decimals are JSON numbers and keys are strings");
        output
    }
}

fn parse_raw_value(raw_value: &RawValue, depth: usize) -> Option<Value> {
    if depth > MAX_JSON_DEPTH {
        return None;
    }
    let text = raw_value.get();
    let parse_child = |child: &RawValue| parse_raw_value(child, depth + 1);
    Some(match text.as_bytes()[0] {
        b'n' => Value::Null,
        b't' => Value::Bool(true),
        b'f' => Value::Bool(false),
        b'"' => Value::Text(serde_json::from_str(text).ok()?),
        b'[' => {
            let items: Vec<&RawValue> = serde_json::from_str(text).ok()?;
            Value::List(items.into_iter().map(parse_child).collect::<Option<_>>()?)
        }
        b'{' => {
            let members: IndexMap<String, &RawValue> = serde_json::from_str(text).ok()?;
            let members = members.into_iter().map(|(name, member)| Some((name.into(), parse_child(member)?)));
            Value::Map(members.collect::<Option<_>>()?)
        }
        _ => parse_number(text),
    })
}

/// Returns a float only if it serializes back to `text`.
fn parse_number(text: &str) -> Value {
    if let Some(integer) = Value::parse_integer(text) {
        return integer;
    }
    match text.parse::<f64>() {
        Ok(float) if serde_json::to_string(&float).is_ok_and(|serialized| serialized == text) => Value::Float(float),
        _ => Value::JsonNumber(text.into()),
    }
}

/// Serializes a decimal as a number, bytes as Base64, and a non-finite float as a string.
struct JsonAdapter<'a>(&'a Value);

impl Serialize for JsonAdapter<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Decimal(digits) | Value::JsonNumber(digits) => {
                let number: &RawValue = serde_json::from_str(digits).map_err(S::Error::custom)?;
                number.serialize(serializer)
            }
            Value::Float(number) if !number.is_finite() => {
                serializer.serialize_str(&number.to_string().replace("inf", "Infinity"))
            }
            Value::Bytes(bytes) => serializer.serialize_str(&BASE64_STANDARD.encode(bytes)),
            Value::List(items) => serializer.collect_seq(items.iter().map(JsonAdapter)),
            Value::Map(members) => {
                serializer.collect_map(members.iter().map(|(name, member)| (&**name, JsonAdapter(member))))
            }
            other => other.serialize(serializer),
        }
    }
}
