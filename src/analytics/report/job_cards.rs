//! The cards about the whole job: traffic, expiries and past runs.

use anyhow::Result;
use arrow_array::TimestampMicrosecondArray;
use maud::{Markup, html};

use super::ReportContext;
use super::charts::{Bar, render_bar_chart};
use super::input_cards::render_input_cards;
use super::markup::{render_card, render_empty_card, render_header_row, render_text};
use crate::analytics::StoreSnapshot;
use crate::common::number_format::format_count;
use crate::common::time::{DAY, HOUR, Interval, SECOND, Timestamp};
use crate::store::parquet_io;
use crate::store::runs::{RunRecord, read_recent_records};

/// A longer history has a bar for each day, or for several.
const MAX_HOURLY_DURATION: Interval = Interval::from_micros(7 * DAY.as_micros());
const MAX_DAILY_BAR_COUNT: i64 = 200;
const MAX_LISTED_RUNS: usize = 10;

pub fn render_job_cards(context: &ReportContext) -> Result<Markup> {
    let records = read_recent_records(&context.snapshot.store)?;
    Ok(html! {
        (render_input_cards(context, &records)?)
        (render_traffic(context)?)
        (render_expiries(context, &records))
        (render_runs(context, &records))
    })
}

fn render_traffic(context: &ReportContext) -> Result<Markup> {
    let Some(time_range) = context.get_event_time_range() else {
        return Ok(render_empty_card("Traffic", "No request is stored yet."));
    };
    let duration = time_range.end - time_range.start;
    let bin_width =
        if duration <= MAX_HOURLY_DURATION { HOUR } else { (duration / DAY / MAX_DAILY_BAR_COUNT + 1) * DAY };
    let start = time_range.start.truncate_to(bin_width);
    let create_bar = |index| Bar { label: context.format_local_time(start + index * bin_width), value: 0 };
    let mut bars: Vec<_> = (0..=(time_range.end - start) / bin_width).map(create_bar).collect();
    count_events(&context.snapshot, &mut bars, |timestamp| ((timestamp - start) / bin_width) as usize)?;
    let unit = match bin_width / DAY {
        0 => "hour".into(),
        1 => "day".into(),
        day_count => format!("{day_count} days"),
    };
    let title = format!("Traffic by {unit}");
    Ok(render_card(&title, "All stored requests.", render_bar_chart(&title, &bars, "")))
}

/// Adds each event to the bar at `get_index` of its time. A file that is within one bar is not read.
fn count_events(snapshot: &StoreSnapshot, bars: &mut [Bar], get_index: impl Fn(Timestamp) -> usize) -> Result<()> {
    for events in &snapshot.manifest.events {
        if get_index(events.oldest) == get_index(events.newest) {
            bars[get_index(events.oldest)].value += events.file.row_count;
            continue;
        }
        for batch in parquet_io::read_batches(&snapshot.store, &events.file, &["ts"])? {
            for &micros in parquet_io::get_column::<TimestampMicrosecondArray>(&batch?, "ts")?.values() {
                if let Some(bar) = bars.get_mut(get_index(Timestamp::from_micros(micros))) {
                    bar.value += 1;
                }
            }
        }
    }
    Ok(())
}

fn render_expiries(context: &ReportContext, records: &[RunRecord]) -> Markup {
    let mut histograms = records.iter().filter_map(|record| record.counts.load.as_ref()).map(|load| &load.expiries);
    let Some(histogram) = histograms.rfind(|histogram| !histogram.bins.is_empty()) else {
        return render_empty_card("Expiries", "No load has written a key yet.");
    };
    let mut bars = Vec::new();
    for (index, &key_count) in (0..).zip(&histogram.bins) {
        let start_seconds: i64 = histogram.start_epoch_seconds + index * histogram.bin_seconds;
        bars.push(Bar {
            label: context.format_local_time(Timestamp::EPOCH + start_seconds * SECOND),
            value: key_count,
        });
    }
    let description = format!(
        "The last load's keys: at most {} in a second, against {} without jitter.",
        format_count(histogram.peak_per_second),
        format_count(histogram.peak_per_second_without_jitter)
    );
    render_card("Expiries", &description, render_bar_chart("Expiries", &bars, ""))
}

fn render_runs(context: &ReportContext, records: &[RunRecord]) -> Markup {
    let format_optional_count = |count: Option<u64>| count.map(format_count).unwrap_or_default();
    let table = html! {
        table {
            (render_header_row(&["Started", "Command", "Outcome", "Took", "Events", "Written"]))
            @for record in records.iter().rev().take(MAX_LISTED_RUNS) {
                tr {
                    td { (context.format_local_time(record.start_time.into())) }
                    td { (render_text(&record.command)) }
                    td { (record.outcome.to_string()) }
                    td { (format!("{:.1} s", record.duration_seconds)) }
                    td { (format_optional_count(record.counts.ingest.as_ref().map(|ingest| ingest.event_count))) }
                    td { (format_optional_count(record.counts.load.as_ref().map(|load| load.keys_by_outcome.written))) }
                }
            }
        }
    };
    render_card("Past runs", "Newest first.", table)
}
