//! Scans a JSON line by comparing it with the shape of an earlier line, instead of parsing its keys.
//!
//! `benches/micro` compares it with `serde_json`, and includes this file by path.

use std::ops::Range;

use serde::de::IgnoredAny;

use crate::common::byte_search::{are_bytes_equal, find_closing_quote, strip_prefix_bytes};

const MAX_DEPTH: usize = 64;

/// The constant text around the values of a line. `Tag` is the caller's data for each value.
#[derive(Clone)]
pub struct JsonShape<Tag> {
    members: Vec<Member<Tag>>,
    suffix: Vec<u8>,
}

#[derive(Clone)]
struct Member<Tag> {
    /// The text between the previous value and this one: punctuation and the key.
    prefix: Vec<u8>,
    tag: Tag,
}

struct ScannedValue<'a> {
    /// Without quotes, and still escaped.
    text: &'a [u8],
    /// The number of bytes that the value occupies in the line.
    length: usize,
}

impl<Tag> JsonShape<Tag> {
    /// `values` yields the byte range of each value in `line`, in ascending order, with its tag.
    pub fn new(line: &[u8], values: impl Iterator<Item = (Range<usize>, Tag)>) -> JsonShape<Tag> {
        let mut members = Vec::new();
        let mut offset = 0;
        for (range, tag) in values {
            members.push(Member { prefix: line[offset..range.start].to_vec(), tag });
            offset = range.end;
        }
        JsonShape { members, suffix: line[offset..].to_vec() }
    }

    /// Calls `on_value` for each value. Returns `None`, possibly after some calls, if `line` has another shape.
    #[inline]
    pub fn scan_line<'a>(&self, line: &'a [u8], mut on_value: impl FnMut(&Tag, &'a [u8])) -> Option<()> {
        let mut rest = line;
        for member in &self.members {
            rest = strip_prefix_bytes(rest, &member.prefix)?;
            let value = match rest.first()? {
                b'"' => scan_string(rest)?,
                b'{' | b'[' => scan_container(rest)?,
                _ => scan_literal(rest)?,
            };
            on_value(&member.tag, value.text);
            rest = &rest[value.length..];
        }
        are_bytes_equal(rest, &self.suffix).then_some(())
    }
}

/// `input` starts with the opening quote.
#[inline(always)]
fn scan_string(input: &[u8]) -> Option<ScannedValue<'_>> {
    let text_length = find_closing_quote(&input[1..])?;
    Some(ScannedValue { text: &input[1..=text_length], length: text_length + 2 })
}

/// Scans a number, a boolean or `null`, whose text is empty.
#[inline(always)]
fn scan_literal(input: &[u8]) -> Option<ScannedValue<'_>> {
    let length = input.iter().position(|byte| !(byte.is_ascii_alphanumeric() || b".-+".contains(byte)))?;
    match &input[..length] {
        b"null" => Some(ScannedValue { text: &[], length }),
        text @ (b"true" | b"false" | [b'-' | b'0'..=b'9', ..]) => Some(ScannedValue { text, length }),
        _ => None,
    }
}

/// Scans an object or array. The text is empty, or the first item of a string array, as Caddy writes a header.
fn scan_container(input: &[u8]) -> Option<ScannedValue<'_>> {
    let mut values = serde_json::Deserializer::from_slice(input).into_iter::<IgnoredAny>();
    values.next()?.ok()?;
    let container = &input[..values.byte_offset()];
    if exceeds_max_depth(container) {
        return None;
    }
    let first_item = if container.starts_with(b"[\"") { scan_string(&container[1..]) } else { None };
    Some(ScannedValue { text: first_item.map_or(&[], |item| item.text), length: container.len() })
}

pub fn exceeds_max_depth(json: &[u8]) -> bool {
    if memchr::memchr2_iter(b'{', b'[', json).nth(MAX_DEPTH).is_none() {
        return false;
    }
    let mut depth = 0usize;
    let mut remainder = json;
    while let [byte, rest @ ..] = remainder {
        remainder = rest;
        match byte {
            b'"' => remainder = find_closing_quote(rest).map_or(&[], |end| &rest[end + 1..]),
            b'{' | b'[' if depth == MAX_DEPTH => return true,
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    false
}
