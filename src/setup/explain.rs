//! Traces one log line through a job: its fields, routes, ids, keys and values.

use anyhow::{Result, bail};
use indexmap::IndexMap;
use serde::Serialize;

use crate::common::error::format_error;
use crate::common::event::{EVENT_COLUMNS, Event};
use crate::config::{CacheConfig, EntryConfig, Job};
use crate::encode;
use crate::hydrate::source::CommandPool;
use crate::ingest::input::{GlobMatches, expand_globs};
use crate::load::batch::{CacheEntry, EntryKind};
use crate::load::fetcher::EntryFetcher;
use crate::load::plan::Plan;
use crate::load::presence::render_key_from_id;
use crate::parse::{BlockPosition, FormatDetector, Parser, RecordSink, RejectionReason};
use crate::route::{Router, StoredFieldFilter, UrlId, id};

/// The number of the job's log files to search for a header.
const MAX_HEADER_FILE_COUNT: usize = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ValueVisibility {
    Hidden,
    Shown,
}

#[derive(Debug, Serialize)]
pub struct Explanation {
    pub format: &'static str,
    /// The non-empty fields, as they would be stored.
    pub fields: IndexMap<String, String>,
    pub caches: Vec<CacheTrace>,
    #[serde(rename = "attention")]
    pub warnings: Vec<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct CacheTrace {
    pub cache: String,
    pub route: Option<String>,
    /// Why no route matched.
    pub reasons: Vec<String>,
    pub id: Option<String>,
    pub params: IndexMap<String, String>,
    pub sql: Option<String>,
    /// The request that a cache with `replay` would send, without the server.
    pub request: Option<String>,
    pub entries: Vec<EntryTrace>,
}

#[derive(Debug, Serialize)]
pub struct EntryTrace {
    /// `None` if the key depends on a row that was not read.
    pub key: Option<String>,
    /// The minimum and maximum after jitter, or `None` for a key that does not expire.
    pub ttl_seconds: Option<(u64, u64)>,
    pub value: Option<String>,
    pub note: Option<&'static str>,
}

/// Retains the result of the last record.
#[derive(Default)]
struct LastRecordSink {
    result: Option<Result<Event<'static>, RejectionReason>>,
}

impl RecordSink for LastRecordSink {
    fn accept_event(&mut self, event: &Event) {
        self.result = Some(Ok(event.clone().into_owned()));
    }

