//! Fetches each id's rows, in as few queries as the SQL allows.

mod collector;
mod matching;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::cell::Cell;
use std::ops::ControlFlow;

use anyhow::{Result, bail};
use foldhash::HashSet;
use indexmap::IndexMap;

use super::Database;
use crate::common::error::ErrorKind;
use crate::config::CacheConfig;
use crate::config::sql::Sql;
use crate::encode::Value;
use collector::{DiscardReason, RowCollector, SizeLimits};
use matching::RowMatcher;

/// A value is usually about as large as its rows, but its template can omit columns.
const MAX_VALUE_FACTOR: usize = 4;
const MIN_ID_LIMIT_BYTES: usize = 1 << 20;
const MAX_LIST_QUERY_BYTES: usize = 16 << 20;

/// What the database has for one id.
#[derive(Debug, Clone, Hash)]
pub enum Rows {
    /// Empty if the id is absent.
    Found(Vec<Value>),
    /// The id is not a value of its column's type.
    InvalidId,
    /// A row of the id cannot be computed or decoded, for this reason.
    Failed(String),
    /// The rows are far over `load.max_value`. Contains the first one, with its large columns set to null.
    TooLarge { row: Value, size_bytes: usize },
}

#[derive(Debug, thiserror::Error)]
#[error("the rows of one batch exceed its memory limit")]
pub struct ResultTooLarge;

/// Queries for ids that differ only in the batched parameter.
struct BatchLookup<'a> {
    database: &'a mut Database,
    cache: &'a CacheConfig,
    sql: &'a Sql,
    /// The index of the parameter that takes many values in one query.
    batched_index: Option<usize>,
    /// One of the ids, which supplies the values of the other parameters.
    shared_values: &'a [Value],
    limits: SizeLimits,
    /// What is left of `max_result_bytes`.
    remaining_bytes: &'a Cell<usize>,
}

/// Returns the rows of each id, in order. An id has one value for each of the cache's parameters.
///
/// Fails with [`ResultTooLarge`] if there are several ids, and their rows exceed `max_result_bytes`.
pub fn fetch_rows_by_id(
    database: &mut Database,
    cache: &CacheConfig,
    sql: &Sql,
    ids: &[&[Value]],
    max_value_bytes: u64,
    max_result_bytes: usize,
) -> Result<Vec<Rows>> {
    let remaining_bytes = &Cell::new(if ids.len() > 1 { max_result_bytes } else { usize::MAX });
    let limits = SizeLimits {
        max_id_bytes: (max_value_bytes as usize).saturating_mul(MAX_VALUE_FACTOR).max(MIN_ID_LIMIT_BYTES),
        max_query_bytes: if cache.is_list { MAX_LIST_QUERY_BYTES } else { usize::MAX },
    };
    let statement = sql.get_statement(database.address.get_dialect())?;
    let get_name = |index: usize| cache.parameters[index].name.as_str();
    let is_used = |&index: &usize| statement.get_parameter_names().any(|name| name == get_name(index));
    let used_indexes: Vec<usize> = (0..cache.parameters.len()).filter(is_used).collect();

    // With one parameter, the ids are already distinct values and need no grouping.
    if cache.parameters.len() == 1
        && statement.is_batchable(get_name(0))
        && let Some(first_id) = ids.first()
    {
        let values: Vec<_> = ids.iter().map(|id| id[0].clone()).collect();
        let mut lookup = BatchLookup {
            database,
            cache,
            sql,
            batched_index: Some(0),
            shared_values: first_id,
            limits,
            remaining_bytes,
        };
        return lookup.fetch_batch(&values);
    }

    let batchable_indexes = used_indexes.iter().copied().filter(|&index| statement.is_batchable(get_name(index)));
    let batched_index = batchable_indexes.max_by_key(|&index| count_distinct_values(ids, index));
    let shared_indexes: Vec<_> = used_indexes.into_iter().filter(|&index| Some(index) != batched_index).collect();
    let mut results = vec![Rows::InvalidId; ids.len()];
    for id_indexes in group_ids(ids, &shared_indexes) {
        let group: Vec<_> = id_indexes.iter().map(|&id_index| ids[id_index]).collect();
        let mut lookup =
            BatchLookup { database, cache, sql, batched_index, shared_values: group[0], limits, remaining_bytes };
        for (id_index, id_rows) in id_indexes.into_iter().zip(lookup.fetch_group(&group)?) {
            results[id_index] = id_rows;
        }
    }
    Ok(results)
}

