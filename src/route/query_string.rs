//! Splits a URL's query string without decoding or allocating.

/// A `name=value` pair, still percent-encoded.
pub struct QueryPair<'a> {
    pub name: &'a [u8],
    pub value: &'a [u8],
}

impl QueryPair<'_> {
    pub fn has_name(&self, decoded_name: &[u8]) -> bool {
        if self.name == decoded_name {
            return true;
        }
        // An escape is longer than the byte that it encodes.
        self.name.len() > decoded_name.len()
            && percent_encoding::percent_decode(self.name).eq(decoded_name.iter().copied())
    }
}

pub fn split_query(query: &[u8]) -> impl Iterator<Item = QueryPair<'_>> {
    query.split(|&byte| byte == b'&').map(|pair| match pair.iter().position(|&byte| byte == b'=') {
        Some(index) => QueryPair { name: &pair[..index], value: &pair[index + 1..] },
        None => QueryPair { name: pair, value: &[] },
    })
}
