//! Decides when the next request may start. The rate falls multiplicatively when latency rises or requests fail.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// The weight of the newest response in the moving average of latency.
const LATENCY_SMOOTHING: f64 = 0.3;
/// Latency has risen if its average exceeds the baseline by this factor.
const SLOW_LATENCY_FACTOR: u32 = 2;
/// Cache hits must not set a baseline that every miss exceeds.
const MIN_BASELINE_LATENCY: Duration = Duration::from_millis(50);
/// The baseline grows by this factor with each response, so that a replay adapts to pages that are always slower.
const BASELINE_GROWTH: f64 = 1.03;
const BACKOFF_FACTOR: f64 = 1.5;
const RECOVERY_FACTOR: f64 = 1.2;
const MAX_SLOWDOWN: f64 = 8.0;
/// A shorter interval is kept on average, by starting the next requests early after a late one.
const SLEEP_RESOLUTION: Duration = Duration::from_millis(1);
pub const FAILURE_WINDOW_SIZE: usize = 20;
/// The replay stops when this many requests in the window have failed.
pub const MAX_FAILURE_COUNT: usize = 10;

#[derive(Clone, Copy)]
pub struct PacerLimits {
    /// In requests per second.
    pub rate: f64,
    pub concurrency: usize,
    /// The maximum fraction of the time for which each connection has a request in flight.
    pub duty_cycle: Option<f64>,
}

pub struct Pacer {
    /// The interval between requests at the configured rate.
    min_interval: Duration,
    concurrency: u32,
    duty_cycle: Option<f64>,
    /// When the responses so far are within `duty_cycle`.
    idle_end_time: Instant,
    /// The factor by which the rate is reduced. At least 1.
    slowdown: f64,
    average_latency: Option<Duration>,
    baseline_latency: Option<Duration>,
    next_start_time: Instant,
    /// Whether each of the latest requests failed.
    failure_window: VecDeque<bool>,
    /// The time added by slowdowns and pauses.
    pub total_delay: Duration,
    /// The time added by `duty_cycle`.
    pub duty_cycle_delay: Duration,
}

impl Pacer {
    pub fn new(PacerLimits { rate, concurrency, duty_cycle }: PacerLimits, now: Instant) -> Pacer {
        Pacer {
            min_interval: Duration::from_secs_f64(rate.recip()),
            concurrency: concurrency as u32,
            duty_cycle,
            idle_end_time: now,
            slowdown: 1.0,
            average_latency: None,
            baseline_latency: None,
            next_start_time: now,
            failure_window: VecDeque::new(),
            total_delay: Duration::ZERO,
            duty_cycle_delay: Duration::ZERO,
        }
    }

    /// Starts a request at `now`, or returns how long to wait before trying again.
    pub fn try_start_request(&mut self, now: Instant) -> Result<(), Duration> {
        if now < self.next_start_time {
            return Err(self.next_start_time - now);
        }
        // When latency rather than `rate` limits the throughput, the slowdown applies to that throughput.
        let latency_interval = self.average_latency.unwrap_or_default() / self.concurrency;
        let delay = self.min_interval.max(latency_interval).mul_f64(self.slowdown - 1.0);
        self.total_delay += delay;
        let max_lateness = if self.min_interval < SLEEP_RESOLUTION { SLEEP_RESOLUTION } else { Duration::ZERO };
        let lateness = (now - self.next_start_time).min(max_lateness);
        self.next_start_time = now - lateness + self.min_interval + delay;
        Ok(())
    }

    /// Records a response that ended at `now`.
    pub fn record_response(&mut self, latency: Duration, now: Instant) {
        self.record_latency(latency);
        let Some(duty_cycle) = self.duty_cycle else { return };
        let cycle_duration = latency.div_f64(duty_cycle) / self.concurrency;
        self.idle_end_time = self.idle_end_time.max(now - latency) + cycle_duration;
        self.duty_cycle_delay += self.idle_end_time.saturating_duration_since(self.next_start_time.max(now));
        self.next_start_time = self.next_start_time.max(self.idle_end_time);
    }

    fn record_latency(&mut self, latency: Duration) {
        let previous_average = self.average_latency.unwrap_or(latency);
        let average = previous_average.mul_f64(1.0 - LATENCY_SMOOTHING) + latency.mul_f64(LATENCY_SMOOTHING);
        let baseline = self.baseline_latency.map_or(average, |baseline| baseline.mul_f64(BASELINE_GROWTH));
        let baseline = baseline.min(average).max(MIN_BASELINE_LATENCY);
        self.average_latency = Some(average);
        self.baseline_latency = Some(baseline);
        if average > SLOW_LATENCY_FACTOR * baseline {
            self.reduce_rate();
        } else {
            self.slowdown = (self.slowdown / RECOVERY_FACTOR).max(1.0);
        }
        self.push_to_window(false);
    }

