//! The server, as clients see it.

mod api;
mod granite;
mod limits;
mod offloaded;
mod ranks;
mod soak;

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::{Child, Command},
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{CHAT_MODEL, Cli};

const CHAT: &str = "/v1/chat/completions";
const TEXT: &str = "/v1/completions";
/// After this long, a test takes the server to hang.
const PATIENCE: Duration = Duration::from_secs(120);

/// `moe-cli serve` on a free loopback port, until it is dropped.
struct Server {
    child: Child,
    address: String,
}

impl Server {
    /// `options` each start with a space.
    fn new(options: &str) -> Self {
        Self::start(Cli::new().command(&format!("serve {CHAT_MODEL} --threads 1{options}"), &[]))
    }

    fn start(mut command: Command) -> Self {
        let child = command.args(["--port", "0"]).env_remove("MOE_API_KEY").spawn().unwrap();
        let mut server = Self { child, address: String::new() };
        let mut notes = String::new();
        for line in BufReader::new(server.child.stderr.as_mut().unwrap()).lines().map(Result::unwrap) {
            if let Some((address, _)) = line.strip_prefix("Serving http://").and_then(|rest| rest.split_once('/')) {
                server.address = address.into();
                break;
            }
            notes += &line;
        }
        assert!(server.address.starts_with("127.0.0.1:"), "{notes}");
        server
    }

    /// Sends a request. HTTP/1.0 has the server answer without chunks, and then close.
    fn send(&self, method: &str, path: &str, headers: &str, body: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let head = format!("{method} {path} HTTP/1.0\r\nContent-Length: {}\r\n{headers}\r\n", body.len());
        stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
        stream
    }

    fn open(&self, path: &str, body: &Value) -> TcpStream {
        self.send("POST", path, "", body.to_string().as_bytes())
    }

    fn get(&self, path: &str, headers: &str) -> Response {
        Response::read(self.send("GET", path, headers, b""))
    }

    fn post(&self, path: &str, body: &Value) -> Response {
        Response::read(self.open(path, body))
    }

    /// The body of a request that must succeed.
    fn ask(&self, path: &str, body: &Value) -> Value {
        let response = self.post(path, body);
        assert_eq!(response.status, 200, "{}", response.body);
        response.json()
    }

    /// The sum of the series whose names, with their labels, start so.
    fn metric(&self, start: &str) -> f64 {
        let body = self.get("/metrics", "").body;
        let series = body.lines().filter(|line| line.starts_with(start));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    /// Waits until this many answers run or wait.
    fn await_answers(&self, count: f64) {
        let start = Instant::now();
        while self.metric("moe_requests_") != count {
            assert!(start.elapsed() < PATIENCE, "the server never had {count} answers");
            sleep(Duration::from_millis(2));
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

struct Response {
    status: u16,
    head: String,
    body: String,
}

impl Response {
    fn read(mut stream: TcpStream) -> Self {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
    }

    fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    /// The chunks of a stream that came to its end.
    fn chunks(&self) -> Vec<Value> {
        let lines = self.body.strip_suffix("data: [DONE]\n\n").unwrap_or_else(|| panic!("{}", self.body)).lines();
        lines.filter_map(|line| line.strip_prefix("data: ")).map(|data| serde_json::from_str(data).unwrap()).collect()
    }

    /// The text at `pointer` in all chunks together.
    fn streamed(&self, pointer: &str) -> String {
        self.chunks().iter().filter_map(|chunk| chunk.pointer(pointer)?.as_str()).collect()
    }
}

/// `body` with more fields, or with others in their place.
fn with(body: &Value, more: Value) -> Value {
    let fields = [body, &more].into_iter().flat_map(|object| object.as_object().unwrap().clone());
    Value::Object(fields.collect())
}

/// A seeded request. The fixture's answers are random bytes, so they often end inside a character.
fn chat(content: &str, max_tokens: usize) -> Value {
    let messages = json!([{ "role": "user", "content": content }]);
    json!({ "messages": messages, "max_tokens": max_tokens, "temperature": 1, "seed": 7, "ignore_eos": true })
}

fn content(response: &Value) -> &str {
    response["choices"][0]["message"]["content"].as_str().unwrap()
}
