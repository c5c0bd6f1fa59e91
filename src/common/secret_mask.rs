//! Masks the segments of a URL path or a Redis key that can be a credential or identify a person.

use std::borrow::Cow;

use bstr::ByteSlice;

use super::byte_search::find_first_byte;

/// Replaces an entire segment.
pub const MASK: &str = "{masked}";
/// The length from which random text is a token wherever it appears.
const MIN_TOKEN_LENGTH: usize = 16;
/// The length from which any code is a token after a word such as `reset`.
const MIN_CODE_LENGTH: usize = 6;
/// A number with this many digits is too long to be an id.
const MIN_NUMERIC_TOKEN_LENGTH: usize = 21;
/// Words and slugs change between digits, lowercase and uppercase, or have a third consecutive consonant, less often
/// than once in this many characters.
const MAX_RANDOM_RUN_LENGTH: usize = 4;
/// Compound words have many consonants too, but seldom this many of `j`, `q` and `x`.
const MIN_RARE_LETTER_COUNT: usize = 2;
/// Limits the cost of a segment such as `%252525…`.
const MAX_ENCODING_DEPTH: usize = 8;

#[inline]
pub fn mask_path(path: &[u8]) -> Cow<'_, [u8]> {
    if can_contain_secret(path) { mask_segments(path) } else { Cow::Borrowed(path) }
}

/// Excludes most paths without classifying their segments.
#[inline(always)]
fn can_contain_secret(path: &[u8]) -> bool {
    // A Redis key has other separators.
    if !path.starts_with(b"/") {
        return !path.is_empty();
    }
    let mut start = 1;
    // The words before this offset are not sensitive.
    let mut checked_length = 1;
    loop {
        let rest = &path[start..];
        let length = find_first_byte(*b"/@%=", rest).unwrap_or(rest.len());
        if length >= MIN_CODE_LENGTH {
            if length >= MIN_TOKEN_LENGTH || contains_sensitive_word(&path[checked_length..start]) {
                return true;
            }
            checked_length = start;
        }
        match rest.get(length) {
            Some(b'/') => start += length + 1,
            other => return other.is_some(),
        }
    }
}

#[inline(never)]
fn mask_segments(path: &[u8]) -> Cow<'_, [u8]> {
    let is_url = path.starts_with(b"/");
    let is_separator = |byte: &u8| *byte == b'/' || (!is_url && b": ".contains(byte));
    let mut output = Vec::new();
    let mut copied_length = 0;
    let mut offset = 0;
    let mut has_sensitive_word = false;
    for segment in path.split(is_separator) {
        let end = offset + segment.len();
        if is_secret(segment) || (has_sensitive_word && is_code(segment)) {
            output.extend_from_slice(&path[copied_length..offset]);
            output.extend_from_slice(MASK.as_bytes());
            copied_length = end;
        }
        // A space starts another key.
        has_sensitive_word = path.get(end) != Some(&b' ') && (has_sensitive_word || contains_sensitive_word(segment));
        offset = end + 1;
    }
    if output.is_empty() {
        return Cow::Borrowed(path);
    }
    output.extend_from_slice(&path[copied_length..]);
    Cow::Owned(output)
}

/// Redirects and proxies encode a URL again, so `@` can be `%40` or `%2540`.
fn decode_repeatedly(segment: &[u8]) -> Cow<'_, [u8]> {
    let mut text = Cow::Borrowed(segment);
    for _ in 0..MAX_ENCODING_DEPTH {
        let Cow::Owned(decoded) = Cow::<[u8]>::from(percent_encoding::percent_decode(&text)) else { break };
        text = Cow::Owned(decoded);
    }
    text
}

fn is_secret(segment: &[u8]) -> bool {
    let segment = decode_repeatedly(segment);
    let has_credential_parameter = segment.rsplit_once_str("=").is_some_and(|(names, value)| {
        !value.is_empty() && (contains_sensitive_word(names) || names.to_ascii_lowercase().contains_str("sess"))
    });
    let is_token_byte = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_".contains(byte);
    has_credential_parameter || is_email_address(&segment) || segment.split(|byte| !is_token_byte(byte)).any(is_token)
}

