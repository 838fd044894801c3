//! The benchmark's figures, as a table or as JSON.

use std::fmt;

use indicatif::HumanBytes;
use serde_json::{Value, json};

use super::Case;
use super::client::{Latencies, Timing};
use super::jobs::Job;
use super::memory::{DeviceMemory, Loading};
use super::runs::Figure;
use super::verify::Errors;

#[derive(Default)]
pub(super) struct Report {
    model: String,
    device: String,
    pub(super) cases: Vec<Measurement>,
    pub(super) jobs: Vec<JobMeasurement>,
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
    /// Through gRPC.
    pub(super) served: Option<Timing>,
    /// Tokens a second of the engine alone.
    pub(super) alone: Option<Figure>,
    pub(super) errors: Option<Errors>,
}

pub(super) struct JobMeasurement {
    pub(super) job: Job,
    pub(super) rate: Figure,
    pub(super) errors: Option<Errors>,
}

impl Report {
    pub(super) fn new(model: String, device: String, cases: &[Case]) -> Self {
        let cases = cases.iter().map(|&case| Measurement { case, served: None, alone: None, errors: None }).collect();
        Self { model, device, cases, ..Self::default() }
    }

    pub(super) fn to_json(&self) -> Value {
        let case = |Measurement { case, served, alone, errors }: &Measurement| {
            let (kind, size) = match case {
                Case::Decode(streams) => ("decode", streams),
                Case::Prefill(tokens) => ("prefill", tokens),
            };
            let served = served.as_ref();
            let figures = json!({
                "kind": kind, "size": size,
                "tokens_per_second": served.map(|served| served.rate.median),
                "spread": served.map(|served| served.rate.spread),
                "engine_tokens_per_second": alone.map(|alone| alone.median),
                "least_busy_share": served.and_then(|served| served.least_busy),
                "longest_pause_seconds": served.and_then(|served| served.longest_pause),
            });
            with_errors(figures, *errors)
        };
        let job = |JobMeasurement { job, rate, errors }: &JobMeasurement| {
            let figures =
                json!({ "job": job.to_string(), "unit": job.unit(), "per_second": rate.median, "spread": rate.spread });
            with_errors(figures, *errors)
        };
        json!({
            "model": self.model,
            "device": self.device,
            "cases": self.cases.iter().map(case).collect::<Value>(),
            "jobs": self.jobs.iter().map(job).collect::<Value>(),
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

fn with_errors(mut figures: Value, errors: Option<Errors>) -> Value {
    figures["error"] = errors.map(|errors| errors.logits).into();
    figures["layer_error"] = errors.map(|errors| errors.layer).into();
    figures["state_error"] = errors.map(|errors| errors.state).into();
    figures
}

fn shown(errors: Option<Errors>) -> String {
    match errors {
        Some(Errors { logits, layer, state, .. }) => format!("{logits:.1e}, {layer:.1e}, {state:.1e}"),
        None => "not checked".into(),
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} on {}, in tokens a second", self.model, self.device)?;
        let mut row = |cells: [&str; 5]| {
            writeln!(f, "{:<18}{:>16}{:>16}{:>15}  {}", cells[0], cells[1], cells[2], cells[3], cells[4])
        };
        row(["", "through gRPC", "engine alone", "longest pause", "error of logits, layers, state"])?;
        for Measurement { case, served, alone, errors } in &self.cases {
            let [rate, alone] = [served.as_ref().map(|served| served.rate), *alone]
                .map(|figure| figure.map_or("-".into(), |figure| figure.to_string()));
            let pause = served.as_ref().and_then(|served| served.longest_pause);
            let pause = pause.map_or("-".into(), |pause| format!("{:.0} ms", 1e3 * pause));
            row([&case.to_string(), &rate, &alone, &pause, &shown(*errors)])?;
        }
        for JobMeasurement { job, rate, errors } in &self.jobs {
            row([&job.to_string(), &rate.to_string(), job.unit(), "", &shown(*errors)])?;
        }
        for Measurement { case, served, .. } in &self.cases {
            if let Some(Timing { least_busy: Some(share), .. }) = served {
                writeln!(f, "In {case}, the idlest stage was {:.0}% busy", 100. * share)?;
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
