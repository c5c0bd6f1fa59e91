//! Counts ids in bounded memory. Each thread fills tables, and spills them to disk as sorted runs.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::Result;
use foldhash::fast::RandomState;

use super::long_ids::LongIdTable;
use super::short_ids::ShortIdHits;
use super::spill::{CachePeriod, SpillFile};
use crate::common::calendar::Calendar;
use crate::common::time::Timestamp;
use crate::store::counts::{RECENCY_STEP_COUNT, compute_recency_weight};

/// The limit on one aggregator's tables.
const MAX_TABLE_BYTES: usize = 40 << 20;
/// A table with this many elements is spilled once it is idle, and may take over the spare allocation.
const LARGE_TABLE_SIZE: usize = 1 << 14;
/// A table is idle after this many consecutive blocks without a hit.
const IDLE_BLOCK_COUNT: u32 = 3;
/// A table is spilled above this many hits, so that a 32-bit count cannot overflow.
const MAX_TABLE_HITS: usize = 1 << 31;

static RECENCY_WEIGHTS: LazyLock<[u64; RECENCY_STEP_COUNT]> =
    LazyLock::new(|| std::array::from_fn(compute_recency_weight));

/// The counts of one cache in one period.
#[derive(Default)]
struct CountTable {
    cache_period: CachePeriod,
    period_end: Timestamp,
    steps_per_microsecond: f64,
    short_ids: ShortIdHits,
    long_ids: LongIdTable,
    /// The number of hits after the previous block.
    previous_hit_count: usize,
    newest: Timestamp,
    blocks_since_last_hit: u32,
}

/// One thread's count tables.
pub struct CountAggregator<'s> {
    spill: &'s SpillFile,
    calendar: Calendar,
    hasher: RandomState,
    recency_weights: &'static [u64; RECENCY_STEP_COUNT],
    tables: Vec<CountTable>,
    table_indexes: BTreeMap<CachePeriod, usize>,
    /// By cache index, the table that was used last. It may be out of date, so it is checked on use.
    last_table_indexes: Vec<usize>,
    /// The largest allocations among spilled tables, which save the next period from growing its own.
    spare_short_ids: ShortIdHits,
    spare_long_ids: LongIdTable,
}

impl<'s> CountAggregator<'s> {
    pub fn new(spill: &'s SpillFile, calendar: Calendar) -> Self {
        Self {
            spill,
            calendar,
            hasher: RandomState::default(),
            recency_weights: &RECENCY_WEIGHTS,
            tables: Vec::new(),
            table_indexes: BTreeMap::new(),
            last_table_indexes: Vec::new(),
            spare_short_ids: ShortIdHits::default(),
            spare_long_ids: LongIdTable::default(),
        }
    }

    #[inline(always)]
    pub fn add_hit(&mut self, cache_index: usize, timestamp: Timestamp, id: &[u8]) {
        let is_match = |table: &CountTable| {
            table.cache_period.cache_index == cache_index
                && (table.cache_period.period_start..table.period_end).contains(&timestamp)
        };
        let table_index = match self.last_table_indexes.get(cache_index) {
            Some(&index) if self.tables.get(index).is_some_and(is_match) => index,
            _ => self.select_table(cache_index, timestamp),
        };
        let table = &mut self.tables[table_index];
        let elapsed = timestamp - table.cache_period.period_start;
        let step = (elapsed.as_micros() as f64 * table.steps_per_microsecond) as u8;
        let step = step.min(RECENCY_STEP_COUNT as u8 - 1);
        if ShortIdHits::accepts_id(id) {
            table.short_ids.add_hit(id, step);
        } else {
            table.long_ids.add_hit(id, self.recency_weights[usize::from(step)], &self.hasher);
        }
        table.newest = table.newest.max(timestamp);
    }

    /// Finds or creates the cache's table for `timestamp`, and returns its index.
    fn select_table(&mut self, cache_index: usize, timestamp: Timestamp) -> usize {
        let with_start = |period_start| CachePeriod { cache_index, period_start };
        let preceding = self.table_indexes.range(with_start(Timestamp::MIN)..=with_start(timestamp)).next_back();
        let table_index = match preceding {
            Some((_, &index)) if timestamp < self.tables[index].period_end => index,
            _ => self.create_table(cache_index, timestamp),
        };
        if self.last_table_indexes.len() <= cache_index {
            self.last_table_indexes.resize(cache_index + 1, usize::MAX);
        }
        self.last_table_indexes[cache_index] = table_index;
        table_index
    }

