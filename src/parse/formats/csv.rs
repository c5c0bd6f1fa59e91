//! Delimited tables with a header.
//!
//! A streaming CSV reader is not usable here: blocks are parsed independently, and an unmatched quote must reject only
//! its own line.

use bstr::ByteSlice;

use super::RecordSplitter;
use crate::common::byte_search::find_first_byte;
use crate::parse::escaping::Escaping;
use crate::parse::field_mapping::{ColumnMapping, FieldAliases, RawFields};
use crate::parse::line::count_byte;
use crate::parse::rejection::{MALFORMED, NonEvent};

const SEPARATORS: [u8; 4] = *b",\t;|";
const MAX_COLUMNS: usize = 4096;
/// A value with more digits is a time or a number, unless it starts with a letter and has no `:`.
const MAX_COLUMN_NAME_DIGITS: usize = 7;
/// A quote that is not closed within this many bytes after its line is unmatched.
const MAX_QUOTED_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub struct CsvFormat {
    separator: u8,
    header_line: Vec<u8>,
    pub column_names: Vec<String>,
    pub mapping: ColumnMapping,
}

struct RecordExtent {
    end: usize,
    field_count: usize,
}

impl CsvFormat {
    /// Returns a format for each separator that splits `line` into a header, by descending column count.
    pub fn list_header_candidates(line: &[u8], aliases: &FieldAliases) -> Vec<CsvFormat> {
        let mut candidates = Vec::new();
        for separator in SEPARATORS {
            let column_names = split_header(line, separator);
            let named_column_count = column_names.iter().filter(|name| !name.is_empty()).count();
            if named_column_count > 1 && column_names.len() <= MAX_COLUMNS {
                let mapping = aliases.map_columns(&column_names);
                candidates.push(CsvFormat { separator, header_line: line.into(), column_names, mapping });
            }
        }
        candidates.sort_by_key(|candidate| std::cmp::Reverse(candidate.column_names.len()));
        candidates
    }

    pub fn has_plausible_header(&self) -> bool {
        !self.header_line.starts_with(b"{") && self.column_names.iter().all(|name| can_be_column_name(name))
    }

    /// Removes the quotes around each value, but not the escape sequences within it.
    pub fn split_values(&self, row: &[u8]) -> Vec<String> {
        split_header(row, self.separator)
    }

    pub fn is_complete_row(&self, line: &[u8]) -> bool {
        // An unbalanced quote can close a field that started on an earlier line.
        has_balanced_quotes(line)
            && measure_record(line, self.separator).is_some_and(|record| record.field_count == self.column_names.len())
    }

    /// Returns the end of the record at the start of `input`, or `line_end` if a quote in its first line is unmatched.
    ///
    /// Returns `None` if more input could close the quote.
    fn find_multiline_record_end(&self, input: &[u8], line_end: usize) -> Option<usize> {
        if measure_record(&input[..line_end], self.separator).is_some() {
            return Some(line_end);
        }
        let window = &input[..input.len().min(line_end + MAX_QUOTED_BYTES)];
        let mut start = line_end + 1;
        while start < window.len() {
            let end = memchr::memchr(b'\n', &window[start..]).map_or(window.len(), |index| start + index);
            let line = &window[start..end];
            if self.is_complete_row(line) {
                return Some(line_end);
            }
            if line.contains(&b'"')
                && let Some(record) = measure_record(&window[..end], self.separator)
            {
                return Some(if record.field_count == self.column_names.len() { record.end } else { line_end });
            }
            start = end + 1;
        }
        (window.len() < input.len()).then_some(line_end)
    }

    /// Returns the length of the longest prefix of `lines` that consists of complete records.
    pub fn find_last_record_end(&self, lines: &[u8]) -> usize {
        // Search backward for a line that is a record, and then forward from there.
        let trailing_lines = lines.lines_with_terminator().rev().take_while(|line| !self.is_complete_row(line));
        let mut offset = lines.len() - trailing_lines.map(<[u8]>::len).sum::<usize>();
        while let Some(line_end) = memchr::memchr(b'\n', &lines[offset..])
            && let Some(record_end) = self.find_multiline_record_end(&lines[offset..], line_end)
        {
            offset = lines.len().min(offset + record_end + 1);
        }
        offset
    }

