//! The delays between loads that repeat or fail.

use std::time::{Duration, Instant};

/// After this long without a reload, the next one starts a new series.
const RESET_INTERVAL: Duration = Duration::from_secs(1800);
/// Repeated reloads wait for at most this multiple of their duration, within `DELAY_LIMITS`.
const DURATION_FACTOR: u32 = 4;
const DELAY_LIMITS: std::ops::Range<Duration> = Duration::from_secs(5)..Duration::from_secs(900);
const MAX_INCOMPLETE_DELAY: Duration = Duration::from_secs(300);
const MAX_FAILURE_DELAY: Duration = Duration::from_secs(60);

/// An exponential delay: 1 s, 3 s, 7 s and so on.
#[derive(Default)]
pub struct Backoff {
    attempt_count: u32,
    last_attempt_time: Option<Instant>,
    delay: Duration,
}

impl Backoff {
    pub fn get_remaining_delay(&self) -> Duration {
        self.last_attempt_time.map_or(Duration::ZERO, |time| self.delay.saturating_sub(time.elapsed()))
    }

    pub fn record_reload(&mut self, duration: Duration) {
        self.record_attempt((DURATION_FACTOR * duration).clamp(DELAY_LIMITS.start, DELAY_LIMITS.end));
    }

    /// Records a reload that left keys missing, such as for lack of memory.
    pub fn record_incomplete_reload(&mut self) {
        self.record_attempt(MAX_INCOMPLETE_DELAY);
    }

    pub fn record_failure(&mut self) {
        self.record_attempt(MAX_FAILURE_DELAY);
    }

    fn record_attempt(&mut self, max_delay: Duration) {
        if self.last_attempt_time.is_some_and(|time| time.elapsed() >= RESET_INTERVAL) {
            self.attempt_count = 0;
        }
        self.attempt_count += 1;
        self.delay = Duration::from_secs(2u64.saturating_pow(self.attempt_count) - 1).min(max_delay);
        self.last_attempt_time = Some(Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_delays(record: impl Fn(&mut Backoff)) -> [u64; 7] {
        let mut backoff = Backoff::default();
        std::array::from_fn(|_| {
            record(&mut backoff);
            backoff.delay.as_secs()
        })
    }

    #[test]
    fn delay_doubles_up_to_limit() {
        assert_eq!(list_delays(Backoff::record_failure), [1, 3, 7, 15, 31, 60, 60]);
        assert_eq!(list_delays(|backoff| backoff.record_reload(Duration::from_secs(1))), [1, 3, 5, 5, 5, 5, 5]);
        assert_eq!(list_delays(|backoff| backoff.record_reload(Duration::from_secs(10))), [1, 3, 7, 15, 31, 40, 40]);
    }
}
