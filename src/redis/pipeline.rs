//! A pipeline of commands that are serialized once, and can then be sent to any node and more than once.

use std::ops::Range;
use std::sync::OnceLock;

use bstr::ByteSlice;
use redis::Cmd;

/// A Lua script. It is called by its digest, or by its source in a queued write and after a NOSCRIPT reply.
pub struct Script {
    source: &'static str,
    sha1_digest: OnceLock<String>,
}

impl Script {
    pub const fn new(source: &'static str) -> Script {
        Script { source, sha1_digest: OnceLock::new() }
    }

    fn get_digest(&self) -> &str {
        self.sha1_digest.get_or_init(|| redis::Script::new(self.source).get_hash().into())
    }
}

pub(super) struct PackedCommand {
    packed_range: Range<usize>,
    routing_key_range: Range<usize>,
    pub expected_reply_bytes: usize,
    script: Option<&'static Script>,
}

/// The commands share their buffers, so that adding one does not allocate.
#[derive(Default)]
pub struct Pipeline {
    commands: Vec<PackedCommand>,
    packed_bytes: Vec<u8>,
    /// For each command, the key that selects its node.
    routing_keys: Vec<u8>,
    scratch_command: Cmd,
    /// The number of leading commands whose replies are not returned.
    pub(super) ignored_reply_count: usize,
}

impl Pipeline {
    /// Appends `command_name key …`.
    pub fn add_command(
        &mut self,
        command_name: &str,
        key: &[u8],
        add_arguments: impl FnOnce(&mut Cmd) -> &mut Cmd,
    ) -> &mut Self {
        self.pack_command(key, None, |command| add_arguments(command.arg(command_name).arg(key)))
    }

    /// Appends a call of `script`. All `keys` must be in one cluster slot.
    pub fn add_script_call(
        &mut self,
        script: &'static Script,
        keys: &[&[u8]],
        add_arguments: impl FnOnce(&mut Cmd) -> &mut Cmd,
    ) -> &mut Self {
        self.pack_command(keys[0], Some(script), |command| {
            add_arguments(command.arg("EVALSHA").arg(script.get_digest()).arg(keys.len()).arg(keys))
        })
    }

    /// Sets the expected size of the last command's reply, which counts towards the bytes in flight.
    pub fn expect_reply_bytes(&mut self, reply_bytes: usize) {
        if let Some(command) = self.commands.last_mut() {
            command.expected_reply_bytes = reply_bytes;
        }
    }

    fn pack_command(
        &mut self,
        routing_key: &[u8],
        script: Option<&'static Script>,
        build_command: impl FnOnce(&mut Cmd) -> &mut Cmd,
    ) -> &mut Self {
        let packed_start = self.packed_bytes.len();
        self.scratch_command.clear();
        build_command(&mut self.scratch_command).write_packed_command(&mut self.packed_bytes);
        let packed_range = packed_start..self.packed_bytes.len();

        let key_start = self.routing_keys.len();
        self.routing_keys.extend_from_slice(routing_key);
        let routing_key_range = key_start..self.routing_keys.len();

        self.commands.push(PackedCommand { packed_range, routing_key_range, expected_reply_bytes: 0, script });
        self
    }

    pub(super) fn get_commands(&self) -> &[PackedCommand] {
        &self.commands
    }

    pub(super) fn get_byte_count(&self) -> usize {
        self.packed_bytes.len()
    }

    pub(super) fn get_packed_bytes(&self, command: &PackedCommand) -> &[u8] {
        &self.packed_bytes[command.packed_range.clone()]
    }

    /// Appends `command` to `buffer`. A call of a script gets its source in place of its digest.
    pub(super) fn write_with_script_source(&self, command: &PackedCommand, buffer: &mut Vec<u8>) {
        let packed_bytes = self.get_packed_bytes(command);
        let Some(script) = command.script else { return buffer.extend_from_slice(packed_bytes) };
        let digest_call = format!("$7\r\nEVALSHA\r\n$40\r\n{}\r\n", script.get_digest());
        let source_call = format!("$4\r\nEVAL\r\n${}\r\n{}\r\n", script.source.len(), script.source);
        packed_bytes.replacen_into(digest_call, source_call, 1, buffer);
    }

    pub(super) fn get_routing_key(&self, command: &PackedCommand) -> &[u8] {
        &self.routing_keys[command.routing_key_range.clone()]
    }
}
