//! Resolves `${NAME}`, `${NAME:-default}` and relative paths in settings.

use std::borrow::Cow;
use std::fmt;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;
use toml::de::{DeTable, DeValue};

use super::diagnostics::ConfigError;
use crate::common::error::usage_error;

/// Paths and secrets, which expand their own variables. A secret does so only when a command connects.
const SELF_EXPANDING_SETTINGS: [&str; 18] = [
    "store",
    "metrics",
    "logs.paths",
    "database.url",
    "database.replica",
    "database.password",
    "database.password_file",
    "database.ca_file",
    "redis.url",
    "redis.sentinels",
    "redis.redlock",
    "redis.password",
    "redis.password_file",
    "redis.ca_file",
    "cache.replay.url",
    "cache.replay.headers",
    "cache.http.url",
    "cache.http.headers",
];
/// In these, a brace in a variable's value is escaped, so that it does not start a placeholder.
const TEMPLATE_SETTINGS: [&str; 5] =
    ["cache.key", "cache.value", "cache.entry.key", "cache.entry.value", "cache.copies.key"];
const SHELLS: [&str; 6] = ["sh", "ash", "bash", "dash", "ksh", "zsh"];
/// A shorter value, such as a version number, would match unrelated text.
const MIN_REDACTED_LENGTH: usize = 4;

static ANY_REFERENCE: LazyLock<Regex> = LazyLock::new(|| build_reference_regex("[^}:]*"));
/// Lower case is left to templates, as in `${price}`, and to nginx's formats, as in `${request_time}`.
static UPPER_CASE_REFERENCE: LazyLock<Regex> = LazyLock::new(|| build_reference_regex("[A-Z_][A-Z0-9_]*"));

fn build_reference_regex(name_pattern: &str) -> Regex {
    let pattern = format!(r"(?<escape>\$)?\$\{{(?<name>{name_pattern})(?::-(?<default>[^}}]*))?\}}");
    Regex::new(&pattern).expect("a valid regex")
}

/// The values that a job took from the environment when it was parsed. They can be secrets, so `Debug` omits them.
#[derive(Clone, Default)]
pub struct ExpandedVariables(Vec<Variable>);

#[derive(Clone)]
struct Variable {
    name: String,
    value: String,
}

impl fmt::Debug for ExpandedVariables {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_list().entries(self.0.iter().map(|variable| &variable.name)).finish()
    }
}

impl ExpandedVariables {
    /// Expands the strings of `table`, which is the whole job file.
    pub(super) fn expand_job(table: &mut DeTable) -> Result<ExpandedVariables, ConfigError> {
        let mut variables = ExpandedVariables::default();
        for (name, value) in table.iter_mut() {
            let name: &str = name.get_ref();
            variables.expand_value(name, value.get_mut()).map_err(|error| error.nest_under(name))?;
        }
        Ok(variables)
    }

    /// Replaces each value in `text` with the reference that produced it.
    pub fn redact_text(&self, text: &str) -> String {
        let mut variables: Vec<_> =
            self.0.iter().filter(|variable| variable.value.len() >= MIN_REDACTED_LENGTH).collect();
        variables.sort_by_key(|variable| std::cmp::Reverse(variable.value.len()));
        variables
            .iter()
            .fold(text.to_owned(), |text, Variable { name, value }| text.replace(value, &format!("${{{name}}}")))
    }

    /// Redacts what follows the file name and the line number.
    pub(super) fn redact_diagnostic(&self, diagnostic: &anyhow::Error) -> anyhow::Error {
        let text = diagnostic.to_string();
        let (location, message) = text.split_at(text.find(": ").unwrap_or(0));
        usage_error!("{location}{}", self.redact_text(message))
    }

    /// Returns the input of the job's digest, which is `job_text` itself if no variable was read.
    pub(super) fn append_values(&self, job_text: &str) -> String {
        self.0.iter().fold(job_text.to_owned(), |text, Variable { name, value }| format!("{text}\0{name}={value}"))
    }

