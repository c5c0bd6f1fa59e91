//! Turns an invalid setting into a usage error that shows the file and the line, with secrets redacted.

use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;
use toml::de::{DeTable, DeValue};

use crate::common::error::usage_error;

/// Everything after a URL's scheme, which can include a password.
static URL_REMAINDER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"://.*").expect("a valid regex"));

/// Text that marks a line of the job file as possibly containing a secret.
static SECRET_MARKER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)://|url|replica|pass|pwd|secret|token|auth|header|cookie|api.?key").expect("a valid regex")
});

/// A validation failure.
#[derive(Debug)]
pub struct ConfigError {
    /// A dotted path, such as `cache.0.ttl`.
    setting: String,
    message: String,
}

impl ConfigError {
    pub fn new(setting: &str, message: impl Into<String>) -> ConfigError {
        ConfigError { setting: setting.into(), message: message.into() }
    }

    /// Prefixes the setting's path with `table`.
    pub fn nest_under(self, table: &str) -> ConfigError {
        ConfigError { setting: format!("{table}.{}", self.setting), ..self }
    }
}

/// The job file that diagnostics refer to.
#[derive(Clone, Copy)]
pub struct JobSource<'a> {
    pub path: &'a Path,
    pub text: &'a str,
}

impl JobSource<'_> {
    pub fn describe_config_error(self, error: &ConfigError) -> anyhow::Error {
        self.build_diagnostic(self.find_setting_offset(&error.setting), &error.message)
    }

    pub fn describe_syntax_error(self, error: &toml::de::Error) -> anyhow::Error {
        let mut message = error
            .message()
            .replace("unknown field", "unknown setting")
            .replace("unknown variant", "unknown value")
            .replace("missing field", "missing setting");
        if let Some(suggestion) = suggest_name(&message) {
            message = format!("{message}; did you mean `{suggestion}`?");
        }
        if message.contains("escape") {
            message += "; write a string that contains backslashes in 'single quotes'";
        }
        self.build_diagnostic(error.span().map(|span| span.start), &message)
    }

    /// Returns the byte offset of `setting` or, if it is omitted, of the innermost table that would contain it.
    fn find_setting_offset(self, setting: &str) -> Option<usize> {
        let root = DeValue::Table(DeTable::parse(self.text).ok()?.into_inner());
        let mut parent = &root;
        let mut offset = None;
        for component in setting.split('.') {
            let child = match component.parse::<usize>() {
                Ok(index) => parent.get(index),
                Err(_) => parent.get(component),
            };
            let Some(child) = child else { break };
            parent = child.get_ref();
            offset = Some(child.span().start);
        }
        offset
    }

    fn build_diagnostic(self, offset: Option<usize>, message: &str) -> anyhow::Error {
        let path = self.path.display();
        let message = URL_REMAINDER.replace(message, "://…");
        let Some(offset) = offset else { return usage_error!("{path}: {message}") };
        let line_index = self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        let line = redact_line(self.text.lines().nth(line_index).unwrap_or_default().trim());
        let line_number = line_index + 1;
        usage_error!("{path}:{line_number}: {message}\n  {line_number} | {line}")
    }
}

/// Returns the most similar valid name in a serde message such as "unknown setting `a`, expected `b` or `c`".
fn suggest_name(message: &str) -> Option<&str> {
    let mut quoted_names = message.strip_prefix("unknown")?.split('`').skip(1).step_by(2);
    let unknown_name = quoted_names.next()?.to_lowercase();
    let compute_similarity = |name: &str| strsim::jaro_winkler(name, &unknown_name);
    quoted_names.max_by(|left, right| compute_similarity(left).total_cmp(&compute_similarity(right)))
}

fn redact_line(line: &str) -> String {
    if !SECRET_MARKER.is_match(line) {
        return line.to_owned();
    }
    match line.split_once('=') {
        Some((name, _)) if !name.contains("://") => format!("{name}= …"),
        _ => "…".to_owned(),
    }
}
