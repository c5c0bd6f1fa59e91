//! A cache's recent periods, joined by id.

use std::ops::Range;

use anyhow::Result;

use super::count_input::sum_hits;
use super::id_range::{IdRange, RangeReader, split_ids};
use crate::common::calendar::{Calendar, Period};
use crate::common::time::Timestamp;
use crate::store::{CountFile, Store, counts};

/// A history is merged on one thread for each this many rows.
const MIN_ROWS_PER_THREAD: u64 = 100_000;
/// Each thread decodes the rows before its range, so more threads than this gain little.
const MAX_THREAD_COUNT: usize = 4;
/// The typical hits of a period are the median of this many.
const TYPICAL_PERIOD_COUNT: usize = 7;

/// An id's requests in one period.
#[derive(Debug, Clone, Copy)]
pub struct PeriodCount {
    pub period_index: usize,
    pub hits: f32,
    /// The hits, weighted exponentially towards the end of the period.
    pub recency: f32,
}

pub struct History<'a> {
    pub files: &'a [CountFile],
    /// The start of each period, followed by the start of the period to forecast.
    pub period_starts: Vec<Timestamp>,
    pub calendar: Calendar,
}

/// Returns the lower median, or 0 without values.
pub fn compute_median(values: impl Iterator<Item = u64>) -> u64 {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable();
    values.get(values.len().saturating_sub(1) / 2).copied().unwrap_or(0)
}

/// Returns the number of periods that a forecast reads.
pub fn get_lookback_count(period: Period) -> usize {
    if period == Period::Hour { 72 } else { 28 }
}

/// Whether the newest event in `counts` is in the first half of its period.
pub fn is_partial_period(counts: &CountFile, calendar: Calendar) -> bool {
    counts.newest - counts.period < calendar.get_period_end(counts.period) - counts.newest
}

pub fn sum_hits_in(counts: &[PeriodCount], periods: &Range<usize>) -> f32 {
    counts.iter().filter(|count| periods.contains(&count.period_index)).map(|count| count.hits).sum()
}

impl<'a> History<'a> {
    /// Treats each of `files` as one period.
    pub fn new(files: &'a [CountFile], calendar: Calendar) -> History<'a> {
        let mut period_starts: Vec<_> = files.iter().map(|counts| counts.period).collect();
        if let Some(last_counts) = files.last() {
            period_starts.push(calendar.get_period_end(last_counts.period));
        }
        History { files, period_starts, calendar }
    }

    /// Merges a partial last period into the previous one, because it has too few events to be a period by itself.
    pub fn merge_partial_period(mut self) -> History<'a> {
        if let [_, .., last_counts] = self.files
            && is_partial_period(last_counts, self.calendar)
        {
            self.period_starts.truncate(self.files.len());
        }
        self
    }

    pub fn count_periods(&self) -> usize {
        self.period_starts.len().saturating_sub(1)
    }

    pub fn get_counts(&self, period_index: usize) -> &CountFile {
        &self.files[period_index]
    }

    /// Returns the period's file and, for the last period, a partial one that is merged into it.
    fn get_period_files(&self, period_index: usize) -> &[CountFile] {
        let is_last = period_index + 1 == self.count_periods();
        if is_last { &self.files[period_index..] } else { &self.files[period_index..=period_index] }
    }

    pub fn count_hits(&self, period_index: usize) -> u64 {
        sum_hits(self.get_period_files(period_index))
    }

    pub fn get_typical_hits(&self, periods: &Range<usize>) -> u64 {
        compute_median(periods.clone().rev().take(TYPICAL_PERIOD_COUNT).map(|index| self.files[index].hits))
    }

    /// Returns the time from the start of the period to its newest event.
    pub fn get_event_span(&self, period_index: usize) -> Range<Timestamp> {
        let start = self.period_starts[period_index];
        start..self.get_period_files(period_index).last().map_or(start, |counts| counts.newest)
    }

    pub fn count_rows(&self) -> u64 {
        self.files.iter().map(|counts| counts.file.row_count).sum()
    }

    /// Returns one range for each thread that should merge the history.
    pub fn split_id_ranges(&self, store: &Store) -> Result<Vec<IdRange>> {
        let max_range_count = rayon::current_num_threads().min(MAX_THREAD_COUNT);
        let range_count = max_range_count.min((self.count_rows() / MIN_ROWS_PER_THREAD) as usize);
        match self.files.iter().max_by_key(|counts| counts.file.row_count) {
            Some(largest) if range_count > 1 => split_ids(store, largest, range_count),
            _ => Ok(vec![IdRange::default()]),
        }
    }

    /// Visits each id in byte order with its counts, oldest first.
    pub fn for_each_id(&self, store: &Store, visit: impl FnMut(&[u8], &[PeriodCount]) -> Result<()>) -> Result<()> {
        self.for_each_id_in(store, &IdRange::default(), visit)
    }

    pub fn for_each_id_in(
        &self,
        store: &Store,
        range: &IdRange,
        mut visit: impl FnMut(&[u8], &[PeriodCount]) -> Result<()>,
    ) -> Result<()> {
        let mut readers: Vec<_> =
            self.files.iter().map(|counts| RangeReader::new(store, counts, range)).collect::<Result<_>>()?;
        let period_count = self.count_periods();
        let mut id_counts = Vec::<PeriodCount>::new();
        counts::merge_cursors(&mut readers, |id, file_counts| {
            id_counts.clear();
            id_counts.extend(file_counts.iter().map(|&(period_index, count)| PeriodCount {
                period_index,
                hits: count.hits as f32,
                recency: count.recency as f32,
            }));
            id_counts.sort_unstable_by_key(|count| count.period_index);
            if let Some(partial_count) = id_counts.pop_if(|count| count.period_index == period_count) {
                merge_into_previous_period(&mut id_counts, partial_count);
            }
            visit(id, &id_counts)
        })
    }
}

#[inline]
fn merge_into_previous_period(counts: &mut Vec<PeriodCount>, partial_count: PeriodCount) {
    let period_index = partial_count.period_index - 1;
    let recency = partial_count.recency * counts::PERIOD_GAIN as f32;
    match counts.last_mut() {
        Some(previous) if previous.period_index == period_index => {
            previous.hits += partial_count.hits;
            previous.recency += recency;
        }
        _ => counts.push(PeriodCount { period_index, hits: partial_count.hits, recency }),
    }
}
