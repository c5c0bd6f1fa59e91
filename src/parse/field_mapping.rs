//! The fields of an event, and the mapping to them from the column names that logs use.

use std::sync::Arc;

use foldhash::HashMap;

use super::conventions::Conventions;
use crate::config::{CacheConfig, Job};

/// Identifies a standard field, or one of the job's extra fields.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FieldIndex(usize);

const STANDARD_FIELD_COUNT: usize = 10;

impl FieldIndex {
    pub const TIME: FieldIndex = FieldIndex(0);
    pub const DATE: FieldIndex = FieldIndex(1);
    /// The entire request line.
    pub const REQUEST: FieldIndex = FieldIndex(2);
    pub const METHOD: FieldIndex = FieldIndex(3);
    /// The path, optionally with a scheme, a host and a query.
    pub const TARGET: FieldIndex = FieldIndex(4);
    pub const QUERY: FieldIndex = FieldIndex(5);
    pub const HOST: FieldIndex = FieldIndex(6);
    pub const STATUS: FieldIndex = FieldIndex(7);
    pub const BYTES: FieldIndex = FieldIndex(8);
    pub const DURATION: FieldIndex = FieldIndex(9);

    /// `index` is an index into `Job::fields`.
    pub fn from_extra_index(index: usize) -> FieldIndex {
        FieldIndex(STANDARD_FIELD_COUNT + index)
    }

    /// `name` is a key of `logs.names`.
    pub fn from_standard_name(name: &str) -> Option<FieldIndex> {
        (0..STANDARD_FIELD_COUNT).map(FieldIndex).find(|&field| get_standard_names(field).next() == Some(name))
    }

    pub fn is_extra(self) -> bool {
        self.0 >= STANDARD_FIELD_COUNT
    }

    #[inline]
    pub fn is_numeric(self) -> bool {
        matches!(self, FieldIndex::STATUS | FieldIndex::BYTES | FieldIndex::DURATION)
    }
}

/// The names of each standard field in `FieldIndex` order, by descending priority. The first is its `logs.names` key.
const STANDARD_ALIASES: [&str; STANDARD_FIELD_COUNT] = [
    "ts startutc start_time time_iso8601 time_local timestamp @timestamp time datetime date_time msec created_at \
     event_time startlocal",
    "date date_local",
    "request request_line",
    "method request_method request.method requestmethod cs_method http_method verb http.method http.request.method \
     req.method",
    "path request_uri request.uri requestpath cs_uri_stem cs_uri uri url request_path request_url url.path target \
     req.url request.url",
    "query args query_string cs_uri_query url.query",
    "host x_host_header http_host request.host requesthost cs_host cs(host) vhost authority server_name",
    "status downstreamstatus sc_status status_code response_code statuscode http.response.status_code \
     res.statuscode",
    "bytes body_bytes_sent size downstreamcontentsize sc_bytes bytes_sent",
    "duration_ms request_time duration_s duration_us duration time_taken timetakenms responsetime response_time_ms \
     latency_ms elapsed_ms",
];

/// Returns the known names of a standard field, by descending priority.
pub fn get_standard_names(field: FieldIndex) -> impl Iterator<Item = &'static str> {
    STANDARD_ALIASES[field.0].split(' ')
}

/// Returns the length of `RawFields::extra`: the job's extra fields, then those of `logs.filter`.
pub fn count_extra_fields(job: &Job) -> usize {
    job.extra_fields.len() + job.logs.filter.field_values.len()
}

/// Groups of equivalent names for extra fields. A job can use any name in a group with any format.
const EXTRA_ALIASES: [&str; 4] = [
    "user_agent http_user_agent agent useragent cs(user_agent) request.headers.user_agent request_user_agent",
    "referrer referer http_referer http_referrer cs(referer) request.headers.referer request_referer",
    "client remote_addr c_ip client_ip request.client_ip request.remote_ip clienthost ip",
    "user remote_user cs_username clientusername",
];

/// A record's text for each field, still escaped. An absent field is empty.
pub struct RawFields<'a> {
    standard: [&'a [u8]; STANDARD_FIELD_COUNT],
    /// In the order of `Job::fields`.
    pub extra: Vec<&'a [u8]>,
    pub conventions: Conventions,
}

