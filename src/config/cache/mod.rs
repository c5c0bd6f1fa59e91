//! The `[[cache]]` table: which requests are counted, how their rows are read, and which entries are written.

mod bloom;
mod copies;
mod entry;
mod field;
mod headers;
mod http;
mod parameters;
mod ranking;
mod replay;
mod status;

use std::time::Duration;

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::json;

pub use self::bloom::BloomConfig;
use self::bloom::RawBloomConfig;
use self::copies::RawCopiesConfig;
use self::entry::{AbsentMarker, Affix, RawEntryConfig, Ttl};
pub use self::entry::{Encoding, EntryConfig};
pub use self::field::FieldConfig;
pub use self::http::{HttpConfig, HttpEndpoint};
use self::http::{RawHttpConfig, validate_single_source};
pub use self::parameters::Parameter;
use self::parameters::{collect_parameters, has_parameter, validate_sql_parameters};
pub use self::ranking::RankingConfig;
use self::ranking::RawRankingConfig;
pub use self::replay::ReplayConfig;
use self::replay::{RawReplayConfig, validate_replayed_cache};
use self::status::StatusRange;
use super::deserializers::{Fraction, HumanDuration, convert_to_string, deserialize_list};
use super::diagnostics::ConfigError;
use super::pattern::Pattern;
use super::sql::Sql;
use super::template::{Template, ValueTemplate};

const DEFAULT_JITTER: f64 = 0.1;
const DEFAULT_COMMAND_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[cache]] table")]
pub(super) struct RawCacheConfig {
    pub name: String,
    #[serde(default, rename = "match", deserialize_with = "deserialize_list")]
    patterns: Vec<Pattern>,
    #[serde(default)]
    fields: IndexMap<String, FieldConfig>,
    #[serde(default)]
    defaults: toml::Table,
    #[serde(default, deserialize_with = "deserialize_list")]
    status: Vec<StatusRange>,
    #[serde(default, deserialize_with = "deserialize_list")]
    host: Vec<String>,
    ids: Option<Sql>,
    sql: Option<Sql>,
    #[serde(default)]
    list: bool,
    command: Option<Vec<String>>,
    command_timeout: Option<HumanDuration>,
    http: Option<RawHttpConfig>,
    replay: Option<RawReplayConfig>,
    // The settings from `key` to `absent` repeat `RawEntryConfig`: `flatten` cannot be used with `deny_unknown_fields`.
    key: Option<Template>,
    value: Option<ValueTemplate>,
    encoding: Option<Encoding>,
    #[serde(default)]
    prefix: Affix,
    #[serde(default)]
    suffix: Affix,
    ttl: Option<Ttl>,
    absent: Option<AbsentMarker>,
    #[serde(default, rename = "entry")]
    entries: Vec<RawEntryConfig>,
    jitter: Option<Fraction>,
    expire: Option<bool>,
    #[serde(default)]
    immutable: bool,
    #[serde(default, deserialize_with = "deserialize_list")]
    volatile: Vec<String>,
    #[serde(default)]
    exceed_application_ttl: bool,
    #[serde(default)]
    replace: bool,
    #[serde(default)]
    pin: u64,
    bloom: Option<RawBloomConfig>,
    copies: Option<RawCopiesConfig>,
    ranking: Option<RawRankingConfig>,
}

#[derive(Debug, Clone)]
pub struct CacheConfig {
    pub name: String,
    pub patterns: Vec<Pattern>,
    /// The parameters that are read from log fields, by parameter name.
    pub fields: IndexMap<String, FieldConfig>,
    /// Values for the parameters that a request omits.
    pub defaults: IndexMap<String, String>,
    pub status_ranges: Vec<StatusRange>,
    pub hosts: Vec<String>,
    /// In the order in which an id joins their values.
    pub parameters: Vec<Parameter>,
    /// Selects the ids to load, for a cache that does not use the logs.
    pub ids_sql: Option<Sql>,
    pub sql: Option<Sql>,
    /// Whether an id can have several rows.
    pub is_list: bool,
    /// A program that encodes the rows or, without `sql`, also reads them.
    pub command: Option<Vec<String>>,
    pub command_timeout: Duration,
    /// The API that returns each id's value.
    pub http: Option<HttpConfig>,
    /// If set, the ids are URLs, and the application fills the cache when they are requested.
    pub replay: Option<ReplayConfig>,
    /// The entries of each id, including copies. Empty for a cache that is only ranked.
    pub entries: Vec<EntryConfig>,
    /// Each TTL is reduced by a random fraction, up to this one.
    pub jitter: f64,
    /// Whether the entries have a TTL in Redis. Otherwise `ttl` only determines `{deadline}`.
    pub has_redis_ttl: bool,
    /// Declares that the rows never change.
    pub is_immutable: bool,
    /// The columns whose changes do not make an entry stale.
    pub volatile_columns: Vec<String>,
    /// Declares that `ttl` may be far longer than the TTL of the application's own entries.
    pub may_exceed_application_ttl: bool,
    /// Whether a load overwrites the application's entries.
    pub replaces_entries: bool,
    /// The number of top-ranked ids whose entries have no TTL.
    pub pin_count: u64,
    pub bloom: Option<BloomConfig>,
    pub ranking: Option<RankingConfig>,
}

