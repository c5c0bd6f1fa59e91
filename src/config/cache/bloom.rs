//! A cache's `bloom`: a Bloom filter of the ids that exist.

use std::ops::RangeInclusive;

use serde::Deserialize;

use super::Parameter;
use crate::config::deserializers::Fraction;
use crate::config::diagnostics::ConfigError;
use crate::config::pattern::ParameterType;
use crate::config::sql::Sql;

const DEFAULT_FALSE_POSITIVE_RATE: f64 = 0.01;
const VALID_FALSE_POSITIVE_RATES: RangeInclusive<f64> = 1e-9..=0.5;
const DEFAULT_TRAILING_ID_COUNT: u32 = 1000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `key` and `sql`")]
pub(super) struct RawBloomConfig {
    key: String,
    sql: Sql,
    false_positives: Option<Fraction>,
    trail: Option<u32>,
    #[serde(default)]
    application_adds: bool,
}

#[derive(Debug, Clone)]
pub struct BloomConfig {
    pub key: String,
    /// Selects every valid id.
    pub sql: Sql,
    pub false_positive_rate: f64,
    /// The filter does not apply to this many ids below the highest, because their inserts can commit late.
    pub trailing_id_count: u32,
}

impl RawBloomConfig {
    pub fn validate(&self, parameters: &[Parameter]) -> Result<BloomConfig, ConfigError> {
        let reject = |message: String| Err(ConfigError::new("bloom", message));
        if let Some(name) = self.sql.get_parameter_names().next() {
            return reject(format!("`bloom.sql` takes no parameters, but uses `:{name}`"));
        }
        let [parameter] = parameters else {
            return reject(format!("`bloom` needs a cache with one parameter, found {}", parameters.len()));
        };
        if parameter.kind != ParameterType::Int && !self.application_adds {
            return reject(format!(
                "these ids do not increase, so the Bloom filter would reject new rows: declare `{}` as `int`, \
                 or add new ids in the application and set `application_adds = true`",
                parameter.name
            ));
        }
        let false_positive_rate = self.false_positives.map_or(DEFAULT_FALSE_POSITIVE_RATE, |rate| rate.0);
        if !VALID_FALSE_POSITIVE_RATES.contains(&false_positive_rate) {
            let (min_rate, max_rate) = VALID_FALSE_POSITIVE_RATES.into_inner();
            return reject(format!("`bloom.false_positives` must be from {min_rate:?} to {max_rate:?}"));
        }
        Ok(BloomConfig {
            key: self.key.clone(),
            sql: self.sql.clone(),
            false_positive_rate,
            trailing_id_count: self.trail.unwrap_or(DEFAULT_TRAILING_ID_COUNT),
        })
    }
}
