//! The problems that cost a load some of its keys without ending it, and their messages.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::LoadReport;
use super::plan::Plan;
use crate::common::error::format_error;
use crate::config::Job;

const MAX_EXAMPLE_IDS: usize = 5;
/// Changed rows cause a warning if they have this share of a cache's planned requests.
const MIN_CHANGED_SHARE: f64 = 0.05;

#[derive(Default)]
struct FailedIds {
    count: u64,
    examples: Vec<String>,
    first_reason: String,
}

/// Rows that changed between the two reads without an invalidation of their keys.
#[derive(Default)]
struct ChangedRows {
    ranks: BTreeSet<u32>,
    columns: BTreeSet<Arc<str>>,
}

/// Maps are keyed by cache index.
#[derive(Default)]
pub struct Diagnostics {
    cache_errors: BTreeMap<usize, anyhow::Error>,
    failed_ids: BTreeMap<usize, FailedIds>,
    changed_rows: BTreeMap<usize, ChangedRows>,
    /// The number of entries that expired before their second read.
    pub lapsed_count: u64,
    /// The name of a write transaction that outlasted the wait for it.
    pub blocking_transaction: Option<String>,
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
}

impl Diagnostics {
    /// Retains the first error of each cache.
    pub fn add_cache_error(&mut self, cache_index: usize, error: anyhow::Error) {
        self.cache_errors.entry(cache_index).or_insert(error);
    }

    pub fn has_cache_failed(&self, cache_index: usize) -> bool {
        self.cache_errors.contains_key(&cache_index)
    }

    pub fn has_cache_errors(&self) -> bool {
        !self.cache_errors.is_empty()
    }

    /// Takes the first error if every cache that has ids has failed.
    pub fn take_total_failure(&mut self, plan: &Plan) -> Option<anyhow::Error> {
        let mut caches = plan.caches.iter().enumerate();
        if caches.any(|(cache_index, ids)| ids.count_ids() > 0 && !self.has_cache_failed(cache_index)) {
            return None;
        }
        self.cache_errors.pop_first().map(|(_, error)| error)
    }

    pub fn add_failed_id(&mut self, cache_index: usize, id: &str, error: &anyhow::Error) {
        let failed_ids = self.failed_ids.entry(cache_index).or_default();
        if failed_ids.count == 0 {
            failed_ids.first_reason = format_error(error);
        }
        if failed_ids.examples.len() < MAX_EXAMPLE_IDS {
            failed_ids.examples.push(id.escape_debug().to_string());
        }
        failed_ids.count += 1;
    }

    pub fn add_changed_row(&mut self, cache_index: usize, rank: u32, columns: Vec<Arc<str>>) {
        let changed_rows = self.changed_rows.entry(cache_index).or_default();
        changed_rows.ranks.insert(rank);
        changed_rows.columns.extend(columns);
    }

    pub fn append_messages(&self, job: &Job, plan: &Plan, report: &mut LoadReport) {
        let get_name = |cache_index: &usize| &job.caches[*cache_index].name;
        let warnings = &mut report.warnings;
        warnings.extend_from_slice(&self.warnings);
        report.notes.extend_from_slice(&self.notes);
        for (cache_index, error) in &self.cache_errors {
            warnings.push(format!("cache `{}` failed: {}", get_name(cache_index), format_error(error)));
        }
        for (cache_index, FailedIds { count, examples, first_reason }) in &self.failed_ids {
            let (name, ids) = (get_name(cache_index), examples.join(", "));
            warnings.push(format!("cache `{name}`: skipped {count} ids, including {ids}: {first_reason}"));
        }
        for (cache_index, changed_rows) in &self.changed_rows {
            let share = plan.caches[*cache_index].compute_request_share(&changed_rows.ranks);
            let columns: Vec<_> = changed_rows.columns.iter().map(|name| format!("`{name}`")).collect();
            let message = format!(
                "cache `{}`: {} hot ids ({:.0}% of its planned requests) were not loaded, because {} changed between \
                 the two reads. After an update or behind a lagging replica, load again. Only if these changes never make \
                 an entry stale, list the column in `volatile`",
                get_name(cache_index),
                changed_rows.ranks.len(),
                100.0 * share,
                columns.join(", ")
            );
            if share >= MIN_CHANGED_SHARE { warnings.push(message) } else { report.notes.push(message) }
        }
        if self.lapsed_count > 0 {
            warnings.push(format!(
                "{} keys expired before their second read, and count as unverified: `ttl` and `load.probation` must \
                 exceed `load.settle` plus the duration of two reads",
                self.lapsed_count
            ));
        }
        if let Some(transaction) = &self.blocking_transaction {
            warnings.push(format!(
                "the load stopped, because {transaction} stayed open in the database for over half of \
                 `load.probation`, and its commit could make entries stale: load again after it ends"
            ));
        }
    }
}
