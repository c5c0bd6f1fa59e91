//! A cache's `copies`: additional keys for the top-ranked ids, which distribute their reads over a cluster.

use serde::Deserialize;

use super::{EntryConfig, RawCacheConfig};
use crate::config::diagnostics::ConfigError;
use crate::config::template::Template;

/// The placeholder for a copy's index, which starts at 0.
const COPY_PLACEHOLDER: &str = "copy";

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `key`, `count` and `top`")]
pub(super) struct RawCopiesConfig {
    key: Template,
    count: u8,
    top: u64,
    /// Declares that the application deletes every copy when a row changes.
    #[serde(default)]
    application_deletes: bool,
}

impl RawCopiesConfig {
    /// Returns one entry for each copy of `original`.
    pub fn build_entries(
        &self,
        original: &EntryConfig,
        cache: &RawCacheConfig,
    ) -> Result<Vec<EntryConfig>, ConfigError> {
        if !cache.immutable && !self.application_deletes {
            let message = "a copy that is not invalidated becomes stale: set `immutable = true`, \
                           or delete every copy in the application and set `application_deletes = true`";
            return Err(ConfigError::new("copies", message));
        }
        if !self.key.iter_placeholder_names().any(|name| name == COPY_PLACEHOLDER) {
            let message = r#"`copies.key` must contain `{copy}`, as in "product:{id}:{copy}""#;
            return Err(ConfigError::new("copies", message));
        }
        let build_copy = |copy_index: u8| EntryConfig {
            key: self.key.replace_placeholder(COPY_PLACEHOLDER, &copy_index.to_string()),
            max_id_count: self.top,
            absent: None,
            ..original.clone()
        };
        Ok((0..self.count).map(build_copy).collect())
    }
}
