//! Builds a [`Value`] from a serde deserializer, and keeps binary strings distinct from text.

use std::fmt;

use bstr::ByteSlice;
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{MAX_DECODE_DEPTH, Value};

pub fn decode_msgpack(bytes: &[u8]) -> Option<Value> {
    let mut remaining = bytes;
    let mut deserializer = rmp_serde::Deserializer::new(&mut remaining);
    deserializer.set_max_depth(MAX_DECODE_DEPTH);
    let value = Value::deserialize(&mut deserializer).ok()?;
    remaining.is_empty().then_some(value)
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value, E> {
        Ok(Value::Bool(flag))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(Value::Int(number))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(Value::from_u64(number))
    }

    fn visit_f32<E>(self, number: f32) -> Result<Value, E> {
        Ok(Value::from_f32(number))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        Ok(Value::Float(number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(Value::Text(text.into()))
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Value, E> {
        Ok(Value::Bytes(bytes.into()))
    }

    /// `rmp_serde` presents an extension type, such as a timestamp, as a newtype.
    fn visit_newtype_struct<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        Ok(Value::from_class("MessagePack extension", vec![("data".into(), Value::deserialize(deserializer)?)]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| sequence.next_element().transpose()).collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut members = Vec::new();
        while let Some((key, member)) = map.next_entry()? {
            members.push((format_member_name(&key).into(), member));
        }
        Ok(Value::Map(members))
    }
}

/// Puts brackets around a key that is not a string, so that `1` differs from `"1"`.
pub fn format_member_name(key: &Value) -> String {
    match key {
        Value::Text(name) => name.clone(),
        other => format!("[{}]", other.to_text().as_bstr()),
    }
}
