//! Gets values from a cache's `command`, which encodes the rows of `sql` or, without `sql`, reads the data itself.

use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;

use super::sql::SqlSource;
use super::{FetchRequest, FetchResult, RequestedId, RowSource, SourceData, compute_digest};
use crate::common::time::Timestamp;
use crate::config::{CacheConfig, Job};
use crate::encode::Value;
use crate::hydrate::{Command, Reply, ReplyBody};

/// One subprocess for each cache, shared by all threads and started on first use. Clones share the subprocesses.
#[derive(Clone)]
pub struct CommandPool(Arc<foldhash::HashMap<String, Mutex<Option<Command>>>>);

impl CommandPool {
    pub fn new(job: &Job) -> CommandPool {
        CommandPool(Arc::new(job.caches.iter().map(|cache| (cache.name.clone(), Mutex::default())).collect()))
    }

    /// Ends the subprocesses. The next request starts a new one.
    pub fn stop_commands(&self) {
        for slot in self.0.values() {
            *slot.lock() = None;
        }
    }
}

pub struct CommandSource<'a> {
    pub job: &'a Job,
    pub arguments: &'a [String],
    pub pool: &'a CommandPool,
    pub sql_source: Option<&'a mut SqlSource>,
}

impl CommandSource<'_> {
    fn send_items(&self, request: FetchRequest, items: Vec<Value>) -> Result<Vec<Option<Reply>>> {
        if items.is_empty() {
            return Ok(Vec::new());
        }
        let cache = request.cache;
        let mut slot = self.pool.0[&cache.name].lock();
        let command = match &mut *slot {
            Some(command) => command,
            empty => empty.insert(Command::spawn_process(self.arguments, &self.job.directory, cache.command_timeout)?),
        };
        command.send_request(items, request.max_result_bytes)
    }
}

impl RowSource for CommandSource<'_> {
    fn fetch_rows(&mut self, request: FetchRequest) -> Result<Vec<FetchResult>> {
        let cache = request.cache;
        let Some(sql_source) = &mut self.sql_source else {
            let items = request.ids.iter().map(|id| build_item(request, id, &[])).collect();
            let convert_reply = |reply: Option<Reply>| {
                let digest = compute_digest(&reply);
                match reply {
                    Some(reply) => build_result(cache, reply, Vec::new(), digest),
                    None => FetchResult { data: SourceData::Absent, key: None, digest },
                }
            };
            return Ok(self.send_items(request, items)?.into_iter().map(convert_reply).collect());
        };
        let mut results = sql_source.fetch_rows(request)?;
        let mut items = Vec::new();
        for (id, result) in request.ids.iter().zip(&results) {
            if let SourceData::Rows(rows) = &result.data {
                items.push(build_item(request, id, rows));
            }
        }
        let mut replies = self.send_items(request, items)?.into_iter();
        for result in &mut results {
            let SourceData::Rows(rows) = &mut result.data else { continue };
            let rows = std::mem::take(rows);
            match replies.next().flatten() {
                Some(reply) => *result = build_result(cache, reply, rows, result.digest),
                None => result.data = SourceData::Declined { rows },
            }
        }
        Ok(results)
    }

    /// With `sql`, the digest covers only the rows, so the command is not called.
    fn fetch_digests(&mut self, request: FetchRequest) -> Result<Vec<u64>> {
        match &mut self.sql_source {
            Some(sql_source) => sql_source.fetch_digests(request),
            None => Ok(self.fetch_rows(request)?.iter().map(|result| result.digest).collect()),
        }
    }
}

/// Builds one element of a request in the command protocol.
fn build_item(request: FetchRequest, id: &RequestedId, rows: &[Value]) -> Value {
    let to_millis = |timestamp: Timestamp| Value::Int(timestamp.as_micros() / 1000);
    let names = request.cache.parameters.iter().map(|parameter| parameter.name.as_str().into());
    let mut members = vec![
        ("params".into(), Value::Map(names.zip(id.parameters.iter().cloned()).collect())),
        ("now_ms".into(), to_millis(request.batch_time)),
        ("deadline_ms".into(), to_millis(id.deadline)),
    ];
    match rows {
        [] => {}
        _ if request.cache.is_list => members.push(("rows".into(), Value::List(rows.into()))),
        [row, ..] => members.push(("row".into(), row.clone())),
    }
    Value::Map(members)
}

fn build_result(cache: &CacheConfig, reply: Reply, rows: Vec<Value>, digest: u64) -> FetchResult {
    let data = match reply.body {
        ReplyBody::Bytes(bytes) => SourceData::Encoded { bytes, rows },
        ReplyBody::Data(Value::List(elements)) if cache.is_list => SourceData::Rows(elements),
        ReplyBody::Data(row) => SourceData::Rows(vec![row]),
        ReplyBody::Invalid(reason) => SourceData::Failed(reason.into()),
    };
    FetchResult { data, key: reply.key, digest }
}
