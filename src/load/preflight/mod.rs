//! Decides, before any write, whether each cache may be loaded, and with which TTLs.

mod application_ttl;
mod findings;
mod row_loss;

use std::time::Duration;

use anyhow::{Result, bail};

pub use application_ttl::TtlPolicy;

use super::LoadMode;
use super::batch::Batch;
use super::compare::{self, Comparison};
use super::context::LoadContext;
use super::deduplication::KeyDeduplicator;
use super::fetcher::EntryFetcher;
use super::memory_budget::estimate_entry_bytes;
use crate::common::error::format_error;
use crate::redis::backend::CacheBackend;
use crate::store::job_state::JobState;
use findings::{CacheFindings, Refusal};

/// The safety factor on the memory estimated from a sample.
const ESTIMATE_MARGIN: i64 = 2;
const MAX_SAMPLE_BYTES: usize = 48 << 20;
/// From a slow or rate-limited source, a sample ends after this long, once it has `MIN_SAMPLE_SIZE` ids.
const MAX_SAMPLE_DURATION: Duration = Duration::from_secs(3);
const MIN_SAMPLE_SIZE: u32 = 40;

/// Whether a load stops for lack of rows, and applies what earlier loads found.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum GuardPolicy {
    #[default]
    Enforce,
    /// `--force`.
    Override,
}

pub struct PreflightResult {
    /// A high estimate of the plan's memory.
    pub estimated_bytes: i64,
    /// One element for each cache.
    pub ttl_policies: Vec<TtlPolicy>,
}

pub struct Preflight<'a, 'f> {
    pub context: &'a LoadContext<'a>,
    pub fetcher: &'a mut EntryFetcher<'f>,
    pub backend: &'a mut dyn CacheBackend,
    pub guard_policy: GuardPolicy,
}

impl Preflight<'_, '_> {
    /// Checks each cache on its hottest ids, and stores the findings even if one forbids the load.
    pub fn run_checks(&mut self, state: &dyn JobState) -> Result<PreflightResult> {
        let context = self.context;
        let role_note = self.fetcher.get_primary_database().ok().and_then(|database| database.format_role_note());
        context.diagnostics.lock().notes.extend(role_note);
        let earlier_findings = findings::read_findings(state)?;
        let mut findings = earlier_findings.clone();
        if self.guard_policy == GuardPolicy::Override {
            findings.clear();
        }
        let mut result = PreflightResult { estimated_bytes: 0, ttl_policies: Vec::new() };
        let verdict = context.job.caches.iter().enumerate().try_for_each(|(cache_index, cache)| -> Result<()> {
            let cache_findings = findings.entry(cache.name.clone()).or_default();
            result.estimated_bytes += self.check_cache(cache_index, cache_findings)?;
            let ttl_policy = TtlPolicy::from_findings(cache, cache_findings);
            context.diagnostics.lock().notes.extend(ttl_policy.format_note(cache));
            result.ttl_policies.push(ttl_policy);
            Ok(())
        });
        let needs_write = findings != earlier_findings && !context.mode.is_dry_run();
        if needs_write && let Err(error) = findings::write_findings(state, &findings) {
            let warning = format!("cannot store the findings of the preflight checks: {}", format_error(&error));
            context.diagnostics.lock().warnings.push(warning);
        }
        verdict?;
        tracing::info!(estimated_bytes = result.estimated_bytes, "passed preflight checks");
        Ok(result)
    }

    /// Returns the estimated memory of the cache's entries.
    fn check_cache(&mut self, cache_index: usize, findings: &mut CacheFindings) -> Result<i64> {
        let context = self.context;
        let cache = &context.job.caches[cache_index];
        findings.refusal.take_if(|refusal| refusal.job_digest != context.job.digest);
        let sample = if context.mode.is_whole_plan() { self.fetch_sample(cache_index)? } else { None };
        if let Some(sample) = &sample {
            self.check_sample(sample, findings)?;
            self.check_plan_row_loss(cache_index)?;
        }
        if let Some(refusal) = &findings.refusal {
            bail!(
                "cache `{}`: an earlier comparison found that {}. Nothing was written. This verdict applies until the \
                 job file changes, a comparison passes, or a load has `--force`",
                cache.name,
                refusal.reason
            );
        }
        let Some(sample) = sample else { return Ok(0) };
        let max_entry_bytes = context.job.load.max_value_bytes as i64 * 2;
        let sizes = sample.entries.iter().map(|entry| estimate_entry_bytes(entry.as_entry_ref()).min(max_entry_bytes));
        let bytes_per_key = ESTIMATE_MARGIN * sizes.sum::<i64>() / sample.entries.len().max(1) as i64;
        Ok(bytes_per_key * context.plan.caches[cache_index].count_keys(cache) as i64)
    }

