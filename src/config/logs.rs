//! The `[logs]` table: the location and the format of the logs.

use std::path::Path;
use std::time::Duration;

use chrono::format::StrftimeItems;
use chrono_tz::Tz;
use indexmap::IndexMap;
use regex::bytes::Regex;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::deserializers::{Fraction, OptionalDuration, Timezone, deserialize_list};
use super::diagnostics::ConfigError;
use super::interpolation::resolve_location;
use crate::common::calendar::Period;

const STANDARD_INPUT: &str = "-";
const DEFAULT_MAX_REJECTED_FRACTION: f64 = 0.05;
const DEFAULT_MAX_AGE_PERIODS: u32 = 2;
/// The valid keys of `logs.names`.
const MAPPABLE_COLUMNS: [&str; 8] = ["request", "method", "path", "query", "host", "status", "bytes", "duration_ms"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum LogFormat {
    #[serde(alias = "common", alias = "nginx", alias = "apache")]
    Combined,
    IngressNginx,
    Traefik,
    Haproxy,
    Envoy,
    Alb,
    #[serde(alias = "iis", alias = "cloudfront")]
    W3c,
    #[serde(alias = "jsonl", alias = "caddy")]
    Json,
    #[serde(alias = "tsv")]
    Csv,
    #[serde(alias = "redis-monitor")]
    Monitor,
    #[serde(alias = "ltsv")]
    Logfmt,
    Text,
}

/// Which lines are requests. The default accepts every line.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct LineFilter {
    pub line_regex: Option<Regex>,
    /// By field name, the accepted values.
    pub field_values: IndexMap<String, Vec<String>>,
}

