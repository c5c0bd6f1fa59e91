//! The keys that describe a whole cache, and not one id: Bloom filters and rankings.

mod bloom;
mod ranking;

use std::time::Duration;

use anyhow::{Result, bail};

pub use bloom::BloomReport;

use super::LoadMode;
use super::context::LoadContext;
use super::fetcher::EntryFetcher;
use super::memory_budget::{KeyPurpose, MemoryBudget};
use crate::common::error::{ErrorKind, format_error};
use crate::redis::backend::{CacheBackend, StagedValue, WriteResult};

#[derive(Default)]
pub struct AuxiliaryReport {
    pub filters: Vec<BloomReport>,
    pub warnings: Vec<String>,
}

/// Publishes the auxiliary keys of one cache.
struct Publisher<'a> {
    backend: &'a mut dyn CacheBackend,
    budget: &'a MemoryBudget<'a>,
    ttl: Duration,
    report: &'a mut AuxiliaryReport,
}

impl Publisher<'_> {
    /// Replaces `key` if Redis has `peak_bytes` available, and adds a warning otherwise. Returns whether it did.
    fn publish_key(&mut self, key: &str, value: StagedValue, peak_bytes: usize) -> Result<bool> {
        let fits = self.budget.reserve_key(self.backend, key, peak_bytes, KeyPurpose::Auxiliary)?;
        let result = if fits { self.backend.build_and_swap(key, value, self.ttl)? } else { WriteResult::OutOfMemory };
        match result {
            WriteResult::Written => tracing::info!(key, "published auxiliary key"),
            WriteResult::OutOfMemory => {
                self.report.warnings.push(format!("skipped {key}: Redis does not have {peak_bytes} bytes available"));
            }
            WriteResult::Conflict => bail!("its staging key was deleted or evicted from Redis"),
        }
        Ok(result == WriteResult::Written)
    }

    /// The entries do not depend on an auxiliary key, so only an unavailable server fails the load.
    fn warn_on_error(&mut self, key: &str, result: Result<()>) -> Result<()> {
        match result {
            Err(error) if ErrorKind::from_error(&error) != ErrorKind::Transient => {
                self.report.warnings.push(format!("skipped {key}: {}", format_error(&error)));
                Ok(())
            }
            result => result,
        }
    }
}

/// Does nothing without the lock, because concurrent loads would share the staging keys.
pub fn publish_auxiliary_keys(
    context: &LoadContext,
    fetcher: &mut EntryFetcher,
    backend: &mut dyn CacheBackend,
) -> Result<AuxiliaryReport> {
    let mut report = AuxiliaryReport::default();
    if !matches!(context.mode, LoadMode::Full { .. }) {
        return Ok(report);
    }
    for (cache, ids) in context.job.caches.iter().zip(&context.plan.caches) {
        let Some(ttl) = cache.entries.first().map(|config| config.ttl) else { continue };
        let mut publisher = Publisher { backend: &mut *backend, budget: &context.budget, ttl, report: &mut report };
        if let Some(config) = &cache.bloom {
            let result = bloom::publish_filter(&mut publisher, cache, config, fetcher.get_primary_database()?);
            publisher.warn_on_error(&config.key, result)?;
        }
        if let Some(config) = &cache.ranking {
            let result = ranking::publish_ranking(&mut publisher, config, ids);
            publisher.warn_on_error(&config.key, result)?;
        }
    }
    Ok(report)
}
