//! Classifies Redis errors.

use redis::{RedisError, ServerError};

use crate::common::error::ErrorKind;
use crate::common::tls::TLS_HINT;

const TRANSIENT_ERROR_CODES: [&str; 9] =
    ["LOADING", "BUSY", "MASTERDOWN", "CLUSTERDOWN", "TRYAGAIN", "NOREPLICAS", "READONLY", "MOVED", "ASK"];
/// The details of an `ERR` reply from a server at `maxclients`.
const CLIENT_LIMIT_MESSAGE: &str = "max number of clients";

/// A message never contains a command's arguments, which can be row values.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// The request may succeed on a new connection, or on another node.
    #[error("{0}")]
    Transient(String),
    #[error("{0}")]
    Permanent(String),
}

impl ClientError {
    pub fn from_reply(code: &str, details: &str) -> ClientError {
        let details_without_arguments = details.split(", with args").next().unwrap_or_default();
        let message = format!("{code} {details_without_arguments}");
        // Before Redis 7, a script wraps READONLY in an `ERR` reply.
        let has_transient_details = details.contains("READONLY") || details.contains(CLIENT_LIMIT_MESSAGE);
        if TRANSIENT_ERROR_CODES.contains(&code) || has_transient_details {
            ClientError::Transient(message)
        } else if matches!(code, "NOAUTH" | "WRONGPASS") {
            ClientError::Permanent(format!("{message}: check the user and password in `redis.url`"))
        } else {
            ClientError::Permanent(message)
        }
    }

    pub fn attach_kind(self) -> anyhow::Error {
        let kind = match self {
            ClientError::Transient(_) => ErrorKind::Transient,
            ClientError::Permanent(_) => ErrorKind::Permanent,
        };
        kind.wrap_error(self)
    }
}

impl From<RedisError> for ClientError {
    fn from(error: RedisError) -> ClientError {
        if let Some(code) = error.code() {
            return ClientError::from_reply(code, error.detail().unwrap_or_default());
        }
        let message = error.to_string();
        if message.contains("certificate") || message.contains("Certificate") {
            ClientError::Permanent(format!("{message}: {TLS_HINT}"))
        } else if error.is_io_error() {
            ClientError::Transient(message)
        } else if error.kind() == redis::ErrorKind::Parse {
            ClientError::Permanent("invalid RESP reply: check the port and the scheme in `redis.url`".into())
        } else {
            ClientError::Permanent(message)
        }
    }
}

/// Whether the server does not have the command, or denies it to this user. Some versions of Envoy omit `ERR`.
pub fn is_command_unavailable(error: &RedisError) -> bool {
    matches!(error.code(), Some("ERR" | "NOPERM" | "unsupported" | "invalid"))
        && !error.to_string().contains(CLIENT_LIMIT_MESSAGE)
}

/// Whether `error` is the result for one key, which the caller handles, and not a failure of the request.
pub fn is_key_error(error: &ServerError) -> bool {
    // Before Redis 7, a script wraps OOM in an `ERR` reply. Dragonfly has its own `ERR` reply.
    let is_wrapped_oom = error
        .details()
        .is_some_and(|details| details.contains("OOM command not allowed") || details == "Out of memory");
    error.code() == "OOM" || is_wrapped_oom || is_wrong_type_error(error)
}

/// Before Redis 7, a script wraps WRONGTYPE in an `ERR` reply.
pub fn is_wrong_type_error(error: &ServerError) -> bool {
    error.code() == "WRONGTYPE" || error.details().is_some_and(|details| details.contains("WRONGTYPE Operation"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unavailability_is_transient() {
        let get_kind = |code, details| ErrorKind::from_error(&ClientError::from_reply(code, details).attach_kind());
        assert_eq!(get_kind("LOADING", "Redis is loading the dataset in memory"), ErrorKind::Transient);
        assert_eq!(get_kind("ERR", "max number of clients reached"), ErrorKind::Transient);
        assert_eq!(get_kind("NOPERM", "this user has no permissions"), ErrorKind::Permanent);
        assert_eq!(get_kind("WRONGPASS", "invalid username-password pair"), ErrorKind::Permanent);
    }

    #[test]
    fn message_omits_command_arguments() {
        let error = ClientError::from_reply("ERR", "unknown command 'SET', with args beginning with: 'key' 'value'");
        assert_eq!(error.to_string(), "ERR unknown command 'SET'");
    }
}
