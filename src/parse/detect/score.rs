//! Measures how well a candidate parser reads a sample.

use crate::common::event::Event;
use crate::parse::envelope::DecodedBlock;
use crate::parse::excerpt::format_excerpt;
use crate::parse::field_mapping::FieldIndex;
use crate::parse::parser::{BlockPosition, Parser, RecordSink};
use crate::parse::rejection::RejectionReason;
use crate::parse::timestamp::DateOrder;

#[derive(Default)]
pub struct SampleScore {
    pub event_count: usize,
    pub rejected_count: usize,
    /// The number of events with both a path and a status.
    pub complete_count: usize,
    /// The number of events with a status and no path.
    pub status_only_count: usize,
    /// Whether an event has a path and a status, but no method.
    pub has_response_without_method: bool,
    /// The fields that have a value in some event.
    pub observed_fields: Vec<FieldIndex>,
    /// The first line that was rejected for a reason other than `Malformed`.
    pub first_content_error: Option<RejectedLine>,
}

pub struct RejectedLine {
    line_index: u64,
    pub reason: RejectionReason,
    masked_text: String,
}

impl RejectedLine {
    pub fn format_message(&self, description: &str) -> String {
        format!("line {}: {description}: {}", self.line_index + 1, self.masked_text)
    }
}

impl SampleScore {
    pub fn has_field(&self, field: FieldIndex) -> bool {
        self.observed_fields.contains(&field)
    }

    pub fn has_extra_field(&self) -> bool {
        self.observed_fields.iter().any(|field| field.is_extra())
    }

    /// A field that the job names outweighs the request's method, path and status together.
    pub fn measure_completeness(&self) -> usize {
        let request_fields = [FieldIndex::METHOD, FieldIndex::TARGET, FieldIndex::STATUS];
        let request_field_count = request_fields.iter().filter(|&&field| self.has_field(field)).count();
        request_field_count + usize::from(self.has_extra_field()) * (request_fields.len() + 1)
    }

    /// On equal event counts, prefers the score with a content error, which gives the more specific message.
    pub fn is_better_than(&self, other: &SampleScore) -> bool {
        let get_sort_key = |score: &SampleScore| (score.event_count, score.first_content_error.is_some());
        get_sort_key(self) > get_sort_key(other)
    }
}

impl RecordSink for SampleScore {
    /// After a rotation, a file can start with nothing but replayed requests.
    fn skip_own_request(&mut self, event: &Event) {
        self.accept_event(event);
    }

    fn accept_event(&mut self, event: &Event) {
        self.event_count += 1;
        if event.status.is_some() {
            *(if event.path.is_empty() { &mut self.status_only_count } else { &mut self.complete_count }) += 1;
            self.has_response_without_method |= !event.path.is_empty() && event.method.is_empty();
        }
        let standard_fields = [
            (FieldIndex::METHOD, !event.method.is_empty()),
            (FieldIndex::HOST, !event.host.is_empty()),
            (FieldIndex::TARGET, !event.path.is_empty()),
            (FieldIndex::STATUS, event.status.is_some()),
            (FieldIndex::DURATION, event.duration_ms.is_some()),
        ];
        let extra_fields = event.fields.iter().enumerate();
        let extra_fields = extra_fields.map(|(index, text)| (FieldIndex::from_extra_index(index), !text.is_empty()));
        for (field, has_value) in standard_fields.into_iter().chain(extra_fields) {
            if has_value && !self.has_field(field) {
                self.observed_fields.push(field);
            }
        }
    }

    fn reject_line(&mut self, line_index: u64, reason: RejectionReason, line: &[u8]) {
        // These lines match the format. They are reported when the file is ingested.
        if matches!(reason, RejectionReason::InTheFuture | RejectionReason::BadEncoding) {
            self.event_count += 1;
            return;
        }
        self.rejected_count += 1;
        if self.first_content_error.is_none() && reason != RejectionReason::Malformed {
            self.first_content_error = Some(RejectedLine { line_index, reason, masked_text: format_excerpt(line) });
        }
    }
}

pub fn score_sample(parser: &Parser, sample: &DecodedBlock) -> SampleScore {
    score_with_date_order(parser, sample, parser.event_builder.timestamp_parser.date_order)
}

fn score_with_date_order(parser: &Parser, sample: &DecodedBlock, date_order: DateOrder) -> SampleScore {
    let mut parser = parser.clone();
    parser.event_builder.timestamp_parser.date_order = date_order;
    let mut score = SampleScore::default();
    parser.parse_decoded_block(sample, BlockPosition::FileStart, &mut score);
    score
}

/// Sets the date order of `parser` to the one that reads the most events from `sample`, and returns its score.
///
/// Fails if both orders read the same number of events, and more than without an order.
pub fn detect_date_order(parser: &mut Parser, sample: &DecodedBlock) -> Result<SampleScore, String> {
    let baseline = score_with_date_order(parser, sample, DateOrder::Unknown);
    let Some(error @ RejectedLine { reason: RejectionReason::BadTime, .. }) = &baseline.first_content_error else {
        return Ok(baseline);
    };
    let day_first = score_with_date_order(parser, sample, DateOrder::DayFirst);
    let month_first = score_with_date_order(parser, sample, DateOrder::MonthFirst);
    if day_first.event_count.max(month_first.event_count) <= baseline.event_count {
        return Ok(baseline);
    }
    if day_first.event_count == month_first.event_count {
        return Err(error.format_message(
            r#"the date could be day/month or month/day (set `logs.time_format`, such as "%d/%m/%Y %H:%M")"#,
        ));
    }
    let date_order = &mut parser.event_builder.timestamp_parser.date_order;
    if day_first.event_count > month_first.event_count {
        *date_order = DateOrder::DayFirst;
        Ok(day_first)
    } else {
        *date_order = DateOrder::MonthFirst;
        Ok(month_first)
    }
}
