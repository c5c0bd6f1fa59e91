//! The envelopes that have a fixed syntax, and so need no parameters.

use std::borrow::Cow;
use std::sync::LazyLock;

use bstr::{BString, ByteSlice};
use regex::bytes::Regex;

use super::{LineWriter, logfmt};
use crate::parse::line::{count_byte, trim_line};
use crate::parse::text_search::{COLOR_CODE, compile_regex, find_timestamp};

/// A transport must enclose more than half of this many lines.
const TRANSPORT_DETECTION_LINE_COUNT: usize = 20;
/// Another envelope must enclose one of this many lines.
const MAX_DETECTION_LINE_COUNT: usize = 1000;
/// Limits the backward search for a partial line, because one of the streams can be unused.
const MAX_LOOKBACK_BYTES: usize = 4096;
/// Docker splits a line into fragments of this length.
const DOCKER_FRAGMENT_BYTES: usize = 16 << 10;

/// An RFC 5424 or RFC 3164 header.
static SYSLOG_HEADER: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(
        r#"(?x-u)^(?:<\d+>)?(?:
        1(?:\ [^\ ]+){5}\ (?:-|(?:\[(?:[^\]\\]|\\.)*\])+)\x20
        | (?:[A-Z][a-z]{2}\ [\ \d]?\d\ \d\d:\d\d:\d\d(?:\.\d+)? | \d{4}-\d\d-\d\dT[\d:.+Z-]+)
          \ (?:[^\ "]+\ )?[^\ :\["]+(?:\[\d+\])?:\x20?)"#,
    )
});

/// A container's name, a timestamp and a process's name, each of which is optional.
static VIEWER_PREFIX: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(
        r"(?x-u)^(?:[\w.-]+\ +\|\x20 | \[pod/[^\]]+\]\x20)?
        (?:\d{4}-\d\d-\d\dT[\d:.+Z-]+\ (?:[\w.-]+\[[\w.-]+\]:\x20)?)?",
    )
});

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum LineEnvelope {
    Syslog,
    Docker,
    Cri,
    /// ANSI color codes anywhere in the line.
    Color,
    /// What `docker compose logs`, `kubectl logs` and `heroku logs` print before a line.
    ViewerPrefix,
    /// Any text before a JSON object that ends the line.
    JsonPrefix,
    /// `name=value` pairs or LTSV, which are converted to a JSON object.
    Logfmt,
}

/// Fragments of the two streams can be interleaved.
#[derive(Clone, Copy)]
enum Stream {
    Stdout,
    Stderr,
}

const STREAM_COUNT: usize = 2;

/// Part or all of one application line.
struct Fragment<'a> {
    text: Cow<'a, [u8]>,
    /// Contains the envelope's timestamp, or is empty.
    time_text: &'a [u8],
    stream: Stream,
    ends_line: bool,
}

impl<'a> Fragment<'a> {
    fn from_line(text: impl Into<Cow<'a, [u8]>>, time_text: &'a [u8]) -> Fragment<'a> {
        Fragment { text: text.into(), time_text, stream: Stream::Stdout, ends_line: true }
    }
}

impl LineEnvelope {
    /// Returns the envelope that is certain to be one, so that the lines need not be parsed with it in place.
    pub fn detect_transport(sample: &[u8]) -> Option<LineEnvelope> {
        let transports = [LineEnvelope::Docker, LineEnvelope::Cri, LineEnvelope::Syslog];
        transports.into_iter().find(|envelope| envelope.encloses_most_lines(sample))
    }

    pub fn encloses_most_lines(self, sample: &[u8]) -> bool {
        let lines: Vec<_> = iter_nonempty_lines(sample).take(TRANSPORT_DETECTION_LINE_COUNT).collect();
        let fragments: Vec<_> = lines.iter().filter_map(|line| self.parse_fragment(line)).collect();
        // Log shippers use Docker's member names for lines without a newline, which are not fragments.
        let is_plausible = |fragment: &Fragment| {
            self != LineEnvelope::Docker || fragment.ends_line || fragment.text.len() == DOCKER_FRAGMENT_BYTES
        };
        2 * fragments.len() > lines.len() && fragments.iter().any(is_plausible)
    }

    pub fn encloses_any_line(self, sample: &[u8]) -> bool {
        iter_nonempty_lines(sample).take(MAX_DETECTION_LINE_COUNT).any(|line| self.parse_fragment(line).is_some())
    }

