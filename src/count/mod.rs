//! Hits per cache, period and id: aggregated in memory, spilled as sorted runs, and merged into the store.

pub mod aggregator;
mod long_ids;
pub mod ownership;
pub mod recount;
mod short_ids;
pub mod spill;
#[cfg(test)]
mod tests;
