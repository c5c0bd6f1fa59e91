//! Compares the entries that a load would write with those that the application has written.

use std::time::Duration;

use anyhow::Result;
use humantime::format_duration;

use super::missing_keys::{diagnose_missing_keys, recommend_replay};
use super::{CheckReport, Level};
use crate::common::time::Timestamp;
use crate::config::{CacheConfig, Job};
use crate::load::batch::Batch;
use crate::load::compare::Comparison;
use crate::load::compare::time_probe::TimeVariants;
use crate::load::ownership::Ownership;
use crate::load::plan::RankedIds;
use crate::redis::backend::check_permissions;
use crate::redis::{self, Client};
use crate::setup::key_sample::{KeySample, sample_databases};
use crate::setup::replay_reason::{self, ReplayReason};

/// The number of the application's entries needed to estimate its TTL.
const MIN_TTL_SAMPLE_COUNT: u64 = 3;
/// `ttl` gets a warning above this multiple of the longest remaining TTL among the application's entries.
const MAX_TTL_RATIO: i64 = 4;

pub struct EntryChecker<'a> {
    job: &'a Job,
    client: Client,
    ownership: Ownership,
    /// Sampled on first use.
    key_samples: Option<Vec<KeySample>>,
}

impl<'a> EntryChecker<'a> {
    pub fn new(job: &'a Job, mut client: Client) -> Result<EntryChecker<'a>> {
        let ownership = Ownership::read(job, &mut client, Timestamp::now())?;
        Ok(EntryChecker { job, client, ownership, key_samples: None })
    }

    /// Checks the ACL for one of the cache's keys and for the job's metadata keys.
    pub fn check_permissions(&mut self, batch: &Batch) -> Result<()> {
        if let Some(item) = batch.entries.iter().find(|item| !item.key.is_empty()) {
            check_permissions(&mut self.client, &item.key)?;
        }
        check_permissions(&mut self.client, redis::build_metadata_key(self.job, "check").as_bytes())
    }

    pub fn check_entries(
        &mut self,
        cache: &CacheConfig,
        ids: &RankedIds,
        batch: &Batch,
        time_variants: &TimeVariants,
        report: &mut CheckReport,
    ) -> Result<()> {
        let comparison = Comparison::compare_ignoring_times(cache, batch, time_variants, &mut self.client, |entry| {
            self.ownership.is_owned(entry)
        })?;
        let samples = match &mut self.key_samples {
            Some(samples) => samples,
            empty => empty.insert(sample_databases(&mut self.client)?),
        };
        report_differences(cache, &comparison, report);
        if comparison.application > 0 {
            if let Some(sample) = samples.first_mut() {
                check_replay_reasons(sample, batch, &comparison, cache, report)?;
            }
        } else if comparison.sampled > 0 {
            let advice = diagnose_missing_keys(self.job, ids, batch, samples)?;
            let advice =
                advice.unwrap_or_else(|| "check again when the application has cached some of these ids".into());
            report.add_finding(Level::Warning, &cache.name, advice);
        }
        check_ttl(cache, &comparison, report);
        report.caches.insert(cache.name.clone(), comparison);
        Ok(())
    }
}

fn check_replay_reasons(
    sample: &mut KeySample,
    batch: &Batch,
    comparison: &Comparison,
    cache: &CacheConfig,
    report: &mut CheckReport,
) -> Result<()> {
    let keys: Vec<_> = batch.entries.iter().filter_map(|entry| String::from_utf8(entry.key.clone()).ok()).collect();
    match replay_reason::inspect_keys(sample, &keys)? {
        // A command or a column can supply the bytes of an object.
        Some(ReplayReason::Objects) if comparison.other_shape == 0 => {}
        Some(reason) => report.add_finding(Level::Error, &cache.name, recommend_replay(reason)),
        None => {}
    }
    Ok(())
}

fn report_differences(cache: &CacheConfig, comparison: &Comparison, report: &mut CheckReport) {
    let Comparison { present, sampled, application, identical, .. } = comparison;
    let summary = format!("{present} of {sampled} sampled keys are in Redis; {application} are the application's own");
    if *application == 0 {
        report.add_finding(Level::Warning, &cache.name, format!("{summary}, so nothing was compared"));
    } else {
        report.add_finding(Level::Ok, &cache.name, format!("{summary}, {identical} of them the same as ours"));
    }
    if !comparison.differences.is_empty() {
        let is_mostly_incompatible = 2 * comparison.other_shape > comparison.application;
        let level = if is_mostly_incompatible { Level::Error } else { Level::Warning };
        let message = format!("the job's entries differ from the application's: {}", comparison.format_summary());
        report.add_finding(level, &cache.name, message);
    }
}

fn check_ttl(cache: &CacheConfig, comparison: &Comparison, report: &mut CheckReport) {
    let Some(application_ttl_seconds) = comparison.longest_ttl_seconds else { return };
    let job_ttl = cache.entries.iter().map(|entry| entry.ttl).max().unwrap_or_default();
    let is_excessive = job_ttl.as_secs() as i64 > MAX_TTL_RATIO * application_ttl_seconds;
    if is_excessive && comparison.application >= MIN_TTL_SAMPLE_COUNT {
        let message = format!(
            "`ttl` is {}, but the application's entries expire within {}: \
             after a change that it does not invalidate, a loaded entry would be stale for much longer",
            format_duration(job_ttl),
            format_duration(Duration::from_secs(application_ttl_seconds as u64))
        );
        report.add_finding(Level::Warning, &cache.name, message);
    }
}