    fn parse_fragment(self, line: &[u8]) -> Option<Fragment<'_>> {
        match self {
            LineEnvelope::Syslog => parse_syslog_fragment(line),
            LineEnvelope::Docker => parse_docker_fragment(line),
            LineEnvelope::Cri => parse_cri_fragment(line),
            LineEnvelope::Color => {
                line.contains(&0x1B).then(|| Fragment::from_line(COLOR_CODE.replace_all(line, &b""[..]), &[]))
            }
            LineEnvelope::ViewerPrefix => strip_viewer_prefix(line),
            LineEnvelope::JsonPrefix => strip_json_prefix(line),
            LineEnvelope::Logfmt => {
                let record = logfmt::convert_to_json(line)?;
                Some(Fragment::from_line(record.json, find_timestamp(record.prefix).unwrap_or_default()))
            }
        }
    }

    pub(super) fn find_last_record_end(self, lines: &[u8]) -> usize {
        let mut record_end = lines.len();
        if !matches!(self, LineEnvelope::Docker | LineEnvelope::Cri) {
            return record_end;
        }
        let mut offset = lines.len();
        // Whether each stream's last fragment before `record_end` is known to end a line.
        let mut is_complete = [false; STREAM_COUNT];
        for line in lines.lines_with_terminator().rev() {
            offset -= line.len();
            if let Some(fragment) = self.parse_fragment(line.trim_ascii_end()) {
                let stream_index = fragment.stream as usize;
                if fragment.ends_line {
                    is_complete[stream_index] = true;
                } else if !is_complete[stream_index] {
                    record_end = offset;
                    is_complete = [false; STREAM_COUNT];
                }
            }
            if is_complete == [true; STREAM_COUNT] || record_end - offset > MAX_LOOKBACK_BYTES {
                break;
            }
        }
        record_end
    }

    /// Each non-final fragment leaves a blank line. A line without the envelope is written unchanged.
    pub(super) fn unwrap_lines(self, block: &[u8], writer: &mut LineWriter) {
        let mut partial_lines: [Vec<u8>; STREAM_COUNT] = Default::default();
        let mut lines = block.lines().map(trim_line).peekable();
        while let Some(line) = lines.next() {
            let Some(fragment) = self.parse_fragment(line) else {
                // Among logfmt, text is an application's line, but an unclosed quote shows a record that was cut.
                let is_skipped = self == LineEnvelope::Logfmt && count_byte(b'"', line).is_multiple_of(2);
                writer.write_line(if is_skipped { &[] } else { line }, &[]);
                continue;
            };
            let partial_line = &mut partial_lines[fragment.stream as usize];
            partial_line.extend_from_slice(&fragment.text);
            if fragment.ends_line || lines.peek().is_none() {
                writer.write_line(partial_line, fragment.time_text);
                partial_line.clear();
            } else {
                writer.write_line(&[], &[]);
            }
        }
    }
}

fn iter_nonempty_lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.lines().map(trim_line).filter(|line| !line.is_empty())
}

fn parse_syslog_fragment(line: &[u8]) -> Option<Fragment<'_>> {
    // A header starts with a priority, a month name or `YYYY-`. This test is cheaper than the regex.
    if !matches!(line, [b'<' | b'A'..=b'Z', ..] | [_, _, _, _, b'-', ..]) {
        return None;
    }
    let (header, text) = line.split_at(SYSLOG_HEADER.find(line)?.end());
    Some(Fragment::from_line(trim_line(text), header))
}

fn parse_docker_fragment(line: &[u8]) -> Option<Fragment<'_>> {
    #[derive(serde::Deserialize)]
    struct DockerEntry<'a> {
        log: BString,
        stream: &'a str,
        #[serde(default)]
        time: &'a str,
    }
    let entry: DockerEntry = serde_json::from_slice(line).ok()?;
    let mut text = Vec::from(entry.log);
    let ends_line = text.pop_if(|byte| *byte == b'\n').is_some();
    let stream = if entry.stream == "stderr" { Stream::Stderr } else { Stream::Stdout };
    Some(Fragment { text: text.into(), time_text: entry.time.as_bytes(), stream, ends_line })
}

/// Parses `TIMESTAMP STREAM TAG TEXT`, where the tag is `P` for a partial line and `F` for a final fragment.
fn parse_cri_fragment(line: &[u8]) -> Option<Fragment<'_>> {
    let mut words = line.splitn_str(4, " ");
    let time_text = words.next()?;
    let stream = match words.next()? {
        b"stdout" => Stream::Stdout,
        b"stderr" => Stream::Stderr,
        _ => return None,
    };
    let ends_line = match words.next()? {
        [b'F', ..] => true,
        [b'P', ..] => false,
        _ => return None,
    };
    Some(Fragment { text: words.next().unwrap_or_default().into(), time_text, stream, ends_line })
}

fn strip_viewer_prefix(line: &[u8]) -> Option<Fragment<'_>> {
    let (prefix, text) = line.split_at(VIEWER_PREFIX.find(line).filter(|prefix| !prefix.is_empty())?.end());
    let has_timestamp = prefix.contains(&b':');
    Some(Fragment::from_line(text, if has_timestamp { prefix } else { &[] }))
}

fn strip_json_prefix(line: &[u8]) -> Option<Fragment<'_>> {
    let line = line.trim_ascii_end();
    let (prefix, object) = line.split_at(line.find("{\"")?);
    let is_match = !prefix.is_empty() && !prefix.starts_with(b"{") && object.ends_with(b"}");
    is_match.then(|| Fragment::from_line(object, find_timestamp(prefix).unwrap_or_default()))
}
