//! The `events` table: one row for each request, partitioned by UTC day.

mod reader;
mod writer;

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::schema::Table;
use super::{EventFile, ManifestTransaction, SourceId, Store};
use crate::common::event::Event;
pub use reader::read_event_batches;
pub use writer::{EventFileSet, EventWriter};

/// Copies the events that `event_filter` accepts to staged files. All of `files` must have the same columns.
pub fn copy_events(
    store: &Store,
    files: &[EventFile],
    event_filter: impl Fn(&Event, SourceId) -> bool,
) -> Result<Vec<EventFile>> {
    let Some(first_file) = files.first() else { return Ok(Vec::new()) };
    let copies = EventFileSet::new(store, &first_file.fields, &first_file.stored_names);
    let mut writer = copies.create_writer();
    for file in files {
        for batch in read_event_batches(store, file, &first_file.fields)? {
            batch?.for_each_event(|event, source_id| {
                if event_filter(event, source_id) {
                    writer.push(event, &event.query, source_id);
                }
            });
            writer.flush_if_full()?;
        }
    }
    writer.flush()?;
    copies.finish()
}

/// Adds the staged event files that the transaction's manifest lists to their partitions.
pub fn assign_partition_paths(transaction: &mut ManifestTransaction) {
    let mut files = std::mem::take(&mut transaction.manifest.events);
    for events in files.iter_mut().filter(|events| events.file.is_staged()) {
        let utc_date = events.oldest.to_datetime().date_naive().to_string();
        events.file = transaction.add_file(&events.file, Table::Events, &[&utc_date]);
    }
    files.sort_by_key(|file| file.oldest);
    transaction.manifest.events = files;
}

/// Hashes the values that identify a request. The size and duration are excluded, because a partial line can lack them.
pub fn hash_event(event: &Event) -> u64 {
    hash_event_with_fields(event, event.fields.iter().map(|field| &**field))
}

/// Like [`hash_event`], with `fields` in place of the event's.
pub fn hash_event_with_fields<'e>(event: &'e Event, fields: impl Iterator<Item = &'e [u8]>) -> u64 {
    let texts = [&*event.method, &*event.host, &*event.path].into_iter().chain(fields);
    let seed = xxh3_64_with_seed(&event.timestamp.as_micros().to_le_bytes(), event.status.map_or(0, u64::from));
    texts.fold(seed, |hash, text| xxh3_64_with_seed(text, hash))
}
