//! Compares strings, and ignores the parts in which the expected one differs from its variants at other times.

/// In binary data, a time's first and last bytes can equal those of each variant by coincidence.
const BINARY_MARGIN_BYTES: usize = 2;

pub fn is_equal_outside_times(expected: &[u8], actual: &[u8], variants: &[&[u8]]) -> bool {
    if variants.iter().all(|variant| *variant == expected) {
        return expected == actual;
    }
    if str::from_utf8(expected).is_err() {
        return has_constant_affixes(expected, actual, variants, BINARY_MARGIN_BYTES);
    }
    let expected = split_tokens(expected);
    let actual = split_tokens(actual);
    let variants: Vec<_> = variants.iter().map(|variant| split_tokens(variant)).collect();
    if variants.iter().chain([&actual]).any(|tokens| tokens.len() != expected.len()) {
        return has_constant_affixes(&expected, &actual, &variants.iter().map(Vec::as_slice).collect::<Vec<_>>(), 0);
    }
    let is_time = |index: usize| variants.iter().any(|tokens| tokens[index] != expected[index]);
    (0..expected.len()).all(|index| actual[index] == expected[index] || is_time(index))
}

/// Splits text into runs of digits, runs of letters, and other single bytes.
fn split_tokens(text: &[u8]) -> Vec<&[u8]> {
    let is_same_token = |left: &u8, right: &u8| {
        (left.is_ascii_digit() && right.is_ascii_digit()) || (left.is_ascii_alphabetic() && right.is_ascii_alphabetic())
    };
    text.chunk_by(is_same_token).collect()
}

/// Whether `actual` has the prefix and the suffix that `expected` shares with all variants, each less `margin` items.
fn has_constant_affixes<T: PartialEq>(expected: &[T], actual: &[T], variants: &[&[T]], margin: usize) -> bool {
    let is_equal = |(left, right): &(&T, &T)| left == right;
    let measure_prefix = |other: &[T]| expected.iter().zip(other).take_while(is_equal).count();
    let measure_suffix = |other: &[T]| expected.iter().rev().zip(other.iter().rev()).take_while(is_equal).count();
    variants.iter().any(|variant| measure_prefix(variant) <= measure_prefix(actual) + margin)
        && variants.iter().any(|variant| measure_suffix(variant) <= measure_suffix(actual) + margin)
}
