//! Removes the envelopes that container runtimes, log shippers and loggers put around an access line.
//!
//! A file can have a stack of them. Each maps one line to one line, so line numbers are preserved.

mod field;
mod line;
mod logfmt;

use std::borrow::Cow;

use encoding_rs::Encoding;

pub use field::FieldEnvelope;
pub use line::LineEnvelope;

use super::text_search::find_timestamp;

#[derive(Clone)]
pub enum LogEnvelope {
    Line(LineEnvelope),
    Field(Box<FieldEnvelope>),
}

impl LogEnvelope {
    pub fn unwrap_block(&self, block: &DecodedBlock) -> DecodedBlock<'static> {
        let mut writer = LineWriter {
            text: Vec::with_capacity(block.text.len()),
            times: EnvelopeTimes::default(),
            outer_times: &block.times,
        };
        match self {
            LogEnvelope::Line(envelope) => envelope.unwrap_lines(&block.text, &mut writer),
            LogEnvelope::Field(envelope) => envelope.unwrap_records(&block.text, &mut writer),
        }
        DecodedBlock { text: writer.text.into(), times: writer.times }
    }

    /// Returns the length of the longest prefix of `lines` that leaves no application line incomplete.
    pub fn find_last_record_end(&self, lines: &[u8]) -> usize {
        match self {
            LogEnvelope::Line(envelope) => envelope.find_last_record_end(lines),
            LogEnvelope::Field(envelope) => envelope.find_last_record_end(lines),
        }
    }
}

/// Recovers the lines that the application wrote. The default leaves a block unchanged.
#[derive(Clone, Default)]
pub struct BlockDecoder {
    pub encoding: Option<&'static Encoding>,
    /// The outermost is first.
    pub envelopes: Vec<LogEnvelope>,
}

impl BlockDecoder {
    /// Transcodes `block` to UTF-8 and removes the envelopes.
    pub fn decode_block<'a>(&self, block: &'a [u8]) -> DecodedBlock<'a> {
        let text = match self.encoding.map(|encoding| encoding.decode_without_bom_handling(block).0) {
            Some(Cow::Owned(text)) => Cow::Owned(text.into_bytes()),
            _ => Cow::Borrowed(block),
        };
        let mut block = DecodedBlock { text, times: EnvelopeTimes::default() };
        for envelope in &self.envelopes {
            block = envelope.unwrap_block(&block);
        }
        block
    }
}

pub struct DecodedBlock<'a> {
    pub text: Cow<'a, [u8]>,
    pub times: EnvelopeTimes,
}

/// For each line, the text of its innermost envelope that contains a timestamp.
#[derive(Default)]
pub struct EnvelopeTimes {
    text: Vec<u8>,
    /// By line index, an offset into `text`.
    ends: Vec<usize>,
}

impl EnvelopeTimes {
    /// Returns whether the block had no envelope.
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The search is deferred to here, because most lines have their own timestamp.
    pub fn find_timestamp(&self, line_index: usize) -> &[u8] {
        let text = self.get_text(line_index);
        find_timestamp(text).unwrap_or(text)
    }

    fn get_text(&self, line_index: usize) -> &[u8] {
        let Some(&end) = self.ends.get(line_index) else { return &[] };
        let start = line_index.checked_sub(1).map_or(0, |previous_index| self.ends[previous_index]);
        &self.text[start..end]
    }
}

struct LineWriter<'a> {
    text: Vec<u8>,
    times: EnvelopeTimes,
    outer_times: &'a EnvelopeTimes,
}

impl LineWriter<'_> {
    /// If `time_text` is empty, the line inherits that of the enclosing envelope.
    fn write_line(&mut self, line: &[u8], time_text: &[u8]) {
        // An embedded newline would shift the line numbers.
        if line.contains(&b'\n') {
            self.text.extend(line.iter().map(|&byte| if byte == b'\n' { b' ' } else { byte }));
        } else {
            self.text.extend_from_slice(line);
        }
        self.text.push(b'\n');
        let line_index = self.times.ends.len();
        let time_text = if time_text.is_empty() { self.outer_times.get_text(line_index) } else { time_text };
        self.times.text.extend_from_slice(time_text);
        self.times.ends.push(self.times.text.len());
    }
}
