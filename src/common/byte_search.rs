//! Search, comparison and digits in slices of a few dozen bytes, where call overhead and mispredicted branches dominate.
//!
//! `benches/micro` compares these functions with the libraries, and includes this file by path.

const WORD_BYTES: usize = size_of::<u64>();
/// The lowest bit of each byte in a word.
const LOW_BITS: u64 = 0x0101_0101_0101_0101;
/// The highest bit of each byte in a word.
const HIGH_BITS: u64 = 0x8080_8080_8080_8080;
/// Any number with this many digits fits in an `i64`.
const MAX_DECIMAL_DIGITS: usize = 18;

/// Returns the first eight bytes of `text`, zero-padded, as a little-endian integer. Overlapping reads replace a loop,
/// whose end the CPU would mispredict.
#[inline(always)]
pub fn read_first_word(text: &[u8]) -> u64 {
    if let Some(&word) = text.first_chunk() {
        return u64::from_le_bytes(word);
    }
    if let (Some(&start), Some(&end)) = (text.first_chunk(), text.last_chunk()) {
        let end_offset = text.len() - size_of::<u32>();
        return u64::from(u32::from_le_bytes(start)) | u64::from(u32::from_le_bytes(end)) << (8 * end_offset);
    }
    let Some(last_index) = text.len().checked_sub(1) else { return 0 };
    let read_byte = |index: usize| u64::from(text[index]) << (8 * index);
    read_byte(0) | read_byte(last_index / 2) | read_byte(last_index)
}

/// Returns whether `text` consists of ASCII digits, and is not empty.
#[inline(always)]
pub fn is_decimal(text: &[u8]) -> bool {
    match text.len() {
        0 => false,
        1..=WORD_BYTES => read_digits(text).is_some(),
        _ => text.iter().all(u8::is_ascii_digit),
    }
}

/// Returns the value of at most `MAX_DECIMAL_DIGITS` ASCII digits.
#[inline(always)]
pub fn parse_decimal(text: &[u8]) -> Option<i64> {
    match text.len() {
        1..=WORD_BYTES => {
            // Each step combines adjacent groups of digits.
            let digits = read_digits(text)?;
            let pairs = (digits * 10 + (digits >> 8)) & 0x00FF_00FF_00FF_00FF;
            let quadruples = (pairs * 100 + (pairs >> 16)) & 0x0000_FFFF_0000_FFFF;
            Some((quadruples * 10_000 + (quadruples >> 32)) as u32 as i64)
        }
        length if length <= MAX_DECIMAL_DIGITS && is_decimal(text) => {
            Some(text.iter().fold(0, |value, digit| value * 10 + i64::from(digit - b'0')))
        }
        _ => None,
    }
}

/// Returns the values of 1 to 8 ASCII digits, one in each byte, with the last in the highest byte.
#[inline(always)]
fn read_digits(text: &[u8]) -> Option<u64> {
    let digits = (read_first_word(text) ^ (LOW_BITS * u64::from(b'0'))) << (8 * (WORD_BYTES - text.len()));
    // The addition sets the high bit of a byte above 9.
    let invalid_bits = (digits | digits.wrapping_add(LOW_BITS * (0x80 - 10))) & HIGH_BITS;
    (invalid_bits == 0).then_some(digits)
}

/// Returns the index of the first byte of `haystack` that is one of `needles`.
#[inline(always)]
pub fn find_first_byte<const N: usize>(needles: [u8; N], haystack: &[u8]) -> Option<usize> {
    let Some(last_word) = haystack.last_chunk() else {
        return find_in_word(needles, &read_first_word(haystack).to_le_bytes()).filter(|&index| index < haystack.len());
    };
    // `last_word` covers the remainder, and can overlap the word before it.
    let (words, _) = haystack[..haystack.len() - 1].as_chunks();
    for (word_index, word) in words.iter().enumerate() {
        if let Some(offset) = find_in_word(needles, word) {
            return Some(word_index * WORD_BYTES + offset);
        }
    }
    find_in_word(needles, last_word).map(|offset| haystack.len() - WORD_BYTES + offset)
}

