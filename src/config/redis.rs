//! The `[redis]` table.

use std::num::NonZeroU32;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;

use super::connection::{Access, AccessConfig, RedisTarget};
use super::deserializers::{ByteCount, Fraction, HumanDuration};
use super::diagnostics::ConfigError;
use super::secret::Secret;
use crate::common::error::usage_error;
use crate::common::tls::Verification;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_HEADROOM: f64 = 0.15;
const DEFAULT_LEASE: Duration = Duration::from_secs(15);
const MIN_LEASE: Duration = Duration::from_millis(500);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [redis] table")]
pub(super) struct RawRedisConfig {
    url: Secret,
    #[serde(default)]
    sentinels: Vec<Secret>,
    #[serde(default)]
    redlock: Vec<Secret>,
    password: Option<Secret>,
    password_file: Option<String>,
    ca_file: Option<String>,
    tls_verify: Option<Verification>,
    timeout: Option<HumanDuration>,
    rate: Option<NonZeroU32>,
    max_memory: Option<ByteCount>,
    eviction_budget: Option<ByteCount>,
    headroom: Option<Fraction>,
    lease: Option<HumanDuration>,
}

#[derive(Debug, Clone)]
pub struct RedisConfig {
    server_url: Secret,
    /// If there are any, the host in `server_url` is the name of the master that they monitor.
    sentinel_urls: Vec<Secret>,
    /// Independent masters that grant the lock by majority.
    redlock_urls: Vec<Secret>,
    access: AccessConfig,
    pub timeout: Duration,
    /// The maximum number of keys written per second.
    pub rate_limit: Option<NonZeroU32>,
    pub max_memory_bytes: Option<u64>,
    /// How much a load may displace in a full Redis that has an eviction policy.
    pub eviction_budget_bytes: u64,
    /// The fraction of `maxmemory` that a load leaves free.
    pub headroom: f64,
    /// The TTL of the lock key.
    pub lease_duration: Duration,
}

impl RawRedisConfig {
    pub fn validate(self) -> Result<RedisConfig, ConfigError> {
        let lease_duration = self.lease.map_or(DEFAULT_LEASE, |lease| lease.0);
        if lease_duration < MIN_LEASE {
            return Err(ConfigError::new("lease", format!("`redis.lease` must be at least {MIN_LEASE:?}")));
        }
        let timeout = self.timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0);
        if timeout.is_zero() {
            return Err(ConfigError::new("timeout", "`redis.timeout` must be greater than 0"));
        }
        Ok(RedisConfig {
            server_url: self.url,
            sentinel_urls: self.sentinels,
            redlock_urls: self.redlock,
            access: AccessConfig {
                table_name: "redis",
                password: self.password,
                password_file: self.password_file,
                ca_file: self.ca_file,
                verification: self.tls_verify,
            }
            .validate()?,
            timeout,
            rate_limit: self.rate,
            max_memory_bytes: self.max_memory.map(|size| size.0),
            eviction_budget_bytes: self.eviction_budget.map_or(0, |size| size.0),
            headroom: self.headroom.map_or(DEFAULT_HEADROOM, |headroom| headroom.0),
            lease_duration,
        })
    }
}

impl RedisConfig {
    /// Reads the environment and `password_file`. Relative paths start at `directory`.
    pub fn resolve_url(&self, directory: &Path) -> Result<RedisTarget> {
        parse_target("redis.url", &self.server_url, &self.access.resolve(directory)?)
    }

    pub fn resolve_sentinel_urls(&self, directory: &Path) -> Result<Vec<RedisTarget>> {
        self.resolve_other_urls("redis.sentinels", &self.sentinel_urls, directory)
    }

    pub fn resolve_redlock_urls(&self, directory: &Path) -> Result<Vec<RedisTarget>> {
        self.resolve_other_urls("redis.redlock", &self.redlock_urls, directory)
    }

    /// These servers share the TLS settings of `url`, and have their own passwords.
    fn resolve_other_urls(&self, setting: &str, urls: &[Secret], directory: &Path) -> Result<Vec<RedisTarget>> {
        let access = Access { password: None, ..self.access.resolve(directory)? };
        urls.iter().map(|url| parse_target(setting, url, &access)).collect()
    }
}

fn parse_target(setting: &str, url: &Secret, access: &Access) -> Result<RedisTarget> {
    RedisTarget::parse(&url.expose_text(setting)?, access).map_err(|error| usage_error!("{setting} {error}"))
}
