//! The deadline of one wait for a server.

use std::io;
use std::time::{Duration, Instant};

use super::stop_flag::StopFlag;

/// How long a blocking call may last before [`WaitDeadline::check_expiry`] runs again.
pub const DEADLINE_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A load that is stopping still verifies its writes and releases its lock, so a responsive server gets this long.
const STOP_GRACE_PERIOD: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum WaitError {
    #[error("no reply within {0:?}")]
    TimedOut(Duration),
    #[error("interrupted by a signal while waiting for a reply")]
    Interrupted,
}

/// Both variants are `TimedOut`, because readers repeat a call that fails with `io::ErrorKind::Interrupted`.
impl From<WaitError> for io::Error {
    fn from(error: WaitError) -> io::Error {
        io::Error::new(io::ErrorKind::TimedOut, error)
    }
}

pub struct WaitDeadline {
    start_time: Instant,
    timeout: Duration,
}

impl WaitDeadline {
    pub fn from_timeout(timeout: Duration) -> WaitDeadline {
        WaitDeadline { start_time: Instant::now(), timeout }
    }

    /// Fails after the timeout or, if the process's stop flag is set, after a short grace period.
    pub fn check_expiry(&self) -> Result<(), WaitError> {
        match self.start_time.elapsed() {
            elapsed if elapsed >= self.timeout => Err(WaitError::TimedOut(self.timeout)),
            elapsed if elapsed >= STOP_GRACE_PERIOD && StopFlag::for_process().is_set() => Err(WaitError::Interrupted),
            _ => Ok(()),
        }
    }
}
