//! Error kinds. The kind decides the exit code, whether to retry, and whether one id or the whole stage fails.
//!
//! Errors travel as `anyhow::Error`, so that callers can add context. A kind is attached where the cause is known.

use std::fmt;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// Invalid arguments or an invalid job file.
    Usage,
    /// Another run holds the lock.
    LockHeld,
    /// A server is unavailable for now, as in a restart or a failover. The same request may succeed later.
    Transient,
    /// One id or row cannot be read or encoded. The server and the other rows are unaffected.
    InvalidData,
    /// The stop flag ended a wait.
    Interrupted,
    /// Any other failure, and the kind of an error that has none attached.
    Permanent,
}

/// The process exit code.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
#[serde(into = "u8")]
pub enum ExitStatus {
    #[default]
    Success = 0,
    Failure = 1,
    Usage = 2,
    /// The command completed, and reported warnings.
    Warning = 3,
    LockHeld = 4,
}

impl From<ExitStatus> for u8 {
    fn from(status: ExitStatus) -> u8 {
        status as u8
    }
}

impl ExitStatus {
    pub fn from_warnings(warnings: &[String]) -> ExitStatus {
        if warnings.is_empty() { ExitStatus::Success } else { ExitStatus::Warning }
    }

    pub fn from_error(error: &anyhow::Error) -> ExitStatus {
        match ErrorKind::from_error(error) {
            ErrorKind::Usage => ExitStatus::Usage,
            ErrorKind::LockHeld => ExitStatus::LockHeld,
            _ => ExitStatus::Failure,
        }
    }
}

/// Carries a kind in an error chain, and adds no message.
#[derive(Debug)]
struct ClassifiedError {
    kind: ErrorKind,
    inner: anyhow::Error,
}

impl fmt::Display for ClassifiedError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.inner.fmt(formatter)
    }
}

impl std::error::Error for ClassifiedError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.inner.source()
    }
}

impl ErrorKind {
    /// Returns the kind that was attached last.
    pub fn from_error(error: &anyhow::Error) -> ErrorKind {
        let classified = error.chain().find_map(|cause| cause.downcast_ref::<ClassifiedError>());
        classified.map_or(ErrorKind::Permanent, |classified| classified.kind)
    }

    /// Attaches this kind to `error`.
    pub fn wrap_error(self, error: impl Into<anyhow::Error>) -> anyhow::Error {
        ClassifiedError { kind: self, inner: error.into() }.into()
    }
}

/// Builds an error from an [`ErrorKind`] variant and a format string.
macro_rules! build_error {
    ($kind:ident, $($message:tt)*) => {
        $crate::common::error::ErrorKind::$kind.wrap_error(anyhow::Error::msg(format!($($message)*)))
    };
}
pub(crate) use build_error;

/// Builds an [`ErrorKind::Usage`] error from a format string.
macro_rules! usage_error {
    ($($message:tt)*) => { $crate::common::error::build_error!(Usage, $($message)*) };
}
pub(crate) use usage_error;

/// Formats an error and its causes on one line, omitting a cause that an outer message already contains.
pub fn format_error(error: &anyhow::Error) -> String {
    let causes = error.chain().map(|cause| cause.to_string());
    causes
        .reduce(|line, cause| if line.contains(&cause) { line } else { format!("{line}: {cause}") })
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kind_survives_context_and_adds_no_message() {
        let cause = anyhow::anyhow!("connection reset").context("cannot read");
        let error = ErrorKind::Transient.wrap_error(cause).context("cache `product`");
        assert_eq!(ErrorKind::from_error(&error), ErrorKind::Transient);
        assert_eq!(format_error(&error), "cache `product`: cannot read: connection reset");
    }

    #[test]
    fn outermost_kind_decides_exit_status() {
        let error = ErrorKind::Usage.wrap_error(build_error!(Transient, "connection refused"));
        assert_eq!(ExitStatus::from_error(&error), ExitStatus::Usage);
        assert_eq!(ExitStatus::from_error(&anyhow::anyhow!("unclassified")), ExitStatus::Failure);
    }
}
