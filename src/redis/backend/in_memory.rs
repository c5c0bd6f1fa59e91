//! A [`CacheBackend`] for tests: one node with a simulated clock, which injects the faults that its caller chooses.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail};

use super::{
    CacheBackend, ConditionalWrite, EntryRef, FinalAction, Finalization, HashField, HashPageVisitor, KeyExpiration,
    KeyTtl, NodeStatus, StagedValue, StoredValue, WriteResult,
};

const MAX_MEMORY_BYTES: i64 = 1 << 30;

struct StoredEntry {
    value: Vec<u8>,
    is_hash: bool,
    expiry_time: Option<Duration>,
}

#[derive(Default)]
pub struct Keyspace {
    elapsed: Duration,
    entries: BTreeMap<Vec<u8>, StoredEntry>,
    /// Metadata keys do not expire.
    lists: BTreeMap<String, Vec<Vec<u8>>>,
    hashes: BTreeMap<String, BTreeMap<Vec<u8>, Vec<u8>>>,
}

impl Keyspace {
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    pub fn advance_time(&mut self, duration: Duration) {
        self.elapsed += duration;
        self.entries.retain(|_, entry| entry.expiry_time.is_none_or(|expiry_time| expiry_time > self.elapsed));
    }

    pub fn get_value(&self, key: &[u8]) -> Option<&[u8]> {
        self.entries.get(key).map(|entry| &entry.value[..])
    }

    pub fn set_entry(&mut self, entry: EntryRef, ttl: Option<Duration>) {
        let expiry_time = ttl.map(|ttl| self.elapsed + ttl);
        let stored = StoredEntry { value: entry.value.into(), is_hash: entry.is_hash, expiry_time };
        self.entries.insert(entry.key.into(), stored);
    }

    /// Deletes or evicts an entry.
    pub fn remove_entry(&mut self, key: &[u8]) {
        self.entries.remove(key);
    }

    pub fn evict_metadata(&mut self) {
        self.lists.clear();
        self.hashes.clear();
    }

    fn read_value(&self, entry: EntryRef) -> StoredValue {
        match self.entries.get(entry.key) {
            None => StoredValue::Missing,
            Some(stored) if stored.is_hash == entry.is_hash => StoredValue::Value(stored.value.clone()),
            Some(_) => StoredValue::OtherType,
        }
    }

    fn compare_and_set(&mut self, write: &ConditionalWrite) -> WriteResult {
        let stored = self.read_value(write.entry);
        if stored != StoredValue::Missing && stored != *write.expected {
            return WriteResult::Conflict;
        }
        self.set_entry(write.entry, Some(write.ttl));
        WriteResult::Written
    }

    fn finalize_entry(&mut self, &Finalization { entry, action }: &Finalization) -> bool {
        if self.read_value(entry) != StoredValue::Value(entry.value.into()) {
            return false;
        }
        match action {
            FinalAction::Expire(ttl) => self.set_entry(entry, Some(ttl)),
            FinalAction::Persist => self.set_entry(entry, None),
            FinalAction::Unlink => self.remove_entry(entry.key),
        }
        true
    }

    pub fn get_ttl(&self, key: &[u8]) -> KeyTtl {
        let Some(entry) = self.entries.get(key) else { return KeyTtl::Missing };
        entry.expiry_time.map_or(KeyTtl::Persistent, |expiry_time| KeyTtl::Remaining(expiry_time - self.elapsed))
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum InjectedFault {
    /// The command is applied and its reply is lost, so the client sends it again.
    LostReply,
    /// The command is rejected if it allocates.
    OutOfMemory,
    /// The command is not applied, and the call fails.
    Disconnect,
}

/// Owns the keyspace, and decides what happens between commands.
pub trait Simulator {
    /// Runs concurrent activity, such as evictions, and returns the fault for the next command.
    fn prepare_command(&self) -> Option<InjectedFault>;

    fn access_keyspace<T>(&self, operation: impl FnOnce(&mut Keyspace) -> T) -> T;
}

pub struct InMemoryBackend<'a, S>(pub &'a S);

impl<S: Simulator> InMemoryBackend<'_, S> {
    /// `oom_reply` is `None` for a command that does not allocate.
    fn execute_command<T>(&self, mut oom_reply: Option<T>, command: impl Fn(&mut Keyspace) -> T) -> Result<T> {
        loop {
            match self.0.prepare_command() {
                Some(InjectedFault::Disconnect) => bail!("injected disconnect"),
                Some(InjectedFault::LostReply) => drop(self.0.access_keyspace(&command)),
                Some(InjectedFault::OutOfMemory) if let Some(reply) = oom_reply.take() => return Ok(reply),
                _ => return Ok(self.0.access_keyspace(&command)),
            }
        }
    }
}

