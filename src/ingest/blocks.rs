//! Splits a stream into blocks of complete records, which any thread can parse.

use std::io;

use super::fingerprint::ContentFingerprint;
use super::stream::{LogStream, find_last_line_end};
use crate::parse::{MAX_LINE_BYTES, Parser};

/// Small enough to stay in a core's cache between reading and parsing.
const BLOCK_BYTES: usize = 256 << 10;
/// How much is buffered in search of the end of one record.
const MAX_RECORD_SEARCH_BYTES: usize = 4 * MAX_LINE_BYTES;
/// How many bytes are read again to detect that a file was truncated and rewritten.
const REWRITE_CHECK_BYTES: usize = 256;

pub struct BlockReader {
    pub stream: LogStream,
    /// Covers the blocks returned so far.
    pub fingerprint: ContentFingerprint,
    /// The header in effect after those blocks.
    pub header: Option<String>,
    /// The bytes read after the last complete record.
    pub remainder: Vec<u8>,
    block_count: usize,
    is_finished: bool,
}

pub struct Block {
    pub index: usize,
    /// Its offset in the content.
    pub offset: u64,
    pub length: usize,
    /// The header in effect at its start.
    pub header: Option<String>,
}

impl BlockReader {
    /// Starts at the end of `fingerprint`.
    pub fn new(mut stream: LogStream, fingerprint: ContentFingerprint, header: Option<String>) -> BlockReader {
        stream.position = fingerprint.length;
        BlockReader { stream, fingerprint, header, remainder: Vec::new(), block_count: 0, is_finished: false }
    }

    /// Reads the next block into the start of `buffer`.
    pub fn read_block(&mut self, parser: &Parser, buffer: &mut Vec<u8>) -> io::Result<Option<Block>> {
        if self.is_finished {
            return Ok(None);
        }
        // Set first, so that after an error other threads do not read the bytes that follow it.
        self.is_finished = true;
        let offset = self.fingerprint.length;
        let mut filled_length = self.remainder.len();
        buffer.resize(buffer.len().max(filled_length + BLOCK_BYTES), 0);
        buffer[..filled_length].copy_from_slice(&self.remainder);
        self.remainder.clear();

        let mut length = 0;
        let mut has_more = true;
        while length == 0 && has_more && filled_length <= MAX_RECORD_SEARCH_BYTES {
            buffer.resize(buffer.len().max(filled_length + BLOCK_BYTES), 0);
            let byte_count = self.stream.read(&mut buffer[filled_length..][..BLOCK_BYTES])?;
            filled_length += byte_count;
            has_more = byte_count == BLOCK_BYTES;
            length = parser.find_last_record_end(&buffer[..filled_length]);
        }
        let filled = &mut buffer[..filled_length];
        if self.was_file_rewritten(filled)? {
            tracing::info!(offset = self.fingerprint.length, "a log was truncated while it was being read");
            return Ok(None);
        }
        if length == 0 && has_more {
            length = find_last_line_end(filled);
        }
        if length > 0 || !has_more {
            self.fingerprint.append_bytes(&filled[..length]);
            self.remainder.extend_from_slice(&filled[length..]);
        } else if self.skip_oversized_line(filled)? {
            // The parser rejects the buffered part as one oversized line.
            filled[filled_length - 1] = b'\n';
            length = filled_length;
        } else {
            return Ok(None);
        }

        let block = Block { index: self.block_count, offset, length, header: self.header.clone() };
        if let Some(header) = parser.find_last_header(&filled[..length]) {
            self.header = Some(header);
        }
        self.is_finished = !has_more;
        self.block_count += 1;
        Ok(Some(block))
    }

    /// Checks the bytes that precede `new_bytes` or, at the start of the file, the first of `new_bytes`.
    fn was_file_rewritten(&self, new_bytes: &[u8]) -> io::Result<bool> {
        let window = &self.fingerprint.last_window;
        let expected = match self.fingerprint.length {
            0 => &new_bytes[..new_bytes.len().min(REWRITE_CHECK_BYTES)],
            _ => &window[window.len().saturating_sub(REWRITE_CHECK_BYTES)..],
        };
        let offset = self.fingerprint.length.saturating_sub(expected.len() as u64);
        Ok(!self.stream.has_bytes_at(offset, expected)?)
    }

    /// Reads to the end of the line that begins with `line_start`. Returns false if the stream ends first.
    fn skip_oversized_line(&mut self, line_start: &[u8]) -> io::Result<bool> {
        let mut fingerprint = self.fingerprint.clone();
        fingerprint.append_bytes(line_start);
        let mut buffer = vec![0; BLOCK_BYTES];
        loop {
            let byte_count = self.stream.read(&mut buffer)?;
            let chunk = &buffer[..byte_count];
            if chunk.is_empty() {
                self.remainder.extend_from_slice(&line_start[..=MAX_LINE_BYTES]);
                return Ok(false);
            }
            if let Some(newline_index) = memchr::memchr(b'\n', chunk) {
                fingerprint.append_bytes(&chunk[..=newline_index]);
                self.fingerprint = fingerprint;
                self.remainder.extend_from_slice(&chunk[newline_index + 1..]);
                return Ok(true);
            }
            fingerprint.append_bytes(chunk);
        }
    }
}