    pub fn record_failure(&mut self) {
        self.reduce_rate();
        self.push_to_window(true);
    }

    /// Starts no request for `duration` after `now`, and resumes at a lower rate.
    pub fn pause_requests(&mut self, duration: Duration, now: Instant) {
        let resume_time = now + duration;
        self.total_delay += resume_time.saturating_duration_since(self.next_start_time.max(now));
        self.next_start_time = self.next_start_time.max(resume_time);
        self.reduce_rate();
    }

    pub fn has_sustained_failures(&self) -> bool {
        self.failure_window.iter().filter(|is_failure| **is_failure).count() >= MAX_FAILURE_COUNT
    }

    fn reduce_rate(&mut self) {
        self.slowdown = (self.slowdown * BACKOFF_FACTOR).min(MAX_SLOWDOWN);
        tracing::info!(slowdown = self.slowdown, average_latency = ?self.average_latency, "reducing the replay rate");
    }

    fn push_to_window(&mut self, is_failure: bool) {
        self.failure_window.push_front(is_failure);
        self.failure_window.truncate(FAILURE_WINDOW_SIZE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Duration = Duration::from_millis(100);
    const FIXED_RATE_LIMITS: PacerLimits = PacerLimits { rate: 10.0, concurrency: 2, duty_cycle: None };

    /// Starts a request as early as possible, and returns the interval until the next one.
    fn measure_interval(pacer: &mut Pacer) -> Duration {
        let now = pacer.next_start_time;
        pacer.try_start_request(now).unwrap();
        pacer.try_start_request(now).unwrap_err()
    }

    fn record_latencies(pacer: &mut Pacer, millis: u64, count: usize) {
        for _ in 0..count {
            pacer.record_latency(Duration::from_millis(millis));
        }
    }

    #[test]
    fn rate_falls_when_latency_rises_and_then_recovers() {
        let mut pacer = Pacer::new(FIXED_RATE_LIMITS, Instant::now());
        record_latencies(&mut pacer, 2, 20);
        record_latencies(&mut pacer, 60, 20);
        assert_eq!(measure_interval(&mut pacer), INTERVAL);
        record_latencies(&mut pacer, 400, 6);
        assert!(measure_interval(&mut pacer) >= 8 * INTERVAL);
        record_latencies(&mut pacer, 60, 20);
        assert_eq!(measure_interval(&mut pacer), INTERVAL);
    }

    /// Returns the milliseconds from the start of a request with this latency until the next may start.
    fn measure_cycle_millis(duty_cycle: Option<f64>, latency_millis: u64) -> u128 {
        let start_time = Instant::now();
        let mut pacer = Pacer::new(PacerLimits { rate: 10.0, concurrency: 1, duty_cycle }, start_time);
        pacer.try_start_request(start_time).unwrap();
        let latency = Duration::from_millis(latency_millis);
        pacer.record_response(latency, start_time + latency);
        (pacer.next_start_time - start_time).as_millis()
    }

    #[test]
    fn duty_cycle_lowers_the_rate_only_for_slow_responses() {
        assert_eq!(measure_cycle_millis(Some(0.125), 5), 100);
        assert_eq!(measure_cycle_millis(Some(0.125), 50), 400);
        assert_eq!(measure_cycle_millis(None, 50), 100);
    }

    /// Returns the number of requests that start at once after a pause of a second.
    fn count_burst_requests(rate: f64) -> usize {
        let start_time = Instant::now();
        let mut pacer = Pacer::new(PacerLimits { rate, ..FIXED_RATE_LIMITS }, start_time);
        let now = start_time + Duration::from_secs(1);
        std::iter::from_fn(|| pacer.try_start_request(now).ok()).count()
    }

    #[test]
    fn late_requests_catch_up_by_at_most_sleep_resolution() {
        assert_eq!(count_burst_requests(10.0), 1);
        assert_eq!(count_burst_requests(1000.0), 1);
        assert_eq!(count_burst_requests(10_000.0), 11);
    }

    #[test]
    fn only_sustained_failures_stop_the_replay() {
        let mut pacer = Pacer::new(FIXED_RATE_LIMITS, Instant::now());
        for _ in 0..30 {
            record_latencies(&mut pacer, 5, 4);
            pacer.record_failure();
            assert!(!pacer.has_sustained_failures());
        }
        assert!(measure_interval(&mut pacer) > INTERVAL);
        for _ in 0..MAX_FAILURE_COUNT {
            pacer.record_failure();
        }
        assert!(pacer.has_sustained_failures());
    }
}
