//! Finds a time zone that a log states beside its timestamps, and not in them.

use std::sync::LazyLock;

use chrono::FixedOffset;
use regex::bytes::Regex;

use super::column_sample::ColumnSample;
use crate::parse::field_mapping::{FieldAliases, FieldIndex};
use crate::parse::formats::csv::CsvFormat;
use crate::parse::text_search::compile_regex;
use crate::parse::utc_offset::parse_utc_offset;

/// Other abbreviations are not read, because people write `EST` in summer too.
static HEADER_ZONE: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(
        r"(?x-u)(?:(?:^|[^A-Za-z])(?i:utc|gmt)|UTC|Utc|GMT) (?:\ ?(?<offset>[+-]\d[\d:]*)|[^a-z]|$)
        | \((?<bare_offset>[+-]\d\d:?\d\d)\)",
    )
});

/// Reads a column name such as `Time (UTC+09:00)` or `time_utc`.
pub fn find_header_offset(table: &CsvFormat) -> Option<FixedOffset> {
    let columns = table.column_names.iter().zip(&table.mapping.fields_by_column);
    let mut time_columns =
        columns.filter(|(_, fields)| fields.contains(&FieldIndex::TIME) || fields.contains(&FieldIndex::DATE));
    let groups = time_columns.find_map(|(name, _)| HEADER_ZONE.captures(name.as_bytes()))?;
    match groups.name("offset").or(groups.name("bare_offset")) {
        Some(offset) => parse_utc_offset(str::from_utf8(offset.as_bytes()).ok()?),
        None => FixedOffset::east_opt(0),
    }
}

/// Returns the `timezone` of an object that represents a timestamp, as PHP serializes it. A top-level `timezone` is not
/// read, because it can be the user's.
pub fn find_member_zone<'a>(sample: &'a ColumnSample, aliases: &FieldAliases) -> Option<&'a str> {
    let column_index = aliases.find_column(FieldIndex::TIME, sample.values_by_name.keys())?;
    let (time_name, _) = sample.values_by_name.get_index(column_index)?;
    let object_name = time_name.strip_suffix(".date")?;
    sample.values_by_name.get(&format!("{object_name}.timezone"))?.first().map(String::as_str)
}
