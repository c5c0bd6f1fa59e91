//! The `[load]` table.

use std::num::NonZeroUsize;
use std::time::Duration;

use serde::Deserialize;

use super::deserializers::{ByteCount, HumanDuration};
use super::diagnostics::ConfigError;

const DEFAULT_SETTLE_DELAY: Duration = Duration::from_secs(1);
const DEFAULT_PROBATION_TTL: Duration = Duration::from_secs(60);
/// Below 1,000, where MariaDB converts an `IN` list into a subquery.
const DEFAULT_BATCH_SIZE: NonZeroUsize = NonZeroUsize::new(900).unwrap();
const MAX_BATCH_SIZE: usize = 5000;
const DEFAULT_CONNECTION_COUNT: NonZeroUsize = NonZeroUsize::new(4).unwrap();
const MAX_CONNECTION_COUNT: usize = 64;
const DEFAULT_MAX_VALUE_BYTES: u64 = bytesize::MIB;
const DEFAULT_RETRY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [load] table")]
pub(super) struct RawLoadConfig {
    settle: Option<HumanDuration>,
    probation: Option<HumanDuration>,
    batch: Option<NonZeroUsize>,
    connections: Option<NonZeroUsize>,
    max_value: Option<ByteCount>,
    retry: Option<HumanDuration>,
    adaptive: Option<bool>,
    compare: Option<bool>,
}

#[derive(Debug, Clone)]
pub struct LoadConfig {
    /// The delay between writing an entry and reading its rows again.
    pub settle_delay: Duration,
    /// The TTL of an entry until it is verified.
    pub probation_ttl: Duration,
    /// The maximum number of ids in a query.
    pub batch_size: NonZeroUsize,
    pub connection_count: NonZeroUsize,
    pub max_value_bytes: u64,
    /// How long a transient error is retried.
    pub retry_timeout: Duration,
    /// Whether to reduce the rate when server latency rises.
    pub is_adaptive: bool,
    /// Whether to stop when the application's entries differ in structure from the job's.
    pub compares_entries: bool,
}

impl RawLoadConfig {
    pub fn validate(self) -> Result<LoadConfig, ConfigError> {
        let settle_delay = self.settle.map_or(DEFAULT_SETTLE_DELAY, |delay| delay.0);
        let probation_ttl = self.probation.map_or(DEFAULT_PROBATION_TTL, |ttl| ttl.0);
        if probation_ttl <= settle_delay {
            let message = format!(
                "`load.probation` ({probation_ttl:?}) must be longer than `load.settle` ({settle_delay:?}), \
                 or entries expire before they are verified"
            );
            return Err(ConfigError::new("probation", message));
        }
        let batch_size = self.batch.unwrap_or(DEFAULT_BATCH_SIZE);
        if batch_size.get() > MAX_BATCH_SIZE {
            return Err(ConfigError::new("batch", format!("`load.batch` must be at most {MAX_BATCH_SIZE}")));
        }
        let connection_count = self.connections.unwrap_or(DEFAULT_CONNECTION_COUNT);
        if connection_count.get() > MAX_CONNECTION_COUNT {
            let message = format!("`load.connections` must be at most {MAX_CONNECTION_COUNT}");
            return Err(ConfigError::new("connections", message));
        }
        Ok(LoadConfig {
            settle_delay,
            probation_ttl,
            batch_size,
            connection_count,
            max_value_bytes: self.max_value.map_or(DEFAULT_MAX_VALUE_BYTES, |size| size.0),
            retry_timeout: self.retry.map_or(DEFAULT_RETRY_TIMEOUT, |timeout| timeout.0),
            is_adaptive: self.adaptive.unwrap_or(true),
            compares_entries: self.compare.unwrap_or(true),
        })
    }
}
