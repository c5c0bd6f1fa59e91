//! Progress reporting from the stages. Only `cli` renders it.

pub trait Progress: Sync {
    fn start_stage(&self, _stage: &'static str, _total_units: u64) {}
    fn add_progress(&self, _unit_count: u64) {}
}

/// Discards progress.
pub struct NoProgress;

impl Progress for NoProgress {}
