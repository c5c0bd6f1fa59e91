//! Scans logs into staged event files and sorted runs of counts, without changing the manifest.

use anyhow::Result;
use rayon::prelude::*;

use super::IngestOptions;
use super::checkpoints::CheckpointIndex;
use super::input::Input;
use super::scan::{Consumer, EventOrigin, LogScanner, OverlapPlan, OverlapTracking, ScanResult};
use super::statistics::ScanStatistics;
use crate::common::event::Event;
use crate::common::progress::Progress;
use crate::config::Job;
use crate::count::aggregator::CountAggregator;
use crate::count::spill::{RunsByPeriod, SpillFile};
use crate::parse::FormatDetector;
use crate::route::{PathMasker, RouteOutcome, Router, StoredFieldFilter, UnnamedParameters};
use crate::store::events::{EventFileSet, EventWriter};
use crate::store::sequences::{SequenceFile, SequenceWriter};
use crate::store::{EventFile, Manifest, Store};

/// The uncommitted output of a scan.
#[derive(Default)]
pub struct StagedScan {
    pub statistics: ScanStatistics,
    pub checkpoints: CheckpointIndex,
    pub event_files: Vec<EventFile>,
    pub sequence_files: Vec<SequenceFile>,
    pub runs: RunsByPeriod,
    pub unnamed_parameters: UnnamedParameters,
}

struct StoreConsumer<'a> {
    job: &'a Job,
    field_filter: &'a StoredFieldFilter,
    router: Router<'a>,
    path_masker: PathMasker<'a>,
    aggregator: CountAggregator<'a>,
    event_writer: EventWriter<'a>,
    /// Partial lines have separate files, so that replacing one rewrites few events.
    partial_line_writer: EventWriter<'a>,
    query_buffer: Vec<u8>,
    unnamed_parameters: UnnamedParameters,
}

impl Consumer for StoreConsumer<'_> {
    #[inline(always)]
    fn consume_event(&mut self, event: &Event, origin: EventOrigin) {
        let mut outcome = RouteOutcome::Unmatched;
        self.router.route_event(event, |cache_index, id| {
            outcome = RouteOutcome::Matched;
            self.aggregator.add_hit(cache_index, event.timestamp, id);
            if !event.query.is_empty() && self.job.caches[cache_index].replay.is_some() {
                self.unnamed_parameters.add_request(cache_index, &event.query, id);
            }
        });
        let masked_event = self.path_masker.mask_event(event, outcome);
        let event = masked_event.as_deref().unwrap_or(event);
        let writer = if origin.is_partial_line { &mut self.partial_line_writer } else { &mut self.event_writer };
        writer.push(event, self.field_filter.filter_query(&event.query, &mut self.query_buffer), origin.source_id);
    }

    fn flush_if_full(&mut self) -> Result<()> {
        self.aggregator.flush_if_full()?;
        self.event_writer.flush_if_full()
    }
}

impl StoreConsumer<'_> {
    fn flush(&mut self) -> Result<()> {
        self.aggregator.flush()?;
        self.event_writer.flush()?;
        self.partial_line_writer.flush()
    }
}

/// Stages the lines of `inputs` that the checkpoints in `manifest` do not cover.
pub fn stage_new_lines(
    job: &Job,
    store: &Store,
    manifest: &Manifest,
    inputs: &[Input],
    options: &IngestOptions,
    overlap_plan: &OverlapPlan,
    progress: &dyn Progress,
) -> Result<StagedScan> {
    let formats = FormatDetector::new(job)?;
    let sequence_writer = SequenceWriter::new(store);
    let field_filter = StoredFieldFilter::new(job);
    let spill = SpillFile::new(store)?;
    let event_file_set = EventFileSet::new(store, &job.extra_fields, &field_filter.names);
    let partial_line_file_set = EventFileSet::new(store, &job.extra_fields, &field_filter.names);
    let mut scanner = LogScanner::new(&formats, &manifest.checkpoints, progress, || StoreConsumer {
        job,
        field_filter: &field_filter,
        router: Router::new(job),
        path_masker: PathMasker::new(job),
        aggregator: CountAggregator::new(&spill, job.get_calendar()),
        event_writer: event_file_set.create_writer(),
        partial_line_writer: partial_line_file_set.create_writer(),
        query_buffer: Vec::new(),
        unnamed_parameters: UnnamedParameters::default(),
    });
    scanner.reread = options.reread.clone();
    scanner.overlap_tracking = Some(OverlapTracking { plan: overlap_plan, writer: &sequence_writer });
    scanner.scan_inputs(inputs)?;
    scanner.get_consumers().into_par_iter().try_for_each(StoreConsumer::flush)?;
    let mut unnamed_parameters = UnnamedParameters::default();
    for consumer in scanner.get_consumers() {
        unnamed_parameters.merge_from(&consumer.unnamed_parameters);
    }

    let ScanResult { statistics, checkpoints } = scanner.into_result();
    let mut event_files = event_file_set.finish()?;
    event_files.extend(partial_line_file_set.finish()?);
    Ok(StagedScan {
        statistics,
        checkpoints,
        event_files,
        sequence_files: sequence_writer.finish()?,
        runs: spill.list_runs(),
        unnamed_parameters,
    })
}