impl<'a> RawFields<'a> {
    pub fn new(extra_field_count: usize) -> RawFields<'a> {
        RawFields {
            standard: [&[]; STANDARD_FIELD_COUNT],
            extra: vec![&[]; extra_field_count],
            conventions: Conventions::default(),
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.standard = [&[]; STANDARD_FIELD_COUNT];
        self.extra.fill(&[]);
    }

    #[inline]
    pub fn get_standard_field(&self, field: FieldIndex) -> &'a [u8] {
        self.standard[field.0]
    }

    #[inline]
    pub fn set_field(&mut self, field: FieldIndex, text: &'a [u8]) {
        match field.0.checked_sub(STANDARD_FIELD_COUNT) {
            None => self.standard[field.0] = text,
            Some(extra_index) => self.extra[extra_index] = text,
        }
    }

    #[inline]
    pub fn set_fields(&mut self, fields: &[FieldIndex], text: &'a [u8]) {
        for &field in fields {
            self.set_field(field, text);
        }
    }
}

pub fn normalize_name(name: &str) -> String {
    name.trim().to_lowercase().replace(['-', ' '], "_")
}

/// Maps each normalized column name that the job reads to the fields that it can supply.
#[derive(Clone)]
pub struct FieldAliases {
    known: Arc<HashMap<String, Vec<Alias>>>,
    /// The columns of one file that take precedence over `known`.
    preferred: Vec<PreferredColumn>,
    /// The fields for which `known` is ignored.
    removed_fields: Vec<FieldIndex>,
}

#[derive(Clone)]
struct PreferredColumn {
    name: String,
    field: FieldIndex,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Alias {
    field: FieldIndex,
    /// Of the columns that can supply `field`, the one with the lowest rank is used.
    rank: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct CandidateColumn {
    alias: Alias,
    column_index: usize,
}

impl FieldAliases {
    pub fn new(job: &Job) -> FieldAliases {
        let mut aliases = HashMap::<_, Vec<_>>::default();
        for (field_index, names) in list_names_by_field(job).into_iter().enumerate() {
            for (rank, name) in names.into_iter().enumerate() {
                aliases.entry(name).or_default().push(Alias { field: FieldIndex(field_index), rank: rank + 1 });
            }
        }
        FieldAliases { known: Arc::new(aliases), preferred: Vec::new(), removed_fields: Vec::new() }
    }

    /// `name` is normalized.
    pub fn prefer_column(&mut self, field: FieldIndex, name: &str) {
        self.preferred.retain(|column| column.field != field);
        self.preferred.push(PreferredColumn { name: name.into(), field });
    }

    pub fn remove_known_names(&mut self, field: FieldIndex) {
        self.removed_fields.push(field);
    }

    fn iter_aliases(&self, name: &str) -> impl Iterator<Item = Alias> {
        let known = self.known.get(name).into_iter().flatten().copied();
        let preferred = self.preferred.iter().filter(move |column| column.name == name);
        known
            .filter(|alias| !self.removed_fields.contains(&alias.field))
            .chain(preferred.map(|column| Alias { field: column.field, rank: 0 }))
    }

    /// Returns the index of the best of the normalized `column_names` for `field`.
    pub fn find_column<'a>(
        &self,
        field: FieldIndex,
        column_names: impl IntoIterator<Item = &'a String>,
    ) -> Option<usize> {
        let candidates = column_names.into_iter().enumerate().flat_map(|(column_index, name)| {
            self.iter_aliases(name).map(move |alias| CandidateColumn { alias, column_index })
        });
        Some(candidates.filter(|candidate| candidate.alias.field == field).min()?.column_index)
    }

    /// Returns whether any alias names a member of the object at the dotted `object_path`.
    pub fn has_nested_alias(&self, object_path: &str) -> bool {
        let mut names = self.known.keys().chain(self.preferred.iter().map(|column| &column.name));
        names.any(|name| name.strip_prefix(object_path).is_some_and(|rest| rest.starts_with('.')))
    }

    /// Selects the best column for each field.
    pub fn map_columns(&self, column_names: impl IntoIterator<Item = impl AsRef<str>>) -> ColumnMapping {
        let names: Vec<_> = column_names.into_iter().map(|name| normalize_name(name.as_ref())).collect();
        let mut candidates = Vec::new();
        for (column_index, name) in names.iter().enumerate() {
            candidates.extend(self.iter_aliases(name).map(|alias| CandidateColumn { alias, column_index }));
        }
        candidates.sort_unstable();
        candidates.dedup_by_key(|candidate| candidate.alias.field);

        let duration = candidates.iter().find(|candidate| candidate.alias.field == FieldIndex::DURATION);
        let conventions = Conventions::from_columns(&names, duration.map(|column| names[column.column_index].as_str()));
        let mut fields_by_column = vec![Vec::new(); names.len()];
        for CandidateColumn { alias, column_index } in candidates {
            fields_by_column[column_index].push(alias.field);
        }
        ColumnMapping { fields_by_column, conventions }
    }
}

/// Lists the names of each field in `FieldIndex` order, after applying `logs.names` and `logs.time`.
fn list_names_by_field(job: &Job) -> Vec<Vec<String>> {
    let split_names = |list: &str| list.split(' ').map(str::to_owned).collect::<Vec<_>>();
    let mut names_by_field: Vec<_> = STANDARD_ALIASES.into_iter().map(split_names).collect();
    for (standard_name, custom_name) in &job.logs.field_names {
        for names in names_by_field.iter_mut().filter(|names| names[0] == *standard_name) {
            *names = vec![normalize_name(custom_name)];
        }
    }
    if let Some((time_column, date_columns)) = job.logs.time_fields.split_last() {
        names_by_field[FieldIndex::TIME.0] = vec![normalize_name(time_column)];
        names_by_field[FieldIndex::DATE.0] = date_columns.iter().rev().map(|name| normalize_name(name)).collect();
    }
    for field in job.extra_fields.iter().chain(job.logs.filter.field_values.keys()) {
        let name = normalize_name(field);
        let synonyms = EXTRA_ALIASES.into_iter().map(split_names).find(|names| names.contains(&name));
        names_by_field.push([name].into_iter().chain(synonyms.unwrap_or_default()).collect());
    }
    names_by_field
}

/// Whether a column that is no known alias can supply the timestamp.
#[derive(Clone, Copy, PartialEq)]
pub enum TimeColumn {
    /// Only a known name, an inferred column or `logs.time` supplies it.
    Mapped,
    Inferred,
}

impl TimeColumn {
    pub fn from_job(job: &Job) -> TimeColumn {
        if job.logs.time_fields.is_empty() { TimeColumn::Inferred } else { TimeColumn::Mapped }
    }
}

/// The fields that each column of a format supplies.
#[derive(Clone, Default)]
pub struct ColumnMapping {
    pub fields_by_column: Vec<Vec<FieldIndex>>,
    pub conventions: Conventions,
}

impl ColumnMapping {
    pub fn has_field(&self, field: FieldIndex) -> bool {
        self.fields_by_column.iter().any(|fields| fields.contains(&field))
    }

