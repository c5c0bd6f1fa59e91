//! The store's tables as SQL sees them.

use std::sync::Arc;

use arrow_schema::{DataType, Field};
use datafusion::common::Result;
use datafusion::functions_aggregate::expr_fn::sum;
use datafusion::prelude::{DataFrame, SessionContext, col, ident};
use indexmap::IndexSet;

use super::manifest_table::ManifestTable;
use crate::config::Job;
use crate::store::schema::{SOURCE_COLUMN, Table};
use crate::store::{DataFile, Manifest, Store};

/// Returns `table` with its documented columns in their documented order.
pub fn build_view(
    context: &SessionContext,
    job: &Job,
    store: &Arc<Store>,
    manifest: &Manifest,
    table: Table,
) -> Result<DataFrame> {
    let stored_fields = manifest.events.iter().flat_map(|file| &file.fields);
    let log_fields: IndexSet<String> = job.extra_fields.iter().chain(stored_fields).cloned().collect();
    let file_columns = use_string_views(table.get_file_columns(&Vec::from_iter(log_fields)));
    let partition_columns = use_string_views(table.get_partition_columns(job.rank.period));
    let provider = ManifestTable::new(store.clone(), file_columns, partition_columns, &list_files(manifest, table))?;
    let rows = context.read_table(Arc::new(provider))?;
    match table {
        Table::Events => {
            let names = rows.schema().fields().iter().map(|field| field.name());
            let columns: Vec<_> = names.filter(|name| *name != SOURCE_COLUMN).map(ident).collect();
            rows.select(columns)
        }
        Table::Counts if manifest.has_split_counts() => {
            rows.aggregate(vec![col("period"), col("cache"), col("id")], vec![sum(col("hits")).alias("hits")])
        }
        Table::Counts => rows.select_columns(&["period", "cache", "id", "hits"]),
        Table::Hot => rows.select_columns(&["period", "cache", "id", "hits", "rank", "share"]),
        Table::Plan => rows.select_columns(&["cache", "id", "rank", "score", "generation"]),
        Table::Runs | Table::Sequences => Ok(rows),
    }
}

/// String views are read from Parquet without copying the text.
fn use_string_views(columns: Vec<Field>) -> Vec<Field> {
    let convert = |column: Field| match column.data_type() {
        DataType::Utf8 => column.with_data_type(DataType::Utf8View),
        _ => column,
    };
    columns.into_iter().map(convert).collect()
}

fn list_files(manifest: &Manifest, table: Table) -> Vec<&DataFile> {
    match table {
        Table::Events => manifest.events.iter().map(|events| &events.file).collect(),
        Table::Counts => manifest.counts.iter().map(|counts| &counts.file).collect(),
        Table::Hot => manifest.hot.iter().map(|hot_set| &hot_set.file).collect(),
        Table::Plan => {
            let plans = manifest.generations.last().into_iter().flat_map(|generation| &generation.plans);
            plans.map(|plan| &plan.file).collect()
        }
        Table::Runs => manifest.runs.iter().collect(),
        Table::Sequences => manifest.sequences.iter().map(|sequence| &sequence.file).collect(),
    }
}
