//! Deletes the entries of earlier loads that no longer match a row.

use anyhow::Result;

use crate::load::batch::Batch;
use crate::load::context::LoadContext;
use crate::load::outcome::EntryOutcome;
use crate::redis::backend::{CacheBackend, EntryRef, Finalization, StoredValue};

/// Unlinks entries that an earlier load wrote, unless this load may not write.
pub fn unlink_owned_entries(context: &LoadContext, backend: &mut dyn CacheBackend, entries: &[EntryRef]) -> Result<()> {
    if context.mode.can_write() {
        backend.finalize_entries(&entries.iter().copied().map(Finalization::unlink).collect::<Vec<_>>())?;
        entries.iter().for_each(|&entry| context.ownership.write_log.supersede_entry(entry));
    }
    Ok(())
}

/// Reads `entries`. An owned entry of the other type is unlinked and returned as missing: a hash's absent marker is a
/// string.
pub fn read_values_of_same_type(
    context: &LoadContext,
    backend: &mut dyn CacheBackend,
    entries: &[EntryRef],
) -> Result<Vec<StoredValue>> {
    let mut stored_values = backend.read_values(entries)?;
    let mismatches: Vec<_> =
        (0..entries.len()).filter(|&index| stored_values[index] == StoredValue::OtherType).collect();
    let retyped_entries: Vec<_> = mismatches.iter().map(|&index| entries[index].with_other_type()).collect();
    let retyped_values = backend.read_values(&retyped_entries)?;
    let mut owned_entries = Vec::new();
    for ((index, entry), stored_value) in mismatches.into_iter().zip(retyped_entries).zip(&retyped_values) {
        if let Some(owned_entry) = context.ownership.find_owned_entry(entry, stored_value) {
            owned_entries.push(owned_entry);
            stored_values[index] = StoredValue::Missing;
        }
    }
    unlink_owned_entries(context, backend, &owned_entries)?;
    Ok(stored_values)
}

/// Returns the keys where an earlier load may have left an obsolete entry, each with its entry's index: those of
/// `unwritable` entries, and the previous keys of rows whose key has changed.
fn list_candidates<'a>(
    context: &'a LoadContext,
    batch: &'a Batch,
    unwritable: &[EntryOutcome],
) -> (Vec<usize>, Vec<EntryRef<'a>>) {
    let mut candidates = Vec::new();
    if !context.ownership.is_empty() {
        let entries =
            unwritable.iter().map(|entry| (entry.entry_index, batch.entries[entry.entry_index].as_entry_ref()));
        candidates.extend(entries.filter(|(_, entry)| !entry.key.is_empty()));
    }
    let write_log = &context.ownership.write_log;
    if write_log.has_key_records() {
        for (entry_index, entry) in batch.entries.iter().enumerate() {
            if let Some(previous_key) = write_log.find_key(context.get_entry_handle(batch, entry))
                && previous_key != entry.key
            {
                candidates.push((entry_index, EntryRef { key: previous_key, ..entry.as_entry_ref() }));
            }
        }
    }
    candidates.into_iter().unzip()
}

/// Returns, for each entry of `batch`, whether an obsolete entry of it was deleted.
pub fn delete_obsolete_entries(
    context: &LoadContext,
    backend: &mut dyn CacheBackend,
    batch: &Batch,
    unwritable: &[EntryOutcome],
) -> Result<Vec<bool>> {
    let (entry_indexes, candidates) = list_candidates(context, batch, unwritable);
    let stored_values = backend.read_values(&candidates)?;
    let mut owned_entries = Vec::new();
    let mut is_removed = vec![false; batch.entries.len()];
    for ((entry_index, candidate), stored_value) in entry_indexes.into_iter().zip(candidates).zip(&stored_values) {
        if let Some(owned_entry) = context.ownership.find_owned_entry(candidate, stored_value) {
            owned_entries.push(owned_entry);
            is_removed[entry_index] = true;
        }
    }
    unlink_owned_entries(context, backend, &owned_entries)?;
    Ok(is_removed)
}
