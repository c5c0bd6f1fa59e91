//! Finds which ids Redis has an entry for, without querying the database.

use anyhow::Result;

use super::ownership::{EntryHandle, WriteLog};
use super::plan;
use crate::config::{CacheConfig, Job};
use crate::encode::TemplateContext;
use crate::redis::backend::{CacheBackend, KeyTtl};

/// Returns an entry's key, or `None` if its template reads a column.
pub fn render_key_from_id(job: &Job, cache: &CacheConfig, config_index: usize, id: &str) -> Option<Vec<u8>> {
    let parameters = plan::parse_id_parameters(cache, id);
    let scope = TemplateContext {
        parameters: &cache.parameters,
        parameter_values: &parameters,
        rows: &[],
        now_ms: 0,
        deadline_ms: 0,
        timezone: job.timezone,
    };
    scope.render_key(&cache.entries.get(config_index)?.key).ok()?
}

/// Returns whether the first entry of each id exists.
pub fn check_presence(
    job: &Job,
    cache: &CacheConfig,
    ids: &[&str],
    write_log: &WriteLog,
    backend: &mut dyn CacheBackend,
) -> Result<Vec<bool>> {
    let find_key = |id: &&str| match write_log.find_key(EntryHandle::new(&cache.name, 0, id)) {
        Some(recorded_key) => Some(recorded_key.to_vec()),
        None => render_key_from_id(job, cache, 0, id),
    };
    let keys: Vec<_> = ids.iter().map(find_key).collect();
    let known_keys: Vec<_> = keys.iter().flatten().map(Vec::as_slice).collect();
    let mut ttls = backend.get_ttls(&known_keys)?.into_iter();
    let mut is_present = Vec::with_capacity(keys.len());
    for key in &keys {
        let ttl = if key.is_some() { ttls.next() } else { None };
        is_present.push(ttl.is_some_and(|ttl| ttl != KeyTtl::Missing));
    }
    Ok(is_present)
}
