//! From a period's counts to its ordered hot set with rank and running share, in Polars.
//!
//! Ids are ordered by weight descending, then by bytes. Memory is proportional to the ids above the threshold.
//!
//! Every Polars call here is single-threaded, so none blocks on Polars' thread pool. Callers parallelize over files.

use anyhow::Result;
use arrow_array::{Float64Array, Int64Array, RecordBatch, StringArray};
use polars::prelude::*;

use super::threshold::{Threshold, compute_threshold};
use crate::config::CutoffRule;
use crate::store::parquet_io::{self, BATCH_ROW_COUNT};
use crate::store::ranked::{RankedBatch, RankedTable, RankedWriter};
use crate::store::{CountFile, DataFile, Store};

/// With more ids than this at the threshold weight, they are streamed in a second scan rather than buffered.
pub(super) const MAX_BUFFERED_TIES: u64 = 1 << 20;

const ID_COLUMN: &str = "id";
const WEIGHT_COLUMN: &str = "hits";
const RANK_COLUMN: &str = "rank";
const ROW_COLUMN: &str = "row";

/// Writes the ids of `counts` that `threshold` selects to a staged file of `table`.
pub fn write_hot_set(store: &Store, counts: &CountFile, threshold: &Threshold, table: RankedTable) -> Result<DataFile> {
    let parts = std::slice::from_ref(counts);
    let mut writer = RankedWriter::new(store, table)?;
    select_hot_ids(store, parts, threshold, MAX_BUFFERED_TIES, |batch| writer.write_batch(batch))?;
    writer.finish()
}

/// Visits the ids of `counts` that `rule` selects, in rank order, with their hits.
pub fn for_each_hot_id(
    store: &Store,
    counts: &CountFile,
    rule: CutoffRule,
    mut visit: impl FnMut(&str, u64),
) -> Result<()> {
    let parts = std::slice::from_ref(counts);
    let threshold = compute_threshold(store, parts, rule)?;
    select_hot_ids(store, parts, &threshold, MAX_BUFFERED_TIES, |batch| {
        for (row, &hits) in batch.weights.values().iter().enumerate() {
            visit(batch.ids.value(row), hits as u64);
        }
        Ok(())
    })
}

/// `parts` have consecutive ranges of ids.
pub(super) fn select_hot_ids(
    store: &Store,
    parts: &[CountFile],
    threshold: &Threshold,
    max_buffered_ties: u64,
    mut consume: impl FnMut(RankedBatch) -> Result<()>,
) -> Result<()> {
    let scan_counts = || {
        let readers =
            parts.iter().map(|counts| parquet_io::read_batches(store, &counts.file, &[ID_COLUMN, WEIGHT_COLUMN]));
        anyhow::Ok(readers.collect::<Result<Vec<_>>>()?.into_iter().flatten())
    };
    let threshold_weight = threshold.weight as i64;
    let mut tie_filter = TieFilter { weight: threshold_weight, remaining_count: threshold.tie_count as usize };
    let should_buffer_ties = threshold.tie_count <= max_buffered_ties;

    let mut above_threshold = DataFrame::empty();
    let mut buffered_ties = Vec::new();
    for batch in scan_counts()? {
        let batch = batch?;
        above_threshold.vstack_mut_owned(filter_batch(&batch, |weights| weights.gt(threshold_weight))?)?;
        if should_buffer_ties && tie_filter.remaining_count > 0 {
            buffered_ties.push(tie_filter.take_ties(&batch)?);
        }
    }

    let mut totals = RunningTotals { total_weight: threshold.skew.hits as f64, row_count: 0, cumulative_weight: 0 };
    let sorted = sort_by_weight(above_threshold)?;
    for offset in (0..sorted.height()).step_by(BATCH_ROW_COUNT) {
        consume(totals.rank_rows(&sorted.slice(offset as i64, BATCH_ROW_COUNT))?)?;
    }
    drop(sorted);

    // Ties are already in byte order, so they need no sort.
    for ties in buffered_ties {
        consume(totals.rank_rows(&ties)?)?;
    }
    if !should_buffer_ties {
        let mut batches = scan_counts()?;
        while tie_filter.remaining_count > 0
            && let Some(batch) = batches.next()
        {
            consume(totals.rank_rows(&tie_filter.take_ties(&batch?)?)?)?;
        }
    }
    Ok(())
}

