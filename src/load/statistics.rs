//! Accumulates the outcomes of all workers.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;

use super::batch::{Batch, CacheEntry, count_entries};
use super::context::LoadContext;
use super::outcome::{EntryOutcome, Outcome, OutcomeCounts};
use super::report::{ExpiryCounts, ExpiryHistogram, KeyReport, LoadReport, ShardReport};
use crate::common::progress::Progress;
use crate::redis::backend::CacheBackend;

const MAX_REPORTED_KEYS: usize = 20;

pub struct LoadStatistics<'a> {
    context: &'a LoadContext<'a>,
    progress: &'a dyn Progress,
    totals: Mutex<Totals>,
}

#[derive(Default)]
struct Totals {
    outcomes: OutcomeCounts,
    loaded_bytes: u64,
    pinned_count: u64,
    /// The sum of the scores of the cached keys.
    cached_score: f64,
    shards_by_address: BTreeMap<String, ShardTotals>,
    expiries: ExpiryCounts,
    expiries_without_jitter: ExpiryCounts,
    /// The sum of the scores of the keys that expire in each second.
    scores_by_expiry: foldhash::HashMap<i64, f64>,
    hottest_keys: Vec<KeyReport>,
    oversized_keys: Vec<KeyReport>,
}

#[derive(Default, Clone, Copy)]
struct ShardTotals {
    key_count: u64,
    score: f64,
}

impl<'a> LoadStatistics<'a> {
    pub fn new(context: &'a LoadContext<'a>, progress: &'a dyn Progress) -> LoadStatistics<'a> {
        LoadStatistics { context, progress, totals: Mutex::default() }
    }

    /// Records final outcomes. Each entry is recorded once.
    pub fn record_outcomes(&self, backend: &dyn CacheBackend, batch: &Batch, outcomes: &[EntryOutcome]) {
        let context = self.context;
        let now_millis = context.clock.get_wall_time().as_micros() / 1000;
        let get_expiry_second = |ttl: Duration| (now_millis + ttl.as_millis() as i64) / 1000;
        let mut shards_by_node = Vec::<ShardTotals>::new();
        let totals = &mut *self.totals.lock();
        for &EntryOutcome { entry_index, outcome } in outcomes {
            let entry = &batch.entries[entry_index];
            let rank = batch.get_rank(entry);
            // An id's requests are divided among its entries and copies.
            let id_score = f64::from(context.plan.caches[batch.cache_index].scores[rank as usize]);
            let score = id_score / count_entries(context.get_cache(batch), rank) as f64;
            totals.outcomes[outcome] += 1;
            if outcome.is_cached() {
                totals.cached_score += score;
            }
            if !entry.key.is_empty() {
                let node_index = backend.get_node_index(&entry.key);
                shards_by_node.resize(shards_by_node.len().max(node_index + 1), ShardTotals::default());
                shards_by_node[node_index].key_count += 1;
                shards_by_node[node_index].score += score;
            }
            if outcome.is_loaded() {
                totals.loaded_bytes += entry.get_size_bytes() as u64;
                if context.is_persistent(batch, entry) {
                    totals.pinned_count += 1;
                } else {
                    *totals.scores_by_expiry.entry(get_expiry_second(entry.ttl)).or_default() += score;
                    *totals.expiries.entry(get_expiry_second(entry.ttl)).or_default() += 1;
                    *totals.expiries_without_jitter.entry(get_expiry_second(entry.ttl_without_jitter)).or_default() +=
                        1;
                }
            }
            if context.mode.is_dry_run() && (rank as usize) < MAX_REPORTED_KEYS {
                totals.hottest_keys.push(self.describe_key(batch, entry, outcome));
            }
            if outcome == Outcome::TooLarge && totals.oversized_keys.len() < MAX_REPORTED_KEYS {
                totals.oversized_keys.push(self.describe_key(batch, entry, outcome));
            }
        }
        for (node_index, shard) in shards_by_node.into_iter().enumerate().filter(|(_, shard)| shard.key_count > 0) {
            let total = totals.shards_by_address.entry(backend.get_node_address(node_index).into()).or_default();
            total.key_count += shard.key_count;
            total.score += shard.score;
        }
        self.progress.add_progress(outcomes.len() as u64);
    }

    /// Records keys that the load abandoned before it wrote them.
    pub fn record_not_reached(&self, key_count: u64) {
        // The master of an unread id is unknown, so a load of one master counts only the keys that it has processed.
        if self.context.mode.get_master_filter().is_none() {
            self.totals.lock().outcomes[Outcome::NotReached] += key_count;
        }
    }

    fn describe_key(&self, batch: &Batch, entry: &CacheEntry, outcome: Outcome) -> KeyReport {
        KeyReport {
            rank: batch.get_rank(entry),
            key: self.context.format_key(batch, entry),
            bytes: batch.get_value_bytes(entry),
            ttl_seconds: (!self.context.is_persistent(batch, entry)).then_some(entry.ttl.as_secs() as i64),
            outcome,
        }
    }

    pub fn build_report(&self, planned_count: u64) -> LoadReport {
        let LoadContext { plan, mode, throttles, clock, .. } = self.context;
        let mut totals = std::mem::take(&mut *self.totals.lock());
        totals.hottest_keys.sort_by_key(|key| key.rank);
        let current_second = clock.get_wall_time().as_micros() / 1_000_000;
        let is_past = |second: i64| second < current_second && !mode.is_dry_run();
        let expired_count: u64 =
            totals.expiries.iter().filter(|(second, _)| is_past(**second)).map(|(_, count)| count).sum();
        let expired_score: f64 =
            totals.scores_by_expiry.iter().filter(|(second, _)| is_past(**second)).map(|(_, score)| score).sum();
        let expiry_warning = (expired_count > 0).then(|| {
            format!(
                "{expired_count} loaded keys expired before the load ended, because it took longer than their `ttl`"
            )
        });
        let total_score: f64 = plan.caches.iter().map(|ids| ids.total_score).sum();
        let planned_score = plan.caches.iter().flat_map(|ids| &ids.scores).map(|&score| f64::from(score)).sum();
        let get_coverage = |score: f64| (total_score > 0.0).then(|| (score / total_score).min(1.0));
        let shard_score: f64 = totals.shards_by_address.values().map(|shard| shard.score).sum();
        let shards = totals.shards_by_address.into_iter().map(|(master, shard)| ShardReport {
            master,
            keys: shard.key_count,
            share: shard.score / shard_score.max(f64::MIN_POSITIVE),
        });
        LoadReport {
            generation: plan.generation,
            dry_run: mode.is_dry_run(),
            planned: if mode.get_master_filter().is_some() { totals.outcomes.get_total() } else { planned_count },
            outcomes: totals.outcomes,
            bytes: totals.loaded_bytes,
            pinned: totals.pinned_count,
            planned_coverage: get_coverage(planned_score),
            coverage: get_coverage((totals.cached_score - expired_score).max(0.0)),
            warnings: expiry_warning.into_iter().collect(),
            paused_seconds: (throttles.database.take_total_pause() + throttles.redis.take_total_pause()).as_secs_f64(),
            expiries: ExpiryHistogram::from_counts(&totals.expiries, &totals.expiries_without_jitter),
            shards: shards.collect(),
            keys: totals.hottest_keys,
            big_keys: totals.oversized_keys,
            ..LoadReport::default()
        }
    }
}
