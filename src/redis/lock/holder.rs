//! Reads who holds a job's lock, without competing for it.

use anyhow::Result;

use super::Lock;
use super::lease::TOKEN_SEPARATOR;
use crate::config::Job;
use crate::redis::{Client, Server, build_metadata_key};

impl Lock {
    /// Returns the description of the process that holds the lock. A master that does not reply is ignored.
    pub fn find_holder(job: &Job) -> Option<String> {
        let key = build_metadata_key(job, "lock");
        let read_token = |server: Server| -> Result<Option<String>> {
            Client::connect(&server.without_retries())?.query_key("GET", &key, |command| command)
        };
        let token = Server::list_lock_masters(job).ok()?.into_iter().find_map(|server| read_token(server).ok()?)?;
        token.split(TOKEN_SEPARATOR).next().map(String::from)
    }
}
