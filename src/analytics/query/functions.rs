//! The scalar functions that `macros`, `dialect` and `operators` need and DataFusion lacks.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use chrono::Datelike;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array, StringBuilder, new_empty_array};
use datafusion::arrow::compute::kernels::numeric;
use datafusion::arrow::compute::{CastOptions, cast_with_options, partition, sort};
use datafusion::arrow::datatypes::{DataType, Float64Type, Int64Type, TimeUnit, TimestampMicrosecondType};
use datafusion::common::{Result, ScalarValue, exec_datafusion_err, exec_err};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility};
use foldhash::HashMap;
use regex::{CaptureLocations, Regex};

use crate::common::time::{DAY, HOUR, MINUTE, SECOND, Timestamp};

/// No sum of 64-bit integers overflows this type.
const WIDE_INTEGER: DataType = DataType::Decimal128(38, 0);

static ANY_ARGUMENTS: Signature = Signature {
    type_signature: datafusion::logical_expr::TypeSignature::VariadicAny,
    volatility: Volatility::Immutable,
    parameter_names: None,
};

/// A function from arrays of equal length to an array.
#[derive(Debug, Clone, Copy)]
pub struct ArrayFunction {
    name: &'static str,
    argument_count: usize,
    /// Maps the first argument's type to the result's.
    get_result_type: fn(&DataType) -> DataType,
    /// The array that it returns is cast to the result type.
    evaluate: fn(&[ArrayRef]) -> Result<ArrayRef>,
}

pub const CHECKED_ADD: ArrayFunction =
    ArrayFunction::new("checked_add", 2, DataType::clone, |arrays| Ok(numeric::add(&arrays[0], &arrays[1])?));
pub const CHECKED_SUBTRACT: ArrayFunction =
    ArrayFunction::new("checked_subtract", 2, DataType::clone, |arrays| Ok(numeric::sub(&arrays[0], &arrays[1])?));
pub const CHECKED_MULTIPLY: ArrayFunction =
    ArrayFunction::new("checked_multiply", 2, DataType::clone, |arrays| Ok(numeric::mul(&arrays[0], &arrays[1])?));

/// The functions that rewritten SQL calls by name.
pub const NAMED_FUNCTIONS: [ArrayFunction; 8] = [
    ArrayFunction::new("widen_summand", 1, get_summand_type, |arrays| widen_summand(&arrays[0])),
    ArrayFunction::new("narrow_sum", 1, get_sum_type, return_first),
    ArrayFunction::new("round_fraction", 1, get_rounded_type, |arrays| round_fraction(&arrays[0])),
    ArrayFunction::new("format_timestamp", 1, get_formatted_type, |arrays| format_timestamps(&arrays[0])),
    ArrayFunction::new("extract_regex_group", 3, |_| DataType::Utf8, extract_regex_group),
    ArrayFunction::new("count_date_units", 2, |_| DataType::Int64, count_date_units),
    ArrayFunction::new("select_quantile", 2, get_item_type, select_quantile),
    ArrayFunction::new("select_mode", 1, get_item_type, select_mode),
];

impl ArrayFunction {
    pub const fn new(
        name: &'static str,
        argument_count: usize,
        get_result_type: fn(&DataType) -> DataType,
        evaluate: fn(&[ArrayRef]) -> Result<ArrayRef>,
    ) -> ArrayFunction {
        ArrayFunction { name, argument_count, get_result_type, evaluate }
    }

    pub fn into_udf(self) -> ScalarUDF {
        ScalarUDF::new_from_impl(self)
    }
}

impl PartialEq for ArrayFunction {
    fn eq(&self, other: &ArrayFunction) -> bool {
        self.name == other.name
    }
}

impl Eq for ArrayFunction {}

impl Hash for ArrayFunction {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for ArrayFunction {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &ANY_ARGUMENTS
    }

    fn return_type(&self, argument_types: &[DataType]) -> Result<DataType> {
        if argument_types.len() != self.argument_count {
            return exec_err!("`{}` takes {} arguments", self.name, self.argument_count);
        }
        Ok((self.get_result_type)(&argument_types[0]))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let result = (self.evaluate)(&ColumnarValue::values_to_arrays(&call.args)?)?;
        let result = cast_strictly(&result, call.return_type())?;
        if call.args.iter().all(|argument| matches!(argument, ColumnarValue::Scalar(_))) {
            return Ok(ScalarValue::try_from_array(&result, 0)?.into());
        }
        Ok(result.into())
    }
}

