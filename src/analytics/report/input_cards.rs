//! The cards about the input: its dates, the lines that were rejected, and the requests that match no cache.

use std::cmp::Reverse;

use anyhow::Result;
use foldhash::HashMap;
use maud::{Markup, html};

use super::ReportContext;
use super::markup::{render_card, render_empty_card, render_facts, render_header_row, render_text};
use crate::common::event::Event;
use crate::common::number_format::{format_count, format_percent};
use crate::route::Router;
use crate::route::patterns::{append_typed_path, infer_patterns};
use crate::store::events;
use crate::store::runs::RunRecord;

/// Only this many events are routed, from the newest files.
const MAX_ROUTED_EVENTS: u64 = 1_000_000;
const LISTED_PATTERN_COUNT: usize = 8;

#[derive(PartialEq, Eq, Hash)]
struct TypedRequest {
    method: String,
    /// Has placeholders for integers and UUIDs.
    path: String,
}

#[derive(Default)]
struct MatchStatistics {
    event_count: u64,
    matched_count: u64,
    unmatched_counts: HashMap<TypedRequest, u64>,
}

pub fn render_input_cards(context: &ReportContext, records: &[RunRecord]) -> Result<Markup> {
    let statistics = match_newest_events(context)?;
    Ok(html! {
        (render_data(context, records, &statistics))
        (render_unmatched_patterns(&statistics))
    })
}

fn match_newest_events(context: &ReportContext) -> Result<MatchStatistics> {
    let mut files: Vec<_> = context.snapshot.manifest.events.iter().collect();
    files.sort_by_key(|file| Reverse(file.newest));
    let mut router = Router::new(context.job);
    let mut statistics = MatchStatistics::default();
    for file in files {
        for batch in events::read_event_batches(&context.snapshot.store, file, &context.job.extra_fields)? {
            batch?.for_each_event(|event, _| statistics.add_event(&mut router, event));
            if statistics.event_count >= MAX_ROUTED_EVENTS {
                return Ok(statistics);
            }
        }
    }
    Ok(statistics)
}

impl MatchStatistics {
    fn add_event(&mut self, router: &mut Router, event: &Event) {
        let mut is_matched = false;
        router.route_event(event, |_, _| is_matched = true);
        self.event_count += 1;
        self.matched_count += u64::from(is_matched);
        if !is_matched {
            let mut typed_path = Vec::new();
            append_typed_path(&event.path, &mut typed_path);
            let method = String::from_utf8_lossy(&event.method).into_owned();
            let request = TypedRequest { method, path: String::from_utf8_lossy(&typed_path).into_owned() };
            *self.unmatched_counts.entry(request).or_default() += 1;
        }
    }

    fn count_unmatched_by_pattern(&self) -> HashMap<String, u64> {
        let paths: Vec<_> = self.unmatched_counts.keys().map(|request| request.path.as_str()).collect();
        let mut counts = HashMap::default();
        for ((request, count), pattern) in self.unmatched_counts.iter().zip(infer_patterns(&paths)) {
            *counts.entry(format!("{} {pattern}", request.method)).or_default() += count;
        }
        counts
    }

    fn format_share(&self, count: u64) -> String {
        format_percent(count as f64 / self.event_count as f64)
    }
}

fn render_data(context: &ReportContext, records: &[RunRecord], statistics: &MatchStatistics) -> Markup {
    let Some(time_range) = context.get_event_time_range() else {
        return render_empty_card("Data", "No request is stored yet: run `preheat ingest`.");
    };
    let mut facts = vec![
        ("Oldest request", context.format_local_time(time_range.start)),
        ("Newest request", context.format_local_time(time_range.end)),
    ];
    let ingests = records.iter().filter_map(|record| record.counts.ingest.as_ref());
    let line_count: u64 = ingests.clone().map(|ingest| ingest.line_count).sum();
    let rejected_count: u64 = ingests.map(|ingest| ingest.rejected_line_count).sum();
    if line_count > 0 {
        let share = format_percent(rejected_count as f64 / line_count as f64);
        facts.push(("Lines rejected", format!("{share} of {}", format_count(line_count))));
    }
    let matched_share = statistics.format_share(statistics.matched_count);
    facts.push(("Requests matched", format!("{matched_share} of {}", format_count(statistics.event_count))));
    render_card("Data", "The shares are of recent runs' lines, and of the newest requests.", render_facts(&facts))
}

fn render_unmatched_patterns(statistics: &MatchStatistics) -> Markup {
    let counts_by_pattern = statistics.count_unmatched_by_pattern();
    let mut patterns: Vec<_> = counts_by_pattern.iter().collect();
    if patterns.is_empty() {
        return render_empty_card("Unmatched patterns", "There are none.");
    }
    patterns.sort_unstable_by_key(|&(pattern, count)| (Reverse(count), pattern));
    let table = html! {
        table class="keys" {
            (render_header_row(&["Pattern", "Requests", "Share"]))
            @for &(pattern, &count) in patterns.iter().take(LISTED_PATTERN_COUNT) {
                tr {
                    td { (render_text(pattern)) }
                    td { (format_count(count)) }
                    td { (statistics.format_share(count)) }
                }
            }
        }
    };
    render_card("Unmatched patterns", "The most frequent requests that no cache counts.", table)
}
