//! The benchmark's figures, as a table or as JSON.

use std::fmt;

use indicatif::{HumanBytes, HumanCount};
use serde_json::{Value, json};

use super::client::Latencies;
use super::memory::{DeviceMemory, Loading};
use super::{Case, Rig};

pub(super) struct Report {
    model: String,
    device: String,
    pub(super) cases: Vec<Measurement>,
    pub(super) mixed: Option<Latencies>,
    pub(super) api: Option<super::api::Costs>,
    pub(super) adapters: Option<super::adapters::Costs>,
    pub(super) longest_pause: Option<f64>,
    /// Of this whole process, whose own clients make the load.
    pub(super) host_peak: Option<u64>,
    pub(super) zero_share: Option<f64>,
    pub(super) loading: Option<Loading>,
    pub(super) device_memory: Option<DeviceMemory>,
}

pub(super) struct Measurement {
    pub(super) case: Case,
    /// Tokens a second through gRPC, and of the engine alone.
    pub(super) served: Option<f64>,
    pub(super) alone: Option<f64>,
    pub(super) least_busy: Option<f32>,
    pub(super) error: Option<f64>,
}

impl Report {
    pub(super) fn new(rig: &Rig, cases: &[Case]) -> Self {
        Self {
            model: rig.model.name().to_owned(),
            device: rig.device.name(),
            cases: cases
                .iter()
                .map(|&case| Measurement { case, served: None, alone: None, least_busy: None, error: None })
                .collect(),
            mixed: None,
            api: None,
            adapters: None,
            longest_pause: None,
            host_peak: None,
            zero_share: None,
            loading: None,
            device_memory: None,
        }
    }

    pub(super) fn to_json(&self) -> Value {
        let case = |Measurement { case, served, alone, least_busy, error }: &Measurement| {
            let (kind, size) = match case {
                Case::Decode(streams) => ("decode", streams),
                Case::Prefill(tokens) => ("prefill", tokens),
            };
            json!({
                "kind": kind, "size": size, "tokens_per_second": served, "engine_tokens_per_second": alone,
                "least_busy_share": least_busy, "error": error,
            })
        };
        json!({
            "model": self.model,
            "device": self.device,
            "cases": self.cases.iter().map(case).collect::<Value>(),
            "mixed": self.mixed.as_ref().map(|mixed| json!({
                "between_tokens_median_seconds": mixed.between_tokens_median,
                "between_tokens_p99_seconds": mixed.between_tokens_p99,
                "first_token_median_seconds": mixed.first_token_median,
            })),
            "api": self.api.as_ref().map(super::api::Costs::to_json),
            "adapters": self.adapters.as_ref().map(super::adapters::Costs::to_json),
            "longest_pause_seconds": self.longest_pause,
            "serving_host_peak_bytes": self.host_peak,
            "zero_share": self.zero_share,
            "load_seconds": self.loading.as_ref().map(|loading| loading.seconds),
            "host_peak_bytes": self.loading.as_ref().and_then(|loading| loading.host_peak),
            "device_bytes": self.device_memory.as_ref().map(|memory| memory.used),
            "layer_and_slot_bytes": self.device_memory.as_ref().map(|memory| memory.layers_and_slots),
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} on {}, in tokens a second", self.model, self.device)?;
        writeln!(f, "{:<14}{:>14}{:>14}{:>14}", "", "through gRPC", "engine alone", "logit error")?;
        let rate = |rate: f64| HumanCount(rate.round() as u64).to_string();
        for Measurement { case, served, alone, least_busy, error } in &self.cases {
            let error = error.map_or("not checked".into(), |error| format!("{error:.1e}"));
            writeln!(
                f,
                "{case:<14}{:>14}{:>14}{error:>14}",
                served.map_or("-".into(), rate),
                alone.map_or("-".into(), rate)
            )?;
            if let Some(share) = least_busy {
                writeln!(f, "  The idlest stage was {:.0}% busy", 100. * share)?;
            }
        }
        self.api.iter().try_for_each(|costs| write!(f, "{costs}"))?;
        self.adapters.iter().try_for_each(|costs| write!(f, "{costs}"))?;
        if let Some(mixed) = &self.mixed {
            let [median, p99, first] =
                [mixed.between_tokens_median, mixed.between_tokens_p99, mixed.first_token_median]
                    .map(|time| 1e3 * time);
            writeln!(
                f,
                "Mixed load: {median:.1} ms between tokens, {p99:.1} ms at p99; {first:.0} ms to a first token"
            )?;
        }
        if let Some(pause) = self.longest_pause {
            writeln!(f, "Longest pause of any stream: {pause:.2} s")?;
        }
        if let Some(bytes) = self.host_peak {
            writeln!(f, "Host memory while serving, with the clients: {}", HumanBytes(bytes))?;
        }
        if let Some(share) = self.zero_share {
            writeln!(f, "Zero channel-mix activations in the checked layers: {:.1}%", 100. * share)?;
        }
        if let Some(Loading { seconds, host_peak }) = self.loading {
            let host = host_peak.map(|bytes| format!(", with at most {} of host memory", HumanBytes(bytes)));
            writeln!(f, "Loaded in {seconds:.1} s{}", host.unwrap_or_default())?;
        }
        if let Some(DeviceMemory { used, layers_and_slots }) = self.device_memory {
            writeln!(
                f,
                "Device memory: {}, of which {} are layers and slots",
                HumanBytes(used),
                HumanBytes(layers_and_slots)
            )?;
        }
        Ok(())
    }
}
