//! The checkpoints during a scan: how to find a file's, which are locked, and which have changed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use foldhash::{HashMap, HashSet};
use xxhash_rust::xxh3::xxh3_64;

use super::fingerprint::{Head, WINDOW_HASH_DIGITS};
use super::input::Input;
use super::scan::FileRead;
use crate::store::{LogCheckpoint, SourceId};

#[derive(Default)]
pub struct CheckpointIndex {
    checkpoints_by_key: BTreeMap<ContentKey, Vec<LogCheckpoint>>,
    /// Each `partial_head_length`. A longer file's head differs from that of such a checkpoint.
    partial_head_lengths: BTreeSet<u32>,
    ids_by_file_digest: HashMap<u64, SourceId>,
    locked_keys: Vec<ContentKey>,
    locked_ids: HashSet<SourceId>,
    /// In order of completion.
    pub reads: Vec<FileRead>,
    changed_heads: BTreeSet<u64>,
    /// For each source, an input that contained all the content up to its checkpoint.
    pub complete_inputs: HashMap<SourceId, Input>,
    /// The sources that an input matched.
    pub matched_ids: BTreeSet<SourceId>,
    /// The sources and partial lines whose events the commit must delete.
    pub retracted_ids: BTreeSet<SourceId>,
    /// The sources that this scan created.
    pub created_ids: BTreeSet<SourceId>,
}

/// Exclusive access to the checkpoints that a file may match.
pub struct HeadLock {
    key: ContentKey,
    /// Longest first.
    pub candidates: Vec<LogCheckpoint>,
}

/// Many logs can share a head, such as a CSV header, so the window hashes distinguish them.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct ContentKey {
    head_hash: u64,
    window_hashes: String,
}

impl ContentKey {
    fn from_checkpoint(checkpoint: &LogCheckpoint) -> ContentKey {
        ContentKey { head_hash: checkpoint.head_hash, window_hashes: checkpoint.window_hashes.clone() }
    }

    fn starts_with(&self, prefix: &ContentKey) -> bool {
        self.head_hash == prefix.head_hash && self.window_hashes.starts_with(&prefix.window_hashes)
    }
}

impl CheckpointIndex {
    pub fn new(checkpoints: &[LogCheckpoint]) -> CheckpointIndex {
        let mut index = CheckpointIndex::default();
        for checkpoint in checkpoints {
            index.insert(checkpoint.clone());
        }
        index
    }

    fn insert(&mut self, checkpoint: LogCheckpoint) {
        self.ids_by_file_digest.extend(checkpoint.file_digests.iter().map(|&digest| (digest, checkpoint.source_id)));
        self.partial_head_lengths.extend(checkpoint.partial_head_length);
        self.checkpoints_by_key.entry(ContentKey::from_checkpoint(&checkpoint)).or_default().push(checkpoint);
    }

    /// Returns whether a file with `file_digest` was read before. If so, records that `input` matches its source.
    pub fn match_file_digest(&mut self, file_digest: u64, input: &Input) -> bool {
        let Some(&source_id) = self.ids_by_file_digest.get(&file_digest) else { return false };
        self.matched_ids.insert(source_id);
        self.complete_inputs.entry(source_id).or_insert_with(|| input.clone());
        true
    }

    /// Returns the checkpoints whose window hashes are a prefix or an extension of those in `key`.
    fn find_checkpoints(&self, key: &ContentKey) -> Vec<&LogCheckpoint> {
        let mut checkpoints = Vec::new();
        let mut prefix = ContentKey { head_hash: key.head_hash, window_hashes: String::new() };
        if self.checkpoints_by_key.range(&prefix..).next().is_none_or(|(first, _)| !first.starts_with(&prefix)) {
            return checkpoints;
        }
        for offset in (0..key.window_hashes.len()).step_by(WINDOW_HASH_DIGITS) {
            checkpoints.extend(self.checkpoints_by_key.get(&prefix).into_iter().flatten());
            prefix.window_hashes += &key.window_hashes[offset..][..WINDOW_HASH_DIGITS];
        }
        let following = self.checkpoints_by_key.range((Bound::Included(key), Bound::Unbounded));
        checkpoints.extend(following.take_while(|(other, _)| other.starts_with(key)).flat_map(|(_, group)| group));
        checkpoints
    }

    /// `window_hashes` are those of `sample`. Returns `None` while a file that may have the same content is being
    /// read, because its checkpoint may cover this file.
    pub fn try_lock_heads(&mut self, sample: &[u8], head: Head, window_hashes: String) -> Option<HeadLock> {
        let prefixes = self.partial_head_lengths.iter().map_while(|&length| sample.get(..length as usize));
        let head_hashes: BTreeSet<_> = prefixes.map(xxh3_64).chain([head.hash]).chain(head.header_hash).collect();
        let mut key = ContentKey { head_hash: head.hash, window_hashes };
        let mut candidates = Vec::new();
        for head_hash in head_hashes {
            key.head_hash = head_hash;
            let checkpoints = self.find_checkpoints(&key).into_iter();
            candidates.extend(checkpoints.filter(|checkpoint| head.is_match(sample, checkpoint)).cloned());
        }
        key.head_hash = head.hash;
        if self.locked_keys.iter().any(|locked| locked.starts_with(&key) || key.starts_with(locked))
            || candidates.iter().any(|candidate| self.locked_ids.contains(&candidate.source_id))
        {
            return None;
        }
        self.locked_keys.push(key.clone());
        self.locked_ids.extend(candidates.iter().map(|candidate| candidate.source_id));
        candidates.sort_by_key(|candidate| Reverse(candidate.get_end_offset()));
        Some(HeadLock { key, candidates })
    }

