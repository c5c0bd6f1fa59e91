//! Collects the rows of one query, and discards an id's rows as they arrive if they are too large to keep.

use indexmap::IndexMap;

use crate::encode::Value;

/// A discarded id's first row keeps the columns up to this size, which a key template may need.
const MAX_STUB_COLUMN_BYTES: usize = 4 << 10;

/// In bytes, as [`Value::estimate_size`] counts them.
#[derive(Clone, Copy)]
pub struct SizeLimits {
    pub max_id_bytes: usize,
    /// Rows of different ids can alternate, so none may be known to exceed `max_id_bytes` until all are in memory.
    pub max_query_bytes: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum DiscardReason {
    TooLarge {
        size_bytes: usize,
    },
    /// The query exceeded `max_query_bytes`. The id fits, and must be queried again.
    Deferred,
}

/// The rows that have the same value in the batched parameter's column.
#[derive(Default)]
struct RowGroup {
    total_bytes: usize,
    is_discarded: bool,
}

pub struct RowCollector<'a> {
    /// `None` if all rows belong to one id.
    column_name: Option<&'a str>,
    limits: SizeLimits,
    /// In the order of arrival. A discarded group has one row, without its large columns.
    pub rows: Vec<Value>,
    pub retained_bytes: usize,
    /// Empty until `retained_bytes` exceeds `max_id_bytes`, so that most queries do no grouping.
    groups: IndexMap<Vec<u8>, RowGroup, foldhash::fast::RandomState>,
}

fn get_group_key(column_name: Option<&str>, row: &Value) -> Vec<u8> {
    column_name.and_then(|name| row.get_member(name)).map(|value| value.to_text().into_owned()).unwrap_or_default()
}

fn clear_large_columns(row: &mut Value, kept_column_name: Option<&str>) {
    let Value::Map(columns) = row else { return };
    for (name, value) in columns {
        let is_kept = kept_column_name.is_some_and(|kept_name| kept_name.eq_ignore_ascii_case(name));
        if !is_kept && value.estimate_size() > MAX_STUB_COLUMN_BYTES {
            *value = Value::Null;
        }
    }
}

impl<'a> RowCollector<'a> {
    pub fn new(column_name: Option<&'a str>, limits: SizeLimits) -> RowCollector<'a> {
        RowCollector { column_name, limits, rows: Vec::new(), retained_bytes: 0, groups: IndexMap::default() }
    }

    pub fn add_row(&mut self, row: Value) {
        let row_bytes = row.estimate_size();
        if self.groups.is_empty() {
            if self.retained_bytes + row_bytes <= self.limits.max_id_bytes {
                self.retained_bytes += row_bytes;
                return self.rows.push(row);
            }
            for row in &self.rows {
                self.groups.entry(get_group_key(self.column_name, row)).or_default().total_bytes += row.estimate_size();
            }
        }
        let group = self.groups.entry(get_group_key(self.column_name, &row)).or_default();
        group.total_bytes += row_bytes;
        if group.is_discarded {
            return;
        }
        self.retained_bytes += row_bytes;
        self.rows.push(row);
        if group.total_bytes > self.limits.max_id_bytes {
            self.discard_groups(self.limits.max_id_bytes + 1);
        } else if self.retained_bytes > self.limits.max_query_bytes {
            let retained_count = self.groups.values().filter(|group| !group.is_discarded).count();
            self.discard_groups(self.retained_bytes / retained_count);
        }
    }

    /// Discards the groups of at least `min_bytes`.
    fn discard_groups(&mut self, min_bytes: usize) {
        for group in self.groups.values_mut().filter(|group| !group.is_discarded && group.total_bytes >= min_bytes) {
            group.is_discarded = true;
            self.retained_bytes -= group.total_bytes;
        }
        let mut is_first_row_seen = vec![false; self.groups.len()];
        self.rows.retain_mut(|row| {
            let Some((index, _, group)) = self.groups.get_full(&get_group_key(self.column_name, row)) else {
                return true;
            };
            if !group.is_discarded {
                return true;
            }
            clear_large_columns(row, self.column_name);
            !std::mem::replace(&mut is_first_row_seen[index], true)
        });
    }

    /// Returns why the group of `row` was discarded, if it was.
    pub fn get_discard_reason(&self, row: &Value) -> Option<DiscardReason> {
        if self.groups.is_empty() {
            return None;
        }
        let group = self.groups.get(&get_group_key(self.column_name, row)).filter(|group| group.is_discarded)?;
        Some(if group.total_bytes > self.limits.max_id_bytes {
            DiscardReason::TooLarge { size_bytes: group.total_bytes }
        } else {
            DiscardReason::Deferred
        })
    }
}
