//! The columns and partitions of each table. Writers, readers and `query` all take them from here.

use arrow_schema::{DataType, Field, TimeUnit};

use crate::common::calendar::Period;
use crate::common::event::EVENT_COLUMNS;

/// The column of `events` that identifies the log that a line came from.
pub const SOURCE_COLUMN: &str = "_source";

/// The lowercase name is both the table's directory and its SQL name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Table {
    Events,
    Counts,
    Hot,
    Plan,
    Runs,
    /// Internal to ingest.
    Sequences,
}

impl Table {
    /// The tables that `query` offers.
    pub const QUERYABLE: &[Table] = &[Table::Events, Table::Counts, Table::Hot, Table::Plan, Table::Runs];

    /// Returns the columns in the table's files. Only `events` has `log_fields`, the fields that a job uses or keeps.
    pub fn get_file_columns(self, log_fields: &[String]) -> Vec<Field> {
        use DataType::{Binary, Float64, Int32, Int64, Utf8};
        let required = |name, data_type| Field::new(name, data_type, false);
        let nullable = |name, data_type| Field::new(name, data_type, true);
        let timestamp_type = DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()));
        match self {
            Table::Events => {
                let [timestamp_name, other_names @ ..] = EVENT_COLUMNS;
                let other_types = [Utf8, Utf8, Utf8, Utf8, Int32, Int64, Float64];
                let mut columns = vec![required(timestamp_name, timestamp_type)];
                columns.extend(
                    other_names.into_iter().zip(other_types).map(|(name, data_type)| nullable(name, data_type)),
                );
                columns.extend(log_fields.iter().map(|name| nullable(name, Utf8)));
                columns.push(required(SOURCE_COLUMN, Int64));
                columns
            }
            Table::Counts => vec![required("id", Utf8), required("hits", Int64), required("recency", Int64)],
            Table::Hot => {
                vec![required("id", Utf8), required("hits", Int64), required("rank", Int64), required("share", Float64)]
            }
            Table::Plan => vec![required("id", Utf8), required("rank", Int64), required("score", Float64)],
            Table::Sequences => {
                let integers = ["source", "offset", "oldest", "newest"].map(|name| required(name, Int64));
                integers.into_iter().chain([required("hashes", Binary)]).collect()
            }
            Table::Runs => vec![
                nullable("started", timestamp_type),
                nullable("seconds", Float64),
                nullable("command", Utf8),
                nullable("host", Utf8),
                nullable("generation", Int64),
                nullable("job_digest", Utf8),
                nullable("outcome", Utf8),
                nullable("lines", Int64),
                nullable("events", Int64),
                nullable("rejected", Int64),
                nullable("planned", Int64),
                nullable("written", Int64),
                nullable("counts", Utf8),
                nullable("error", Utf8),
            ],
        }
    }

    /// Returns the names of the columns that are `name=value` directories, outermost first.
    pub fn get_partition_names(self) -> &'static [&'static str] {
        match self {
            Table::Events => &["utc_date"],
            Table::Counts | Table::Hot => &["cache", "period"],
            Table::Plan => &["generation", "cache"],
            Table::Runs | Table::Sequences => &[],
        }
    }

    /// Returns the columns that [`Table::get_partition_names`] names.
    pub fn get_partition_columns(self, period: Period) -> Vec<Field> {
        let period_type = if period == Period::Hour { DataType::Utf8 } else { DataType::Date32 };
        let data_types = match self {
            Table::Events => vec![DataType::Date32],
            Table::Counts | Table::Hot => vec![DataType::Utf8, period_type],
            Table::Plan => vec![DataType::Int64, DataType::Utf8],
            Table::Runs | Table::Sequences => Vec::new(),
        };
        let columns = self.get_partition_names().iter().zip(data_types);
        columns.map(|(name, data_type)| Field::new(*name, data_type, false)).collect()
    }
}