    /// `setting` is the dotted path of `value`, without array indexes.
    fn expand_value(&mut self, setting: &str, value: &mut DeValue) -> Result<(), ConfigError> {
        match value {
            _ if SELF_EXPANDING_SETTINGS.contains(&setting) => {}
            DeValue::String(text) => *text = Cow::Owned(self.expand_string(setting, text)?),
            DeValue::Array(items) => {
                let arguments: Vec<_> = items.iter().map_while(|item| item.get_ref().as_str()).collect();
                let script_index = find_shell_script(&arguments);
                for (index, item) in items.iter_mut().enumerate().filter(|(index, _)| Some(*index) != script_index) {
                    self.expand_value(setting, item.get_mut()).map_err(|error| error.nest_under(&index.to_string()))?;
                }
            }
            DeValue::Table(members) => {
                for (name, member) in members.iter_mut() {
                    let name: &str = name.get_ref();
                    let result = self.expand_value(&format!("{setting}.{name}"), member.get_mut());
                    result.map_err(|error| error.nest_under(name))?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn expand_string(&mut self, setting: &str, text: &str) -> Result<String, ConfigError> {
        let is_template = TEMPLATE_SETTINGS.iter().any(|template| setting.starts_with(template));
        let result = replace_references(text, &UPPER_CASE_REFERENCE, |name| {
            let value = read_variable(name)?;
            self.0.push(Variable { name: name.into(), value: value.clone() });
            Some(if is_template { value.replace('{', "{{").replace('}', "}}") } else { value })
        });
        result.map_err(|message| ConfigError::new("", format!("{message}; for a literal `${{`, write `$${{`")))
    }
}

/// Returns the index of the script in a command such as `sh -c SCRIPT`. The shell expands it, with its own quoting.
fn find_shell_script(arguments: &[&str]) -> Option<usize> {
    let is_shell = |argument: &&str| argument.rsplit('/').next().is_some_and(|name| SHELLS.contains(&name));
    let is_script_option =
        |argument: &str| argument.starts_with('-') && !argument.starts_with("--") && argument.contains('c');
    let shell_index = arguments.iter().position(is_shell)?;
    (shell_index + 1..arguments.len()).find(|&index| is_script_option(arguments[index - 1]))
}

/// An empty variable counts as unset.
fn read_variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn replace_references(
    text: &str,
    reference: &Regex,
    mut get_value: impl FnMut(&str) -> Option<String>,
) -> Result<String, String> {
    let mut expanded = String::new();
    let mut offset = 0;
    for captures in reference.captures_iter(text) {
        let whole_match = captures.get_match();
        expanded += &text[offset..whole_match.start()];
        offset = whole_match.end();
        if let Some(escape) = captures.name("escape") {
            expanded += &text[escape.end()..offset];
            continue;
        }
        let name = &captures["name"];
        let value = get_value(name).or_else(|| Some(captures.name("default")?.as_str().into()));
        expanded += &value.ok_or_else(|| format!("the environment variable {name} is not set"))?;
    }
    Ok(expanded + &text[offset..])
}

/// Expands a path or a secret, in which a variable can have any name.
pub fn expand_variables(text: &str) -> Result<String, String> {
    if ANY_REFERENCE.replace_all(text, "").contains("${") {
        return Err("`${` has no closing `}`, or is not of the form ${NAME} or ${NAME:-default}".into());
    }
    replace_references(text, &ANY_REFERENCE, read_variable)
}

/// Returns an `s3://` URL, or a path joined to `directory`.
pub fn resolve_location(directory: &Path, location: &str) -> Result<String, String> {
    let location = expand_variables(location)?;
    match location.split_once("://") {
        Some(("s3", _)) => Ok(location),
        Some(_) => Err("unsupported URL scheme: expected a local path or s3://…".into()),
        None if location.is_empty() => Err("the path is empty".into()),
        None => Ok(directory.join(location).to_string_lossy().into_owned()),
    }
}
