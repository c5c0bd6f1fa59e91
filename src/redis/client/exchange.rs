//! One attempt at a pipeline: sends to all masters concurrently, follows redirects, and loads missing scripts.

use std::collections::VecDeque;
use std::time::Duration;

use redis::cluster_routing::Slot;
use redis::{ServerError, Value};

use super::error::{ClientError, is_key_error};
use super::topology::Topology;
use crate::redis::Server;
use crate::redis::pipeline::Pipeline;

/// The window of a node that is near. It grows with the round trip, by `WINDOW_BYTES_PER_SECOND`.
const MIN_WINDOW_BYTES: usize = 320 << 10;
const MAX_WINDOW_BYTES: usize = 8 << 20;
const WINDOW_BYTES_PER_SECOND: f64 = 500e6;
/// Replies wait in a node's client buffers, which count as its used memory. They may take this fraction of the rest.
const FREE_MEMORY_DIVISOR: usize = 256;
/// These two limit redirects and script loads, so that nodes that redirect to each other cause a retry and no loop.
const BASE_RESEND_LIMIT: usize = 16;
const RESEND_LIMIT_PER_COMMAND: usize = 4;
const PACKED_ASKING: &[u8] = b"*1\r\n$6\r\nASKING\r\n";

#[derive(Clone, Copy)]
struct Request {
    command_index: usize,
    node_index: usize,
    /// Set after an ASK redirect, when the slot is migrating to the node.
    needs_asking: bool,
    /// Set after a NOSCRIPT reply, and for a queued write: resent, it would follow the commands that it must precede.
    needs_script_source: bool,
}

/// The limits on what is in flight to one node. Redis reads a pipeline in pieces of 16 KiB, between which it serves
/// other clients, so a large window does not delay them.
#[derive(Debug, PartialEq)]
struct Window {
    request_bytes: usize,
    reply_bytes: usize,
}

impl Window {
    fn new(round_trip_time: Duration, free_bytes: usize) -> Window {
        let network_bytes = (round_trip_time.as_secs_f64() * WINDOW_BYTES_PER_SECOND) as usize;
        let request_bytes = (MIN_WINDOW_BYTES + network_bytes).min(MAX_WINDOW_BYTES);
        Window { request_bytes, reply_bytes: (free_bytes / FREE_MEMORY_DIVISOR).clamp(MIN_WINDOW_BYTES, request_bytes) }
    }
}

pub struct Exchange<'a> {
    server: &'a Server,
    topology: &'a mut Topology,
    pipeline: &'a Pipeline,
    /// By command index. A command that got its reply in an earlier attempt is not sent again.
    replies: &'a mut [Option<Value>],
    /// The unsent requests, by node index.
    queues: Vec<VecDeque<Request>>,
    remaining_resend_count: usize,
    /// In the current round.
    redirect_count: usize,
}

