//! A few values of each JSON member or table column, from which its meaning is inferred.

use bstr::ByteSlice;
use foldhash::HashMap;
use indexmap::IndexMap;
use serde_json::Value;

use crate::parse::field_mapping::normalize_name;
use crate::parse::formats::csv::CsvFormat;
use crate::parse::formats::json::replace_invalid_syntax;
use crate::parse::line::trim_line;
use crate::parse::text_search::contains_method;

const MAX_LINES_PER_KIND: usize = 12;
const MAX_LINE_COUNT: usize = 256;
/// Bounds the time that sampling takes.
const MAX_SCANNED_LINE_COUNT: usize = 50_000;
/// Lower, because each line that can be a header is sampled as a table.
const MAX_SCANNED_ROW_COUNT: usize = 2000;
const MAX_COLUMN_COUNT: usize = 4096;

#[derive(Default)]
pub struct ColumnSample {
    /// By normalized name, the values that are not empty.
    pub values_by_name: IndexMap<String, Vec<String>>,
    /// The first member that is an array of objects.
    pub array_name: Option<String>,
}

/// Distinguishes requests from application lines without parsing them.
#[derive(PartialEq, Eq, Hash)]
struct LineKind {
    member_count: usize,
    has_method: bool,
}

impl ColumnSample {
    pub fn from_json(text: &[u8]) -> ColumnSample {
        let mut sample = ColumnSample::default();
        let objects = text.lines().map(trim_line).filter(|line| line.trim_ascii_start().starts_with(b"{"));
        for line in select_diverse_lines(objects) {
            if let Ok(Value::Object(members)) = serde_json::from_str(&replace_invalid_syntax(line)) {
                sample.add_members("", members);
            }
        }
        sample
    }

    /// `rows` follow the header of `table`.
    pub fn from_table<'a>(table: &CsvFormat, rows: impl Iterator<Item = &'a [u8]>) -> ColumnSample {
        let names: Vec<_> = table.column_names.iter().map(|name| normalize_name(name)).collect();
        let mut sample = ColumnSample::from_names(&names);
        for row in select_diverse_lines(rows.take(MAX_SCANNED_ROW_COUNT).map(trim_line))
            .filter(|row| table.is_complete_row(row))
        {
            for (name, value) in names.iter().zip(table.split_values(row)) {
                sample.add_value(name.clone(), value);
            }
        }
        sample
    }

    pub fn from_names(names: impl IntoIterator<Item = impl AsRef<str>>) -> ColumnSample {
        let values_by_name = names.into_iter().map(|name| (normalize_name(name.as_ref()), Vec::new())).collect();
        ColumnSample { values_by_name, array_name: None }
    }

    pub fn list_names(&self) -> Vec<String> {
        self.values_by_name.keys().cloned().collect()
    }

    fn add_members(&mut self, name_prefix: &str, members: serde_json::Map<String, Value>) {
        for (key, value) in members {
            let name = normalize_name(&format!("{name_prefix}{key}"));
            match value {
                Value::Object(nested) => self.add_members(&(name + "."), nested),
                Value::Array(items) => {
                    if items.first().is_some_and(Value::is_object) {
                        self.array_name.get_or_insert(key);
                    }
                    self.add_value(name, items.first().and_then(Value::as_str).unwrap_or_default().into());
                }
                Value::Null => self.add_value(name, String::new()),
                Value::String(text) => self.add_value(name, text),
                scalar => self.add_value(name, scalar.to_string()),
            }
        }
    }

    fn add_value(&mut self, name: String, value: String) {
        if self.values_by_name.len() < MAX_COLUMN_COUNT {
            let values = self.values_by_name.entry(name).or_default();
            if !value.is_empty() && value != "-" {
                values.push(value);
            }
        }
    }
}

/// Selects the first lines of each kind, so that rare requests among application lines are sampled.
fn select_diverse_lines<'a>(lines: impl Iterator<Item = &'a [u8]>) -> impl Iterator<Item = &'a [u8]> {
    let mut line_counts = HashMap::<LineKind, usize>::default();
    let selected = lines.take(MAX_SCANNED_LINE_COUNT).filter(move |line| {
        let kind = LineKind { member_count: line.find_iter("\":").count(), has_method: contains_method(line) };
        let line_count = line_counts.entry(kind).or_default();
        *line_count += 1;
        *line_count <= MAX_LINES_PER_KIND
    });
    selected.take(MAX_LINE_COUNT)
}
