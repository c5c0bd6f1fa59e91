//! Excludes most routes with one integer comparison each, on the first 16 bytes of a path.
//!
//! `benches/micro` compares it with `starts_with`, and includes this file by path.

use crate::common::byte_search::{find_common_prefix, find_first_byte};

const PREFIX_BYTES: usize = size_of::<u128>();

#[derive(Clone, Copy)]
pub struct PrefixFilter {
    prefix: u128,
    mask: u128,
}

/// The first bytes of a path. The default is an unknown prefix, which every filter accepts.
#[derive(Clone, Copy, Default)]
pub struct PathPrefix(Option<u128>);

impl PathPrefix {
    /// The prefix is unknown if it contains a percent escape, which could decode to any byte.
    #[inline]
    pub fn from_path(path: &[u8]) -> PathPrefix {
        let bytes = pad_prefix(path);
        let is_literal = find_first_byte(*b"%", &bytes).is_none();
        PathPrefix(is_literal.then(|| u128::from_le_bytes(bytes)))
    }
}

impl PrefixFilter {
    /// Accepts at least the paths that start with one of `prefixes`, and every path if `prefixes` is empty.
    pub fn new<'a>(prefixes: impl Iterator<Item = &'a [u8]>) -> PrefixFilter {
        let common_prefix = prefixes.reduce(find_common_prefix).unwrap_or_default();
        PrefixFilter {
            prefix: u128::from_le_bytes(pad_prefix(common_prefix)),
            mask: u128::from_le_bytes(pad_prefix(&vec![0xFF; common_prefix.len()])),
        }
    }

    #[inline]
    pub fn accepts_prefix(&self, path_prefix: PathPrefix) -> bool {
        path_prefix.0.is_none_or(|bytes| bytes & self.mask == self.prefix)
    }
}

/// Truncates `text` to `PREFIX_BYTES`, or pads it with zeros.
fn pad_prefix(text: &[u8]) -> [u8; PREFIX_BYTES] {
    let length = text.len().min(PREFIX_BYTES);
    let mut bytes = [0; PREFIX_BYTES];
    bytes[..length].copy_from_slice(&text[..length]);
    bytes
}