fn count_distinct_values(ids: &[&[Value]], parameter_index: usize) -> usize {
    ids.iter().map(|id| id[parameter_index].to_text()).collect::<HashSet<_>>().len()
}

/// Groups the indexes of the ids that have equal values at `parameter_indexes`.
fn group_ids(ids: &[&[Value]], parameter_indexes: &[usize]) -> Vec<Vec<usize>> {
    let mut groups = IndexMap::<Vec<Cow<[u8]>>, Vec<usize>>::new();
    for (id_index, id) in ids.iter().enumerate() {
        let group_key = parameter_indexes.iter().map(|&index| id[index].to_text()).collect();
        groups.entry(group_key).or_default().push(id_index);
    }
    groups.into_values().collect()
}

impl<'a> BatchLookup<'a> {
    /// Returns the rows of each id. Ids that differ only in a parameter that the SQL does not use share their rows.
    fn fetch_group(&mut self, ids: &[&[Value]]) -> Result<Vec<Rows>> {
        let mut distinct_values = IndexMap::new();
        let mut value_indexes = Vec::with_capacity(ids.len());
        for id in ids {
            let value = self.batched_index.map_or(&Value::Null, |index| &id[index]);
            let (value_index, _) = distinct_values.insert_full(value.to_text(), value.clone());
            value_indexes.push(value_index);
        }
        let values: Vec<_> = distinct_values.into_values().collect();
        let results = self.fetch_batch(&values)?;
        Ok(value_indexes.into_iter().map(|value_index| results[value_index].clone()).collect())
    }

