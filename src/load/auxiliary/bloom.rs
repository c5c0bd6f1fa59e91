//! A Bloom filter of a cache's valid ids, as one Redis string. `jobs/readers/bloom.py` reads it.

use std::f64::consts::LN_2;

use anyhow::{Result, ensure};
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::Publisher;
use crate::config::pattern::ParameterType;
use crate::config::{BloomConfig, CacheConfig};
use crate::encode::Value;
use crate::hydrate::Database;
use crate::redis::backend::StagedValue;
use crate::route::id;

/// The header is text, padded with spaces: `bloom1`, the bit count, the hash count, and the watermark or `-`.
const HEADER_BYTES: usize = 64;
const MAX_STRING_BYTES: usize = 512 << 20;
const MIN_CAPACITY: u64 = 100;
/// During the swap, Redis holds the old filter, the new one and two staging keys.
const PEAK_COPY_COUNT: usize = 4;

#[derive(Debug, Serialize)]
pub struct BloomReport {
    pub key: String,
    pub ids: u64,
    pub bytes: usize,
}

#[derive(Default)]
struct IdStatistics {
    count: u64,
    /// `None` unless the ids are integers.
    max_id: Option<i128>,
}

struct FilterLayout {
    bit_count: u64,
    hash_count: u64,
}

impl FilterLayout {
    fn new(id_count: u64, false_positive_rate: f64) -> FilterLayout {
        let optimal_bit_count = id_count.max(MIN_CAPACITY) as f64 * -false_positive_rate.ln() / (LN_2 * LN_2);
        FilterLayout {
            bit_count: (optimal_bit_count as u64).next_multiple_of(8),
            hash_count: -false_positive_rate.log2().round() as u64,
        }
    }

    /// Uses double hashing, with the first two 48-bit big-endian words of the id's SHA-256.
    fn insert_id(&self, bits: &mut [u8], id: &[u8]) {
        let digest = Sha256::digest(id);
        let read_word = |bytes: &[u8]| bytes.iter().fold(0, |word, &byte| (word << 8) | u64::from(byte));
        let start = read_word(&digest[..6]);
        let step = read_word(&digest[6..12]);
        for round in 0..self.hash_count {
            let bit_index = (start + round * step) % self.bit_count;
            bits[bit_index as usize / 8] |= 0x80 >> (bit_index % 8);
        }
    }
}

/// Returns the row's first column in the canonical form that a route gives an id.
fn extract_id(id_type: ParameterType, row: &Value) -> Option<Vec<u8>> {
    let Value::Map(columns) = row else { return None };
    let (_, value) = columns.first()?;
    let mut canonical_id = Vec::new();
    let is_valid = *value != Value::Null && id::append_canonical_value(id_type, &value.to_text(), &mut canonical_id);
    is_valid.then_some(canonical_id)
}

/// Runs `bloom.sql` twice: to size the filter, and to fill it.
pub(super) fn publish_filter(
    publisher: &mut Publisher,
    cache: &CacheConfig,
    config: &BloomConfig,
    database: &mut Database,
) -> Result<()> {
    let id_type = cache.parameters[0].kind;
    let statistics = database.fold_rows(&config.sql, IdStatistics::default, |statistics, row| {
        let Some(id) = extract_id(id_type, &row) else { return };
        statistics.count += 1;
        if id_type == ParameterType::Int {
            statistics.max_id = statistics.max_id.max(String::from_utf8_lossy(&id).parse().ok());
        }
    })?;
    let layout = FilterLayout::new(statistics.count, config.false_positive_rate);
    let bitmap_bytes = layout.bit_count as usize / 8;
    let size_bytes = HEADER_BYTES + bitmap_bytes;
    ensure!(
        size_bytes < MAX_STRING_BYTES,
        "the Bloom filter of cache `{}` needs {size_bytes} bytes, over Redis's limit of 512 MiB: raise `false_positives`",
        cache.name
    );
    // Readers accept every id above the watermark. With no rows, that is every integer.
    let watermark = match statistics.max_id {
        Some(max_id) => (max_id - i128::from(config.trailing_id_count)).to_string(),
        None if id_type == ParameterType::Int => i64::MIN.to_string(),
        None => "-".into(),
    };
    let header = format!("{:HEADER_BYTES$}", format!("bloom1 {} {} {watermark}", layout.bit_count, layout.hash_count));
    let add_row = |bits: &mut Vec<u8>, row: Value| {
        if let Some(id) = extract_id(id_type, &row) {
            layout.insert_id(bits, &id);
        }
    };
    let mut build_bits = || database.fold_rows(&config.sql, || vec![0; bitmap_bytes], add_row);
    let value = StagedValue::Bitmap { header: &header, build_bits: &mut build_bits };
    if publisher.publish_key(&config.key, value, PEAK_COPY_COUNT * size_bytes)? {
        publisher.report.filters.push(BloomReport {
            key: config.key.clone(),
            ids: statistics.count,
            bytes: size_bytes,
        });
    }
    Ok(())
}
