//! The most requested paths or patterns in logs, and their skew. The counts go to a temporary store.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use rayon::prelude::*;
use serde::Serialize;

use crate::common::event::Event;
use crate::common::progress::Progress;
use crate::common::secret_mask::mask_path;
use crate::config::{CutoffRule, Job};
use crate::count::aggregator::CountAggregator;
use crate::count::spill::{self, SpillFile};
use crate::ingest::input::GlobMatches;
use crate::ingest::scan::{Consumer, EventOrigin, LogScanner};
use crate::ingest::statistics::{ScanStatistics, UnreadFile};
use crate::parse::FormatDetector;
use crate::rank::hot_set::for_each_hot_id;
use crate::rank::threshold::compute_skew;
use crate::route::PathSyntax;
use crate::route::id::MAX_VALUE_BYTES;
use crate::route::patterns;
use crate::store::counts::{self, Count, CountCursor};
use crate::store::{CountFile, Skew, Store};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Grouping {
    ByValue,
    ByPattern,
}

#[derive(Debug, Serialize)]
pub struct TopReport {
    #[serde(flatten)]
    pub statistics: ScanStatistics,
    pub periods: Vec<PeriodSummary>,
    #[serde(rename = "attention")]
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct PeriodSummary {
    pub period: String,
    #[serde(flatten)]
    pub skew: Skew,
    pub top: Vec<TopEntry>,
}

#[derive(Debug, Serialize)]
pub struct TopEntry {
    pub id: String,
    pub hits: u64,
    pub share: f64,
}

struct CountConsumer<'a> {
    aggregator: CountAggregator<'a>,
    grouping: Grouping,
    masks_secrets: bool,
    pattern_buffer: Vec<u8>,
}

impl Consumer for CountConsumer<'_> {
    #[inline]
    fn consume_event(&mut self, event: &Event, _: EventOrigin) {
        let text = event.fields.first().unwrap_or(&event.path);
        // In a MONITOR log, `path` is a command's keys, separated by spaces.
        let is_key_list = event.fields.is_empty() && !text.starts_with(b"/");
        let ids = if is_key_list { PathSyntax::KeyList } else { PathSyntax::Url }.split_path(text);
        for mut id in ids.filter(|id| (1..=MAX_VALUE_BYTES).contains(&id.len())) {
            if self.grouping == Grouping::ByPattern {
                self.pattern_buffer.clear();
                patterns::append_typed_path(id, &mut self.pattern_buffer);
                id = &self.pattern_buffer;
            }
            let id = if self.masks_secrets { mask_path(id) } else { id.into() };
            self.aggregator.add_hit(0, event.timestamp, &id);
        }
    }

    fn flush_if_full(&mut self) -> Result<()> {
        self.aggregator.flush_if_full()
    }
}

/// Counts the values of the job's first stored field or, if it has none, the paths.
pub fn find_top_ids(job: &Job, grouping: Grouping, limit: usize, progress: &dyn Progress) -> Result<TopReport> {
    let GlobMatches { inputs, mut warnings } = crate::ingest::discover_inputs(job, &Default::default())?;
    let temp_directory = tempfile::tempdir()?;
    let store = Store::create(&temp_directory.path().join("store").to_string_lossy())?;
    let formats = FormatDetector::new(job)?;
    let spill = SpillFile::new(&store)?;

    progress.start_stage("top", inputs.iter().map(|input| input.size).sum());
    tracing::info!(file_count = inputs.len(), ?grouping, "counting requests");
    let mut scan = LogScanner::new(&formats, &[], progress, || CountConsumer {
        aggregator: CountAggregator::new(&spill, job.get_calendar()),
        grouping,
        masks_secrets: job.extra_fields.is_empty() && !job.logs.keeps_whole_paths(),
        pattern_buffer: Vec::new(),
    });
    scan.scan_inputs(&inputs)?;
    scan.get_consumers().into_par_iter().try_for_each(|consumer| consumer.aggregator.flush())?;
    let statistics = scan.into_result().statistics;
    warnings.extend(check_unread_files(&statistics)?);

    let runs_by_period = spill.list_runs();
    if runs_by_period.is_empty() && statistics.events > 0 {
        bail!("the events have no path, or lack the field given in --field: set --field to the column to count");
    }
    let files = runs_by_period.par_iter().map(|(cache_period, runs)| {
        let counts = spill::merge_runs(&store, "", cache_period.period_start, runs, &[])?;
        if grouping == Grouping::ByPattern { sum_by_pattern(&store, counts) } else { Ok(counts) }
    });
    let files: Vec<CountFile> = files.collect::<Result<_>>()?;
    let periods = files.iter().map(|counts| summarize_period(job, &store, counts, limit)).collect::<Result<_>>()?;
    Ok(TopReport { statistics, periods, warnings })
}

/// Returns a warning for each rejected file. Fails if a file is corrupt, or if every file was rejected.
fn check_unread_files(statistics: &ScanStatistics) -> Result<Vec<String>> {
    let format_message = |file: &UnreadFile| format!("{} was not read: {}", file.name, file.reason);
    let fatal_rejection = statistics.unread_files.first().filter(|_| statistics.files_read == 0);
    if let Some(failure) = statistics.corrupt_files.first().or(fatal_rejection) {
        bail!(format_message(failure));
    }
    Ok(statistics.unread_files.iter().map(format_message).collect())
}

fn summarize_period(job: &Job, store: &Store, counts: &CountFile, limit: usize) -> Result<PeriodSummary> {
    let mut entries = Vec::new();
    for_each_hot_id(store, counts, CutoffRule::Top(limit as u64), |id, hits| {
        entries.push(TopEntry { id: id.into(), hits, share: hits as f64 / counts.hits as f64 });
    })?;
    let skew = compute_skew(store, counts, job.rank.cutoff_rule)?;
    Ok(PeriodSummary { period: job.get_calendar().format_period(counts.period), skew, top: entries })
}

/// Returns a count file whose ids are the patterns of the paths in `path_counts`.
fn sum_by_pattern(store: &Store, path_counts: CountFile) -> Result<CountFile> {
    let mut reader = counts::CountReader::new(store, &path_counts.file)?;
    let mut paths = Vec::new();
    let mut path_hits = Vec::new();
    while reader.advance()? {
        paths.push(String::from_utf8_lossy(reader.id()).into_owned());
        path_hits.push(reader.count().hits);
    }
    let path_patterns = patterns::infer_patterns(&paths.iter().map(String::as_str).collect::<Vec<_>>());
    let mut hits_by_pattern = BTreeMap::<String, i64>::new();
    for (pattern, hits) in path_patterns.into_iter().zip(path_hits) {
        *hits_by_pattern.entry(pattern).or_default() += hits;
    }
    let mut writer = counts::CountWriter::new(store)?;
    for (pattern, hits) in hits_by_pattern {
        writer.push(pattern.as_bytes(), Count { hits, recency: 0 })?;
    }
    Ok(CountFile { file: writer.finish()?, ..path_counts })
}
