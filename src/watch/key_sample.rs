//! A sample of one cache's planned keys. Their TTLs show when entries are lost, and when they are about to expire.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use foldhash::HashMap;

use crate::config::{CacheConfig, Job};
use crate::load::ownership::{EntryHandle, WriteLog};
use crate::load::plan::RankedIds;
use crate::load::presence::render_key_from_id;
use crate::load::{LoadReport, Outcome};
use crate::redis::backend::{CacheBackend, KeyTtl};

/// For each entry of the cache.
const KEYS_PER_MASTER: u64 = 256;
/// Fewer missing keys than this percentage are attributed to the application's invalidations.
const MIN_LOSS_PERCENT: usize = 5;
/// The sampling error that is tolerated, in standard deviations.
const MAX_STANDARD_ERRORS: f64 = 4.0;
/// How long a key without a TTL is expected to exist after each observation.
const PERSISTENT_LIFETIME: Duration = Duration::from_hours(24 * 365);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum KeyRole {
    Entry { config_index: usize },
    BloomFilter,
    Ranking,
}

#[derive(Clone, Copy, PartialEq)]
enum Expectation {
    /// No load has shown whether the key can exist.
    Unknown,
    /// The last load left the key missing: for example, its id has no row.
    Absent,
    PresentUntil(Instant),
}

struct SampledKey {
    key: Vec<u8>,
    role: KeyRole,
    /// The number of planned entries that it represents.
    sample_weight: f64,
    expectation: Expectation,
    /// From the latest observation.
    ttl: KeyTtl,
}

#[derive(Default)]
struct LossCounter {
    expected_count: usize,
    missing_count: usize,
}

impl LossCounter {
    fn is_loss(&self) -> bool {
        let is_significant =
            self.missing_count > 1 && 100 * self.missing_count >= MIN_LOSS_PERCENT * self.expected_count;
        is_significant || self.missing_count == self.expected_count
    }
}

#[derive(Default)]
pub struct KeySample {
    keys: Vec<SampledKey>,
    /// Whether the cache has planned ids, but no key of theirs is known, because keys depend on rows.
    pub has_unknown_keys: bool,
}

pub struct Sampler<'a> {
    pub job: &'a Job,
    pub write_log: WriteLog,
    pub master_count: usize,
}

impl Sampler<'_> {
    /// Takes ids at equal distances in rank.
    pub fn sample_keys(&self, cache: &CacheConfig, ids: &RankedIds) -> KeySample {
        let mut sample = KeySample::default();
        for (config_index, entry) in cache.entries.iter().enumerate() {
            let id_count = entry.max_id_count.min(ids.count_ids().into());
            let sample_size = id_count.min(KEYS_PER_MASTER * self.master_count as u64);
            for index in 0..sample_size {
                let id = ids.get((index * id_count / sample_size) as u32);
                let recorded_key = self.write_log.find_key(EntryHandle::new(&cache.name, config_index, id));
                let key = recorded_key.map(Vec::from).or_else(|| render_key_from_id(self.job, cache, config_index, id));
                if let Some(key) = key {
                    sample.add_key(key, KeyRole::Entry { config_index }, id_count as f64 / sample_size as f64);
                }
            }
        }
        sample.has_unknown_keys = sample.keys.is_empty() && ids.count_ids() > 0;
        if let Some(bloom) = &cache.bloom {
            sample.add_key(bloom.key.clone().into(), KeyRole::BloomFilter, 0.0);
        }
        if let Some(ranking) = &cache.ranking
            && ids.count_ids() > 0
        {
            sample.add_key(ranking.key.clone().into(), KeyRole::Ranking, 0.0);
        }
        sample
    }
}

impl KeySample {
    fn add_key(&mut self, key: Vec<u8>, role: KeyRole, sample_weight: f64) {
        self.keys.push(SampledKey {
            key,
            role,
            sample_weight,
            expectation: Expectation::Unknown,
            ttl: KeyTtl::Missing,
        });
    }

