//! Allows one replay at a time for each store. A job that only replays has no Redis to hold a lock.

mod lease;

use std::fs::{File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use anyhow::{Context, Result};

use self::lease::BucketLease;
use crate::common::error::build_error;
use crate::config::compute_digest;
use crate::store::s3_client::S3Url;

const LOCK_FILE_NAME: &str = "replay.lock";
const LOCK_FILE_MODE: u32 = 0o640;
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Dropping it releases the lock.
pub enum ReplayLock {
    /// An advisory lock, which also ends with the process.
    File {
        _file: File,
    },
    Bucket(BucketLease),
}

impl ReplayLock {
    /// Waits for another holder while `should_wait` returns true.
    pub(super) fn acquire_for_store(store_location: &str, should_wait: impl Fn() -> bool) -> Result<ReplayLock> {
        ReplayLock::acquire_at(&format!("{}/{LOCK_FILE_NAME}", store_location.trim_end_matches('/')), should_wait)
    }

    /// Acquires the lock called `name` among this user's processes on this host.
    pub fn acquire_for_user(name: &str, should_wait: impl Fn() -> bool) -> Result<ReplayLock> {
        let user_id = rustix::process::getuid().as_raw();
        let file_name = format!("preheat-{user_id}-{}-{LOCK_FILE_NAME}", compute_digest(name));
        ReplayLock::acquire_at(&std::env::temp_dir().join(file_name).to_string_lossy(), should_wait)
    }

    /// Whether another process can have acquired the lock.
    pub(super) fn is_lost(&self) -> bool {
        matches!(self, ReplayLock::Bucket(lease) if lease.has_expired())
    }

    fn acquire_at(location: &str, should_wait: impl Fn() -> bool) -> Result<ReplayLock> {
        loop {
            if let Some(lock) = ReplayLock::try_acquire(location).with_context(|| format!("cannot lock {location}"))? {
                return Ok(lock);
            }
            if !should_wait() {
                return Err(build_error!(LockHeld, "another replay holds the lock {location}: use --wait to wait"));
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Returns `None` if another process holds the lock.
    fn try_acquire(location: &str) -> Result<Option<ReplayLock>> {
        if let Some(url) = S3Url::parse(location) {
            return Ok(BucketLease::try_acquire(url)?.map(ReplayLock::Bucket));
        }
        let file = File::options().create(true).append(true).mode(LOCK_FILE_MODE).open(location)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(ReplayLock::File { _file: file })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }
}
