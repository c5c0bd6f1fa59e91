//! Parses log bytes into events.
//!
//! A block passes through three stages: `envelope` removes what a log shipper added, one of `formats` splits each
//! record into raw fields, and `event_builder` converts those fields to an event. `detect` selects the stages.

mod conventions;
mod detect;
mod envelope;
mod escaping;
mod event_builder;
mod excerpt;
mod field_mapping;
mod filter;
mod formats;
mod line;
mod numbers;
mod own_requests;
mod parser;
mod record_reader;
mod rejection;
mod request;
mod text_search;
mod timestamp;
mod utc_offset;

pub use detect::{FormatDetector, SAMPLE_BYTES};
pub use excerpt::format_excerpt;
pub use line::MAX_LINE_BYTES;
pub use parser::{BlockPosition, Parser, RecordSink};
pub use rejection::RejectionReason;
pub use text_search::compile_regex;
pub use timestamp::parse_timestamp_argument;

#[cfg(test)]
mod tests;
