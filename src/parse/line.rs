//! The rules for a line that every format and envelope shares.

/// A longer line is rejected without being held in memory.
pub const MAX_LINE_BYTES: usize = 1 << 20;

/// Removes trailing carriage returns, and leading byte order marks and NULs. Truncating an open log leaves NULs.
#[inline]
pub fn trim_line(mut line: &[u8]) -> &[u8] {
    while let [rest @ .., b'\r'] = line {
        line = rest;
    }
    while let [0, rest @ ..] | [0xEF, 0xBB, 0xBF, rest @ ..] = line {
        line = rest;
    }
    line
}

#[inline]
pub fn count_byte(byte: u8, text: &[u8]) -> usize {
    memchr::memchr_iter(byte, text).count()
}
