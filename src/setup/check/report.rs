//! The result of `check`.

use anyhow::Result;
use indexmap::IndexMap;
use serde::Serialize;

use crate::common::error::format_error;
use crate::load::compare::Comparison;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Error,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub level: Level,
    /// A cache's name, or a component such as `redis`.
    pub subject: String,
    pub message: String,
}

#[derive(Debug, Default, Serialize)]
pub struct CheckReport {
    pub findings: Vec<Finding>,
    pub caches: IndexMap<String, Comparison>,
}

impl CheckReport {
    pub(super) fn add_finding(&mut self, level: Level, subject: &str, message: impl Into<String>) {
        self.findings.push(Finding { level, subject: subject.into(), message: message.into() });
    }

    /// Converts an error into a finding, so that the remaining checks still run.
    pub(super) fn record_error<T>(&mut self, subject: &str, result: Result<T>) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(error) => {
                self.add_finding(Level::Error, subject, format_error(&error));
                None
            }
        }
    }
}