    fn reject_line(&mut self, _: u64, reason: RejectionReason, _: &[u8]) {
        self.result = Some(Err(reason));
    }
}

struct ParsedLine {
    format: &'static str,
    event: Event<'static>,
}

pub fn explain_line(job: &Job, line: &[u8], visibility: ValueVisibility) -> Result<Explanation> {
    let ParsedLine { format, event } = parse_line(job, line)?;
    let mut router = Router::new(job);
    let mut ids_by_cache = vec![Vec::new(); job.caches.len()];
    router.route_event(&event, |cache_index, id| {
        ids_by_cache[cache_index].push(String::from_utf8_lossy(id).into_owned())
    });
    let mut traces = Vec::new();
    let mut warnings = Vec::new();
    for (cache_index, cache) in job.caches.iter().enumerate() {
        let route = match router.explain_match(cache, &event) {
            Ok(route) => route,
            Err(reasons) => {
                traces.push(CacheTrace { cache: cache.name.clone(), reasons, ..CacheTrace::default() });
                continue;
            }
        };
        for id in &ids_by_cache[cache_index] {
            let mut trace = build_cache_trace(job, cache, &route, id);
            let needs_row = |entry: &EntryTrace| visibility == ValueVisibility::Shown || entry.key.is_none();
            if trace.entries.iter().any(needs_row)
                && let Err(error) = add_row_details(job, cache_index, id, visibility, &mut trace.entries)
            {
                warnings.push(format_error(&error));
            }
            traces.push(trace);
        }
    }
    Ok(Explanation { format, fields: format_fields(job, &event), caches: traces, warnings })
}

fn parse_line(job: &Job, line: &[u8]) -> Result<ParsedLine> {
    const NO_RECORD_REASON: &str = "it is blank, a comment or a header";
    let text = [line.trim_ascii_end(), b"\n"].concat();
    let formats = FormatDetector::new(job)?;
    let detection = formats.detect_format(&text).and_then(|parser| parser.ok_or_else(|| NO_RECORD_REASON.into()));
    let position = if detection.is_ok() { BlockPosition::FileStart } else { BlockPosition::Continuation };
    let mut parser = match detection {
        Ok(parser) => parser,
        Err(reason) => match create_parser_from_logs(job, &formats)? {
            Some(parser) => parser,
            None => bail!("cannot parse the line: {reason}"),
        },
    };
    let mut sink = LastRecordSink::default();
    parser.parse_block(&text, position, &mut sink);
    match sink.result {
        Some(Ok(event)) => Ok(ParsedLine { format: parser.format_name, event }),
        Some(Err(reason)) => bail!("the {} parser rejects the line: {}", parser.format_name, reason.get_description()),
        None => bail!("the line is skipped: {NO_RECORD_REASON}"),
    }
}

/// A row of a tabular log cannot be parsed without its header, so this reads one from the job's logs.
fn create_parser_from_logs(job: &Job, formats: &FormatDetector) -> Result<Option<Parser>> {
    let globs: Vec<_> = job.logs.paths.iter().filter(|glob| *glob != "-").cloned().collect();
    let Ok(GlobMatches { inputs, .. }) = expand_globs(&globs) else { return Ok(None) };
    for input in inputs.iter().take(MAX_HEADER_FILE_COUNT) {
        if let Some(stream) = input.open_stream()?
            && let Ok(Some(mut parser)) = stream.detect_parser(formats)
        {
            parser.set_header(&parser.find_last_header(&stream.sample).unwrap_or_default());
            return Ok(Some(parser));
        }
    }
    Ok(None)
}

fn format_fields(job: &Job, event: &Event) -> IndexMap<String, String> {
    let decode = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let standard_values = [
        event.timestamp.to_datetime().to_rfc3339_opts(chrono::SecondsFormat::AutoSi, true),
        decode(&event.method),
        decode(&event.host),
        decode(&event.path),
        decode(StoredFieldFilter::new(job).filter_query(&event.query, &mut Vec::new())),
        event.status.map(|status| status.to_string()).unwrap_or_default(),
        event.bytes.map(|bytes| bytes.to_string()).unwrap_or_default(),
        event.duration_ms.map(|duration| duration.to_string()).unwrap_or_default(),
    ];
    let names = EVENT_COLUMNS.into_iter().map(String::from).chain(job.extra_fields.iter().cloned());
    let values = standard_values.into_iter().chain(event.fields.iter().map(|field| decode(field)));
    names.zip(values).filter(|(_, value)| !value.is_empty()).collect()
}

/// Fills in everything that is known without querying the database.
fn build_cache_trace(job: &Job, cache: &CacheConfig, route: &str, id: &str) -> CacheTrace {
    let build_entry_trace = |(entry_index, entry): (usize, &EntryConfig)| {
        let min_ttl_seconds = entry.ttl.mul_f64(1.0 - cache.jitter).as_secs_f64().round() as u64;
        EntryTrace {
            key: render_key_from_id(job, cache, entry_index, id).map(|key| String::from_utf8_lossy(&key).into()),
            ttl_seconds: cache.has_redis_ttl.then_some((min_ttl_seconds, entry.ttl.as_secs())),
            value: None,
            note: None,
        }
    };
    let trace = CacheTrace {
        cache: cache.name.clone(),
        route: Some(route.into()),
        id: Some(id.into()),
        ..CacheTrace::default()
    };
    if cache.replay.is_some() {
        return CacheTrace { request: UrlId::parse(id).map(|url| format!("GET {}", url.target)), ..trace };
    }
    let parameter_names = cache.parameters.iter().map(|parameter| parameter.name.clone());
    CacheTrace {
        params: parameter_names.zip(id::split_values(id, cache.parameters.len())).collect(),
        sql: cache.sql.as_ref().map(|sql| job.variables.redact_text(sql.text.trim())),
        entries: cache.entries.iter().enumerate().map(build_entry_trace).collect(),
        ..trace
    }
}

/// Fetches the row for `id`, and sets the keys, notes and values of `traces` from it.
fn add_row_details(
    job: &Job,
    cache_index: usize,
    id: &str,
    visibility: ValueVisibility,
    traces: &mut [EntryTrace],
) -> Result<()> {
    let mut plan = Plan::empty(job);
    plan.caches[cache_index].push(id, 0.0);
    let commands = CommandPool::new(job);
    let batch = EntryFetcher::connect(job, &commands)?.fetch_batch(&plan, cache_index, vec![0])?;
    for item in &batch.entries {
        let trace = &mut traces[item.config_index];
        trace.key = (!item.key.is_empty()).then(|| String::from_utf8_lossy(&item.key).into());
        trace.note = match item.kind {
            EntryKind::Row => None,
            EntryKind::AbsentMarker => {
                Some("the row does not exist, so the `absent` marker is written, with its own TTL")
            }
            EntryKind::Absent => Some("the row does not exist, so nothing is written"),
            EntryKind::Invalid => Some("the key or value is invalid, so nothing is written"),
        };
        if visibility == ValueVisibility::Shown && matches!(item.kind, EntryKind::Row | EntryKind::AbsentMarker) {
            trace.value = Some(format_value(&job.caches[cache_index].entries[item.config_index], item));
        }
    }
    Ok(())
}

/// Formats a hash as JSON, and escapes a value that is not UTF-8.
fn format_value(entry_config: &EntryConfig, item: &CacheEntry) -> String {
    if item.is_hash
        && let Some(fields) = encode::decode_payload(entry_config.encoding, &item.value)
    {
        return String::from_utf8_lossy(&fields.to_json()).into();
    }
    String::from_utf8(item.value.clone()).unwrap_or_else(|_| item.value.escape_ascii().to_string())
}
