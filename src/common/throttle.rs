//! Limits the rate of requests to a server, and pauses them when its latency rises.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::stop_flag::StopFlag;

/// A call is slow if it exceeds this latency, and `SLOW_LATENCY_FACTOR` times the baseline.
const MIN_SLOW_LATENCY: Duration = Duration::from_millis(100);
const SLOW_LATENCY_FACTOR: u32 = 4;
const MAX_PAUSE: Duration = Duration::from_secs(2);
/// A second's quota is split into this many batches, so that the rate also holds over short intervals.
const BATCHES_PER_SECOND: usize = 10;

/// Sets `SCHED_BATCH` on this thread, so that waking it with a reply does not preempt a server on the same machine.
#[expect(unsafe_code, reason = "no maintained crate wraps sched_setscheduler")]
pub fn set_batch_scheduling() {
    // SAFETY: both calls act on this thread alone, and the second only reads a valid `sched_param`.
    #[cfg(target_os = "linux")]
    unsafe {
        if libc::sched_getscheduler(0) == libc::SCHED_OTHER {
            libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
        }
    }
}

pub struct ThrottleSettings {
    pub server_name: &'static str,
    /// The maximum number of units, such as ids or keys, per second.
    pub rate: Option<NonZeroU32>,
    /// Whether to pause after a slow call.
    pub is_adaptive: bool,
}

pub struct Throttle {
    settings: ThrottleSettings,
    schedule: Mutex<Schedule>,
}

struct Schedule {
    next_call_time: Instant,
    /// By cache index, because the calls of different caches have different costs.
    baselines: BTreeMap<usize, Baseline>,
    total_pause: Duration,
}

struct Baseline {
    call_latency: SustainedMinimum,
    unit_latency: SustainedMinimum,
}

impl Baseline {
    const UNKNOWN: Baseline =
        Baseline { call_latency: SustainedMinimum::UNKNOWN, unit_latency: SustainedMinimum::UNKNOWN };
}

/// The lowest latency that two consecutive calls have reached.
///
/// One fast call must not make all later ones slow. For example, a new connection's first reply has no delayed ACK.
struct SustainedMinimum {
    minimum: Duration,
    previous_latency: Duration,
}

impl SustainedMinimum {
    const UNKNOWN: SustainedMinimum = SustainedMinimum { minimum: Duration::MAX, previous_latency: Duration::MAX };

    fn add_latency(&mut self, latency: Duration) {
        self.minimum = self.minimum.min(latency.max(self.previous_latency));
        self.previous_latency = latency;
    }
}

impl Throttle {
    pub fn new(settings: ThrottleSettings) -> Throttle {
        Throttle { settings, schedule: Mutex::new(Schedule::new()) }
    }

    pub fn get_max_batch_size(&self) -> usize {
        self.settings.rate.map_or(usize::MAX, |rate| (rate.get() as usize / BATCHES_PER_SECOND).max(1))
    }

    /// Returns the total duration of the pauses since the previous call.
    pub fn take_total_pause(&self) -> Duration {
        std::mem::take(&mut self.schedule.lock().total_pause)
    }

    /// Waits until `unit_count` units may be requested, then calls `operation`.
    pub fn run_throttled<T>(&self, cache_index: usize, unit_count: usize, operation: impl FnOnce() -> T) -> T {
        self.wait_for_quota(unit_count);
        self.run_measured(cache_index, unit_count, operation)
    }

    pub fn wait_for_quota(&self, unit_count: usize) {
        if unit_count == 0 {
            return;
        }
        let interval = self.settings.rate.map(|rate| Duration::from_secs(unit_count as u64) / rate.get());
        let call_time = self.schedule.lock().reserve_interval(interval.unwrap_or_default());
        // A load that is stopping only verifies what it has written, and must not wait for its rate limit.
        let _ = StopFlag::for_process().sleep(call_time.saturating_duration_since(Instant::now()));
    }

    /// Calls `operation`, and delays later calls if it is slow.
    pub fn run_measured<T>(&self, cache_index: usize, unit_count: usize, operation: impl FnOnce() -> T) -> T {
        let start_time = Instant::now();
        let result = operation();
        let latency = start_time.elapsed();
        if self.settings.is_adaptive
            && unit_count > 0
            && let Some(pause) = self.schedule.lock().record_latency(cache_index, unit_count as u32, latency)
        {
            tracing::info!(server = self.settings.server_name, ?latency, ?pause, "pausing after a slow reply");
        }
        result
    }
}

impl Schedule {
    fn new() -> Schedule {
        Schedule { next_call_time: Instant::now(), baselines: BTreeMap::new(), total_pause: Duration::ZERO }
    }

    /// Returns the start of the reserved interval.
    fn reserve_interval(&mut self, interval: Duration) -> Instant {
        let call_time = self.next_call_time.max(Instant::now());
        self.next_call_time = call_time + interval;
        call_time
    }

    /// After a slow call, pauses all connections for its excess latency, which at least halves the load.
    fn record_latency(&mut self, cache_index: usize, unit_count: u32, latency: Duration) -> Option<Duration> {
        let Baseline { call_latency, unit_latency } = self.baselines.entry(cache_index).or_insert(Baseline::UNKNOWN);
        call_latency.add_latency(latency);
        unit_latency.add_latency(latency / unit_count);
        let baseline = unit_latency.minimum.saturating_mul(unit_count).max(call_latency.minimum);
        if latency <= MIN_SLOW_LATENCY || latency <= baseline.saturating_mul(SLOW_LATENCY_FACTOR) {
            return None;
        }
        let pause = (latency - baseline).min(MAX_PAUSE);
        let now = Instant::now();
        self.total_pause += (now + pause).saturating_duration_since(self.next_call_time.max(now));
        self.next_call_time = self.next_call_time.max(now + pause);
        Some(pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_only_when_latency_far_exceeds_baseline() {
        let mut schedule = Schedule::new();
        for millis in [150, 140, 140, 300] {
            assert_eq!(schedule.record_latency(0, 1000, Duration::from_millis(millis)), None);
        }
        assert_eq!(schedule.record_latency(0, 1000, Duration::from_millis(1140)), Some(Duration::from_secs(1)));
        assert_eq!(schedule.total_pause, Duration::from_secs(1));
    }

    #[test]
    fn one_fast_call_does_not_set_the_baseline() {
        let mut schedule = Schedule::new();
        for _ in 0..2 {
            assert_eq!(schedule.record_latency(0, 1, Duration::from_millis(1)), None);
            for unit_count in [16, 22, 22] {
                assert_eq!(schedule.record_latency(0, unit_count, unit_count * Duration::from_millis(44)), None);
            }
        }
    }

    #[test]
    fn fast_cache_does_not_make_another_cache_slow() {
        let mut schedule = Schedule::new();
        for (cache_index, millis) in [(0, 2), (0, 2), (1, 500), (1, 500), (1, 500)] {
            assert_eq!(schedule.record_latency(cache_index, 100, Duration::from_millis(millis)), None);
        }
    }
}
