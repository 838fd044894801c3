//! A pool's leaders in the store:
//!
//! ```text
//! pools-v1/NAME/epochs/NUMBER.json    who leads in that epoch; it is created once, and never changed
//! pools-v1/NAME/pulse.json            the leader's last sign of life
//! ```

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use object_store::path::Path;
use serde::{Deserialize, Serialize};
use tonic::{Code, Status};

use crate::Pool;
use crate::control::{CoordinatorId, Pulse, Reading, StoreCall, Term};
use crate::states::{Series, Store};

const FOLDER: &str = "pools-v1";
const VERSION: u32 = 1;
const MAX_PULSE_BYTES: u64 = 4096;

pub(crate) struct Epochs {
    store: Arc<Store>,
    epochs: Series,
    pulse: Path,
    own_id: CoordinatorId,
    address: String,
    /// That of the last record that was read. Until there is one, it is the id that a new pool would get.
    pool_id: AtomicU64,
    timeout: Duration,
    is_failing: AtomicBool,
}

#[derive(Serialize, Deserialize)]
struct EpochRecord {
    version: u32,
    pool: u64,
    leader: CoordinatorId,
    address: String,
}

#[derive(Serialize, Deserialize)]
struct PulseRecord {
    version: u32,
    epoch: u64,
    count: u64,
    has_workers: bool,
}

impl Epochs {
    pub(crate) fn new(store: Arc<Store>, pool: &Pool, timeout: Duration) -> Self {
        Self {
            epochs: Series::new(store.clone(), Path::from_iter([FOLDER, &pool.name, "epochs"])),
            pulse: Path::from_iter([FOLDER, &pool.name, "pulse.json"]),
            store,
            own_id: fastrand::u64(1..),
            address: pool.address.clone(),
            pool_id: AtomicU64::new(fastrand::u64(1..)),
            timeout,
            is_failing: AtomicBool::new(false),
        }
    }

    pub(crate) fn own_id(&self) -> CoordinatorId {
        self.own_id
    }

    pub(crate) fn pool_id(&self) -> u64 {
        self.pool_id.load(Relaxed)
    }

    /// Gives nothing if the store fails, which is logged once for each outage.
    pub(crate) async fn call(&self, call: StoreCall) -> Option<Reading> {
        let reading = tokio::time::timeout(self.timeout, self.write_and_read(call)).await.ok().and_then(Result::ok);
        if !self.is_failing.swap(reading.is_none(), Relaxed) && reading.is_none() {
            tracing::warn!("the state store does not answer, so no other coordinator can take the lead for now");
        }
        reading
    }

    async fn write_and_read(&self, call: StoreCall) -> Result<Reading, Status> {
        match call {
            StoreCall::Read => {}
            StoreCall::Claim(epoch) => {
                let (pool, leader, address) = (self.pool_id(), self.own_id, self.address.clone());
                self.epochs.try_to_write(epoch, &EpochRecord { version: VERSION, pool, leader, address }).await?;
            }
            StoreCall::Pulse(epoch, Pulse { count, has_workers }) => {
                let record = serde_json::json!(PulseRecord { version: VERSION, epoch, count, has_workers });
                self.store.put(&self.pulse, record.to_string().into()).await?;
            }
        }

        let term = match self.epochs.latest::<EpochRecord>().await? {
            (0, _) => return Ok(Reading::default()),
            (epoch, Some(EpochRecord { pool, leader, address, .. })) => {
                self.pool_id.store(pool, Relaxed);
                Term { epoch, leader, address }
            }
            // Nobody leads an epoch whose record is damaged, so it soon ends.
            (epoch, None) => Term { epoch, leader: 0, address: String::new() },
        };
        let pulse = if call == StoreCall::Read { self.read_pulse(term.epoch).await? } else { Pulse::default() };
        Ok(Reading { term: Some(term), pulse })
    }

    /// A leader that has been deposed may have written last. Its pulse is not this epoch's.
    async fn read_pulse(&self, epoch: u64) -> Result<Pulse, Status> {
        let bytes = match self.store.get(&self.pulse, MAX_PULSE_BYTES).await {
            Err(status) if status.code() == Code::DataLoss => None,
            read => read?,
        };
        let record = bytes.and_then(|bytes| serde_json::from_slice::<PulseRecord>(&bytes).ok());
        let record = record.filter(|record| record.epoch == epoch);
        Ok(record.map_or_else(Pulse::default, |PulseRecord { count, has_workers, .. }| Pulse { count, has_workers }))
    }
}