impl RawCacheConfig {
    pub fn validate(self) -> Result<CacheConfig, ConfigError> {
        let is_name_character = |character: char| character.is_alphanumeric() || "-_.".contains(character);
        if self.name.is_empty() || !self.name.chars().all(is_name_character) {
            let message = format!("invalid cache name `{}`: use only letters, digits and - _ .", self.name);
            return Err(ConfigError::new("name", message));
        }
        if self.command.as_ref().is_some_and(Vec::is_empty) {
            let message = r#"`command` is empty: expected a program and its arguments, such as ["python3", "warm.py"]"#;
            return Err(ConfigError::new("command", message));
        }
        if self.replay.is_some() {
            validate_replayed_cache(&self)?;
        }
        validate_single_source(&self)?;
        let parameters = collect_parameters(&self)?;
        validate_sql_parameters(&self, &parameters)?;
        let bloom = self.bloom.as_ref().map(|bloom| bloom.validate(&parameters)).transpose()?;
        let entries = self.build_entries(&parameters)?;
        let http = self.http.map(RawHttpConfig::validate).transpose();
        let replay = self.replay.map(RawReplayConfig::validate).transpose();
        Ok(CacheConfig {
            name: self.name,
            patterns: self.patterns,
            fields: self.fields,
            defaults: self.defaults.into_iter().map(|(name, value)| (name, convert_to_string(value))).collect(),
            status_ranges: self.status,
            hosts: self.host,
            parameters,
            ids_sql: self.ids,
            sql: self.sql,
            is_list: self.list,
            command: self.command,
            command_timeout: self.command_timeout.map_or(DEFAULT_COMMAND_TIMEOUT, |timeout| timeout.0),
            http: http.map_err(|error| error.nest_under("http"))?,
            replay: replay.map_err(|error| error.nest_under("replay"))?,
            entries,
            jitter: self.jitter.map_or(DEFAULT_JITTER, |jitter| jitter.0),
            has_redis_ttl: self.expire.unwrap_or(true),
            is_immutable: self.immutable,
            volatile_columns: self.volatile,
            may_exceed_application_ttl: self.exceed_application_ttl,
            replaces_entries: self.replace,
            pin_count: self.pin,
            bloom,
            ranking: self.ranking.map(RawRankingConfig::validate),
        })
    }

    /// Returns the inline entry, then each `[[cache.entry]]`, then the copies of the first entry.
    fn build_entries(&self, parameters: &[Parameter]) -> Result<Vec<EntryConfig>, ConfigError> {
        let mut entries = Vec::from_iter(self.extract_inline_entry().validate_inline(self)?);
        for (index, raw_entry) in self.entries.iter().enumerate() {
            entries.push(raw_entry.validate(self).map_err(|error| error.nest_under(&format!("entry.{index}")))?);
        }
        if self.command.is_some() && entries.len() > 1 {
            let message = "`command` returns one entry per id: move each other entry to a separate cache";
            return Err(ConfigError::new("command", message));
        }
        if let (Some(copies), Some(first_entry)) = (&self.copies, entries.first()) {
            let copied_entries = copies.build_entries(first_entry, self)?;
            entries.extend(copied_entries);
        }
        for entry in entries.iter().filter(|entry| entry.absent.is_some()) {
            let is_parameter = |name: &str| has_parameter(parameters, name.strip_prefix("param.").unwrap_or(name));
            if let Some(name) = entry.key.iter_placeholder_names().find(|name| !is_parameter(name)) {
                let message = format!("with `absent`, `key` can only read parameters, and `{name}` is not one");
                return Err(ConfigError::new("absent", message));
            }
        }
        Ok(entries)
    }

    fn extract_inline_entry(&self) -> RawEntryConfig {
        RawEntryConfig {
            key: self.key.clone(),
            value: self.value.clone(),
            encoding: self.encoding,
            prefix: self.prefix.clone(),
            suffix: self.suffix.clone(),
            ttl: self.ttl,
            absent: self.absent.clone(),
        }
    }
}

impl CacheConfig {
    pub fn uses_log_ids(&self) -> bool {
        self.ids_sql.is_none()
    }

    pub(super) fn uses_database(&self) -> bool {
        self.sql.is_some() || self.ids_sql.is_some() || self.bloom.is_some()
    }

    /// Ignores case, because databases fold column names.
    pub fn is_volatile(&self, column_name: &str) -> bool {
        self.volatile_columns.iter().any(|name| name.eq_ignore_ascii_case(column_name))
    }

    /// Returns the index of a parameter within an id.
    pub fn find_parameter_index(&self, name: &str) -> Option<usize> {
        self.parameters.iter().position(|parameter| parameter.name == name)
    }

    /// Serializes the settings that map an event to an id. The text is hashed into a stored digest.
    pub(super) fn serialize_routing_settings(&self) -> String {
        let patterns: Vec<_> = self.patterns.iter().map(|pattern| &pattern.text).collect();
        let mut fields = Vec::new();
        for (name, field) in &self.fields {
            let pattern = field.pattern.as_ref().map(|pattern| pattern.as_str());
            fields.push(json!([name, field.source_field, field.kind, field.default, pattern]));
        }
        let defaults: Vec<_> = self.defaults.iter().collect();
        let status_ranges: Vec<_> = self.status_ranges.iter().map(|range| [range.0, range.1]).collect();
        let mut text = json!([patterns, fields, defaults, status_ranges, self.hosts]).to_string();
        if let Some(replay) = &self.replay {
            let hosts: Vec<_> = replay.hosts.iter().map(|host| host.host()).collect();
            text += &json!({ "replay": hosts }).to_string();
        }
        text
    }
}
