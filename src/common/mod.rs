//! Types and helpers that every layer uses. Nothing here imports another module of the crate.

pub mod atomic_file;
pub mod byte_search;
mod caching_resolver;
pub mod calendar;
pub mod deadline;
pub mod error;
pub mod event;
pub mod host;
pub mod http_client;
pub mod number_format;
pub mod parallel;
pub mod positional_reader;
pub mod process;
pub mod progress;
pub mod retry;
pub mod secret_mask;
pub mod stop_flag;
pub mod terminal;
pub mod throttle;
pub mod time;
pub mod tls;
