//! Analysis of stored traffic and plans. Nothing here connects to Redis or the database.

pub mod backtest;
mod eviction;
pub mod query;
pub mod report;
pub mod simulate;
pub mod top;
mod trace;

pub use eviction::EvictionPolicy;

use anyhow::Result;

use crate::config::Job;
use crate::count::recount::MergeMode;
use crate::store::{Manifest, Store};

/// A store and one version of its manifest.
struct StoreSnapshot {
    store: Store,
    manifest: Manifest,
}

impl StoreSnapshot {
    /// Opens the job's store, first rebuilding any counts that were made with other settings.
    fn open(job: &Job) -> Result<StoreSnapshot> {
        if crate::ingest::needs_reconciliation(job, &Store::open(&job.store)?.read_manifest()?, MergeMode::Merge) {
            let store = Store::open(&job.store)?;
            crate::ingest::reconcile_counts(job, &store, MergeMode::Merge)?;
            store.close()?;
        }
        let store = Store::open(&job.store)?;
        let manifest = store.read_manifest()?;
        Ok(StoreSnapshot { store, manifest })
    }
}
