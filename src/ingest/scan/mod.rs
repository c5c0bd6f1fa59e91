//! Matches files with checkpoints, reads their new lines on all cores, and passes each event to a consumer.

mod reading;
mod sequencing;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io;

use anyhow::Result;
use parking_lot::Mutex;
use rayon::prelude::*;

use super::checkpoints::CheckpointIndex;
use super::fingerprint::{Comparison, ContentFingerprint, Head, compare_with_checkpoint, is_prefix_of};
use super::input::Input;
use super::statistics::{ScanStatistics, UnreadFile};
use super::stream::LogStream;
use crate::common::event::Event;
use crate::common::progress::Progress;
use crate::parse::FormatDetector;
use crate::store::sequences::SequenceWriter;
use crate::store::{LogCheckpoint, SourceId};
pub use sequencing::{FileRead, OverlapPlan, ReadKind};

/// Receives one thread's events.
pub trait Consumer: Send {
    fn consume_event(&mut self, event: &Event, origin: EventOrigin);
    /// Called after each block.
    fn flush_if_full(&mut self) -> Result<()>;
}

#[derive(Clone, Copy)]
pub struct EventOrigin {
    pub source_id: SourceId,
    /// Whether the line has no newline yet, so that a later scan may replace the event.
    pub is_partial_line: bool,
}

/// The logs that are read again from their start, replacing their events.
#[derive(Debug, Default, Clone, PartialEq)]
pub enum RereadScope {
    #[default]
    None,
    Sources(BTreeSet<SourceId>),
    All,
}

impl RereadScope {
    fn includes_checkpoint(&self, checkpoint: &LogCheckpoint) -> bool {
        match self {
            RereadScope::None => false,
            RereadScope::Sources(ids) => {
                ids.contains(&checkpoint.source_id)
                    || checkpoint.partial_line.is_some_and(|line| ids.contains(&line.source_id))
            }
            RereadScope::All => true,
        }
    }
}

#[derive(Clone, Copy)]
pub struct OverlapTracking<'a> {
    pub plan: &'a OverlapPlan,
    pub writer: &'a SequenceWriter<'a>,
}

pub struct LogScanner<'a, C> {
    formats: &'a FormatDetector<'a>,
    progress: &'a dyn Progress,
    pub reread: RereadScope,
    /// If set, the scan records each event's hash, and omits the duplicates in the plan.
    pub overlap_tracking: Option<OverlapTracking<'a>>,
    checkpoints: Mutex<CheckpointIndex>,
    statistics: Mutex<ScanStatistics>,
    /// By rayon thread index.
    workers: Vec<Mutex<Worker<C>>>,
}

struct Worker<C> {
    consumer: C,
    block_buffer: Vec<u8>,
}

pub struct ScanResult {
    pub statistics: ScanStatistics,
    pub checkpoints: CheckpointIndex,
}

enum ScanError {
    /// No event of the file was consumed.
    Unreadable(String),
    /// Events of the file may have been consumed, and may be invalid.
    Corrupt(io::Error),
    Consumer(anyhow::Error),
}

