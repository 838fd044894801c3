//! One move of a slot's state, on all stages of its pipeline at once.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use skein_model::{Shape, Tensor};
use skein_proto::cluster::worker_service_client::WorkerServiceClient;
use skein_proto::cluster::{
    ParkStateRequest, ParkedSource, PullStateRequest, ReadParkedRequest, ReadStateRequest, WriteStateRequest, chunks,
    receive,
};
use skein_proto::transport::{Connection, cause};
use tokio::task::JoinSet;
use tonic::Status;

use super::wire::is_from_the_connection;
use crate::control::{Outcome, PipelineId, Transfer};

/// Enough for the largest state over a link of 10 Mbit/s.
const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Peer {
    pub(super) address: String,
    pub(super) client: WorkerServiceClient<Connection>,
    pub(super) layers: Range<usize>,
}

pub(super) struct Move {
    pub(super) pipeline: PipelineId,
    pub(super) id: u64,
    pub(super) slot: u32,
    pub(super) kind: Transfer,
    /// Who holds the state that is pulled.
    pub(super) sources: Vec<Peer>,
    pub(super) shape: Shape,
}

impl Move {
    /// Waits for every stage, even after one has refused: until then the slot may still be written.
    pub(super) async fn run(self, stages: Vec<Peer>) -> Outcome {
        let this = Arc::new(self);
        let mut tasks = JoinSet::new();
        for stage in stages {
            let this = this.clone();
            tasks.spawn(async move { (stage.layers.start, this.on_stage(stage).await) });
        }
        let Ok(mut answers) = tokio::time::timeout(TIMEOUT, tasks.join_all()).await else { return Outcome::Unknown };
        if answers.iter().any(|(_, answer)| answer.as_ref().is_err_and(is_from_the_connection)) {
            return Outcome::Unknown;
        }
        answers.sort_by_key(|(first_layer, _)| *first_layer);
        match answers.into_iter().map(|(_, answer)| answer).collect::<Result<Vec<_>, _>>() {
            Ok(parts) => Outcome::Done(matches!(this.kind, Transfer::Snapshot).then(|| parts.concat().into())),
            Err(status) => {
                tracing::info!("a state could not be moved: {:?}", cause(&status));
                Outcome::Refused
            }
        }
    }

    async fn on_stage(&self, Peer { mut client, layers, .. }: Peer) -> Result<Vec<Tensor>, Status> {
        let Self { pipeline: assignment, slot, .. } = *self;
        match &self.kind {
            Transfer::Park => drop(client.park_state(ParkStateRequest { assignment, slot, key: self.id }).await?),
            Transfer::Pull(parked) => {
                let overlap = |source: &Peer| {
                    let shared = source.layers.start.max(layers.start)..source.layers.end.min(layers.end);
                    let part = ReadParkedRequest {
                        key: parked.key,
                        first_layer: shared.start as u32,
                        end_layer: shared.end as u32,
                    };
                    (!shared.is_empty()).then(|| ParkedSource { address: source.address.clone(), part: Some(part) })
                };
                let sources = self.sources.iter().filter_map(overlap).collect();
                client.pull_state(PullStateRequest { assignment, slot, sources }).await?;
            }
            Transfer::Snapshot => {
                return receive(
                    client.read_state(ReadStateRequest { assignment, slot }).await?.into_inner(),
                    self.shape.state_bytes(),
                )
                .await;
            }
            Transfer::Restore(state) => {
                let per_layer = self.shape.state_tensors(0).len();
                let own = state.get(per_layer * layers.start..per_layer * layers.end).unwrap_or_default();
                let parts: Vec<_> = own
                    .iter()
                    .flat_map(chunks)
                    .map(|chunk| WriteStateRequest { assignment, slot, chunk: Some(chunk) })
                    .collect();
                client.write_state(tokio_stream::iter(parts)).await?;
            }
        }
        Ok(Vec::new())
    }
}
