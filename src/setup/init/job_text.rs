//! Formats the sections of a generated job file.

use anyhow::Result;

use super::proposal::IdSource;
use crate::common::time::{DAY, Timestamp};
use crate::config::Job;
use crate::setup::log_sample::LogSample;

pub const HEADER_COMMENT: &str = "\
# `preheat ingest` and `rank` work on this job as it is. Review each cache, then run `preheat check`.
";
pub const RANK_TABLE: &str = r#"
[rank]
period = "day"
# coverage = 0.8  # plan only the keys that take this share of the requests
"#;
pub const REDIS_TABLE: &str = r#"
[redis]
url = "${REDIS_URL}"
"#;
/// A higher share of rejected lines in the sample gets an explicit `max_rejected`.
const MAX_NORMAL_REJECTED_SHARE: f64 = 0.04;
/// Added to the sample's share of rejected lines to give `max_rejected`.
const REJECTED_SHARE_MARGIN: f64 = 0.15;

pub fn quote_toml(text: &str) -> String {
    toml::Value::from(text).to_string()
}

/// Returns the lines to append to the `[logs]` table.
pub fn format_log_settings(job: &Job, sample: &LogSample) -> String {
    let mut text = format!("# The format is recognised from the content: {}.\n", sample.format);
    let rejected_share = sample.get_rejected_share();
    if rejected_share > MAX_NORMAL_REJECTED_SHARE {
        let limit = (rejected_share + REJECTED_SHARE_MARGIN).min(1.0);
        let percent = 100.0 * rejected_share;
        text += &format!("max_rejected = {limit:.2}  # {percent:.0}% of the sampled lines are not requests\n");
    }
    let reads_stdin = job.logs.paths.iter().any(|path| path == "-");
    let one_day_ago = Timestamp::now() - DAY;
    if reads_stdin || sample.events.iter().all(|event| event.timestamp < one_day_ago) {
        text += "max_age = \"off\"  # for live logs, remove this: logs that stop arriving then give exit 3\n";
    }
    text
}

/// Writes only an SQLite URL literally, because other URLs can contain a password.
pub fn format_database_table(database_url: Option<&str>) -> Result<String> {
    let url = match database_url.and_then(|url| url.strip_prefix("sqlite:")) {
        Some(path) => format!("sqlite:{}", std::path::absolute(path.strip_prefix("//").unwrap_or(path))?.display()),
        None => "${DATABASE_URL}".into(),
    };
    Ok(format!("\n[database]\nurl = {}  # mysql://, postgres:// or sqlite:PATH\n", quote_toml(&url)))
}

/// Returns the `match` or `fields` setting, with the id renamed to `parameter`.
pub fn format_id_setting(id_source: &IdSource, other_routes: &[String], parameter: &str) -> String {
    match id_source {
        IdSource::Route(route) => {
            let format_route = |route: &String| quote_toml(&route.replace("{id", &format!("{{{parameter}")));
            let routes: Vec<_> = std::iter::once(route).chain(other_routes).map(format_route).collect();
            format!("match = [{}]", routes.join(", "))
        }
        IdSource::Field(field) => format!("fields = {{ {parameter} = {} }}", quote_toml(field)),
    }
}

pub fn comment_out(text: &str) -> String {
    let get_prefix = |line: &str| if line.is_empty() || line.starts_with('#') { "" } else { "# " };
    text.lines().map(|line| format!("{}{line}\n", get_prefix(line))).collect()
}