/// Excludes `logo@2x.png` and `react@18.2.0`.
fn is_email_address(text: &[u8]) -> bool {
    let Some((local_part, domain)) = text.split_once_str("@") else { return false };
    let is_pixel_density = matches!(domain, [b'0'..=b'9', b'x', b'.', ..]);
    let has_top_level_domain = domain.array_windows().any(|[dot, letter]| *dot == b'.' && letter.is_ascii_alphabetic());
    !local_part.is_empty() && has_top_level_domain && !is_pixel_density
}

/// `text` consists of letters, digits, `-` and `_`. A UUID is an id, unless a sensitive word precedes it.
fn is_token(text: &[u8]) -> bool {
    if text.len() < MIN_TOKEN_LENGTH {
        return false;
    }
    if text.len() == uuid::fmt::Hyphenated::LENGTH && uuid::Uuid::try_parse_ascii(text).is_ok() {
        return false;
    }
    count_class_changes(text) * MAX_RANDOM_RUN_LENGTH >= text.len()
        || text.split(|byte| b"-_".contains(byte)).any(is_long_code)
}

/// `word` consists of letters and digits.
fn is_long_code(word: &[u8]) -> bool {
    let digit_count = word.iter().filter(|byte| byte.is_ascii_digit()).count();
    if digit_count == word.len() {
        return word.len() >= MIN_NUMERIC_TOKEN_LENGTH;
    }
    let is_hexadecimal = word.iter().all(u8::is_ascii_hexdigit);
    word.len() >= MIN_TOKEN_LENGTH && (digit_count > 1 || is_hexadecimal || has_random_letters(word))
}

fn has_random_letters(word: &[u8]) -> bool {
    let is_consonant = |byte: &u8| byte.is_ascii_alphabetic() && !b"aeiouyAEIOUY".contains(byte);
    let is_cluster = |letters: &&[u8; 3]| letters.iter().all(is_consonant) && count_class_changes(*letters) == 0;
    let irregularity_count = count_class_changes(word) + word.array_windows().filter(is_cluster).count();
    let rare_letter_count = word.iter().filter(|byte| b"jqxJQX".contains(byte)).count();
    irregularity_count * MAX_RANDOM_RUN_LENGTH >= word.len() && rare_letter_count >= MIN_RARE_LETTER_COUNT
}

/// A capital that starts a word is no sign of randomness, so a change to lowercase does not count.
fn count_class_changes(text: &[u8]) -> usize {
    let is_class_change = |[left, right]: &&[u8; 2]| {
        let are_alphanumeric = left.is_ascii_alphanumeric() && right.is_ascii_alphanumeric();
        (are_alphanumeric && left.is_ascii_digit() != right.is_ascii_digit())
            || (left.is_ascii_lowercase() && right.is_ascii_uppercase())
    };
    text.array_windows().filter(is_class_change).count()
}

/// Returns whether `segment` can be a secret where one is expected: anything but a short name or a list of words.
fn is_code(segment: &[u8]) -> bool {
    let is_long_word = |word: &[u8]| word.len() >= MIN_TOKEN_LENGTH;
    let has_digit_or_capital = segment.iter().skip(1).any(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase());
    let is_placeholder = segment.starts_with(b"{");
    (segment.len() >= MIN_CODE_LENGTH && has_digit_or_capital && !is_placeholder)
        || segment.split(|byte| !byte.is_ascii_alphanumeric()).any(is_long_word)
}

