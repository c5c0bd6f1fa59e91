//! The text summary of each stage.

use std::time::Duration;

use bytesize::ByteSize;

use super::replay::{format_replay_details, format_url_outcomes};
use super::ui::{Ui, escape_control_characters, format_table};
use crate::common::number_format::{format_count, format_percent};
use crate::config::RankingMethod;
use crate::ingest::statistics::ScanStatistics;
use crate::load::{KeyReport, Outcome};
use crate::pipeline::{RunReport, StageReport};
use crate::{ingest, load, rank, replay};
use strum::IntoEnumIterator;

/// The width of the column that holds the stage's name.
const STAGE_COLUMN_WIDTH: usize = 8;

/// Throttling up to this duration is not reported.
const NEGLIGIBLE_THROTTLE_SECONDS: f64 = 0.5;

/// Prints the count of rejected lines and some examples, for each rejection reason.
pub fn print_rejected_lines(statistics: &ScanStatistics, ui: &Ui) {
    for (reason, line_count) in &statistics.reasons {
        let mut message = format!("{} × {}", format_count(*line_count), reason.get_description());
        for example in statistics.examples.iter().filter(|example| example.reason == *reason) {
            message +=
                &format!("\n  {}:{}: {}", escape_control_characters(&example.file), example.line, example.excerpt);
        }
        ui.print_diagnostic("rejected", &message);
    }
}

pub fn format_run(run: &RunReport) -> String {
    let mut text = String::new();
    if let Some(stage) = &run.ingest {
        text += &format_ingest(stage);
    }
    if let Some(stage) = &run.rank {
        text += &format_rank(stage);
    }
    if let Some(stage) = &run.load {
        text += &format_load(stage);
    }
    if let Some(stage) = &run.replay {
        text += &format_replay(stage);
    }
    text
}

/// `1day 2h`
pub fn format_seconds(seconds: u64) -> String {
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}

/// Formats `headline` with the stage's name and duration, and indents `details` below it.
fn format_stage(name: &str, duration_seconds: f64, headline: &str, details: &[String]) -> String {
    let mut text = format!("{name:STAGE_COLUMN_WIDTH$}{headline} ({duration_seconds:.2} s)\n");
    for detail in details {
        text += &format!("{:STAGE_COLUMN_WIDTH$}{detail}\n", "");
    }
    text
}

fn format_ingest(stage: &StageReport<ingest::IngestReport>) -> String {
    let statistics = &stage.report.statistics;
    let headline = format!(
        "{} new lines: {} events, {} rejected, {} skipped; files: {} read, {} unchanged",
        format_count(statistics.lines),
        format_count(statistics.events),
        format_count(statistics.rejected),
        format_count(statistics.skipped),
        format_count(statistics.files_read),
        format_count(statistics.files_unchanged)
    );
    format_stage("ingest", stage.duration_seconds, &headline, &[])
}

fn format_rank(stage: &StageReport<rank::RankReport>) -> String {
    let report = &stage.report;
    let source = if report.method == RankingMethod::Last { "the last period's hot set" } else { "a forecast" };
    let mut headline = format!("generation {}: {} keys from {source}", report.generation, format_count(report.planned));
    if let Some(cutoff_time) = report.until {
        headline += &format!(", a trial as of {}", cutoff_time.format("%F %T UTC"));
    }
    let mut details = Vec::new();
    for cache in &report.caches {
        let Some(period) = &cache.period else { continue };
        if let Some(savings) = cache.savings {
            details.push(format!("{}: after a flush, such plans removed {savings}", cache.cache));
        } else if cache.backtested_coverage.is_some() {
            details.push(format!("{}: {}", cache.cache, rank::savings::UNKNOWN_SAVINGS_MESSAGE));
        }
        details.push(format!("{}, {period}: {}", cache.cache, cache.skew));
        let mut clauses = Vec::new();
        if let Some(coverage) = cache.backtested_coverage {
            clauses.push(format!("such plans covered {} in the backtest", format_percent(coverage)));
        }
        if let Some(coverage) = cache.last_plan_coverage {
            clauses.push(format!("the last plan covered {} of that period", format_percent(coverage)));
        }
        if !clauses.is_empty() {
            details.push(format!("{}: {}", cache.cache, clauses.join("; ")));
        }
    }
    format_stage("rank", stage.duration_seconds, &headline, &details)
}

