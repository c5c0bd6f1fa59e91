//! Splits a block into records, which are usually lines.

use super::field_mapping::RawFields;
use super::formats::RecordSplitter;
use super::line::{MAX_LINE_BYTES, count_byte, trim_line};
use super::rejection::{NonEvent, RejectionReason};

pub struct RecordReader<'a> {
    remainder: &'a [u8],
    /// The number of lines read so far.
    pub line_count: u64,
    preamble_line_count: u64,
}

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub text: &'a [u8],
    pub split_result: Result<(), NonEvent>,
}

impl<'a> RecordReader<'a> {
    /// The first `preamble_line_count` lines are skipped.
    pub fn new(block: &'a [u8], preamble_line_count: u64) -> RecordReader<'a> {
        RecordReader { remainder: block, line_count: 0, preamble_line_count }
    }

    #[inline(always)]
    pub fn has_more(&self) -> bool {
        !self.remainder.is_empty()
    }

    /// Consumes the next record, and splits it into `fields`.
    #[inline(always)]
    pub fn read_record(&mut self, format: &mut impl RecordSplitter, fields: &mut RawFields<'a>) -> Record<'a> {
        let input = self.remainder;
        let is_preamble = self.line_count < self.preamble_line_count;
        let line_end = memchr::memchr(b'\n', input).unwrap_or(input.len());
        let mut end = line_end;
        self.line_count += 1;
        // Runs at most twice. A loop keeps one inlined copy of `split_record`.
        let record = loop {
            let text = trim_line(&input[..end]);
            fields.clear();
            if is_preamble || text.trim_ascii_start().is_empty() {
                break Record { text, split_result: Err(NonEvent::Skipped) };
            }
            let split_result = match text.len() {
                0..=MAX_LINE_BYTES => format.split_record(text, fields),
                _ => Err(NonEvent::Rejected(RejectionReason::TooLong)),
            };
            if split_result.is_ok() || end != line_end {
                break Record { text, split_result };
            }
            // A line that is not a record can be the first line of one.
            end = format.find_record_end(input, line_end);
            if end == line_end {
                break Record { text, split_result };
            }
            self.line_count += count_byte(b'\n', &input[line_end..end]) as u64;
        };
        self.remainder = input.get(end + 1..).unwrap_or_default();
        record
    }
}
