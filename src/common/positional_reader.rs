//! Reads a shared file without using its cursor, so that threads can read it concurrently.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

pub struct PositionalReader {
    file: Arc<File>,
    offset: u64,
}

impl PositionalReader {
    pub fn new(file: Arc<File>, offset: u64) -> PositionalReader {
        PositionalReader { file, offset }
    }
}

impl Read for PositionalReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let byte_count = self.file.read_at(buffer, self.offset)?;
        self.offset += byte_count as u64;
        Ok(byte_count)
    }
}
