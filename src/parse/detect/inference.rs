//! Finds the columns of the standard fields that have no known name, from their names and their values.

use std::net::IpAddr;

use super::column_sample::ColumnSample;
use super::values::{
    are_log_files, are_values_valid, has_instances_of_templates, has_mounted_paths, is_clock_time, is_duration,
    is_host_name, is_method, is_number, is_query, is_request_line, is_small_number, is_status, is_target,
};
use crate::config::Job;
use crate::parse::field_mapping::{FieldAliases, FieldIndex, get_standard_names};
use crate::parse::text_search::contains_method;
use crate::parse::timestamp::{DateOrder, TimestampParser};

/// A column whose name contains one of these describes something other than the client's request.
const UNRELATED_WORDS: &str =
    "upstream backend originresp origin_ cache refer landing redirect location route template file";
/// The names under which shippers and loggers store a line.
const MESSAGE_NAMES: [&str; 6] = ["message", "@message", "log", "msg", "line", "textpayload"];

/// How the column of one field is recognized. Words are separated by spaces.
struct FieldRule {
    field: FieldIndex,
    /// Words that the last component of the name can contain.
    keywords: &'static str,
    excluded_words: &'static str,
    is_valid: fn(&str) -> bool,
}

impl FieldRule {
    const fn new(field: FieldIndex, keywords: &'static str, is_valid: fn(&str) -> bool) -> FieldRule {
        FieldRule { field, keywords, excluded_words: "", is_valid }
    }
}

const METHOD_RULE: FieldRule = FieldRule::new(FieldIndex::METHOD, "method verb", is_method);
const REQUEST_RULE: FieldRule = FieldRule::new(FieldIndex::REQUEST, "req", is_request_line);
const TARGET_RULE: FieldRule = FieldRule::new(FieldIndex::TARGET, "uri url path target request", is_target);
const QUERY_RULE: FieldRule = FieldRule::new(FieldIndex::QUERY, "query", is_query);
const HOST_RULE: FieldRule = FieldRule {
    excluded_words: "remote",
    ..FieldRule::new(FieldIndex::HOST, "requesthost hostheader domainname", is_host_name)
};
const STATUS_RULE: FieldRule = FieldRule {
    excluded_words: "level severity size byte len time dur latency elapsed port count pid seq reqid .id _id _ms",
    ..FieldRule::new(FieldIndex::STATUS, "status code response", is_status)
};
const BYTES_RULE: FieldRule = FieldRule {
    excluded_words: "req. request.",
    ..FieldRule::new(FieldIndex::BYTES, "responsesize responselength responsebytes sentbytes", is_number)
};
const DURATION_RULE: FieldRule = FieldRule::new(FieldIndex::DURATION, "latency duration elapsed service", is_duration);
/// The words of a timestamp's name.
const TIME_KEYWORDS: &str = "time date stamp @t";
/// The words of a duration's name. Its values can look like times of day.
const DURATION_WORDS: &str = "dur elapsed latency taken response length";
/// The words of a timestamp that is later than the request.
const LATE_TIME_WORDS: &str = "end finish receiv ingest observ updat modif expir";

/// How well a column's name fits a field, best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum NameMatch {
    /// The name ends in the standard name of this rank.
    Suffix(usize),
    Keyword,
    Unrelated,
}

struct FieldInference<'a> {
    job: &'a Job,
    sample: &'a ColumnSample,
    aliases: FieldAliases,
    /// The object that contains the method, with a trailing `.`, or empty.
    request_object: &'a str,
}

/// Returns `aliases` with the columns inferred from `sample`. A field that the job names is not inferred.
pub fn infer_aliases(job: &Job, aliases: &FieldAliases, sample: &ColumnSample) -> FieldAliases {
    let mut inference = FieldInference { job, sample, aliases: aliases.clone(), request_object: "" };
    if job.logs.time_fields.is_empty() {
        inference.infer_timestamp();
    }
    if inference.infer_request() {
        inference.infer_field(&STATUS_RULE, NameMatch::Unrelated);
        inference.exclude_client_address();
        for rule in [&QUERY_RULE, &HOST_RULE, &BYTES_RULE, &DURATION_RULE] {
            inference.infer_field(rule, NameMatch::Keyword);
        }
    }
    inference.aliases
}

/// Returns the column that most often holds an access line, or else one with a name that shippers use.
pub fn find_message_column(sample: &ColumnSample) -> Option<&str> {
    let is_line = |value: &&String| {
        let is_text = value.contains([' ', '\t']) && contains_method(value.as_bytes()) && !is_request_line(value);
        is_text || value.starts_with("{\"")
    };
    let columns = sample.values_by_name.iter().rev().map(|(name, values)| {
        let line_count = values.iter().filter(is_line).count();
        ((line_count, MESSAGE_NAMES.contains(&name.as_str())), name.as_str())
    });
    let (sort_key, name) = columns.max_by_key(|(sort_key, _)| *sort_key)?;
    (sort_key > (0, false)).then_some(name)
}

