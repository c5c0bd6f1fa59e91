//! Omits the second read while the database proves that nothing has been committed since the load began.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;

use crate::hydrate::{CommitToken, TransactionSnapshot};
use crate::load::context::LoadContext;
use crate::load::fetcher::EntryFetcher;

/// A smaller load saves less than the queries of [`CommitMonitor::start`] cost.
const MIN_BATCH_COUNT: usize = 20;

#[derive(Default)]
pub struct CommitMonitor {
    /// The token from before every first read.
    initial_token: Option<CommitToken>,
    /// The caches whose rows cannot change without the token.
    covered_cache_indexes: Vec<usize>,
    /// Once it is set, the token is not read again.
    has_seen_commit: AtomicBool,
}

impl CommitMonitor {
    /// Call it before the workers start.
    pub fn start(context: &LoadContext, fetcher: &mut EntryFetcher) -> Result<CommitMonitor> {
        let min_id_count = MIN_BATCH_COUNT * context.job.load.batch_size.get();
        let mut cache_indexes = Vec::from_iter(0..context.job.caches.len());
        cache_indexes.retain(|&index| {
            context.plan.caches[index].count_ids() as usize >= min_id_count && !context.job.caches[index].is_immutable
        });
        if cache_indexes.is_empty() || context.mode.is_dry_run() {
            return Ok(CommitMonitor::default());
        }
        let initial_token = fetcher.read_commit_token()?;
        if initial_token.is_none() || !is_free_of_writers(&fetcher.snapshot_write_transactions()?) {
            return Ok(CommitMonitor::default());
        }
        let mut covered_cache_indexes = Vec::new();
        for cache_index in cache_indexes {
            if fetcher.is_covered_by_commit_token(cache_index)? {
                covered_cache_indexes.push(cache_index);
            }
        }
        tracing::info!(cache_count = covered_cache_indexes.len(), "monitoring the database for commits");
        Ok(CommitMonitor { initial_token, covered_cache_indexes, has_seen_commit: AtomicBool::new(false) })
    }

    /// Returns true if a read of the cache's rows now would equal every earlier read of this load.
    pub fn proves_rows_unchanged(&self, fetcher: &mut EntryFetcher, cache_index: usize) -> Result<bool> {
        if !self.covered_cache_indexes.contains(&cache_index) || self.has_seen_commit.load(Ordering::Relaxed) {
            return Ok(false);
        }
        let is_unchanged = fetcher.read_commit_token()? == self.initial_token;
        if !is_unchanged && !self.has_seen_commit.swap(true, Ordering::Relaxed) {
            tracing::info!("the database has commits, so the remaining batches are read twice");
        }
        Ok(is_unchanged)
    }
}

/// A commit can change the token just before it becomes visible. Its transaction is still listed then.
fn is_free_of_writers(snapshot: &TransactionSnapshot) -> bool {
    matches!(snapshot, TransactionSnapshot::Visible(transactions) if transactions.iter().all(|open| !open.has_written))
}
