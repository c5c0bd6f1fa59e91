//! Digests of an id's columns, which name the columns that differ between two reads.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::config::CacheConfig;
use crate::encode::Value;
use crate::hydrate::source::{FetchResult, SourceData, compute_digest};

/// Returns a digest of `result` that is equal in two reads if only `volatile` columns differ.
pub fn compute_stable_digest(cache: &CacheConfig, result: &FetchResult) -> u64 {
    if cache.volatile_columns.is_empty() {
        return result.digest;
    }
    let ColumnDigests(mut digests) = ColumnDigests::from_data(&result.data);
    if digests.is_empty() {
        return result.digest;
    }
    digests.retain(|name, _| !cache.is_volatile(name));
    compute_digest((digests, &result.key))
}

pub struct ColumnDigests(BTreeMap<Arc<str>, u64>);

impl ColumnDigests {
    pub fn from_data(data: &SourceData) -> ColumnDigests {
        let mut digests = BTreeMap::new();
        let (SourceData::Rows(rows) | SourceData::Encoded { rows, .. }) = data else { return ColumnDigests(digests) };
        for row in rows {
            let Value::Map(columns) = row else { continue };
            for (name, value) in columns {
                let digest = digests.entry(name.clone()).or_default();
                *digest = compute_digest((*digest, value));
            }
        }
        ColumnDigests(digests)
    }

    /// Omits a column that only one read has, so a deleted row has no changed column.
    pub fn list_changed_columns(&self, later: &ColumnDigests) -> Vec<Arc<str>> {
        let is_changed = |(name, digest): &(&Arc<str>, &u64)| later.0.get(*name).is_some_and(|other| other != *digest);
        self.0.iter().filter(is_changed).map(|(name, _)| name.clone()).collect()
    }
}
