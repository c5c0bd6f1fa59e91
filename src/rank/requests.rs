//! The stored events of a time range, routed to the job's caches.

use std::ops::Range;

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::common::event::Event;
use crate::common::time::Timestamp;
use crate::config::Job;
use crate::route::Router;
use crate::store::{EventFile, Manifest, Store, events};

/// Identifies an id among those of all caches.
pub fn hash_id(cache_index: usize, id: &[u8]) -> u64 {
    xxh3_64_with_seed(id, cache_index as u64)
}

/// Returns the files that overlap `time_range`.
pub fn list_event_files<'a>(
    manifest: &'a Manifest,
    time_range: &Range<Timestamp>,
) -> impl Iterator<Item = &'a EventFile> + use<'a> {
    let Range { start, end } = *time_range;
    manifest.events.iter().filter(move |events| events.newest >= start && events.oldest < end)
}

/// Calls `visit` with the event, the index into `Job::caches` and the id of each match, in no particular order.
pub fn for_each_request(
    job: &Job,
    store: &Store,
    manifest: &Manifest,
    time_range: &Range<Timestamp>,
    mut visit: impl FnMut(&Event, usize, &[u8]),
) -> Result<()> {
    let mut router = Router::new(job);
    for file in list_event_files(manifest, time_range) {
        for batch in events::read_event_batches(store, file, &job.extra_fields)? {
            batch?.for_each_event(|event, _| {
                if time_range.contains(&event.timestamp) {
                    router.route_event(event, |cache_index, id| visit(event, cache_index, id));
                }
            });
        }
    }
    Ok(())
}
