//! Explains why a file is not understood.

use std::sync::LazyLock;

use bstr::ByteSlice;
use regex::bytes::Regex;

use super::column_sample::ColumnSample;
use super::score::SampleScore;
use crate::config::{CacheConfig, Job};
use crate::parse::excerpt::{format_field_name, is_binary};
use crate::parse::field_mapping::{ColumnMapping, FieldAliases, FieldIndex, find_missing_extra_field};
use crate::parse::formats::csv::CsvFormat;
use crate::parse::line::{count_byte, trim_line};
use crate::parse::text_search::compile_regex;

const MAX_LISTED_FIELD_COUNT: usize = 60;
const TAR_MAGIC_OFFSET: usize = 257;

/// A date, a time, the server's address, a method and a path.
static IIS_ROW: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(r"(?-u)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d [\d.:a-f%]+ [A-Z]+ /\S* \S+ \d+ \S+ [\d.:a-f%]+ ")
});

/// Fails for content whose lines can resemble requests, although the file cannot be read line by line.
pub fn check_container(sample: &[u8]) -> Result<(), String> {
    let reason = if sample.starts_with(b"PK\x03\x04") {
        "the file is a zip archive: extract it, or pipe it in with `unzip -p`"
    } else if sample.get(TAR_MAGIC_OFFSET..).is_some_and(|rest| rest.starts_with(b"ustar")) && sample.contains(&0) {
        "the file is a tar archive: extract it, or pipe it in with `tar -xOf`"
    } else if has_carriage_return_line_endings(sample) && !is_binary(sample) {
        "lines end in a bare carriage return: convert the file to LF or CRLF line endings"
    } else if is_json_array(sample) {
        "the file is one JSON array: write one object per line, as `jq -c '.[]'` does"
    } else {
        return Ok(());
    };
    Err(reason.into())
}

/// Only the header says which word is the query, and that the times are UTC.
pub fn is_headerless_w3c(text: &[u8]) -> bool {
    IIS_ROW.is_match(text)
}

/// Returns an error for a file that has a recognizable cause other than its format.
pub fn diagnose_structure(text: &[u8]) -> Option<String> {
    if is_binary(text) {
        return Some("the file is binary: only text, gzip, zstd, bzip2, xz and Parquet are read".into());
    }
    if is_headerless_w3c(text) {
        return Some("the file is a W3C log without its `#Fields:` line: put that line back at its start".into());
    }
    if text.lines().next().is_some_and(|line| trim_line(line).trim_ascii() == b"{") {
        return Some("the file is indented JSON: write one object per line, as `jq -c .` does".into());
    }
    let name = format_field_name(&ColumnSample::from_json(text).array_name?);
    Some(format!(
        "each line is a JSON batch, with its records in `{name}`: write one record per line with `jq -c`, \
         or set `logs.time` if each line is one request"
    ))
}

/// Returns whether the first two lines of `text` have the same columns.
pub fn is_table(text: &[u8], aliases: &FieldAliases) -> bool {
    let mut lines = text.lines().map(trim_line).filter(|line| !line.trim_ascii().is_empty());
    let (Some(first_line), Some(second_line)) = (lines.next(), lines.next()) else { return false };
    // A sentence or a user agent can contain a separator, but a column's name or id has few words.
    let has_short_columns = |csv: &CsvFormat| {
        let short_count = csv.column_names.iter().filter(|name| name.split_whitespace().count() <= 2).count();
        2 * short_count > csv.column_names.len()
    };
    let tables = CsvFormat::list_header_candidates(first_line, aliases);
    !first_line.starts_with(b"{") && tables.iter().any(|csv| csv.is_complete_row(second_line) && has_short_columns(csv))
}

/// The fields that a file's format has, or that had a value in its sample.
pub struct AvailableFields<'a> {
    pub job: &'a Job,
    pub column_names: &'a [String],
    pub mapping: ColumnMapping,
    pub score: &'a SampleScore,
}

impl AvailableFields<'_> {
    pub fn check_configured_names(&self) -> Result<(), String> {
        for (standard_name, name) in &self.job.logs.field_names {
            if FieldIndex::from_standard_name(standard_name).is_some_and(|field| !self.has_field(field)) {
                return Err(self.format_error(&format!("no line has the field `{name}`, which `logs.names` names")));
            }
        }
        Ok(())
    }

    /// Fails if every cache lacks a field, so that no line could count.
    pub fn check_cache_fields(&self) -> Result<(), String> {
        let caches = self.job.caches.iter().filter(|cache| cache.uses_log_ids());
        let missing_names: Option<Vec<_>> = caches.map(|cache| self.find_missing_field(cache)).collect();
        let Some(name) = missing_names.unwrap_or_default().into_iter().next() else { return Ok(()) };
        let hint = match FieldIndex::from_standard_name(name) {
            Some(_) if self.column_names.is_empty() => " (set `logs.nginx`, `logs.apache` or `logs.regex`)".into(),
            Some(_) => format!(r#" (under [logs], set `names = {{ {name} = "FIELD" }}` or `unwrap`)"#),
            None => String::new(),
        };
        Err(self.format_error(&format!("no line has the field `{name}`, which a cache reads{hint}")))
    }

    fn find_missing_field<'c>(&self, cache: &'c CacheConfig) -> Option<&'c str> {
        let has_routes = !cache.patterns.is_empty();
        let needs_method = has_routes && cache.patterns.iter().all(|pattern| !pattern.methods.is_empty());
        let has_empty_request_line = self.has_field(FieldIndex::REQUEST) && !self.has_field(FieldIndex::TARGET);
        let requirements = [
            ("path", has_routes && !has_empty_request_line),
            ("method", needs_method && !has_empty_request_line),
            ("status", !cache.status_ranges.is_empty()),
            ("host", !cache.hosts.is_empty()),
        ];
        let mut required_names = requirements.into_iter().filter_map(|(name, is_required)| is_required.then_some(name));
        required_names
            .find(|name| FieldIndex::from_standard_name(name).is_some_and(|field| !self.has_field(field)))
            .or_else(|| find_missing_extra_field(self.job, cache, |field| self.has_field(field)))
    }

    fn has_field(&self, field: FieldIndex) -> bool {
        self.mapping.has_field(field) || self.score.observed_fields.contains(&field)
    }

    fn format_error(&self, reason: &str) -> String {
        if self.column_names.is_empty() { reason.into() } else { append_field_list(reason, self.column_names) }
    }
}

pub fn append_field_list(reason: &str, names: &[String]) -> String {
    let listed: Vec<_> = names.iter().take(MAX_LISTED_FIELD_COUNT).map(|name| format_field_name(name)).collect();
    let ellipsis = if names.len() > MAX_LISTED_FIELD_COUNT { ", …" } else { "" };
    format!("{reason}; its fields are: {}{ellipsis}", listed.join(", "))
}

/// Without this check, such a file would parse as one line with trailing columns.
fn has_carriage_return_line_endings(sample: &[u8]) -> bool {
    count_byte(b'\r', sample) > 2 * count_byte(b'\n', sample)
        && sample.lines().any(|line| trim_line(line).contains(&b'\r'))
}

fn is_json_array(text: &[u8]) -> bool {
    let rest = trim_line(text).trim_ascii_start().strip_prefix(b"[").unwrap_or_default();
    rest.trim_ascii_start().strip_prefix(b"{").is_some_and(|object| object.trim_ascii_start().starts_with(b"\""))
}
