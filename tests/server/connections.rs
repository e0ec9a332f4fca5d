//! Clients that keep a connection waiting, and more of them than there is room for.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use serde_json::json;

use crate::harness::{LAKE, Server, ask, status_line};

const HEALTH: &str = "GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n";
const IMPATIENT: &str = "--client-timeout-seconds 1";

fn read_until_closed(mut stream: &TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

#[test]
fn a_client_that_falls_silent_at_any_point_is_closed() {
    let server = Server::start(IMPATIENT);
    let [new, in_head, after_response] = ["", &HEALTH[..30], HEALTH].map(|text| server.send_raw(text));
    let in_body = server.connect(1000, "{");
    assert_eq!([&new, &in_head].map(read_until_closed), ["", ""]);
    assert!(read_until_closed(&after_response).starts_with("HTTP/1.1 200"));
    assert!(read_until_closed(&in_body).starts_with("HTTP/1.1 408"));
    server.wait_until_idle();
}

#[test]
fn a_client_that_reads_no_response_is_closed() {
    let server = Server::start(IMPATIENT);
    let mut client = server.send_raw("");
    client.set_write_timeout(client.read_timeout().unwrap()).unwrap();
    let requests = HEALTH.replace("health", "metrics").repeat(100);
    let error = std::iter::repeat_with(|| client.write_all(requests.as_bytes())).find_map(Result::err).unwrap();
    assert!(!matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut), "{error}");
}

#[test]
fn a_connection_past_the_limit_waits_until_another_closes() {
    let server = Server::start(&format!("{IMPATIENT} --max-connections 1"));
    let idle = server.send_raw("");
    assert_eq!(status_line(&server.send_raw(HEALTH)), "HTTP/1.1 200 OK");
    idle.set_nonblocking(true).unwrap();
    assert_eq!(read_until_closed(&idle), "");
}

#[test]
fn a_client_that_waits_for_its_response_is_not_idle() {
    let server = Server::start(&format!("{IMPATIENT} --steps 1000 --schedule dense"));
    let _waiting = server.begin_chat(&ask(LAKE.replace('\n', "FFFFFFFFFFFF\n") + "FFFFFFFFFFFF", json!({})));
    server.wait_for("requests_running", 1);
    (0..2).for_each(|_| assert_eq!(read_until_closed(&server.send_raw("")), ""));
    assert_eq!(server.metric("requests_cancelled_total"), 0);
}
