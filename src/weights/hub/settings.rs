//! The environment variables of `huggingface_hub`.

use std::path::PathBuf;
use std::time::Duration;

/// Short, because a machine whose packets vanish waits this long for each model that it has in its cache.
const UPDATE_TIMEOUT: Duration = Duration::from_secs(3);

/// Not `Debug`, which would show the token.
#[derive(Clone)]
pub struct HubSettings {
    pub endpoint: String,
    /// The folder of the `models--ORG--NAME` folders. There is none without a home folder or a variable that names one.
    pub cache: Option<PathBuf>,
    /// Where libraries keep what they derive from files.
    pub assets: Option<PathBuf>,
    pub token: Option<String>,
    pub proxy: Option<String>,
    /// The hosts that are reached without the proxy, separated by commas.
    pub no_proxy: String,
    pub is_offline: bool,
    /// How long the hub has to say whether a cached branch has moved. With none it is not asked.
    pub update_timeout: Option<Duration>,
    /// The wait after a first failure. It doubles with each further one.
    pub retry_delay: Duration,
}

impl HubSettings {
    /// `lookup` gives the value of an environment variable. An empty one counts as unset.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let trimmed = |text: String| Some(text.trim().to_owned()).filter(|text| !text.is_empty());
        let variable = |name: &str| lookup(name).and_then(trimmed);
        let user_home = variable("HOME").map(PathBuf::from).or_else(std::env::home_dir);
        let path = |name: &str| {
            let path = PathBuf::from(variable(name)?);
            Some(
                path.strip_prefix("~")
                    .ok()
                    .zip(user_home.as_ref())
                    .map_or(path.clone(), |(rest, home)| home.join(rest)),
            )
        };
        let user_cache = path("XDG_CACHE_HOME").or_else(|| Some(user_home.as_ref()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(user_cache?.join("huggingface")));
        let in_home = |name: &str| Some(home.as_ref()?.join(name));
        let saved_token = || std::fs::read_to_string(path("HF_TOKEN_PATH").or_else(|| in_home("token"))?).ok();
        let is_true = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        let seconds = |text: String| Duration::try_from_secs_f32(text.parse().ok()?).ok();
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let in_either_case = |name: &str| variable(name).or_else(|| variable(&name.to_uppercase()));
        let own_proxy = if endpoint.starts_with("http://") { "http_proxy" } else { "https_proxy" };
        let sends_token = !variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_true);
        Self {
            proxy: in_either_case(own_proxy).or_else(|| in_either_case("all_proxy")),
            no_proxy: in_either_case("no_proxy").unwrap_or_default(),
            assets: path("HF_ASSETS_CACHE").or_else(|| in_home("assets")),
            retry_delay: Duration::from_secs(1),
            update_timeout: variable("HF_HUB_ETAG_TIMEOUT").and_then(seconds).or(Some(UPDATE_TIMEOUT)),
            endpoint,
            cache: path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| in_home("hub")),
            token: variable("HF_TOKEN").or_else(|| saved_token().and_then(trimmed)).filter(|_| sends_token),
            is_offline: variable("HF_HUB_OFFLINE").is_some_and(is_true),
        }
    }
}
