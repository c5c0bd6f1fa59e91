//! Finds timestamps, methods and statuses in text whose layout is unknown.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::utc_offset::list_zone_abbreviations;

/// A regex alternation.
pub const HTTP_METHODS: &str = "GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS";

pub static COLOR_CODE: LazyLock<Regex> = LazyLock::new(|| compile_regex(r"(?-u)\x1B\[[\d;]*m"));
static METHOD: LazyLock<Regex> = LazyLock::new(|| compile_regex(&format!(r"(?-u)(?:{HTTP_METHODS})\b")));

static ERROR_LOG_MARKER: LazyLock<Regex> =
    LazyLock::new(|| compile_regex(r#"(?-u)\[(?:\w+:)?(?:error|warn|crit|alert|emerg)\]|, request: ""#));

static TIMESTAMP: LazyLock<Regex> = LazyLock::new(|| {
    let zone_names = list_zone_abbreviations().collect::<Vec<_>>().join("|");
    let pattern = r"(?x-u)^\d{10,19}(?:\.\d+)?\b
        | \b(?: \d{4}[-/.]\d\d[-/.]\d\d | \d\d?[-/\ ][A-Z][a-z]{2}[-/\ ]\d{4} | \d\d?[-/.]\d\d?[-/.]\d{4}
              | [A-Z][a-z]{2}\ \d\d?,\ \d{4} )
          (?:[T:_\t\ ]|,\x20|\ -\x20) \d\d?:\d\d:\d\d(?:[.,]\d+)? (?:(?:\ |\xE2\x80\xAF)?(?i:[AP]M)\b)?
          (?: Z | \ ?(?:UTC|GMT)(?:\ [+-]\d\d:?\d\d|[+-]\d\d?(?::?\d\d)?)\b | \ (?:ZONE_NAMES)\b
            | \ ?[+-]\d\d:?\d\d\b | (?:[+-][01]|\ [+-]0)\d\b )?
        | \b[A-Z][a-z]{2}\ [\ \d]?\d\ \d\d:\d\d:\d\d(?:\.\d+)?(?:(?:\ (?:[A-Z]{2,4}[TCK]|[+-]\d+))?\ 20\d\d\b)?";
    compile_regex(&pattern.replace("ZONE_NAMES", &zone_names))
});

pub fn compile_regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a valid regex")
}

/// Ignores the letter case.
pub fn is_http_method(text: &[u8]) -> bool {
    HTTP_METHODS.split('|').any(|method| method.as_bytes().eq_ignore_ascii_case(text))
}

pub fn contains_method(text: &[u8]) -> bool {
    METHOD.is_match(text)
}

/// A web server's error log quotes requests that its access log also has.
pub fn is_error_log_line(line: &[u8]) -> bool {
    ERROR_LOG_MARKER.is_match(line)
}

pub fn find_timestamp(text: &[u8]) -> Option<&[u8]> {
    let found = TIMESTAMP.find(text)?;
    let is_followed_by_hyphen = text.get(found.end()) == Some(&b'-');
    match found.as_bytes() {
        // The suffix is a process id or the start of a name, as in `10:00:01-12-INFO` and `10:00:01 pm-worker`.
        [timestamp @ .., b'-', _, _] | [timestamp @ .., b' ', _, b'm'] if is_followed_by_hyphen => Some(timestamp),
        timestamp => Some(timestamp),
    }
}

/// Returns whether `text` is a status that servers send, as opposed to any other number of three digits.
pub fn is_known_status(text: &[u8]) -> bool {
    let status = str::from_utf8(text).ok().filter(|text| text.len() == 3).and_then(|text| text.parse::<u16>().ok());
    matches!(status, Some(101 | 200..=207 | 300..=308 | 400..=429 | 431 | 444 | 451 | 499..=504))
}