/// `267 keys: 264 written, 3 marked absent`
pub fn format_key_outcomes(report: &load::LoadReport) -> String {
    let mut clauses = Vec::new();
    for outcome in Outcome::iter() {
        let key_count = report.outcomes[outcome];
        if key_count > 0 {
            clauses.push(format!("{} {}", format_count(key_count), outcome.get_description()));
        }
    }
    let total = format!("{} keys", format_count(report.planned));
    if clauses.is_empty() { total } else { format!("{total}: {}", clauses.join(", ")) }
}

fn format_load(stage: &StageReport<load::LoadReport>) -> String {
    let report = &stage.report;
    let prefix = if report.dry_run { "a dry run, so nothing is written. It would be " } else { "" };
    let headline = format!("{prefix}{}", format_key_outcomes(report));
    let mut text = format_stage("load", stage.duration_seconds, &headline, &format_load_details(report));
    if !report.keys.is_empty() {
        text += "\n";
        text += &format_table(&["hottest keys", "bytes", "TTL", "would be"], report.keys.iter().map(format_key_row));
    }
    text
}

fn format_load_details(report: &load::LoadReport) -> Vec<String> {
    let mut size_line = format!("{} of keys and values", ByteSize(report.bytes));
    if report.planned > 0 {
        let cached_outcomes = Outcome::iter().filter(|outcome| outcome.is_cached());
        let cached_count: u64 = cached_outcomes.map(|outcome| report.outcomes[outcome]).sum();
        let share = format_percent(cached_count as f64 / report.planned as f64);
        size_line += &format!("; {share} of the plan {} loaded", if report.dry_run { "would be" } else { "is" });
    }
    let mut lines = vec![size_line];
    if report.expiries.busiest_second > 0 {
        let peak = format_count(report.expiries.busiest_second);
        let peak_without_jitter = format_count(report.expiries.busiest_second_without_jitter);
        lines.push(format!("expiries in the busiest second: {peak}, or {peak_without_jitter} without jitter"));
    }
    if report.pinned + report.unpinned > 0 {
        let pinned_count = format_count(report.pinned);
        let unpinned_count = format_count(report.unpinned);
        lines.push(format!("without a TTL: {pinned_count} keys; given one back: {unpinned_count}"));
    }
    if report.paused_seconds > NEGLIGIBLE_THROTTLE_SECONDS {
        lines.push(format!("throttled for {:.0} s because of server latency", report.paused_seconds));
    }
    if report.shards.len() > 1 {
        for shard in &report.shards {
            let key_count = format_count(shard.keys);
            let traffic_share = format_percent(shard.share);
            lines.push(format!("master {}: {key_count} keys, {traffic_share} of the planned traffic", shard.master));
        }
    }
    for filter in &report.filters {
        let size = ByteSize(filter.bytes as u64);
        lines.push(format!("Bloom filter {}: {} ids in {size}", filter.key, format_count(filter.ids)));
    }
    for entry in &report.big_keys {
        lines.push(format!("big key {}: {}", escape_control_characters(&entry.key), ByteSize(entry.bytes as u64)));
    }
    lines
}

fn format_replay(stage: &StageReport<replay::ReplayReport>) -> String {
    let report = &stage.report;
    let prefix = if report.dry_run { "a dry run, so nothing is requested. " } else { "" };
    let headline = format!("{prefix}{}", format_url_outcomes(report));
    format_stage("replay", stage.duration_seconds, &headline, &format_replay_details(report)) + &report.urls.join("\n")
}

fn format_key_row(entry: &KeyReport) -> Vec<String> {
    let ttl = entry.ttl_seconds.map_or("none".into(), |seconds| format_seconds(seconds as u64));
    vec![entry.key.clone(), format_count(entry.bytes as u64), ttl, entry.outcome.get_description().into()]
}
