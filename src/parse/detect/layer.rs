//! A sample with some of its envelopes removed, and the envelopes that could be removed next.

use bstr::ByteSlice;

use super::column_sample::ColumnSample;
use super::inference::{find_message_column, infer_aliases};
use crate::config::Job;
use crate::parse::envelope::{BlockDecoder, DecodedBlock, FieldEnvelope, LineEnvelope, LogEnvelope};
use crate::parse::field_mapping::{FieldAliases, FieldIndex, TimeColumn, count_extra_fields, normalize_name};
use crate::parse::filter::RecordFilter;
use crate::parse::formats::FormatSplitter;
use crate::parse::formats::csv::CsvFormat;
use crate::parse::formats::json::JsonFormat;
use crate::parse::line::trim_line;

const MAX_ENVELOPE_COUNT: usize = 5;
/// The member in which Docker stores a line.
const DOCKER_MESSAGE_NAME: &str = "log";

pub struct Layer<'a> {
    /// The envelopes that were removed, outermost first.
    pub envelopes: Vec<LogEnvelope>,
    pub block: DecodedBlock<'a>,
}

impl<'a> Layer<'a> {
    pub fn from_sample(job: &Job, sample: &'a [u8]) -> Layer<'a> {
        let decoder = BlockDecoder { encoding: job.logs.encoding, envelopes: Vec::new() };
        Layer { envelopes: Vec::new(), block: decoder.decode_block(sample) }.remove_transports()
    }

    pub fn remove_envelope(&self, envelope: LogEnvelope) -> Layer<'a> {
        let block = envelope.unwrap_block(&self.block);
        let envelopes = self.envelopes.iter().cloned().chain([envelope]).collect();
        Layer { envelopes, block }.remove_transports()
    }

    fn remove_transports(self) -> Layer<'a> {
        match LineEnvelope::detect_transport(&self.block.text) {
            Some(transport) if self.can_remove(transport) => self.remove_envelope(LogEnvelope::Line(transport)),
            _ => self,
        }
    }

    fn can_remove(&self, envelope: LineEnvelope) -> bool {
        self.envelopes.len() < MAX_ENVELOPE_COUNT && !self.has_removed(envelope)
    }

    pub fn has_removed(&self, expected: LineEnvelope) -> bool {
        self.envelopes.iter().any(|envelope| matches!(envelope, LogEnvelope::Line(actual) if *actual == expected))
    }

    pub fn is_innermost_envelope(&self, expected: LineEnvelope) -> bool {
        matches!(self.envelopes.last(), Some(LogEnvelope::Line(actual)) if *actual == expected)
    }

    /// Returns whether `logs.unwrap` names a field that is still in place.
    pub fn needs_unwrapping(&self, job: &Job) -> bool {
        let Some(name) = &job.logs.message_field else { return false };
        let is_docker_message = name == DOCKER_MESSAGE_NAME && self.has_removed(LineEnvelope::Docker);
        !is_docker_message && !self.envelopes.iter().any(|envelope| matches!(envelope, LogEnvelope::Field(_)))
    }

    pub fn detect_viewer_prefix(&self) -> Option<LogEnvelope> {
        let prefix = LineEnvelope::ViewerPrefix;
        (self.can_remove(prefix) && prefix.encloses_most_lines(&self.block.text)).then_some(LogEnvelope::Line(prefix))
    }

    /// Lists the envelopes, other than a viewer's prefix, that some line has.
    pub fn list_possible_envelopes(&self, job: &Job, aliases: &FieldAliases) -> Vec<LogEnvelope> {
        let is_possible =
            |envelope: &LineEnvelope| self.can_remove(*envelope) && envelope.encloses_any_line(&self.block.text);
        // Color codes can be inside the syntax of any other envelope.
        if is_possible(&LineEnvelope::Color) {
            return vec![LogEnvelope::Line(LineEnvelope::Color)];
        }
        let line_envelopes = [LineEnvelope::JsonPrefix, LineEnvelope::Logfmt].into_iter().filter(is_possible);
        let field_envelope = self.detect_field_envelope(job, aliases).map(Box::new).map(LogEnvelope::Field);
        field_envelope.into_iter().chain(line_envelopes.map(LogEnvelope::Line)).collect()
    }

    fn detect_field_envelope(&self, job: &Job, aliases: &FieldAliases) -> Option<FieldEnvelope> {
        if self.envelopes.len() >= MAX_ENVELOPE_COUNT {
            return None;
        }
        let (sample, table) = self.sample_columns(aliases);
        let message_name = match &job.logs.message_field {
            Some(name) if self.needs_unwrapping(job) => {
                Some(normalize_name(name)).filter(|name| sample.values_by_name.contains_key(name))?
            }
            _ => find_message_column(&sample)?.to_owned(),
        };
        let mut aliases = infer_aliases(job, aliases, &sample);
        aliases.remove_known_names(FieldIndex::REQUEST);
        aliases.prefer_column(FieldIndex::REQUEST, &message_name);
        let format = match table {
            Some(mut table) => {
                table.mapping = aliases.map_columns(&table.column_names);
                FormatSplitter::Csv(table)
            }
            None => FormatSplitter::Json(JsonFormat::new(&aliases, TimeColumn::Mapped)),
        };
        let extra_field_count = count_extra_fields(job);
        Some(FieldEnvelope {
            format,
            extra_field_count,
            column_names: sample.list_names(),
            filter: RecordFilter::default(),
        })
    }

    /// Samples the JSON members or else, if the first line is a header, the columns of that table.
    pub fn sample_columns(&self, aliases: &FieldAliases) -> (ColumnSample, Option<CsvFormat>) {
        let json_sample = ColumnSample::from_json(&self.block.text);
        let mut lines = self.block.text.lines();
        let header_line = trim_line(lines.next().unwrap_or_default());
        let mut tables = CsvFormat::list_header_candidates(header_line, aliases).into_iter();
        match tables.find(CsvFormat::has_plausible_header) {
            Some(table) if json_sample.values_by_name.is_empty() => {
                (ColumnSample::from_table(&table, lines), Some(table))
            }
            _ => (json_sample, None),
        }
    }
}