impl<'a> FieldInference<'a> {
    /// Returns whether a column supplies the path.
    fn infer_request(&mut self) -> bool {
        if self.find_valid_column(&REQUEST_RULE).is_some() {
            return true;
        }
        let method_column = self.infer_field(&METHOD_RULE, NameMatch::Unrelated);
        if let Some(name) = method_column {
            self.request_object = get_object_prefix(name);
        }
        // Without a method, text that starts with a slash can be any file's path.
        let weakest_match = if method_column.is_some() { NameMatch::Unrelated } else { NameMatch::Suffix(usize::MAX) };
        let has_target = self.infer_field(&TARGET_RULE, weakest_match).is_some();
        if has_target && !self.job.logs.field_names.contains_key("path") {
            self.prefer_requested_target();
        }
        let is_complete = has_target && method_column.is_some();
        is_complete || self.infer_field(&REQUEST_RULE, NameMatch::Unrelated).is_some() || has_target
    }

    /// Replaces a path column that has a shipper's file, a route's template, or the part of a URL that a router left.
    fn prefer_requested_target(&mut self) {
        let Some((current_name, current_values)) = self.find_mapped_column(FieldIndex::TARGET) else { return };
        let original_name = format!("{}originalurl", get_object_prefix(current_name));
        let candidates = self.iter_columns().filter_map(|(name, values)| {
            let name_match = match_name(name, FieldIndex::TARGET, TARGET_RULE.keywords);
            let is_target_column = name_match <= NameMatch::Keyword
                && !contains_any_word(name, UNRELATED_WORDS)
                && are_values_valid(values, is_target);
            if !is_target_column {
                return None;
            }
            let is_better = (name == original_name && has_mounted_paths(values, current_values))
                || (are_log_files(current_values) && !are_log_files(values))
                || has_instances_of_templates(values, current_values);
            is_better.then_some((name_match, name))
        });
        if let Some((_, name)) = candidates.min() {
            self.aliases.prefer_column(FieldIndex::TARGET, name);
        }
    }

