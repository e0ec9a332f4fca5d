//! The hub's HTTP interface, for one repository.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use super::HubSettings;
use super::id::is_commit;
use super::listing::{ListedFile, Listing};
use super::retry::{backoff, pause, requested_wait};

/// Short, because a machine without a network waits this long before it makes do with its cache.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Long, because a mirror may fetch a whole file before it answers.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
/// A hub that asks for a longer wait is given up on.
const MAX_WAIT: Duration = Duration::from_secs(3600);
const MAX_LISTING_PAGES: usize = 1000;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct TreeEntry {
    r#type: String,
    path: PathBuf,
    oid: String,
    #[serde(default)]
    size: u64,
    lfs: Option<LargeFile>,
    #[serde(rename = "xetHash")]
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
    size: u64,
}

pub struct Client {
    agent: Agent,
    pub settings: HubSettings,
    repository: String,
    has_answered: AtomicBool,
}

impl Client {
    pub fn new(settings: &HubSettings, repository: &str) -> Result<Self> {
        #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but spares building AWS-LC")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(proxy(settings).context("the proxy variable is malformed")?)
            .http_status_as_error(false)
            .user_agent(concat!("specflow/", env!("CARGO_PKG_VERSION")))
            // The hub redirects to itself for small files and renamed models, and to other hosts for large files.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(SILENCE_TIMEOUT));
        let (agent, has_answered) = (config.build().new_agent(), AtomicBool::new(false));
        Ok(Self { agent, settings: settings.clone(), repository: repository.to_owned(), has_answered })
    }

    /// For a revision that the cache has too. There is no answer if the settings forbid asking.
    pub fn check_commit(&self, revision: &str) -> Option<Result<String>> {
        let timeout = self.settings.update_timeout.filter(|_| !self.settings.is_offline)?;
        Some(self.commit(revision, Some(timeout)))
    }

    pub fn commit(&self, revision: &str, timeout: Option<Duration>) -> Result<String> {
        let route = format!("api/models/{}/revision/{}", self.repository, utf8_percent_encode(revision, ESCAPED));
        let Revision { sha } = json(self.get(&route, 0, timeout)?)?;
        ensure!(is_commit(&sha), "the hub gives {sha:?} as the commit of {revision}");
        Ok(sha)
    }

    pub fn listing(&self, commit: &str) -> Result<Listing> {
        let (mut files, mut query) = (BTreeMap::new(), "recursive=true".to_owned());
        for _ in 0..MAX_LISTING_PAGES {
            let response = self.get(&format!("api/models/{}/tree/{commit}?{query}", self.repository), 0, None)?;
            let next = next_page_query(&response);
            for TreeEntry { r#type, path, oid, size, lfs, xet_hash } in json::<Vec<_>>(response)? {
                let (lfs_sha256, lfs_size) = lfs.map(|lfs| (lfs.oid, lfs.size)).unzip();
                if r#type == "file" {
                    files.insert(path, ListedFile { size, blob_id: oid, lfs_sha256, lfs_size, xet_hash });
                }
            }
            let Some(next) = next else { return Listing::new(files) };
            query = next;
        }
        bail!("the hub's listing has more than {MAX_LISTING_PAGES} pages")
    }

    /// A file's content, and where that starts: at `offset`, or at zero if the server cannot resume.
    pub fn file(&self, commit: &str, path: &Path, offset: u64) -> Result<(u64, impl Read + use<>)> {
        let escaped = path.iter().map(|part| utf8_percent_encode(&part.to_string_lossy(), ESCAPED).to_string());
        let route = format!("{}/resolve/{commit}/{}", self.repository, escaped.collect::<Vec<_>>().join("/"));
        let response = self.get(&route, offset, None)?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { offset } else { 0 };
        Ok((start, response.into_body().into_reader()))
    }

    /// Waits for a hub that is busy or has gone away, unless there is a `timeout`.
    fn get(&self, route: &str, offset: u64, timeout: Option<Duration>) -> Result<Response<Body>> {
        let (endpoint, mut waits) = (&self.settings.endpoint, backoff(self.settings.retry_delay));
        loop {
            let response = match self.send(route, offset, timeout) {
                Ok(response) => response,
                // A network that has worked may come back. A machine that has none should not wait.
                Err(error) if timeout.is_none() && self.has_answered.load(Ordering::Relaxed) => {
                    pause(waits.next().with_context(|| format!("{error:#}"))?, &format!("{error:#}"));
                    continue;
                }
                Err(error) => return Err(error),
            };
            self.has_answered.store(true, Ordering::Relaxed);
            let status = response.status().as_u16();
            let is_busy = matches!(status, 429 | 500 | 502..=504) && timeout.is_none();
            let wait = waits.next().filter(|_| is_busy).map(|wait| requested_wait(response.headers()).unwrap_or(wait));
            match (status, wait) {
                (200..300, _) => return Ok(response),
                (_, Some(wait)) => {
                    let seconds = wait.as_secs();
                    ensure!(wait <= MAX_WAIT, "{endpoint} answers {status}, and asks for a wait of {seconds} s");
                    pause(wait, &format!("{endpoint} answers {status}"));
                }
                (401, _) if self.settings.token.is_some() => {
                    bail!("{endpoint} answers 401: the token has expired or is wrong, so log in again or set HF_TOKEN")
                }
                // The hub answers alike for a model that is missing and for one that is hidden.
                (401 | 403 | 404, _) => bail!(
                    "{endpoint} answers {status}: check the name and revision, and for a private or gated model HF_TOKEN"
                ),
                _ => bail!("{endpoint} answers {status}"),
            }
        }
    }

    fn send(&self, route: &str, offset: u64, timeout: Option<Duration>) -> Result<Response<Body>> {
        let HubSettings { endpoint, token, is_offline, .. } = &self.settings;
        ensure!(!is_offline, "HF_HUB_OFFLINE forbids downloads");
        let mut request = self.agent.get(format!("{}/{route}", endpoint.trim_end_matches('/')));
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        request.config().timeout_global(timeout).build().call().with_context(|| format!("cannot reach {endpoint}"))
    }
}

/// Left to itself, ureq prefers `all_proxy` to the variable of the endpoint's scheme, unlike Python and curl.
fn proxy(settings: &HubSettings) -> Result<Option<Proxy>> {
    let Some(url) = settings.proxy.as_ref().filter(|_| !settings.is_offline) else { return Ok(None) };
    let parsed = Proxy::new(url)?;
    let mut proxy = Proxy::builder(parsed.protocol()).host(parsed.host()).port(parsed.port());
    if let Some(username) = parsed.username() {
        proxy = proxy.username(username).password(parsed.password().unwrap_or_default());
    }
    Ok(Some(settings.no_proxy.split(',').fold(proxy, |proxy, host| proxy.no_proxy(host.trim())).build()?))
}

fn json<T: DeserializeOwned>(response: Response<Body>) -> Result<T> {
    serde_json::from_slice(&response.into_body().read_to_vec()?).context("the hub's answer is malformed")
}

/// Only the query of the link is used, so that no answer can send the token to another host.
fn next_page_query(response: &Response<Body>) -> Option<String> {
    let links = response.headers().get("link")?.to_str().ok()?;
    let link = links.split('<').find(|link| link.contains(r#"rel="next""#))?;
    Some(link.split_once('>')?.0.split_once('?')?.1.to_owned())
}
