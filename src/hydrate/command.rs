//! Runs a cache's `command` as one long-lived process, which reads and writes one line of JSON for each batch.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{ChildStdin, ChildStdout, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use base64::prelude::*;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use wait_timeout::ChildExt;

use super::source::ResultTooLarge;
use crate::common::process::Subprocess;
use crate::encode::Value;

const MAX_REPLY_MIB: usize = 256;
const MAX_REPLY_BYTES: usize = MAX_REPLY_MIB << 20;
/// How long the process has to exit once one of its pipes is closed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Command {
    program: String,
    process: Subprocess,
    /// `None` after an error, because a late reply could be mistaken for that of the next batch.
    request_sender: Option<Sender<Vec<u8>>>,
    /// Takes the maximum size of each reply line, in bytes.
    limit_sender: Sender<usize>,
    reply_receiver: Receiver<ReplyLine>,
    reply_timeout: Duration,
}

enum ReplyLine {
    Complete(Vec<u8>),
    /// The line exceeded its limit, and was read to its end.
    Discarded,
}

#[derive(Hash)]
pub enum ReplyBody {
    /// The encoded value of the entry.
    Bytes(Vec<u8>),
    /// A row, which the cache's templates encode.
    Data(Value),
    /// The reply violates the protocol, for this reason. The other replies of its batch are usable.
    Invalid(&'static str),
}

#[derive(Hash)]
pub struct Reply {
    pub body: ReplyBody,
    /// Overrides the cache's `key` template.
    pub key: Option<Vec<u8>>,
}

impl Command {
    pub fn spawn_process(arguments: &[String], working_directory: &Path, reply_timeout: Duration) -> Result<Command> {
        let mut process = Subprocess::spawn(arguments, working_directory, Stdio::piped())?;
        let stdin = process.child.stdin.take().context("the command's standard input is not a pipe")?;
        let stdout = process.child.stdout.take().context("the command's standard output is not a pipe")?;
        let (request_sender, request_receiver) = crossbeam_channel::unbounded();
        let (limit_sender, limit_receiver) = crossbeam_channel::unbounded();
        let (reply_sender, reply_receiver) = crossbeam_channel::bounded(1);
        // Either pipe can block indefinitely, so each has its own thread.
        std::thread::spawn(move || write_requests(stdin, request_receiver));
        std::thread::spawn(move || read_replies(stdout, limit_receiver, reply_sender));
        let program = arguments[0].clone();
        tracing::info!(program, pid = process.child.id(), "started the command");
        Ok(Command {
            program,
            process,
            request_sender: Some(request_sender),
            limit_sender,
            reply_receiver,
            reply_timeout,
        })
    }

    /// Returns one reply for each item, in order. `None` is the reply `null`.
    ///
    /// Fails with [`ResultTooLarge`] if the replies to several items exceed `max_reply_bytes`. The command stays usable.
    pub fn send_request(&mut self, items: Vec<Value>, max_reply_bytes: usize) -> Result<Vec<Option<Reply>>> {
        let Some(request_sender) = self.request_sender.take() else {
            bail!("the command `{}` failed on an earlier batch", self.program)
        };
        let item_count = items.len();
        let mut request = Value::List(items).to_json();
        request.push(b'\n');
        // If the process has exited, `receive_line` reports its status.
        let _ = request_sender.send(request);
        let max_bytes = if item_count > 1 { max_reply_bytes.min(MAX_REPLY_BYTES) } else { MAX_REPLY_BYTES };
        let _ = self.limit_sender.send(max_bytes);
        let replies = match self.receive_line() {
            Ok(ReplyLine::Complete(line)) => parse_replies(&line, item_count),
            Ok(ReplyLine::Discarded) if max_bytes < MAX_REPLY_BYTES => {
                self.request_sender = Some(request_sender);
                bail!(ResultTooLarge)
            }
            Ok(ReplyLine::Discarded) => Err(anyhow!("its reply to {item_count} items exceeds {MAX_REPLY_MIB} MiB")),
            Err(error) => Err(error),
        };
        let replies = replies.with_context(|| format!("the command `{}`", self.program))?;
        tracing::debug!(program = self.program, item_count, "received the command's replies");
        self.request_sender = Some(request_sender);
        Ok(replies)
    }