    pub fn unlock_heads(&mut self, lock: HeadLock) {
        self.locked_keys.retain(|locked| *locked != lock.key);
        for candidate in lock.candidates {
            self.locked_ids.remove(&candidate.source_id);
        }
    }

    pub fn replace_checkpoint(&mut self, old: Option<&LogCheckpoint>, new: LogCheckpoint) {
        self.matched_ids.insert(new.source_id);
        if old == Some(&new) {
            return;
        }
        if let Some(old) = old {
            let same_key = self.checkpoints_by_key.entry(ContentKey::from_checkpoint(old)).or_default();
            same_key.retain(|checkpoint| checkpoint.source_id != old.source_id);
            self.changed_heads.insert(old.head_hash);
        }
        self.changed_heads.insert(new.head_hash);
        self.insert(new);
    }

    pub fn list_checkpoints(&self) -> impl Iterator<Item = &LogCheckpoint> {
        self.checkpoints_by_key.values().flatten()
    }

    pub fn has_changes(&self) -> bool {
        !self.changed_heads.is_empty()
    }

    fn has_changed_head(&self, checkpoint: &LogCheckpoint) -> bool {
        self.changed_heads.contains(&checkpoint.head_hash)
    }

    /// Whether `base` and `latest` differ for a head that this scan changed. If so, another writer read the same lines.
    pub fn has_conflict(&self, base: &[LogCheckpoint], latest: &[LogCheckpoint]) -> bool {
        let is_relevant = |checkpoint: &&LogCheckpoint| self.has_changed_head(checkpoint);
        base.iter().filter(is_relevant).ne(latest.iter().filter(is_relevant))
    }

    /// Replaces the checkpoints in `stored` whose heads this scan changed.
    pub fn apply_changes(&self, stored: &mut Vec<LogCheckpoint>) {
        stored.retain(|checkpoint| !self.has_changed_head(checkpoint));
        stored.extend(self.list_checkpoints().filter(|checkpoint| self.has_changed_head(checkpoint)).cloned());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ingest::fingerprint::ContentFingerprint;

    fn build_checkpoint(content: &str) -> LogCheckpoint {
        let head = Head::from_sample(content.as_bytes());
        let mut fingerprint = ContentFingerprint::default();
        fingerprint.append_bytes(content.as_bytes());
        LogCheckpoint {
            source_id: SourceId::generate(),
            head_hash: head.hash,
            partial_head_length: head.partial_length,
            window_hashes: fingerprint.window_hashes,
            ..LogCheckpoint::default()
        }
    }

    #[test]
    fn files_with_shared_header_or_no_newline_have_one_candidate_and_lock_independently() {
        let format_csv =
            |index| format!("time,path,p50,p90,p95,p99\n{}", format!("17723232{index:02},/p/1,1,2,3,4\n").repeat(3));
        let format_row = |index| format!("time,path,p50,p90,p95,p99\n17723232{index:02},/p/2,1,2,3,4\n");
        let format_line = |index| format!("{{\"time\":17723232{index:02},\"path\":\"/p/1\"}}");
        let contents: Vec<_> =
            (0..50).flat_map(|index| [format_csv(index), format_row(index), format_line(index)]).collect();
        let checkpoints: Vec<_> = contents.iter().map(|content| build_checkpoint(content)).collect();
        let mut index = CheckpointIndex::new(&checkpoints);
        for (content, checkpoint) in contents.iter().zip(checkpoints) {
            let head = Head::from_sample(content.as_bytes());
            let mut try_lock = || index.try_lock_heads(content.as_bytes(), head, checkpoint.window_hashes.clone());
            assert_eq!(try_lock().unwrap().candidates, std::slice::from_ref(&checkpoint));
            assert!(try_lock().is_none());
        }
    }

    #[test]
    fn checkpoint_whose_head_is_a_header_still_matches() {
        let header = "time,path,p50,p90,p95,p99\n";
        let content = format!("{header}1772323200,/p/1,1,2,3,4\n");
        let checkpoint = LogCheckpoint { head_hash: xxh3_64(header.as_bytes()), ..build_checkpoint(&content) };
        let mut index = CheckpointIndex::new(std::slice::from_ref(&checkpoint));
        let head = Head::from_sample(content.as_bytes());
        let lock = index.try_lock_heads(content.as_bytes(), head, checkpoint.window_hashes.clone());
        assert_eq!(lock.unwrap().candidates, [checkpoint]);
    }
}
