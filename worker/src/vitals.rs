//! What others may know of the device's thread while it is busy, or stuck.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use skein_model::{Quant, Shape};

use crate::device_thread::WeightsSource;

const CHECK_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(crate) struct Vitals(Mutex<Signs>);

#[derive(Default)]
struct Signs {
    /// When the work that the device is doing must have finished.
    deadline: Option<Instant>,
    failure: Option<String>,
    held: Option<(WeightsSource, Range<usize>)>,
    layer_seconds: Option<(Shape, Option<Quant>, f32)>,
}

impl Vitals {
    /// Completes when the device has failed or hung, and gives the cause.
    pub(crate) async fn failure(&self) -> String {
        let mut missed = None;
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let signs = self.signs();
            if let Some(failure) = &signs.failure {
                return failure.clone();
            }
            // A process that was only stopped for a while misses a deadline too. So the same one must be seen twice.
            let late = signs.deadline.filter(|deadline| *deadline < Instant::now());
            if late.is_some() && late == missed {
                return "a step did not finish in time (--hang-timeout)".into();
            }
            missed = late;
        }
    }

    pub(crate) fn set_deadline(&self, limit: Option<Duration>) {
        self.signs().deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
    }

    pub(crate) fn note_failure(&self, cause: String) {
        self.signs().failure = Some(cause);
    }

    /// The layers of those weights which are loaded.
    pub(crate) fn held(&self, wanted: &WeightsSource) -> Option<Range<usize>> {
        let (source, layers) = self.signs().held.clone()?;
        (source == *wanted && !source.fingerprint.is_empty()).then_some(layers)
    }

    pub(crate) fn set_held(&self, source: &WeightsSource, layers: Range<usize>) {
        self.signs().held = Some((source.clone(), layers));
    }

    pub(crate) fn clear_held(&self) {
        self.signs().held = None;
    }

    pub(crate) fn layer_seconds(&self, shape: Shape, quant: Option<Quant>) -> Option<f32> {
        let (known_shape, known_quant, seconds) = self.signs().layer_seconds?;
        (known_shape == shape && known_quant == quant).then_some(seconds)
    }

    pub(crate) fn set_layer_seconds(&self, shape: Shape, quant: Option<Quant>, seconds: f32) {
        self.signs().layer_seconds = Some((shape, quant, seconds));
    }

    fn signs(&self) -> MutexGuard<'_, Signs> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