impl<'a> Exchange<'a> {
    pub fn new(
        server: &'a Server,
        topology: &'a mut Topology,
        pipeline: &'a Pipeline,
        replies: &'a mut [Option<Value>],
    ) -> Exchange<'a> {
        let mut queues = vec![VecDeque::new(); topology.get_node_count()];
        for (command_index, command) in pipeline.get_commands().iter().enumerate() {
            if replies[command_index].is_none() {
                let node_index = topology.get_node_index(pipeline.get_routing_key(command));
                queues[node_index].push_back(Request {
                    command_index,
                    node_index,
                    needs_asking: false,
                    needs_script_source: command_index < pipeline.ignored_reply_count,
                });
            }
        }
        Exchange {
            server,
            topology,
            pipeline,
            remaining_resend_count: BASE_RESEND_LIMIT + RESEND_LIMIT_PER_COMMAND * replies.len(),
            replies,
            queues,
            redirect_count: 0,
        }
    }

    pub fn send_and_receive(mut self) -> Result<(), ClientError> {
        let mut buffer = Vec::with_capacity(self.pipeline.get_byte_count().min(MAX_WINDOW_BYTES));
        while self.queues.iter().any(|queue| !queue.is_empty()) {
            for request in self.send_round(&mut buffer)? {
                self.receive_reply(request)?;
            }
            if self.redirect_count > 0 {
                tracing::info!(redirect_count = self.redirect_count, "following cluster redirects");
                self.redirect_count = 0;
            }
        }
        Ok(())
    }

    /// Sends each node its next requests, and returns them in the order in which to read their replies.
    fn send_round(&mut self, buffer: &mut Vec<u8>) -> Result<Vec<Request>, ClientError> {
        let mut sent_requests = Vec::new();
        for (node_index, queue) in self.queues.iter_mut().enumerate().filter(|(_, queue)| !queue.is_empty()) {
            let free_bytes = self.topology.get_node_profile(node_index).unwrap_or_default().free_bytes;
            let connection = self.topology.get_connection(self.server, node_index)?;
            let window = Window::new(connection.get_round_trip_time(), free_bytes);
            let mut reply_bytes = 0;
            buffer.clear();
            while buffer.len() < window.request_bytes
                && reply_bytes < window.reply_bytes
                && let Some(request) = queue.pop_front()
            {
                let command = &self.pipeline.get_commands()[request.command_index];
                if request.needs_asking {
                    buffer.extend_from_slice(PACKED_ASKING);
                }
                if request.needs_script_source {
                    self.pipeline.write_with_script_source(command, buffer);
                } else {
                    buffer.extend_from_slice(self.pipeline.get_packed_bytes(command));
                }
                reply_bytes += command.expected_reply_bytes;
                sent_requests.push(request);
            }
            connection.send_packed_commands(buffer)?;
        }
        Ok(sent_requests)
    }

    fn receive_reply(&mut self, request: Request) -> Result<(), ClientError> {
        let connection = self.topology.get_connection(self.server, request.node_index)?;
        if request.needs_asking {
            connection.receive_reply()?;
        }
        match connection.receive_reply()? {
            Value::ServerError(error) if !is_key_error(&error) => self.requeue_request(request, &error)?,
            reply => self.replies[request.command_index] = Some(reply),
        }
        Ok(())
    }

    /// Queues `request` again if `error` is a redirect or NOSCRIPT, and otherwise fails with `error`.
    fn requeue_request(&mut self, mut request: Request, error: &ServerError) -> Result<(), ClientError> {
        let code = error.code();
        let details = error.details().unwrap_or_default();
        self.remaining_resend_count = self.remaining_resend_count.saturating_sub(1);
        let may_resend = self.remaining_resend_count > 0;
        match (code, details.split_once(' ')) {
            ("MOVED" | "ASK", Some((slot, address))) if may_resend => {
                tracing::debug!(code, slot, address, "redirected");
                self.redirect_count += 1;
                request.node_index = self.topology.register_node(self.server, address);
                request.needs_asking = code == "ASK";
                if !request.needs_asking
                    && let Some(slot) = slot.parse().ok().and_then(Slot::new)
                {
                    self.topology.assign_slot(slot, request.node_index);
                }
                self.queues.resize(self.topology.get_node_count(), VecDeque::new());
            }
            // `SCRIPT LOAD` has no key, so a proxy would reject it or send it to another shard.
            ("NOSCRIPT", _) if may_resend => request.needs_script_source = true,
            _ => return Err(ClientError::from_reply(code, details)),
        }
        self.queues[request.node_index].push_back(request);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn window_grows_with_round_trip_and_replies_fit_free_memory() {
        let minimum = Window { request_bytes: MIN_WINDOW_BYTES, reply_bytes: MIN_WINDOW_BYTES };
        assert_eq!(Window::new(Duration::ZERO, usize::MAX), minimum);
        let distant = Duration::from_millis(20);
        assert_eq!(Window::new(distant, 0), Window { request_bytes: 8 << 20, ..minimum });
        assert_eq!(Window::new(distant, 512 << 20), Window { request_bytes: 8 << 20, reply_bytes: 2 << 20 });
    }
}
