//! Python's pickle format. Decimals, dates, times and UUIDs are objects of the standard library's classes.

mod opcode;
mod parser;
mod reader;
mod writer;

#[cfg(test)]
mod tests;

pub use writer::encode_pickle;

use super::Value;

/// Whether `bytes` start like protocol 2 or later.
pub fn has_protocol_header(bytes: &[u8]) -> bool {
    bytes.first() == Some(&opcode::PROTO)
}

/// An object of another class becomes a map with [`super::CLASS_MEMBER`]. Protocols 0 and 1 can hold only plain data.
pub fn decode_pickle(bytes: &[u8]) -> Option<Value> {
    if !has_protocol_header(bytes) {
        return serde_pickle::from_slice(bytes, serde_pickle::DeOptions::new()).ok();
    }
    reader::convert_graph(&parser::parse_graph(bytes)?)
}
