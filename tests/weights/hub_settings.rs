//! The order of the Hugging Face variables.

use specflow::weights::HubSettings;
use tempfile::TempDir;

use crate::write;

fn settings(variables: &[(&str, &str)]) -> HubSettings {
    HubSettings::from_variables(|name| variables.iter().find(|variable| variable.0 == name).map(|found| found.1.into()))
}

#[test]
fn the_most_specific_variable_places_the_cache() {
    let variables = [("HOME", "/a"), ("XDG_CACHE_HOME", "/b"), ("HF_HOME", "~/c"), ("HF_HUB_CACHE", "/d")];
    for (count, cache) in (1..).zip(["/a/.cache/huggingface/hub", "/b/huggingface/hub", "/a/c/hub", "/d"]) {
        assert_eq!(settings(&variables[..count]).cache.unwrap().to_str(), Some(cache));
    }
}

#[test]
fn the_most_specific_variable_gives_the_token() {
    let home = TempDir::new().unwrap();
    write(home.path(), ".cache/huggingface/token", "saved\n");
    write(home.path(), "other", "named");
    let variables = [("HOME", home.path().to_str().unwrap()), ("HF_TOKEN_PATH", "~/other"), ("HF_TOKEN", "given")];
    for (count, token) in (1..).zip(["saved", "named", "given"]) {
        assert_eq!(settings(&variables[..count]).token.unwrap(), token);
    }
}

#[test]
fn the_wait_for_news_of_a_branch_can_be_set() {
    for (value, seconds) in [("20", 20), ("", 3)] {
        assert_eq!(settings(&[("HF_HUB_ETAG_TIMEOUT", value)]).update_timeout.unwrap().as_secs(), seconds);
    }
}

#[test]
fn an_empty_variable_counts_as_unset() {
    for (value, is_offline) in [("1", true), ("True", true), ("0", false), ("", false)] {
        let settings = settings(&[("HOME", "/a"), ("HF_HUB_OFFLINE", value), ("HF_ENDPOINT", "")]);
        assert_eq!((settings.is_offline, settings.endpoint.as_str()), (is_offline, "https://huggingface.co"));
    }
}

#[test]
fn the_token_can_be_withheld() {
    assert_eq!(settings(&[("HF_TOKEN", "given"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).token, None);
}

#[test]
fn the_proxy_of_the_endpoints_scheme_comes_first() {
    let variables =
        [("all_proxy", "socks5://a"), ("HTTPS_PROXY", "b"), ("https_proxy", "c"), ("HF_ENDPOINT", "http://d")];
    for (count, proxy) in (1..).zip(["socks5://a", "b", "c", "socks5://a"]) {
        assert_eq!(settings(&variables[..count]).proxy.unwrap(), proxy);
    }
}
