//! Generates a job file from a sample of the logs and, optionally, the database schema and the entries in Redis.

mod cache_table;
mod entry_inference;
mod inspector;
mod job_text;
mod proposal;
mod value_inference;

use std::path::Path;

use anyhow::Result;

use self::cache_table::CacheTable;
use self::entry_inference::EntryInference;
use self::inspector::Inspector;
use self::job_text::quote_toml;
use self::proposal::{CacheProposal, IdSource};
use super::log_sample::LogSample;
use crate::config::Job;

/// The servers to inspect.
#[derive(Clone, Copy)]
pub struct ServerUrls<'a> {
    pub database: Option<&'a str>,
    pub redis: Option<&'a str>,
}

pub struct GeneratedJob {
    pub text: String,
    /// What was not found, and what the user must do. The job has these as comments too.
    pub notes: Vec<String>,
}

/// `preamble` is the start of the job, through the `[logs]` table.
pub fn generate_job(preamble: &str, urls: ServerUrls) -> Result<GeneratedJob> {
    let base_job = parse_job(preamble, "")?;
    let mut sample = LogSample::from_job(&base_job)?;
    let mut proposals = proposal::propose_route_caches(&sample);
    if proposals.is_empty() && sample.events.iter().all(|event| event.path.is_empty()) {
        // Events contain only the kept fields, so the logs must be sampled again.
        let column = proposal::select_id_column(&sample.columns)?.clone();
        sample = LogSample::from_job(&parse_job(preamble, &format!("keep = [{}]\n", quote_toml(&column)))?)?;
        proposals.push(CacheProposal::from_column(&column, &sample));
    } else if proposals.is_empty() {
        proposals.push(CacheProposal::from_paths());
    }
    tracing::info!(cache_count = proposals.len(), "proposed caches");
    let mut inspector = Inspector::connect(preamble, urls)?;
    let mut tables: Vec<CacheTable> = Vec::new();
    for proposal in proposals {
        let table = inspector.inspect_cache(proposal, &sample)?;
        match tables.iter_mut().find(|earlier| earlier.has_same_keys(&table)) {
            Some(earlier) => earlier.merge_route(table.proposal),
            None => tables.push(table),
        }
    }
    let has_loadable_cache = tables.iter().any(|table| table.get_inferred_entry().is_some());
    if !has_loadable_cache {
        add_catch_all_route(&mut tables, &sample);
    }

    let mut text = format!("{}{preamble}", job_text::HEADER_COMMENT);
    text += &job_text::format_log_settings(&base_job, &sample);
    text += job_text::RANK_TABLE;
    if !tables.iter().all(CacheTable::is_replayed) {
        text += &job_text::format_database_table(urls.database)?;
    }
    text += job_text::REDIS_TABLE;
    let mut notes = Vec::new();
    for table in &tables {
        let table_text = table.format_table();
        // An incomplete cache would keep the others from loading.
        let is_disabled = has_loadable_cache && table.is_unsupported();
        text += &if is_disabled { job_text::comment_out(&table_text) } else { table_text };
        notes.extend(table.list_notes().iter().map(|note| format!("cache `{}`: {note}", table.proposal.name)));
    }
    Ok(GeneratedJob { text, notes })
}

fn parse_job(preamble: &str, settings: &str) -> Result<Job> {
    Job::parse(&format!("{preamble}{settings}"), Path::new("job.toml"))
}

/// Replays all paths if some entries need it.
///
/// A catch-all skips the URLs that look unsafe to request, and a named route does not. So a route is kept only if it
/// has a query, which the catch-all would omit, and the application is known to cache its ids.
fn add_catch_all_route(tables: &mut Vec<CacheTable>, sample: &LogSample) {
    let has_urls = sample.events.iter().any(|event| event.path.starts_with(b"/") && *event.method == *b"GET");
    let reason = tables.iter().find_map(|table| match table.entry {
        Some(EntryInference::NeedsReplay(reason) | EntryInference::NotFound(Some(reason))) => Some(reason),
        _ => None,
    });
    let Some(reason) = reason.filter(|_| has_urls) else { return };
    tables.retain(|table| {
        table.is_replayed() && matches!(&table.proposal.id_source, IdSource::Route(route) if route.contains('?'))
    });
    let mut proposal = CacheProposal::from_catch_all();
    while tables.iter().any(|table| table.proposal.name == proposal.name) {
        proposal.name.push('_');
    }
    tables.push(CacheTable { entry: Some(EntryInference::NeedsReplay(reason)), ..CacheTable::new(proposal) });
}