    pub fn has_timestamp(&self) -> bool {
        self.has_field(FieldIndex::TIME) || self.has_field(FieldIndex::DATE)
    }

    /// If no column supplies the timestamp and exactly one has a time-like name, maps that column to it.
    pub fn infer_time_column(&mut self, column_names: &[String]) {
        if self.has_timestamp() {
            return;
        }
        let mut candidates = self.fields_by_column.iter_mut().zip(column_names).filter(|(fields, name)| {
            let name = normalize_name(name);
            let is_time_like = name.contains("date") || name.contains("time") || name.ends_with("_at");
            is_time_like && fields.iter().all(|field| field.is_extra())
        });
        if let Some((fields, _)) = candidates.next()
            && candidates.next().is_none()
        {
            fields.push(FieldIndex::TIME);
        }
    }
}

/// Returns the first field without a default that `cache` reads, and for which `has_field` is false.
pub fn find_missing_extra_field<'c>(
    job: &Job,
    cache: &'c CacheConfig,
    has_field: impl Fn(FieldIndex) -> bool,
) -> Option<&'c str> {
    let required_fields =
        cache.fields.iter().filter(|(name, field)| field.default.is_none() && !cache.defaults.contains_key(*name));
    required_fields.map(|(_, field)| field.source_field.as_str()).find(|name| {
        let extra_index = job.extra_fields.iter().position(|field| field.eq_ignore_ascii_case(name));
        extra_index.is_some_and(|index| !has_field(FieldIndex::from_extra_index(index)))
    })
}
