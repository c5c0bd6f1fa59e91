//! The two syntaxes of `Event::path`.

use crate::common::byte_search::find_first_byte;

#[derive(Clone, Copy, PartialEq)]
pub enum PathSyntax {
    /// One URL path, which can contain spaces.
    Url,
    /// The percent-encoded keys that a Redis command read, separated by spaces.
    KeyList,
}

impl PathSyntax {
    #[inline]
    pub fn detect_syntax(path: &[u8]) -> PathSyntax {
        if path.starts_with(b"/") { PathSyntax::Url } else { PathSyntax::KeyList }
    }

    /// Yields each key of a key list, or the whole of a URL path. Yields at least one item.
    #[inline(always)]
    pub fn split_path(self, path: &[u8]) -> impl Iterator<Item = &[u8]> {
        let mut remainder = Some(path);
        std::iter::from_fn(
            #[inline(always)]
            move || {
                let text = remainder?;
                let end = match self {
                    PathSyntax::Url => text.len(),
                    PathSyntax::KeyList => find_first_byte(*b" ", text).unwrap_or(text.len()),
                };
                remainder = text.get(end + 1..);
                Some(&text[..end])
            },
        )
    }

    #[inline(always)]
    pub(super) fn get_segment_separator(self) -> u8 {
        match self {
            PathSyntax::Url => b'/',
            PathSyntax::KeyList => b':',
        }
    }
}
