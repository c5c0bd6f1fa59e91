//! Converts a record's raw fields to an event: parses the timestamp and numbers, and decodes the text.

use std::borrow::Cow;

use encoding_rs::Encoding;

use super::conventions::UrlEncoding;
use super::escaping::{BlockContent, Escaping};
use super::field_mapping::{FieldIndex, RawFields, count_extra_fields};
use super::formats::monitor;
use super::numbers::{parse_duration_ms, parse_integer};
use super::rejection::{MALFORMED, NonEvent, RejectionReason};
use super::request::{RawRequest, TargetPolicy, restore_url_encoding, split_request_line, strip_port};
use super::timestamp::TimestampParser;
use crate::common::event::{Event, Text};
use crate::common::time::{DAY, Interval, Timestamp};
use crate::config::Job;

/// A timestamp further in the future is rejected.
const MAX_CLOCK_SKEW: Interval = DAY;

#[derive(Clone)]
pub struct EventBuilder {
    pub timestamp_parser: TimestampParser,
    /// The encoding of bytes that were escaped in the log, and therefore not transcoded with their block.
    encoding: Option<&'static Encoding>,
    /// In the order of `Job::fields`.
    extra_field_policies: Vec<InvalidUtf8Policy>,
    extra_field_count: usize,
    target_policy: TargetPolicy,
    /// A cached `now + MAX_CLOCK_SKEW`, refreshed when a timestamp exceeds it.
    max_timestamp: Timestamp,
    /// Whether `logs.time` names both a date column and a time column.
    has_configured_date_column: bool,
    date_time_buffer: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum InvalidUtf8Policy {
    PercentEncode,
    /// For a field that a cache reads, where an altered value would be a wrong id.
    Reject,
}

impl EventBuilder {
    pub fn new(job: &Job, timestamp_parser: TimestampParser) -> EventBuilder {
        let select_policy = |name: &String| {
            let mut cache_fields = job.caches.iter().flat_map(|cache| cache.fields.values());
            let is_routed = cache_fields.any(|field| field.source_field.eq_ignore_ascii_case(name));
            if is_routed { InvalidUtf8Policy::Reject } else { InvalidUtf8Policy::PercentEncode }
        };
        EventBuilder {
            timestamp_parser,
            encoding: job.logs.encoding,
            extra_field_policies: job.extra_fields.iter().map(select_policy).collect(),
            extra_field_count: count_extra_fields(job),
            target_policy: if job.logs.keeps_whole_paths() {
                TargetPolicy::KeepAll
            } else {
                TargetPolicy::StripCredentials
            },
            max_timestamp: Timestamp::EPOCH,
            has_configured_date_column: job.logs.time_fields.len() == 2,
            date_time_buffer: Vec::new(),
        }
    }

    pub fn create_raw_fields<'a>(&self) -> RawFields<'a> {
        RawFields::new(self.extra_field_count)
    }

    /// Overwrites `event`, so that its allocations are reused. `content` describes the record's block.
    #[inline(always)]
    pub fn build_event<'a>(
        &mut self,
        fields: &RawFields<'a>,
        escaping: Escaping,
        content: BlockContent,
        event: &mut Event<'a>,
    ) -> Result<(), NonEvent> {
        let get_field = |field| escaping.trim_field(fields.get_standard_field(field));
        let timestamp = self.parse_timestamp(get_field(FieldIndex::DATE), get_field(FieldIndex::TIME), escaping);
        event.timestamp = timestamp.map_err(NonEvent::Rejected)?;
        event.status = parse_integer(get_field(FieldIndex::STATUS)).and_then(|status| u16::try_from(status).ok());
        event.bytes = parse_integer(get_field(FieldIndex::BYTES));
        event.duration_ms = parse_duration_ms(get_field(FieldIndex::DURATION), fields.conventions.duration_unit);

        let request = extract_request(fields, escaping, event.status, self.target_policy)?;
        let set_column = |column: &mut Text<'a>, raw: &'a [u8]| {
            if content == BlockContent::Plain || raw.is_empty() {
                *column = Cow::Borrowed(raw);
            } else {
                *column = self.decode_lossy(raw, escaping);
            }
        };
        set_column(&mut event.method, request.method);
        set_column(&mut event.host, strip_port(request.host));
        if event.host.iter().any(u8::is_ascii_uppercase) {
            event.host.to_mut().make_ascii_lowercase();
        }
        if escaping == Escaping::RedisArguments {
            let keys = monitor::build_key_list(request.method, request.target, |key| {
                self.decode_lossy(key, Escaping::Backslash)
            });
            event.path = keys.into();
        } else {
            set_column(&mut event.path, request.target);
        }
        set_column(&mut event.query, request.query);
        if fields.conventions.url_encoding != UrlEncoding::AsSent {
            restore_url_encoding(event, fields.conventions.url_encoding);
        }

        event.fields.clear();
        for (raw, &policy) in fields.extra.iter().zip(&self.extra_field_policies) {
            let raw = escaping.trim_field(raw);
            let text = match content {
                BlockContent::Plain => Some(Cow::Borrowed(raw)),
                BlockContent::NeedsDecoding => self.decode_text(raw, escaping, policy),
            };
            event.fields.push(text.ok_or(NonEvent::Rejected(RejectionReason::BadEncoding))?);
        }
        Ok(())
    }

