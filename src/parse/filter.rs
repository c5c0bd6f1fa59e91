//! Applies `logs.filter`, which selects the lines that are requests.

use regex::bytes::Regex;

use super::escaping::Escaping;
use super::field_mapping::RawFields;
use super::record_reader::Record;
use crate::config::Job;

/// The default accepts every record.
#[derive(Clone, Default)]
pub struct RecordFilter {
    pub line_regex: Option<Regex>,
    pub conditions: Vec<FieldCondition>,
}

#[derive(Clone)]
pub struct FieldCondition {
    pub field_name: String,
    /// An index into `RawFields::extra`, where the filter's fields follow the job's.
    pub extra_index: usize,
    accepted_values: Vec<String>,
}

impl RecordFilter {
    pub fn new(job: &Job) -> RecordFilter {
        let filter = &job.logs.filter;
        let conditions = filter.field_values.iter().enumerate().map(|(index, (name, values))| FieldCondition {
            field_name: name.clone(),
            extra_index: job.extra_fields.len() + index,
            accepted_values: values.clone(),
        });
        RecordFilter { line_regex: filter.line_regex.clone(), conditions: conditions.collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.line_regex.is_none() && self.conditions.is_empty()
    }

    /// A record that could not be split has no fields to compare, so only `line_regex` can exclude it.
    pub fn accepts_record(&self, record: &Record, fields: &RawFields, escaping: Escaping) -> bool {
        let is_met = |condition: &FieldCondition| {
            let value = escaping.unescape_field(escaping.trim_field(fields.extra[condition.extra_index]));
            condition.accepted_values.iter().any(|accepted| accepted.as_bytes() == &*value)
        };
        self.line_regex.as_ref().is_none_or(|regex| regex.is_match(record.text))
            && (record.split_result.is_err() || self.conditions.iter().all(is_met))
    }
}
