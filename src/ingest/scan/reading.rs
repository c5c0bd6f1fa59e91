//! Parses one file's new lines in parallel, and advances its checkpoint.

use std::collections::BTreeMap;

use parking_lot::{Mutex, MutexGuard};

use super::sequencing::ChunkRecorder;
use super::{Consumer, EventOrigin, FileRead, LogFile, LogScanner, ReadKind, ReadMode, ScanError, Worker};
use crate::common::event::Event;
use crate::ingest::blocks::{Block, BlockReader};
use crate::ingest::fingerprint::ContentFingerprint;
use crate::ingest::input::Input;
use crate::ingest::statistics::BlockStatistics;
use crate::parse::{BlockPosition, MAX_LINE_BYTES, Parser, RecordSink, RejectionReason, SAMPLE_BYTES};
use crate::store::sequences::SequenceChunk;
use crate::store::{LogCheckpoint, PartialLine, SourceId};

/// Counts a block's records, and forwards its events.
struct BlockSink<'a, C> {
    consumer: &'a mut C,
    origin: EventOrigin,
    statistics: BlockStatistics,
    recorder: Option<ChunkRecorder<'a>>,
}

impl<C: Consumer> RecordSink for BlockSink<'_, C> {
    #[inline(always)]
    fn accept_event(&mut self, event: &Event) {
        self.statistics.newest = self.statistics.newest.max(event.timestamp);
        if let Some(recorder) = &mut self.recorder
            && recorder.record_event(event)
        {
            self.statistics.duplicate_count += 1;
            self.statistics.skipped_count += 1;
            return;
        }
        self.statistics.event_count += 1;
        self.consumer.consume_event(event, self.origin);
    }

    fn reject_line(&mut self, line_index: u64, reason: RejectionReason, line: &[u8]) {
        self.statistics.record_rejection(line_index, reason, line);
    }

    #[inline(always)]
    fn skip_lines(&mut self, line_count: u64) {
        self.statistics.skipped_count += line_count;
    }
}

impl ReadMode<'_> {
    fn get_kind(&self) -> ReadKind {
        match self {
            ReadMode::New => ReadKind::New,
            ReadMode::Replace(_) => ReadKind::Replace,
            ReadMode::Resume(previous, _) if previous.partial_line.is_some() => ReadKind::ResumePartialLine,
            ReadMode::Resume(..) => ReadKind::Resume,
        }
    }
}

/// What the threads that parse one file share.
struct ParseTask<'a> {
    input: &'a Input,
    reader: Mutex<&'a mut BlockReader>,
    parser: &'a Parser,
    origin: EventOrigin,
    /// By block index.
    statistics: Mutex<BTreeMap<usize, BlockStatistics>>,
}