impl From<io::Error> for ScanError {
    fn from(error: io::Error) -> ScanError {
        ScanError::Unreadable(format!("cannot be read: {error}"))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ScanPass {
    First,
    Retry,
}

enum FileOutcome {
    Done,
    /// A file with the same head is being read, or the file that this one may be a copy of has not been scanned.
    Deferred,
}

struct LogFile<'i> {
    input: &'i Input,
    stream: LogStream,
    head: Head,
    digest: Option<u64>,
    /// See [`FileRead::longer_source_ids`].
    longer_source_ids: Vec<SourceId>,
}

/// Where reading starts, and what happens to the checkpoint that the file matched.
enum ReadMode<'c> {
    /// Read from the start, as a new source.
    New,
    /// Read from the start, as a new source that replaces the checkpoint's.
    Replace(&'c LogCheckpoint),
    /// Read from the checkpoint.
    Resume(&'c LogCheckpoint, ContentFingerprint),
}

enum CheckpointMatch<'c> {
    NeedsReading(ReadMode<'c>),
    Unchanged(&'c LogCheckpoint),
    Undecided,
}

impl<'a, C: Consumer> LogScanner<'a, C> {
    pub fn new(
        formats: &'a FormatDetector<'a>,
        checkpoints: &[LogCheckpoint],
        progress: &'a dyn Progress,
        create_consumer: impl Fn() -> C,
    ) -> Self {
        let create_worker = |_| Mutex::new(Worker { consumer: create_consumer(), block_buffer: Vec::new() });
        Self {
            formats,
            progress,
            reread: RereadScope::None,
            overlap_tracking: None,
            checkpoints: Mutex::new(CheckpointIndex::new(checkpoints)),
            statistics: Mutex::default(),
            workers: (0..rayon::current_num_threads()).map(create_worker).collect(),
        }
    }

    pub fn get_consumers(&mut self) -> Vec<&mut C> {
        self.workers.iter_mut().map(|worker| &mut worker.get_mut().consumer).collect()
    }

    pub fn into_result(self) -> ScanResult {
        ScanResult { statistics: self.statistics.into_inner(), checkpoints: self.checkpoints.into_inner() }
    }

    /// Returns only a consumer's error. An input's error is recorded in the statistics.
    pub fn scan_inputs(&self, inputs: &[Input]) -> Result<()> {
        let mut pending_inputs: Vec<&Input> = inputs.iter().collect();
        let mut pass = ScanPass::First;
        while !pending_inputs.is_empty() {
            let deferred_inputs = Mutex::new(Vec::new());
            pending_inputs.into_iter().par_bridge().try_for_each(|input| {
                match self.scan_file(input, pass) {
                    Ok(FileOutcome::Done) => {}
                    Ok(FileOutcome::Deferred) => deferred_inputs.lock().push(input),
                    Err(error) => self.record_error(input, error)?,
                }
                anyhow::Ok(())
            })?;
            pending_inputs = deferred_inputs.into_inner();
            pending_inputs.sort_by_key(|input| Reverse(input.size));
            pass = ScanPass::Retry;
        }
        Ok(())
    }

    fn record_error(&self, input: &Input, error: ScanError) -> Result<()> {
        let name = input.name.clone();
        let mut statistics = self.statistics.lock();
        match error {
            ScanError::Unreadable(reason) => statistics.unread_files.push(UnreadFile { name, reason }),
            ScanError::Corrupt(error) => {
                let is_transfer_error = error.kind() == io::ErrorKind::ConnectionAborted;
                let cause = if is_transfer_error { "the download failed" } else { "is corrupt" };
                statistics.corrupt_files.push(UnreadFile { name, reason: format!("{cause}: {error}") });
            }
            ScanError::Consumer(error) => return Err(error),
        }
        Ok(())
    }

    fn scan_file(&self, input: &Input, pass: ScanPass) -> Result<FileOutcome, ScanError> {
        let Some(open_input) = input.open()? else { return Ok(FileOutcome::Done) };
        let digest = open_input.compute_digest()?;
        if self.reread == RereadScope::None
            && let Some(digest) = digest
            && self.checkpoints.lock().match_file_digest(digest, input)
        {
            self.record_unchanged_file(input);
            return Ok(FileOutcome::Done);
        }
        let stream = LogStream::new(open_input)?;
        let head = Head::from_sample(&stream.sample);
        let mut sample_fingerprint = ContentFingerprint::default();
        sample_fingerprint.append_bytes(&stream.sample);
        let window_hashes = sample_fingerprint.window_hashes;
        let Some(head_lock) = self.checkpoints.lock().try_lock_heads(&stream.sample, head, window_hashes) else {
            return Ok(FileOutcome::Deferred);
        };
        let file = LogFile { input, stream, head, digest, longer_source_ids: Vec::new() };
        let result = self.scan_locked_file(file, &head_lock.candidates, pass);
        self.checkpoints.lock().unlock_heads(head_lock);
        result
    }

    fn scan_locked_file(
        &self,
        mut file: LogFile,
        candidates: &[LogCheckpoint],
        pass: ScanPass,
    ) -> Result<FileOutcome, ScanError> {
        match self.match_checkpoint(&mut file, candidates, pass)? {
            CheckpointMatch::Undecided => return Ok(FileOutcome::Deferred),
            CheckpointMatch::NeedsReading(mode) => self.read_new_lines(file, mode)?,
            CheckpointMatch::Unchanged(checkpoint) => {
                let mut updated = checkpoint.clone();
                if let Some(digest) = file.digest
                    && !file.stream.is_truncated
                    && !updated.file_digests.contains(&digest)
                {
                    updated.file_digests.push(digest);
                }
                self.checkpoints.lock().replace_checkpoint(Some(checkpoint), updated);
                self.record_unchanged_file(file.input);
            }
        }
        Ok(FileOutcome::Done)
    }

    fn match_checkpoint<'c>(
        &self,
        file: &mut LogFile,
        candidates: &'c [LogCheckpoint],
        pass: ScanPass,
    ) -> io::Result<CheckpointMatch<'c>> {
        for checkpoint in candidates {
            match compare_with_checkpoint(&mut file.stream, checkpoint)? {
                Comparison::Different => {}
                // `is_partial_copy` needs the complete file, which the first pass may not have reached.
                Comparison::Shorter if pass == ScanPass::First => return Ok(CheckpointMatch::Undecided),
                Comparison::Shorter => {
                    if self.is_partial_copy(file, checkpoint)? {
                        return Ok(CheckpointMatch::Unchanged(checkpoint));
                    }
                }
                Comparison::Contains(fingerprint) => {
                    if self.reread.includes_checkpoint(checkpoint)
                        && !self.checkpoints.lock().created_ids.contains(&checkpoint.source_id)
                    {
                        return Ok(CheckpointMatch::NeedsReading(ReadMode::Replace(checkpoint)));
                    }
                    self.checkpoints.lock().complete_inputs.insert(checkpoint.source_id, file.input.clone());
                    if file.stream.has_more()? {
                        return Ok(CheckpointMatch::NeedsReading(ReadMode::Resume(checkpoint, fingerprint)));
                    }
                    return Ok(CheckpointMatch::Unchanged(checkpoint));
                }
            }
        }
        Ok(CheckpointMatch::NeedsReading(ReadMode::New))
    }

    /// Whether `file` is a prefix of the checkpoint's log. If no input has the complete log, the events' hashes decide
    /// in a later scan. Without those, it is assumed.
    fn is_partial_copy(&self, file: &mut LogFile, checkpoint: &LogCheckpoint) -> io::Result<bool> {
        let complete_input = self.checkpoints.lock().complete_inputs.get(&checkpoint.source_id).cloned();
        let Some(complete_input) = complete_input else {
            file.longer_source_ids.push(checkpoint.source_id);
            let is_known_copy = |tracking: OverlapTracking| tracking.plan.copy_names.contains(&file.input.name);
            return Ok(!checkpoint.is_fully_hashed || self.overlap_tracking.is_none_or(is_known_copy));
        };
        let Some(open_input) = complete_input.open()? else { return Ok(true) };
        let mut complete_stream = LogStream::new(open_input)?;
        match compare_with_checkpoint(&mut complete_stream, checkpoint)? {
            Comparison::Contains(_) => is_prefix_of(&mut file.stream, &mut complete_stream),
            // A rotation has given its name to another file.
            Comparison::Shorter | Comparison::Different => Ok(true),
        }
    }

    fn record_unchanged_file(&self, input: &Input) {
        tracing::debug!(file = input.name, "no new lines");
        self.progress.add_progress(input.size);
        self.statistics.lock().files_unchanged += 1;
    }
}