impl TryFrom<toml::Value> for LineFilter {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<LineFilter, String> {
        let mut filter = LineFilter::default();
        match value {
            toml::Value::String(pattern) => {
                filter.line_regex = Some(Regex::new(&pattern).map_err(|error| error.to_string())?);
            }
            toml::Value::Table(table) => filter.add_fields("", table),
            _ => return Err(r#"expected a regex, or a table such as { logger = "access" }"#.into()),
        }
        Ok(filter)
    }
}

impl LineFilter {
    /// TOML reads an unquoted `a.b` as nested tables.
    fn add_fields(&mut self, name_prefix: &str, table: toml::Table) {
        let format_value = |value: &toml::Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        for (key, value) in table {
            let name = format!("{name_prefix}{key}");
            match value {
                toml::Value::Table(nested) => self.add_fields(&(name + "."), nested),
                toml::Value::Array(items) => {
                    _ = self.field_values.insert(name, items.iter().map(format_value).collect())
                }
                scalar => _ = self.field_values.insert(name, vec![format_value(&scalar)]),
            }
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a [logs] table")]
pub(super) struct RawLogsConfig {
    #[serde(deserialize_with = "deserialize_list")]
    paths: Vec<String>,
    format: Option<LogFormat>,
    nginx: Option<String>,
    apache: Option<String>,
    #[serde(deserialize_with = "deserialize_regex")]
    regex: Option<Regex>,
    #[serde(deserialize_with = "deserialize_list")]
    time: Vec<String>,
    time_format: Option<String>,
    timezone: Option<Timezone>,
    names: IndexMap<String, String>,
    unwrap: Option<String>,
    filter: LineFilter,
    #[serde(deserialize_with = "deserialize_encoding")]
    encoding: Option<&'static encoding_rs::Encoding>,
    #[serde(deserialize_with = "deserialize_list")]
    keep: Vec<String>,
    max_rejected: Option<Fraction>,
    max_age: Option<OptionalDuration>,
}

/// At most one of the four format settings is set. With none, the format is detected.
#[derive(Debug, Clone)]
pub struct LogsConfig {
    /// Absolute globs, `s3://` globs, or `-` for standard input.
    pub paths: Vec<String>,
    pub format: Option<LogFormat>,
    /// An nginx `log_format` string.
    pub nginx_format: Option<String>,
    /// An Apache `LogFormat` string.
    pub apache_format: Option<String>,
    pub regex: Option<Regex>,
    /// The timestamp field, or the date field and the time field.
    pub time_fields: Vec<String>,
    pub time_format: Option<String>,
    /// The zone of timestamps that name none. `None` is the job's zone.
    pub timezone: Option<Tz>,
    /// The field that holds the access line. With `None`, it is detected.
    pub message_field: Option<String>,
    pub filter: LineFilter,
    /// Maps a standard column to its field name in the log.
    pub field_names: IndexMap<String, String>,
    /// `None` is UTF-8.
    pub encoding: Option<&'static encoding_rs::Encoding>,
    /// Fields that are stored even if no cache reads them.
    pub retained_fields: Vec<String>,
    pub max_rejected_fraction: f64,
    /// The maximum age of the newest event. `None` disables the check.
    pub max_event_age: Option<Duration>,
}

impl LogsConfig {
    /// Returns whether `keep` disables the masking of secrets in paths.
    pub fn keeps_whole_paths(&self) -> bool {
        self.retained_fields.iter().any(|name| name.eq_ignore_ascii_case("path"))
    }
}

impl RawLogsConfig {
    pub fn validate(self, directory: &Path, period: Period) -> Result<LogsConfig, ConfigError> {
        let paths = self.paths.iter().map(|path| resolve_glob(directory, path)).collect::<Result<_, _>>();
        let paths = paths.map_err(|message| ConfigError::new("paths", message))?;
        self.validate_format()?;
        self.validate_time_settings()?;
        let default_max_age = DEFAULT_MAX_AGE_PERIODS * period.get_duration();
        Ok(LogsConfig {
            paths,
            format: self.format,
            nginx_format: self.nginx,
            apache_format: self.apache,
            regex: self.regex,
            time_fields: self.time,
            time_format: self.time_format,
            timezone: self.timezone.map(|timezone| timezone.0),
            message_field: self.unwrap,
            filter: self.filter,
            field_names: self.names,
            encoding: self.encoding,
            retained_fields: self.keep,
            max_rejected_fraction: self.max_rejected.map_or(DEFAULT_MAX_REJECTED_FRACTION, |fraction| fraction.0),
            max_event_age: self.max_age.map_or(Some(default_max_age), |max_age| max_age.0),
        })
    }

    fn validate_format(&self) -> Result<(), ConfigError> {
        let settings = [self.format.is_some(), self.nginx.is_some(), self.apache.is_some(), self.regex.is_some()];
        if settings.into_iter().filter(|&is_set| is_set).count() > 1 {
            return Err(ConfigError::new("format", "set only one of `format`, `nginx`, `apache` and `regex`"));
        }
        if let Some(column) = self.names.keys().find(|column| !MAPPABLE_COLUMNS.contains(&column.as_str())) {
            let valid_columns = MAPPABLE_COLUMNS.join(", ");
            let message = format!("unknown column `{column}` in `logs.names`: expected one of {valid_columns}");
            return Err(ConfigError::new("names", message));
        }
        Ok(())
    }

    fn validate_time_settings(&self) -> Result<(), ConfigError> {
        if self.time.len() > 2 {
            return Err(ConfigError::new("time", r#"`logs.time` takes one field, or two such as ["date", "time"]"#));
        }
        if self.time_format.as_ref().is_some_and(|format| StrftimeItems::new(format).parse().is_err()) {
            let message = r#"`logs.time_format` must be a strftime pattern, such as "%d/%m/%Y %H:%M""#;
            return Err(ConfigError::new("time_format", message));
        }
        Ok(())
    }
}

fn resolve_glob(directory: &Path, pattern: &str) -> Result<String, String> {
    if pattern == STANDARD_INPUT {
        return Ok(pattern.to_owned());
    }
    // A `[` or `*` in the name of the job's directory is literal.
    let escaped_directory = glob::Pattern::escape(&directory.to_string_lossy());
    let resolved = resolve_location(Path::new(&escaped_directory), pattern)?;
    glob::Pattern::new(&resolved).map_err(|error| format!("invalid glob in `logs.paths`: {}", error.msg))?;
    Ok(resolved)
}

fn deserialize_regex<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Regex>, D::Error> {
    Regex::new(&String::deserialize(deserializer)?).map(Some).map_err(D::Error::custom)
}

fn deserialize_encoding<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<&'static encoding_rs::Encoding>, D::Error> {
    let label = String::deserialize(deserializer)?;
    let find_encoding = |label: &str| encoding_rs::Encoding::for_label(label.as_bytes());
    match find_encoding(&label).or_else(|| find_encoding(&label.replace(['-', '_'], ""))) {
        Some(encoding) if encoding == encoding_rs::UTF_8 => Ok(None),
        Some(encoding) if encoding.is_ascii_compatible() => Ok(Some(encoding)),
        _ => Err(D::Error::custom(
            r#"expected an encoding such as "gbk" or "latin1"; UTF-16 with a byte order mark needs no setting"#,
        )),
    }
}