impl<C: Consumer> LogScanner<'_, C> {
    pub(super) fn read_new_lines(&self, file: LogFile, mode: ReadMode) -> Result<(), ScanError> {
        let LogFile { input, stream, head, digest, longer_source_ids } = file;
        let Some(parser) = stream.detect_parser(self.formats).map_err(ScanError::Unreadable)? else {
            self.record_unchanged_file(input);
            return Ok(());
        };
        let (mut checkpoint, fingerprint) = match &mode {
            ReadMode::Resume(checkpoint, fingerprint) => (LogCheckpoint::clone(checkpoint), fingerprint.clone()),
            _ => (
                LogCheckpoint {
                    source_id: SourceId::generate(),
                    is_fully_hashed: self.overlap_tracking.is_some(),
                    ..LogCheckpoint::default()
                },
                ContentFingerprint::default(),
            ),
        };
        tracing::debug!(
            file = input.name,
            format = parser.format_name,
            offset = fingerprint.length,
            "reading new lines"
        );
        let read = FileRead {
            name: input.name.clone(),
            source_id: checkpoint.source_id,
            start_offset: fingerprint.length,
            kind: mode.get_kind(),
            longer_source_ids,
        };
        let first_line_number = checkpoint.line_count + 1;
        let mut reader = BlockReader::new(stream, fingerprint, checkpoint.header.clone());
        let blocks = self.advance_checkpoint(input, &mut reader, &parser, &mut checkpoint)?;
        checkpoint.head_hash = head.hash;
        checkpoint.partial_head_length = head.partial_length;

        let mut statistics = self.statistics.lock();
        statistics.add_file(&input.name, parser.format_name, first_line_number, blocks);
        if read.kind == ReadKind::ResumePartialLine {
            statistics.replaced += 1;
        }
        if checkpoint.partial_line.is_none() && !reader.remainder.trim_ascii().is_empty() {
            statistics.waiting += 1;
        }
        if reader.stream.is_truncated {
            statistics.truncated_files.push(input.name.clone());
        } else {
            checkpoint.file_digests.extend(digest);
        }
        drop(statistics);
        self.record_checkpoint(input, &mode, checkpoint);
        self.checkpoints.lock().reads.push(read);
        Ok(())
    }

    /// Parses the rest of `reader`, and moves `checkpoint` to its end. Returns the blocks' statistics in file order.
    fn advance_checkpoint(
        &self,
        input: &Input,
        reader: &mut BlockReader,
        parser: &Parser,
        checkpoint: &mut LogCheckpoint,
    ) -> Result<Vec<BlockStatistics>, ScanError> {
        let mut blocks = self.parse_blocks(input, reader, parser, checkpoint.source_id)?;
        checkpoint.line_count += blocks.iter().map(|block| block.line_count).sum::<u64>();
        checkpoint.length = reader.fingerprint.length;
        checkpoint.window_hashes = reader.fingerprint.window_hashes.clone();
        checkpoint.header = reader.header.clone();
        checkpoint.partial_line = None;
        let partial_line = PartialLine { source_id: SourceId::generate(), length: reader.remainder.len() as u64 };
        if let Some(block) = self.parse_partial_line(input, reader, parser, partial_line.source_id)? {
            checkpoint.partial_line = Some(partial_line);
            reader.fingerprint.append_bytes(&reader.remainder);
            blocks.push(block);
        }
        checkpoint.end_hash = reader.fingerprint.compute_end_hash();
        checkpoint.newest = blocks.iter().map(|block| block.newest).fold(checkpoint.newest, Ord::max);
        checkpoint.oldest = blocks.iter().filter_map(|block| block.oldest).chain(checkpoint.oldest).min();
        checkpoint.name = Some(input.name.clone());
        Ok(blocks)
    }

    fn record_checkpoint(&self, input: &Input, mode: &ReadMode, checkpoint: LogCheckpoint) {
        let mut index = self.checkpoints.lock();
        let previous = match *mode {
            ReadMode::New => None,
            ReadMode::Replace(previous) => {
                index.retracted_ids.insert(previous.source_id);
                Some(previous)
            }
            ReadMode::Resume(previous, _) => Some(previous),
        };
        if !matches!(mode, ReadMode::Resume(..)) {
            index.created_ids.insert(checkpoint.source_id);
        }
        if let Some(partial_line) = previous.and_then(|previous| previous.partial_line) {
            index.retracted_ids.insert(partial_line.source_id);
        }
        index.complete_inputs.insert(checkpoint.source_id, input.clone());
        index.replace_checkpoint(previous, checkpoint);
    }

    /// Parses every block of `reader`, and returns their statistics in file order.
    fn parse_blocks(
        &self,
        input: &Input,
        reader: &mut BlockReader,
        parser: &Parser,
        source_id: SourceId,
    ) -> Result<Vec<BlockStatistics>, ScanError> {
        let origin = EventOrigin { source_id, is_partial_line: false };
        let task = ParseTask { input, reader: Mutex::new(reader), parser, origin, statistics: Mutex::default() };
        let last_error = Mutex::new(None);
        let run_worker = || {
            if let Err(error) = self.run_parse_task(&task) {
                *last_error.lock() = Some(error);
            }
        };
        let thread_count = if input.size > SAMPLE_BYTES as u64 { self.workers.len() } else { 1 };
        rayon::scope(|scope| {
            for _ in 1..thread_count {
                scope.spawn(|_| run_worker());
            }
            run_worker();
        });
        match last_error.into_inner() {
            Some(error) => Err(error),
            None => Ok(task.statistics.into_inner().into_values().collect()),
        }
    }

    /// Reads and parses blocks on this thread until none is left.
    fn run_parse_task(&self, task: &ParseTask) -> Result<(), ScanError> {
        let Worker { consumer, block_buffer } = &mut *self.lock_worker();
        let mut parser = task.parser.clone();
        loop {
            let mut reader = task.reader.lock();
            let Some(block) = reader.read_block(&parser, block_buffer).map_err(ScanError::Corrupt)? else {
                return Ok(());
            };
            self.progress.add_progress(reader.stream.take_input_byte_count());
            drop(reader);
            let statistics = self.parse_block(task.input, consumer, &mut parser, &block, block_buffer, task.origin)?;
            task.statistics.lock().insert(block.index, statistics);
            consumer.flush_if_full().map_err(ScanError::Consumer)?;
        }
    }

    /// Parses the bytes after the last complete record. Returns `None` unless they are an event.
    fn parse_partial_line(
        &self,
        input: &Input,
        reader: &BlockReader,
        parser: &Parser,
        source_id: SourceId,
    ) -> Result<Option<BlockStatistics>, ScanError> {
        let length = reader.remainder.len();
        if length == 0 || length > MAX_LINE_BYTES || reader.stream.is_truncated {
            return Ok(None);
        }
        let block = Block { index: 0, offset: reader.fingerprint.length, length, header: reader.header.clone() };
        let origin = EventOrigin { source_id, is_partial_line: true };
        let consumer = &mut self.lock_worker().consumer;
        let statistics = self.parse_block(input, consumer, &mut parser.clone(), &block, &reader.remainder, origin)?;
        Ok((statistics.event_count + statistics.duplicate_count > 0).then_some(statistics))
    }

    fn parse_block(
        &self,
        input: &Input,
        consumer: &mut C,
        parser: &mut Parser,
        block: &Block,
        buffer: &[u8],
        origin: EventOrigin,
    ) -> Result<BlockStatistics, ScanError> {
        parser.set_header(block.header.as_deref().unwrap_or_default());
        let tracking = self.overlap_tracking;
        let recorder =
            tracking.map(|tracking| tracking.plan.create_recorder(&input.name, origin.source_id, block.offset));
        let mut sink = BlockSink { consumer, origin, statistics: BlockStatistics::default(), recorder };
        let position = BlockPosition::from_offset(block.offset);
        sink.statistics.line_count = parser.parse_block(&buffer[..block.length], position, &mut sink);
        if let (Some(tracking), Some(ChunkRecorder { chunk, .. })) = (tracking, sink.recorder)
            && !chunk.hashes.is_empty()
        {
            sink.statistics.oldest = Some(chunk.oldest);
            let chunk = SequenceChunk { newest: sink.statistics.newest.max(chunk.oldest), ..chunk };
            tracking.writer.push(chunk).map_err(ScanError::Consumer)?;
        }
        Ok(sink.statistics)
    }

    fn lock_worker(&self) -> MutexGuard<'_, Worker<C>> {
        self.workers[rayon::current_thread_index().unwrap_or(0)].lock()
    }
}