    fn create_table(&mut self, cache_index: usize, timestamp: Timestamp) -> usize {
        let period = self.calendar.get_period_bounds(timestamp);
        let cache_period = CachePeriod { cache_index, period_start: period.start };
        let table_index = self.tables.len();
        self.table_indexes.insert(cache_period, table_index);
        self.tables.push(CountTable {
            cache_period,
            period_end: period.end,
            steps_per_microsecond: RECENCY_STEP_COUNT as f64 / (period.end - period.start).as_micros() as f64,
            ..CountTable::default()
        });
        table_index
    }

    /// Inserts the pending hits, then spills large idle tables and enforces `MAX_TABLE_BYTES`. Call it after each block.
    pub fn flush_if_full(&mut self) -> Result<()> {
        let mut total_bytes = 0;
        for index in 0..self.tables.len() {
            let table = &mut self.tables[index];
            table.finish_block();
            if table.short_ids.get_hit_count() > LARGE_TABLE_SIZE {
                table.short_ids.adopt_allocation(&mut self.spare_short_ids);
            }
            if table.long_ids.get_id_count() > LARGE_TABLE_SIZE {
                table.long_ids.adopt_allocation(&mut self.spare_long_ids);
            }
            total_bytes += table.estimate_bytes();
            let is_idle = table.blocks_since_last_hit >= IDLE_BLOCK_COUNT;
            let is_large = table.short_ids.get_hit_count() + table.long_ids.get_id_count() >= LARGE_TABLE_SIZE;
            if is_idle && is_large || table.long_ids.get_hit_count() > MAX_TABLE_HITS {
                self.spill_table(index)?;
            }
        }
        // Once over the limit, free a quarter of it, so that the next block does not spill again.
        let mut limit = MAX_TABLE_BYTES;
        while total_bytes > limit {
            let largest = (0..self.tables.len()).max_by_key(|&index| self.tables[index].estimate_bytes());
            let Some(largest) = largest else { break };
            self.spill_table(largest)?;
            total_bytes = self.tables.iter().map(CountTable::estimate_bytes).sum();
            limit = MAX_TABLE_BYTES - MAX_TABLE_BYTES / 4;
        }
        Ok(())
    }

    /// Spills every table, and frees its memory.
    pub fn flush(&mut self) -> Result<()> {
        for index in 0..self.tables.len() {
            self.tables[index].finish_block();
            self.spill_table(index)?;
        }
        *self = Self::new(self.spill, self.calendar);
        Ok(())
    }

    /// Writes one run for each class of id lengths that the table has.
    fn spill_table(&mut self, table_index: usize) -> Result<()> {
        let table = &mut self.tables[table_index];
        table.previous_hit_count = 0;
        let mut short_ids = std::mem::take(&mut table.short_ids);
        let mut long_ids = std::mem::take(&mut table.long_ids);
        tracing::debug!(hit_count = short_ids.get_hit_count() + long_ids.get_hit_count(), "spilling a count table");
        for run in short_ids.drain_into_runs(self.recency_weights).into_iter().chain([long_ids.drain_into_run()]) {
            self.spill.write_run(table.cache_period, &run, table.newest)?;
        }
        self.spare_short_ids.adopt_allocation(&mut short_ids);
        self.spare_long_ids.adopt_allocation(&mut long_ids);
        Ok(())
    }
}

impl CountTable {
    fn estimate_bytes(&self) -> usize {
        self.short_ids.estimate_bytes() + self.long_ids.estimate_bytes()
    }

    fn finish_block(&mut self) {
        self.long_ids.insert_pending_hits();
        let hit_count = self.short_ids.get_hit_count() + self.long_ids.get_hit_count();
        let has_new_hits = std::mem::replace(&mut self.previous_hit_count, hit_count) != hit_count;
        self.blocks_since_last_hit = if has_new_hits { 0 } else { self.blocks_since_last_hit.saturating_add(1) };
    }
}