impl<S: Simulator> CacheBackend for InMemoryBackend<'_, S> {
    fn read_values(&mut self, entries: &[EntryRef]) -> Result<Vec<StoredValue>> {
        entries.iter().map(|entry| self.execute_command(None, |keyspace| keyspace.read_value(*entry))).collect()
    }

    fn compare_and_set(&mut self, writes: &[ConditionalWrite]) -> Result<Vec<WriteResult>> {
        let oom_reply = Some(WriteResult::OutOfMemory);
        writes.iter().map(|write| self.execute_command(oom_reply, |keyspace| keyspace.compare_and_set(write))).collect()
    }

    fn finalize_entries(&mut self, finalizations: &[Finalization]) -> Result<Vec<bool>> {
        let finalize = |finalization| self.execute_command(None, |keyspace| keyspace.finalize_entry(finalization));
        finalizations.iter().map(finalize).collect()
    }

    fn get_ttls(&mut self, keys: &[&[u8]]) -> Result<Vec<KeyTtl>> {
        keys.iter().map(|key| self.execute_command(None, |keyspace| keyspace.get_ttl(key))).collect()
    }

    fn expire_persistent_keys(&mut self, expirations: &[KeyExpiration]) -> Result<()> {
        expirations.iter().try_for_each(|expiration| {
            self.execute_command(None, |keyspace| {
                if let Some(entry) = keyspace.entries.get_mut(expiration.key) {
                    entry.expiry_time.get_or_insert(keyspace.elapsed + expiration.ttl);
                }
            })
        })
    }

    fn unlink_key(&mut self, key: &str) -> Result<bool> {
        self.execute_command(None, |keyspace| keyspace.entries.remove(key.as_bytes()).is_some())
    }

    fn build_and_swap(&mut self, key: &str, _value: StagedValue, _ttl: Duration) -> Result<WriteResult> {
        bail!("cannot write {key}: the in-memory backend has no sorted sets or bitmaps")
    }

    fn list_masters(&mut self) -> Result<Vec<usize>> {
        Ok(vec![0])
    }

    fn get_node_index(&self, _key: &[u8]) -> usize {
        0
    }

    fn get_node_address(&self, _node_index: usize) -> &str {
        "in-memory"
    }

    fn get_node_status(&mut self, _node_index: usize) -> Result<NodeStatus> {
        self.execute_command(None, |_| NodeStatus { max_memory_bytes: MAX_MEMORY_BYTES, ..NodeStatus::default() })
    }

    fn read_list(&mut self, key: &str, start_index: usize, count: usize) -> Result<Vec<Vec<u8>>> {
        self.execute_command(None, |keyspace| {
            keyspace.lists.get(key).into_iter().flatten().skip(start_index).take(count).cloned().collect()
        })
    }

    fn queue_list_append(&mut self, key: &str, element: &[u8], _min_ttl: Duration) -> Result<()> {
        self.execute_command(Some(()), |keyspace| keyspace.lists.entry(key.into()).or_default().push(element.into()))
    }

    fn remove_list_prefix(&mut self, key: &str, count: usize, last_element: &[u8]) -> Result<()> {
        self.execute_command(None, |keyspace| {
            let list = keyspace.lists.entry(key.into()).or_default();
            if list.get(count - 1).is_some_and(|element| element == last_element) {
                list.drain(..count);
            }
        })
    }

    fn for_each_hash_page(&mut self, key: &str, visit_page: &mut HashPageVisitor) -> Result<()> {
        let fields = self.execute_command(None, |keyspace| keyspace.hashes.get(key).cloned().unwrap_or_default())?;
        visit_page(self, fields.into_iter().map(|(name, value)| HashField { name, value }).collect())
    }

    fn queue_expiring_hash_field(&mut self, key: &str, field: &HashField, _ttl: Duration) -> Result<()> {
        self.set_hash_fields(key, std::slice::from_ref(field)).map(drop)
    }

    fn set_hash_fields(&mut self, key: &str, fields: &[HashField]) -> Result<WriteResult> {
        if fields.is_empty() {
            return Ok(WriteResult::Written);
        }
        self.execute_command(Some(WriteResult::OutOfMemory), |keyspace| {
            let hash = keyspace.hashes.entry(key.into()).or_default();
            hash.extend(fields.iter().map(|field| (field.name.clone(), field.value.clone())));
            WriteResult::Written
        })
    }

    fn queue_hash_field_deletion(&mut self, key: &str, names: &[&[u8]]) -> Result<()> {
        self.execute_command(None, |keyspace| {
            keyspace.hashes.entry(key.into()).or_default().retain(|name, _| !names.contains(&&name[..]));
        })
    }
}
