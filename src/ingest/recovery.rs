//! Replaces lost events, and events that have no checkpoint, with those that a scan has read again.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use foldhash::HashMap;
use parking_lot::Mutex;

use crate::common::calendar::Calendar;
use crate::common::event::Event;
use crate::common::time::{DAY, Timestamp};
use crate::store::{EventFile, Manifest, SourceId, Store, events};

/// The starts of periods.
pub type Periods = BTreeSet<Timestamp>;

/// Returns the periods that `file` may have events in.
fn list_periods(calendar: Calendar, file: &EventFile) -> impl Iterator<Item = Timestamp> {
    let first_period = calendar.get_period_start(file.oldest);
    let periods = std::iter::successors(Some(first_period), move |&period| Some(calendar.get_period_end(period)));
    periods.take_while(|&period| period <= file.newest)
}

pub fn count_events_by_day(manifest: &Manifest) -> BTreeMap<Timestamp, u64> {
    let mut counts_by_day = BTreeMap::new();
    for events in &manifest.events {
        *counts_by_day.entry(events.oldest.truncate_to(DAY)).or_default() += events.file.row_count;
    }
    counts_by_day
}

/// The periods whose stored counts include lost events of a retracted source.
#[derive(Default)]
pub struct AffectedPeriods {
    /// No event of these is lost any more.
    pub complete: Periods,
    /// These have lost events of other sources too.
    pub incomplete: Periods,
}

/// Removes `retracted_ids` from the lost files, and subtracts the events that each day has gained.
pub fn update_lost_events(
    calendar: Calendar,
    manifest: &mut Manifest,
    retracted_ids: &BTreeSet<SourceId>,
    previous_counts_by_day: &BTreeMap<Timestamp, u64>,
) -> AffectedPeriods {
    let mut gains_by_day = count_events_by_day(manifest);
    for (day, count) in &mut gains_by_day {
        *count = count.saturating_sub(previous_counts_by_day.get(day).copied().unwrap_or(0));
    }
    let mut lost_files: Vec<_> = manifest.lost_events.iter_mut().collect();
    lost_files.retain(|lost| !lost.source_ids.is_disjoint(retracted_ids));
    // The gain is attributed first to the files that are recovered completely.
    lost_files.sort_by_key(|lost| !lost.source_ids.is_subset(retracted_ids));
    let mut periods = Periods::new();
    for lost in lost_files {
        periods.extend(list_periods(calendar, lost));
        lost.source_ids.retain(|source_id| !retracted_ids.contains(source_id));
        let gain = gains_by_day.entry(lost.oldest.truncate_to(DAY)).or_default();
        let recovered_count = lost.file.row_count.min(*gain);
        lost.file.row_count -= recovered_count;
        *gain -= recovered_count;
    }
    manifest.lost_events.retain(|lost| !lost.source_ids.is_empty());
    let lost_periods: Periods = manifest.lost_events.iter().flat_map(|lost| list_periods(calendar, lost)).collect();
    AffectedPeriods { complete: &periods - &lost_periods, incomplete: &periods & &lost_periods }
}

/// Deletes one event of an unmatched source for each equal event in `new_files`, which `manifest` must not list yet.
/// Returns the periods that may have changed.
pub fn delete_unmatched_duplicates(
    calendar: Calendar,
    store: &Store,
    manifest: &mut Manifest,
    new_files: &[EventFile],
) -> Result<Periods> {
    let unmatched_ids = std::mem::take(&mut manifest.unmatched_source_ids);
    if unmatched_ids.is_empty() {
        return Ok(Periods::new());
    }
    let new_ids = new_files.iter().flat_map(|file| &file.source_ids).copied().collect();
    let periods = delete_replaced_events(calendar, store, manifest, new_files, &new_ids, &unmatched_ids)?;
    let stored_ids = manifest.events.iter().flat_map(|file| &file.source_ids);
    manifest.unmatched_source_ids = stored_ids.filter(|id| unmatched_ids.contains(id)).copied().collect();
    Ok(periods)
}

/// Deletes one event of `old_ids` for each equal event of `new_ids` in `new_files`, which `manifest` must not list yet.
/// Returns the periods that may have changed.
pub fn delete_replaced_events(
    calendar: Calendar,
    store: &Store,
    manifest: &mut Manifest,
    new_files: &[EventFile],
    new_ids: &BTreeSet<SourceId>,
    old_ids: &BTreeSet<SourceId>,
) -> Result<Periods> {
    let mut periods = Periods::new();
    let new_files = new_files.iter().filter(|file| !file.source_ids.is_disjoint(new_ids));
    let get_day = |file: &EventFile| file.oldest.truncate_to(DAY);
    for day in BTreeSet::from_iter(new_files.clone().map(get_day)) {
        let is_affected = |file: &mut EventFile| get_day(file) == day && !file.source_ids.is_disjoint(old_ids);
        let old_files: Vec<_> = manifest.events.extract_if(.., is_affected).collect();
        if old_files.is_empty() {
            continue;
        }
        let day_files: Vec<_> = new_files.clone().filter(|file| get_day(file) == day).collect();
        let mut shared_fields = day_files[0].fields.clone();
        shared_fields.retain(|name| old_files.iter().all(|file| file.fields.contains(name)));
        let new_counts = Mutex::new(count_equal_events(store, &day_files, new_ids, &shared_fields)?);
        for old_file in old_files {
            periods.extend(list_periods(calendar, &old_file));
            let field_indexes: Vec<_> = shared_fields
                .iter()
                .filter_map(|name| old_file.fields.iter().position(|other| other == name))
                .collect();
            let is_duplicate = |event: &Event| {
                let fields = field_indexes.iter().map(|&index| &*event.fields[index]);
                let mut new_counts = new_counts.lock();
                let count = new_counts.get_mut(&events::hash_event_with_fields(event, fields));
                count.filter(|count| **count > 0).map(|count| *count -= 1).is_some()
            };
            let is_retained = |event: &Event, source_id| !old_ids.contains(&source_id) || !is_duplicate(event);
            manifest.events.extend(events::copy_events(store, std::slice::from_ref(&old_file), is_retained)?);
        }
    }
    Ok(periods)
}

/// Returns the number of events of `source_ids` with each hash.
fn count_equal_events(
    store: &Store,
    files: &[&EventFile],
    source_ids: &BTreeSet<SourceId>,
    field_names: &[String],
) -> Result<HashMap<u64, u32>> {
    let mut counts_by_hash = HashMap::default();
    for file in files {
        for batch in events::read_event_batches(store, file, field_names)? {
            batch?.for_each_event(|event, source_id| {
                if source_ids.contains(&source_id) {
                    *counts_by_hash.entry(events::hash_event(event)).or_default() += 1;
                }
            });
        }
    }
    Ok(counts_by_hash)
}