    /// Reads the TTLs. A key is never expected to expire sooner than before: a shortened TTL is a loss.
    pub fn observe_keys(&mut self, backend: &mut dyn CacheBackend) -> Result<()> {
        let now = Instant::now();
        let keys: Vec<_> = self.keys.iter().map(|sampled| sampled.key.as_slice()).collect();
        let ttls = backend.get_ttls(&keys)?;
        for (sampled, ttl) in self.keys.iter_mut().zip(ttls) {
            sampled.ttl = ttl;
            let expiry_time = match ttl {
                KeyTtl::Missing => continue,
                KeyTtl::Persistent => now + PERSISTENT_LIFETIME,
                KeyTtl::Remaining(remaining) => now + remaining,
            };
            sampled.expectation = match sampled.expectation {
                Expectation::PresentUntil(previous_time) => Expectation::PresentUntil(previous_time.max(expiry_time)),
                _ => Expectation::PresentUntil(expiry_time),
            };
        }
        Ok(())
    }

    /// After a load, stops expecting the missing entries, except those that `previous` had and the load could not restore.
    pub fn accept_missing_keys(&mut self, previous: &KeySample, was_restorable: impl Fn(&[u8]) -> bool) {
        let previous_expectations: HashMap<_, _> =
            previous.keys.iter().map(|sampled| (&sampled.key, sampled.expectation)).collect();
        let entries = self.keys.iter_mut().filter(|sampled| matches!(sampled.role, KeyRole::Entry { .. }));
        for sampled in entries.filter(|sampled| sampled.ttl == KeyTtl::Missing) {
            sampled.expectation = match previous_expectations.get(&sampled.key) {
                Some(&present @ Expectation::PresentUntil(_)) if !was_restorable(&sampled.key) => present,
                _ => Expectation::Absent,
            };
        }
    }

    /// Returns the address of each master that has lost keys of one role before their expiry.
    pub fn find_lost_masters(&self, backend: &dyn CacheBackend) -> Vec<String> {
        let now = Instant::now();
        let mut counters = BTreeMap::<_, LossCounter>::new();
        for sampled in &self.keys {
            let is_expected = match sampled.expectation {
                Expectation::Unknown => true,
                Expectation::Absent => false,
                Expectation::PresentUntil(expiry_time) => expiry_time > now,
            };
            if is_expected {
                let counter = counters.entry((backend.get_master_address(&sampled.key), sampled.role)).or_default();
                counter.expected_count += 1;
                counter.missing_count += usize::from(sampled.ttl == KeyTtl::Missing);
            }
        }
        counters.into_iter().filter(|(_, counter)| counter.is_loss()).map(|((address, _), _)| address.into()).collect()
    }

    /// Returns the time until the first key expires, which is zero if one has disappeared.
    pub fn get_min_ttl(&self) -> Option<Duration> {
        let get_ttl = |sampled: &SampledKey| match (sampled.ttl, sampled.expectation) {
            (KeyTtl::Remaining(remaining), _) => Some(remaining),
            (KeyTtl::Missing, Expectation::PresentUntil(_)) => Some(Duration::ZERO),
            _ => None,
        };
        self.keys.iter().filter_map(get_ttl).min()
    }

    pub fn estimate_present_entries(&self) -> f64 {
        self.keys.iter().filter(|sampled| sampled.ttl != KeyTtl::Missing).map(|sampled| sampled.sample_weight).sum()
    }

    /// Returns `None` without sampled entries.
    pub fn get_present_share(&self) -> Option<f64> {
        let entry_count: f64 = self.keys.iter().map(|sampled| sampled.sample_weight).sum();
        (entry_count > 0.0).then(|| self.estimate_present_entries().abs() / entry_count)
    }
}

/// Whether `present_count`, an estimate from samples taken after a load, is significantly below the keys that it wrote.
pub fn is_loss_during_load(report: &LoadReport, present_count: f64) -> bool {
    let written_outcomes = [Outcome::Written, Outcome::Renewed, Outcome::Replaced, Outcome::Invalidated];
    let written_count: u64 = written_outcomes.into_iter().map(|outcome| report.outcomes[outcome]).sum();
    let planned_count = report.planned.max(1) as f64;
    let written_share = written_count as f64 / planned_count;
    let standard_error = (written_share * (1.0 - written_share) / KEYS_PER_MASTER as f64).sqrt();
    let tolerance = MIN_LOSS_PERCENT as f64 / 100.0 + MAX_STANDARD_ERRORS * standard_error;
    present_count / planned_count < written_share - tolerance
}