    /// If the query fails because of an id or a row, the inner error is the result that such an id gets.
    fn query_rows(&mut self, values: &[Value], column_name: Option<&'a str>) -> Result<Result<RowCollector<'a>, Rows>> {
        let get_values = |name: &str| match self.cache.find_parameter_index(name) {
            Some(index) if Some(index) != self.batched_index => &self.shared_values[index..=index],
            _ => values,
        };
        let limits = SizeLimits {
            max_query_bytes: column_name.map_or(usize::MAX, |_| self.limits.max_query_bytes),
            ..self.limits
        };
        let remaining_bytes = self.remaining_bytes.get();
        let result = self.database.call_with_arguments(self.sql, get_values, |driver, query| {
            let mut collector = RowCollector::new(column_name, limits);
            driver.execute_query(query, &mut |row| {
                collector.add_row(row);
                if collector.retained_bytes > remaining_bytes {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                }
            })?;
            Ok(collector)
        });
        tracing::debug!(cache = %self.cache.name, id_count = values.len(), "queried the database");
        if let Ok(Some(collector)) = &result {
            self.remaining_bytes.set(remaining_bytes.checked_sub(collector.retained_bytes).ok_or(ResultTooLarge)?);
        }
        match result {
            Err(error) if ErrorKind::from_error(&error) == ErrorKind::InvalidData => {
                Ok(Err(Rows::Failed(error.root_cause().to_string())))
            }
            result => Ok(result?.ok_or(Rows::InvalidId)),
        }
    }

    fn fetch_single(&mut self, values: &[Value]) -> Result<Rows> {
        let mut collector = match self.query_rows(values, None)? {
            Ok(collector) => collector,
            Err(rows) => return Ok(rows),
        };
        Ok(match collector.rows.first().and_then(|row| collector.get_discard_reason(row)) {
            Some(DiscardReason::TooLarge { size_bytes }) => {
                Rows::TooLarge { row: collector.rows.remove(0), size_bytes }
            }
            _ => Rows::Found(collector.rows),
        })
    }

    /// Returns the rows of each of the distinct `values` of the batched parameter.
    ///
    /// Collations and casts make a database match values that are not identical, such as `abc` and `Abc`. So a value
    /// that has no row with its exact text is queried again, without the values that have one.
    fn fetch_batch(&mut self, values: &[Value]) -> Result<Vec<Rows>> {
        let Some(batched_index) = self.batched_index.filter(|_| values.len() > 1) else {
            return Ok(vec![self.fetch_single(values)?]);
        };
        let cache = self.cache;
        let column_name = cache.parameters[batched_index].name.as_str();
        let Ok(mut collector) = self.query_rows(values, Some(column_name))? else { return self.bisect_batch(values) };
        let rows = std::mem::take(&mut collector.rows);
        let Some(first_row) = rows.first() else { return Ok(vec![Rows::Found(Vec::new()); values.len()]) };
        let Some(matcher) = RowMatcher::new(column_name, values, first_row) else {
            bail!("the SQL of cache `{}` must select a column named `{column_name}`, to match rows to ids", cache.name)
        };

        let mut value_indexes = matcher.match_exact(&rows);
        let has_unmatched_row = value_indexes.contains(&None);
        // In a list, a row that the database matched loosely belongs to more than one value.
        if cache.is_list && (has_unmatched_row || matcher.has_colliding_values()) {
            return self.bisect_batch(values);
        }
        if value_indexes.iter().all(Option::is_none) {
            value_indexes = matcher.match_normalized(&rows);
        }
        let mut results = distribute_rows(rows, value_indexes, values.len());

        let has_no_rows = |&index: &usize| matches!(&results[index], Rows::Found(rows) if rows.is_empty());
        let missing_indexes: Vec<usize> = (0..values.len()).filter(has_no_rows).collect();
        if missing_indexes.len() == values.len() {
            return self.bisect_batch(values);
        }
        let may_match_loosely = has_unmatched_row || !matcher.compares_integers();
        self.resolve_discarded_rows(&collector, values, &mut results)?;
        if may_match_loosely {
            self.fetch_again(values, missing_indexes, &mut results)?;
        }
        Ok(results)
    }

    /// Replaces each result that contains a discarded group's first row.
    fn resolve_discarded_rows(
        &mut self,
        collector: &RowCollector,
        values: &[Value],
        results: &mut [Rows],
    ) -> Result<()> {
        let mut deferred_indexes = Vec::new();
        for (index, result) in results.iter_mut().enumerate() {
            let Rows::Found(rows) = result else { continue };
            match rows.iter().find_map(|row| collector.get_discard_reason(row)) {
                Some(DiscardReason::TooLarge { size_bytes }) => {
                    *result = Rows::TooLarge { row: rows.swap_remove(0), size_bytes }
                }
                Some(DiscardReason::Deferred) => deferred_indexes.push(index),
                None => {}
            }
        }
        let limits = self.limits;
        self.limits.max_query_bytes = usize::MAX;
        let result = self.fetch_again(values, deferred_indexes, results);
        self.limits = limits;
        result
    }

    /// Replaces the results at `indexes`.
    fn fetch_again(&mut self, values: &[Value], indexes: Vec<usize>, results: &mut [Rows]) -> Result<()> {
        if indexes.is_empty() {
            return Ok(());
        }
        let selected_values: Vec<_> = indexes.iter().map(|&index| values[index].clone()).collect();
        for (index, rows) in indexes.into_iter().zip(self.fetch_batch(&selected_values)?) {
            results[index] = rows;
        }
        Ok(())
    }

    fn bisect_batch(&mut self, values: &[Value]) -> Result<Vec<Rows>> {
        let (first_half, second_half) = values.split_at(values.len() / 2);
        let mut results = self.fetch_batch(first_half)?;
        results.extend(self.fetch_batch(second_half)?);
        Ok(results)
    }
}

/// Moves each row to the result at its entry in `value_indexes`, and drops a row that has no entry.
fn distribute_rows(rows: Vec<Value>, value_indexes: Vec<Option<usize>>, value_count: usize) -> Vec<Rows> {
    let mut results = vec![Vec::new(); value_count];
    for (row, value_index) in rows.into_iter().zip(value_indexes) {
        let Some(value_index) = value_index else { continue };
        let value_rows = &mut results[value_index];
        // Most values have one row, and the first `push` would allocate for four.
        if value_rows.is_empty() {
            value_rows.reserve_exact(1);
        }
        value_rows.push(row);
    }
    results.into_iter().map(Rows::Found).collect()
}
