//! Adds latency to a loopback server: `delay_proxy LISTEN_PORT SERVER_PORT ROUND_TRIP_MILLIS`.
//! It does not limit the bandwidth, or imitate TCP's congestion window.
use std::io::{Read, Result, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

const BUFFER_BYTES: usize = 256 << 10;

struct Packet {
    delivery_time: Instant,
    bytes: Vec<u8>,
}

fn parse_argument(index: usize) -> u16 {
    let value = std::env::args().nth(index).and_then(|text| text.parse().ok());
    value.expect("usage: delay_proxy LISTEN_PORT SERVER_PORT ROUND_TRIP_MILLIS")
}

fn start_forwarding(mut source: TcpStream, mut destination: TcpStream, delay: Duration) -> Result<()> {
    destination.set_nodelay(true)?;
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; BUFFER_BYTES];
        while let Ok(length @ 1..) = source.read(&mut buffer)
            && sender.send(Packet { delivery_time: Instant::now() + delay, bytes: buffer[..length].into() }).is_ok()
        {}
    });
    thread::spawn(move || {
        for packet in receiver {
            thread::sleep(packet.delivery_time.saturating_duration_since(Instant::now()));
            destination.write_all(&packet.bytes)?;
        }
        destination.shutdown(Shutdown::Write)
    });
    Ok(())
}

fn main() -> Result<()> {
    let delay = Duration::from_millis(parse_argument(3).into()) / 2;
    for client in TcpListener::bind(("127.0.0.1", parse_argument(1)))?.incoming() {
        let client = client?;
        let server = TcpStream::connect(("127.0.0.1", parse_argument(2)))?;
        start_forwarding(client.try_clone()?, server.try_clone()?, delay)?;
        start_forwarding(server, client, delay)?;
    }
    Ok(())
}
