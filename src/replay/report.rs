//! The report of a replay, as `--json` prints it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use strum::{EnumIter, EnumMessage, IntoEnumIterator};

use super::selection::Request;
use super::verification::Verification;

/// The serialized names are JSON members and metric labels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, EnumIter, EnumMessage)]
#[serde(rename_all = "snake_case")]
pub enum ReplayOutcome {
    #[strum(message = "fetched")]
    Fetched,
    #[strum(message = "to request")]
    Listed,
    #[strum(message = "redirected")]
    Redirected,
    #[strum(message = "answered with 4xx")]
    ClientError,
    #[strum(message = "answered with 429")]
    Throttled,
    #[strum(message = "answered with 5xx")]
    ServerError,
    #[strum(message = "with a timeout or connection error")]
    ConnectionError,
    #[strum(message = "over the body limit")]
    TooLarge,
    #[strum(message = "skipped as requested only once")]
    RequestedOnce,
    #[strum(message = "skipped as a possible token or action")]
    Sensitive,
    #[strum(message = "skipped as invalid or outside the routes")]
    Invalid,
    #[strum(message = "the same request as another id's")]
    Duplicate,
    #[strum(message = "not reached")]
    NotReached,
}

impl ReplayOutcome {
    /// Returns the words that follow a URL count in a summary.
    pub fn get_description(self) -> &'static str {
        self.get_message().unwrap_or_default()
    }

    /// Whether the application is failing or overloaded.
    pub(super) fn is_failure(self) -> bool {
        matches!(self, ReplayOutcome::Throttled | ReplayOutcome::ServerError | ReplayOutcome::ConnectionError)
    }
}

/// A URL counts once for each combination of `replay.headers`.
#[derive(Debug, Serialize)]
pub struct ReplayReport {
    pub generation: Option<u64>,
    pub dry_run: bool,
    pub planned: u64,
    /// Has every outcome. The counts sum to `planned`.
    pub outcomes: BTreeMap<ReplayOutcome, u64>,
    /// The size of the response bodies.
    pub bytes: u64,
    #[serde(rename = "slowed_seconds")]
    pub throttled_seconds: f64,
    /// One element for each `replay.url` from which a URL was fetched.
    #[serde(rename = "samples")]
    pub verifications: Vec<Verification>,
    /// The URLs of a dry run, in order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub urls: Vec<String>,
    /// The request headers that responses vary by, and that `replay.headers` omits.
    #[serde(skip)]
    pub(super) missing_vary_headers: BTreeSet<String>,
    pub notes: Vec<String>,
    #[serde(rename = "attention")]
    pub warnings: Vec<String>,
    /// Why the replay failed.
    #[serde(skip)]
    pub error: Option<String>,
}

impl Default for ReplayReport {
    fn default() -> ReplayReport {
        ReplayReport {
            generation: None,
            dry_run: false,
            planned: 0,
            outcomes: ReplayOutcome::iter().map(|outcome| (outcome, 0)).collect(),
            bytes: 0,
            throttled_seconds: 0.0,
            verifications: Vec::new(),
            urls: Vec::new(),
            missing_vary_headers: BTreeSet::new(),
            notes: Vec::new(),
            warnings: Vec::new(),
            error: None,
        }
    }
}

impl ReplayReport {
    pub(super) fn add_outcomes(&mut self, outcome: ReplayOutcome, url_count: usize) {
        self.planned += url_count as u64;
        *self.outcomes.entry(outcome).or_default() += url_count as u64;
    }

    pub(super) fn list_requests(&mut self, requests: &[Request]) {
        self.add_outcomes(ReplayOutcome::Listed, requests.len());
        let mut urls: Vec<_> = requests.iter().map(Request::format_url).collect();
        // The header variants of a URL are adjacent.
        urls.dedup();
        self.urls.extend(urls);
    }

    /// Adds the warnings and notes that follow from the counts.
    pub(super) fn add_diagnostics(&mut self) {
        if self.error.is_some() {
            return;
        }
        let planned_count = self.planned;
        let fetched_count = self.outcomes[&ReplayOutcome::Fetched];
        let remaining_count = self.outcomes[&ReplayOutcome::NotReached];
        let redirected_count = self.outcomes[&ReplayOutcome::Redirected];
        let rejected_count = self.outcomes[&ReplayOutcome::ClientError];
        let skipped_count = self.outcomes[&ReplayOutcome::RequestedOnce] + self.outcomes[&ReplayOutcome::Sensitive];
        if planned_count == 0 {
            self.warnings.push("no URL is planned: `match` must name GET requests answered with 2xx or 304".into());
        }
        if skipped_count > 0 && skipped_count == planned_count {
            self.warnings.push(format!(
                "all {planned_count} planned URLs were skipped under a catch-all route, so nothing is warmed: read a \
                 longer log, or name the pages in `match`, such as \"/blog/{{slug}}\""
            ));
        }
        if remaining_count > 0 {
            self.warnings.push(format!("the replay was stopped with {remaining_count} URLs remaining"));
        }
        if redirected_count + rejected_count > fetched_count {
            self.warnings.push(format!(
                "of {planned_count} URLs, {redirected_count} were redirected and {rejected_count} answered with 4xx: \
                 check `replay.url`, and set the `Host` or `X-Forwarded-Proto` that the application expects in \
                 `replay.headers`"
            ));
        }
        for name in &self.missing_vary_headers {
            self.notes
                .push(format!("responses vary by `{name}`: list the values that clients send in `replay.headers`"));
        }
    }
}
