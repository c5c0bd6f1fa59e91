//! The `[[cache.entry]]` table: the key, value and TTL that a cache writes for each id.

use std::time::Duration;

use serde::Deserialize;
use toml::Value;

use super::RawCacheConfig;
use crate::config::deserializers::HumanDuration;
use crate::config::diagnostics::ConfigError;
use crate::config::template::{Builtin, Template, ValueTemplate, is_time_placeholder};

const MIN_TTL: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Encoding {
    Json,
    Text,
    Msgpack,
    Php,
    Pickle,
    Hash,
}

/// A duration of at least [`MIN_TTL`].
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct Ttl(pub Duration);

impl TryFrom<Value> for Ttl {
    type Error = String;

    fn try_from(value: Value) -> Result<Ttl, String> {
        if matches!(value.as_str(), Some("off" | "never" | "none")) {
            return Err("`ttl` must be a duration: set `expire = false` for entries with no Redis TTL".into());
        }
        let HumanDuration(ttl) = HumanDuration::try_from(value)?;
        if ttl < MIN_TTL {
            return Err(format!("`ttl` must be at least {MIN_TTL:?}"));
        }
        Ok(Ttl(ttl))
    }
}

/// The negative cache entry of an id that has no row.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `value` and `ttl`")]
pub struct AbsentMarker {
    pub value: String,
    pub ttl: Ttl,
}

/// A constant prefix or suffix: a string, or `{ hex = "00ff" }`.
#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "Value")]
pub(super) struct Affix(Vec<u8>);

impl TryFrom<Value> for Affix {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Affix, Self::Error> {
        let bytes = match value {
            Value::String(text) => Some(text.into_bytes()),
            other => other.get("hex").and_then(Value::as_str).and_then(|digits| hex::decode(digits).ok()),
        };
        bytes.map(Affix).ok_or(r#"expected a string, or bytes such as { hex = "00ff" }"#)
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a [[cache.entry]] table")]
pub(super) struct RawEntryConfig {
    pub key: Option<Template>,
    pub value: Option<ValueTemplate>,
    pub encoding: Option<Encoding>,
    pub prefix: Affix,
    pub suffix: Affix,
    pub ttl: Option<Ttl>,
    pub absent: Option<AbsentMarker>,
}

#[derive(Debug, Clone)]
pub struct EntryConfig {
    pub key: Template,
    pub value: ValueTemplate,
    pub encoding: Encoding,
    pub prefix: Vec<u8>,
    pub suffix: Vec<u8>,
    pub ttl: Duration,
    pub absent: Option<AbsentMarker>,
    /// Whether `value` reads `{now}` or `{deadline}`, and therefore differs between loads.
    pub is_time_dependent: bool,
    /// The number of top-ranked ids that have this entry.
    pub max_id_count: u64,
}

impl RawEntryConfig {
    /// Validates the entry that the cache's own table defines. A cache without `key` or `ttl` can still be ranked.
    pub fn validate_inline(&self, cache: &RawCacheConfig) -> Result<Option<EntryConfig>, ConfigError> {
        let has_entry_tables = !cache.entries.is_empty();
        if self.key.is_some() && (self.ttl.is_some() || has_entry_tables) {
            return self.validate(cache).map(Some);
        }
        match self.find_value_setting() {
            Some(name) if has_entry_tables => {
                let message =
                    format!("`{name}` applies only to a `key` in the same table: move it to each [[cache.entry]]");
                Err(ConfigError::new(name, message))
            }
            _ => Ok(None),
        }
    }

    /// `cache` determines the defaults of `ttl` and `value`.
    pub fn validate(&self, cache: &RawCacheConfig) -> Result<EntryConfig, ConfigError> {
        let Some(key) = self.key.clone().filter(|key| !key.parts.is_empty()) else {
            return Err(ConfigError::new("key", "an entry needs a `key`"));
        };
        let Some(Ttl(ttl)) = self.ttl.or(cache.ttl) else {
            return Err(ConfigError::new("key", r#"an entry needs a `ttl`, such as "26h""#));
        };
        let default_builtin = if cache.list { Builtin::Rows } else { Builtin::Row };
        let value = self.value.clone().unwrap_or_else(|| ValueTemplate::from_builtin(default_builtin));
        let encoding = self.select_encoding(&value)?;
        if let Some(name) = key.iter_placeholder_names().find(|name| is_time_placeholder(name)) {
            let message = format!(
                "`key` cannot contain `{{{name}}}`: the application could not compute the same key. \
                 Write `{{row.{name}}}` for a column, or `{{param.{name}}}` for a parameter"
            );
            return Err(ConfigError::new("key", message));
        }
        let is_time_dependent = value.is_time_dependent();
        Ok(EntryConfig {
            key,
            value,
            encoding,
            prefix: self.prefix.0.clone(),
            suffix: self.suffix.0.clone(),
            ttl,
            absent: self.absent.clone(),
            is_time_dependent,
            max_id_count: u64::MAX,
        })
    }

    /// Returns the name of a setting that is present and that has an effect only together with `key`.
    fn find_value_setting(&self) -> Option<&'static str> {
        let settings = [
            ("value", self.value.is_some()),
            ("encoding", self.encoding.is_some()),
            ("prefix", !self.prefix.0.is_empty()),
            ("suffix", !self.suffix.0.is_empty()),
            ("absent", self.absent.is_some()),
        ];
        settings.into_iter().find_map(|(name, is_present)| is_present.then_some(name))
    }

    fn select_encoding(&self, value: &ValueTemplate) -> Result<Encoding, ConfigError> {
        let is_whole_result = value.get_sole_placeholder().is_some_and(|placeholder| {
            placeholder.filters.is_empty()
                && matches!(Builtin::from_name(&placeholder.name), Some(Builtin::Row | Builtin::Rows))
        });
        let is_text = matches!(value, ValueTemplate::String(_)) && !is_whole_result;
        let has_affix = !self.prefix.0.is_empty() || !self.suffix.0.is_empty();
        match self.encoding {
            None if is_text => Ok(Encoding::Text),
            None => Ok(Encoding::Json),
            Some(Encoding::Text) if !is_text => {
                Err(ConfigError::new("encoding", r#"`encoding = "text"` needs a string `value`, such as "{name}""#))
            }
            Some(Encoding::Hash) if has_affix => {
                Err(ConfigError::new("encoding", r#"`encoding = "hash"` does not support `prefix` or `suffix`"#))
            }
            Some(encoding) => Ok(encoding),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::common::error::format_error;
    use crate::config::Job;

    fn parse_cache(settings: &str) -> anyhow::Result<Job> {
        Job::parse(&format!("store = 's'\n[[cache]]\nname = 'c'\nmatch = '/{{id}}'\n{settings}"), "job.toml".as_ref())
    }

    #[test]
    fn cache_level_entry_setting_is_never_dropped() {
        for (setting, expected) in [("key = 'a'", "needs a `ttl`"), ("encoding = 'php'", "`encoding` applies only")] {
            let error = parse_cache(&format!("{setting}\n[[cache.entry]]\nkey = 'b'\nttl = '1h'")).unwrap_err();
            assert!(format_error(&error).contains(expected), "{error}");
        }
    }

    #[test]
    fn key_with_absent_marker_can_read_qualified_parameter() {
        let job = parse_cache("key = 'k:{param.id}'\nttl = '1h'\nabsent = { value = '', ttl = '1m' }").unwrap();
        assert!(job.caches[0].entries[0].absent.is_some());
    }
}
