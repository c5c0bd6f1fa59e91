//! Builds a parser for each format that a layer could have, and compares their results.

use std::sync::LazyLock;

use bstr::ByteSlice;
use regex::bytes::Regex;

use super::FormatDetector;
use super::column_sample::ColumnSample;
use super::diagnostics::{AvailableFields, is_headerless_w3c};
use super::inference::infer_aliases;
use super::layer::Layer;
use super::score::{SampleScore, detect_date_order, score_sample};
use super::zone::{find_header_offset, find_member_zone};
use crate::parse::conventions::is_cloudfront;
use crate::parse::envelope::{BlockDecoder, LineEnvelope, LogEnvelope};
use crate::parse::event_builder::EventBuilder;
use crate::parse::field_mapping::{FieldAliases, FieldIndex, TimeColumn};
use crate::parse::filter::RecordFilter;
use crate::parse::formats::catalog::NamedFormat;
use crate::parse::formats::csv::CsvFormat;
use crate::parse::formats::json::JsonFormat;
use crate::parse::formats::text::TextFormat;
use crate::parse::formats::{FormatSplitter, w3c};
use crate::parse::line::trim_line;
use crate::parse::parser::Parser;
use crate::parse::text_search::compile_regex;

/// A JSON member that loggers write: a message or a level.
static LOGGER_MEMBER: LazyLock<Regex> =
    LazyLock::new(|| compile_regex(r#"(?i-u)"@?(msg|message\w*|mt?|event|log|level\w*|log\.level|severity)"\s*:"#));

/// A table's header must be within this many lines of the start.
const MAX_PREAMBLE_LINES: usize = 30;
/// A candidate with this many times the events of another is preferred, whichever fields it finds.
const DECISIVE_EVENT_RATIO: usize = 20;
/// The last-resort format finds fewer fields, so it needs this many times the events of a known one.
const TEXT_EVENT_RATIO: usize = 2;

pub struct Candidate {
    pub parser: Parser,
    /// `None` if the format has a fixed set of fields.
    pub columns: Option<NamedColumns>,
    pub score: SampleScore,
}

pub struct NamedColumns {
    pub names: Vec<String>,
    aliases: FieldAliases,
}

impl Candidate {
    fn is_text(&self) -> bool {
        matches!(self.parser.format, FormatSplitter::Text(_))
    }

    /// Every request of a fixed layout has a status, so the layout has matched other words by coincidence.
    fn is_misaligned(&self) -> bool {
        matches!(self.parser.format, FormatSplitter::Templates(_)) && !self.score.has_field(FieldIndex::STATUS)
    }

    /// Whether the events have what a job can count, so that removing another envelope is pointless.
    pub fn is_sufficient(&self) -> bool {
        let score = &self.score;
        let has_id =
            score.has_extra_field() || (score.has_field(FieldIndex::METHOD) && score.has_field(FieldIndex::TARGET));
        has_id && score.rejected_count <= score.event_count && !self.is_text() && !self.is_misaligned()
    }

    /// `self` has at least as many envelopes removed as `other`.
    pub fn is_preferred_to(&self, other: &Candidate) -> bool {
        let event_count = self.score.event_count;
        let other_count = other.score.event_count;
        if event_count.max(other_count) > DECISIVE_EVENT_RATIO * event_count.min(other_count) {
            return event_count > other_count;
        }
        let has_paths = self.score.has_field(FieldIndex::TARGET) && other.score.has_field(FieldIndex::TARGET);
        let has_methods = self.score.has_field(FieldIndex::METHOD) && other.score.has_field(FieldIndex::METHOD);
        match (self.is_text(), other.is_text()) {
            (true, false) if other.is_misaligned() && self.score.has_field(FieldIndex::STATUS) => return true,
            (true, false) if has_paths && has_methods => return event_count > TEXT_EVENT_RATIO * other_count,
            (false, true) if has_paths && has_methods => return TEXT_EVENT_RATIO * event_count >= other_count,
            _ => {}
        }
        let get_sort_key =
            |candidate: &Candidate| (candidate.score.measure_completeness(), candidate.score.event_count);
        // A prefix that is left in place becomes part of the first field.
        let is_prefix_removed =
            matches!(self.parser.decoder.envelopes.last(), Some(LogEnvelope::Line(LineEnvelope::ViewerPrefix)))
                && self.parser.decoder.envelopes.len() > other.parser.decoder.envelopes.len();
        let wins_tie =
            self.is_text() || (is_prefix_removed && matches!(other.parser.format, FormatSplitter::Combined(_)));
        get_sort_key(self) > get_sort_key(other) || (wins_tie && get_sort_key(self) == get_sort_key(other))
    }
}

impl FormatDetector<'_> {
    /// Lists the line formats, and then a table format for each line that can be a header. None is scored yet.
    pub(super) fn list_candidates(&self, layer: &Layer) -> impl Iterator<Item = Candidate> {
        let text = &layer.block.text;
        let line_candidates = self.line_formats.iter().map(move |format| self.create_line_candidate(format, layer));
        let allows_tables = self.allows_tables && !layer.has_removed(LineEnvelope::ViewerPrefix);
        let header_lines = text.lines().take(if allows_tables { MAX_PREAMBLE_LINES } else { 0 });
        let table_candidates = header_lines.zip(1..).flat_map(move |(line, line_number)| {
            let tables = CsvFormat::list_header_candidates(trim_line(line), &self.aliases).into_iter();
            tables.filter_map(move |table| self.create_table_candidate(table, line_number, layer))
        });
        line_candidates.chain(table_candidates)
    }

    pub(super) fn create_text_candidate(&self, layer: &Layer) -> Option<Candidate> {
        let text = &layer.block.text;
        if !self.allows_text || is_headerless_w3c(text) {
            return None;
        }
        let format = NamedFormat { name: "text", format: FormatSplitter::Text(TextFormat::from_sample(text)) };
        let columns = NamedColumns { names: Vec::new(), aliases: self.aliases.clone() };
        Some(self.create_candidate(format, Some(columns), layer))
    }

    fn create_line_candidate(&self, format: &NamedFormat, layer: &Layer) -> Candidate {
        let text = &layer.block.text;
        match format.format {
            FormatSplitter::Json(_) => {
                let sample = ColumnSample::from_json(text);
                let columns = self.infer_columns(&sample);
                let stated_zone = find_member_zone(&sample, &columns.aliases);
                let has_envelope = !layer.envelopes.is_empty();
                let time_column = if has_envelope { TimeColumn::Mapped } else { TimeColumn::from_job(self.job) };
                let name = if layer.is_innermost_envelope(LineEnvelope::Logfmt) { "logfmt" } else { format.name };
                let format = FormatSplitter::Json(JsonFormat::new(&columns.aliases, time_column));
                let mut candidate = self.create_candidate(NamedFormat { name, format }, Some(columns), layer);
                if let Some(zone_text) = stated_zone {
                    candidate.parser.event_builder.timestamp_parser.set_stated_zone(zone_text);
                }
                candidate
            }
            FormatSplitter::W3c(_) => {
                let header = w3c::find_last_header(text).unwrap_or_default();
                let names = ColumnSample::from_names(header.split_ascii_whitespace()).list_names();
                let columns = NamedColumns { names, aliases: self.aliases.clone() };
                let mut candidate = self.create_candidate(format.clone(), Some(columns), layer);
                candidate.parser.event_builder.timestamp_parser.fixed_offset = w3c::find_utc_offset(text, &header);
                candidate
            }
            _ => self.create_candidate(format.clone(), None, layer),
        }
    }

    fn create_table_candidate(&self, mut table: CsvFormat, line_number: usize, layer: &Layer) -> Option<Candidate> {
        if !table.has_plausible_header() {
            return None;
        }
        let columns = self.infer_columns(&ColumnSample::from_table(&table, layer.block.text.lines().skip(line_number)));
        table.mapping = columns.aliases.map_columns(&table.column_names);
        if TimeColumn::from_job(self.job) == TimeColumn::Inferred {
            table.mapping.infer_time_column(&table.column_names);
        }
        if !table.mapping.has_timestamp() {
            return None;
        }
        let stated_offset = find_header_offset(&table);
        let format = NamedFormat { name: "csv", format: FormatSplitter::Csv(table) };
        let mut candidate = self.create_candidate(format, Some(columns), layer);
        candidate.parser.preamble_line_count = line_number as u64;
        candidate.parser.event_builder.timestamp_parser.fixed_offset = stated_offset;
        Some(candidate)
    }

    fn infer_columns(&self, sample: &ColumnSample) -> NamedColumns {
        NamedColumns { names: sample.list_names(), aliases: infer_aliases(self.job, &self.aliases, sample) }
    }

    fn create_candidate(&self, format: NamedFormat, columns: Option<NamedColumns>, layer: &Layer) -> Candidate {
        let mut event_builder = EventBuilder::new(self.job, self.timestamp_parser.clone());
        if columns.as_ref().is_some_and(|columns| is_cloudfront(&columns.names)) {
            event_builder.timestamp_parser.zone = chrono_tz::UTC;
        }
        let parser = Parser {
            format_name: format.name,
            format: format.format,
            decoder: BlockDecoder { encoding: self.job.logs.encoding, envelopes: layer.envelopes.clone() },
            event_builder,
            filter: RecordFilter::default(),
            skips_application_lines: false,
            preamble_line_count: 0,
            needs_longer_sample: false,
        };
        Candidate { parser, columns, score: SampleScore::default() }
    }

    /// Fails if the date order is ambiguous.
    pub(super) fn score_candidate(&self, candidate: &mut Candidate, layer: &Layer) -> Result<(), String> {
        let parser = &mut candidate.parser;
        let score = detect_date_order(parser, &layer.block)?;
        let has_requests = score.has_field(FieldIndex::TARGET)
            && (score.has_field(FieldIndex::METHOD) || score.has_field(FieldIndex::STATUS));
        // A cache without routes can count lines that are not requests.
        let counts_any_line = self.job.caches.iter().any(|cache| cache.uses_log_ids() && cache.patterns.is_empty());
        if !has_requests || counts_any_line {
            let is_json = matches!(parser.format, FormatSplitter::Json(_));
            parser.needs_longer_sample = !counts_any_line && is_json && LOGGER_MEMBER.is_match(&layer.block.text);
            candidate.score = score;
            return Ok(());
        }
        parser.skips_application_lines = !layer.envelopes.is_empty();
        if let FormatSplitter::Json(json) = &mut parser.format {
            // If most statuses have no path, the server logs a request and its response on separate lines.
            let logs_responses = score.complete_count > score.status_only_count && self.filter.is_empty();
            // Only an application's logger repeats a path on other lines. Elsewhere a request may just lack its status.
            let needs_status = logs_responses && LOGGER_MEMBER.is_match(&layer.block.text);
            json.required_fields = vec![FieldIndex::TARGET];
            if needs_status {
                json.required_fields.push(FieldIndex::STATUS);
            }
            if needs_status && !score.has_response_without_method {
                json.required_fields.push(FieldIndex::METHOD);
            }
        }
        let is_unchanged = score.rejected_count == 0 && score.complete_count == score.event_count;
        candidate.score = if is_unchanged { score } else { score_sample(parser, &layer.block) };
        Ok(())
    }

    pub(super) fn check_required_fields(&self, candidate: &Candidate) -> Result<(), String> {
        let job = self.job;
        let score = &candidate.score;
        if let Some(columns) = &candidate.columns {
            let mapping = columns.aliases.map_columns(&columns.names);
            let fields = AvailableFields { job, column_names: &columns.names, mapping, score };
            fields.check_configured_names()?;
            return fields.check_cache_fields();
        }
        // Only valid requests show which fields a layout has. An extra field, such as a referrer, is often empty.
        if !score.has_field(FieldIndex::TARGET) {
            return Ok(());
        }
        let mapping = self.aliases.map_columns(&job.extra_fields);
        AvailableFields { job, column_names: &[], mapping, score }.check_cache_fields()
    }
}