#[inline]
fn contains_sensitive_word(segment: &[u8]) -> bool {
    segment.split(|byte| !byte.is_ascii_alphabetic()).any(|word| {
        // Compares the first four letters in one step, in either case.
        let Some(prefix) = word.first_chunk::<4>() else { return matches!(word, b"key" | b"otp" | b"sid") };
        let stem: &[u8] = match &prefix.map(|letter| letter | 0x20) {
            b"acti" => b"activat",
            b"apik" => b"apikey",
            b"auth" | b"oaut" => {
                return !word.eq_ignore_ascii_case(b"author") && !word.eq_ignore_ascii_case(b"authors");
            }
            b"conf" => b"confirm",
            b"invi" => b"invit",
            b"logi" => b"login",
            b"magi" => b"magic",
            b"pass" => b"passw",
            b"reco" => b"recover",
            b"rese" => b"reset",
            b"secr" => b"secret",
            b"sess" if word.len() == prefix.len() => return true,
            b"sess" => b"session",
            b"shar" => b"share",
            b"toke" => b"token",
            b"unsu" => b"unsubscribe",
            b"veri" => b"verif",
            b"webh" => b"webhook",
            _ => return false,
        };
        word.get(..stem.len()).is_some_and(|start| start.eq_ignore_ascii_case(stem))
    })
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    fn mask_text(path: &str) -> String {
        mask_path(path.as_bytes()).to_str().unwrap().replace(MASK, "*")
    }

    #[test]
    fn secrets_are_masked() {
        let cases = [
            ("/reset/a1b2c3", "/reset/*"),
            ("/password-reset/MQ/c4x7ke-9f86d081/", "/password-reset/MQ/*/"),
            ("/verify/67e55044-10b1-426f-9247-bb680e5fe0c8", "/verify/*"),
            ("/d/9f86d081884c7d659a2feaa0c55ad015/file.pdf", "/d/*/file.pdf"),
            ("/t/eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.abc", "/t/*"),
            ("/u/jo@example.com/orders", "/u/*/orders"),
            ("/u/jo%40example.com", "/u/*"),
            ("/u/bob%2540example.com", "/u/*"),
            ("/u/bob%252540example%25252Ecom/orders", "/u/*/orders"),
            ("/cb%2523access_token%253Dabc", "/*"),
            ("/shop;jsessionid=1A2B/cart", "/*/cart"),
            ("sess:abc123xy", "sess:*"),
            ("session:ab12cd34 product:123456", "session:* product:123456"),
        ];
        for (path, expected) in cases {
            assert_eq!(mask_text(path), expected);
        }
    }

    #[test]
    fn ids_and_names_are_unchanged() {
        let paths = [
            "/product/1234567890123456789",
            "/order/67e55044-10b1-426f-9247-bb680e5fe0c8",
            "/p/apple-iphone-15-pro-max-256gb",
            "/wiki/List_Of_Sovereign_States",
            "/api/GetUserAccountDetailsById",
            "/api/searchProductsByText",
            "/wiki/Rechtsschutzversicherung",
            "/pl/Szczebrzeszynski",
            "/moebel/sessel/123456",
            "/blog/strengths-and-lengths-of-html-strings",
            "/static/logo@2x.png",
            "/static/app.35.js",
            "/authors/1234567",
            "/auth/callback",
            "/tag/caf%C3%A9",
            "/tag/caf%25C3%25A9",
            "",
        ];
        for path in paths {
            assert_eq!(mask_text(path), path);
        }
    }

    #[test]
    fn random_tokens_are_masked_without_sensitive_word() {
        let mut rng = StdRng::seed_from_u64(1);
        let letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
        let base62 = format!("{letters}0123456789");
        let base64 = format!("{base62}-_");
        let cases = [
            (&*base62, 32, 999),
            (&base62, 16, 950),
            (&base64, 43, 990),
            (letters, 32, 930),
            (&letters[..26], 32, 780),
        ];
        for (alphabet, length, min_masked_count) in cases {
            let mut generate_token =
                || String::from_iter((0..length).filter_map(|_| alphabet.chars().choose(&mut rng)));
            let masked_count = (0..1000).filter(|_| mask_text(&format!("/x/{}", generate_token())) == "/x/*").count();
            assert!(masked_count >= min_masked_count, "{masked_count} tokens of {length} from {alphabet}");
        }
    }
}
