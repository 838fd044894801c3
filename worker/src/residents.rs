//! The stages whose weights are on the device. They stay after their assignments, for whichever coordinator asks next,
//! until their memory is needed or their model has gone.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use skein_model::engine::Footprint;
use skein_model::{Quant, Shape};
use skein_proto::cluster::status_of;
use tonic::Status;

use crate::runner::Channels;
use crate::stage_thread::{Context, StageSpec, StageThread, WeightsSource};
use crate::timing;

/// How often the threads are checked, and how often an assignment looks whether another has made room for it.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);
const ROOM_INTERVAL: Duration = Duration::from_millis(2);
/// The leader has counted an adapter's memory, so all that can be in its way is on its way out.
const ADAPTER_PATIENCE: Duration = Duration::from_secs(10);

pub(crate) struct Residents {
    context: Arc<Context>,
    memory: u64,
    /// The one that was assigned last comes last.
    list: Mutex<Vec<Resident>>,
    measurements: tokio::sync::Mutex<Vec<Measurement>>,
}

struct Resident {
    source: WeightsSource,
    layers: Range<usize>,
    model: u64,
    bytes: u64,
    /// Whether it is to be freed once it is idle.
    is_unwanted: bool,
    thread: StageThread,
}

struct Measurement {
    shape: Shape,
    quant: Option<Quant>,
    layer_bytes: u64,
    seconds: f32,
}

impl Residents {
    pub(crate) fn new(context: Context, memory: u64) -> Self {
        Self { context: Arc::new(context), memory, list: Mutex::default(), measurements: Default::default() }
    }

    /// Gives the stage a thread as soon as there is room. The leader has ended whatever is in its way, and bounds the wait.
    pub(crate) async fn serve(&self, stage: StageSpec, channels: Channels) {
        while !channels.events.is_closed() {
            {
                let mut list = self.list();
                if self.make_room(&mut list, &stage) {
                    return self.start(&mut list, stage, channels);
                }
            }
            tokio::time::sleep(ROOM_INTERVAL).await;
        }
    }

    /// Frees idle weights until an adapter of that many bytes fits.
    pub(crate) async fn make_room_for_adapter(&self, bytes: u64) -> Result<(), Status> {
        let room = async {
            while !self.free_for(&mut self.list(), bytes, None) {
                tokio::time::sleep(ROOM_INTERVAL).await;
            }
        };
        if tokio::time::timeout(ADAPTER_PATIENCE, room).await.is_err() {
            return Err(Status::resource_exhausted(format!("it has no room for {bytes} more bytes (--memory)")));
        }
        Ok(())
    }

    /// The layers of those weights which are loaded.
    pub(crate) fn held(&self, source: &WeightsSource) -> Option<Range<usize>> {
        let list = self.list();
        let resident = list.iter().rfind(|resident| resident.has(source) && resident.thread.has_weights())?;
        Some(resident.layers.clone())
    }

    pub(crate) fn keep_only(&self, is_kept: impl Fn(&[u8]) -> bool) {
        for resident in self.list().iter_mut() {
            resident.is_unwanted = !is_kept(&resident.source.fingerprint);
        }
    }

    /// The seconds that one token takes in one layer of that shape. They are measured once, and only on an idle device.
    /// On a busy one, they follow from another model's by the layers' bytes.
    pub(crate) async fn layer_seconds(
        &self,
        shape: Shape,
        quant: Option<Quant>,
        footprint: &Footprint,
    ) -> Result<f32, Status> {
        let mut measurements = self.measurements.lock().await;
        if let Some(known) = measurements.iter().find(|known| known.shape == shape && known.quant == quant) {
            return Ok(known.seconds);
        }
        loop {
            {
                let mut list = self.list();
                if list.iter().any(|resident| !resident.thread.is_idle()) {
                    let scaled =
                        |known: &Measurement| known.seconds * footprint.layer as f32 / known.layer_bytes.max(1) as f32;
                    return Ok(measurements.last().map_or(0., scaled));
                }
                if self.free_for(&mut list, footprint.layer + footprint.scratch, None) || list.is_empty() {
                    break;
                }
            }
            tokio::time::sleep(ROOM_INTERVAL).await;
        }
        let device = self.context.device.clone();
        let measured = tokio::task::spawn_blocking(move || timing::layer_seconds(&device, shape, quant)).await;
        let seconds = measured.map_err(|error| Status::internal(error.to_string()))?.map_err(status_of)?;
        measurements.push(Measurement { shape, quant, layer_bytes: footprint.layer, seconds });
        Ok(seconds)
    }