    #[inline(always)]
    fn has_no_values(&self, text: &[u8]) -> bool {
        text.iter().all(|&byte| byte == self.separator || b" \t\"".contains(&byte))
    }
}

impl RecordSplitter for CsvFormat {
    #[inline]
    fn get_escaping(&self) -> Escaping {
        Escaping::Csv
    }

    fn find_record_end(&self, input: &[u8], line_end: usize) -> usize {
        if has_balanced_quotes(&input[..line_end]) {
            return line_end;
        }
        self.find_multiline_record_end(input, line_end).unwrap_or(line_end)
    }

    #[inline(always)]
    fn split_record<'a>(&mut self, record: &'a [u8], fields: &mut RawFields<'a>) -> Result<(), NonEvent> {
        if record == self.header_line || self.has_no_values(record) {
            return Err(NonEvent::Skipped);
        }
        let mut remainder = Some(record);
        for (field_indexes, name) in self.mapping.fields_by_column.iter().zip(&self.column_names) {
            let text = match remainder {
                Some(text) => text,
                // A row can omit trailing columns that have no name.
                None if name.is_empty() => continue,
                None => return Err(MALFORMED),
            };
            let end = find_field_end(text, self.separator).ok_or(MALFORMED)?;
            fields.set_fields(field_indexes, &text[..end]);
            remainder = text.get(end + 1..);
        }
        fields.conventions = self.mapping.conventions;
        // A surplus value means that an unquoted separator has shifted the columns.
        if remainder.is_none_or(|text| self.has_no_values(text)) { Ok(()) } else { Err(MALFORMED) }
    }
}

fn can_be_column_name(text: &str) -> bool {
    let has_few_digits = text.bytes().filter(u8::is_ascii_digit).count() <= MAX_COLUMN_NAME_DIGITS;
    let is_identifier = text.starts_with(char::is_alphabetic) && !text.contains(':');
    // A `name=/path` pair is data.
    (has_few_digits || is_identifier) && !text.contains("=/")
}

fn split_header(line: &[u8], separator: u8) -> Vec<String> {
    let mut names = Vec::new();
    let mut remainder = Some(line);
    while let Some(text) = remainder {
        let end = find_field_end(text, separator).unwrap_or(text.len());
        names.push(text[..end].to_str_lossy().trim().trim_matches('"').trim_start_matches('#').to_owned());
        remainder = text.get(end + 1..);
    }
    names
}

fn has_balanced_quotes(line: &[u8]) -> bool {
    count_byte(b'"', line).is_multiple_of(2)
}

/// Measures the record at the start of `text`. Returns `None` if a quoted field is not closed.
fn measure_record(text: &[u8], separator: u8) -> Option<RecordExtent> {
    let mut start = 0;
    let mut field_count = 1;
    loop {
        let end = start + find_field_end(&text[start..], separator)?;
        if text.get(end) != Some(&separator) {
            return Some(RecordExtent { end, field_count });
        }
        start = end + 1;
        field_count += 1;
    }
}

/// Returns the end of the field at the start of `text`, or `None` if it is quoted and not closed.
#[inline(always)]
fn find_field_end(text: &[u8], separator: u8) -> Option<usize> {
    if !matches!(text, [b' ' | b'"', ..]) {
        return Some(find_unquoted_field_end(text, separator));
    }
    let padding_length = text.iter().take_while(|&&byte| byte == b' ').count();
    if text.get(padding_length) != Some(&b'"') {
        return Some(find_unquoted_field_end(text, separator));
    }
    let mut offset = padding_length + 1;
    loop {
        offset += memchr::memchr(b'"', &text[offset..])? + 1;
        if text.get(offset) != Some(&b'"') {
            break;
        }
        // A doubled quote is an escape sequence.
        offset += 1;
    }
    let end = offset + find_unquoted_field_end(&text[offset..], separator);
    // Text after the closing quote means that the quotes are part of an unquoted value.
    let is_quoted = text[offset..end].trim_ascii().is_empty();
    Some(if is_quoted { end } else { find_unquoted_field_end(text, separator) })
}

#[inline(always)]
fn find_unquoted_field_end(text: &[u8], separator: u8) -> usize {
    find_first_byte([separator, b'\n'], text).unwrap_or(text.len())
}