#[inline(always)]
fn find_in_word<const N: usize>(needles: [u8; N], word: &[u8; WORD_BYTES]) -> Option<usize> {
    let mut match_bits = 0;
    for needle in needles {
        let difference = u64::from_le_bytes(*word) ^ (LOW_BITS * u64::from(needle));
        // Sets the high bit of each zero byte. A borrow can cause a false positive, but only after a true match.
        match_bits |= difference.wrapping_sub(LOW_BITS) & !difference & HIGH_BITS;
    }
    (match_bits != 0).then_some((match_bits.trailing_zeros() / u8::BITS) as usize)
}

/// Equivalent to `left == right`.
#[inline(always)]
pub fn are_bytes_equal(left: &[u8], right: &[u8]) -> bool {
    match left.len() {
        length if length != right.len() => false,
        2..4 => are_ends_equal::<2>(left, right),
        4..8 => are_ends_equal::<4>(left, right),
        8..16 => are_ends_equal::<8>(left, right),
        16..32 => are_ends_equal::<16>(left, right),
        _ => left == right,
    }
}

/// Compares the first and last `N` bytes, which cover a slice of up to `2 * N` bytes.
#[inline(always)]
fn are_ends_equal<const N: usize>(left: &[u8], right: &[u8]) -> bool {
    left.first_chunk::<N>() == right.first_chunk() && left.last_chunk::<N>() == right.last_chunk()
}

/// Equivalent to `text.strip_prefix(prefix)`.
#[inline(always)]
pub fn strip_prefix_bytes<'a>(text: &'a [u8], prefix: &[u8]) -> Option<&'a [u8]> {
    let (start, rest) = text.split_at_checked(prefix.len())?;
    are_bytes_equal(start, prefix).then_some(rest)
}

/// Returns the longest prefix of `left` that is also a prefix of `right`.
#[inline]
pub fn find_common_prefix<'a>(left: &'a [u8], right: &[u8]) -> &'a [u8] {
    let length = left.iter().zip(right).take_while(|(left_byte, right_byte)| left_byte == right_byte).count();
    &left[..length]
}

/// Returns the index of the first `"` in `text` that no backslash escapes.
#[inline(always)]
pub fn find_closing_quote(text: &[u8]) -> Option<usize> {
    let mut offset = 0;
    loop {
        let index = offset + memchr::memchr2(b'"', b'\\', text.get(offset..)?)?;
        if text[index] == b'"' {
            return Some(index);
        }
        offset = index + 2;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn decimals_match_std() {
        for length in 0..=20 {
            let digits = &b"99078563412908765432"[..length];
            let replacements = (0..length).flat_map(|index| (0..=u8::MAX).map(move |byte| (index, byte)));
            let texts = replacements.map(|(index, byte)| [&digits[..index], &[byte], &digits[index + 1..]].concat());
            for text in texts.chain([digits.to_vec()]) {
                let is_decimal = length > 0 && text.iter().all(u8::is_ascii_digit);
                assert_eq!(super::is_decimal(&text), is_decimal, "{text:?}");
                let expected = (is_decimal && length <= 18).then(|| str::from_utf8(&text).unwrap().parse().unwrap());
                assert_eq!(super::parse_decimal(&text), expected, "{text:?}");
            }
        }
    }

    #[test]
    fn results_match_memchr_and_std() {
        use rand::prelude::*;

        let alphabet = b"/%.$0&\0\x01\x80\xAF\xFFa";
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..20_000 {
            let length = rng.random_range(0..40);
            let text: Vec<u8> = (0..length).map(|_| *alphabet.choose(&mut rng).unwrap()).collect();
            assert_eq!(super::find_first_byte(*b"/%", &text), memchr::memchr2(b'/', b'%', &text), "{text:?}");
            assert_eq!(super::find_first_byte([0], &text), memchr::memchr(0, &text), "{text:?}");
            assert_eq!(super::read_first_word(&text).to_le_bytes(), [&text[..], &[0; 8]].concat()[..8], "{text:?}");

            let mut prefix = text[..rng.random_range(0..=length)].to_vec();
            if rng.random_bool(0.5)
                && let Some(byte) = prefix.choose_mut(&mut rng)
            {
                *byte = b'a';
            }
            assert_eq!(super::strip_prefix_bytes(&text, &prefix), text.strip_prefix(&prefix[..]), "{text:?}");
        }
    }
}
