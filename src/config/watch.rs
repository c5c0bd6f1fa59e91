//! The `[watch]` table.

use std::num::NonZeroU32;
use std::time::Duration;

use serde::Deserialize;

use super::deserializers::HumanDuration;

const DEFAULT_SPIKE_THRESHOLD: NonZeroU32 = NonZeroU32::new(100).unwrap();
const DEFAULT_WINDOW: Duration = Duration::from_secs(60);
const DEFAULT_RATE_LIMIT: NonZeroU32 = NonZeroU32::new(100).unwrap();

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [watch] table")]
pub(super) struct RawWatchConfig {
    surge: Option<NonZeroU32>,
    window: Option<HumanDuration>,
    rate: Option<NonZeroU32>,
}

#[derive(Debug, Clone)]
pub struct WatchConfig {
    /// The number of requests for one id within `window` that counts as a traffic spike.
    pub spike_threshold: NonZeroU32,
    pub window: Duration,
    /// The maximum number of spiking ids loaded per second.
    pub rate_limit: NonZeroU32,
}

impl RawWatchConfig {
    pub fn validate(self) -> WatchConfig {
        WatchConfig {
            spike_threshold: self.surge.unwrap_or(DEFAULT_SPIKE_THRESHOLD),
            window: self.window.map_or(DEFAULT_WINDOW, |window| window.0),
            rate_limit: self.rate.unwrap_or(DEFAULT_RATE_LIMIT),
        }
    }
}

impl Default for WatchConfig {
    fn default() -> WatchConfig {
        RawWatchConfig::default().validate()
    }
}
