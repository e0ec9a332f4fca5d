//! How long to wait before asking the hub again.

use std::time::{Duration, SystemTime};

use ureq::http::HeaderMap;

/// Failures in a row that are waited out. With a first delay of a second they span two minutes.
const RETRIES: u32 = 7;

/// The waits after failures in a row.
pub fn backoff(first: Duration) -> impl Iterator<Item = Duration> {
    (0..RETRIES).map(move |retry| first * (1 << retry))
}

pub fn pause(wait: Duration, cause: &str) {
    eprintln!("{cause}: trying again in {} s", wait.as_secs());
    std::thread::sleep(wait);
}

/// From `Retry-After`, as seconds or a date, or from the `t` of the hub's `RateLimit`.
pub fn requested_wait(headers: &HeaderMap) -> Option<Duration> {
    let header = |name| headers.get(name)?.to_str().ok();
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until =
        |text| Some(httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    let reset = || header("ratelimit")?.split(';').find_map(|part| seconds(part.trim().strip_prefix("t=")?));
    header("retry-after").and_then(|text| seconds(text).or_else(|| until(text))).or_else(reset)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_read_in_each_of_its_forms() {
        let wait = |name: &'static str, value: &str| {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            requested_wait(&headers).map(|wait| wait.as_secs())
        };
        assert_eq!(wait("retry-after", "17"), Some(17));
        assert_eq!(wait("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT"), Some(0));
        assert!(wait("retry-after", "Fri, 31 Dec 9999 23:59:59 GMT") > Some(1 << 30));
        assert_eq!(wait("ratelimit", r#""resolvers";r=0;t=55"#), Some(55));
        assert_eq!(wait("retry-after", "-1"), None);
    }
}
