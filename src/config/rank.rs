//! The `[rank]` table.

use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

use super::deserializers::Fraction;
use super::diagnostics::ConfigError;
use crate::common::calendar::Period;

const DEFAULT_COVERAGE: f64 = 0.8;

/// The variant names are part of the manifest and, through `Debug`, of stored digests.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RankingMethod {
    Last,
    #[default]
    Forecast,
}

/// Determines the size of a hot set. The variant names are part of the manifest and, through `Debug`, of stored digests.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CutoffRule {
    /// The fewest ids that receive this fraction of the requests.
    Coverage(f64),
    /// This number of ids.
    Top(u64),
    /// This fraction of the ids.
    TopShare(f64),
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a [rank] table")]
pub(super) struct RawRankConfig {
    period: Period,
    coverage: Option<Fraction>,
    top: Option<NonZeroU64>,
    top_share: Option<Fraction>,
    method: RankingMethod,
}

#[derive(Debug, Clone)]
pub struct RankConfig {
    pub period: Period,
    pub cutoff_rule: CutoffRule,
    pub method: RankingMethod,
    /// Whether the plan continues after the hot set, with the ids that are likely to be requested within their TTL.
    pub has_tail: bool,
}

impl RawRankConfig {
    pub fn validate(self) -> Result<RankConfig, ConfigError> {
        let cutoff_rule = match (self.coverage, self.top, self.top_share) {
            (None, None, None) => CutoffRule::Coverage(DEFAULT_COVERAGE),
            (Some(coverage), None, None) => CutoffRule::Coverage(require_nonzero("coverage", coverage)?),
            (None, Some(id_count), None) => CutoffRule::Top(id_count.get()),
            (None, None, Some(share)) => CutoffRule::TopShare(require_nonzero("top_share", share)?),
            _ => return Err(ConfigError::new("coverage", "set only one of `coverage`, `top` and `top_share`")),
        };
        let has_cutoff_rule = self.coverage.is_some() || self.top.is_some() || self.top_share.is_some();
        let has_tail = !has_cutoff_rule && self.method == RankingMethod::Forecast;
        Ok(RankConfig { period: self.period, cutoff_rule, method: self.method, has_tail })
    }
}

fn require_nonzero(setting: &str, Fraction(fraction): Fraction) -> Result<f64, ConfigError> {
    if fraction == 0.0 {
        return Err(ConfigError::new(
            setting,
            format!("`rank.{setting}` must be greater than 0, or the plan is empty"),
        ));
    }
    Ok(fraction)
}
