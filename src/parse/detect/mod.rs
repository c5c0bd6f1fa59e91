//! Detects a file's format by parsing a sample with each candidate, under each possible stack of envelopes.

mod candidate;
mod column_sample;
mod diagnostics;
mod inference;
mod layer;
mod score;
mod values;
mod zone;

use std::collections::VecDeque;

use anyhow::Result;
use bstr::ByteSlice;

use self::candidate::Candidate;
use self::layer::Layer;
use self::score::{SampleScore, score_sample};
use super::envelope::{BlockDecoder, LogEnvelope};
use super::excerpt::format_excerpt;
use super::field_mapping::{FieldAliases, FieldIndex};
use super::filter::{FieldCondition, RecordFilter};
use super::formats::FormatSplitter;
use super::formats::catalog::{self, NamedFormat};
use super::line::trim_line;
use super::parser::Parser;
use super::timestamp::TimestampParser;
use crate::config::{Job, LogFormat};

/// The length of the file prefix from which the format is detected.
pub const SAMPLE_BYTES: usize = 64 << 10;
/// The length of the prefix from which a variant of `combined` is detected.
const VARIANT_SAMPLE_BYTES: usize = 4096;
/// A format that is not configured is accepted only up to this ratio.
const MAX_REJECTIONS_PER_EVENT: usize = 20;
/// Bounds the search of envelope stacks.
const MAX_LAYER_COUNT: usize = 10;

/// Each variant of `combined`, with text that its lines contain.
const COMBINED_VARIANT_MARKERS: [(LogFormat, &str); 2] =
    [(LogFormat::Traefik, "ms\n"), (LogFormat::IngressNginx, "] [")];

pub struct FormatDetector<'job> {
    job: &'job Job,
    aliases: FieldAliases,
    /// The candidates other than tables and the last resort, in order of preference.
    line_formats: Vec<NamedFormat>,
    allows_tables: bool,
    allows_text: bool,
    filter: RecordFilter,
    timestamp_parser: TimestampParser,
}

#[derive(Default)]
struct SearchResult {
    best: Option<Candidate>,
    /// Why the first candidate that read events cannot be used.
    first_error: Option<String>,
    /// The best score of the candidates that read too few events.
    best_failure: SampleScore,
    /// Whether the sample has only comments or a header.
    has_no_records: bool,
}