    /// Returns the column of the field, after replacing one whose values are invalid or that is outside the request.
    fn infer_field(&mut self, rule: &FieldRule, weakest_match: NameMatch) -> Option<&'a str> {
        let standard_name = get_standard_names(rule.field).next().unwrap_or_default();
        if self.job.logs.field_names.contains_key(standard_name) {
            return self.find_mapped_column(rule.field).map(|(name, _)| name);
        }
        let current = self.find_valid_column(rule);
        let is_in_request = |name: &str| name.starts_with(self.request_object);
        if current.is_some_and(|name| rule.field != FieldIndex::TARGET || is_in_request(name)) {
            return current;
        }
        let candidates = self.iter_columns().filter_map(|(name, values)| {
            let name_match = match_name(name, rule.field, rule.keywords);
            // Most requests have no query, so a sample can lack one.
            let is_empty_query = rule.field == FieldIndex::QUERY && values.is_empty();
            let is_candidate = name_match <= weakest_match
                && !contains_any_word(name, UNRELATED_WORDS)
                && !contains_any_word(name, rule.excluded_words)
                && (rule.field != FieldIndex::HOST || self.can_name_requested_host(name))
                && (current.is_none() || is_in_request(name))
                && (is_empty_query || are_values_valid(values, rule.is_valid));
            // A load balancer also logs its target's status, and a referrer is always an absolute URL.
            let is_secondary = (rule.field == FieldIndex::STATUS && name.contains("target"))
                || (name_match == NameMatch::Unrelated && are_values_valid(values, |text| text.starts_with("http")));
            is_candidate.then_some(((name_match, !is_in_request(name), is_secondary), name))
        });
        let Some((_, name)) = candidates.min_by_key(|&(sort_key, _)| sort_key) else {
            return current;
        };
        self.aliases.prefer_column(rule.field, name);
        Some(name)
    }

    /// In an object that is unrelated to the request, `host` names a machine.
    fn can_name_requested_host(&self, name: &str) -> bool {
        let object = get_object_prefix(name);
        object == self.request_object || contains_any_word(name, "req header http url")
    }

    fn infer_timestamp(&mut self) {
        let time_column = self.find_mapped_column(FieldIndex::TIME);
        // A column named `time` can be a duration.
        let is_duration = time_column.is_some_and(|(_, values)| are_values_valid(values, is_small_number));
        let needs_date = time_column.is_none_or(|(_, values)| is_duration || are_values_valid(values, is_clock_time));
        if is_duration && self.job.logs.time_format.is_none() {
            self.aliases.remove_known_names(FieldIndex::TIME);
        } else if is_duration {
            return;
        }
        let date_column = self.find_mapped_column(FieldIndex::DATE);
        if !needs_date || (date_column.is_some() && time_column.is_some() && !is_duration) {
            return;
        }
        let Some((name, values)) = date_column.or_else(|| self.find_timestamp_column()) else { return };
        let is_date = values.iter().all(|value| !value.contains(':') && (value.len() == 8 || !is_number(value)));
        match self.find_clock_column().filter(|_| is_date) {
            Some(clock_name) => {
                self.aliases.prefer_column(FieldIndex::DATE, name);
                self.aliases.prefer_column(FieldIndex::TIME, clock_name);
            }
            None if date_column.is_none() => self.aliases.prefer_column(FieldIndex::TIME, name),
            None => {}
        }
    }

    fn find_clock_column(&self) -> Option<&'a str> {
        let mut columns = self.iter_columns().filter(|(name, _)| !contains_any_word(name, DURATION_WORDS));
        columns.find(|(_, values)| are_values_valid(values, is_clock_time)).map(|(name, _)| name)
    }

    fn find_timestamp_column(&self) -> Option<(&'a str, &'a [String])> {
        let mut parser = TimestampParser::new(chrono_tz::UTC, self.job.logs.time_format.clone());
        let has_clock_column = self.find_clock_column().is_some();
        let mut is_timestamp = |value: &str| {
            [DateOrder::DayFirst, DateOrder::MonthFirst].into_iter().any(|order| {
                parser.date_order = order;
                parser.parse_timestamp(value.as_bytes()).is_some()
            })
        };
        let candidates = self.iter_columns().filter_map(|(name, values)| {
            let name_match = match match_name(name, FieldIndex::TIME, TIME_KEYWORDS) {
                NameMatch::Unrelated if name.ends_with("_at") || name.ends_with("edat") => NameMatch::Keyword,
                name_match => name_match,
            };
            // Without a fitting name, a number can be an id.
            let is_unnamed_date =
                name_match == NameMatch::Unrelated && !are_values_valid(values, |text| text.contains(':'));
            let is_plausible = !is_unnamed_date || (has_clock_column && !are_values_valid(values, is_number));
            let is_late = contains_any_word(name, LATE_TIME_WORDS);
            // A nested timestamp can belong to another entity, such as a route or a user.
            let depth = name.matches('.').count();
            let sort_key = (is_unnamed_date, name_match == NameMatch::Unrelated, is_late, depth, name_match);
            (is_plausible && are_values_valid(values, &mut is_timestamp)).then_some((sort_key, (name, values)))
        });
        candidates.min_by_key(|(sort_key, _)| *sort_key).map(|(_, column)| column)
    }

    /// Parsers of Apache's format name the client `host`. It is the client if no other column has an address.
    fn exclude_client_address(&mut self) {
        let is_address = |text: &str| text.parse::<IpAddr>().is_ok();
        let mut address_columns = self.iter_columns().filter(|(_, values)| are_values_valid(values, is_address));
        let is_client = matches!((address_columns.next(), address_columns.next()), (Some(("host", _)), None));
        let is_configured = self.job.logs.field_names.contains_key("host")
            || self.job.caches.iter().any(|cache| !cache.hosts.is_empty());
        if is_client && !is_configured {
            self.aliases.remove_known_names(FieldIndex::HOST);
        }
    }

    fn iter_columns(&self) -> impl Iterator<Item = (&'a str, &'a [String])> + use<'a> {
        self.sample.values_by_name.iter().map(|(name, values)| (name.as_str(), values.as_slice()))
    }

    fn find_mapped_column(&self, field: FieldIndex) -> Option<(&'a str, &'a [String])> {
        self.iter_columns().nth(self.aliases.find_column(field, self.sample.values_by_name.keys())?)
    }

    /// Returns the mapped column, unless its values contradict `rule`.
    fn find_valid_column(&self, rule: &FieldRule) -> Option<&'a str> {
        let (name, values) = self.find_mapped_column(rule.field)?;
        let is_optional = ![FieldIndex::REQUEST, FieldIndex::METHOD, FieldIndex::TARGET].contains(&rule.field);
        let is_valid = match rule.field {
            FieldIndex::HOST | FieldIndex::QUERY | FieldIndex::DURATION => true,
            FieldIndex::STATUS => are_values_valid(values, is_number),
            _ => are_values_valid(values, rule.is_valid),
        };
        (is_valid || (is_optional && values.is_empty())).then_some(name)
    }
}

/// Ignores separators within a component, so that `httpRequest.requestUrl` ends in `request_url`.
fn match_name(name: &str, field: FieldIndex, keywords: &str) -> NameMatch {
    let last_component = name.rsplit('.').next().unwrap_or(name).replace('_', "");
    let is_last_component = |standard: &str| standard.bytes().filter(|&byte| byte != b'_').eq(last_component.bytes());
    let is_suffix = |standard: &str| name.strip_suffix(standard).is_some_and(|prefix| prefix.ends_with('.'));
    match get_standard_names(field).position(|standard| is_last_component(standard) || is_suffix(standard)) {
        Some(rank) => NameMatch::Suffix(rank),
        None if contains_any_word(&last_component, keywords) => NameMatch::Keyword,
        None => NameMatch::Unrelated,
    }
}

/// Returns the name of the object that contains the member `name`, with a trailing `.`, or empty text.
fn get_object_prefix(name: &str) -> &str {
    &name[..name.rfind('.').map_or(0, |index| index + 1)]
}

fn contains_any_word(name: &str, words: &str) -> bool {
    words.split_whitespace().any(|word| name.contains(word))
}
