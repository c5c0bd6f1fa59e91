//! One connection to one node.
//!
//! The `redis` crate's own connection cannot observe the stop flag, or verify a certificate against another name than
//! the address that a cluster announces.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use redis::{Cmd, FromRedisValue, Parser, RedisResult, Value};
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use crate::common::deadline::{DEADLINE_POLL_INTERVAL, WaitDeadline};
use crate::config::connection::{Endpoint, RedisTarget};

/// Identifies our connections in `CLIENT LIST`, `SLOWLOG` and `MONITOR`.
pub const CLIENT_NAME: &str = "preheat";
/// A TCP connection attempt cannot be interrupted, so a longer timeout consists of several.
const MAX_CONNECT_ATTEMPT_DURATION: Duration = Duration::from_secs(2);

trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

/// Repeats calls on a socket with a short timeout of its own, until `timeout` or the stop flag ends the wait.
struct PolledSocket<S> {
    socket: S,
    timeout: Duration,
}

fn repeat_until_deadline<T>(timeout: Duration, mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    use io::ErrorKind::{Interrupted, TimedOut, WouldBlock};
    let deadline = WaitDeadline::from_timeout(timeout);
    loop {
        match call() {
            // The kernel's own ETIMEDOUT is final, and the next call reports the closed socket.
            Err(error) if matches!(error.kind(), WouldBlock | TimedOut | Interrupted) => deadline.check_expiry()?,
            result => return result,
        }
    }
}

impl<S: Read> Read for PolledSocket<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        repeat_until_deadline(self.timeout, || self.socket.read(buffer))
    }
}

impl<S: Write> Write for PolledSocket<S> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        repeat_until_deadline(self.timeout, || self.socket.write(buffer))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn connect_tcp(host: &str, port: u16, timeout: Duration) -> io::Result<TcpStream> {
    let addresses: Vec<_> = (host, port).to_socket_addrs()?.collect();
    repeat_until_deadline(timeout, || {
        let mut result = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in &addresses {
            result = result.or_else(|_| TcpStream::connect_timeout(address, timeout.min(MAX_CONNECT_ATTEMPT_DURATION)));
        }
        result
    })
}

/// How to connect to the nodes of one URL.
#[derive(Clone)]
pub struct Connector {
    pub target: RedisTarget,
    pub tls_config: Option<Arc<ClientConfig>>,
}

impl Connector {
    fn open_stream(&self, endpoint: &Endpoint, timeout: Duration) -> io::Result<Box<dyn Stream>> {
        let poll_interval = Some(timeout.min(DEADLINE_POLL_INTERVAL));
        match endpoint {
            Endpoint::Socket(path) => {
                let socket = UnixStream::connect(path)?;
                socket.set_read_timeout(poll_interval)?;
                socket.set_write_timeout(poll_interval)?;
                Ok(Box::new(PolledSocket { socket, timeout }))
            }
            Endpoint::Tcp { host, port } => {
                let socket = connect_tcp(host, *port, timeout)?;
                socket.set_nodelay(true)?;
                socket.set_read_timeout(poll_interval)?;
                socket.set_write_timeout(poll_interval)?;
                let socket = PolledSocket { socket, timeout };
                let Some(tls_config) = &self.tls_config else { return Ok(Box::new(socket)) };
                let server_name = host.clone().try_into().map_err(io::Error::other)?;
                let session = ClientConnection::new(tls_config.clone(), server_name).map_err(io::Error::other)?;
                Ok(Box::new(StreamOwned::new(session, socket)))
            }
        }
    }

    /// Authenticates, and selects the database.
    pub fn open_connection(&self, endpoint: &Endpoint, timeout: Duration) -> RedisResult<Connection> {
        let stream = self.open_stream(endpoint, timeout)?;
        let mut connection =
            Connection { stream, parser: Parser::new(), round_trip_time: None, accepts_only_keyed_commands: false };
        if let Some(password) = &self.target.password {
            connection.query::<()>(redis::cmd("AUTH").arg(&self.target.user).arg(password))?;
        }
        if self.target.database_number != 0 {
            connection.query::<()>(redis::cmd("SELECT").arg(self.target.database_number))?;
        }
        Ok(connection)
    }

    /// Opens a connection that identifies itself, unless the node is a proxy that disconnects clients for that.
    pub fn open_named_connection(&self, endpoint: &Endpoint, timeout: Duration) -> RedisResult<Connection> {
        let mut connection = self.open_connection(endpoint, timeout)?;
        match connection.identify_client() {
            Err(error) if error.is_connection_dropped() => {}
            result => return result.map(|()| connection),
        }
        // The node may only have restarted. A proxy answers PING, and then disconnects again.
        connection = self.open_connection(endpoint, timeout)?;
        connection.query::<()>(&redis::cmd("PING"))?;
        match connection.identify_client() {
            Err(error) if error.is_connection_dropped() => {
                Ok(Connection { accepts_only_keyed_commands: true, ..self.open_connection(endpoint, timeout)? })
            }
            result => result.map(|()| connection),
        }
    }
}

pub struct Connection {
    stream: Box<dyn Stream>,
    parser: Parser,
    /// The shortest of any single command.
    round_trip_time: Option<Duration>,
    /// Twemproxy closes the connection on `CLUSTER`, `INFO` and any other command that it cannot route by a key.
    pub accepts_only_keyed_commands: bool,
}

impl Connection {
    pub fn send_packed_commands(&mut self, bytes: &[u8]) -> RedisResult<()> {
        self.stream.write_all(bytes)?;
        Ok(self.stream.flush()?)
    }

    /// Returns an error reply as a value.
    pub fn receive_reply(&mut self) -> RedisResult<Value> {
        self.parser.parse_value(&mut self.stream)
    }

    pub fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> RedisResult<T> {
        Ok(T::from_redis_value(self.measure_round_trip(&command.get_packed_command())?.extract_error()?)?)
    }

    /// Sends `bytes`, and returns the first reply.
    fn measure_round_trip(&mut self, bytes: &[u8]) -> RedisResult<Value> {
        let start_time = Instant::now();
        self.send_packed_commands(bytes)?;
        let reply = self.receive_reply()?;
        self.round_trip_time = Some(start_time.elapsed().min(self.round_trip_time.unwrap_or(Duration::MAX)));
        Ok(reply)
    }

    pub fn get_round_trip_time(&self) -> Duration {
        self.round_trip_time.unwrap_or_default()
    }

    /// Sets the client's name, and keeps its reads out of LRU and LFU statistics. A node may reject either command.
    fn identify_client(&mut self) -> RedisResult<()> {
        let mut commands = redis::pipe();
        commands.cmd("CLIENT").arg("SETNAME").arg(CLIENT_NAME).cmd("CLIENT").arg("NO-TOUCH").arg("ON");
        let first_reply = self.measure_round_trip(&commands.get_packed_pipeline())?;
        if let Err(error) = self.receive_reply() {
            // A node at `maxclients` or in protected mode sends its reason, and disconnects.
            first_reply.extract_error()?;
            return Err(error);
        }
        Ok(())
    }
}
