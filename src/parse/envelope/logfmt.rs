//! Converts logfmt and LTSV lines to JSON objects, so that one format maps all named fields.

use bstr::ByteSlice;

use crate::common::byte_search::find_closing_quote;

/// A line with fewer pairs is text that contains a separator.
const MIN_PAIR_COUNT: usize = 3;

pub struct LogfmtRecord<'a> {
    /// The text before the first pair.
    pub prefix: &'a [u8],
    pub json: Vec<u8>,
}

#[derive(Clone, Copy)]
struct PairSyntax {
    name_terminator: u8,
    pair_separator: u8,
}

const LOGFMT: PairSyntax = PairSyntax { name_terminator: b'=', pair_separator: b' ' };
const LTSV: PairSyntax = PairSyntax { name_terminator: b':', pair_separator: b'\t' };

pub fn convert_to_json(line: &[u8]) -> Option<LogfmtRecord<'_>> {
    if line.starts_with(b"{") {
        return None;
    }
    let is_ltsv = line.contains(&LTSV.pair_separator) && LTSV.split_name(line).is_some();
    if is_ltsv { LTSV.convert_pairs(line) } else { LOGFMT.convert_pairs(line) }
}

impl PairSyntax {
    /// Ignores words that are not pairs.
    fn convert_pairs(self, line: &[u8]) -> Option<LogfmtRecord<'_>> {
        let mut json = Vec::with_capacity(2 * line.len());
        let mut prefix = &line[..0];
        let mut pair_count = 0;
        let mut rest = line;
        while !rest.is_empty() {
            let pair = self.split_name(rest);
            let (value, mut remainder) = self.split_value(pair.map_or(rest, |(_, text)| text))?;
            // The first pair can follow a prefix of bar-separated columns, as in CEF.
            if pair.is_none()
                && pair_count == 0
                && !value.starts_with(b"\"")
                && let Some(bar_index) = value.split_once_str("=").and_then(|(start, _)| start.rfind_byte(b'|'))
            {
                remainder = &rest[bar_index + 1..];
            }
            if let Some((name, _)) = pair {
                if pair_count == 0 {
                    prefix = &line[..line.len() - rest.len()];
                }
                json.push(if pair_count == 0 { b'{' } else { b',' });
                append_string(name, &mut json);
                json.push(b':');
                match value {
                    // logfmt's escape sequences are those of JSON.
                    [b'"', .., b'"'] if self.pair_separator == LOGFMT.pair_separator => json.extend_from_slice(value),
                    _ => append_string(value, &mut json),
                }
                pair_count += 1;
            }
            rest = remainder.trim_ascii_start();
        }
        json.push(b'}');
        (pair_count >= MIN_PAIR_COUNT).then_some(LogfmtRecord { prefix, json })
    }

    /// Returns the name at the start of `text`, and the text after its terminator.
    fn split_name(self, text: &[u8]) -> Option<(&[u8], &[u8])> {
        let length = text.iter().position(|byte| !(byte.is_ascii_alphanumeric() || b"_.-@#".contains(byte)))?;
        (length > 0 && text[length] == self.name_terminator).then(|| (&text[..length], &text[length + 1..]))
    }

    /// Returns the value at the start of `text` with its quotes, and the rest. Returns `None` for an unclosed quote.
    fn split_value(self, text: &[u8]) -> Option<(&[u8], &[u8])> {
        let length = match text {
            [b'"', rest @ ..] if self.pair_separator == LOGFMT.pair_separator => find_closing_quote(rest)? + 2,
            _ => text.find_byte(self.pair_separator).unwrap_or(text.len()),
        };
        Some(text.split_at(length))
    }
}

/// Keeps invalid UTF-8 unchanged, for the event builder to handle.
fn append_string(text: &[u8], json: &mut Vec<u8>) {
    json.push(b'"');
    for &byte in text {
        match byte {
            b'"' | b'\\' => json.extend_from_slice(&[b'\\', byte]),
            ..b' ' => json.extend_from_slice(format!("\\u{byte:04x}").as_bytes()),
            _ => json.push(byte),
        }
    }
    json.push(b'"');
}
