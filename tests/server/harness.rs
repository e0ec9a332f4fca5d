//! A running server, and its responses.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use ureq::http::{HeaderMap, Request};

use crate::support::test_file;

pub const CHAT: &str = "/v1/chat/completions";
/// The golden episode `lake4`.
pub const LAKE: &str = "HHFH\nFSFF\nFHFF\nFGHF";
pub const LAKE_PLAN: &str = "L D D R";
pub const LANGUAGE_MODEL: &str = "--model tests/fixtures/qwen3-vl";

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(20);

pub fn command(flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_specflow"));
    command.env("SPECFLOW_CPU_DTYPE", "float32");
    command.args(["serve", "--device", "cpu"]).args(flags.split_whitespace()).env_remove("SPECFLOW_API_KEY");
    command
}

pub fn read(file: &str) -> Vec<u8> {
    std::fs::read(test_file(file)).unwrap()
}

pub fn picture_part(file: &[u8]) -> Value {
    json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{}", BASE64_STANDARD.encode(file))}})
}

/// A request with one user message. `extra` may replace any field.
pub fn ask(content: impl Into<Value>, extra: Value) -> Value {
    let mut body = json!({"messages": [{"role": "user", "content": content.into()}]});
    body.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    body
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let polls = PATIENCE.div_duration_f64(POLL) as usize;
    assert!((0..polls).any(|_| holds() || (std::thread::sleep(POLL), false).1), "never happened: {what}");
}

pub struct Server {
    pub process: Child,
    pub address: String,
}

impl Server {
    pub fn start(flags: &str) -> Self {
        Self::spawn(&mut command(flags))
    }

    pub fn spawn(command: &mut Command) -> Self {
        let process = command.args(["--port", "0"]).stdout(Stdio::piped()).spawn().unwrap();
        let (mut server, mut line) = (Self { process, address: String::new() }, String::new());
        BufReader::new(server.process.stdout.take().unwrap()).read_line(&mut line).unwrap();
        server.address = line.trim().strip_prefix("listening on http://").expect("the server did not start").into();
        server
    }

    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Response {
        let config = ureq::config::Config::builder().proxy(None).http_status_as_error(false);
        let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
        let request = Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let response = if method == "POST" {
            agent.run(request.body(body).unwrap())
        } else {
            agent.run(request.body(()).unwrap())
        };
        let (head, mut body) = response.unwrap().into_parts();
        Response { status: head.status.as_u16(), headers: head.headers, text: body.read_to_string().unwrap() }
    }

    pub fn get(&self, path: &str) -> Response {
        self.send("GET", path, &[], b"")
    }

    pub fn chat(&self, body: &Value) -> Response {
        self.send("POST", CHAT, &[("content-type", "application/json")], body.to_string().as_bytes())
    }

    /// Promises a chat request of `length` bytes, sends `body`, and leaves the connection to the caller.
    pub fn connect(&self, length: usize, body: &str) -> TcpStream {
        self.send_raw(&format!("POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n{body}"))
    }

    pub fn send_raw(&self, text: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(text.as_bytes()).unwrap();
        stream
    }

    pub fn begin_chat(&self, body: &Value) -> TcpStream {
        self.connect(body.to_string().len(), &body.to_string())
    }

    pub fn metric(&self, name: &str) -> u64 {
        let (text, prefix) = (self.get("/metrics").text, format!("specflow_{name} "));
        text.lines().find_map(|line| line.strip_prefix(&prefix)).expect(&text).parse().unwrap()
    }

    #[track_caller]
    pub fn wait_for(&self, metric: &str, value: u64) {
        wait_until(&format!("{metric} is {value}"), || self.metric(metric) == value);
    }

    #[track_caller]
    pub fn wait_until_idle(&self) {
        for metric in ["requests_admitted", "requests_waiting", "requests_running"] {
            self.wait_for(metric, 0);
        }
        assert_eq!(self.metric("kv_pages_in_use"), 0);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

pub fn status_line(stream: &TcpStream) -> String {
    BufReader::new(stream).lines().next().unwrap().unwrap()
}

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Response {
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        serde_json::from_str(&self.text).unwrap()
    }

    #[track_caller]
    pub fn content(&self) -> String {
        self.json()["choices"][0]["message"]["content"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn chunks(&self) -> Vec<Value> {
        let events = self.text.strip_suffix("data: [DONE]\n\n").expect(&self.text).lines();
        events.filter_map(|line| line.strip_prefix("data: ")).map(|data| serde_json::from_str(data).unwrap()).collect()
    }

    /// One field of each delta that has it.
    #[track_caller]
    pub fn deltas(&self, field: &str) -> Vec<String> {
        self.chunks()
            .iter()
            .filter_map(|chunk| chunk["choices"][0]["delta"][field].as_str().map(String::from))
            .collect()
    }

    /// Returns the error object.
    #[track_caller]
    pub fn assert_refused(&self, status: u16, cause: &str) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        let error = serde_json::from_str::<Value>(&self.text).unwrap()["error"].take();
        assert!(error["message"].as_str().unwrap().contains(cause) && error["type"].is_string(), "{cause}: {error}");
        error
    }
}
