//! The reasons why a record produces no event.

/// The serialized names are documented, and appear in `--json` output.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RejectionReason {
    Malformed,
    BadTime,
    InTheFuture,
    BadEncoding,
    TooLong,
    TooDeep,
}

impl RejectionReason {
    pub fn get_description(self) -> &'static str {
        match self {
            RejectionReason::Malformed => "not in the file's format (see `logs.format`)",
            RejectionReason::BadTime => "missing or invalid timestamp (see `logs.time` and `logs.time_format`)",
            RejectionReason::InTheFuture => "timestamp more than 24 hours in the future (check the server's clock)",
            RejectionReason::BadEncoding => "invalid UTF-8 (set `logs.encoding`)",
            RejectionReason::TooLong => "longer than the limit of 1 MiB",
            RejectionReason::TooDeep => "nested deeper than the limit of 64 levels",
        }
    }
}

#[derive(Clone, Copy)]
pub enum NonEvent {
    /// A header, a comment, a blank line, or a line that is not a request.
    Skipped,
    Rejected(RejectionReason),
}

pub const MALFORMED: NonEvent = NonEvent::Rejected(RejectionReason::Malformed);
