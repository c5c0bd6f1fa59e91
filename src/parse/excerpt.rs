//! Formats a rejected line for display: truncated, without control characters, and with possible secrets masked.

use std::sync::LazyLock;

use bstr::ByteSlice;
use chrono_tz::Tz;
use regex::{Captures, Regex};

use super::text_search::HTTP_METHODS;
use crate::common::secret_mask::{MASK, mask_path};
use crate::common::terminal::is_terminal_control;

const MAX_EXCERPT_CHARS: usize = 160;
/// Bounds the time that masking takes.
const MAX_INPUT_BYTES: usize = 4096;

/// Text has at most this share of control characters and NULs.
const MAX_CONTROL_PERCENT: usize = 5;

/// A word, or a path without its query.
static WORD: LazyLock<Regex> = LazyLock::new(|| compile_text_regex(r#"[^\s"',?|=&]+"#));

/// A value between separators, and the text that makes it a field's name.
static VALUE: LazyLock<Regex> =
    LazyLock::new(|| compile_text_regex(r#"(?<value>[^\s"',;|=&{}\\]+)(?<name_suffix>=|\\?"\s*:)?"#));
/// The values that show a line's layout: times, numbers with their units, paths, URLs, methods and protocols.
static LAYOUT_VALUE: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = format!(
        r"(?x)^(?: [[:^alpha:]&&[:ascii:]] | … | {HTTP_METHODS} | HTTP | [AP]M | m?s )*$
        | ^\[? (?: [0-9]{{1,4}}[-/.]\w+[-/.][0-9] | [0-9]{{1,2}}:[0-9]{{2}} | (?:UTC|GMT|[A-Z]{{2,3}}T)\b )
        | ^/ | ://"
    );
    compile_text_regex(&pattern)
});
/// Excludes padded base64, which also precedes a `=`.
static FIELD_NAME: LazyLock<Regex> = LazyLock::new(|| compile_text_regex(r"^(?:[^0-9]*|[^A-Z]*)$"));
/// A number or a path. Text without either is a header or a message.
static RECORD_MARKER: LazyLock<Regex> = LazyLock::new(|| compile_text_regex(r"(?:^|\W)[0-9/]"));

struct Mask {
    regex: Regex,
    replacement: &'static str,
}

impl Mask {
    fn new(pattern: &str, replacement: &'static str) -> Mask {
        Mask { regex: compile_text_regex(pattern), replacement }
    }
}

static MASKS: LazyLock<Vec<Mask>> = LazyLock::new(|| {
    vec![
        // The arguments of a Redis command.
        Mask::new(r#"^(.*\d \[\d+ .*?\] \\?"[^"]*" ).*"#, "$1…"),
        // Everything after a name that suggests a credential.
        Mask::new(r#"(?i)((?:pass|pwd|secret|token|auth|cookie|session|key|bearer)[\w-]*\\?"?\s*[: ]\s*).*"#, "$1…"),
        // The client, the identity and the user of a common log line, even if it is cut after its bracket.
        Mask::new(r#"^[^\[{"]+ (\[(?:\d\d?/|\d*$))"#, "… $1"),
        Mask::new(r#"(^|[\s"])[^\s"]+ - [^\s"\[]+( \[|$)"#, "$1…$2"),
        // A JSON member that names a person or a client.
        Mask::new(r#"(?i)((?:user|login|mail|client|remote|name)[\w-]*\\?"\s*:\s*\\?")[^"]*"#, "$1…"),
        // An IPv4 address, and an IPv6 address in its full and compressed forms.
        Mask::new(r"(?-u:\b)[0-9]{1,3}(?:\.[0-9]{1,3}){3}(?-u:\b)", "…"),
        Mask::new(r"(?:[[:xdigit:]]{1,4}:){7}[[:xdigit:]]{1,4}|[[:xdigit:]:]*:[[:xdigit:]]{1,4}::[[:xdigit:]:]*", "…"),
        Mask::new(r"(?-u:\b)[[:xdigit:]]{4}::[[:xdigit:]:]*[0-9a-f](?-u:\b)(\s|$)", "…$1"),
        // Credentials in a URL.
        Mask::new(r"://[^/\s]*@", "://…@"),
        // The value of a `name=value` pair.
        Mask::new(r#"(=|%3[dD]|\\u003[dD])(?:[^&"]*?( HTTP/)|"[^"]*"|[^&"]*)"#, "$1…$2"),
        // A query string without a name.
        Mask::new(r#"\?[^&\s"=]+(["\s]|$)"#, "?…$1"),
        // An e-mail address.
        Mask::new(r"[\w.+-]+(@|%40)[\w-]+\.[\w.-]+", "…@…"),
    ]
});

/// Invalid UTF-8 alone does not count, because it can be text in another encoding.
pub fn is_binary(bytes: &[u8]) -> bool {
    let bytes = &bytes[..bytes.len().min(MAX_INPUT_BYTES)];
    let is_control = |byte: &&u8| byte.is_ascii_control() && !byte.is_ascii_whitespace() && **byte != 0x1B;
    100 * bytes.iter().filter(is_control).count() > MAX_CONTROL_PERCENT * bytes.len()
}

/// Any column of a record can hold a user or a password, so only names and the values that show the layout remain.
pub fn format_excerpt(line: &[u8]) -> String {
    if is_binary(line) {
        return "(binary data)".into();
    }
    let text = decode_prefix(line);
    let is_record = RECORD_MARKER.is_match(&text);
    let mask_value = |groups: &Captures| {
        let value = &groups["value"];
        let is_name = groups.name("name_suffix").is_some() && FIELD_NAME.is_match(value);
        let is_shown = !is_record || is_name || LAYOUT_VALUE.is_match(value) || is_calendar_word(value);
        if is_shown { groups[0].to_owned() } else { "…".into() }
    };
    truncate_printable(&VALUE.replace_all(&mask_known_secrets(text), mask_value))
}

fn is_calendar_word(value: &str) -> bool {
    let word = value.trim_matches(['[', ']']);
    word.parse::<chrono::Month>().is_ok() || word.parse::<chrono::Weekday>().is_ok() || word.parse::<Tz>().is_ok()
}

/// Formats the name of a column or a member. In a table without a header, it can be a value.
pub fn format_field_name(name: &str) -> String {
    truncate_printable(&mask_known_secrets(decode_prefix(name.as_bytes())))
}

fn compile_text_regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a valid regex")
}

fn decode_prefix(bytes: &[u8]) -> String {
    bytes[..bytes.len().min(MAX_INPUT_BYTES)].to_str_lossy().into_owned()
}

fn mask_known_secrets(mut text: String) -> String {
    for mask in MASKS.iter() {
        text = mask.regex.replace_all(&text, mask.replacement).into_owned();
    }
    WORD.replace_all(&text, |word: &Captures| mask_path(word[0].as_bytes()).to_str_lossy().replace(MASK, "…")).into()
}

fn truncate_printable(text: &str) -> String {
    let is_unprintable = |character| is_terminal_control(character) || character == char::REPLACEMENT_CHARACTER;
    let mut characters = text.chars().map(|character| if is_unprintable(character) { '·' } else { character });
    let mut output: String = characters.by_ref().take(MAX_EXCERPT_CHARS).collect();
    if characters.next().is_some() {
        output.push('…');
    }
    output
}