/// Returns the id and weight of the rows that `build_mask` selects.
///
/// Ids are copied after the filter, because a filtered Polars string column retains the bytes of the rejected rows.
fn filter_batch(batch: &RecordBatch, build_mask: impl Fn(&Int64Chunked) -> BooleanChunked) -> Result<DataFrame> {
    let all_ids: StringArray = parquet_io::get_column(batch, ID_COLUMN)?;
    let all_weights: Int64Array = parquet_io::get_column(batch, WEIGHT_COLUMN)?;
    let weights = Int64Chunked::from_slice(WEIGHT_COLUMN.into(), all_weights.values());
    let mask = build_mask(&weights);
    let selected = weights.into_series().into_frame().with_row_index(ROW_COLUMN.into(), None)?.filter_seq(&mask)?;
    let rows = selected.column(ROW_COLUMN)?.idx()?.into_no_null_iter();
    let ids = StringChunked::from_iter_values(ID_COLUMN.into(), rows.map(|row| all_ids.value(row as usize)));
    Ok(DataFrame::new_infer_height(vec![ids.into_column(), selected.column(WEIGHT_COLUMN)?.clone()])?)
}

/// A count file is in byte order, and the stable sort preserves that order among equal weights.
fn sort_by_weight(mut frame: DataFrame) -> Result<DataFrame> {
    // `sort` would otherwise rechunk on Polars' thread pool.
    frame.rechunk_mut();
    let options =
        SortMultipleOptions::new().with_order_descending(true).with_maintain_order(true).with_multithreaded(false);
    Ok(frame.sort([WEIGHT_COLUMN], options)?)
}

/// Selects the first ids at the threshold weight from consecutive batches.
struct TieFilter {
    weight: i64,
    remaining_count: usize,
}

impl TieFilter {
    fn take_ties(&mut self, batch: &RecordBatch) -> Result<DataFrame> {
        let ties = filter_batch(batch, |weights| weights.equal(self.weight))?.head(Some(self.remaining_count));
        self.remaining_count -= ties.height();
        Ok(ties)
    }
}

/// Carries the rank and the cumulative weight from one frame to the next.
struct RunningTotals {
    total_weight: f64,
    row_count: IdxSize,
    cumulative_weight: i64,
}

impl RunningTotals {
    /// Adds rank and running share to the next rows of the ordered hot set.
    fn rank_rows(&mut self, frame: &DataFrame) -> Result<RankedBatch> {
        let frame = frame.with_row_index(RANK_COLUMN.into(), Some(self.row_count + 1))?;
        let weights = frame.column(WEIGHT_COLUMN)?.as_materialized_series();
        let sums = cum_sum_with_init(weights, false, &AnyValue::Int64(self.cumulative_weight))?;
        self.row_count += frame.height() as IdxSize;
        self.cumulative_weight += weights.sum::<i64>()?;
        // Polars divides by a scalar by multiplying by its reciprocal, which rounds twice: 49 / 49 would be below 1.
        let shares = sums.i64()?.into_no_null_iter().map(|sum| sum as f64 / self.total_weight);
        Ok(RankedBatch {
            ids: StringArray::from_iter_values(frame.column(ID_COLUMN)?.str()?.no_null_iter()),
            weights: Int64Array::from_iter_values(weights.i64()?.into_no_null_iter()),
            ranks: Int64Array::from_iter_values(frame.column(RANK_COLUMN)?.idx()?.into_no_null_iter().map(i64::from)),
            shares: Float64Array::from_iter_values(shares),
        })
    }
}
