//! The last resort: any line that has a method followed by a path. The timestamp and the status are searched for.

use std::ops::Range;
use std::sync::LazyLock;

use bstr::ByteSlice;
use foldhash::HashMap;
use regex::bytes::{CaptureLocations, Regex};

use super::RecordSplitter;
use crate::common::byte_search::{find_closing_quote, find_first_byte};
use crate::parse::escaping::Escaping;
use crate::parse::field_mapping::{FieldIndex, RawFields};
use crate::parse::rejection::{MALFORMED, NonEvent};
use crate::parse::request::split_request_line;
use crate::parse::text_search::{HTTP_METHODS, compile_regex, find_timestamp, is_error_log_line, is_known_status};

const WORD_SEPARATORS: [u8; 3] = *b" \t|";
/// The status must be within this many words of the request.
const MAX_STATUS_DISTANCE: usize = 16;
const MAX_SAMPLE_REQUEST_COUNT: usize = 500;
/// The status position must hold a status in this share of the requests. Some servers log each request twice.
const MIN_STATUS_PERCENT: usize = 40;

/// A method, an optional scheme and host, and the start of a path or a URL. [`RequestGroup`] names its groups.
static REQUEST_START: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(&format!(
        r#"(?x-u)\b({HTTP_METHODS})(")?[\ \t|]+
        (?:https?[\ \t]+)?(?:([\w-]+(?:\.[\w-]+)+)(?::\d+)?[\ \t]+)?
        (["'])?(/|https?://)"#
    ))
});

enum RequestGroup {
    Method = 1,
    MethodQuote,
    Host,
    TargetQuote,
    Target,
}

#[derive(Clone)]
pub struct TextFormat {
    /// `None` if the log has no statuses.
    status_position: Option<WordPosition>,
    request_matcher: RequestMatcher,
}

/// Each thread has its own, so that a match neither allocates nor contends for the regex's cache.
#[derive(Clone)]
struct RequestMatcher {
    regex: Regex,
    groups: CaptureLocations,
}

/// The number of words between a word and the request. The order is that of preference.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum WordPosition {
    After(usize),
    Before(usize),
}

/// A line, split around its request.
struct RequestSections<'a> {
    before: &'a [u8],
    method: &'a [u8],
    host: &'a [u8],
    target: &'a [u8],
    after: &'a [u8],
}

impl TextFormat {
    /// Selects the position that most often holds a status, since a size or a duration can resemble one.
    pub fn from_sample(sample: &[u8]) -> TextFormat {
        let mut status_counts = HashMap::<WordPosition, usize>::default();
        let mut request_count = 0;
        let mut request_matcher =
            RequestMatcher { regex: REQUEST_START.clone(), groups: REQUEST_START.capture_locations() };
        let requests = sample.lines().filter_map(|line| split_around_request(&mut request_matcher, line).ok());
        for request in requests.take(MAX_SAMPLE_REQUEST_COUNT) {
            request_count += 1;
            for (position, _) in request.list_words().filter(|(_, word)| is_known_status(word)) {
                *status_counts.entry(position).or_default() += 1;
            }
        }
        let frequent = status_counts.into_iter().filter(|(_, count)| 100 * count >= MIN_STATUS_PERCENT * request_count);
        let best = frequent.min_by_key(|&(position, count)| (std::cmp::Reverse(count), position));
        TextFormat { status_position: best.map(|(position, _)| position), request_matcher }
    }
}

impl RecordSplitter for TextFormat {
    fn get_escaping(&self) -> Escaping {
        Escaping::Backslash
    }

    fn split_record<'a>(&mut self, line: &'a [u8], fields: &mut RawFields<'a>) -> Result<(), NonEvent> {
        let request = split_around_request(&mut self.request_matcher, line)?;
        match self.status_position {
            // In a log that has statuses, a line without one only mentions a request.
            Some(position) => {
                let status = request.find_status(position).ok_or(NonEvent::Skipped)?;
                // ASP.NET also logs a request when it starts, with placeholders.
                if status.is_empty() && request.before.contains_str(" starting ") {
                    return Err(NonEvent::Skipped);
                }
                fields.set_field(FieldIndex::STATUS, status);
            }
            None if is_error_log_line(line) => return Err(NonEvent::Skipped),
            None => {}
        }
        fields.set_field(FieldIndex::TIME, request.find_timestamp().unwrap_or_default());
        fields.set_field(FieldIndex::METHOD, request.method);
        fields.set_field(FieldIndex::HOST, request.host);
        fields.set_field(FieldIndex::TARGET, request.target);
        Ok(())
    }
}

impl<'a> RequestSections<'a> {
    /// Yields the words near the request, without any label or punctuation around a number.
    fn list_words(&self) -> impl Iterator<Item = (WordPosition, &'a [u8])> {
        let after = split_words(self.after).take(MAX_STATUS_DISTANCE).enumerate();
        let before: Vec<_> = split_words(self.before).collect();
        let before = before.into_iter().rev().take(MAX_STATUS_DISTANCE).enumerate();
        let after = after.map(|(index, word)| (WordPosition::After(index), word));
        let before = before.map(|(index, word)| (WordPosition::Before(index), word));
        after.chain(before).map(|(position, word)| (position, strip_label(word)))
    }

