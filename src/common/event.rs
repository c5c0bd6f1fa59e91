//! One request, as parsers produce it, routes read it and the store keeps it.

use std::borrow::Cow;

use super::time::Timestamp;

/// The columns that every event has.
pub const EVENT_COLUMNS: [&str; 8] = ["ts", "method", "host", "path", "query", "status", "bytes", "duration_ms"];

/// Valid UTF-8, held as bytes so that parsers need not validate it twice. Empty means absent.
pub type Text<'a> = Cow<'a, [u8]>;

#[derive(Debug, Default, Clone)]
pub struct Event<'a> {
    pub timestamp: Timestamp,
    pub method: Text<'a>,
    pub host: Text<'a>,
    /// Still percent-encoded, so that an edited route decodes stored events as it would the log.
    pub path: Text<'a>,
    pub query: Text<'a>,
    pub status: Option<u16>,
    pub bytes: Option<i64>,
    pub duration_ms: Option<f64>,
    /// In the order of `Job::fields`.
    pub fields: Vec<Text<'a>>,
}

impl Event<'_> {
    pub fn into_owned(self) -> Event<'static> {
        let to_owned = |text: Text| Cow::Owned(text.into_owned());
        Event {
            timestamp: self.timestamp,
            method: to_owned(self.method),
            host: to_owned(self.host),
            path: to_owned(self.path),
            query: to_owned(self.query),
            status: self.status,
            bytes: self.bytes,
            duration_ms: self.duration_ms,
            fields: self.fields.into_iter().map(to_owned).collect(),
        }
    }
}
