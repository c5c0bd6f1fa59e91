//! The ids that the live log has requested repeatedly, in bounded memory.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};

use crate::common::time::{Interval, Timestamp};
use crate::config::{CacheConfig, Job, Parameter};
use crate::load::plan::{Plan, RankedIds};
use crate::rank::requests::hash_id;
use crate::rank::savings::PlanSettings;

/// At this size every count is halved, which removes the ids seen once.
const MAX_ID_COUNT: usize = 200_000;
/// A scanner requests each id once.
const MIN_HITS: u32 = 2;
/// A cache's plan grows by at most its own size or, if that is smaller, by this many ids.
const MIN_ADDITION_LIMIT: usize = 10_000;

struct RecentId {
    cache_index: usize,
    id: Box<str>,
    hit_count: u32,
    last_hit_time: Timestamp,
}

/// Ids are valid for as long as both members are unchanged.
#[derive(PartialEq)]
struct CacheIdentity {
    name: String,
    parameters: Vec<Parameter>,
}

#[derive(Default)]
pub struct RecentIds {
    /// By cache index.
    caches: Vec<CacheIdentity>,
    ids_by_hash: HashMap<u64, RecentId>,
}

/// Returns how long after its last request an id is loaded.
pub fn get_max_id_age(job: &Job, cache: &CacheConfig) -> Interval {
    PlanSettings::new(&job.rank, cache).ttl.max(job.watch.window.into())
}

impl RecentIds {
    /// Keeps the ids of `previous` that a load may have written, so that an edited job replaces their entries.
    pub fn new(job: &Job, previous: RecentIds) -> RecentIds {
        let identify =
            |cache: &CacheConfig| CacheIdentity { name: cache.name.clone(), parameters: cache.parameters.clone() };
        let caches: Vec<_> = job.caches.iter().map(identify).collect();
        let repeated_ids = previous.ids_by_hash.into_values().filter(|recent| recent.hit_count >= MIN_HITS);
        let entries = repeated_ids.filter_map(|recent| {
            let cache_index = caches.iter().position(|cache| *cache == previous.caches[recent.cache_index])?;
            Some((hash_id(cache_index, recent.id.as_bytes()), RecentId { cache_index, ..recent }))
        });
        let ids_by_hash = entries.collect();
        RecentIds { caches, ids_by_hash }
    }

    pub fn record_hit(&mut self, cache_index: usize, id: &[u8], hit_time: Timestamp) {
        if self.ids_by_hash.len() >= MAX_ID_COUNT {
            self.evict_rare_ids();
        }
        let recent = self.ids_by_hash.entry(hash_id(cache_index, id)).or_insert_with(|| RecentId {
            cache_index,
            id: String::from_utf8_lossy(id).into(),
            hit_count: 0,
            last_hit_time: hit_time,
        });
        recent.hit_count = recent.hit_count.saturating_add(1);
        recent.last_hit_time = recent.last_hit_time.max(hit_time);
    }

    /// Frees a quarter of the capacity or more, so that the cost per hit is constant.
    fn evict_rare_ids(&mut self) {
        while self.ids_by_hash.len() > MAX_ID_COUNT / 4 * 3 {
            self.ids_by_hash.retain(|_, recent| {
                recent.hit_count /= 2;
                recent.hit_count > 0
            });
        }
    }

    /// Appends the unplanned ids that were last requested within their TTL. `job` has a subset of the caches.
    pub fn extend_plan(&self, job: &Job, plan: &mut Plan) {
        for (cache, ids) in job.caches.iter().zip(&mut plan.caches) {
            let Some(cache_index) = self.caches.iter().position(|known| known.name == cache.name) else { continue };
            self.append_ids(cache_index, Timestamp::now() - get_max_id_age(job, cache), ids);
        }
    }

    fn append_ids(&self, cache_index: usize, min_hit_time: Timestamp, ids: &mut RankedIds) {
        let mut additions: Vec<_> =
            self.ids_by_hash.values().filter(|recent| recent.cache_index == cache_index).collect();
        additions.retain(|recent| recent.hit_count >= MIN_HITS && recent.last_hit_time >= min_hit_time);
        let mut unplanned_ids: HashSet<&str> = additions.iter().map(|recent| &*recent.id).collect();
        for rank in 0..ids.count_ids() {
            unplanned_ids.remove(ids.get(rank));
        }
        additions.retain(|recent| unplanned_ids.contains(&*recent.id));
        additions.sort_unstable_by_key(|recent| (Reverse(recent.hit_count), &recent.id));
        additions.truncate(MIN_ADDITION_LIMIT.max(ids.count_ids() as usize));
        for recent in additions {
            ids.push(&recent.id, recent.hit_count.into());
            ids.total_score += f64::from(recent.hit_count);
        }
    }
}
