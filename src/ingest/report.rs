//! The result of an ingest, with its notes and warnings.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::Serialize;

use super::commit::CommitSummary;
use super::staging::StagedScan;
use super::statistics::{ScanStatistics, UnreadFile};
use crate::common::time::Timestamp;
use crate::config::Job;
use crate::count::spill::RunsByPeriod;

const MAX_REPORTED_FILES: usize = 10;

#[derive(Debug, Default, Serialize)]
pub struct IngestReport {
    #[serde(flatten)]
    pub statistics: ScanStatistics,
    pub files_refused: u64,
    /// The number of events that `retain` deleted, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expired: Option<u64>,
    /// By cache name, the number of new hits.
    pub matched: BTreeMap<String, u64>,
    pub newest_event: Option<DateTime<Utc>>,
    pub notes: Vec<String>,
    #[serde(rename = "attention")]
    pub warnings: Vec<String>,
}

impl IngestReport {
    pub(super) fn new(job: &Job, staged: StagedScan, summary: CommitSummary) -> Self {
        let mut statistics = staged.statistics;
        statistics.subtract_replaced_lines();
        let newest_event = summary.newest_event_time.map(Timestamp::to_datetime);

        let mut notes = summary.notes;
        if statistics.duplicates > 0 {
            notes.push(format!("skipped {} lines that another log supplied", statistics.duplicates));
        }
        for name in &statistics.truncated_files {
            notes.push(format!("{name} ends early; the rest is read when the file is complete"));
        }
        notes.extend(staged.unnamed_parameters.format_notes(job));
        let mut warnings: Vec<_> =
            statistics.unread_files.iter().take(MAX_REPORTED_FILES).map(UnreadFile::to_string).collect();
        warnings.extend(check_rejected_share(job, &statistics));
        warnings.extend(check_event_age(job, newest_event));
        Self {
            files_refused: statistics.unread_files.len() as u64,
            statistics,
            expired: summary.expired_event_count,
            matched: sum_hits_by_cache(job, &staged.runs),
            newest_event,
            notes,
            warnings,
        }
    }
}

fn check_rejected_share(job: &Job, statistics: &ScanStatistics) -> Option<String> {
    let rejected_count = statistics.rejected;
    let record_count = statistics.events + rejected_count;
    (rejected_count as f64 > job.logs.max_rejected_fraction * record_count as f64).then(|| {
        format!(
            "{rejected_count} of {record_count} lines were rejected: \
             correct the format and run `preheat ingest --reread`, or raise `max_rejected`"
        )
    })
}

fn check_event_age(job: &Job, newest_event: Option<DateTime<Utc>>) -> Option<String> {
    let Some(newest_event) = newest_event else {
        return (!job.logs.paths.is_empty()).then(|| "the logs contain no event yet".into());
    };
    let max_age = job.get_max_event_age()?;
    let age = (Utc::now() - newest_event).to_std().ok()?;
    (age > max_age).then(|| {
        format!(
            "the newest event is from {}, over {} ago: have the logs stopped arriving? (`max_age` under [logs])",
            newest_event.format("%F %T UTC"),
            humantime::format_duration(max_age)
        )
    })
}

fn sum_hits_by_cache(job: &Job, runs: &RunsByPeriod) -> BTreeMap<String, u64> {
    let counted_caches = job.caches.iter().filter(|cache| cache.uses_log_ids());
    let mut hits_by_cache: BTreeMap<_, _> = counted_caches.map(|cache| (cache.name.clone(), 0)).collect();
    for (cache_period, period_runs) in runs {
        let cache_name = job.caches[cache_period.cache_index].name.clone();
        *hits_by_cache.entry(cache_name).or_default() += period_runs.iter().map(|run| run.hit_count).sum::<u64>();
    }
    hits_by_cache
}
