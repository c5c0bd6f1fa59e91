//! Decides which ids get memory first, when a plan may not fit.

use anyhow::Result;

use super::batch::{Batch, EntryKind};
use super::context::LoadContext;
use super::fetcher::EntryFetcher;
use super::memory_budget::estimate_entry_bytes;
use super::plan::PlanIndex;
use crate::rank::miss_cost::MissCosts;

/// Under a memory limit, ids are batched by cache only within windows of this size, to stay close to their order.
const WINDOW_SIZE: usize = 256;
/// Entry sizes are measured until they add up to this multiple of the available memory.
const CANDIDATE_MEMORY_FACTOR: i64 = 8;

/// Returns the load order for a plan that may not fit: by score or, for a forecast, by score per byte.
pub fn order_for_limited_memory(context: &LoadContext, fetcher: &mut EntryFetcher) -> Result<Vec<PlanIndex>> {
    let mut order = context.plan.order_by_score();
    if context.plan.is_forecast && context.budget.get_available_bytes() > 0 {
        sort_by_score_per_byte(context, fetcher, &mut order)?;
    }
    for window in order.chunks_mut(WINDOW_SIZE) {
        window.sort_by_key(|index| index.cache_index);
    }
    Ok(order)
}

struct Candidate {
    index: PlanIndex,
    is_pinned: bool,
    score_per_byte: f32,
}

/// Reads rows to measure their entries, and sorts the prefix of `order` that was measured. Pinned ids come first.
fn sort_by_score_per_byte(context: &LoadContext, fetcher: &mut EntryFetcher, order: &mut [PlanIndex]) -> Result<()> {
    let available_bytes = context.budget.get_available_bytes();
    let locate_id = |index: PlanIndex| {
        let cache_index = usize::from(index.cache_index);
        (cache_index, context.plan.caches[cache_index].get(index.rank))
    };
    let miss_costs = if context.job.rank.has_tail {
        MissCosts::measure(context.job, order.iter().copied().map(locate_id))?
    } else {
        MissCosts::default()
    };
    let get_miss_cost = |index: PlanIndex| {
        let (cache_index, id) = locate_id(index);
        miss_costs.get_relative_cost(cache_index, id)
    };
    let mut candidates = Vec::new();
    let mut measured_bytes = 0;
    for window in order.chunks(WINDOW_SIZE) {
        if measured_bytes / CANDIDATE_MEMORY_FACTOR > available_bytes || context.stop_flag.is_set() {
            break;
        }
        for (cache_index, cache) in context.job.caches.iter().enumerate() {
            let indexes = window.iter().filter(|index| usize::from(index.cache_index) == cache_index);
            let ranks: Vec<_> = indexes.clone().map(|index| index.rank).collect();
            let id_sizes = measure_id_bytes(context, fetcher, cache_index, &ranks)?;
            for (&index, id_bytes) in indexes.zip(id_sizes) {
                // An id counts as at most 1% of the memory, so that one large row does not end the search.
                measured_bytes += id_bytes.min(available_bytes / 100 + 1);
                candidates.push(Candidate {
                    index,
                    is_pinned: u64::from(index.rank) < cache.pin_count,
                    score_per_byte: context.plan.get_score(index) * get_miss_cost(index) / id_bytes as f32,
                });
            }
        }
    }
    tracing::info!(candidate_count = candidates.len(), "sorting ids by score per byte");
    candidates.sort_by(|left, right| {
        right.is_pinned.cmp(&left.is_pinned).then(right.score_per_byte.total_cmp(&left.score_per_byte))
    });
    for (slot, candidate) in order.iter_mut().zip(candidates) {
        *slot = candidate.index;
    }
    Ok(())
}

/// Returns one size for each of `ranks`. The ids of a failed cache take no memory.
fn measure_id_bytes(
    context: &LoadContext,
    fetcher: &mut EntryFetcher,
    cache_index: usize,
    ranks: &[u32],
) -> Result<Vec<i64>> {
    let mut id_bytes = Vec::with_capacity(ranks.len());
    while id_bytes.len() < ranks.len() && !context.stop_flag.is_set() {
        let end_index = ranks.len().min(id_bytes.len() + context.get_batch_size(cache_index));
        match context.fetch_prefix(fetcher, cache_index, &ranks[id_bytes.len()..end_index])? {
            Some(batch) => id_bytes.extend(estimate_id_bytes(context, &batch)),
            None => break,
        }
    }
    id_bytes.resize(ranks.len(), 1);
    Ok(id_bytes)
}

/// Returns the memory that each id of `batch` would take, at least 1 byte.
fn estimate_id_bytes(context: &LoadContext, batch: &Batch) -> Vec<i64> {
    let mut id_bytes = vec![1; batch.ranks.len()];
    for entry in &batch.entries {
        if matches!(entry.kind, EntryKind::Row | EntryKind::AbsentMarker) && !context.is_too_large(entry) {
            id_bytes[entry.id_index] += estimate_entry_bytes(entry.as_entry_ref());
        }
    }
    id_bytes
}