    /// Returns `None` if the cache has no ids, or has failed.
    fn fetch_sample(&mut self, cache_index: usize) -> Result<Option<Batch>> {
        let context = self.context;
        let sample_size = context.plan.caches[cache_index].count_ids().min(compare::SAMPLE_SIZE);
        let mut sample = self.fetch_ranks(cache_index, &Vec::from_iter(0..sample_size))?;
        // If every id fails, the cause is the cache's settings and not its rows.
        if let Some(mut sample) = sample.take_if(|sample| sample.failures.len() == sample.ranks.len()) {
            let error = sample.failures.swap_remove(0).error;
            context.fail_cache(cache_index, error.context(format!("cache `{}`", context.get_cache(&sample).name)))?;
        }
        Ok(sample)
    }

    /// Reads a prefix of `ranks`, within the limits on a sample's duration and memory.
    fn fetch_ranks(&mut self, cache_index: usize, ranks: &[u32]) -> Result<Option<Batch>> {
        let context = self.context;
        let deadline = context.clock.get_monotonic_time() + MAX_SAMPLE_DURATION;
        let mut sample: Option<Batch> = None;
        let mut id_count = 0;
        while id_count < ranks.len()
            && !context.stop_flag.is_set()
            && (id_count < MIN_SAMPLE_SIZE as usize || context.clock.get_monotonic_time() < deadline)
            && sample.as_ref().is_none_or(|sample| sample.estimate_memory_bytes() < MAX_SAMPLE_BYTES)
        {
            let end_index = ranks.len().min(id_count + context.get_batch_size(cache_index));
            let Some(batch) = context.fetch_prefix(self.fetcher, cache_index, &ranks[id_count..end_index])? else {
                return Ok(None);
            };
            id_count += batch.ranks.len();
            match &mut sample {
                Some(sample) => sample.append_batch(batch),
                None => sample = Some(batch),
            }
        }
        Ok(sample)
    }

    fn check_sample(&mut self, sample: &Batch, findings: &mut CacheFindings) -> Result<()> {
        let context = self.context;
        KeyDeduplicator::with_capacity(sample.entries.len()).register_keys(context, sample)?;
        if let Some(seconds) = application_ttl::measure_application_ttl(context, sample, self.backend)? {
            findings.application_ttl_seconds = Some(seconds);
        }
        if context.job.load.compares_entries {
            self.compare_entries(sample, findings)?;
        }
        if self.guard_policy == GuardPolicy::Enforce {
            row_loss::check_row_loss(context, sample, findings.had_rows, self.backend)?;
        }
        if matches!(context.mode, LoadMode::Full { .. }) {
            findings.had_rows = row_loss::has_mostly_rows(sample);
        }
        Ok(())
    }

    /// Checks a sample of the whole plan, because a staging database can have the hottest rows and few others.
    fn check_plan_row_loss(&mut self, cache_index: usize) -> Result<()> {
        let context = self.context;
        let id_count = context.plan.caches[cache_index].count_ids();
        let has_markers = context.job.caches[cache_index].entries.iter().any(|config| config.absent.is_some());
        let can_lose_entries = has_markers || !context.ownership.is_empty();
        if self.guard_policy == GuardPolicy::Override || id_count <= compare::SAMPLE_SIZE || !can_lose_entries {
            return Ok(());
        }
        let Some(sample) = self.fetch_ranks(cache_index, &select_spread_ranks(id_count))? else { return Ok(()) };
        // Missing keys do not count: most cold ids can lack rows, as after a scan for ids that do not exist.
        let had_rows = false;
        row_loss::check_row_loss(context, &sample, had_rows, self.backend)
    }

    fn compare_entries(&mut self, sample: &Batch, findings: &mut CacheFindings) -> Result<()> {
        let LoadContext { job, ownership, .. } = self.context;
        let cache = self.context.get_cache(sample);
        let comparison = Comparison::compare_batch(cache, sample, self.backend, |entry| ownership.is_owned(entry))?;
        if compare::is_shape_incompatible(comparison.application, comparison.other_shape) {
            let reason = format!(
                "{} of {} entries that the application wrote have another shape than ours: {}",
                comparison.other_shape,
                comparison.application,
                comparison.format_summary()
            );
            findings.refusal = Some(Refusal { job_digest: job.digest.clone(), reason: reason.clone() });
            bail!(
                "cache `{}`: {reason}. Nothing was written. `preheat check` shows details; `compare = false` under \
                 [load] disables this check",
                cache.name
            );
        }
        // A comparison of too few entries to forbid loading does not pass, unless most of them match.
        if 2 * comparison.other_shape < comparison.application {
            findings.refusal = None;
        }
        Ok(())
    }
}

/// Returns evenly spaced ranks below `id_count`, ordered so that the first `MIN_SAMPLE_SIZE` span the whole plan too.
fn select_spread_ranks(id_count: u32) -> Vec<u32> {
    let mut indexes = Vec::from_iter(0..compare::SAMPLE_SIZE);
    indexes.sort_by_key(|index| index % (compare::SAMPLE_SIZE / MIN_SAMPLE_SIZE));
    let compute_rank = |index| (u64::from(index) * u64::from(id_count) / u64::from(compare::SAMPLE_SIZE)) as u32;
    indexes.into_iter().map(compute_rank).collect()
}
