//! Job setup: `init` generates a job, `explain` traces a log line through it, and `check` tests it against the servers.

pub mod check;
pub mod explain;
pub mod init;
mod key_discovery;
mod key_sample;
mod log_sample;
mod replay_reason;
mod route_discovery;
mod schema_discovery;
