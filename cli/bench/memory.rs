//! What loading and serving take, of the host's memory and the device's.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use skein_model::Weights;
use skein_model::engine::Footprint;
use skein_worker::Device;

use super::Rig;

const INTERVAL: Duration = Duration::from_millis(10);

pub(super) struct Watch {
    device: Device,
    layers_and_slots: u64,
    used_before: u64,
    started: Instant,
    host_peak: Arc<AtomicU64>,
}

pub(super) struct Loading {
    pub(super) seconds: f64,
    /// The most host memory that the process held, mapped files aside. It is known on Linux only.
    pub(super) host_peak: Option<u64>,
}

pub(super) struct DeviceMemory {
    /// All that is in use on the card, the driver's context included.
    pub(super) used: u64,
    pub(super) layers_and_slots: u64,
}

impl Watch {
    pub(super) fn start(rig: &Rig) -> Result<Self> {
        let host_peak = Arc::new(AtomicU64::new(0));
        let peak = Arc::downgrade(&host_peak);
        tokio::spawn(async move {
            while let Some(bytes) = host_memory()
                && peak.upgrade().map(|peak| peak.fetch_max(bytes, Relaxed)).is_some()
            {
                tokio::time::sleep(INTERVAL).await;
            }
        });
        let shape = *rig.model.shape();
        let footprint = rig.device.footprint(shape, rig.model.matrix_dtype(), rig.quant, rig.state_dtype)?;
        Ok(Self {
            device: rig.device.clone(),
            layers_and_slots: Footprint { scratch: 0, ..footprint }.stage(0..shape.layers, shape.layers, rig.slots),
            used_before: rig.device.used_gpu_memory()?.unwrap_or(0),
            started: Instant::now(),
            host_peak,
        })
    }

    pub(super) fn loaded(&self) -> Loading {
        Loading { seconds: self.started.elapsed().as_secs_f64(), host_peak: self.host_peak() }
    }

    pub(super) fn host_peak(&self) -> Option<u64> {
        Some(self.host_peak.load(Relaxed)).filter(|&bytes| bytes > 0)
    }

    pub(super) fn device_memory(&self) -> Result<Option<DeviceMemory>> {
        Ok(self.device.used_gpu_memory()?.map(|used| DeviceMemory { used, layers_and_slots: self.layers_and_slots }))
    }

    /// Gives the workers' threads up to ten seconds to free the device, so that the next engine fits.
    pub(super) async fn released(self) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(10);
        while self.device.used_gpu_memory()? > Some(self.used_before + (1 << 29)) && Instant::now() < deadline {
            tokio::time::sleep(INTERVAL).await;
        }
        Ok(())
    }
}

fn host_memory() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = |field| {
        status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    Some(1024 * (kibibytes("RssAnon:")? + kibibytes("RssShmem:")?))
}
