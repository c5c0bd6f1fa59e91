//! A lock in an S3 bucket: an object with its holder's token and expiry time, replaced by conditional writes.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam_channel::{RecvTimeoutError, Sender};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::common::error::format_error;
use crate::common::time::{Interval, Timestamp};
use crate::store::s3_client::{Bucket, S3Url};

const LEASE_DURATION: Duration = Duration::from_secs(60);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(15);

/// Renewed in the background, and released when dropped.
pub struct BucketLease {
    expiry_time: Arc<Mutex<Instant>>,
    /// Dropping it ends the renewal thread.
    release_sender: Option<Sender<()>>,
    renewal_thread: Option<JoinHandle<()>>,
}

#[derive(Serialize, Deserialize)]
struct LeaseContent {
    token: u64,
    expires: Timestamp,
}

struct LeaseObject {
    bucket: Bucket,
    key: String,
    token: u64,
}

impl LeaseObject {
    /// Makes this holder's lease expire after `duration`. Returns false if another holder has the lease.
    fn write_lease(&self, duration: Duration) -> Result<bool> {
        let object = self.bucket.get_object(&self.key)?;
        let current = object.as_ref().and_then(|object| serde_json::from_slice::<LeaseContent>(&object.content).ok());
        if current.is_some_and(|lease| lease.token != self.token && lease.expires > Timestamp::now()) {
            return Ok(false);
        }
        let content = LeaseContent { token: self.token, expires: Timestamp::now() + Interval::from(duration) };
        self.bucket.compare_and_put(&self.key, serde_json::to_vec(&content)?, object.map(|object| object.version))
    }

    /// After an error `expiry_time` is unchanged, so the lease is lost unless a later renewal succeeds in time.
    fn update_lease(&self, duration: Duration, expiry_time: &Mutex<Instant>) {
        let start_time = Instant::now();
        match self.write_lease(duration) {
            Ok(true) => *expiry_time.lock() = start_time + duration,
            Ok(false) => *expiry_time.lock() = start_time,
            Err(error) => tracing::warn!(error = format_error(&error), "cannot update the replay lease"),
        }
    }
}

impl BucketLease {
    /// Returns `None` if another process holds the lease.
    pub fn try_acquire(url: S3Url) -> Result<Option<BucketLease>> {
        let object = LeaseObject { bucket: Bucket::open(url.bucket_name)?, key: url.key.into(), token: rand::random() };
        let expiry_time = Arc::new(Mutex::new(Instant::now() + LEASE_DURATION));
        if !object.write_lease(LEASE_DURATION)? {
            return Ok(None);
        }
        let (release_sender, release_receiver) = crossbeam_channel::bounded(0);
        let shared_expiry_time = expiry_time.clone();
        let renewal_thread = std::thread::spawn(move || {
            while release_receiver.recv_timeout(RENEWAL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                object.update_lease(LEASE_DURATION, &shared_expiry_time);
            }
            object.update_lease(Duration::ZERO, &shared_expiry_time);
        });
        Ok(Some(BucketLease {
            expiry_time,
            release_sender: Some(release_sender),
            renewal_thread: Some(renewal_thread),
        }))
    }

    pub fn has_expired(&self) -> bool {
        *self.expiry_time.lock() <= Instant::now()
    }
}

impl Drop for BucketLease {
    fn drop(&mut self) {
        self.release_sender = None;
        if let Some(thread) = self.renewal_thread.take() {
            // A panic has been printed already, and the lease expires without a release.
            let _ = thread.join();
        }
    }
}
