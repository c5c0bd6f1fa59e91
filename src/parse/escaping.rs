//! The quoting and escape sequences of each format.

use std::borrow::Cow;

use bstr::{BString, ByteSlice};

#[derive(Clone, Copy, PartialEq)]
pub enum Escaping {
    /// `\xHH`, `\"` and `\\`, as web servers write them.
    Backslash,
    Json,
    /// Raw fields still have their enclosing quotes.
    Csv,
    Verbatim,
    /// The target is a Redis command's quoted arguments, which become a list of percent-encoded keys.
    RedisArguments,
}

/// Determined once per block, so that most lines need no per-field checks.
#[derive(Clone, Copy, PartialEq)]
pub enum BlockContent {
    /// ASCII without escape sequences: every field can be borrowed unchanged.
    Plain,
    NeedsDecoding,
}

impl Escaping {
    pub fn classify_block(self, block: &[u8]) -> BlockContent {
        let has_escapes = || match self {
            Escaping::Backslash | Escaping::Json => block.contains_str("\\"),
            Escaping::Csv => block.contains_str("\"\""),
            Escaping::Verbatim => false,
            Escaping::RedisArguments => true,
        };
        if block.is_ascii() && !has_escapes() { BlockContent::Plain } else { BlockContent::NeedsDecoding }
    }

    /// Removes the padding and quotes of a CSV field. In other formats, replaces the placeholder `-` with empty text.
    #[inline]
    pub fn trim_field(self, text: &[u8]) -> &[u8] {
        match (self, text) {
            (Escaping::Csv, _) => match text.trim_ascii() {
                [b'"', unquoted @ .., b'"'] => unquoted,
                trimmed => trimmed,
            },
            (_, b"-") => &[],
            _ => text,
        }
    }

    pub fn unescape_field(self, text: &[u8]) -> Cow<'_, [u8]> {
        match self {
            Escaping::Csv if text.contains(&b'"') => text.replace("\"\"", "\"").into(),
            Escaping::Json if text.contains(&b'\\') => {
                // Without `escape=json`, nginx writes `\xHH` in JSON too.
                unescape_json(text).unwrap_or_else(|| unescape_backslashes(text)).into()
            }
            Escaping::Backslash if text.contains(&b'\\') => unescape_backslashes(text).into(),
            _ => text.into(),
        }
    }
}

fn unescape_json(text: &[u8]) -> Option<Vec<u8>> {
    let quoted = [b"\"", text, b"\""].concat();
    let mut deserializer = serde_json::Deserializer::from_slice(&quoted);
    let unescaped: BString = serde::Deserialize::deserialize(&mut deserializer).ok()?;
    Some(unescaped.into())
}

/// Leaves an unknown escape sequence unchanged.
fn unescape_backslashes(text: &[u8]) -> Vec<u8> {
    let mut output = Vec::with_capacity(text.len());
    let mut rest = text;
    while let [first, ..] = rest {
        let mut decoded = [0];
        let (byte, sequence_length) = match rest {
            [b'\\', b'x', _, _, ..] if hex::decode_to_slice(&rest[2..4], &mut decoded).is_ok() => (decoded[0], 4),
            [b'\\', escaped @ (b'"' | b'\\'), ..] => (*escaped, 2),
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b'r', ..] => (b'\r', 2),
            [b'\\', b't', ..] => (b'\t', 2),
            _ => (*first, 1),
        };
        output.push(byte);
        rest = &rest[sequence_length..];
    }
    output
}
