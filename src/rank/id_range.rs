//! Disjoint ranges of ids, so that several threads can merge the same count files.

use anyhow::Result;

use crate::store::counts::{Count, CountCursor, CountReader};
use crate::store::{CountFile, Store};

/// A range in byte order. The default contains every id.
#[derive(Default)]
pub struct IdRange {
    start: Vec<u8>,
    /// Exclusive. `None` for the last range.
    end: Option<Vec<u8>>,
}

/// Returns at most `range_count` consecutive ranges that have equal shares of the ids in `counts`.
pub fn split_ids(store: &Store, counts: &CountFile, range_count: usize) -> Result<Vec<IdRange>> {
    let rows_per_range = counts.file.row_count.div_ceil(range_count as u64);
    let mut reader = CountReader::new(store, &counts.file)?;
    let mut ranges = Vec::new();
    let mut start = Vec::new();
    let mut row_count = 0;
    while ranges.len() + 1 < range_count && reader.advance()? {
        row_count += 1;
        if row_count % rows_per_range == 0 {
            let start = std::mem::replace(&mut start, reader.id().to_vec());
            ranges.push(IdRange { start, end: Some(reader.id().to_vec()) });
        }
    }
    ranges.push(IdRange { start, end: None });
    Ok(ranges)
}

/// Reads the ids of a count file that are in a range.
pub struct RangeReader<'a> {
    reader: CountReader,
    range: &'a IdRange,
    has_reached_start: bool,
}

impl<'a> RangeReader<'a> {
    pub fn new(store: &Store, counts: &CountFile, range: &'a IdRange) -> Result<RangeReader<'a>> {
        Ok(RangeReader { reader: CountReader::new(store, &counts.file)?, range, has_reached_start: false })
    }
}

impl CountCursor for RangeReader<'_> {
    #[inline]
    fn advance(&mut self) -> Result<bool> {
        while self.reader.advance()? {
            if self.has_reached_start || self.reader.id() >= self.range.start.as_slice() {
                self.has_reached_start = true;
                return Ok(self.range.end.as_deref().is_none_or(|end| self.reader.id() < end));
            }
        }
        Ok(false)
    }

    #[inline]
    fn id(&self) -> &[u8] {
        self.reader.id()
    }

    #[inline]
    fn count(&self) -> Count {
        self.reader.count()
    }
}
