//! Lets the workers send their pipelines to Redis one after another, because other clients queue behind each busy
//! connection.
//!
//! On a distant server, most of a call's duration is spent in the network. So a turn lasts only as long as Redis has
//! needed for earlier calls, and the pipelines of several workers are in flight without arriving together.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// Below this, a turn lasts until its last reply.
const MIN_OVERLAPPED_ROUND_TRIP: Duration = Duration::from_millis(1);
/// Ends the turn of a call that has stalled.
const MAX_TURN_DURATION: Duration = Duration::from_secs(1);
/// The inverse weight of one call in the moving average.
const SMOOTHING_DIVISOR: u32 = 4;

#[derive(Default)]
pub struct SendTurns {
    state: Mutex<TurnState>,
    turn_ended: Condvar,
}

#[derive(Default)]
struct TurnState {
    /// The start of the latest turn, which also identifies it. `None` once its call has returned.
    start_time: Option<Instant>,
    round_trip_time: Duration,
    /// The moving average of a call's duration without the round trip.
    service_time: Option<Duration>,
}

impl TurnState {
    fn get_turn_duration(&self) -> Duration {
        let service_time = self.service_time.filter(|_| self.round_trip_time >= MIN_OVERLAPPED_ROUND_TRIP);
        service_time.map_or(MAX_TURN_DURATION, |duration| duration.min(MAX_TURN_DURATION))
    }

    fn record_call(&mut self, duration: Duration) {
        let sample = duration.saturating_sub(self.round_trip_time).min(MAX_TURN_DURATION);
        let average = self.service_time.unwrap_or(sample);
        self.service_time = Some((average * (SMOOTHING_DIVISOR - 1) + sample) / SMOOTHING_DIVISOR);
    }
}

/// Drop it when the call returns.
pub struct Turn<'a> {
    turns: &'a SendTurns,
    start_time: Instant,
}

impl SendTurns {
    pub fn set_round_trip_time(&self, round_trip_time: Duration) {
        self.state.lock().round_trip_time = round_trip_time;
    }

    /// Waits until the previous turn has ended. Returns `None` immediately if there is no command to send.
    pub fn acquire_turn(&self, command_count: usize) -> Option<Turn<'_>> {
        if command_count == 0 {
            return None;
        }
        let mut state = self.state.lock();
        while let Some(end_time) = state.start_time.map(|start_time| start_time + state.get_turn_duration())
            && Instant::now() < end_time
        {
            self.turn_ended.wait_until(&mut state, end_time);
        }
        let start_time = *state.start_time.insert(Instant::now());
        Some(Turn { turns: self, start_time })
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut state = self.turns.state.lock();
        state.record_call(self.start_time.elapsed());
        state.start_time.take_if(|start_time| *start_time == self.start_time);
        self.turns.turn_ended.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compute_turn_duration(round_trip_time: Duration, call_duration: Duration) -> Duration {
        let mut state = TurnState { round_trip_time, ..TurnState::default() };
        assert_eq!(state.get_turn_duration(), MAX_TURN_DURATION);
        (0..10).for_each(|_| state.record_call(call_duration));
        state.get_turn_duration()
    }

    #[test]
    fn turn_excludes_round_trip_only_on_distant_server() {
        let from_millis = Duration::from_millis;
        assert_eq!(compute_turn_duration(from_millis(20), from_millis(23)), from_millis(3));
        assert_eq!(compute_turn_duration(Duration::from_micros(100), from_millis(3)), MAX_TURN_DURATION);
    }
}
