//! What `/metrics` tells Prometheus.

use std::time::{Duration, Instant};

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::engine::{Event, Load, Output};
use crate::openai::token_counts;

pub(super) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) struct Metrics {
    responses: Family<[(&'static str, String); 2], Counter>,
    cancellations: Counter,
    prompt_tokens: Counter,
    generation_tokens: Counter,
    latency: Histogram,
    first_token: Histogram,
    between_tokens: Histogram,
}

impl Metrics {
    pub fn new() -> Self {
        let (responses, cancellations, prompt_tokens, generation_tokens) = Default::default();
        let latency = Histogram::new(exponential_buckets(0.01, 2.0, 17));
        let [first_token, between_tokens] = [(); 2].map(|()| Histogram::new(exponential_buckets(0.001, 2.0, 18)));
        Self { responses, cancellations, prompt_tokens, generation_tokens, latency, first_token, between_tokens }
    }

    /// Times the tokens of one request, from its events. The flow runs between two thoughts, so that gap does not count.
    pub fn token_timer(&self, admitted: Instant) -> impl FnMut(&Event) + use<> {
        let (first_token, between_tokens) = (self.first_token.clone(), self.between_tokens.clone());
        let mut since = Some((admitted, first_token));
        move |event| match event {
            Event::Token(_) => {
                if let Some((last, histogram)) = since.replace((Instant::now(), between_tokens.clone())) {
                    histogram.observe(last.elapsed().as_secs_f64());
                }
            }
            Event::Thought(_) => since = None,
            _ => {}
        }
    }

    /// `route` must come from a fixed set, or clients could grow the metrics without bound.
    pub fn count_response(&self, route: &str, status: u16) {
        self.responses.get_or_create(&[("route", route.into()), ("status", status.to_string())]).inc();
    }

    pub fn count_cancellation(&self) {
        self.cancellations.inc();
    }

    pub fn count_output(&self, output: &Output, latency: Duration) {
        let (prompt, written) = token_counts(output);
        self.prompt_tokens.inc_by(prompt as u64);
        self.generation_tokens.inc_by(written as u64);
        self.latency.observe(latency.as_secs_f64());
    }

    pub fn render(&self, load: Load, places_taken: usize) -> Result<String, std::fmt::Error> {
        let mut registry = Registry::with_prefix("specflow");
        registry.register("requests", "Responses by route and status", self.responses.clone());
        for (name, help, histogram) in [
            ("request_latency_seconds", "From admission to the end of the work", &self.latency),
            ("time_to_first_token_seconds", "From admission to the first token", &self.first_token),
            ("inter_token_latency_seconds", "Between two tokens of a reply or a thought", &self.between_tokens),
        ] {
            registry.register(name, help, histogram.clone());
        }
        registry.register(
            "adapter_swaps",
            "Changes of a network's named adapter",
            ConstCounter::new(load.adapter_swaps as u64),
        );
        for (name, help, counter) in [
            ("requests_cancelled", "Work given up before its end", &self.cancellations),
            ("prompt_tokens", "Tokens in the prompts of finished work", &self.prompt_tokens),
            ("generation_tokens", "Tokens written by finished work", &self.generation_tokens),
        ] {
            registry.register(name, help, counter.clone());
        }
        for (name, help, value) in [
            ("requests_admitted", "Requests that hold a place in the queue", places_taken),
            ("requests_running", "Work under way on a device", load.running),
            ("requests_waiting", "Work that waits for a device", load.waiting),
            ("kv_pages_in_use", "Pages of the KV cache that work holds", load.kv_pages_in_use),
            ("kv_pages", "Pages in the KV cache", load.kv_pages),
        ] {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        let mut text = String::new();
        encode(&mut text, &registry).map(|()| text)
    }
}
