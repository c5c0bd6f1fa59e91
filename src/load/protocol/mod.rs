//! The load protocol, which keeps a concurrent update from leaving a stale value:
//!
//! 1. Read the rows.
//! 2. Write each entry conditionally, with `probation` as its TTL (`writer`, by the rules in `decision`).
//! 3. After `settle` and the open transactions (`commit_wait`), read the rows again from the primary (`verifier`),
//!    unless nothing has been committed (`commit_monitor`).
//! 4. Give each unchanged entry its full TTL, and unlink the others (`verifier`).
//!
//! `worker` overlaps these steps across batches.

mod commit_monitor;
mod commit_wait;
mod decision;
#[cfg(test)]
mod model_tests;
mod obsolete;
#[cfg(test)]
mod simulation;
mod verifier;
mod worker;
mod writer;

pub use commit_monitor::CommitMonitor;
pub use worker::{Worker, WorkerShared};
