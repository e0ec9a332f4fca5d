//! A hub on the loopback interface, with one repository.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};
use specflow::weights::{Folder, Hub, HubSettings};
use tempfile::TempDir;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const TOKEN: &str = "hf_not_a_real_token";
const PAGE_ENTRIES: usize = 3;

#[derive(Clone, Debug)]
pub struct Request {
    pub target: String,
    pub headers: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    /// Sends only this many bytes of any large file.
    CutOff(usize),
    /// Never sends more of a large file than its first bytes, this many.
    EndsAt(usize),
    /// Refuses this many requests first.
    Busy(usize),
    /// Hangs up on this many requests first.
    Away(usize),
    IgnoresRanges,
    WrongContent,
    HangsUp,
    StaysSilent,
    Answers(u16),
}

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    /// The one that has the files.
    pub commit: String,
    /// Where every branch and tag points.
    pub head: String,
    pub extra_entry: Option<Value>,
    pub fault: Fault,
    requests: Vec<Request>,
    unanswered: Vec<TcpStream>,
}

pub struct MockHub {
    state: Arc<Mutex<State>>,
    pub settings: HubSettings,
    pub cache: TempDir,
}

impl MockHub {
    /// Serves `files` as `org/model`.
    pub fn new(files: &[(&str, &[u8])]) -> Self {
        let files = files.iter().map(|&(name, content)| (name.to_owned(), content.to_vec())).collect();
        let state =
            Arc::new(Mutex::new(State { files, commit: COMMIT.into(), head: COMMIT.into(), ..State::default() }));
        let (listener, cache) = (TcpListener::bind("127.0.0.1:0").unwrap(), TempDir::new().unwrap());
        let (address, served) = (listener.local_addr().unwrap(), state.clone());
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                served.lock().unwrap().serve(stream.unwrap(), address.port());
            }
        });
        let settings = HubSettings {
            endpoint: format!("http://{address}/"),
            cache: Some(cache.path().into()),
            assets: None,
            token: Some(TOKEN.into()),
            proxy: None,
            no_proxy: String::new(),
            retry_delay: Duration::ZERO,
            is_offline: false,
            update_timeout: Some(Duration::from_secs(120)),
        };
        Self { state, settings, cache }
    }

    /// As a new process would.
    pub fn locate(&self, name: &str) -> anyhow::Result<Folder> {
        Folder::locate_with(name, &Hub::new(self.settings.clone()))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Those since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state().requests)
    }

    #[track_caller]
    pub fn assert_not_asked(&self) {
        let requests = self.requests();
        assert!(requests.is_empty(), "{requests:?}");
    }
}

fn is_large(name: &str) -> bool {
    name.ends_with(".safetensors")
}

pub fn blob_name(name: &str, content: &[u8]) -> String {
    let git_object = [format!("blob {}\0", content.len()).as_bytes(), content].concat();
    let hash = if is_large(name) { digest(&SHA256, content) } else { digest(&SHA1_FOR_LEGACY_USE_ONLY, &git_object) };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A status, a header line or nothing, and a body.
type Answer = (u16, String, Vec<u8>);

impl State {
    fn serve(&mut self, mut stream: TcpStream, port: u16) {
        let mut lines = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let Some(first) = lines.next() else { return };
        let target = first.split(' ').nth(1).unwrap().to_owned();
        let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
        let request = Request { target, headers: lines.filter_map(header).collect() };
        self.requests.push(request.clone());
        let (status, header, body) = self.answer(&request, port).unwrap_or((404, String::new(), Vec::new()));
        let sent = match self.fault {
            Fault::HangsUp => return,
            Fault::StaysSilent => return self.unanswered.push(stream),
            Fault::CutOff(bytes) if is_large(&request.target) => bytes.min(body.len()),
            Fault::EndsAt(bytes) if is_large(&request.target) && !request.headers.contains_key("range") => {
                bytes.min(body.len())
            }
            Fault::EndsAt(_) if is_large(&request.target) => 0,
            Fault::Away(left @ 1..) => return self.fault = Fault::Away(left - 1),
            Fault::Busy(left @ 1..) => {
                self.fault = Fault::Busy(left - 1);
                let refusal = "HTTP/1.1 429 -\r\nretry-after: 0\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";
                return drop(stream.write_all(refusal.as_bytes()));
            }
            _ => body.len(),
        };
        let head =
            format!("HTTP/1.1 {status} -\r\n{header}content-length: {}\r\nconnection: close\r\n\r\n", body.len());
        stream.write_all(&[head.as_bytes(), &body[..sent]].concat()).ok();
    }

    fn answer(&self, request: &Request, port: u16) -> Option<Answer> {
        let after = |prefix: &str| request.target.strip_prefix(prefix);
        let redirect = |location: String| Some((302, format!("location: {location}\r\n"), Vec::new()));
        if let Fault::Answers(status) = self.fault {
            Some((status, String::new(), Vec::new()))
        } else if after("/api/models/org/model/revision/").is_some() {
            Some((200, String::new(), json!({"sha": self.head}).to_string().into()))
        } else if let Some(query) = after(&format!("/api/models/org/model/tree/{}?recursive=true", self.commit)) {
            Some(self.page(query.strip_prefix("&cursor=").map_or(0, |cursor| cursor.parse().unwrap()), port))
        } else if let Some(name) = after(&format!("/org/model/resolve/{}/", self.commit)) {
            // The same server under another name plays the host of large files.
            redirect(if is_large(name) {
                format!("http://localhost:{port}/edge/{name}")
            } else {
                format!("/file/{name}")
            })
        } else if let Some(name) = after("/edge/") {
            redirect(format!("/file/{name}"))
        } else {
            let mut content = self.files.get(&after("/file/")?.replace("%20", " "))?.clone();
            content[0] ^= u8::from(self.fault == Fault::WrongContent);
            Some(match request.headers.get("range").filter(|_| self.fault != Fault::IgnoresRanges) {
                Some(range) => {
                    (206, String::new(), content.split_off(range["bytes=".len()..range.len() - 1].parse().ok()?))
                }
                None => (200, String::new(), content),
            })
        }
    }

    fn page(&self, first: usize, port: u16) -> Answer {
        let entry = |(name, content): (&String, &Vec<u8>)| {
            let lfs = is_large(name).then(|| json!({"oid": blob_name(name, content), "size": content.len()}));
            json!({"type": "file", "path": name, "size": content.len(), "oid": blob_name("", content), "lfs": lfs})
        };
        let folder = json!({"type": "directory", "path": "vae", "oid": COMMIT});
        let mut entries = self.files.iter().map(entry).chain([folder]).chain(self.extra_entry.clone()).skip(first);
        let page: Vec<_> = entries.by_ref().take(PAGE_ENTRIES).collect();
        let next = format!("http://localhost:{port}/elsewhere?recursive=true&cursor={}", first + PAGE_ENTRIES);
        let link = entries.next().map(|_| format!("link: <{next}>; rel=\"next\"\r\n"));
        (200, link.unwrap_or_default(), json!(page).to_string().into())
    }
}
