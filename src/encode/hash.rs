//! A Redis hash packed into one string, which `redis/hash.lua` can unpack.
//!
//! The string is each field name and value, sorted by name, as `length:bytes`. Equal hashes have equal strings.

use anyhow::Result;
use bstr::ByteSlice;

use super::Value;
use crate::common::error::build_error;

/// Omits the null members of `value`.
pub fn encode_hash(value: &Value) -> Result<Vec<u8>> {
    let Value::Map(members) = value else {
        let type_name = value.get_type_name();
        return Err(build_error!(
            InvalidData,
            r#"`encoding = "hash"` needs a row or a table as `value`, found {type_name}"#
        ));
    };
    let non_null_members = members.iter().filter(|(_, member)| *member != Value::Null);
    let fields = non_null_members.map(|(name, member)| (name.as_bytes().into(), member.to_text().into_owned()));
    Ok(pack_hash(fields.collect()))
}

/// Packs pairs of a field name and a value.
pub fn pack_hash(mut fields: Vec<(Vec<u8>, Vec<u8>)>) -> Vec<u8> {
    fields.sort();
    fields.dedup_by(|(name, _), (previous_name, _)| name == previous_name);
    let mut packed = Vec::new();
    for bytes in fields.iter().flat_map(|(name, value)| [name, value]) {
        packed.extend_from_slice(itoa::Buffer::new().format(bytes.len()).as_bytes());
        packed.push(b':');
        packed.extend_from_slice(bytes);
    }
    packed
}

pub fn decode_hash(packed: &[u8]) -> Option<Value> {
    let mut strings = Vec::new();
    let mut remaining = packed;
    while let Some((digits, after_colon)) = remaining.split_once_str(":") {
        let length = digits.to_str().ok()?.parse().ok()?;
        let (string, suffix) = after_colon.split_at_checked(length)?;
        strings.push(string);
        remaining = suffix;
    }
    let (pairs, _) = strings.as_chunks();
    let members = pairs.iter().map(|[name, value]| (name.to_str_lossy().into(), Value::from_bytes(value.to_vec())));
    Some(Value::Map(members.collect()))
}
