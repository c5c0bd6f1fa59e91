//! A bounded sample of the keys in each Redis database.

use anyhow::Result;

use crate::redis::backend::{CacheBackend, EntryRef, StoredValue};
use crate::redis::{Client, Info};

/// Limits the load on a production server.
const MAX_SCANNED_KEY_COUNT: usize = 50_000;
const SCAN_PAGE_SIZE: usize = 1000;
const MAX_DATABASE_COUNT: usize = 16;
/// Matching a key takes quadratic time in its number of separators.
const MAX_KEY_LENGTH: usize = 300;

pub struct KeySample {
    /// Connected to the sampled database.
    pub client: Client,
    /// The UTF-8 keys of the first master, without preheat's metadata keys.
    pub keys: Vec<String>,
}

/// The content of a string or a hash. A hash is in the form of `encode::pack_hash`.
pub struct StoredEntry {
    pub bytes: Vec<u8>,
    pub is_hash: bool,
}

/// Samples the client's database, and then the other non-empty ones.
pub fn sample_databases(client: &mut Client) -> Result<Vec<KeySample>> {
    let own_database = client.server.get_database_number();
    let mut other_databases = Info::query_node(client, 0)?.map(|info| info.get_database_numbers()).unwrap_or_default();
    other_databases.retain(|&database| database != own_database);
    let mut samples = Vec::new();
    for database in std::iter::once(own_database).chain(other_databases).take(MAX_DATABASE_COUNT) {
        // An ACL can deny `SELECT`.
        let Ok(mut client) = Client::connect(&client.server.with_database(database)) else { continue };
        let keys = scan_keys(&mut client)?;
        tracing::debug!(database, key_count = keys.len(), "sampled the keys of a Redis database");
        samples.push(KeySample { client, keys });
    }
    Ok(samples)
}

fn scan_keys(client: &mut Client) -> Result<Vec<String>> {
    let node = client.discover_masters()?[0];
    let mut keys = Vec::new();
    let mut cursor = 0u64;
    for _ in 0..MAX_SCANNED_KEY_COUNT / SCAN_PAGE_SIZE {
        let mut command = redis::cmd("SCAN");
        command.arg(cursor).arg("COUNT").arg(SCAN_PAGE_SIZE);
        let Some((next_cursor, page)) = client.query_node::<(u64, Vec<Vec<u8>>)>(node, &command)? else { break };
        let texts = page.into_iter().filter_map(|key| String::from_utf8(key).ok());
        keys.extend(texts.filter(|key| key.len() <= MAX_KEY_LENGTH && !key.starts_with("preheat:")));
        cursor = next_cursor;
        if cursor == 0 {
            break;
        }
    }
    // `SCAN` can return a key twice.
    keys.sort();
    keys.dedup();
    Ok(keys)
}

impl KeySample {
    pub fn get_database_number(&self) -> i64 {
        self.client.server.get_database_number()
    }

    /// Returns `None` if the key is missing, or is neither a string nor a hash.
    pub fn read_entry(&mut self, key: &str) -> Result<Option<StoredEntry>> {
        for is_hash in [false, true] {
            match self.client.read_values(&[EntryRef { key: key.as_bytes(), value: &[], is_hash }])?.pop() {
                Some(StoredValue::Value(bytes)) => return Ok(Some(StoredEntry { bytes, is_hash })),
                Some(StoredValue::OtherType) => {}
                _ => break,
            }
        }
        Ok(None)
    }
}
