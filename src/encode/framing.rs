//! Separates a payload from the bytes around it. A client library varies those bytes where a job's are constant.

use std::borrow::Cow;
use std::io::Read;

use flate2::read::ZlibDecoder;

use super::{MAX_DECODED_BYTES, s2};
use crate::config::{Encoding, EntryConfig};

/// The signature, the type, the expiry time as `f64` and the version's length as `i32`. Both are -1, for unset.
const RAILS_STRING_HEADER: &[u8; 15] = b"\x00\x11\x02\0\0\0\0\0\0\xf0\xbf\xff\xff\xff\xff";
const RAILS_SIGNATURE: [u8; 2] = [0x00, 0x11];
const RAILS_COMPRESSED_FLAG: u8 = 0x80;
/// UTF-8, binary and ASCII.
const RAILS_STRING_TYPES: [u8; 3] = [2, 3, 4];
const GO_CACHE_UNCOMPRESSED: u8 = 0;
const GO_CACHE_S2: u8 = 1;
const OTHER_FRAMING: &str = "is in another encoding";

/// A client library's format around a payload.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Framing {
    Rails,
    GoRedisCache,
}

impl Framing {
    pub const ALL: [Framing; 2] = [Framing::Rails, Framing::GoRedisCache];

    fn from_entry(entry: &EntryConfig) -> Option<Framing> {
        Framing::ALL.into_iter().find(|framing| {
            entry.prefix == framing.get_prefix()
                && entry.suffix == framing.get_suffix()
                && (*framing == Framing::Rails || entry.encoding == Encoding::Msgpack)
        })
    }

    /// Returns the `prefix` with which a job writes this format.
    pub fn get_prefix(self) -> &'static [u8] {
        match self {
            Framing::Rails => RAILS_STRING_HEADER,
            Framing::GoRedisCache => &[],
        }
    }

    /// Returns the `suffix` with which a job writes this format.
    pub fn get_suffix(self) -> &'static [u8] {
        match self {
            Framing::Rails => &[],
            Framing::GoRedisCache => &[GO_CACHE_UNCOMPRESSED],
        }
    }

    /// The error is a predicate that describes the entry, such as "is in another encoding".
    pub fn extract_payload(self, bytes: &[u8]) -> Result<Cow<'_, [u8]>, &'static str> {
        match (self, bytes) {
            (Framing::Rails, _) => extract_rails_payload(bytes),
            (Framing::GoRedisCache, [payload @ .., GO_CACHE_UNCOMPRESSED]) => Ok(payload.into()),
            (Framing::GoRedisCache, [block @ .., GO_CACHE_S2]) => {
                s2::decompress_block(block).map(Cow::Owned).ok_or(OTHER_FRAMING)
            }
            (Framing::GoRedisCache, _) => Err(OTHER_FRAMING),
        }
    }
}

/// Removes the prefix and suffix of `entry`, or their equivalents. See [`Framing::extract_payload`] for the error.
pub fn extract_payload<'a>(entry: &EntryConfig, bytes: &'a [u8]) -> Result<Cow<'a, [u8]>, &'static str> {
    if let Some(framing) = Framing::from_entry(entry) {
        return framing.extract_payload(bytes);
    }
    let payload = bytes.strip_prefix(&entry.prefix[..]).and_then(|bytes| bytes.strip_suffix(&entry.suffix[..]));
    payload.map(Cow::Borrowed).ok_or(OTHER_FRAMING)
}

fn extract_rails_payload(bytes: &[u8]) -> Result<Cow<'_, [u8]>, &'static str> {
    let (header, payload) = bytes.split_at_checked(RAILS_STRING_HEADER.len()).ok_or(OTHER_FRAMING)?;
    let Some([type_code, .., version_length_high_byte]) = header.strip_prefix(&RAILS_SIGNATURE) else {
        return Err(OTHER_FRAMING);
    };
    if !RAILS_STRING_TYPES.contains(&(type_code & !RAILS_COMPRESSED_FLAG)) {
        return Err("is a serialized Ruby object");
    }
    // Rails accepts an entry without a version for every version, so ours would outlive a change of the record.
    if version_length_high_byte.cast_signed() >= 0 {
        return Err("has a Rails cache version");
    }
    if type_code & RAILS_COMPRESSED_FLAG == 0 {
        return Ok(payload.into());
    }
    let mut inflated = Vec::new();
    ZlibDecoder::new(payload).take(MAX_DECODED_BYTES as u64).read_to_end(&mut inflated).map_err(|_| OTHER_FRAMING)?;
    Ok(inflated.into())
}
