//! The `counts` table: each id's hits in a period. Ids are in byte order, so that files merge as streams.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::{Int64Array, StringArray};
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use parquet::basic::Encoding;

use super::builders::StringColumnBuilder;
use super::parquet_io::{self, BATCH_ROW_COUNT};
use super::schema::Table;
use super::{DataFile, Store};
use crate::common::byte_search::read_first_word;

/// A period is divided into this many steps of equal recency weight.
pub const RECENCY_STEP_COUNT: usize = 96;
/// The ratio of a hit's recency weight to that of a hit one period earlier.
pub const PERIOD_GAIN: f64 = (1 << 24) as f64;
/// The number of bytes in a sort prefix.
pub const PREFIX_LENGTH: usize = size_of::<u64>();

const ENCODINGS: [(&str, Encoding); 3] = [
    ("id", Encoding::DELTA_BYTE_ARRAY),
    ("hits", Encoding::DELTA_BINARY_PACKED),
    ("recency", Encoding::DELTA_BINARY_PACKED),
];

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Count {
    pub hits: i64,
    /// The sum of the hits' recency weights. It is an integer, so the order of addition does not affect it.
    pub recency: i64,
}

/// Returns the weight of a hit in `step`. It doubles 24 times in a period, so a day's half-life is an hour.
pub fn compute_recency_weight(step: usize) -> u64 {
    PERIOD_GAIN.powf((step as f64 + 0.5) / RECENCY_STEP_COUNT as f64) as u64
}

/// Writes one staged file. Ids must be pushed in byte order.
pub struct CountWriter {
    writer: parquet_io::ParquetWriter,
    ids: StringColumnBuilder,
    counts: Vec<Count>,
}

impl CountWriter {
    pub fn new(store: &Store) -> Result<Self> {
        CountWriter::with_encodings(store, &ENCODINGS)
    }

    /// For a file that is never committed. It is larger, and faster to write and to read.
    pub fn new_temporary(store: &Store) -> Result<Self> {
        let [_, hits, recency] = ENCODINGS;
        CountWriter::with_encodings(store, &[("id", Encoding::DELTA_LENGTH_BYTE_ARRAY), hits, recency])
    }

    fn with_encodings(store: &Store, encodings: &[(&str, Encoding)]) -> Result<Self> {
        let writer = parquet_io::ParquetWriter::new(store, Table::Counts.get_file_columns(&[]), encodings)?;
        Ok(Self { writer, ids: StringColumnBuilder::default(), counts: Vec::new() })
    }

    #[inline]
    pub fn push(&mut self, id: &[u8], count: Count) -> Result<()> {
        self.ids.push(id);
        self.counts.push(count);
        if self.counts.len() < BATCH_ROW_COUNT { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> Result<()> {
        let hits = Int64Array::from_iter_values(self.counts.iter().map(|count| count.hits));
        let recency = Int64Array::from_iter_values(self.counts.iter().map(|count| count.recency));
        self.counts.clear();
        self.writer.write_batch(vec![self.ids.take_array()?, Arc::new(hits), Arc::new(recency)])
    }

    pub fn finish(mut self) -> Result<DataFile> {
        self.flush()?;
        self.writer.finish()
    }
}

/// Iterates over ids and their counts, in byte order. It starts before the first id.
pub trait CountCursor {
    /// Moves to the next id. Returns false at the end.
    fn advance(&mut self) -> Result<bool>;
    fn id(&self) -> &[u8];
    fn count(&self) -> Count;
}

pub struct CountReader {
    batches: ParquetRecordBatchReader,
    ids: StringArray,
    hits: Int64Array,
    recency: Int64Array,
    row_index: usize,
}

impl CountReader {
    pub fn new(store: &Store, file: &DataFile) -> Result<Self> {
        Ok(Self {
            batches: parquet_io::read_batches(store, file, &["id", "hits", "recency"])?,
            ids: StringArray::new_null(0),
            hits: Int64Array::new_null(0),
            recency: Int64Array::new_null(0),
            row_index: 0,
        })
    }
}

impl CountCursor for CountReader {
    #[inline]
    fn advance(&mut self) -> Result<bool> {
        self.row_index += 1;
        while self.row_index >= self.hits.len() {
            let Some(batch) = self.batches.next().transpose()? else { return Ok(false) };
            self.ids = parquet_io::get_column(&batch, "id")?;
            self.hits = parquet_io::get_column(&batch, "hits")?;
            self.recency = parquet_io::get_column(&batch, "recency")?;
            self.row_index = 0;
        }
        Ok(true)
    }

    #[inline]
    fn id(&self) -> &[u8] {
        self.ids.value(self.row_index).as_bytes()
    }

    #[inline]
    fn count(&self) -> Count {
        Count { hits: self.hits.value(self.row_index), recency: self.recency.value(self.row_index) }
    }
}

/// Returns the first eight bytes of `id`, zero-padded, as a big-endian integer. That orders most pairs of ids.
#[inline]
pub fn compute_sort_prefix(id: &[u8]) -> u64 {
    read_first_word(id).swap_bytes()
}

#[derive(Clone, Copy)]
struct HeapEntry {
    sort_prefix: u64,
    cursor_index: usize,
}

/// Calls `visit_id` once for each distinct id, in byte order, with the index and count of each cursor that has it.
pub fn merge_cursors<C: CountCursor>(
    cursors: &mut [C],
    mut visit_id: impl FnMut(&[u8], &[(usize, Count)]) -> Result<()>,
) -> Result<()> {
    // A min-heap. `BinaryHeap` cannot borrow the cursors to compare ids with equal prefixes.
    let mut heap = Vec::new();
    for (cursor_index, cursor) in cursors.iter_mut().enumerate() {
        if cursor.advance()? {
            heap.push(HeapEntry { sort_prefix: compute_sort_prefix(cursor.id()), cursor_index });
        }
    }
    heap.sort_by_key(|entry| cursors[entry.cursor_index].id());

    let mut id = Vec::new();
    let mut counts = Vec::new();
    while let Some(&smallest) = heap.first() {
        id.clear();
        id.extend_from_slice(cursors[smallest.cursor_index].id());
        counts.clear();
        while let Some(&root) = heap.first() {
            let cursor = &mut cursors[root.cursor_index];
            let is_same_id = root.sort_prefix == smallest.sort_prefix
                && cursor.id().len() == id.len()
                && (id.len() <= PREFIX_LENGTH || cursor.id() == id);
            if !is_same_id {
                break;
            }
            counts.push((root.cursor_index, cursor.count()));
            if cursor.advance()? {
                heap[0].sort_prefix = compute_sort_prefix(cursor.id());
            } else {
                heap.swap_remove(0);
            }
            sift_root_down(&mut heap, cursors);
        }
        visit_id(&id, &counts)?;
    }
    Ok(())
}

#[inline(always)]
fn sift_root_down<C: CountCursor>(heap: &mut [HeapEntry], cursors: &[C]) {
    let is_less = |left: HeapEntry, right: HeapEntry| {
        left.sort_prefix < right.sort_prefix
            || left.sort_prefix == right.sort_prefix
                && cursors[left.cursor_index].id() < cursors[right.cursor_index].id()
    };
    let mut parent = 0;
    while 2 * parent + 1 < heap.len() {
        let left = 2 * parent + 1;
        let smaller_child = left + usize::from(left + 1 < heap.len() && is_less(heap[left + 1], heap[left]));
        if !is_less(heap[smaller_child], heap[parent]) {
            break;
        }
        heap.swap(parent, smaller_child);
        parent = smaller_child;
    }
}
