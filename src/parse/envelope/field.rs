//! The envelope of log shippers and exports: one JSON member or table column holds the access line.

use super::LineWriter;
use crate::parse::field_mapping::{FieldIndex, RawFields};
use crate::parse::filter::RecordFilter;
use crate::parse::formats::{FormatSplitter, RecordSplitter};
use crate::parse::record_reader::RecordReader;
use crate::parse::rejection::NonEvent;

#[derive(Clone)]
pub struct FieldEnvelope {
    /// JSON or a table, which maps the field that holds the line to `FieldIndex::REQUEST`.
    pub format: FormatSplitter,
    pub extra_field_count: usize,
    /// The normalized names of the envelope's fields.
    pub column_names: Vec<String>,
    /// The part of `logs.filter` that applies to the envelope.
    pub filter: RecordFilter,
}

impl FieldEnvelope {
    pub(super) fn find_last_record_end(&self, lines: &[u8]) -> usize {
        if let FormatSplitter::Csv(csv) = &self.format { csv.find_last_record_end(lines) } else { lines.len() }
    }

    pub(super) fn unwrap_records(&self, block: &[u8], writer: &mut LineWriter) {
        match self.format.clone() {
            FormatSplitter::Json(format) => self.unwrap_with_format(format, block, writer),
            FormatSplitter::Csv(format) => self.unwrap_with_format(format, block, writer),
            _ => unreachable!("only JSON and tables are detected as envelopes"),
        }
    }

    /// A skipped record leaves a blank line. A malformed one is written unchanged, so that it is reported.
    fn unwrap_with_format(&self, mut format: impl RecordSplitter, block: &[u8], writer: &mut LineWriter) {
        let escaping = format.get_escaping();
        let mut fields = RawFields::new(self.extra_field_count);
        let mut reader = RecordReader::new(block, 0);
        while reader.has_more() {
            let line_index = reader.line_count;
            let record = reader.read_record(&mut format, &mut fields);
            let get_field = |field| escaping.trim_field(fields.get_standard_field(field));
            match record.split_result {
                Ok(()) if self.filter.accepts_record(&record, &fields, escaping) => {
                    let time_text = match (get_field(FieldIndex::DATE), get_field(FieldIndex::TIME)) {
                        (text, []) | ([], text) => text.to_vec(),
                        (date, time @ ([_, b':', ..] | [_, _, b':', ..])) => [date, time].join(&b' '),
                        (_, time) => time.to_vec(),
                    };
                    let line = escaping.unescape_field(get_field(FieldIndex::REQUEST));
                    writer.write_line(line.trim_ascii_end(), &escaping.unescape_field(&time_text));
                }
                Ok(()) | Err(NonEvent::Skipped) => writer.write_line(&[], &[]),
                Err(NonEvent::Rejected(_)) => writer.write_line(record.text, &[]),
            }
            for _ in line_index + 1..reader.line_count {
                writer.write_line(&[], &[]);
            }
        }
    }
}
