//! An HTTP server on loopback that records its requests, and answers them with a test's function.

use std::io::Cursor;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tiny_http::{Header, Response, Server};

pub type HttpResponse = Response<Cursor<Vec<u8>>>;

#[derive(Debug, Clone)]
pub struct ReceivedRequest {
    pub method: String,
    pub target: String,
    pub headers: Vec<Header>,
    pub client_address: SocketAddr,
    pub arrival_time: Instant,
    /// The number of earlier requests with the same target.
    pub repeat_count: usize,
}

impl ReceivedRequest {
    pub fn get_header(&self, name: &'static str) -> Option<&str> {
        self.headers.iter().find(|header| header.field.equiv(name)).map(|header| header.value.as_str())
    }
}

pub struct HttpServer {
    pub url: String,
    server: Arc<Server>,
    requests: Arc<Mutex<Vec<ReceivedRequest>>>,
}

impl HttpServer {
    /// Answers one request at a time.
    pub fn start(mut respond: impl FnMut(&ReceivedRequest) -> HttpResponse + Send + 'static) -> HttpServer {
        let server = Arc::new(Server::http("127.0.0.1:0").unwrap());
        let requests = Arc::new(Mutex::new(Vec::<ReceivedRequest>::new()));
        let url = format!("http://{}", server.server_addr());
        let handle = HttpServer { url, server: server.clone(), requests: requests.clone() };
        std::thread::spawn(move || {
            for request in server.incoming_requests() {
                let received = ReceivedRequest {
                    method: request.method().to_string(),
                    target: request.url().into(),
                    headers: request.headers().to_vec(),
                    client_address: *request.remote_addr().unwrap(),
                    arrival_time: Instant::now(),
                    repeat_count: requests.lock().iter().filter(|earlier| earlier.target == request.url()).count(),
                };
                requests.lock().push(received.clone());
                // The client closes the connection after a timeout or an oversized body.
                let _ = request.respond(respond(&received));
            }
        });
        handle
    }

    pub fn list_requests(&self) -> Vec<ReceivedRequest> {
        self.requests.lock().clone()
    }

    /// Returns each requested target once, in order of first arrival.
    pub fn list_targets(&self) -> Vec<String> {
        self.list_requests()
            .into_iter()
            .filter(|request| request.repeat_count == 0)
            .map(|request| request.target)
            .collect()
    }
}

impl Drop for HttpServer {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

pub fn build_response(status: u16, headers: &[&str], body: impl Into<Vec<u8>>) -> HttpResponse {
    let mut response = Response::from_data(body).with_status_code(status);
    for header in headers {
        response.add_header(header.parse::<Header>().unwrap());
    }
    response
}
