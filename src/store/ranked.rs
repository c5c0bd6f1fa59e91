//! The `hot` and `plan` tables: ids in order of rank.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::{ArrayRef, Float64Array, Int64Array, StringArray};
use parquet::basic::Encoding;

use super::schema::Table;
use super::{DataFile, Store, parquet_io};

const COLUMN_ENCODINGS: [(&str, Encoding); 5] = [
    ("id", Encoding::DELTA_BYTE_ARRAY),
    ("hits", Encoding::DELTA_BINARY_PACKED),
    ("rank", Encoding::DELTA_BINARY_PACKED),
    ("share", Encoding::PLAIN),
    ("score", Encoding::PLAIN),
];

/// Consecutive rows of a ranking.
pub struct RankedBatch {
    pub ids: StringArray,
    /// The sort key: hits, or scores in fixed point.
    pub weights: Int64Array,
    /// Starts at 1 in the first batch.
    pub ranks: Int64Array,
    /// The cumulative weight through each row, divided by the total weight of all ids.
    pub shares: Float64Array,
}

#[derive(Clone, Copy)]
pub enum RankedTable {
    Hot,
    /// `score` is the weight multiplied by `score_unit`.
    Plan {
        score_unit: f64,
    },
}

pub struct RankedWriter {
    writer: parquet_io::ParquetWriter,
    table: RankedTable,
}

impl RankedWriter {
    pub fn new(store: &Store, table: RankedTable) -> Result<RankedWriter> {
        let fields = match table {
            RankedTable::Hot => Table::Hot.get_file_columns(&[]),
            RankedTable::Plan { .. } => Table::Plan.get_file_columns(&[]),
        };
        Ok(RankedWriter { writer: parquet_io::ParquetWriter::new(store, fields, &COLUMN_ENCODINGS)?, table })
    }

    pub fn write_batch(&mut self, batch: RankedBatch) -> Result<()> {
        let RankedBatch { ids, weights, ranks, shares } = batch;
        let arrays: Vec<ArrayRef> = match self.table {
            RankedTable::Hot => vec![Arc::new(ids), Arc::new(weights), Arc::new(ranks), Arc::new(shares)],
            RankedTable::Plan { score_unit } => {
                let scores: Float64Array = weights.unary(|weight| weight as f64 * score_unit);
                vec![Arc::new(ids), Arc::new(ranks), Arc::new(scores)]
            }
        };
        self.writer.write_batch(arrays)
    }

    pub fn finish(self) -> Result<DataFile> {
        self.writer.finish()
    }
}

/// Visits the first `limit` ids of a plan with their scores, or of a hot set with their hits.
pub fn for_each_ranked_id(
    store: &Store,
    file: &DataFile,
    limit: usize,
    mut visit: impl FnMut(&str, f64) -> Result<()>,
) -> Result<()> {
    let mut remaining_count = limit;
    for batch in parquet_io::read_batches(store, file, &["id", "score", "hits"])? {
        let batch = batch?;
        let ids: StringArray = parquet_io::get_column(&batch, "id")?;
        let scores: Float64Array = match parquet_io::find_column::<Int64Array>(&batch, "hits") {
            Some(hits) => hits.unary(|hits| hits as f64),
            None => parquet_io::get_column(&batch, "score")?,
        };
        let row_count = batch.num_rows().min(remaining_count);
        for row in 0..row_count {
            visit(ids.value(row), scores.value(row))?;
        }
        remaining_count -= row_count;
        if remaining_count == 0 {
            break;
        }
    }
    Ok(())
}
