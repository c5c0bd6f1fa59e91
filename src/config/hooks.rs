//! The `[hooks]` table.

use std::time::Duration;

use serde::Deserialize;

use super::deserializers::HumanDuration;

const DEFAULT_TIMEOUT: Duration = Duration::from_mins(5);

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a [hooks] table")]
pub(super) struct RawHooksConfig {
    before: Vec<String>,
    after: Vec<String>,
    on_failure: Vec<String>,
    timeout: Option<HumanDuration>,
}

/// Each hook is a program and its arguments, or empty.
#[derive(Debug, Clone)]
pub struct HooksConfig {
    pub before: Vec<String>,
    pub after: Vec<String>,
    pub on_failure: Vec<String>,
    pub timeout: Duration,
}

impl RawHooksConfig {
    pub fn validate(self) -> HooksConfig {
        HooksConfig {
            before: self.before,
            after: self.after,
            on_failure: self.on_failure,
            timeout: self.timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0),
        }
    }
}
