//! What an evaluation took: time, FLOPs and KV bytes.

use std::fmt;

use indicatif::HumanBytes;
use serde::Serialize;

use super::write_measure;
use crate::engine::{EpisodeOutput, GenerateOutput, KvBytes, Platform};

/// What one item took.
#[derive(Clone, Debug)]
pub(super) struct Usage {
    seconds: f64,
    flops: f64,
    kv_bytes_by_hop: Vec<KvBytes>,
}

impl From<&EpisodeOutput> for Usage {
    fn from(outcome: &EpisodeOutput) -> Self {
        let kv_bytes_by_hop = outcome.hops.iter().map(|hop| hop.kv_bytes).collect();
        Self { seconds: outcome.seconds.total, flops: outcome.flops.total, kv_bytes_by_hop }
    }
}

impl From<&GenerateOutput> for Usage {
    fn from(reply: &GenerateOutput) -> Self {
        Self { seconds: reply.seconds.total, flops: reply.flops.total, kv_bytes_by_hop: Vec::new() }
    }
}

/// Running sums. Only the quantiles need a number for each item.
#[derive(Default)]
pub(super) struct CostTally {
    seconds: Vec<f64>,
    flops: f64,
    redraws: usize,
    peak_kv_bytes: usize,
    /// For each hop, how many episodes reached it and the sum of their bytes.
    by_hop: Vec<(usize, KvBytes)>,
}

impl CostTally {
    pub fn add(&mut self, usage: &Usage) {
        let hops = &usage.kv_bytes_by_hop;
        self.seconds.push(usage.seconds);
        self.flops += usage.flops;
        self.redraws += hops.len().saturating_sub(1).max(1);
        self.peak_kv_bytes += hops.iter().map(|bytes| bytes.total).max().unwrap_or(0);
        self.by_hop.resize(self.by_hop.len().max(hops.len()), Default::default());
        for ((episodes, sum), bytes) in self.by_hop.iter_mut().zip(hops) {
            *episodes += 1;
            sum.pictures += bytes.pictures;
            sum.total += bytes.total;
        }
    }

    /// There are no costs if no item ran to its end.
    pub fn finish(mut self) -> Option<Costs> {
        let count = Some(self.seconds.len() as f64).filter(|&count| count > 0.0)?;
        self.seconds.sort_by(f64::total_cmp);
        let quantile = |share: f64| self.seconds[(share * count).ceil() as usize - 1];
        let mean = |&(episodes, sum): &(usize, KvBytes)| HopKvBytes {
            episodes,
            pictures: sum.pictures as f64 / episodes as f64,
            total: sum.total as f64 / episodes as f64,
        };
        let per_hop = |value| Some(value).filter(|_| !self.by_hop.is_empty());
        Some(Costs {
            mean_hops: self.by_hop.iter().map(|(episodes, _)| episodes).sum::<usize>() as f64 / count,
            median_seconds: quantile(0.5),
            p95_seconds: quantile(0.95),
            seconds_per_hop: per_hop(self.seconds.iter().sum::<f64>() / self.redraws as f64),
            mean_flops: self.flops / count,
            mean_peak_kv_bytes: per_hop(self.peak_kv_bytes as f64 / count),
            mean_kv_bytes_by_hop: self.by_hop.iter().map(mean).collect(),
        })
    }
}

/// Means over the episodes that reached one hop.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct HopKvBytes {
    pub episodes: usize,
    pub pictures: f64,
    pub total: f64,
}

/// Over the items that ran without an error. A plain reply has no hops, and so none of the measures taken at them.
#[derive(Clone, Debug, Serialize)]
pub struct Costs {
    pub mean_hops: f64,
    pub median_seconds: f64,
    pub p95_seconds: f64,
    /// All time over all hops that redrew or could have: an episode's last hop only thinks, and is not counted as one.
    pub seconds_per_hop: Option<f64>,
    pub mean_flops: f64,
    pub mean_peak_kv_bytes: Option<f64>,
    pub mean_kv_bytes_by_hop: Vec<HopKvBytes>,
}

impl fmt::Display for Costs {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [median, p95] = [self.median_seconds, self.p95_seconds].map(|seconds| 1e3 * seconds);
        let hop = self.seconds_per_hop.map_or(String::new(), |seconds| format!(", {:.2} ms a hop", 1e3 * seconds));
        write_measure(out, "hops", format_args!("{:.1} an episode", self.mean_hops))?;
        write_measure(out, "latency", format_args!("median {median:.1} ms, p95 {p95:.1} ms{hop}"))?;
        write_measure(out, "FLOPs", format_args!("{:.1} GFLOP an episode", self.mean_flops / 1e9))?;
        self.mean_peak_kv_bytes.map_or(Ok(()), |bytes| {
            write_measure(out, "peak KV", format_args!("{} an episode", HumanBytes(bytes as u64)))
        })
    }
}

/// How fast a whole run went, the model's loading aside.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Pace {
    #[serde(flatten)]
    pub platform: Platform,
    pub wall_seconds: f64,
    /// Items that ended in an error are not counted.
    pub episodes_per_second: f64,
    pub max_num_seqs: usize,
    /// If so, an item's seconds include the work of its neighbours and are not its latency.
    pub shared_passes: bool,
}

impl Pace {
    /// What a reader of the latencies must know, if anything.
    pub fn caveat(&self) -> Option<String> {
        self.shared_passes.then(|| {
            format!("up to {} episodes shared each pass, so latency includes the others' work", self.max_num_seqs)
        })
    }
}

impl fmt::Display for Pace {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { platform, wall_seconds, episodes_per_second, .. } = self;
        let rate = format!("{episodes_per_second:.2} episodes a second for {wall_seconds:.1} s, on {platform}");
        write_measure(out, "throughput", rate)?;
        self.caveat().map_or(Ok(()), |caveat| write_measure(out, "note", caveat))
    }
}
