//! The lock that allows one load at a time for each job name.

mod holder;
mod lease;
mod maintenance;

use std::ops::Range;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use parking_lot::{Condvar, Mutex};

use crate::common::error::build_error;
use crate::common::retry::RetryPolicy;
use crate::common::stop_flag::StopFlag;
use crate::config::Job;
use lease::{Lease, Vote, is_other_job};

/// After this many attempts, votes that are split between runs count as a held lock.
const MAX_SPLIT_VOTE_ATTEMPTS: u32 = 20;
/// The interval is random, so that competing runs do not split the votes again.
const POLL_INTERVAL_MS: Range<u64> = 20..200;
const FAILED_RENEWAL_INTERVAL: Duration = Duration::from_millis(100);

/// Dropping it releases the lock.
pub struct Lock {
    state: Arc<LeaseState>,
    renewal_thread: Option<RenewalThread>,
}

struct LeaseState {
    /// `None` once the lease is lost.
    expiry_time: Mutex<Option<Instant>>,
    renewal_finished: Condvar,
}

struct RenewalThread {
    /// Dropping it stops the thread.
    stop_sender: Sender<()>,
    handle: JoinHandle<()>,
}

enum Acquisition {
    Acquired {
        expiry_time: Instant,
    },
    /// `holder` is the run with the most votes.
    Contended {
        holder: String,
        vote_count: usize,
    },
}

impl Lock {
    /// While another run holds the lock, polls for as long as `should_wait` returns true.
    pub fn acquire_lock(job: &Job, should_wait: impl Fn() -> bool) -> Result<Lock> {
        let mut lease = Lease::from_config(job)?;
        // Redlock already tolerates the failure of a minority, so the failure of a majority is reported immediately.
        let retry_timeout = if lease.get_master_count() == 1 { job.load.retry_timeout } else { Duration::ZERO };
        let retry_policy = RetryPolicy::new(retry_timeout);
        let mut attempt_count = 0;
        loop {
            attempt_count += 1;
            match retry_policy.run_with_retry("lock acquisition", || try_acquire_lease(&mut lease))? {
                Acquisition::Acquired { expiry_time } => {
                    tracing::info!(job = %job.name, attempt_count, "acquired the lock");
                    return Ok(Lock::spawn_renewal_thread(lease, expiry_time, job.load.retry_timeout));
                }
                Acquisition::Contended { holder, vote_count } => {
                    let is_held = lease.is_majority(vote_count) || attempt_count > MAX_SPLIT_VOTE_ATTEMPTS;
                    // Another job's run does not do this job's work, so the two take turns.
                    let waits_for_other_job = is_other_job(job, &holder) && !StopFlag::for_process().is_set();
                    if is_held && !waits_for_other_job && !should_wait() {
                        let name = &job.name;
                        return Err(build_error!(
                            LockHeld,
                            "another run of `{name}` holds the lock: {holder}; `--wait` waits for it"
                        ));
                    }
                    if attempt_count == 1 {
                        tracing::info!(?holder, "waiting for the lock");
                    }
                }
            }
            std::thread::sleep(Duration::from_millis(rand::random_range(POLL_INTERVAL_MS)));
        }
    }

    fn spawn_renewal_thread(mut lease: Lease, expiry_time: Instant, retry_timeout: Duration) -> Lock {
        let state =
            Arc::new(LeaseState { expiry_time: Mutex::new(Some(expiry_time)), renewal_finished: Condvar::new() });
        let (stop_sender, stop_receiver) = crossbeam_channel::bounded(0);
        let thread_state = state.clone();
        let handle = std::thread::spawn(move || {
            renew_until_stopped(&mut lease, &thread_state, &stop_receiver, retry_timeout);
            lease.release_masters();
        });
        Lock { state, renewal_thread: Some(RenewalThread { stop_sender, handle }) }
    }

    /// Past the lease's expiry time, blocks until the lease is either renewed or lost.
    pub fn is_held(&self) -> bool {
        let mut expiry_time = self.state.expiry_time.lock();
        while expiry_time.is_some_and(|time| time <= Instant::now()) {
            self.state.renewal_finished.wait(&mut expiry_time);
        }
        expiry_time.is_some()
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some(RenewalThread { stop_sender, handle }) = self.renewal_thread.take() {
            drop(stop_sender);
            // Resuming the thread's panic could abort the process, if this drop is part of an unwind.
            let _ = handle.join();
        }
    }
}

/// Claims the lease once. The error has the kind of the first master's error.
fn try_acquire_lease(lease: &mut Lease) -> Result<Acquisition> {
    let result = lease.collect_votes();
    if let Some(expiry_time) = result.expiry_time {
        return Ok(Acquisition::Acquired { expiry_time });
    }
    lease.release_masters();

    let mut holders = Vec::new();
    let mut errors = Vec::new();
    for vote in result.votes {
        match vote {
            Vote::HeldByOther(holder) => holders.push(holder),
            Vote::Failed(error) => errors.push(error),
            Vote::Granted | Vote::Expired | Vote::OutOfMemory => {}
        }
    }
    let failure_count = errors.len();
    let count_votes = |holder: &String| holders.iter().filter(|&other| other == holder).count();
    if !lease.prevents_majority(failure_count)
        && let Some(holder) = holders.iter().max_by_key(|holder| count_votes(holder))
    {
        return Ok(Acquisition::Contended { holder: holder.clone(), vote_count: count_votes(holder) });
    }
    let build_timeout_error = || build_error!(Transient, "`redis.lease` elapsed before the replies arrived");
    let cause = errors.into_iter().next().unwrap_or_else(build_timeout_error);
    let master_count = lease.get_master_count();
    Err(cause.context(format!("cannot acquire the lock: {failure_count} of {master_count} masters failed")))
}

/// Returns when the sender of `stop_receiver` is dropped, or when the lease is lost: too many masters refuse it, or
/// no renewal has succeeded within `retry_timeout` of its expiry.
fn renew_until_stopped(lease: &mut Lease, state: &LeaseState, stop_receiver: &Receiver<()>, retry_timeout: Duration) {
    let mut interval = lease.get_renewal_interval();
    while stop_receiver.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
        let result = lease.collect_votes();
        let refusal_count =
            result.votes.iter().filter(|vote| matches!(vote, Vote::HeldByOther(_) | Vote::Expired)).count();
        let is_refused = lease.prevents_majority(refusal_count);
        let previous_expiry_time = *state.expiry_time.lock();
        let expiry_time = result.expiry_time.or(previous_expiry_time);
        let expiry_time = expiry_time.filter(|&time| !is_refused && Instant::now() <= time + retry_timeout);
        *state.expiry_time.lock() = expiry_time;
        state.renewal_finished.notify_all();

        if expiry_time.is_none() {
            tracing::info!(refusal_count, "lost the lock");
            return;
        }
        if result.expiry_time.is_some() {
            tracing::debug!("renewed the lock");
            interval = lease.get_renewal_interval();
        } else {
            tracing::info!(refusal_count, delay = ?FAILED_RENEWAL_INTERVAL, "cannot renew the lock, retrying");
            interval = FAILED_RENEWAL_INTERVAL;
        }
    }
}
