//! A log's content: decompressed, converted from UTF-16, and without leading NULs. Offsets refer to that content.

mod parquet_input;

use std::io::{self, BufReader, Cursor, ErrorKind, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bzip2::read::MultiBzDecoder;
use encoding_rs_io::DecodeReaderBytes;
use flate2::bufread::MultiGzDecoder;
use lzma_rust2::XzReader;

use self::parquet_input::ParquetDecoder;
use super::input::OpenInput;
use crate::parse::{FormatDetector, MAX_LINE_BYTES, Parser, SAMPLE_BYTES};

/// The size of a buffer for bytes that are read only to be discarded.
pub const SKIP_BUFFER_BYTES: usize = 256 << 10;
const GZIP_BUFFER_BYTES: usize = 128 << 10;
const EXTENDED_SAMPLE_BYTES: usize = 8 * MAX_LINE_BYTES;

pub type BoxedReader = Box<dyn Read + Send>;

#[derive(Clone, Copy)]
pub enum Compression {
    Gzip,
    Zstd,
    Bzip2,
    Xz,
    /// Decodes to JSON lines.
    Parquet,
}

impl Compression {
    pub fn detect(first_bytes: &[u8]) -> Option<Compression> {
        match first_bytes {
            [0x1F, 0x8B, ..] => Some(Compression::Gzip),
            // A data frame, or a skippable frame.
            [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..] => Some(Compression::Zstd),
            // The block size, then the first byte of a block's magic number or of the trailer's.
            [b'B', b'Z', b'h', b'1'..=b'9', 0x31 | 0x17, ..] => Some(Compression::Bzip2),
            [0xFD, b'7', b'z', b'X', b'Z', 0, ..] => Some(Compression::Xz),
            // Thrift metadata follows the magic number, which distinguishes it from text.
            [b'P', b'A', b'R', b'1', 0x15, ..] => Some(Compression::Parquet),
            _ => None,
        }
    }

    fn create_decoder(self, reader: BoxedReader) -> io::Result<BoxedReader> {
        Ok(match self {
            Compression::Gzip => Box::new(MultiGzDecoder::new(BufReader::with_capacity(GZIP_BUFFER_BYTES, reader))),
            Compression::Zstd => Box::new(zstd::Decoder::new(reader)?),
            Compression::Bzip2 => Box::new(MultiBzDecoder::new(reader)),
            Compression::Xz => {
                let allow_multiple_streams = true;
                Box::new(XzReader::new(BufReader::new(reader), allow_multiple_streams))
            }
            Compression::Parquet => Box::new(ParquetDecoder::new(reader)?),
        })
    }
}

pub struct LogStream {
    input: OpenInput,
    /// The first bytes of the content.
    pub sample: Vec<u8>,
    /// The offset of the content in `input`, or `None` if a decoder prevents seeking.
    content_offset: Option<u64>,
    reader: BoxedReader,
    /// The offset of the next byte from `reader`, which is never within `sample`.
    reader_position: u64,
    /// The offset of the next `read`. Callers seek by setting it.
    pub position: u64,
    /// Whether a compressed file ended before its trailer.
    pub is_truncated: bool,
    /// The bytes read from `input` since the last `take_input_byte_count`.
    input_byte_count: Arc<AtomicU64>,
}

struct CountingReader {
    inner: BoxedReader,
    byte_count: Arc<AtomicU64>,
}

impl Read for CountingReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let byte_count = self.inner.read(buffer)?;
        self.byte_count.fetch_add(byte_count as u64, Ordering::Relaxed);
        Ok(byte_count)
    }
}

/// Returns the offset after the last newline, or zero.
pub fn find_last_line_end(bytes: &[u8]) -> usize {
    memchr::memrchr(b'\n', bytes).map_or(0, |index| index + 1)
}

impl LogStream {
    pub fn new(input: OpenInput) -> io::Result<Self> {
        let mut stream = Self {
            input,
            sample: Vec::new(),
            content_offset: Some(0),
            reader: Box::new(io::empty()),
            reader_position: 0,
            position: 0,
            is_truncated: false,
            input_byte_count: Arc::default(),
        };
        stream.reopen_reader(0)?;
        stream.fill_sample()?;
        if let Some(compression) = Compression::detect(&stream.sample) {
            stream.add_decoder(|reader| compression.create_decoder(reader))?;
        }
        let has_utf16_bom = matches!(stream.sample[..], [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..]);
        if has_utf16_bom {
            stream.add_decoder(|reader| Ok(Box::new(DecodeReaderBytes::new(reader))))?;
        }
        // After `copytruncate`, a writer without `O_APPEND` leaves NULs where the old lines were.
        while let nul_count @ 1.. = stream.sample.iter().take_while(|&&byte| byte == 0).count() {
            stream.sample.drain(..nul_count);
            stream.content_offset = stream.content_offset.map(|offset| offset + nul_count as u64);
            stream.fill_sample()?;
        }
        stream.reader_position = stream.sample.len() as u64;
        Ok(stream)
    }

    fn reopen_reader(&mut self, input_offset: u64) -> io::Result<()> {
        let inner = self.input.create_reader(input_offset)?;
        self.reader = Box::new(CountingReader { inner, byte_count: self.input_byte_count.clone() });
        Ok(())
    }

    fn take_reader(&mut self) -> BoxedReader {
        std::mem::replace(&mut self.reader, Box::new(io::empty()))
    }