pub fn get_utc_timestamp_type() -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))
}

/// Fails where Arrow's default cast would return null.
pub fn cast_strictly(array: &dyn Array, target: &DataType) -> Result<ArrayRef> {
    Ok(cast_with_options(array, target, &CastOptions { safe: false, ..CastOptions::default() })?)
}

/// For a function that only casts to its result type.
pub fn return_first(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    Ok(arguments[0].clone())
}

fn get_summand_type(input: &DataType) -> DataType {
    match input {
        DataType::Boolean | DataType::Int32 | DataType::Null => DataType::Int64,
        DataType::Int64 | DataType::UInt64 => WIDE_INTEGER,
        other => other.clone(),
    }
}

fn widen_summand(array: &ArrayRef) -> Result<ArrayRef> {
    // Arrow's cast scales and validates each value, which takes longer than the sum.
    let Some(integers) = array.as_primitive_opt::<Int64Type>() else { return Ok(array.clone()) };
    Ok(Arc::new(
        integers.unary::<_, datafusion::arrow::datatypes::Decimal128Type>(i128::from).with_data_type(WIDE_INTEGER),
    ))
}

fn get_sum_type(input: &DataType) -> DataType {
    if *input == WIDE_INTEGER { DataType::Int64 } else { input.clone() }
}

fn is_fractional(data_type: &DataType) -> bool {
    data_type.is_floating() || matches!(data_type, DataType::Decimal128(_, 1..))
}

fn get_rounded_type(input: &DataType) -> DataType {
    if is_fractional(input) { DataType::Float64 } else { input.clone() }
}

/// A cast to an integer rounds in DuckDB and PostgreSQL: floats half to even, decimals half away from zero.
fn round_fraction(array: &ArrayRef) -> Result<ArrayRef> {
    if !is_fractional(array.data_type()) {
        return Ok(array.clone());
    }
    let round = if array.data_type().is_floating() { f64::round_ties_even } else { f64::round };
    let floats = cast_strictly(array, &DataType::Float64)?;
    Ok(Arc::new(floats.as_primitive::<Float64Type>().unary::<_, Float64Type>(round)))
}

fn get_formatted_type(input: &DataType) -> DataType {
    if matches!(input, DataType::Timestamp(..)) { DataType::Utf8 } else { input.clone() }
}

/// Separates date and time with a space, where Arrow writes a `T`. Returns other types unchanged.
fn format_timestamps(array: &ArrayRef) -> Result<ArrayRef> {
    if !matches!(array.data_type(), DataType::Timestamp(..)) {
        return Ok(array.clone());
    }
    let format_options = datafusion::arrow::util::display::FormatOptions::new()
        .with_timestamp_format(Some("%F %T%.f"))
        .with_timestamp_tz_format(Some("%F %T%.6f%:z"));
    Ok(cast_with_options(array, &DataType::Utf8, &CastOptions { safe: false, format_options })?)
}

struct GroupMatcher<'a> {
    regex: Regex,
    group: i64,
    locations: CaptureLocations,
    /// Paths repeat within a batch, and a lookup is several times as fast as a search with captures.
    results_by_text: HashMap<&'a str, &'a str>,
}

impl<'a> GroupMatcher<'a> {
    fn compile(pattern: &str, group: i64) -> Result<GroupMatcher<'a>> {
        let regex = Regex::new(pattern).map_err(|error| exec_datafusion_err!("{error}"))?;
        Ok(GroupMatcher { locations: regex.capture_locations(), regex, group, results_by_text: HashMap::default() })
    }

    fn extract_group(&mut self, text: &'a str) -> &'a str {
        self.results_by_text.entry(text).or_insert_with(|| {
            let is_match = self.regex.captures_read(&mut self.locations, text).is_some();
            let span = self.locations.get(self.group as usize).filter(|_| is_match);
            span.map_or("", |(start, end)| &text[start..end])
        })
    }
}

