//! Splits a block into records, and passes each through its format and the event builder.

use super::envelope::{BlockDecoder, DecodedBlock, EnvelopeTimes};
use super::escaping::Escaping;
use super::event_builder::EventBuilder;
use super::field_mapping::{FieldIndex, RawFields};
use super::filter::RecordFilter;
use super::formats::{FormatSplitter, RecordSplitter, w3c};
use super::own_requests::{is_own_request, may_contain_own_request};
use super::record_reader::{Record, RecordReader};
use super::rejection::{NonEvent, RejectionReason};
use super::text_search::{contains_method, is_error_log_line};
use crate::common::event::Event;

/// Receives the records of a block.
pub trait RecordSink {
    fn accept_event(&mut self, event: &Event);
    /// `line_index` is relative to the start of the block.
    fn reject_line(&mut self, line_index: u64, reason: RejectionReason, line: &[u8]);
    /// Reports blank lines, headers, and the lines of a record after its first.
    fn skip_lines(&mut self, _line_count: u64) {}
    /// Reports a request that preheat itself made.
    fn skip_own_request(&mut self, _event: &Event) {
        self.skip_lines(1);
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum BlockPosition {
    /// The block contains the lines before a table's first row, if the file has any.
    FileStart,
    Continuation,
}

impl BlockPosition {
    pub fn from_offset(file_offset: u64) -> BlockPosition {
        if file_offset == 0 { BlockPosition::FileStart } else { BlockPosition::Continuation }
    }
}

/// Parses the format of one file. Holds mutable buffers, so each thread needs its own instance.
#[derive(Clone)]
pub struct Parser {
    pub format_name: &'static str,
    pub(super) format: FormatSplitter,
    pub(super) decoder: BlockDecoder,
    pub(super) event_builder: EventBuilder,
    pub(super) filter: RecordFilter,
    /// Whether a malformed line without an HTTP method is skipped. A container's output mixes both kinds of line.
    pub(super) skips_application_lines: bool,
    /// The number of lines before a table's first row, including its header.
    pub(super) preamble_line_count: u64,
    /// Whether the sample had only an application's other lines, as at its start, so that requests may follow.
    pub needs_longer_sample: bool,
}

impl Parser {
    /// Returns the length of the longest prefix of `bytes` that consists of complete records.
    pub fn find_last_record_end(&self, bytes: &[u8]) -> usize {
        let lines = &bytes[..memchr::memrchr(b'\n', bytes).map_or(0, |index| index + 1)];
        match (self.decoder.envelopes.first(), &self.format) {
            (Some(envelope), _) => envelope.find_last_record_end(lines),
            (None, FormatSplitter::Csv(csv)) => csv.find_last_record_end(lines),
            _ => lines.len(),
        }
    }

    /// Returns the last header in `block`, for formats whose columns can change within a file.
    pub fn find_last_header(&self, block: &[u8]) -> Option<String> {
        let FormatSplitter::W3c(_) = self.format else { return None };
        // Most blocks have no header, and need not be decoded.
        memchr::memmem::find(block, w3c::FIELDS_DIRECTIVE)?;
        w3c::find_last_header(&self.decoder.decode_block(block).text)
    }

    /// Returns a table's column names. Other formats have none.
    pub fn get_column_names(&self) -> &[String] {
        if let FormatSplitter::Csv(csv) = &self.format { &csv.column_names } else { &[] }
    }

    /// Sets the header that applies at the start of the next block.
    pub fn set_header(&mut self, header: &str) {
        if let FormatSplitter::W3c(w3c) = &mut self.format {
            w3c.set_header(header);
        }
    }

    /// Parses a block of complete records, and returns its number of lines.
    pub fn parse_block(&mut self, block: &[u8], position: BlockPosition, sink: &mut impl RecordSink) -> u64 {
        let block = self.decoder.decode_block(block);
        self.parse_decoded_block(&block, position, sink)
    }

    pub(super) fn parse_decoded_block(
        &mut self,
        block: &DecodedBlock,
        position: BlockPosition,
        sink: &mut impl RecordSink,
    ) -> u64 {
        let preamble_line_count = match position {
            BlockPosition::FileStart => self.preamble_line_count,
            BlockPosition::Continuation => 0,
        };
        let parser = BlockParser {
            text: &block.text,
            preamble_line_count,
            envelope_times: &block.times,
            filter: &self.filter,
            skips_application_lines: self.skips_application_lines,
        };
        let builder = &mut self.event_builder;
        // Dispatch once per block, so that each format is inlined into its own copy of the loop.
        match &mut self.format {
            FormatSplitter::Combined(format) => parser.parse_records(format, builder, sink),
            FormatSplitter::Templates(format) => parser.parse_records(format, builder, sink),
            FormatSplitter::W3c(format) => parser.parse_records(format, builder, sink),
            FormatSplitter::Json(format) => parser.parse_records(format, builder, sink),
            FormatSplitter::Csv(format) => parser.parse_records(format, builder, sink),
            FormatSplitter::Monitor(format) => parser.parse_records(format, builder, sink),
            FormatSplitter::Regex(format) => parser.parse_records(format, builder, sink),
            FormatSplitter::Text(format) => parser.parse_records(format, builder, sink),
        }
    }
}

struct BlockParser<'a> {
    text: &'a [u8],
    preamble_line_count: u64,
    envelope_times: &'a EnvelopeTimes,
    filter: &'a RecordFilter,
    skips_application_lines: bool,
}

impl<'a> BlockParser<'a> {
    /// Returns the number of lines.
    fn parse_records(
        &self,
        format: &mut impl RecordSplitter,
        builder: &mut EventBuilder,
        sink: &mut impl RecordSink,
    ) -> u64 {
        let mut reader = RecordReader::new(self.text, self.preamble_line_count);
        let mut fields = builder.create_raw_fields();
        let mut event = Event::default();
        let content = format.get_escaping().classify_block(self.text);
        let needs_adjustment = !self.envelope_times.is_empty() || !self.filter.is_empty();
        let has_own_requests = may_contain_own_request(self.text);
        while reader.has_more() {
            let line_index = reader.line_count;
            let mut record = reader.read_record(format, &mut fields);
            if needs_adjustment {
                record.split_result = self.adjust_record(record, line_index, format.get_escaping(), &mut fields);
            }
            let result = match record.split_result {
                Ok(()) => builder.build_event(&fields, format.get_escaping(), content, &mut event),
                Err(non_event) => Err(non_event),
            };
            match result {
                Ok(()) if has_own_requests && is_own_request(record.text, &event) => sink.skip_own_request(&event),
                Ok(()) => sink.accept_event(&event),
                Err(NonEvent::Skipped) => sink.skip_lines(1),
                Err(NonEvent::Rejected(reason)) => sink.reject_line(line_index, reason, record.text),
            }
            sink.skip_lines(reader.line_count - line_index - 1);
        }
        reader.line_count
    }

    /// Skips a record that is no request, and gives one without a timestamp that of its envelope.
    #[inline(never)]
    fn adjust_record(
        &self,
        record: Record<'a>,
        line_index: u64,
        escaping: Escaping,
        fields: &mut RawFields<'a>,
    ) -> Result<(), NonEvent> {
        let is_malformed = matches!(record.split_result, Err(NonEvent::Rejected(RejectionReason::Malformed)));
        let is_application_line = self.skips_application_lines
            && is_malformed
            && (!contains_method(record.text) || is_error_log_line(record.text));
        if is_application_line || !self.filter.accepts_record(&record, fields, escaping) {
            return Err(NonEvent::Skipped);
        }
        record.split_result?;
        if [FieldIndex::TIME, FieldIndex::DATE].iter().all(|&field| fields.get_standard_field(field).is_empty()) {
            fields.set_field(FieldIndex::TIME, self.envelope_times.find_timestamp(line_index as usize));
        }
        Ok(())
    }
}
