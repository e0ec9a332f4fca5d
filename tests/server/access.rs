//! What keeps the server safe: keys, origins, and bounds on a request.

use std::io::{Cursor, ErrorKind};
use std::net::TcpListener;

use image::{GrayImage, ImageFormat};
use serde_json::json;

use crate::harness::{CHAT, LAKE, LANGUAGE_MODEL, Server, ask, command, picture_part, read, status_line};
use crate::support::test_file;

#[test]
fn a_key_is_checked_before_the_body_is_read() {
    for server in [Server::start("--api-key sesame"), Server::spawn(command("").env("SPECFLOW_API_KEY", "sesame"))] {
        let models = |key| server.send("GET", "/v1/models", &[("authorization", key)], b"");
        assert_eq!(models("Bearer sesame").json()["data"][0]["id"], "nano");
        for wrong in ["Bearer sesam", "Bearer sesame2", "sesame", "Bearer"] {
            assert_eq!(models(wrong).assert_refused(401, "API key")["code"], "invalid_api_key");
        }
        server.get("/metrics").assert_refused(401, "API key");
        assert_eq!(server.get("/health").status, 200);
        assert_eq!(status_line(&server.connect(1000, "")), "HTTP/1.1 401 Unauthorized");
    }
}

#[test]
fn a_web_page_cannot_drive_it() {
    let server = Server::start("");
    assert!(server.address.starts_with("127.0.0.1:"));
    let models = |header| server.send("GET", "/v1/models", &[header], b"");
    for host in ["example.test", "localhost.example.test:80", "127.0.0.1.example.test"] {
        models(("host", host)).assert_refused(403, "Host");
    }
    for origin in ["https://example.test", "null", "http://127.0.0.1:1"] {
        models(("origin", origin)).assert_refused(403, "Origin");
    }
    for header in [("host", "LOCALHOST:80"), ("host", "[::1]:80"), ("origin", &format!("http://{}", server.address))] {
        let response = models(header);
        assert!(response.status == 200 && !response.headers.contains_key("access-control-allow-origin"), "{header:?}");
    }
}

#[test]
fn no_address_or_file_is_read() {
    let (server, listener) = (Server::start(""), TcpListener::bind("127.0.0.1:0").unwrap());
    let path = test_file("golden/lake4.png").canonicalize().unwrap().display().to_string();
    for url in [format!("http://{}/lake.png", listener.local_addr().unwrap()), format!("file://{path}"), path] {
        let content = json!([{"type": "image_url", "image_url": {"url": url}}]);
        server.chat(&ask(content, json!({}))).assert_refused(400, "data URL");
    }
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn bodies_texts_and_pictures_are_bounded() {
    let server = Server::start(&format!("{LANGUAGE_MODEL} --max-body-mib 3"));
    server.send("POST", CHAT, &[], &vec![b' '; (3 << 20) + 1]).assert_refused(413, "--max-body-mib");
    server.chat(&ask("x".repeat((2 << 20) + 1), json!({}))).assert_refused(400, "2 MiB");
    let small = read("fixtures/pictures/tall.png");
    server.chat(&ask(vec![picture_part(&small); 17], json!({}))).assert_refused(400, "16 pictures");
    server.chat(&ask(vec![picture_part(&small[..100])], json!({}))).assert_refused(400, "damaged");
    let mut large = Cursor::new(Vec::new());
    GrayImage::new(8064, 6048).write_to(&mut large, ImageFormat::Png).unwrap();
    server.chat(&ask(vec![picture_part(large.get_ref()); 2], json!({}))).assert_refused(400, "64 megapixels");
}

#[test]
fn a_given_name_is_the_only_one_served() {
    let server = Server::start("--served-model-name team/solver");
    assert_eq!(server.get("/v1/models/team/solver").json()["id"], "team/solver");
    assert_eq!(server.chat(&ask(LAKE, json!({"model": "team/solver"}))).json()["model"], "team/solver");
    server.chat(&ask(LAKE, json!({"model": "other"}))).assert_refused(404, "team/solver");
    assert_eq!(server.metric(&format!("requests_total{{route=\"{CHAT}\",status=\"404\"}}")), 1);
}