    #[inline(always)]
    fn parse_timestamp(&mut self, date: &[u8], time: &[u8], escaping: Escaping) -> Result<Timestamp, RejectionReason> {
        let parser = &mut self.timestamp_parser;
        let is_time_complete = date.is_empty() || (!self.has_configured_date_column && can_include_date(time));
        let timestamp = if is_time_complete {
            parser.parse_timestamp(time).or_else(|| parser.parse_timestamp(&escaping.unescape_field(time)))
        } else {
            self.date_time_buffer.clear();
            // A spreadsheet exports a date with a time of midnight.
            self.date_time_buffer.extend_from_slice(date.strip_suffix(b" 00:00:00").unwrap_or(date));
            self.date_time_buffer.push(b' ');
            self.date_time_buffer.extend_from_slice(time);
            parser.parse_timestamp(&self.date_time_buffer)
        };
        let timestamp = timestamp.ok_or(RejectionReason::BadTime)?;
        if timestamp > self.max_timestamp {
            self.max_timestamp = Timestamp::now() + MAX_CLOCK_SKEW;
        }
        if timestamp > self.max_timestamp { Err(RejectionReason::InTheFuture) } else { Ok(timestamp) }
    }

    #[inline]
    fn decode_lossy<'a>(&self, raw: &'a [u8], escaping: Escaping) -> Text<'a> {
        self.decode_text(raw, escaping, InvalidUtf8Policy::PercentEncode).unwrap_or_default()
    }

    /// Unescapes `raw` and converts it to UTF-8. Returns `None` if `policy` rejects it.
    fn decode_text<'a>(&self, raw: &'a [u8], escaping: Escaping, policy: InvalidUtf8Policy) -> Option<Text<'a>> {
        let text = escaping.unescape_field(raw);
        if text.is_ascii() || bstr::ByteSlice::is_utf8(&*text) {
            return Some(text);
        }
        if let Some(encoding) = self.encoding {
            let (decoded, _) = encoding.decode_without_bom_handling(&text);
            return Some(decoded.into_owned().into_bytes().into());
        }
        match policy {
            InvalidUtf8Policy::PercentEncode => Some(percent_encode_invalid_utf8(&text).into()),
            InvalidUtf8Policy::Reject => None,
        }
    }
}

/// The request line takes precedence over separate fields, and so do a host and a query inside the target.
#[inline(always)]
fn extract_request<'a>(
    fields: &RawFields<'a>,
    escaping: Escaping,
    status: Option<u16>,
    target_policy: TargetPolicy,
) -> Result<RawRequest<'a>, NonEvent> {
    let get_field = |field| escaping.trim_field(fields.get_standard_field(field));
    let query = get_field(FieldIndex::QUERY);
    let mut request = RawRequest {
        method: get_field(FieldIndex::METHOD),
        host: get_field(FieldIndex::HOST),
        target: get_field(FieldIndex::TARGET),
        query: query.strip_prefix(b"?").unwrap_or(query),
    };
    if let line @ [first_byte, ..] = get_field(FieldIndex::REQUEST) {
        match split_request_line(line) {
            Some(request_line) => {
                request.method = request_line.method;
                request.target = request_line.target;
            }
            None if !request.target.is_empty() => {}
            None if *first_byte == b'/' => request.target = line,
            // The server responded to an invalid request line, so this is an event without a path.
            None if status.is_some() => {}
            None => return Err(MALFORMED),
        }
    }
    if escaping != Escaping::RedisArguments && fields.conventions.url_encoding != UrlEncoding::DecodedPath {
        request.split_target(target_policy);
    }
    Ok(request)
}

/// Returns false if `time` is empty or starts with `H:` or `HH:`.
#[inline(always)]
fn can_include_date(time: &[u8]) -> bool {
    !time.is_empty() && !time.iter().take("HH:".len()).any(|&byte| byte == b':')
}

fn percent_encode_invalid_utf8(text: &[u8]) -> Vec<u8> {
    let mut output = Vec::with_capacity(text.len());
    for chunk in text.utf8_chunks() {
        output.extend_from_slice(chunk.valid().as_bytes());
        for &byte in chunk.invalid() {
            output.extend_from_slice(percent_encoding::percent_encode_byte(byte).as_bytes());
        }
    }
    output
}
