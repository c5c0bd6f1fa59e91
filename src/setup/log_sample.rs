//! The events at the start of a job's logs.

use anyhow::{Result, bail};

use crate::common::event::Event;
use crate::config::Job;
use crate::parse::{BlockPosition, FormatDetector, RecordSink, RejectionReason};

/// Divided equally among the sampled files.
const MAX_SAMPLE_BYTES: usize = 32 << 20;
const MAX_SAMPLE_FILE_COUNT: usize = 32;

#[derive(Default)]
pub struct LogSample {
    /// Never empty.
    pub events: Vec<Event<'static>>,
    pub rejected_count: usize,
    /// The format of the last sampled file.
    pub format: &'static str,
    /// The column names of the last sampled file, or the member names of its first JSON line.
    pub columns: Vec<String>,
}

impl RecordSink for LogSample {
    fn accept_event(&mut self, event: &Event) {
        self.events.push(event.clone().into_owned());
    }

    fn reject_line(&mut self, _: u64, _: RejectionReason, _: &[u8]) {
        self.rejected_count += 1;
    }
}

impl LogSample {
    pub fn from_job(job: &Job) -> Result<LogSample> {
        let formats = FormatDetector::new(job)?;
        let mut inputs = crate::ingest::discover_inputs(job, &Default::default())?.inputs;
        inputs.truncate(MAX_SAMPLE_FILE_COUNT);
        let mut sample = LogSample::default();
        let mut last_error = None;
        for input in &inputs {
            let Some(mut stream) = input.open_stream()? else { continue };
            let mut parser = match stream.detect_parser(&formats) {
                Ok(Some(parser)) => parser,
                Ok(None) => continue,
                Err(reason) => {
                    last_error = Some(format!("{} was not read: {reason}", input.name));
                    continue;
                }
            };
            let mut block = vec![0; MAX_SAMPLE_BYTES / inputs.len()];
            let read_length = stream.read(&mut block)?;
            let is_end_of_file = read_length < block.len();
            let records_end = if is_end_of_file { read_length } else { parser.find_last_record_end(&block) };
            parser.parse_block(&block[..records_end], BlockPosition::FileStart, &mut sample);
            sample.columns = parse_json_member_names(&block).unwrap_or_else(|| parser.get_column_names().into());
            sample.format = parser.format_name;
        }
        if sample.events.is_empty() {
            bail!(last_error.unwrap_or_else(|| "the logs contain no requests yet".into()));
        }
        tracing::info!(
            format = sample.format,
            event_count = sample.events.len(),
            rejected_count = sample.rejected_count,
            "sampled the logs"
        );
        Ok(sample)
    }

    pub fn get_rejected_share(&self) -> f64 {
        self.rejected_count as f64 / (self.rejected_count + self.events.len()) as f64
    }
}

/// Returns `false` for a request that was answered with a 4xx or 5xx status.
pub fn is_successful(event: &Event) -> bool {
    event.status.is_none_or(|status| status < 400)
}

/// Returns the member names of the JSON object at the start of `block`.
fn parse_json_member_names(block: &[u8]) -> Option<Vec<String>> {
    let mut objects = serde_json::Deserializer::from_slice(block).into_iter::<serde_json::Map<_, _>>();
    Some(objects.next()?.ok()?.keys().cloned().collect())
}
