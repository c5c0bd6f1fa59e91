//! Functions that adapt an operand by its type, which is unknown when SQL is rewritten. Each returns the types that it
//! does not name unchanged.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Int64Array, StringViewArray};
use datafusion::arrow::compute::kernels::length::length;
use datafusion::arrow::datatypes::{
    DataType, DurationMicrosecondType, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit,
    TimeUnit,
};
use datafusion::common::{Result, exec_err};

use super::functions::{ArrayFunction, cast_strictly, get_utc_timestamp_type, return_first};
use crate::common::time::DAY;

/// The length of `2026-03-01`.
const DATE_LENGTH: usize = 10;

pub const CONVERSIONS: [ArrayFunction; 8] = [
    ArrayFunction::new("convert_boolean", 1, get_boolean_number_type, return_first),
    ArrayFunction::new("convert_to_utc", 1, get_utc_type, return_first),
    ArrayFunction::new("convert_to_float", 1, |_| DataType::Float64, convert_to_float),
    ArrayFunction::new("restore_time", 2, get_restored_type, restore_time),
    ArrayFunction::new("split_days", 1, get_split_type, split_days),
    ArrayFunction::new("remove_time_text", 1, DataType::clone, remove_time_text),
    ArrayFunction::new("count_elements", 1, |_| DataType::Int64, count_elements),
    ArrayFunction::new("slice_text", 3, |_| DataType::Utf8View, slice_text),
];

fn get_boolean_number_type(input: &DataType) -> DataType {
    if *input == DataType::Boolean { DataType::Int64 } else { input.clone() }
}

fn get_utc_type(input: &DataType) -> DataType {
    if matches!(input, DataType::Timestamp(_, Some(_))) { get_utc_timestamp_type() } else { input.clone() }
}

fn is_time(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Timestamp(..) | DataType::Date32)
}

fn get_restored_type(original: &DataType) -> DataType {
    match original {
        DataType::Timestamp(_, zone) => DataType::Timestamp(TimeUnit::Microsecond, zone.clone()),
        DataType::Date32 => get_utc_timestamp_type(),
        DataType::Duration(_) => DataType::Duration(TimeUnit::Microsecond),
        _ => DataType::Float64,
    }
}

/// Converts a time or a duration to microseconds.
fn convert_to_float(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    let data_type = arguments[0].data_type();
    if data_type.is_numeric() || data_type.is_null() {
        return Ok(arguments[0].clone());
    }
    if !is_time(data_type) && !matches!(data_type, DataType::Duration(_)) {
        return exec_err!("a median or quantile needs numbers or times, not {data_type}");
    }
    cast_strictly(&cast_strictly(&arguments[0], &get_restored_type(data_type))?, &DataType::Int64)
}

/// Reverses `convert_to_float`. Takes any value of the original type, and the float.
fn restore_time(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    match get_restored_type(arguments[0].data_type()) {
        DataType::Float64 => Ok(arguments[1].clone()),
        _ => cast_strictly(&arguments[1], &DataType::Int64),
    }
}

fn get_split_type(input: &DataType) -> DataType {
    if matches!(input, DataType::Duration(_)) { DataType::Interval(IntervalUnit::MonthDayNano) } else { input.clone() }
}

/// Converts a duration to days and a remainder, so that its `hour` is below 24.
fn split_days(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    if !matches!(arguments[0].data_type(), DataType::Duration(_)) {
        return Ok(arguments[0].clone());
    }
    let durations = cast_strictly(&arguments[0], &DataType::Duration(TimeUnit::Microsecond))?;
    let split = |micros: i64| {
        IntervalMonthDayNano::new(0, (micros / DAY.as_micros()) as i32, 1000 * (micros % DAY.as_micros()))
    };
    Ok(Arc::new(durations.as_primitive::<DurationMicrosecondType>().unary::<_, IntervalMonthDayNanoType>(split)))
}

/// Keeps the date of a time as it is written. Arrow's cast would first convert it to UTC.
fn remove_time_text(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    if !arguments[0].data_type().is_string() {
        return Ok(arguments[0].clone());
    }
    let texts = cast_strictly(&arguments[0], &DataType::Utf8View)?;
    let dates = texts.as_string_view().iter().map(|text| match text?.split_at_checked(DATE_LENGTH) {
        Some((date, time)) if time.starts_with(['T', ' ']) => Some(date),
        _ => text,
    });
    Ok(Arc::new(dates.collect::<StringViewArray>()))
}

/// Counts a list's items or a text's characters.
fn count_elements(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    if matches!(arguments[0].data_type(), DataType::List(_)) {
        return Ok(length(&arguments[0])?);
    }
    let texts = cast_strictly(&arguments[0], &DataType::Utf8View)?;
    Ok(Arc::new(texts.as_string_view().iter().map(|text| Some(text?.chars().count() as i64)).collect::<Int64Array>()))
}

/// `substr(text, start, length)`, where a negative start counts from the end and a negative length goes backwards.
fn slice_text(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    let texts = cast_strictly(&arguments[0], &DataType::Utf8View)?;
    let starts = cast_strictly(&arguments[1], &DataType::Int64)?;
    let lengths = cast_strictly(&arguments[2], &DataType::Int64)?;
    let slice = |text: &str, start: i64, length: i64| -> String {
        let anchor = if start < 0 { (text.chars().count() as i64 + start).max(0) } else { start - 1 };
        let other_end = anchor.saturating_add(length);
        let end = anchor.max(other_end).max(0);
        text.chars().take(end as usize).skip(anchor.min(other_end).max(0) as usize).collect()
    };
    let rows =
        texts.as_string_view().iter().zip(starts.as_primitive::<Int64Type>()).zip(lengths.as_primitive::<Int64Type>());
    Ok(Arc::new(rows.map(|((text, start), length)| Some(slice(text?, start?, length?))).collect::<StringViewArray>()))
}
