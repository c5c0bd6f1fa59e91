//! Loads into Redis the keys that access logs predict will be requested.
//!
//! Each group of modules imports only the groups below it. The `import_order` test enforces this.

pub mod cli;

mod pipeline;
mod watch;

mod analytics;
mod sample;
mod setup;

mod load;
mod replay;

mod hydrate;
mod redis;

mod encode;

mod rank;

mod ingest;

mod count;

mod parse;
mod route;
mod store;

mod config;

mod common;
