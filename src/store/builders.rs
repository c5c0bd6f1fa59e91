//! Column builders. Arrow's validate UTF-8 and track nulls for each row; these do both once for each array.
//!
//! A microbenchmark includes this file by path, so it may import only `common::byte_search` from the crate.

use std::sync::Arc;

use anyhow::Result;
use arrow_array::types::Int32Type;
use arrow_array::{ArrayRef, ArrowNativeTypeOp, ArrowPrimitiveType, DictionaryArray, PrimitiveArray, StringArray};
use arrow_buffer::{BooleanBuffer, NullBuffer, OffsetBuffer};

use crate::common::byte_search::are_bytes_equal;

/// How many of the latest dictionary values are compared with a new one.
const DICTIONARY_SEARCH_LENGTH: usize = 8;

#[derive(Clone)]
pub struct StringColumnBuilder {
    bytes: Vec<u8>,
    /// Row `i` is `bytes[offsets[i]..offsets[i + 1]]`.
    offsets: Vec<i32>,
}

impl Default for StringColumnBuilder {
    fn default() -> Self {
        Self { bytes: Vec::new(), offsets: vec![0] }
    }
}

impl StringColumnBuilder {
    #[inline(always)]
    pub fn push(&mut self, text: &[u8]) {
        if !text.is_empty() {
            self.bytes.extend_from_slice(text);
        }
        self.offsets.push(self.bytes.len() as i32);
    }

    pub fn get_buffered_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(self.offsets.as_slice())
    }

    /// Empties the builder into an array with no nulls.
    pub fn take_array(&mut self) -> Result<ArrayRef> {
        self.take_array_with_nulls(None)
    }

    /// Empties the builder into an array in which empty text is null.
    pub fn take_nullable_array(&mut self) -> Result<ArrayRef> {
        let offsets = &self.offsets;
        let row_count = offsets.len() - 1;
        // A scan without an early exit is vectorized.
        let empty_count = offsets.array_windows().filter(|[start, end]| start == end).count();
        let nulls = match empty_count {
            0 => None,
            _ if empty_count == row_count => Some(NullBuffer::new_null(row_count)),
            _ => Some(build_null_buffer(row_count, |row| offsets[row] != offsets[row + 1])),
        };
        self.take_array_with_nulls(nulls)
    }

    fn take_array_with_nulls(&mut self, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
        let bytes = take_values(&mut self.bytes);
        let offsets = take_values(&mut self.offsets);
        self.offsets.push(0);
        Ok(Arc::new(StringArray::try_new(OffsetBuffer::new(offsets.into()), bytes.into(), nulls)?))
    }
}

/// Builds a text column with few distinct values. A repeat of a recent value is stored as its key, which the Parquet
/// writer need not hash. Empty text becomes null.
#[derive(Default)]
pub struct DictionaryColumnBuilder {
    keys: NumberColumnBuilder<Int32Type>,
    values: StringColumnBuilder,
}

impl DictionaryColumnBuilder {
    /// `row` must exceed that of the previous call.
    #[inline(always)]
    pub fn set_text(&mut self, row: usize, text: &[u8]) {
        if text.is_empty() {
            return;
        }
        let StringColumnBuilder { bytes, offsets } = &self.values;
        let value_count = offsets.len() - 1;
        for key in value_count.saturating_sub(DICTIONARY_SEARCH_LENGTH)..value_count {
            if are_bytes_equal(&bytes[offsets[key] as usize..offsets[key + 1] as usize], text) {
                return self.keys.set_number(row, Some(key as i32));
            }
        }
        self.values.push(text);
        self.keys.set_number(row, Some(value_count as i32));
    }

    pub fn get_buffered_bytes(&self) -> usize {
        self.values.get_buffered_bytes() + size_of_val(self.keys.values.as_slice())
    }

    pub fn take_array(&mut self, row_count: usize) -> Result<ArrayRef> {
        let keys = self.keys.take_array(row_count);
        Ok(Arc::new(DictionaryArray::try_new(keys, self.values.take_array()?)?))
    }
}

/// Builds a column of non-negative numbers. A null costs nothing until a number follows it, and most logs lack some
/// column entirely.
pub struct NumberColumnBuilder<T: ArrowPrimitiveType> {
    /// A negative value is null, and so are the rows after the last value.
    values: Vec<T::Native>,
    has_null_values: bool,
}

impl<T: ArrowPrimitiveType> Default for NumberColumnBuilder<T> {
    fn default() -> Self {
        Self { values: Vec::new(), has_null_values: false }
    }
}

impl<T: ArrowPrimitiveType> NumberColumnBuilder<T> {
    /// `row` must exceed that of the previous call.
    #[inline(always)]
    pub fn set_number(&mut self, row: usize, number: Option<T::Native>) {
        if let Some(number) = number {
            if self.values.len() < row {
                self.pad_with_nulls(row);
            }
            self.values.push(number);
        }
    }

    #[cold]
    fn pad_with_nulls(&mut self, row_count: usize) {
        self.values.resize(row_count, T::Native::ONE.neg_wrapping());
        self.has_null_values = true;
    }

    /// Empties the builder into an array of `row_count` rows.
    pub fn take_array(&mut self, row_count: usize) -> PrimitiveArray<T> {
        if self.values.is_empty() {
            return PrimitiveArray::new_null(row_count);
        }
        if self.values.len() < row_count {
            self.pad_with_nulls(row_count);
        }
        let values = take_values(&mut self.values);
        let has_nulls = std::mem::take(&mut self.has_null_values);
        let nulls = has_nulls.then(|| build_null_buffer(row_count, |row| values[row] >= T::Native::ZERO));
        PrimitiveArray::new(values.into(), nulls)
    }
}

fn build_null_buffer(row_count: usize, is_valid: impl FnMut(usize) -> bool) -> NullBuffer {
    NullBuffer::new(BooleanBuffer::collect_bool(row_count, is_valid))
}

/// Empties `values`, and leaves it with capacity for slightly more than it held.
pub fn take_values<T>(values: &mut Vec<T>) -> Vec<T> {
    let replacement = Vec::with_capacity(values.len() + values.len() / 16);
    std::mem::replace(values, replacement)
}
