//! The top level of the job file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use chrono_tz::Tz;
use serde::Deserialize;
use toml::de::{DeTable, Deserializer};

use super::cache::RawCacheConfig;
use super::database::RawDatabaseConfig;
use super::deserializers::{OptionalDuration, Timezone};
use super::diagnostics::{ConfigError, JobSource};
use super::hooks::RawHooksConfig;
use super::interpolation::{ExpandedVariables, resolve_location};
use super::load::RawLoadConfig;
use super::logs::RawLogsConfig;
use super::rank::RawRankConfig;
use super::redis::RawRedisConfig;
use super::watch::RawWatchConfig;
use super::{
    CacheConfig, DatabaseConfig, HooksConfig, LoadConfig, LogsConfig, RankConfig, RedisConfig, WatchConfig,
    compute_digest,
};
use crate::common::calendar::Calendar;
use crate::common::error::usage_error;
use crate::common::event::EVENT_COLUMNS;

/// Columns that the store adds to the events table.
const RESERVED_COLUMNS: [&str; 2] = ["utc_date", "_source"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawJob {
    name: Option<String>,
    store: String,
    timezone: Option<Timezone>,
    retain: Option<OptionalDuration>,
    metrics: Option<String>,
    #[serde(default)]
    logs: RawLogsConfig,
    #[serde(default)]
    rank: RawRankConfig,
    database: Option<RawDatabaseConfig>,
    redis: Option<RawRedisConfig>,
    #[serde(default)]
    load: RawLoadConfig,
    #[serde(default)]
    watch: RawWatchConfig,
    #[serde(default)]
    hooks: RawHooksConfig,
    #[serde(default, rename = "cache")]
    caches: Vec<RawCacheConfig>,
}

#[derive(Debug, Clone)]
pub struct Job {
    pub name: String,
    /// An absolute path or an `s3://` URL.
    pub store: String,
    pub timezone: Tz,
    /// How long events are stored. `None` is unlimited.
    pub retention: Option<Duration>,
    /// The location of the Prometheus textfile.
    pub metrics_path: Option<String>,
    pub logs: LogsConfig,
    pub rank: RankConfig,
    pub database: Option<DatabaseConfig>,
    pub redis: Option<RedisConfig>,
    pub load: LoadConfig,
    pub watch: WatchConfig,
    pub hooks: HooksConfig,
    pub caches: Vec<CacheConfig>,
    /// The job file's path, as given on the command line.
    pub path: PathBuf,
    /// The base of relative paths, and the working directory of commands.
    pub directory: PathBuf,
    /// The digest of the job file's text and of `variables`.
    pub digest: String,
    pub variables: ExpandedVariables,
    /// The log fields other than the standard columns that a cache reads or `logs.keep` lists.
    pub extra_fields: Vec<String>,
}

impl RawJob {
    fn validate(self, source: JobSource, directory: &Path, variables: &ExpandedVariables) -> Result<Job, ConfigError> {
        let resolve_setting = |setting: &str, location: &str| {
            resolve_location(directory, location).map_err(|message| ConfigError::new(setting, message))
        };
        let file_stem = source.path.file_stem().unwrap_or_default().to_string_lossy();
        let name = self.name.filter(|name| !name.is_empty()).unwrap_or_else(|| file_stem.into_owned());
        let store = resolve_setting("store", &self.store)?;
        let metrics_path = self.metrics.map(|path| resolve_setting("metrics", &path)).transpose()?;
        let rank = self.rank.validate().map_err(|error| error.nest_under("rank"))?;
        let logs = self.logs.validate(directory, rank.period).map_err(|error| error.nest_under("logs"))?;
        let load = self.load.validate().map_err(|error| error.nest_under("load"))?;
        let database = self.database.map(RawDatabaseConfig::validate).transpose();
        let database = database.map_err(|error| error.nest_under("database"))?;
        let redis = self.redis.map(RawRedisConfig::validate).transpose();
        let redis = redis.map_err(|error| error.nest_under("redis"))?;
        let caches = validate_caches(self.caches)?;
        let extra_fields = collect_extra_fields(&caches, &logs)?;
        Ok(Job {
            name,
            store,
            timezone: self.timezone.map_or(Tz::UTC, |timezone| timezone.0),
            retention: self.retain.and_then(|retention| retention.0),
            metrics_path,
            logs,
            rank,
            database,
            redis,
            load,
            watch: self.watch.validate(),
            hooks: self.hooks.validate(),
            caches,
            path: source.path.to_owned(),
            directory: directory.to_owned(),
            digest: compute_digest(&variables.append_values(source.text)),
            variables: variables.clone(),
            extra_fields,
        })
    }
}

fn validate_caches(raw_caches: Vec<RawCacheConfig>) -> Result<Vec<CacheConfig>, ConfigError> {
    let mut caches: Vec<CacheConfig> = Vec::new();
    for (index, raw_cache) in raw_caches.into_iter().enumerate() {
        let table = format!("cache.{index}");
        if caches.iter().any(|cache| cache.name.eq_ignore_ascii_case(&raw_cache.name)) {
            let message = format!("duplicate cache name `{}`: names must be unique, ignoring case", raw_cache.name);
            return Err(ConfigError::new("name", message).nest_under(&table));
        }
        caches.push(raw_cache.validate().map_err(|error| error.nest_under(&table))?);
    }
    Ok(caches)
}

fn collect_extra_fields(caches: &[CacheConfig], logs: &LogsConfig) -> Result<Vec<String>, ConfigError> {
    let routed_fields = caches.iter().flat_map(|cache| cache.fields.values().map(|field| &field.source_field));
    let mut extra_fields: Vec<String> = Vec::new();
    for name in routed_fields.chain(&logs.retained_fields) {
        if name.is_empty() || RESERVED_COLUMNS.contains(&name.as_str()) {
            let message = format!("cannot store a field named `{name}`: the name is empty or reserved");
            return Err(ConfigError::new("logs.keep", message));
        }
        let is_standard = EVENT_COLUMNS.iter().any(|column| column.eq_ignore_ascii_case(name));
        let is_duplicate = extra_fields.iter().any(|field| field.eq_ignore_ascii_case(name));
        if !is_standard && !is_duplicate {
            extra_fields.push(name.clone());
        }
    }
    Ok(extra_fields)
}

impl Job {
    pub fn from_file(path: &Path) -> Result<Job> {
        let bytes = std::fs::read(path)
            .map_err(|error| usage_error!("cannot read the job file {}: {error}", path.display()))?;
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let job = Job::parse(&text, path)?;
        tracing::info!(path = %path.display(), job = job.name, cache_count = job.caches.len(), "read the job file");
        Ok(job)
    }

    /// `path` appears in diagnostics, and is the base of relative paths. It is not opened.
    pub fn parse(text: &str, path: &Path) -> Result<Job> {
        let source = JobSource { path, text };
        let mut table = DeTable::parse(text).map_err(|error| source.describe_syntax_error(&error))?;
        let variables = ExpandedVariables::expand_job(table.get_mut());
        let variables = variables.map_err(|error| source.describe_config_error(&error))?;
        let raw_job = RawJob::deserialize(Deserializer::from(table));
        let raw_job = raw_job.map_err(|error| variables.redact_diagnostic(&source.describe_syntax_error(&error)))?;
        let absolute_path = std::path::absolute(path)?;
        let directory = absolute_path.parent().unwrap_or(Path::new(""));
        let job = raw_job.validate(source, directory, &variables);
        job.map_err(|error| variables.redact_diagnostic(&source.describe_config_error(&error)))
    }

    pub fn find_cache_index(&self, name: &str) -> Option<usize> {
        self.caches.iter().position(|cache| cache.name == name)
    }

    /// Checks the settings that only the commands that connect to Redis need, and resolves their secrets.
    pub fn validate_for_load(&self) -> Result<&RedisConfig> {
        let path = self.path.display();
        if self.caches.is_empty() {
            return Err(usage_error!("{path}: the job has no cache to load: add a [[cache]] table"));
        }
        for cache in &self.caches {
            let name = &cache.name;
            if cache.entries.is_empty() {
                return Err(usage_error!("{path}: cache `{name}` needs `key` and `ttl` to be loaded"));
            }
            if let Some(http) = &cache.http {
                http.resolve_endpoint(&cache.parameters)?;
            } else if cache.sql.is_none() && cache.command.is_none() {
                return Err(usage_error!(
                    "{path}: cache `{name}` needs `sql` or `command` to be loaded, or else `http` or `replay`"
                ));
            }
            if cache.uses_database() {
                let Some(database) = &self.database else {
                    return Err(usage_error!("{path}: cache `{name}` needs a [database] table with a `url`"));
                };
                database.resolve_urls(&self.directory)?;
            }
        }
        let Some(redis) = &self.redis else {
            return Err(usage_error!("{path}: loading needs a [redis] table with a `url`"));
        };
        redis.resolve_url(&self.directory)?;
        Ok(redis)
    }

    pub fn get_calendar(&self) -> Calendar {
        Calendar { zone: self.timezone, period: self.rank.period }
    }

    /// Returns the maximum age of the newest event, or `None` if the check is disabled.
    pub fn get_max_event_age(&self) -> Option<Duration> {
        self.logs.max_event_age
    }

    /// Hashes every setting that determines the counts of `cache`, so that a change rebuilds them.
    ///
    /// The manifest stores the result: a change to the hashed text rebuilds the counts in every existing store.
    pub fn compute_counting_digest(&self, cache: &CacheConfig) -> String {
        let encoding = self.logs.encoding.map(|encoding| encoding.name());
        let routing = cache.serialize_routing_settings();
        compute_digest(&format!("{} {:?} {encoding:?} {routing}", self.timezone, self.rank.period))
    }
}
