//! Connection strings, in the forms that applications' own drivers accept.
//!
//! A parameter is applied, or is listed as having no effect on what a load reads, or is an error. Any part of a
//! mistyped URL can be its password, so a message contains parameter names and nothing else from it.

mod access;
mod database;
mod redis;
mod sqlite;
mod syntax;
#[cfg(test)]
mod tests;
mod tls;

pub(super) use self::access::{Access, AccessConfig};
pub use self::database::{DatabaseTarget, ServerRole, ServerTarget};
pub use self::redis::RedisTarget;
pub use self::syntax::Endpoint;
