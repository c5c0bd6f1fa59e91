//! An S3 server on loopback that injects faults into downloads.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use super::TestProject;

/// Its responses have no ETag, so the client library does not resume a download, as when its retry timeout has elapsed.
pub struct S3Mock<F> {
    pub keys: &'static [&'static str],
    /// The content of every object.
    pub content: String,
    /// Sends a download's body. The connection closes when it returns.
    pub send_body: F,
}

impl<F: FnMut(&mut TcpStream, &[u8]) -> io::Result<()> + Send + 'static> S3Mock<F> {
    /// Answers one request at a time, and sets the project's `AWS_` variables.
    pub fn start(mut self, project: &mut TestProject) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        project.env.extend([
            ("AWS_ENDPOINT_URL", format!("http://{}", listener.local_addr().unwrap())),
            ("AWS_ACCESS_KEY_ID", "test".into()),
            ("AWS_SECRET_ACCESS_KEY", "test".into()),
            ("AWS_REGION", "us-east-1".into()),
        ]);
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                // The client closes the connection once it has the bytes that it needs.
                let _ = self.serve_request(stream.unwrap());
            }
        });
    }

    fn serve_request(&mut self, mut stream: TcpStream) -> io::Result<()> {
        let head: Vec<_> =
            BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let length = self.content.len();
        let common_headers = "Connection: close\r\nLast-Modified: Sun, 01 Mar 2026 00:00:00 GMT";
        if head[0].contains("list-type=2") {
            let metadata = format!("<Size>{length}</Size><LastModified>2026-03-01T00:00:00Z</LastModified>");
            let format_object = |key| format!("<Contents><Key>{key}</Key>{metadata}</Contents>");
            let objects: String = self.keys.iter().map(format_object).collect();
            let body = format!("<ListBucketResult>{objects}</ListBucketResult>");
            return write!(stream, "HTTP/1.1 200 OK\r\n{common_headers}\r\n\r\n{body}");
        }
        let range = head.iter().find_map(|line| line.strip_prefix("range: bytes="));
        let offset: usize = range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
        write!(
            stream,
            "HTTP/1.1 {}\r\n{common_headers}\r\nContent-Length: {}\r\nContent-Range: bytes {offset}-{}/{length}\r\n\r\n",
            if range.is_some() { "206 Partial Content" } else { "200 OK" },
            length - offset,
            length - 1,
        )?;
        (self.send_body)(&mut stream, &self.content.as_bytes()[offset..])
    }
}
