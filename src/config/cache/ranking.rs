//! A cache's `ranking`: the plan, published as a sorted set of ids.

use serde::Deserialize;

const DEFAULT_MAX_ID_COUNT: u32 = 1000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `key`")]
pub(super) struct RawRankingConfig {
    key: String,
    top: Option<u32>,
}

#[derive(Debug, Clone)]
pub struct RankingConfig {
    pub key: String,
    pub max_id_count: u32,
}

impl RawRankingConfig {
    pub fn validate(self) -> RankingConfig {
        RankingConfig { key: self.key, max_id_count: self.top.unwrap_or(DEFAULT_MAX_ID_COUNT) }
    }
}
