//! Redis as one keyspace, whether it is one server, a Sentinel group or a cluster.

pub mod backend;
mod client;
mod connection;
mod info;
mod lock;
mod pipeline;
mod server;

pub use client::Client;
pub use info::Info;
pub use lock::Lock;
pub use pipeline::{Pipeline, Script};
pub use redis::Value as Reply;
pub use server::Server;

/// Returns the name of one of a job's metadata keys, such as its lock.
pub fn build_metadata_key(job: &crate::config::Job, suffix: &str) -> String {
    format!("preheat:{}:{suffix}", job.name)
}

/// Returns a digest that separates jobs that have one name because their files do. A job that sets `name` has none.
pub fn compute_job_tag(job: &crate::config::Job) -> Option<u64> {
    let has_default_name = job.path.file_stem().is_some_and(|stem| *stem == *job.name);
    has_default_name.then(|| xxhash_rust::xxh3::xxh3_64(job.store.as_bytes()))
}
