//! Removes the keys that loads wrote, and no others.

use anyhow::Result;
use serde::Serialize;

use super::mode::LoadLock;
use super::ownership::{EntryHandle, Ownership, Provenance};
use super::plan::Plan;
use super::presence::render_key_from_id;
use crate::common::error::format_error;
use crate::common::stop_flag::StopFlag;
use crate::common::time::Timestamp;
use crate::config::{Encoding, Job};
use crate::redis::backend::{CacheBackend, EntryRef, Finalization, KeyTtl, StoredValue};

/// Small, because the sizes of the values are not known before they are read.
const BATCH_SIZE: usize = 100;

#[derive(Debug, Default, Serialize)]
pub struct UnloadReport {
    #[serde(rename = "removed")]
    pub removed_count: u64,
    /// The number of Bloom filters and rankings.
    #[serde(rename = "removed_auxiliary")]
    pub removed_auxiliary_count: u64,
    pub notes: Vec<String>,
    #[serde(rename = "attention")]
    pub warnings: Vec<String>,
}

struct Unloader<'a> {
    ownership: &'a Ownership,
    backend: &'a mut dyn CacheBackend,
    lock: &'a dyn LoadLock,
    stop_flag: &'a StopFlag,
    report: UnloadReport,
}

/// The records are deleted last, so an interrupted call can be repeated.
pub fn unload_job(
    job: &Job,
    backend: &mut dyn CacheBackend,
    lock: &dyn LoadLock,
    stop_flag: &StopFlag,
) -> Result<UnloadReport> {
    let ownership = Ownership::read(job, backend, Timestamp::now())?;
    let mut unloader = Unloader { ownership: &ownership, backend, lock, stop_flag, report: UnloadReport::default() };
    ownership.drain_recorded_entries(|entries| unloader.remove_owned_entries(entries))?;
    // The records in Redis have digests and no keys, so an entry that only they list is found through the plan.
    if ownership.write_log.has_live_records() {
        match Plan::read(job, None, usize::MAX) {
            Ok(plan) => unloader.remove_planned_entries(job, &plan)?,
            Err(error) => unloader.report.warnings.push(format!(
                "entries that the store has no record of may remain, because the plan is unavailable: {}",
                format_error(&error)
            )),
        }
    }
    let mut report = unloader.report;
    let release_report = ownership.release_pins(job, backend, |_| false)?;
    report.notes.extend(release_report.format_note(job));
    for cache in &job.caches {
        let keys = cache.bloom.iter().map(|bloom| &bloom.key).chain(cache.ranking.iter().map(|ranking| &ranking.key));
        for key in keys {
            report.removed_auxiliary_count += u64::from(backend.unlink_key(key)?);
        }
    }
    ownership.compact_records(backend, Timestamp::now())?;
    Ok(report)
}

impl Unloader<'_> {
    fn remove_planned_entries(&mut self, job: &Job, plan: &Plan) -> Result<()> {
        for (cache, ids) in job.caches.iter().zip(&plan.caches) {
            for (config_index, config) in cache.entries.iter().enumerate() {
                let ownership = self.ownership;
                let find_key = |rank: u32| {
                    let handle = EntryHandle::new(&cache.name, config_index, ids.get(rank));
                    let recorded_key = ownership.write_log.find_key(handle).map(Vec::from);
                    recorded_key.or_else(|| render_key_from_id(job, cache, config_index, ids.get(rank)))
                };
                let ranks: Vec<_> = (0..ids.count_ids()).collect();
                for ranks in ranks.chunks(BATCH_SIZE) {
                    let keys: Vec<_> = ranks.iter().copied().filter_map(find_key).collect();
                    let is_hash = config.encoding == Encoding::Hash;
                    let entries: Vec<_> = keys.iter().map(|key| EntryRef { key, value: &[], is_hash }).collect();
                    self.remove_owned_entries(&entries)?;
                }
            }
        }
        Ok(())
    }

    fn remove_owned_entries(&mut self, entries: &[EntryRef]) -> Result<()> {
        for entries in entries.chunks(BATCH_SIZE) {
            anyhow::ensure!(!self.stop_flag.is_set(), "interrupted by a signal: run `preheat unload` again");
            anyhow::ensure!(self.lock.is_lease_valid(), "the lock was lost: run `preheat unload` again");
            let stored_values = self.backend.read_values(entries)?;
            let ttls = self.backend.get_ttls(&entries.iter().map(|entry| entry.key).collect::<Vec<_>>())?;
            let now = Timestamp::now();
            let mut unlinks = Vec::new();
            for ((entry, stored_value), ttl) in entries.iter().zip(&stored_values).zip(ttls) {
                let StoredValue::Value(value) = stored_value else { continue };
                let entry = entry.with_value(value);
                let is_owned = match self.ownership.get_provenance(entry, ttl, now) {
                    Provenance::Verified | Provenance::Unverified => true,
                    // With a sliding expiration, the application extends the TTL of an entry that a load wrote.
                    Provenance::ModifiedTtl => ttl != KeyTtl::Persistent,
                    Provenance::Application => false,
                };
                if is_owned {
                    self.ownership.write_log.supersede_entry(entry);
                    unlinks.push(Finalization::unlink(entry));
                }
            }
            let matches = self.backend.finalize_entries(&unlinks)?;
            self.report.removed_count += matches.into_iter().filter(|&is_match| is_match).count() as u64;
        }
        Ok(())
    }
}
