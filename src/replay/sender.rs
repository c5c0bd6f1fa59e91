//! Sends one application's requests, on `concurrency` threads that share a [`Pacer`].

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::application::Application;
use super::pacer::{FAILURE_WINDOW_SIZE, MAX_FAILURE_COUNT, Pacer};
use super::response::{ResponseSummary, send_request};
use super::selection::Request;
use super::verification::{self, ResponsePair, Verification};
use super::{ReplayLock, ReplayOutcome, ReplayReport};
use crate::common::parallel::join_thread;
use crate::common::progress::Progress;
use crate::common::stop_flag::StopFlag;

/// The number of times that a request is sent while the server answers with 429 or `Retry-After`.
const MAX_ATTEMPT_COUNT: usize = 3;
/// A longer `Retry-After` stops the replay.
const MAX_RETRY_DELAY: Duration = Duration::from_mins(5);
/// A waiting thread checks this often whether the replay has stopped.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A note reports a longer delay from the default duty cycle.
const MAX_UNREPORTED_DELAY: Duration = Duration::from_secs(10);

pub struct Sender<'a> {
    application: &'a Application<'a>,
    stop_flag: &'a StopFlag,
    lock: Option<&'a ReplayLock>,
    pacer: Mutex<Pacer>,
    /// Why the application must receive no further request.
    abort_reason: OnceLock<String>,
}

struct CompletedRequest<'a> {
    request: &'a Request<'a>,
    response: ResponseSummary,
}

impl<'a> Sender<'a> {
    pub fn new(application: &'a Application, stop_flag: &'a StopFlag, lock: Option<&'a ReplayLock>) -> Sender<'a> {
        let pacer = Pacer::new(application.get_limits(), Instant::now());
        Sender { application, stop_flag, lock, pacer: Mutex::new(pacer), abort_reason: OnceLock::new() }
    }

    /// Sends `requests`, then a sample of them again, and adds the results to `report`.
    pub fn replay_requests(self, requests: &[Request], report: &mut ReplayReport, progress: &dyn Progress) {
        let completed_requests = self.send_concurrently(requests, progress);
        report.add_outcomes(ReplayOutcome::NotReached, requests.len() - completed_requests.len());
        let mut fetched_requests = Vec::new();
        let mut failures = Vec::new();
        for completed in &completed_requests {
            let response = &completed.response;
            report.add_outcomes(response.outcome, 1);
            report.bytes += response.body_bytes;
            if response.outcome == ReplayOutcome::Fetched {
                report.missing_vary_headers.extend(response.missing_vary_headers.iter().cloned());
                fetched_requests.push(completed);
            } else if response.outcome.is_failure() {
                failures.push(response);
            }
        }
        let url = self.application.get_url_prefix();
        if let Some(reason) = self.abort_reason.get() {
            report.error = Some(format!("stopped the replay to {url}: {reason}"));
        } else if let Some(failure) = failures.last() {
            let message = format!("{} requests to {url} failed, the last with {}", failures.len(), failure.description);
            if failures.len() == completed_requests.len() {
                report.error = Some(message);
            } else {
                report.warnings.push(message);
            }
        }
        if let Some(verification) = self.verify_sample(&fetched_requests) {
            verification.add_to_report(report);
        }
        self.report_delays(report);
    }

    fn report_delays(&self, report: &mut ReplayReport) {
        let pacer = self.pacer.lock();
        report.throttled_seconds += pacer.total_delay.as_secs_f64();
        if pacer.duty_cycle_delay > MAX_UNREPORTED_DELAY {
            report.notes.push(format!(
                "the default pacing added {} s to the replay to {}: if it has spare workers, set `replay.rate`",
                pacer.duty_cycle_delay.as_secs(),
                self.application.get_url_prefix()
            ));
        }
    }

    fn send_concurrently<'r>(&self, requests: &'r [Request], progress: &dyn Progress) -> Vec<CompletedRequest<'r>> {
        let queue = Mutex::new(requests.iter());
        // The queue stays locked during the wait, so that requests start in order.
        let take_request = || {
            let mut queue = queue.lock();
            queue.next().filter(|_| self.wait_until_allowed())
        };
        let run_worker = || {
            let mut completed_requests = Vec::new();
            while let Some(request) = take_request() {
                completed_requests.push(CompletedRequest { request, response: self.send_with_retry(request) });
                progress.add_progress(1);
            }
            completed_requests
        };
        let concurrency = self.application.get_limits().concurrency;
        std::thread::scope(|scope| {
            let handles: Vec<_> = (0..concurrency).map(|_| scope.spawn(run_worker)).collect();
            handles.into_iter().flat_map(join_thread).collect()
        })
    }

    fn verify_sample(&self, fetched_requests: &[&CompletedRequest]) -> Option<Verification> {
        let mut pairs = Vec::new();
        for completed in verification::select_sample(fetched_requests).take_while(|_| self.wait_until_allowed()) {
            let second = self.send_with_retry(completed.request);
            if second.outcome == ReplayOutcome::Fetched {
                pairs.push(ResponsePair { first: &completed.response, second });
            }
        }
        Verification::from_pairs(self.application.get_url_prefix(), &pairs)
    }

    /// Waits until the pacer admits a request. Returns false if the replay has stopped.
    fn wait_until_allowed(&self) -> bool {
        while !self.stop_flag.is_set() && self.abort_reason.get().is_none() {
            if self.lock.is_some_and(ReplayLock::is_lost) {
                self.abort_reason.get_or_init(|| "its lease in the store expired, or another process took it".into());
                break;
            }
            let Err(delay) = self.pacer.lock().try_start_request(Instant::now()) else { return true };
            std::thread::sleep(delay.min(POLL_INTERVAL));
        }
        false
    }

    fn send_with_retry(&self, request: &Request) -> ResponseSummary {
        let mut attempt_count = 0;
        loop {
            let response = send_request(request);
            tracing::debug!(outcome = ?response.outcome, latency = ?response.latency, "replayed a request");
            attempt_count += 1;
            self.record_response(&response);
            if response.retry_delay.is_none() || attempt_count == MAX_ATTEMPT_COUNT || !self.wait_until_allowed() {
                return response;
            }
        }
    }

    fn record_response(&self, response: &ResponseSummary) {
        let mut pacer = self.pacer.lock();
        if !response.outcome.is_failure() {
            pacer.record_response(response.latency, Instant::now());
            return;
        }
        pacer.record_failure();
        let description = &response.description;
        match response.retry_delay {
            Some(delay) if delay > MAX_RETRY_DELAY => {
                let seconds = delay.as_secs();
                self.abort_reason.get_or_init(|| format!("it answered with {description} and Retry-After {seconds} s"));
            }
            Some(delay) => pacer.pause_requests(delay, Instant::now()),
            None => {}
        }
        if pacer.has_sustained_failures() {
            self.abort_reason.get_or_init(|| {
                format!(
                    "{MAX_FAILURE_COUNT} of the last {FAILURE_WINDOW_SIZE} requests failed, the last with {description}"
                )
            });
        }
    }
}
