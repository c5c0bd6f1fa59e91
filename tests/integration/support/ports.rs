//! Loopback ports for test servers.

use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use super::wait_until;

/// These ports and their cluster bus ports are below the ephemeral range.
const PORT_RANGE: Range<u16> = 11_000..21_000;
const CLUSTER_BUS_PORT_OFFSET: u16 = 10_000;

/// Returns a free port whose Redis cluster bus port is also free.
///
/// Until the process exits, an abstract socket named after the port keeps concurrent test runs from choosing it.
pub fn reserve_port() -> u16 {
    let is_free = |port: u16| TcpListener::bind(("127.0.0.1", port)).is_ok();
    for port in PORT_RANGE {
        let name = SocketAddr::from_abstract_name(format!("preheat-test-port-{port}")).unwrap();
        let Ok(reservation) = UnixListener::bind_addr(&name) else { continue };
        std::mem::forget(reservation);
        if is_free(port) && is_free(port + CLUSTER_BUS_PORT_OFFSET) {
            return port;
        }
    }
    panic!("no free port in {PORT_RANGE:?}");
}

#[track_caller]
pub fn wait_for_port(port: u16) {
    wait_until(&format!("port {port} accepts connections"), || TcpStream::connect(("127.0.0.1", port)).is_ok());
}
