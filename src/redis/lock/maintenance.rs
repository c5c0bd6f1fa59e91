//! The lock on a job's Bloom filters and rankings, which both runs and the watcher rewrite.

use anyhow::Result;

use super::Lock;
use crate::config::Job;

impl Lock {
    /// Acquires `preheat:NAME:maintenance:lock`. A run waits for it, so the watcher can hold it without failing one.
    pub fn acquire_maintenance_lock(job: &Job, should_wait: impl Fn() -> bool) -> Result<Lock> {
        let mut renamed_job = job.clone();
        renamed_job.name += ":maintenance";
        Lock::acquire_lock(&renamed_job, should_wait)
    }
}
