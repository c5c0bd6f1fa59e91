//! Matches the rows of a batched query to the values that were bound.

use std::borrow::Cow;

use bstr::ByteSlice;
use foldhash::HashMap;

use crate::encode::Value;

pub struct RowMatcher<'a> {
    /// The column that contains each row's value of the batched parameter.
    column_name: &'a str,
    values: &'a [Value],
    compares_integers: bool,
}

/// An integer key avoids formatting each id as text.
#[derive(PartialEq, Eq, Hash)]
enum MatchKey<'a> {
    Integer(i64),
    Text(Cow<'a, [u8]>),
}

/// Removes the differences that default collations ignore: letter case and trailing whitespace.
fn normalize_collation(value: &Value) -> Vec<u8> {
    value.to_text().trim_ascii_end().to_lowercase()
}

impl<'a> RowMatcher<'a> {
    /// Returns `None` if `first_row` has no column named `column_name`.
    pub fn new(column_name: &'a str, values: &'a [Value], first_row: &Value) -> Option<RowMatcher<'a>> {
        let is_integer_column = matches!(first_row.get_member(column_name)?, Value::Int(_));
        let compares_integers = is_integer_column && matches!(values[0], Value::Int(_));
        Some(RowMatcher { column_name, values, compares_integers })
    }

    /// Whether both the column and the values are integers, which a database compares exactly.
    pub fn compares_integers(&self) -> bool {
        self.compares_integers
    }

    /// Whether a default collation would treat two of the values as equal.
    pub fn has_colliding_values(&self) -> bool {
        !self.compares_integers && self.index_normalized_values().len() < self.values.len()
    }

    /// Returns, for each row, the index of the value that is identical to its column.
    pub fn match_exact(&self, rows: &[Value]) -> Vec<Option<usize>> {
        let indexes: HashMap<_, usize> = self.values.iter().map(|value| self.build_key(value)).zip(0..).collect();
        rows.iter().map(|row| indexes.get(&self.build_key(self.get_column(row))).copied()).collect()
    }

    /// Returns, for each row, the index of a value that equals its column under a default collation.
    pub fn match_normalized(&self, rows: &[Value]) -> Vec<Option<usize>> {
        let indexes = self.index_normalized_values();
        rows.iter().map(|row| indexes.get(&normalize_collation(self.get_column(row))).copied()).collect()
    }

    fn index_normalized_values(&self) -> HashMap<Vec<u8>, usize> {
        self.values.iter().map(normalize_collation).zip(0..).collect()
    }

    fn get_column<'r>(&self, row: &'r Value) -> &'r Value {
        row.get_member(self.column_name).unwrap_or(&Value::Null)
    }

    fn build_key<'v>(&self, value: &'v Value) -> MatchKey<'v> {
        match value {
            Value::Int(number) if self.compares_integers => MatchKey::Integer(*number),
            other => MatchKey::Text(other.to_text()),
        }
    }
}
