//! What the pool knows of one model, apart from its pipelines.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use skein_model::AdapterSize;

use crate::planner::Offer;
use crate::{Commitment, ModelId, ModelSettings, Trial};

/// The wait after a load that failed doubles from the first of these up to the second.
const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);

pub(crate) struct Model {
    pub(crate) settings: ModelSettings,
    pub(crate) adapters: BTreeMap<ModelId, Adapter>,
    pub(super) record: Record,
    /// Why its last pipeline ended, or why none could be formed.
    pub(super) last_failure: String,
    /// How many loads have failed in a row, and when the next may begin.
    failed_loads: u32,
    pub(super) retry_at: Option<Instant>,
}

pub(crate) struct Adapter {
    pub(crate) name: String,
    pub(super) size: AdapterSize,
}

/// What the pool has shown of its ability to run the model.
pub(super) enum Record {
    Untried(Commitment),
    HasServed,
    /// The pool is fixed, and its first try has failed.
    Hopeless,
    FailedTrial(Trial),
}

impl Model {
    pub(super) fn new(settings: ModelSettings, commitment: Commitment) -> Self {
        let record = Record::Untried(commitment);
        Self {
            settings,
            adapters: BTreeMap::new(),
            record,
            last_failure: "starting".into(),
            failed_loads: 0,
            retry_at: None,
        }
    }

    pub(super) fn adapter_size(&self) -> AdapterSize {
        self.adapters.values().map(|adapter| adapter.size).sum()
    }

    /// A worker's offer, for the model together with its adapters.
    pub(crate) fn with_adapters(&self, offer: Offer) -> Offer {
        Offer { footprint: offer.footprint.with_adapters(self.adapter_size()), ..offer }
    }

    /// The models that it is to replace, if it is on trial.
    pub(super) fn trial(&self) -> Option<&[ModelId]> {
        match &self.record {
            Record::Untried(Commitment::Trial { replaces }) => Some(replaces),
            _ => None,
        }
    }

    pub(super) fn note_ready(&mut self) {
        self.failed_loads = 0;
        self.record = Record::HasServed;
    }

    /// Gives the time of the next try.
    pub(super) fn note_failed_load(&mut self, now: Instant) -> Instant {
        let backoff = FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(self.failed_loads));
        self.failed_loads += 1;
        *self.retry_at.insert(now + backoff.min(LONGEST_BACKOFF))
    }

    /// For a try that has failed. `is_final` says that no other worker will ever come.
    pub(super) fn give_up_if_untried(&mut self, is_final: bool) {
        match self.record {
            Record::Untried(Commitment::Required) if is_final => self.record = Record::Hopeless,
            Record::Untried(Commitment::Trial { .. }) => {
                self.record = Record::FailedTrial(Trial::Failed(self.last_failure.clone()));
            }
            _ => {}
        }
    }
}
