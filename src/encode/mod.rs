//! Converts rows to the keys and bytes that an application reads, and decodes such bytes for comparison.

mod datetime;
mod deserialize;
mod filter;
mod framing;
mod hash;
mod json;
mod php;
mod pickle;
mod render;
mod s2;
mod value;

#[cfg(test)]
mod tests;

use anyhow::Result;

pub use framing::{Framing, extract_payload};
pub use hash::pack_hash;
pub use php::check_php_objects;
pub use render::TemplateContext;
pub use value::{CLASS_MEMBER, TextType, Value};

use crate::config::{Encoding, EntryConfig};

/// The nesting limit for decoding, which bounds the recursion.
const MAX_DECODE_DEPTH: usize = 64;
/// The limit on the size of a value after decompression, or after its shared references are expanded.
const MAX_DECODED_BYTES: usize = 64 << 20;

/// Serializes `value` in the encoding of `entry`, between its prefix and suffix.
pub fn encode_value(entry: &EntryConfig, value: &Value) -> Result<Vec<u8>> {
    let mut bytes = encode_payload(entry.encoding, value)?;
    if !entry.prefix.is_empty() {
        bytes.splice(..0, entry.prefix.iter().copied());
    }
    bytes.extend(&entry.suffix);
    Ok(bytes)
}

pub fn encode_payload(encoding: Encoding, value: &Value) -> Result<Vec<u8>> {
    Ok(match encoding {
        Encoding::Json => value.to_json(),
        Encoding::Text => value.to_text().into_owned(),
        Encoding::Msgpack => rmp_serde::to_vec(value)?,
        Encoding::Pickle => pickle::encode_pickle(value)?,
        Encoding::Php => php::encode_php(value),
        Encoding::Hash => hash::encode_hash(value)?,
    })
}

/// Returns `None` if `payload` is invalid in `encoding`. Decoding never executes code.
pub fn decode_payload(encoding: Encoding, payload: &[u8]) -> Option<Value> {
    match encoding {
        Encoding::Json => Value::from_json(payload),
        Encoding::Text => Some(Value::Text(str::from_utf8(payload).ok()?.into())),
        Encoding::Msgpack => deserialize::decode_msgpack(payload),
        Encoding::Pickle => pickle::decode_pickle(payload),
        Encoding::Php => php::decode_php(payload),
        Encoding::Hash => hash::decode_hash(payload),
    }
}

/// Returns the encoding of a Redis string, or `None` for an unknown binary format. A JSON scalar counts as text.
pub fn detect_encoding(payload: &[u8]) -> Option<Encoding> {
    let decode = |encoding| decode_payload(encoding, payload);
    let is_container = |encoding| matches!(decode(encoding), Some(Value::Map(_) | Value::List(_)));
    if pickle::has_protocol_header(payload) && decode(Encoding::Pickle).is_some() {
        Some(Encoding::Pickle)
    } else if is_container(Encoding::Json) {
        Some(Encoding::Json)
    } else if decode(Encoding::Php).is_some() {
        Some(Encoding::Php)
    } else if decode(Encoding::Text).is_some() {
        Some(Encoding::Text)
    } else {
        is_container(Encoding::Msgpack).then_some(Encoding::Msgpack)
    }
}
