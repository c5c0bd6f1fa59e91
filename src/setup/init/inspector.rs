//! Looks up the ids of a proposed cache in the database and in Redis.

use std::cmp::Reverse;

use anyhow::Result;
use indexmap::IndexMap;

use super::cache_table::CacheTable;
use super::entry_inference::{CacheEvidence, EntryInference, infer_entry};
use super::job_text::{format_id_setting, quote_toml};
use super::proposal::CacheProposal;
use super::{ServerUrls, parse_job};
use crate::config::Job;
use crate::encode::Value;
use crate::hydrate::{Address, Database};
use crate::load::plan;
use crate::redis::{Client, Server};
use crate::route::Router;
use crate::setup::key_discovery::KnownId;
use crate::setup::key_sample::{KeySample, sample_databases};
use crate::setup::log_sample::{LogSample, is_successful};
use crate::setup::schema_discovery::SchemaInspector;

/// The number of ids to look for in Redis.
const MAX_ID_COUNT: usize = 200;
/// The number of ids to look up in each candidate table.
const MAX_TABLE_PROBE_ID_COUNT: usize = 50;

pub struct Inspector<'a> {
    preamble: &'a str,
    schema: Option<SchemaInspector>,
    key_samples: Option<Vec<KeySample>>,
}

impl<'a> Inspector<'a> {
    pub fn connect(preamble: &'a str, urls: ServerUrls) -> Result<Inspector<'a>> {
        let parse_server_job = |table: &str, url| parse_job(preamble, &format!("[{table}]\nurl = {}", quote_toml(url)));
        let mut inspector = Inspector { preamble, schema: None, key_samples: None };
        if let Some(url) = urls.database {
            let address = Address::resolve_endpoints(&parse_server_job("database", url)?)?.primary;
            let database = Database::connect_any_role(address, Default::default())?;
            inspector.schema = Some(SchemaInspector::from_database(database)?);
        }
        if let Some(url) = urls.redis {
            let server = Server::from_config(&parse_server_job("redis", url)?)?.without_retries();
            inspector.key_samples = Some(sample_databases(&mut Client::connect(&server)?)?);
        }
        Ok(inspector)
    }

    pub fn inspect_cache(&mut self, proposal: CacheProposal, sample: &LogSample) -> Result<CacheTable> {
        let id_setting = format_id_setting(&proposal.id_source, &[], "id");
        let job = parse_job(self.preamble, &format!("[[cache]]\nname = {}\n{id_setting}", quote_toml(&proposal.name)))?;
        let cache = &job.caches[0];
        let mut table = CacheTable::new(proposal);
        table.parameters = cache.parameters.iter().map(|parameter| parameter.name.clone()).collect();
        table.has_database = self.schema.is_some();
        // Tables and keys are matched by one id.
        let ids = if cache.parameters.len() == 1 { collect_hottest_ids(&job, sample) } else { Vec::new() };
        let id_values: Vec<_> = ids.iter().flat_map(|id| plan::parse_id_parameters(cache, id)).collect();

        let mut rows = Vec::new();
        if let Some(schema) = self.schema.as_mut().filter(|_| !ids.is_empty()) {
            table.query = schema.propose_query(&cache.name, &id_values[..ids.len().min(MAX_TABLE_PROBE_ID_COUNT)]);
            if let Some(query) = table.query.as_ref().filter(|_| self.key_samples.is_some()) {
                rows = schema.fetch_rows(query, &id_values);
            }
        }
        if let Some(key_samples) = &mut self.key_samples {
            table.entry = Some(inspect_entries(key_samples, &table, &ids, &rows)?);
        }
        Ok(table)
    }
}

fn inspect_entries(
    samples: &mut [KeySample],
    table: &CacheTable,
    ids: &[String],
    rows: &[Value],
) -> Result<EntryInference> {
    let id_column = table.query.as_ref().map_or("id", |query| &query.parameter);
    let find_row = |id: &str| {
        let has_id = |row: &&Value| row.get_member(id_column).is_some_and(|value| *value.to_text() == *id.as_bytes());
        rows.iter().find(has_id).unwrap_or(&Value::Null)
    };
    let ids: Vec<_> = ids.iter().map(|id| KnownId { text: id, data: find_row(id) }).collect();
    let table_name = table.query.as_ref().map_or("", |query| &query.table_name);
    let evidence = CacheEvidence { ids: &ids, names: &[&table.proposal.name, table_name], id_column };
    infer_entry(samples, &evidence)
}

/// Returns the ids that `job`'s only cache extracts most often from the successful requests in `sample`.
fn collect_hottest_ids(job: &Job, sample: &LogSample) -> Vec<String> {
    let mut router = Router::new(job);
    let mut hit_counts = IndexMap::<String, usize>::new();
    for event in sample.events.iter().filter(|event| is_successful(event)) {
        router.route_event(event, |_, id| *hit_counts.entry(String::from_utf8_lossy(id).into()).or_default() += 1);
    }
    hit_counts.sort_by_cached_key(|_, hit_count| Reverse(*hit_count));
    hit_counts.into_keys().take(MAX_ID_COUNT).collect()
}