    fn receive_line(&mut self) -> Result<ReplyLine> {
        match self.reply_receiver.recv_timeout(self.reply_timeout) {
            Ok(line) => Ok(line),
            Err(RecvTimeoutError::Timeout) => {
                let timeout = humantime::format_duration(self.reply_timeout);
                bail!("no reply in {timeout}: flush standard output after each line, or raise `command_timeout`")
            }
            Err(RecvTimeoutError::Disconnected) => match self.process.child.wait_timeout(EXIT_TIMEOUT)? {
                Some(status) => bail!("it exited without a reply ({status})"),
                None => bail!("it closed its standard output without a reply"),
            },
        }
    }
}

impl Drop for Command {
    fn drop(&mut self) {
        // Dropping the sender closes standard input, which tells the process to exit.
        self.request_sender = None;
        let _ = self.process.child.wait_timeout(EXIT_TIMEOUT);
    }
}

fn write_requests(mut stdin: ChildStdin, request_receiver: Receiver<Vec<u8>>) {
    for request in request_receiver {
        if stdin.write_all(&request).is_err() {
            return;
        }
    }
}

fn read_replies(stdout: ChildStdout, limit_receiver: Receiver<usize>, reply_sender: Sender<ReplyLine>) {
    let mut reader = BufReader::new(stdout);
    for max_bytes in limit_receiver {
        let mut line = Vec::new();
        let Ok(1..) = reader.by_ref().take(max_bytes as u64).read_until(b'\n', &mut line) else { return };
        let reply = if line.len() < max_bytes || line.ends_with(b"\n") {
            ReplyLine::Complete(line)
        } else {
            drop(line);
            let Ok(_) = reader.skip_until(b'\n') else { return };
            ReplyLine::Discarded
        };
        if reply_sender.send(reply).is_err() {
            return;
        }
    }
}

fn parse_replies(line: &[u8], item_count: usize) -> Result<Vec<Option<Reply>>> {
    let Some(Value::List(replies)) = Value::from_json(line) else {
        bail!("its reply is not a JSON list on one line: write other output to standard error")
    };
    if replies.len() != item_count {
        bail!("it returned {} replies to {item_count} items", replies.len());
    }
    Ok(replies.iter().map(parse_reply).collect())
}

/// A null member counts as omitted, because many serializers write every field of a struct.
fn parse_reply(reply: &Value) -> Option<Reply> {
    if *reply == Value::Null {
        return None;
    }
    let get_member = |name| reply.get_member(name).filter(|member| **member != Value::Null);
    let body = match (get_member("text"), get_member("base64"), get_member("data")) {
        (Some(text), None, None) => ReplyBody::Bytes(text.to_text().into()),
        // The decoder's message is omitted, because it quotes a byte of the value.
        (None, Some(encoded), None) => BASE64_STANDARD
            .decode(encoded.to_text())
            .map_or(ReplyBody::Invalid(r#"the command's "base64" is not valid Base64"#), ReplyBody::Bytes),
        (None, None, Some(data)) => ReplyBody::Data(data.clone()),
        _ => ReplyBody::Invalid(
            r#"each reply of the command must be null, or an object with exactly one of "text", "base64" and "data""#,
        ),
    };
    Some(Reply { body, key: get_member("key").map(|key| key.to_text().into()) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::common::error::format_error;

    fn spawn_script(script: &str) -> Command {
        let arguments = ["sh", "-c", script].map(String::from);
        Command::spawn_process(&arguments, Path::new("."), Duration::from_secs(60)).unwrap()
    }

    fn get_error_message(command: &mut Command) -> String {
        format_error(&command.send_request(vec![Value::Int(1)], usize::MAX).err().unwrap())
    }

    #[test]
    fn parses_each_reply_form_in_successive_batches() {
        let mut command = spawn_script("cat");
        let json = br#"[null, {"text": "a", "key": "k"}, {"base64": "AP8="}, {"data": 7}]"#;
        let Some(Value::List(items)) = Value::from_json(json) else { panic!("expected a list") };
        for _ in 0..2 {
            let replies = command.send_request(items.clone(), usize::MAX).unwrap();
            let [None, Some(text), Some(binary), Some(data)] = &replies[..] else { panic!("unexpected replies") };
            assert!(matches!(&text.body, ReplyBody::Bytes(bytes) if bytes == b"a"));
            assert_eq!(text.key.as_deref(), Some(&b"k"[..]));
            assert!(matches!(&binary.body, ReplyBody::Bytes(bytes) if bytes == b"\x00\xff"));
            assert!(matches!(data.body, ReplyBody::Data(Value::Int(7))));
        }
    }

    #[test]
    fn reply_over_the_limit_is_discarded_unless_it_is_for_one_item() {
        let mut command = spawn_script("cat");
        let item = Value::from_json(br#"{"text": "more than ten bytes"}"#).unwrap();
        assert!(command.send_request(vec![item.clone(); 2], 10).err().unwrap().is::<ResultTooLarge>());
        assert_eq!(command.send_request(vec![item], 10).unwrap().len(), 1);
    }

    fn parse_json_reply(json: &str) -> Reply {
        parse_reply(&Value::from_json(json.as_bytes()).unwrap()).unwrap()
    }

    #[test]
    fn null_members_of_reply_are_ignored() {
        let reply = parse_json_reply(r#"{"text": null, "base64": "AP8=", "data": null, "key": null}"#);
        assert!(matches!(&reply.body, ReplyBody::Bytes(bytes) if bytes == b"\x00\xff"));
        assert_eq!(reply.key, None);
    }

    #[test]
    fn reply_needs_exactly_one_valid_body() {
        for json in ["{}", "7", r#"{"text": null}"#, r#"{"text": "", "base64": "AP8="}"#, r#"{"base64": "!"}"#] {
            assert!(matches!(parse_json_reply(json).body, ReplyBody::Invalid(_)), "{json}");
        }
    }

    #[test]
    fn invalid_reply_fails_this_batch_and_later_ones() {
        for (reply, expected) in [("hello", "not a JSON list"), ("[null, null]", "2 replies to 1 items")] {
            let mut command = spawn_script(&format!("read request; echo '{reply}'; echo '[null]'"));
            let message = get_error_message(&mut command);
            assert!(message.contains(expected), "{message}");
            assert_eq!(get_error_message(&mut command), "the command `sh` failed on an earlier batch");
        }
    }
}