/// Takes a text, a pattern and a group index. Returns an empty text if the pattern does not match.
fn extract_regex_group(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    let texts = cast_strictly(&arguments[0], &DataType::Utf8View)?;
    let patterns = cast_strictly(&arguments[1], &DataType::Utf8View)?;
    let groups = cast_strictly(&arguments[2], &DataType::Int64)?;
    let mut matcher: Option<GroupMatcher> = None;
    let mut results = StringBuilder::new();
    let rows = texts.as_string_view().iter().zip(patterns.as_string_view()).zip(groups.as_primitive::<Int64Type>());
    for row in rows {
        let ((Some(text), Some(pattern)), Some(group)) = row else {
            results.append_null();
            continue;
        };
        let matcher = match &mut matcher {
            Some(matcher) if matcher.regex.as_str() == pattern && matcher.group == group => matcher,
            other => other.insert(GroupMatcher::compile(pattern, group)?),
        };
        results.append_value(matcher.extract_group(text));
    }
    Ok(Arc::new(results.finish()))
}

/// Takes a unit and a time, and numbers the unit that contains the time, so that a difference counts boundaries.
fn count_date_units(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    if arguments[1].data_type().is_numeric() {
        return exec_err!("expected a time, not a number: `to_timestamp` converts epoch seconds");
    }
    let units = cast_strictly(&arguments[0], &DataType::Utf8)?;
    let times = cast_strictly(&arguments[1], &get_utc_timestamp_type())?;
    let count_units = |unit: &str, micros: i64| {
        let date = Timestamp::from_micros(micros).to_datetime();
        let unit_length = match unit.to_lowercase().trim_end_matches('s') {
            "year" => return Ok(date.year().into()),
            "month" => return Ok(12 * i64::from(date.year()) + i64::from(date.month())),
            "day" => DAY,
            "hour" => HOUR,
            "minute" => MINUTE,
            "second" => SECOND,
            "millisecond" => SECOND / 1000,
            _ => {
                return exec_err!(
                    "`date_diff` takes year, month, day, hour, minute, second or millisecond, not {unit}"
                );
            }
        };
        Ok(micros.div_euclid(unit_length.as_micros()))
    };
    let rows = units.as_string::<i32>().iter().zip(times.as_primitive::<TimestampMicrosecondType>());
    let counts = rows.map(|(unit, time)| unit.zip(time).map(|(unit, time)| count_units(unit, time)).transpose());
    Ok(Arc::new(counts.collect::<Result<Int64Array>>()?))
}

fn get_item_type(list_type: &DataType) -> DataType {
    if let DataType::List(item) = list_type { item.data_type().clone() } else { DataType::Null }
}

/// Sorts the non-null items of each list, and returns the one whose index `select_index(row, items)` gives.
fn select_items(lists: &ArrayRef, select_index: impl Fn(usize, &ArrayRef) -> Result<usize>) -> Result<ArrayRef> {
    let item_type = get_item_type(lists.data_type());
    let Some(lists) = lists.as_list_opt::<i32>() else { return exec_err!("expected a list") };
    let mut selected = Vec::new();
    for (row, items) in lists.iter().enumerate() {
        let Some(items) = items.filter(|items| items.len() > items.logical_null_count()) else {
            selected.push(ScalarValue::try_new_null(&item_type)?);
            continue;
        };
        let null_count = items.logical_null_count();
        let sorted = sort(&items, None)?.slice(null_count, items.len() - null_count);
        selected.push(ScalarValue::try_from_array(&sorted, select_index(row, &sorted)?)?);
    }
    if selected.is_empty() { Ok(new_empty_array(&item_type)) } else { ScalarValue::iter_to_array(selected) }
}

/// Takes a list and a fraction, and returns the first item at or past that fraction of the sorted list.
fn select_quantile(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    /// In floating point, 0.55 of 100 is more than 55.
    const TOLERANCE: f64 = 1e-14;
    let fractions = cast_strictly(&arguments[1], &DataType::Float64)?;
    select_items(&arguments[0], |row, items| {
        let fraction = fractions.as_primitive::<Float64Type>().value(row);
        if fractions.is_null(row) || !(0.0..=1.0).contains(&fraction) {
            return exec_err!("a quantile must be from 0 to 1");
        }
        Ok(((fraction * items.len() as f64 * (1.0 - TOLERANCE)).ceil() as usize).saturating_sub(1))
    })
}

/// Returns the most frequent item of a list, or the least of several.
fn select_mode(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    select_items(&arguments[0], |_, items| {
        let runs = partition(std::slice::from_ref(items))?.ranges();
        Ok(runs.into_iter().rev().max_by_key(ExactSizeIterator::len).map_or(0, |run| run.start))
    })
}
