//! The `explain` subcommand.

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;

use anyhow::Result;

use super::summary::format_seconds;
use super::ui::escape_control_characters;
use super::{JobFile, Ui};
use crate::common::error::ExitStatus;
use crate::parse::MAX_LINE_BYTES;
use crate::setup::explain::{self, CacheTrace};

/// Exceeds the parser's limit, so that an overlong line is reported instead of being truncated to a valid one.
const MAX_STDIN_BYTES: u64 = 2 * MAX_LINE_BYTES as u64;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job_file: JobFile,
    /// One log line, or - for standard input
    #[arg(allow_hyphen_values = true)]
    line: OsString,
    /// Read the row, and show the value that would be written
    #[arg(long)]
    values: bool,
}

impl Args {
    pub fn run_command(self, ui: &Ui) -> Result<ExitStatus> {
        let log_line = read_log_line(self.line)?;
        let visibility = if self.values { explain::ValueVisibility::Shown } else { explain::ValueVisibility::Hidden };
        let explanation = explain::explain_line(&self.job_file.read_config()?, &log_line, visibility)?;
        ui.print_result("explain", &explanation, &explanation.warnings, || {
            let mut text = format!("format {}\n", explanation.format);
            text.extend(explanation.fields.iter().map(|(name, value)| format_field(name, value)));
            text.extend(explanation.caches.iter().map(format_trace));
            text
        })
    }
}

fn read_log_line(argument: OsString) -> Result<Vec<u8>> {
    if argument != "-" {
        return Ok(argument.into_vec());
    }
    let mut log_line = Vec::new();
    std::io::stdin().take(MAX_STDIN_BYTES).read_to_end(&mut log_line)?;
    Ok(log_line)
}

fn format_field(name: &str, value: &str) -> String {
    format!("  {name:<12} {}\n", escape_control_characters(value))
}

fn format_trace(trace: &CacheTrace) -> String {
    let mut text = format!("cache {}\n", trace.cache);
    for reason in &trace.reasons {
        text += &format_field("no match", reason);
    }
    if let Some(route) = &trace.route {
        text += &format_field("route", route);
    }
    for (name, value) in &trace.params {
        text += &format_field(&format!(":{name}"), value);
    }
    text.extend(trace.sql.iter().map(|sql| format_field("sql", &collapse_whitespace(sql))));
    text.extend(trace.request.iter().map(|request| format_field("replay", request)));
    for entry in &trace.entries {
        text += &format_field("key", entry.key.as_deref().unwrap_or("(it is made from the row)"));
        let ttl_range = match entry.ttl_seconds {
            Some((minimum, maximum)) => format!("{} to {}", format_seconds(minimum), format_seconds(maximum)),
            None => "none".into(),
        };
        text += &format_field("ttl", &ttl_range);
        if let Some(value) = &entry.value {
            text += &format_field("value", value);
        }
        if let Some(note) = &entry.note {
            text += &format_field("note", note);
        }
    }
    text
}

fn collapse_whitespace(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
