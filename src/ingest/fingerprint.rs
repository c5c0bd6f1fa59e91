//! Determines from content alone whether a file was read before, because rotation changes names and inodes.

use std::io;
use std::sync::LazyLock;

use bstr::ByteSlice;
use regex::bytes::Regex;
use xxhash_rust::xxh3::xxh3_64;

use super::stream::{LogStream, SKIP_BUFFER_BYTES};
use crate::parse::compile_regex;
use crate::store::LogCheckpoint;

// These constants are part of the stored format.
/// A window is this many bytes before an offset, or all of them if there are fewer.
const WINDOW_BYTES: usize = 4096;
pub const WINDOW_HASH_DIGITS: usize = 8;
const MIN_WINDOW_STEP: u64 = 32;
/// A line with fewer digits has no timestamp, so it is taken to be a header.
const MIN_DATA_LINE_DIGITS: usize = 8;

/// Matches a time of day or a Unix time. A first line without one is a header, even if it has digits, as in `p50,p99`.
static TIME: LazyLock<Regex> = LazyLock::new(|| compile_regex(r"(?-u)\d:\d\d|\d{9}"));

/// The hash of a log through its first data line.
#[derive(Clone, Copy)]
pub struct Head {
    pub hash: u64,
    /// The number of bytes hashed, if the sample has no complete data line.
    pub partial_length: Option<u32>,
    /// The hash through a header that has `MIN_DATA_LINE_DIGITS`, which version 0.1.0 stored as the head.
    pub header_hash: Option<u64>,
}

impl Head {
    pub fn from_sample(sample: &[u8]) -> Head {
        let mut length = 0;
        let mut header_hash = None;
        for line in sample.lines_with_terminator() {
            length += line.len();
            let digit_count = line.iter().filter(|byte| byte.is_ascii_digit()).count();
            if line.ends_with(b"\n") && !line.starts_with(b"#") && digit_count >= MIN_DATA_LINE_DIGITS {
                let hash = xxh3_64(&sample[..length]);
                if header_hash.is_some() || TIME.is_match(line) {
                    return Head { hash, partial_length: None, header_hash };
                }
                header_hash = Some(hash);
            }
        }
        Head { hash: xxh3_64(sample), partial_length: Some(sample.len() as u32), header_hash }
    }

    /// Whether `sample`, whose head this is, starts as the log of `checkpoint` does.
    pub fn is_match(self, sample: &[u8], checkpoint: &LogCheckpoint) -> bool {
        match checkpoint.partial_head_length {
            Some(length) => sample.get(..length as usize).is_some_and(|prefix| xxh3_64(prefix) == checkpoint.head_hash),
            None => self.hash == checkpoint.head_hash || self.header_hash == Some(checkpoint.head_hash),
        }
    }
}

/// Returns the offsets whose windows are hashed. Each is a quarter larger than the one before.
fn generate_window_offsets() -> impl Iterator<Item = u64> {
    std::iter::successors(Some(MIN_WINDOW_STEP), |offset| offset.checked_add((offset / 4).max(MIN_WINDOW_STEP)))
}

fn hash_window(window: &[u8]) -> String {
    format!("{:0WINDOW_HASH_DIGITS$x}", xxh3_64(window) as u32)
}

/// Appends `bytes` to `window`, and keeps the last `WINDOW_BYTES`.
fn slide_window(window: &mut Vec<u8>, bytes: &[u8]) {
    window.extend_from_slice(&bytes[bytes.len().saturating_sub(WINDOW_BYTES)..]);
    window.drain(..window.len().saturating_sub(WINDOW_BYTES));
}

/// The incremental hashes of the first `length` bytes of a log.
#[derive(Clone, Default)]
pub struct ContentFingerprint {
    pub length: u64,
    pub window_hashes: String,
    /// The window at `length`.
    pub last_window: Vec<u8>,
}

impl ContentFingerprint {
    pub fn append_bytes(&mut self, mut bytes: &[u8]) {
        for next_offset in generate_window_offsets().skip(self.window_hashes.len() / WINDOW_HASH_DIGITS) {
            if bytes.is_empty() {
                break;
            }
            let (chunk, remainder) = bytes.split_at(bytes.len().min((next_offset - self.length) as usize));
            bytes = remainder;
            self.length += chunk.len() as u64;
            slide_window(&mut self.last_window, chunk);
            if self.length == next_offset {
                self.window_hashes += &hash_window(&self.last_window);
            }
        }
    }

    pub fn compute_end_hash(&self) -> u64 {
        xxh3_64(&self.last_window)
    }
}

/// Reads windows at ascending offsets. It never seeks backward, which would decompress the stream again.
struct WindowReader<'s> {
    stream: &'s mut LogStream,
    window: Vec<u8>,
    window_end: u64,
}

impl<'s> WindowReader<'s> {
    fn new(stream: &'s mut LogStream) -> WindowReader<'s> {
        WindowReader { stream, window: Vec::new(), window_end: 0 }
    }

    /// Returns `None` if the content ends before `offset`.
    fn read_window(&mut self, offset: u64) -> io::Result<Option<&[u8]>> {
        self.stream.position = self.window_end.max(offset.saturating_sub(WINDOW_BYTES as u64));
        let mut new_bytes = vec![0; (offset - self.stream.position) as usize];
        if self.stream.read(&mut new_bytes)? < new_bytes.len() {
            return Ok(None);
        }
        slide_window(&mut self.window, &new_bytes);
        self.window_end = offset;
        Ok(Some(&self.window))
    }
}

pub enum Comparison {
    /// The file contains all that the checkpoint covers. Reading resumes from this fingerprint.
    Contains(ContentFingerprint),
    /// The file ends before the checkpoint, and matches each window that it has.
    Shorter,
    Different,
}

pub fn compare_with_checkpoint(stream: &mut LogStream, checkpoint: &LogCheckpoint) -> io::Result<Comparison> {
    let mut reader = WindowReader::new(stream);
    let expected_hashes = checkpoint.window_hashes.as_bytes().chunks(WINDOW_HASH_DIGITS);
    for (offset, expected_hash) in generate_window_offsets().zip(expected_hashes) {
        let Some(window) = reader.read_window(offset)? else { return Ok(Comparison::Shorter) };
        if hash_window(window).as_bytes() != expected_hash {
            return Ok(Comparison::Different);
        }
    }
    let Some(last_window) = reader.read_window(checkpoint.length)? else { return Ok(Comparison::Shorter) };
    let last_window = last_window.to_vec();
    let Some(end_window) = reader.read_window(checkpoint.get_end_offset())? else { return Ok(Comparison::Shorter) };
    if xxh3_64(end_window) != checkpoint.end_hash {
        return Ok(Comparison::Different);
    }
    let window_hashes = checkpoint.window_hashes.clone();
    Ok(Comparison::Contains(ContentFingerprint { length: checkpoint.length, window_hashes, last_window }))
}

/// Compares the last window of `shorter` with `longer`. A checkpoint's hashes can leave its last fifth unchecked.
pub fn is_prefix_of(shorter: &mut LogStream, longer: &mut LogStream) -> io::Result<bool> {
    let mut buffer = vec![0; SKIP_BUFFER_BYTES];
    shorter.position = shorter.get_known_length().unwrap_or(0);
    while shorter.read(&mut buffer)? > 0 {}
    let length = shorter.position;
    Ok(WindowReader::new(shorter).read_window(length)? == WindowReader::new(longer).read_window(length)?)
}
