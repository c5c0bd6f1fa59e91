//! Streams a query's result as a table, CSV, JSON or Parquet.

use std::io::Write;

use anyhow::Result;
use indexmap::IndexMap;
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::properties::WriterProperties;
use serde_json::Value;

use crate::analytics::query::QueryResult;
use crate::analytics::query::rows::convert_to_rows;
use crate::cli::ui::{self, convert_output_error};
use crate::common::terminal::escape_json_controls;

/// A table's columns are aligned within pages of at least this many rows.
const PAGE_ROW_COUNT: usize = 10_000;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum OutputFormat {
    Table,
    Csv,
    Json,
    Parquet,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Destination {
    /// Control characters are escaped.
    Terminal,
    File,
}

pub fn write_result(
    result: QueryResult,
    format: OutputFormat,
    destination: Destination,
    mut output: impl Write + Send,
) -> Result<()> {
    let column_names: Vec<_> = result.get_schema().fields().iter().map(|field| field.name().clone()).collect();
    match format {
        OutputFormat::Table => write_table(result, &column_names, &mut output)?,
        OutputFormat::Csv => write_csv(result, &column_names, destination, &mut output)?,
        OutputFormat::Json => write_json(result, &column_names, &mut output)?,
        OutputFormat::Parquet => write_parquet(result, &mut output)?,
    }
    output.flush().map_err(convert_output_error)
}

fn write_table(result: QueryResult, column_names: &[String], output: &mut impl Write) -> Result<()> {
    let mut page = Vec::new();
    for batch in result {
        if page.len() >= PAGE_ROW_COUNT {
            output
                .write_all(ui::format_table(column_names, page.drain(..)).as_bytes())
                .map_err(convert_output_error)?;
        }
        page.extend(convert_to_rows(&batch?)?.map(|row| row.into_iter().map(format_value).collect::<Vec<_>>()));
    }
    output.write_all(ui::format_table(column_names, page).as_bytes()).map_err(convert_output_error)
}

fn write_csv(
    result: QueryResult,
    column_names: &[String],
    destination: Destination,
    output: &mut impl Write,
) -> Result<()> {
    // Each batch is buffered, because `csv::Error` would hide a closed pipe.
    let mut buffer = csv::Writer::from_writer(Vec::new());
    buffer.write_record(column_names)?;
    for batch in result {
        for row in convert_to_rows(&batch?)? {
            buffer.write_record(row.into_iter().map(|value| format_csv_cell(value, destination)))?;
        }
        let full_buffer = std::mem::replace(&mut buffer, csv::Writer::from_writer(Vec::new()));
        output.write_all(&full_buffer.into_inner()?).map_err(convert_output_error)?;
    }
    output.write_all(&buffer.into_inner()?).map_err(convert_output_error)
}

fn write_json(result: QueryResult, column_names: &[String], output: &mut impl Write) -> Result<()> {
    write!(output, "[").map_err(convert_output_error)?;
    let mut separator = "";
    for batch in result {
        for row in convert_to_rows(&batch?)? {
            let object: IndexMap<_, _> = column_names.iter().zip(row).collect();
            write!(output, "{separator}{}", escape_json_controls(serde_json::to_string(&object)?))
                .map_err(convert_output_error)?;
            separator = ",\n";
        }
    }
    writeln!(output, "]").map_err(convert_output_error)
}

fn write_parquet(result: QueryResult, output: &mut (impl Write + Send)) -> Result<()> {
    let properties = WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default())).build();
    let mut writer = ArrowWriter::try_new(output, result.get_schema(), Some(properties))?;
    for batch in result {
        writer.write(&batch?)?;
    }
    writer.close()?;
    Ok(())
}

fn format_value(value: Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text,
        other => other.to_string(),
    }
}

/// Prefixes an apostrophe to text that a spreadsheet would evaluate as a formula.
fn format_csv_cell(value: Value, destination: Destination) -> String {
    let text = match destination {
        Destination::Terminal => ui::escape_control_characters(&format_value(value)),
        Destination::File => format_value(value),
    };
    let is_formula = text.starts_with(['=', '+', '-', '@', '\t', '\r']) && text.parse::<f64>().is_err();
    if is_formula { format!("'{text}") } else { text }
}
