//! Terminal output. Results go to standard output; diagnostics and progress go to standard error.
//!
//! Control characters are escaped, because the text can come from logs and database rows.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use comfy_table::{CellAlignment, Table};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;
use serde::Serialize;
use tracing::level_filters::LevelFilter;

use super::OutputArgs;
use crate::common::error::ExitStatus;
use crate::common::progress::Progress;
use crate::common::terminal::{escape_json_controls, is_terminal_control};

const PROGRESS_TEMPLATE: &str = "{prefix:7}{bar:40} {percent:>3}%  {eta} left";

/// The number of spaces after each column of a table.
const COLUMN_GAP: u16 = 2;

pub struct Ui {
    pub is_json: bool,
    pub is_quiet: bool,
    progress_bar: Mutex<Option<ProgressBar>>,
}

impl Ui {
    pub(super) fn new(args: &OutputArgs) -> Ui {
        Ui { is_json: args.is_json, is_quiet: args.is_quiet, progress_bar: Mutex::default() }
    }

    pub fn print_text(&self, text: &str) -> Result<()> {
        self.clear_progress_bar();
        io::stdout().write_all(escape_lines(text).as_bytes()).map_err(convert_output_error)
    }

    pub fn print_json(&self, value: &impl Serialize) -> Result<()> {
        self.clear_progress_bar();
        let json = escape_json_controls(serde_json::to_string(value)?);
        writeln!(io::stdout(), "{json}").map_err(convert_output_error)
    }

    /// Prints `label: message` to standard error. A write error is ignored, because it cannot be reported.
    pub fn print_diagnostic(&self, label: &str, message: &str) {
        self.clear_progress_bar();
        let _ = io::stderr().write_all(escape_lines(&format!("{label}: {message}")).as_bytes());
    }

    pub fn print_note(&self, message: &str) {
        if !self.is_quiet {
            self.print_diagnostic("note", message);
        }
    }

    pub fn print_warnings(&self, warnings: &[String]) {
        for warning in warnings {
            self.print_diagnostic("attention", warning);
        }
    }

    /// Prints a subcommand's summary and then its `warnings`, and returns the exit status that they imply.
    pub fn print_result(
        &self,
        member_name: &str,
        result: &impl Serialize,
        warnings: &[String],
        format_text: impl FnOnce() -> String,
    ) -> Result<ExitStatus> {
        let exit_status = ExitStatus::from_warnings(warnings);
        self.print_summary(member_name, result, exit_status, format_text)?;
        self.print_warnings(warnings);
        Ok(exit_status)
    }

    /// Prints `{member_name: result}` with `--json`, and otherwise the text, which `--quiet` suppresses on success.
    pub fn print_summary(
        &self,
        member_name: &str,
        result: &impl Serialize,
        exit_status: ExitStatus,
        format_text: impl FnOnce() -> String,
    ) -> Result<()> {
        if self.is_json {
            self.print_json(&serde_json::json!({ member_name: result }))
        } else if self.is_quiet && exit_status == ExitStatus::Success {
            Ok(())
        } else {
            self.print_text(&format_text())
        }
    }

    /// Dropping the bar erases it from the terminal.
    fn clear_progress_bar(&self) {
        *self.progress_bar.lock() = None;
    }
}

impl Progress for Ui {
    fn start_stage(&self, stage: &'static str, total_units: u64) {
        // A progress bar would overwrite log lines.
        let is_logging = LevelFilter::current() >= LevelFilter::INFO;
        if self.is_quiet || is_logging || !io::stderr().is_terminal() {
            return;
        }
        self.clear_progress_bar();
        let style = ProgressStyle::with_template(PROGRESS_TEMPLATE).expect("PROGRESS_TEMPLATE is valid");
        let bar = ProgressBar::new(total_units).with_style(style).with_prefix(stage);
        *self.progress_bar.lock() = Some(bar.with_finish(ProgressFinish::AndClear));
    }

    fn add_progress(&self, unit_count: u64) {
        if let Some(bar) = &*self.progress_bar.lock() {
            bar.inc(unit_count);
        }
    }
}

/// The reader of standard output closed the pipe, as `head` does.
#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
struct ClosedPipeError;

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.is::<ClosedPipeError>()
}

/// Converts an error from writing a result, so that [`is_closed_pipe`] recognizes a broken pipe.
pub fn convert_output_error(error: io::Error) -> anyhow::Error {
    if error.kind() == io::ErrorKind::BrokenPipe {
        ClosedPipeError.into()
    } else {
        anyhow::Error::new(error).context("cannot write the result")
    }
}

/// Escapes control characters, including newlines and Unicode's bidirectional embeddings, overrides and isolates.
pub fn escape_control_characters(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_terminal_control(character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Escapes each line of `text`, and terminates it with a newline.
fn escape_lines(text: &str) -> String {
    text.lines().map(|line| escape_control_characters(line) + "\n").collect()
}

/// Formats a borderless table. A column whose cells are all numeric is right-aligned.
pub fn format_table<S: AsRef<str>>(header: &[S], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING);
    table.set_header(header.iter().map(|name| escape_control_characters(name.as_ref())));
    let mut alignments = vec![CellAlignment::Right; header.len()];
    for row in rows {
        for (alignment, cell) in alignments.iter_mut().zip(&row) {
            if !is_numeric(cell) {
                *alignment = CellAlignment::Left;
            }
        }
        table.add_row(row.iter().map(|cell| escape_control_characters(cell)));
    }
    for (column, alignment) in table.column_iter_mut().zip(alignments) {
        column.set_padding((0, COLUMN_GAP)).set_cell_alignment(alignment);
    }
    table.trim_fmt() + "\n"
}

fn is_numeric(cell: &str) -> bool {
    cell.chars().all(|character| character.is_ascii_digit() || ",.%-".contains(character))
}
