//! Retries transient errors with exponential backoff.

use std::time::{Duration, Instant};

use anyhow::Result;
use backon::{BackoffBuilder, ExponentialBuilder};

use super::error::{ErrorKind, format_error};
use super::stop_flag::StopFlag;

const MIN_DELAY: Duration = Duration::from_millis(5);
/// Jitter adds up to the same again.
const MAX_DELAY: Duration = Duration::from_millis(500);

#[derive(Debug, Clone)]
pub struct RetryPolicy {
    /// How long to retry, from the first error. Zero disables retries.
    pub timeout: Duration,
    pub stop_flag: StopFlag,
}

impl RetryPolicy {
    /// Returns a policy that obeys the process's stop flag.
    pub fn new(timeout: Duration) -> RetryPolicy {
        RetryPolicy { timeout, stop_flag: StopFlag::for_process() }
    }

    /// Calls `operation` until it returns anything but an `ErrorKind::Transient` error.
    ///
    /// Returns the last error once `timeout` has elapsed or the stop flag is set. Each retried error is logged with
    /// `operation_name`, so neither may contain a secret or a row value.
    pub fn run_with_retry<T>(&self, operation_name: &str, mut operation: impl FnMut() -> Result<T>) -> Result<T> {
        let builder = ExponentialBuilder::new().with_min_delay(MIN_DELAY).with_max_delay(MAX_DELAY);
        let mut delays = builder.with_jitter().without_max_times().build();
        let mut first_error_time = None;
        loop {
            let error = match operation() {
                Err(error) if ErrorKind::from_error(&error) == ErrorKind::Transient => error,
                result => return result,
            };
            let elapsed = first_error_time.get_or_insert_with(Instant::now).elapsed();
            let delay = delays.next().unwrap_or(MAX_DELAY).min(self.timeout.saturating_sub(elapsed));
            if delay.is_zero() {
                return Err(error);
            }
            tracing::info!(operation = operation_name, ?delay, error = format_error(&error), "retrying");
            if self.stop_flag.sleep(delay).is_err() {
                return Err(error);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs an operation that fails `failure_count` times, and returns the number of attempts made.
    fn count_attempts(policy: &RetryPolicy, kind: ErrorKind, failure_count: u32) -> u32 {
        let mut attempt_count = 0;
        let result = policy.run_with_retry("test", || {
            attempt_count += 1;
            if attempt_count > failure_count { Ok(()) } else { Err(kind.wrap_error(anyhow::anyhow!("failed"))) }
        });
        assert_eq!(result.is_ok(), attempt_count > failure_count);
        attempt_count
    }

    #[test]
    fn retries_only_transient_errors() {
        let policy = RetryPolicy::new(Duration::from_secs(60));
        assert_eq!(count_attempts(&policy, ErrorKind::Transient, 3), 4);
        assert_eq!(count_attempts(&policy, ErrorKind::Permanent, 3), 1);
        assert_eq!(count_attempts(&policy, ErrorKind::InvalidData, 3), 1);
    }

    #[test]
    fn zero_timeout_or_stop_flag_ends_retries() {
        assert_eq!(count_attempts(&RetryPolicy::new(Duration::ZERO), ErrorKind::Transient, 3), 1);
        let policy = RetryPolicy { timeout: Duration::from_secs(60), stop_flag: StopFlag::default() };
        policy.stop_flag.set();
        assert_eq!(count_attempts(&policy, ErrorKind::Transient, 3), 1);
    }
}
