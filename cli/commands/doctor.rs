use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use serde_json::{Value, json};
use skein_model::Checkpoint;
use skein_worker::{BackendChoice, Device};

use crate::bench::{Case, Rig};
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// A back end that is absent is only reported. One that is present and gives wrong results is a failure.
pub(crate) fn run(args: Args) -> Result<()> {
    let cards = (0..Device::cuda_count().max(1)).map(|index| ("cuda", BackendChoice::Cuda(Default::default()), index));
    let adapters = (0..Device::wgpu_count().max(1)).map(|index| ("wgpu", BackendChoice::WGPU, index));
    let mut findings = Vec::new();
    for (backend, choice, index) in cards.chain(adapters).chain([("cpu", BackendChoice::Cpu, 0)]) {
        let (state, detail) = match Device::open(choice, index).map(|device| examine(&device)) {
            Ok(Ok(detail)) => ("ok", detail),
            Ok(Err(error)) => ("failed", format!("{error:#}")),
            Err(error) => ("unavailable", error.to_string()),
        };
        if !args.json {
            output::line(format_args!("{backend:<4} {index}  {state}: {detail}"))?;
        }
        findings.push(json!({ "backend": backend, "device": index, "state": state, "detail": detail }));
    }
    let healthy = findings.iter().all(|finding| finding["state"] != "failed");
    if args.json {
        output::line(json!({ "devices": Value::from(findings) }))?;
    }
    ensure!(healthy, "a device failed its check");
    Ok(())
}

/// Runs the built-in model on the device, and holds it against the reference.
fn examine(device: &Device) -> Result<String> {
    let free = HumanBytes(device.free_memory()?);
    let rig = Rig {
        device: device.clone(),
        model: Checkpoint::open(Checkpoint::BUILT_IN)?,
        quant: None,
        state_dtype: None,
        slots: 32,
    };
    let verdict = rig.verify(&[Case::Decode(1), Case::Decode(32), Case::Prefill(300)])?;
    let error = verdict.errors.iter().map(|errors| errors.logits).fold(0., f64::max);
    Ok(format!("{}, {free} free; logits within {error:.1e} of the reference", device.name()))
}
