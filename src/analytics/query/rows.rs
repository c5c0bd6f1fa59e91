//! Converts a query's Arrow batches to the values that the text formats print.

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::types::{
    Float64Type, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, TimestampMicrosecondType, UInt64Type,
};
use arrow_array::{Array, RecordBatch};
use arrow_schema::{DataType, IntervalUnit, TimeUnit};
use chrono::SecondsFormat;
use datafusion::arrow::compute::cast;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use serde_json::Value;

use crate::common::time::{DAY, HOUR, MINUTE, SECOND, Timestamp};

pub fn convert_to_rows(batch: &RecordBatch) -> Result<impl Iterator<Item = Vec<Value>>> {
    let columns = batch.columns().iter().map(|column| Ok(convert_column(column)?.into_iter()));
    let mut columns = columns.collect::<Result<Vec<_>>>()?;
    Ok((0..batch.num_rows()).map(move |_| columns.iter_mut().filter_map(Iterator::next).collect()))
}

fn convert_column(column: &dyn Array) -> Result<Vec<Value>> {
    Ok(match column.data_type() {
        DataType::Boolean => column.as_boolean().iter().map(Value::from).collect(),
        DataType::UInt64 => column.as_primitive::<UInt64Type>().iter().map(Value::from).collect(),
        data_type if data_type.is_integer() => {
            cast(column, &DataType::Int64)?.as_primitive::<Int64Type>().iter().map(Value::from).collect()
        }
        data_type if data_type.is_numeric() => {
            cast(column, &DataType::Float64)?.as_primitive::<Float64Type>().iter().map(Value::from).collect()
        }
        DataType::Timestamp(_, zone) => {
            let timestamps = cast(column, &DataType::Timestamp(TimeUnit::Microsecond, zone.clone()))?;
            let timestamps = timestamps.as_primitive::<TimestampMicrosecondType>().iter();
            timestamps.map(|micros| micros.map(|micros| format_timestamp(micros, zone.as_deref())).into()).collect()
        }
        DataType::Duration(_) | DataType::Interval(_) => {
            let intervals = cast(column, &DataType::Interval(IntervalUnit::MonthDayNano))?;
            let intervals = intervals.as_primitive::<IntervalMonthDayNanoType>().iter();
            intervals.map(|interval| interval.map(format_interval).into()).collect()
        }
        data_type if data_type.is_string() => {
            cast(column, &DataType::Utf8View)?.as_string_view().iter().map(Value::from).collect()
        }
        DataType::List(_) => {
            let convert_list = |items: Option<_>| Ok(items.as_deref().map(convert_column).transpose()?.into());
            column.as_list::<i32>().iter().map(convert_list).collect::<Result<_>>()?
        }
        _ => {
            let formatter = ArrayFormatter::try_new(column, &FormatOptions::new())?;
            let nulls = column.logical_nulls();
            let format_value = |index| match &nulls {
                Some(nulls) if nulls.is_null(index) => Ok(Value::Null),
                _ => Ok(formatter.value(index).try_to_string()?.into()),
            };
            (0..column.len()).map(format_value).collect::<Result<_>>()?
        }
    })
}

/// A timestamp without a zone is a local time, and has no `Z`.
fn format_timestamp(micros: i64, zone: Option<&str>) -> String {
    let mut text = Timestamp::from_micros(micros).to_datetime().to_rfc3339_opts(SecondsFormat::AutoSi, true);
    if zone.is_none() {
        text.pop();
    }
    text
}

/// `2d 15h 4ms`
fn format_interval(interval: IntervalMonthDayNano) -> String {
    let units =
        [("d", DAY), ("h", HOUR), ("m", MINUTE), ("s", SECOND), ("ms", SECOND / 1000), ("µs", SECOND / 1_000_000)];
    let mut remaining_micros =
        i128::from(interval.days) * i128::from(DAY.as_micros()) + i128::from(interval.nanoseconds / 1000);
    let mut parts = Vec::from_iter((interval.months != 0).then(|| format!("{}mo", interval.months)));
    for (suffix, unit) in units {
        let count = remaining_micros / i128::from(unit.as_micros());
        remaining_micros %= i128::from(unit.as_micros());
        if count != 0 {
            parts.push(format!("{count}{suffix}"));
        }
    }
    if parts.is_empty() { "0µs".into() } else { parts.join(" ") }
}