    /// Returns empty text if the expected position has a placeholder, as it does when no response was sent.
    fn find_status(&self, expected_position: WordPosition) -> Option<&'a [u8]> {
        let word = match expected_position {
            WordPosition::After(index) => split_words(self.after).nth(index),
            WordPosition::Before(index) => split_words(self.before).collect::<Vec<_>>().into_iter().nth_back(index),
        };
        match word.map(strip_label) {
            Some(status @ [b'1'..=b'5', b'0'..=b'9', b'0'..=b'9']) => Some(status),
            Some(b"-" | b"0" | b"000") => Some(&[]),
            _ => self.list_words().map(|(_, word)| word).find(|word| is_known_status(word)),
        }
    }

    /// Prefers a timestamp with a UTC offset. Quoted text after the request can come from the client.
    fn find_timestamp(&self) -> Option<&'a [u8]> {
        let has_offset = |text: &&[u8]| matches!(text, [.., b' ', b'+' | b'-', _, _, _, _]);
        let leading = find_timestamp(self.before);
        if leading.as_ref().is_some_and(has_offset) {
            return leading;
        }
        let unquoted_end = self.after.find_byte(b'"').filter(|_| leading.is_some()).unwrap_or(self.after.len());
        let trailing = find_timestamp(&self.after[..unquoted_end]);
        trailing.filter(has_offset).or(leading).or(trailing)
    }
}

fn split_around_request<'a>(matcher: &mut RequestMatcher, line: &'a [u8]) -> Result<RequestSections<'a>, NonEvent> {
    if line.starts_with(b"{\"") || matcher.regex.captures_read(&mut matcher.groups, line).is_none() {
        return Err(NonEvent::Skipped);
    }
    let get_range = |group: RequestGroup| matcher.groups.get(group as usize).map_or(0..0, |(start, end)| start..end);
    let method: Range<usize> = get_range(RequestGroup::Method);
    let before = &line[..method.start];
    let rest = &line[get_range(RequestGroup::Target).start..];
    let is_quoted_request_line = before.ends_with(b"\"") && get_range(RequestGroup::MethodQuote).is_empty();
    let (target, after) = if let [quote] = line[get_range(RequestGroup::TargetQuote)] {
        let end = if quote == b'"' { find_closing_quote(rest) } else { rest.find_byte(quote) }.ok_or(MALFORMED)?;
        (&rest[..end], &rest[end + 1..])
    } else if is_quoted_request_line && let Some(request_line) = split_quoted_request_line(&line[method.start..])? {
        request_line
    } else {
        let is_bar_separated = line[method.end..line.len() - rest.len()].contains(&b'|');
        let terminators: &[u8] = if is_bar_separated { b" \t\"|" } else { b" \t\"" };
        let (target, after) = rest.split_at(rest.find_byteset(terminators).unwrap_or(rest.len()));
        // A quote here closes a message that contains the request.
        (target.strip_suffix(b",").unwrap_or(target), after.strip_prefix(b"\"").unwrap_or(after))
    };
    let before = before.strip_suffix(b"\"").unwrap_or(before);
    Ok(RequestSections { before, method: &line[method], host: &line[get_range(RequestGroup::Host)], target, after })
}

type TargetAndRest<'a> = (&'a [u8], &'a [u8]);

/// `text` follows an opening quote. Returns `None` unless the quoted text ends with an HTTP version.
fn split_quoted_request_line(text: &[u8]) -> Result<Option<TargetAndRest<'_>>, NonEvent> {
    let end = find_closing_quote(text).ok_or(MALFORMED)?;
    let quoted = &text[..end];
    let has_version = quoted.rsplit_str(" ").next().is_some_and(|word| word.starts_with(b"HTTP/"));
    let request_line = split_request_line(quoted).filter(|_| has_version);
    Ok(request_line.map(|request_line| (request_line.target, &text[end + 1..])))
}

/// A quoted string is one word.
fn split_words(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        text = &text[text.iter().position(|byte| !WORD_SEPARATORS.contains(byte))?..];
        let quoted_length = text.strip_prefix(b"\"").and_then(find_closing_quote).map(|end| end + 2);
        let length = quoted_length.or_else(|| find_first_byte(WORD_SEPARATORS, text)).unwrap_or(text.len());
        text.split_off(..length)
    })
}

/// Reduces words such as `TCP_MISS/200`, `status=200` and `(200)` to their number.
fn strip_label(word: &[u8]) -> &[u8] {
    let is_labeled = word.first().is_some_and(u8::is_ascii_alphabetic);
    let start = word.rfind_byteset(b"/=:").filter(|_| is_labeled).map_or(0, |index| index + 1);
    word[start..].trim_with(|character| "\"'()[],;:".contains(character))
}
