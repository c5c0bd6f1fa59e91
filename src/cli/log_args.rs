//! The settings of `[logs]` as command-line options, for the subcommands that take no job file.

use std::path::Path;

use anyhow::Result;
use indexmap::IndexSet;

#[derive(clap::Args)]
pub struct LogArgs {
    /// Log files, globs or s3:// URLs; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<String>,
    /// Where periods begin, and the zone of times that name none [default: UTC]
    #[arg(long, value_name = "ZONE")]
    timezone: Option<String>,
    /// The format, if it is not recognised, such as combined, json, csv, w3c or haproxy
    #[arg(long, value_name = "NAME", help_heading = "Reading logs")]
    format: Option<String>,
    /// nginx's log_format string
    #[arg(long, value_name = "FORMAT", help_heading = "Reading logs")]
    nginx: Option<String>,
    /// Apache's LogFormat string
    #[arg(long, value_name = "FORMAT", help_heading = "Reading logs")]
    apache: Option<String>,
    /// A regex with named groups, such as (?<time>…) and (?<path>…)
    #[arg(long, help_heading = "Reading logs")]
    regex: Option<String>,
    /// The field that holds the time
    #[arg(long, value_name = "FIELD", help_heading = "Reading logs")]
    time: Option<String>,
    /// A strftime pattern for the time
    #[arg(long, value_name = "PATTERN", help_heading = "Reading logs")]
    time_format: Option<String>,
    /// The zone of times that name none, if it differs from --timezone
    #[arg(long, value_name = "ZONE", help_heading = "Reading logs")]
    log_timezone: Option<String>,
    /// The log's names for standard columns, such as path=http.target,status=http.code
    #[arg(long, value_name = "COLUMN=FIELD", value_delimiter = ',', value_parser = parse_field_name, help_heading = "Reading logs")]
    names: Vec<FieldName>,
    /// The field that holds the access line
    #[arg(long, value_name = "FIELD", help_heading = "Reading logs")]
    unwrap: Option<String>,
    /// Read only the lines that match this regex
    #[arg(long, value_name = "REGEX", help_heading = "Reading logs")]
    filter: Option<String>,
    /// The text encoding, such as gbk or latin1
    #[arg(long, help_heading = "Reading logs")]
    encoding: Option<String>,
}

#[derive(Clone)]
struct FieldName {
    column: String,
    field: String,
}

fn parse_field_name(text: &str) -> Result<FieldName, &'static str> {
    let (column, field) = text.split_once('=').ok_or("expected COLUMN=FIELD, such as path=http.target")?;
    Ok(FieldName { column: column.trim().into(), field: field.trim().into() })
}

/// Whether a path such as `access.log` also selects its rotations, such as `access.log.1`.
#[derive(Clone, Copy)]
pub enum RotatedLogs {
    Include,
    Exclude,
}

impl LogArgs {
    /// Returns the text of a job file up to the last setting of `[logs]`.
    pub fn format_job_prefix(&self, store_path: &str, rotated_logs: RotatedLogs) -> Result<String> {
        let mut text = format_setting("store", store_path);
        text += &format_setting("timezone", self.timezone.as_deref().unwrap_or("UTC"));
        text += "\n[logs]\n";
        text += &format_setting("paths", self.resolve_globs(rotated_logs)?);
        let optional_settings = [
            ("format", &self.format),
            ("nginx", &self.nginx),
            ("apache", &self.apache),
            ("regex", &self.regex),
            ("time", &self.time),
            ("time_format", &self.time_format),
            ("timezone", &self.log_timezone),
            ("unwrap", &self.unwrap),
            ("filter", &self.filter),
            ("encoding", &self.encoding),
        ];
        for (name, value) in optional_settings {
            if let Some(value) = value {
                text += &format_setting(name, value.as_str());
            }
        }
        if !self.names.is_empty() {
            let names = self.names.iter().map(|name| (name.column.clone(), toml::Value::from(name.field.as_str())));
            text += &format_setting("names", names.collect::<toml::Table>());
        }
        Ok(text)
    }

    /// Returns the distinct globs, in argument order.
    fn resolve_globs(&self, rotated_logs: RotatedLogs) -> Result<Vec<String>> {
        let mut globs = IndexSet::new();
        for file in &self.files {
            let glob = resolve_glob(file)?;
            globs.insert(match rotated_logs {
                RotatedLogs::Include => widen_to_rotations(glob),
                RotatedLogs::Exclude => glob,
            });
        }
        Ok(globs.into_iter().collect())
    }
}

/// Formats one line of TOML.
pub fn format_setting(name: &str, value: impl Into<toml::Value>) -> String {
    format!("{name} = {}\n", value.into())
}

/// Converts a file argument to an absolute glob. The name of an existing file is escaped, so it matches literally.
pub fn resolve_glob(argument: &str) -> Result<String> {
    if argument == "-" || argument.starts_with("s3://") {
        return Ok(argument.into());
    }
    let working_directory = glob::Pattern::escape(&std::env::current_dir()?.to_string_lossy());
    let pattern = if Path::new(argument).exists() { glob::Pattern::escape(argument) } else { argument.into() };
    Ok(Path::new(&working_directory).join(pattern).to_string_lossy().into())
}

/// Replaces what follows `.log` in the file name with `*`.
fn widen_to_rotations(glob: String) -> String {
    match glob.rsplit_once(".log") {
        Some((stem, suffix)) if !suffix.contains(['/', '*']) => format!("{stem}.log*"),
        _ => glob,
    }
}
