//! Writes the current values of a plan's ids to a live Redis, and leaves no stale value.
//!
//! [`Loader`] is the entry point. It reads through a `RowSource` and writes through a `CacheBackend`, by the steps in
//! `protocol`.

mod admission;
pub mod audit;
mod auxiliary;
pub mod batch;
mod batch_size;
mod column_digests;
pub mod compare;
mod connection_pool;
mod context;
mod deduplication;
mod diagnostics;
mod entry_builder;
mod environment;
pub mod fetcher;
mod loader;
pub mod memory_budget;
mod mode;
mod outcome;
pub mod ownership;
pub mod plan;
mod preflight;
pub mod presence;
mod protocol;
mod queue;
mod report;
mod send_turns;
mod statistics;
pub mod unload;

pub use loader::{LoadError, Loader};
pub use mode::LoadMode;
pub use outcome::Outcome;
pub use preflight::GuardPolicy;
pub use report::{KeyReport, LoadReport};
