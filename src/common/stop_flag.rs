//! Cooperative cancellation, by SIGTERM or SIGINT.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::error::build_error;

/// A signal handler cannot notify a condition variable, so waits poll the flag.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

static PROCESS_FLAG: LazyLock<StopFlag> = LazyLock::new(StopFlag::default);

/// Clones share one flag. The default is a new flag that no signal sets.
#[derive(Debug, Clone, Default)]
pub struct StopFlag(Arc<AtomicBool>);

impl StopFlag {
    /// Returns the flag that signals set, once [`StopFlag::install_signal_handlers`] has run.
    pub fn for_process() -> StopFlag {
        PROCESS_FLAG.clone()
    }

    /// Makes the first SIGTERM or SIGINT set the process's flag, and the second terminate the process.
    pub fn install_signal_handlers() -> Result<StopFlag> {
        static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
        let flag = StopFlag::for_process();
        // With a second pair of handlers, the first signal would terminate the process.
        if IS_INSTALLED.swap(true, Ordering::Relaxed) {
            return Ok(flag);
        }
        for signal in [SIGTERM, SIGINT] {
            signal_hook::flag::register_conditional_default(signal, flag.0.clone())?;
            signal_hook::flag::register(signal, flag.0.clone())?;
        }
        Ok(flag)
    }

    pub fn set(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// Sleeps for `duration`, or fails with `ErrorKind::Interrupted` when the flag is set before it has elapsed.
    pub fn sleep(&self, duration: Duration) -> Result<()> {
        let deadline = Instant::now() + duration;
        loop {
            let remaining = deadline.saturating_duration_since(Instant::now());
            if remaining.is_zero() {
                return Ok(());
            }
            if self.is_set() {
                return Err(build_error!(Interrupted, "interrupted by a signal"));
            }
            std::thread::sleep(remaining.min(POLL_INTERVAL));
        }
    }
}
