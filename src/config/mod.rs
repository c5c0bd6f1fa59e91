//! The job file, validated before any other I/O.
//!
//! Each table has a file with two types. The raw type mirrors the TOML: serde parses each setting on its own, and an
//! omitted setting is `None`. Its `validate` method applies the defaults, checks the settings against each other, and
//! returns the type that the rest of the crate reads.

mod cache;
pub mod connection;
mod database;
mod deserializers;
mod diagnostics;
mod hooks;
mod interpolation;
mod job;
mod load;
mod logs;
pub mod pattern;
mod rank;
mod redis;
mod secret;
pub mod sql;
pub mod template;
mod watch;

#[cfg(test)]
mod tests;

pub use self::cache::{
    BloomConfig, CacheConfig, Encoding, EntryConfig, FieldConfig, HttpConfig, HttpEndpoint, Parameter, RankingConfig,
    ReplayConfig,
};
pub use self::database::DatabaseConfig;
pub use self::hooks::HooksConfig;
pub use self::job::Job;
pub use self::load::LoadConfig;
pub use self::logs::{LogFormat, LogsConfig};
pub use self::rank::{CutoffRule, RankConfig, RankingMethod};
pub use self::redis::RedisConfig;
pub use self::watch::WatchConfig;

/// Hashes `text` to 16 hexadecimal digits. Manifests store the result, so the algorithm cannot change.
pub fn compute_digest(text: &str) -> String {
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()))
}
