//! The `[database]` table.

use std::num::NonZeroU32;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;

use super::connection::{AccessConfig, DatabaseTarget};
use super::deserializers::HumanDuration;
use super::diagnostics::ConfigError;
use super::secret::Secret;
use crate::common::error::usage_error;
use crate::common::tls::Verification;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// Servers take the timeout in milliseconds, and 0 disables it.
const MIN_TIMEOUT: Duration = Duration::from_millis(1);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [database] table")]
pub(super) struct RawDatabaseConfig {
    url: Secret,
    replica: Option<Secret>,
    password: Option<Secret>,
    password_file: Option<String>,
    ca_file: Option<String>,
    tls_verify: Option<Verification>,
    #[serde(default)]
    primary: bool,
    timeout: Option<HumanDuration>,
    rate: Option<NonZeroU32>,
}

#[derive(Debug, Clone)]
pub struct DatabaseConfig {
    primary_url: Secret,
    replica_url: Option<Secret>,
    access: AccessConfig,
    /// Declares that `url` sees every commit immediately, even if the server reports that it is a replica.
    pub is_declared_primary: bool,
    pub timeout: Duration,
    /// The maximum number of ids read per second.
    pub rate_limit: Option<NonZeroU32>,
}

/// The parsed URLs, including their passwords.
pub struct DatabaseUrls {
    pub primary: DatabaseTarget,
    /// Serves the first read of a row. The verification read always goes to `primary`.
    pub replica: Option<DatabaseTarget>,
}

impl RawDatabaseConfig {
    pub fn validate(self) -> Result<DatabaseConfig, ConfigError> {
        let timeout = self.timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0);
        if timeout < MIN_TIMEOUT {
            return Err(ConfigError::new("timeout", format!("`database.timeout` must be at least {MIN_TIMEOUT:?}")));
        }
        Ok(DatabaseConfig {
            primary_url: self.url,
            replica_url: self.replica,
            access: AccessConfig {
                table_name: "database",
                password: self.password,
                password_file: self.password_file,
                ca_file: self.ca_file,
                verification: self.tls_verify,
            }
            .validate()?,
            is_declared_primary: self.primary,
            timeout,
            rate_limit: self.rate,
        })
    }
}

impl DatabaseConfig {
    /// Reads the environment and `password_file`. Relative paths start at `directory`.
    pub fn resolve_urls(&self, directory: &Path) -> Result<DatabaseUrls> {
        let access = self.access.resolve(directory)?;
        let parse_target = |setting: &str, url: &Secret| {
            DatabaseTarget::parse(&url.expose_text(setting)?, &access)
                .map_err(|error| usage_error!("{setting} {error}"))
        };
        let primary = parse_target("database.url", &self.primary_url)?;
        let replica = self.replica_url.as_ref().map(|url| parse_target("database.replica", url)).transpose()?;
        Ok(DatabaseUrls { primary, replica })
    }
}
