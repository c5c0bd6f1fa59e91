//! The W3C extended format of IIS and CloudFront. `#Fields` names the columns, and can change within a file.

use bstr::ByteSlice;
use chrono::FixedOffset;

use super::RecordSplitter;
use crate::parse::escaping::Escaping;
use crate::parse::field_mapping::{ColumnMapping, FieldAliases, RawFields};
use crate::parse::line::trim_line;
use crate::parse::rejection::{MALFORMED, NonEvent};
use crate::parse::utc_offset::parse_utc_offset;

pub const FIELDS_DIRECTIVE: &[u8] = b"#Fields:";
const OFFSET_DIRECTIVE: &[u8] = b"#GMT-Offset:";

#[derive(Clone)]
pub struct W3cFormat {
    aliases: FieldAliases,
    header: String,
    mapping: ColumnMapping,
}

pub fn find_last_header(block: &[u8]) -> Option<String> {
    let header = block.lines().rev().find_map(|line| trim_line(line).strip_prefix(FIELDS_DIRECTIVE))?;
    Some(header.to_str_lossy().into())
}

/// The format specifies UTC. Returns `None` if `header` names local times, which are in the log's zone.
pub fn find_utc_offset(sample: &[u8], header: &str) -> Option<FixedOffset> {
    let directive = sample.lines().find_map(|line| trim_line(line).strip_prefix(OFFSET_DIRECTIVE));
    match directive.and_then(|text| parse_utc_offset(text.to_str().ok()?.trim())) {
        Some(offset) => Some(offset),
        None if header.split_ascii_whitespace().any(|name| name == "time-local") => None,
        None => FixedOffset::east_opt(0),
    }
}

impl W3cFormat {
    /// Allows quoted values, and spaces that align the columns.
    fn split_quoted_columns<'a>(&self, line: &'a [u8], separator: u8, fields: &mut RawFields<'a>) -> Option<()> {
        let mut remainder = Some(line);
        for field_indexes in &self.mapping.fields_by_column {
            let text = remainder?.trim_start_with(|character| character == ' ');
            let quoted_end = text
                .strip_prefix(b"\"")
                .and_then(|rest| rest.find([b'"', separator]).or_else(|| rest.strip_suffix(b"\"").map(<[u8]>::len)));
            let (value, length) = match quoted_end {
                Some(end) => (&text[1..=end], end + 2),
                None => {
                    let length = text.find_byte(separator).unwrap_or(text.len());
                    (&text[..length], length)
                }
            };
            fields.set_fields(field_indexes, value);
            remainder = text.get(length + 1..);
        }
        Some(())
    }

    pub fn new(aliases: &FieldAliases) -> W3cFormat {
        W3cFormat { aliases: aliases.clone(), header: String::new(), mapping: ColumnMapping::default() }
    }

    pub fn set_header(&mut self, header: &str) {
        if self.header != header {
            self.mapping = self.aliases.map_columns(header.split_ascii_whitespace());
            self.header = header.into();
        }
    }
}

impl RecordSplitter for W3cFormat {
    fn get_escaping(&self) -> Escaping {
        Escaping::Verbatim
    }

    fn split_record<'a>(&mut self, line: &'a [u8], fields: &mut RawFields<'a>) -> Result<(), NonEvent> {
        if line.starts_with(b"#") {
            if let Some(header) = line.strip_prefix(FIELDS_DIRECTIVE) {
                self.set_header(&header.to_str_lossy());
            }
            return Err(NonEvent::Skipped);
        }
        if self.mapping.fields_by_column.is_empty() {
            return Err(MALFORMED);
        }
        let line = line.trim_ascii_end();
        let separator = if memchr::memchr(b'\t', line).is_some() { b'\t' } else { b' ' };
        fields.conventions = self.mapping.conventions;
        // A line with too few columns this way has an empty value, or a quote that a client sent.
        let is_irregular = memchr::memchr(b'"', line).is_some() || line.contains_str("  ");
        if is_irregular && self.split_quoted_columns(line, separator, fields).is_some() {
            return Ok(());
        }
        let mut column_ends = memchr::memchr_iter(separator, line).chain([line.len()]);
        let mut start = 0;
        for field_indexes in &self.mapping.fields_by_column {
            let end = column_ends.next().ok_or(MALFORMED)?;
            fields.set_fields(field_indexes, &line[start..end]);
            start = end + 1;
        }
        Ok(())
    }
}