    /// Frees the weights that are not wanted, until the device fails or hangs. Then it gives the cause.
    pub(crate) async fn watch(&self) -> String {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let mut list = self.list();
            if let Some(cause) = list.iter().find_map(|resident| resident.thread.failure()) {
                return cause;
            }
            self.free_for(&mut list, 0, None);
        }
    }

    /// Says whether the stage can start now.
    fn make_room(&self, list: &mut Vec<Resident>, stage: &StageSpec) -> bool {
        if list.iter().any(|resident| resident.model == stage.model && !resident.thread.is_idle()) {
            return false;
        }
        // Other layers of the same weights will not be asked for again.
        for resident in list.iter_mut().filter(|resident| resident.has(&stage.source) && resident.thread.is_idle()) {
            resident.is_unwanted = resident.layers != stage.plan.layers();
        }
        self.free_for(list, stage.bytes, Some(stage))
    }

    /// Frees idle weights, the oldest first, and says whether that many bytes are free. Any that `stage` can use stay,
    /// and count as a part of those bytes.
    fn free_for(&self, list: &mut Vec<Resident>, bytes: u64, stage: Option<&StageSpec>) -> bool {
        list.retain(|resident| !resident.thread.has_ended());
        let reused = stage.and_then(|stage| list.iter().position(|resident| resident.can_serve(stage)));
        let mut others: Vec<_> = list.iter_mut().enumerate().filter(|(index, _)| Some(*index) != reused).collect();
        for (_, resident) in &mut others {
            if resident.thread.is_idle() && (resident.is_unwanted || !resident.thread.has_weights()) {
                resident.thread.end();
            }
        }
        let staying = others.iter().filter(|(_, resident)| !resident.thread.is_ending());
        let mut needed = bytes + staying.map(|(_, resident)| resident.all_bytes()).sum::<u64>();
        for (_, resident) in &mut others {
            if needed > self.memory && resident.thread.is_idle() && !resident.thread.is_ending() {
                resident.thread.end();
                needed = needed.saturating_sub(resident.all_bytes());
            }
        }
        needed <= self.memory && others.iter().all(|(_, resident)| !resident.thread.is_ending())
    }

    fn start(&self, list: &mut Vec<Resident>, stage: StageSpec, channels: Channels) {
        let thread = match list.iter().position(|resident| resident.can_serve(&stage)) {
            Some(index) => list.remove(index).thread,
            None => match StageThread::spawn(self.context.clone()) {
                Ok(thread) => thread,
                Err(error) => return drop(channels.events.try_send(Err(Status::internal(error.to_string())))),
            },
        };
        let StageSpec { model, bytes, .. } = stage;
        let (source, layers) = (stage.source.clone(), stage.plan.layers());
        thread.serve(stage, channels);
        list.push(Resident { source, layers, model, bytes, is_unwanted: false, thread });
    }

    fn list(&self) -> MutexGuard<'_, Vec<Resident>> {
        self.list.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Resident {
    fn all_bytes(&self) -> u64 {
        self.bytes + self.thread.adapter_bytes()
    }

    fn has(&self, source: &WeightsSource) -> bool {
        self.source == *source && !source.fingerprint.is_empty() && !self.thread.is_ending()
    }

    fn can_serve(&self, stage: &StageSpec) -> bool {
        self.has(&stage.source)
            && self.layers == stage.plan.layers()
            && self.thread.is_idle()
            && self.thread.has_weights()
    }
}
