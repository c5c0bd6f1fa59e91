//! Fixtures for the integration tests. `use crate::support::*` imports all of them.

pub mod databases;
mod files;
mod http_server;
mod output;
mod ports;
mod process;
mod project;
mod redis_server;
mod s3_mock;

pub use self::databases::*;
pub use self::files::*;
pub use self::http_server::*;
pub use self::output::*;
pub use self::ports::*;
pub use self::process::*;
pub use self::project::*;
pub use self::redis_server::*;
pub use self::s3_mock::*;
