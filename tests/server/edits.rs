//! `/v1/images/edits`.

use base64::prelude::{BASE64_STANDARD, Engine};
use image::ImageFormat;
use serde_json::json;

use crate::harness::{Response, Server, ask, read};

const EDITS: &str = "/v1/images/edits";
const PIPELINE: &str = "--model tests/fixtures/edit --no-resize --steps 2";

/// Sends a prompt, then `fields`, then `pictures` copies of one picture.
fn edit(server: &Server, pictures: usize, fields: &[(&str, &str)]) -> Response {
    let (picture, mut body) = (read("fixtures/pictures/tall.png"), Vec::new());
    let texts = [("prompt", "Paint it red.")].iter().chain(fields).map(|(name, text)| (*name, text.as_bytes()));
    for (name, bytes) in texts.chain(std::iter::repeat_n(("image[]", &picture[..]), pictures)) {
        let head = format!("--edge\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n");
        body.extend([head.as_bytes(), bytes, b"\r\n"].concat());
    }
    body.extend(b"--edge--\r\n");
    server.send("POST", EDITS, &[("content-type", "multipart/form-data; boundary=edge")], &body)
}

fn file(response: &Response) -> Vec<u8> {
    BASE64_STANDARD.decode(response.json()["data"][0]["b64_json"].as_str().unwrap()).unwrap()
}

#[test]
fn an_edit_follows_its_form() {
    let server = Server::start(PIPELINE);
    let seeded = |pictures, field| file(&edit(&server, pictures, &[("seed", "5"), field]));
    let plain = seeded(1, ("size", "auto"));
    assert_eq!(specflow::picture::decode(&plain).unwrap().dimensions(), (48, 80));
    assert!(plain == seeded(1, ("quality", "auto")) && plain != seeded(2, ("n", "1")));
    for field in [("seed", "6"), ("steps", "3"), ("guidance", "1"), ("negative_prompt", "blue"), ("prompt", "Blur.")] {
        assert!(plain != seeded(1, field), "{field:?}");
    }
    assert!(seeded(1, ("num_inference_steps", "3")) == seeded(1, ("steps", "3")));
    assert!(seeded(1, ("true_cfg_scale", "1")) == seeded(1, ("guidance", "1")));
    assert!(plain != seeded(1, ("no_rescale", "True")));
    assert_eq!(specflow::picture::decode(&seeded(1, ("size", "64x32"))).unwrap().dimensions(), (64, 32));
    for (name, format) in [("png", ImageFormat::Png), ("jpeg", ImageFormat::Jpeg), ("webp", ImageFormat::WebP)] {
        assert_eq!(image::guess_format(&seeded(1, ("output_format", name))).unwrap(), format);
    }
}

#[test]
fn a_bad_form_is_refused_by_name() {
    let server = Server::start(&format!("{PIPELINE} --max-body-mib 1"));
    for field @ (name, _) in [
        ("mask", "x"),
        ("n", "11"),
        ("quality", "high"),
        ("strength", "0.5"),
        ("size", "0x64"),
        ("steps", "101"),
        ("guidance", "NaN"),
        ("seed", "-1"),
        ("output_format", "bmp"),
        ("response_format", "url"),
    ] {
        edit(&server, 1, &[field]).assert_refused(400, name);
    }
    edit(&server, 0, &[]).assert_refused(400, "`image`");
    edit(&server, 9, &[]).assert_refused(400, "8 pictures");
    edit(&server, 0, &[("image", "words")]).assert_refused(400, "not a PNG");
    edit(&server, 0, &[("image", &"x".repeat(1 << 20))]).assert_refused(413, "--max-body-mib");
    server.send("POST", EDITS, &[], b"{}").assert_refused(400, "multipart");
    server.chat(&ask("Hello", json!({}))).assert_refused(400, "no controller");
    edit(&Server::start(crate::harness::LANGUAGE_MODEL), 1, &[]).assert_refused(400, "cannot draw");
}