    /// Fills `buffer` from `reader`, unless that ends first. Returns the number of bytes read.
    fn fill_from_reader(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled_length = 0;
        while filled_length < buffer.len() {
            match self.reader.read(&mut buffer[filled_length..]) {
                Ok(0) => break,
                Ok(byte_count) => filled_length += byte_count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    self.is_truncated = true;
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        self.reader_position += filled_length as u64;
        Ok(filled_length)
    }

    fn fill_sample(&mut self) -> io::Result<()> {
        let mut sample = std::mem::take(&mut self.sample);
        let old_length = sample.len();
        sample.resize(SAMPLE_BYTES, 0);
        let byte_count = self.fill_from_reader(&mut sample[old_length..])?;
        sample.truncate(old_length + byte_count);
        self.sample = sample;
        Ok(())
    }

    /// Passes the content, including the sample, through a decoder, and samples its output.
    fn add_decoder(&mut self, create_decoder: impl FnOnce(BoxedReader) -> io::Result<BoxedReader>) -> io::Result<()> {
        let encoded = Cursor::new(std::mem::take(&mut self.sample)).chain(self.take_reader());
        self.reader = create_decoder(Box::new(encoded))?;
        self.content_offset = None;
        self.fill_sample()
    }

    /// Fills `buffer` from `position`, unless the content ends first.
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled_length = self.sample.get(self.position as usize..).unwrap_or_default().read(buffer)?;
        self.position += filled_length as u64;
        if filled_length < buffer.len() && self.sample.len() == SAMPLE_BYTES && self.seek_to_position()? {
            filled_length += self.fill_from_reader(&mut buffer[filled_length..])?;
            self.position = self.reader_position;
        }
        Ok(filled_length)
    }

    /// Moves `reader` to `position`. Returns false if decoded content ends before it.
    fn seek_to_position(&mut self) -> io::Result<bool> {
        if self.reader_position == self.position {
            return Ok(true);
        }
        if let Some(content_offset) = self.content_offset {
            self.reopen_reader(content_offset + self.position)?;
            self.reader_position = self.position;
            return Ok(true);
        }
        if self.reader_position > self.position {
            *self = Self { position: self.position, ..Self::new(self.input.clone())? };
        }
        let mut buffer = vec![0; SKIP_BUFFER_BYTES.min((self.position - self.reader_position) as usize)];
        while self.reader_position < self.position {
            let chunk_length = buffer.len().min((self.position - self.reader_position) as usize);
            if self.fill_from_reader(&mut buffer[..chunk_length])? < chunk_length {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether the file now has `expected` at `offset`. Only an unencoded local file is checked.
    pub fn has_bytes_at(&self, offset: u64, expected: &[u8]) -> io::Result<bool> {
        let Some(content_offset) = self.content_offset.filter(|_| self.input.is_file()) else { return Ok(true) };
        let mut actual = Vec::with_capacity(expected.len());
        self.input.create_reader(content_offset + offset)?.take(expected.len() as u64).read_to_end(&mut actual)?;
        Ok(actual == expected)
    }

    /// Whether any content follows `position`.
    pub fn has_more(&mut self) -> io::Result<bool> {
        if let Some(length) = self.get_known_length() {
            return Ok(self.position < length);
        }
        let original_position = self.position;
        let mut next_byte = [0];
        let has_more = self.read(&mut next_byte)? == 1;
        if has_more && original_position >= self.sample.len() as u64 {
            // Put the byte back, because seeking backward would decode from the start.
            self.reader = Box::new(Cursor::new(next_byte).chain(self.take_reader()));
            self.reader_position = original_position;
        }
        self.position = original_position;
        Ok(has_more)
    }

    /// Returns `None` if the content has no record yet, and the reason if its format is unknown.
    pub fn detect_parser(&self, formats: &FormatDetector) -> Result<Option<Parser>, String> {
        let (complete_lines, partial_line) = self.sample.split_at(find_last_line_end(&self.sample));
        match formats.detect_format(complete_lines) {
            Ok(Some(parser)) if !parser.needs_longer_sample => Ok(Some(parser)),
            // Long, malformed or start-up lines can fill the sample, so a longer sample decides.
            _ if self.sample.len() == SAMPLE_BYTES => {
                formats.detect_format(&self.read_extended_sample().map_err(|error| format!("cannot be read: {error}"))?)
            }
            // A first record that is still being written is not an error.
            Ok(None) if !partial_line.is_empty() => {
                let is_text = !partial_line.trim_ascii_end().iter().any(|byte| b"\0\r".contains(byte));
                formats.detect_format(&self.sample).or_else(|reason| if is_text { Ok(None) } else { Err(reason) })
            }
            result => result,
        }
    }

    /// The result ends at a line end, if it contains any.
    fn read_extended_sample(&self) -> io::Result<Vec<u8>> {
        let mut sample = vec![0; EXTENDED_SAMPLE_BYTES];
        let byte_count = Self::new(self.input.clone())?.read(&mut sample)?;
        let line_end = find_last_line_end(&sample[..byte_count]);
        sample.truncate(if line_end > 0 { line_end } else { byte_count });
        Ok(sample)
    }

    /// Returns the content's length, if that is known without decoding it.
    pub fn get_known_length(&self) -> Option<u64> {
        self.content_offset.map(|offset| self.input.size.saturating_sub(offset))
    }

    pub fn take_input_byte_count(&self) -> u64 {
        self.input_byte_count.swap(0, Ordering::Relaxed)
    }
}
