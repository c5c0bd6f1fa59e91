//! Selects the parts of a request that are stored. Query strings carry tokens, so unused parameters are dropped.

use std::collections::BTreeSet;

use super::query_string::split_query;
use crate::common::event::EVENT_COLUMNS;
use crate::config::{CacheConfig, Job};

/// The stored name of the entire query string.
const WHOLE_QUERY: &str = "query";
/// Marks a stored name as a query parameter.
const PARAMETER_PREFIX: char = '?';

pub struct StoredFieldFilter {
    stores_whole_query: bool,
    query_parameters: Vec<String>,
    /// Extra fields, `?name` for each query parameter, and `query` for the entire query string.
    pub names: BTreeSet<String>,
}

impl StoredFieldFilter {
    pub fn new(job: &Job) -> StoredFieldFilter {
        let mut names: BTreeSet<_> = job.caches.iter().flat_map(list_required_names).collect();
        names.extend(job.extra_fields.iter().cloned());
        if job.logs.retained_fields.iter().any(|name| name.eq_ignore_ascii_case(WHOLE_QUERY)) {
            names.insert(WHOLE_QUERY.into());
        }
        names.retain(|name| {
            name.starts_with(PARAMETER_PREFIX) || name == WHOLE_QUERY || job.extra_fields.contains(name)
        });
        let query_parameters =
            names.iter().filter_map(|name| name.strip_prefix(PARAMETER_PREFIX)).map(str::to_owned).collect();
        StoredFieldFilter { stores_whole_query: names.contains(WHOLE_QUERY), query_parameters, names }
    }

    /// Returns the names that `cache` requires and that events stored with `stored_names` do not have.
    pub fn find_missing_names(cache: &CacheConfig, stored_names: &BTreeSet<String>) -> Vec<String> {
        let is_stored = |name: &String| {
            if name.starts_with(PARAMETER_PREFIX) {
                stored_names.contains(name) || stored_names.contains(WHOLE_QUERY)
            } else {
                stored_names.iter().any(|stored_name| stored_name.eq_ignore_ascii_case(name))
            }
        };
        list_required_names(cache).filter(|name| !is_stored(name)).collect()
    }

    /// Returns the part of `query` to store.
    #[inline(always)]
    pub fn filter_query<'a>(&self, query: &'a [u8], buffer: &'a mut Vec<u8>) -> &'a [u8] {
        if self.stores_whole_query {
            query
        } else if self.query_parameters.is_empty() || query.is_empty() {
            &[]
        } else {
            self.select_parameters(query, buffer)
        }
    }

    fn select_parameters<'a>(&self, query: &[u8], buffer: &'a mut Vec<u8>) -> &'a [u8] {
        buffer.clear();
        for pair in split_query(query) {
            if !self.query_parameters.iter().any(|name| pair.has_name(name.as_bytes())) {
                continue;
            }
            if !buffer.is_empty() {
                buffer.push(b'&');
            }
            buffer.extend_from_slice(pair.name);
            buffer.push(b'=');
            buffer.extend_from_slice(pair.value);
        }
        buffer
    }
}

/// Lists what `cache` reads in addition to the columns that are always stored.
fn list_required_names(cache: &CacheConfig) -> impl Iterator<Item = String> {
    let query_patterns = cache.patterns.iter().flat_map(|pattern| &pattern.query);
    let parameters = query_patterns.map(|(name, _)| format!("{PARAMETER_PREFIX}{name}"));
    let fields = cache.fields.values().filter_map(|field| match field.source_field.to_lowercase().as_str() {
        WHOLE_QUERY => Some(WHOLE_QUERY.into()),
        name if EVENT_COLUMNS.contains(&name) => None,
        _ => Some(field.source_field.clone()),
    });
    parameters.chain(fields)
}