impl<'job> FormatDetector<'job> {
    pub fn new(job: &'job Job) -> Result<FormatDetector<'job>> {
        let aliases = FieldAliases::new(job);
        let custom_format = catalog::compile_custom_format(job, &aliases)?;
        let is_allowed = |expected| custom_format.is_none() && job.logs.format.is_none_or(|format| format == expected);
        let allows_tables = is_allowed(LogFormat::Csv);
        let allows_text = is_allowed(LogFormat::Text) && job.logs.field_names.is_empty();
        let custom_time_format = custom_format.as_ref().and_then(|custom| custom.time_format.clone());
        let zone = job.logs.timezone.unwrap_or(job.timezone);
        let timestamp_parser = TimestampParser::new(zone, job.logs.time_format.clone().or(custom_time_format));
        let line_formats = match custom_format {
            Some(custom) => vec![custom.named_format],
            None => catalog::list_builtin_formats(job, &aliases),
        };
        let filter = RecordFilter::new(job);
        Ok(FormatDetector { job, aliases, line_formats, allows_tables, allows_text, filter, timestamp_parser })
    }

    /// Returns the parser for a file that starts with `sample`, or `None` if `sample` has no record yet.
    pub fn detect_format(&self, sample: &[u8]) -> Result<Option<Parser>, String> {
        diagnostics::check_container(sample)?;
        let base_layer = Layer::from_sample(self.job, sample);
        if base_layer.block.text.trim_ascii().is_empty() {
            return Ok(None);
        }
        let result = self.search_layers(&base_layer)?;
        let Some(mut best) = result.best else {
            let is_waiting = result.has_no_records && result.first_error.is_none();
            return if is_waiting { Ok(None) } else { Err(self.format_detection_error(result, &base_layer)) };
        };
        self.attach_filter(&mut best)?;
        let parser = self.detect_combined_variant(&best.parser, sample).unwrap_or(best.parser);
        tracing::debug!(
            format = parser.format_name,
            envelope_count = parser.decoder.envelopes.len(),
            sample_events = best.score.event_count,
            sample_rejected = best.score.rejected_count,
            "detected log format"
        );
        Ok(Some(parser))
    }

    /// Searches breadth first, and stops removing envelopes once a candidate is sufficient.
    fn search_layers(&self, base_layer: &Layer) -> Result<SearchResult, String> {
        let mut result = SearchResult::default();
        let mut pending_layers = VecDeque::from(self.search_layer(base_layer, &mut result)?);
        let has_no_records = result.has_no_records;
        for _ in 1..MAX_LAYER_COUNT {
            let Some(layer) = pending_layers.pop_front() else { break };
            pending_layers.extend(self.search_layer(&layer, &mut result)?);
        }
        Ok(SearchResult { has_no_records, ..result })
    }

    /// Adds the candidates of `layer` to `result`, and returns the layers beneath it that are worth searching.
    fn search_layer<'a>(&self, layer: &Layer<'a>, result: &mut SearchResult) -> Result<Vec<Layer<'a>>, String> {
        let is_sufficient = |result: &SearchResult| result.best.as_ref().is_some_and(Candidate::is_sufficient);
        if !layer.needs_unwrapping(self.job) {
            for mut candidate in self.list_candidates(layer) {
                self.score_candidate(&mut candidate, layer)?;
                let score = &candidate.score;
                result.has_no_records |= score.event_count + score.rejected_count == 0;
                // `combined` reads a table's quoted access line as an invalid request.
                let is_perfect = score.event_count > 0
                    && score.rejected_count == 0
                    && (candidate.columns.is_some() || score.has_field(FieldIndex::TARGET));
                self.add_candidate(candidate, result);
                if is_perfect {
                    break;
                }
            }
            if !is_sufficient(result)
                && let Some(mut candidate) = self.create_text_candidate(layer)
            {
                match self.score_candidate(&mut candidate, layer) {
                    Ok(()) => self.add_candidate(candidate, result),
                    Err(error) => _ = result.first_error.get_or_insert(error),
                }
            }
        }
        let mut envelopes = Vec::from_iter(layer.detect_viewer_prefix());
        if !is_sufficient(result) {
            envelopes.extend(layer.list_possible_envelopes(self.job, &self.aliases));
        }
        Ok(envelopes.into_iter().map(|envelope| layer.remove_envelope(envelope)).collect())
    }

    fn add_candidate(&self, candidate: Candidate, result: &mut SearchResult) {
        if !self.is_acceptable(&candidate.score) {
            if candidate.score.is_better_than(&result.best_failure) {
                result.best_failure = candidate.score;
            }
        } else if let Err(error) = self.check_required_fields(&candidate) {
            result.first_error.get_or_insert(error);
        } else if result.best.as_ref().is_none_or(|best| candidate.is_preferred_to(best)) {
            result.best = Some(candidate);
        }
    }

    fn is_format_configured(&self) -> bool {
        self.line_formats.len() <= 1
    }

    fn is_acceptable(&self, score: &SampleScore) -> bool {
        let expects_rejections = self.is_format_configured() || !self.filter.is_empty();
        score.event_count > 0
            && (expects_rejections || score.rejected_count <= score.event_count * MAX_REJECTIONS_PER_EVENT)
    }

    /// Gives each condition of `logs.filter` to the innermost layer that has its field, and the regex to the outermost.
    fn attach_filter(&self, candidate: &mut Candidate) -> Result<(), String> {
        let mut remaining = self.filter.clone();
        let mut all_names = Vec::new();
        let mut take_conditions = |names: &[String]| -> Vec<FieldCondition> {
            all_names.extend_from_slice(names);
            let has_field = |condition: &mut FieldCondition| {
                self.aliases.find_column(FieldIndex::from_extra_index(condition.extra_index), names).is_some()
            };
            remaining.conditions.extract_if(.., has_field).collect()
        };
        let parser = &mut candidate.parser;
        parser.filter.conditions = take_conditions(candidate.columns.as_ref().map_or(&[], |columns| &columns.names));
        let mut outermost_filter = &mut parser.filter;
        for envelope in parser.decoder.envelopes.iter_mut().rev() {
            if let LogEnvelope::Field(envelope) = envelope {
                envelope.filter.conditions = take_conditions(&envelope.column_names);
                outermost_filter = &mut envelope.filter;
            }
        }
        outermost_filter.line_regex = remaining.line_regex;
        let Some(condition) = remaining.conditions.first() else { return Ok(()) };
        let reason = format!("no line has the field `{}`, which `logs.filter` names", condition.field_name);
        if all_names.is_empty() {
            return Err(format!("{reason}: the format has no named fields, so set `filter` to a regex"));
        }
        Err(diagnostics::append_field_list(&reason, &all_names))
    }

    /// Returns a parser for the variant of `combined` that finds a duration in `sample`, if there is one.
    fn detect_combined_variant(&self, parser: &Parser, sample: &[u8]) -> Option<Parser> {
        if !matches!(parser.format, FormatSplitter::Combined(_)) || self.is_format_configured() {
            return None;
        }
        let text = parser.decoder.decode_block(sample).text;
        let text = text.trim_ascii_start();
        let block = BlockDecoder::default().decode_block(&text[..text.len().min(VARIANT_SAMPLE_BYTES)]);
        let normalized_text = block.text.replace("\r", "");
        for (format, marker) in COMBINED_VARIANT_MARKERS {
            if !normalized_text.contains_str(marker) {
                continue;
            }
            let variant = catalog::create_builtin_format(format, self.job, &self.aliases)?;
            let candidate = Parser { format_name: variant.name, format: variant.format, ..parser.clone() };
            if score_sample(&candidate, &block).has_field(FieldIndex::DURATION) {
                return Some(candidate);
            }
        }
        None
    }

    fn format_detection_error(&self, result: SearchResult, layer: &Layer) -> String {
        let text = &layer.block.text;
        if let Some(error) = result.first_error.or_else(|| diagnostics::diagnose_structure(text)) {
            return error;
        }
        if let Some(name) = self.job.logs.message_field.as_ref().filter(|_| layer.needs_unwrapping(self.job)) {
            let reason = format!("no line has a known log format in the field `{name}`, which `logs.unwrap` names");
            return diagnostics::append_field_list(&reason, &layer.sample_columns(&self.aliases).0.list_names());
        }
        if let Some(error) = result.best_failure.first_content_error {
            return error.format_message(error.reason.get_description());
        }
        let hint = if self.allows_tables && diagnostics::is_table(text, &self.aliases) {
            "if the file is a table, it needs a header, and `logs.time` must name the timestamp column"
        } else if self.is_format_configured() {
            "the file does not match the format set under [logs]"
        } else {
            "unknown log format: under [logs], set `nginx` or `apache` to the server's format string, or set `regex`"
        };
        let first_line = text.lines().map(trim_line).find(|line| !line.trim_ascii().is_empty());
        format!("{hint}. Its first line is: {}", format_excerpt(first_line.unwrap_or_default()))
    }
}
