//! One load of an adapter, on all stages of a pipeline at once.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use skein_model::engine::AdapterKey;
use skein_model::{Adapter, Shape};
use skein_proto::cluster::{LoadAdapterRequest, chunks};
use skein_proto::transport::cause;
use tonic::{Code, Status};

use super::transfer::Peer;
use super::wire::is_from_the_connection;
use crate::control::{AdapterOutcome, PipelineId};

/// Enough for a rank of 64 at 7.2b over a link of 20 Mbit/s.
const TIMEOUT: Duration = Duration::from_secs(300);

pub(super) struct AdapterLoad {
    pub(super) pipeline: PipelineId,
    pub(super) key: AdapterKey,
    pub(super) adapter: Arc<Adapter>,
    pub(super) shape: Shape,
}

impl AdapterLoad {
    /// Waits for every stage, even after one has refused, so that no unloading can overtake its load.
    pub(super) async fn run(self, stages: Vec<Peer>) -> AdapterOutcome {
        let loads = join_all(stages.into_iter().map(|stage| self.on_stage(stage)));
        let Ok(answers) = tokio::time::timeout(TIMEOUT, loads).await else {
            return AdapterOutcome::Refused(format!("it did not reach the workers in {TIMEOUT:?}"));
        };
        let mut outcome = AdapterOutcome::Loaded;
        for status in answers.into_iter().filter_map(Result::err) {
            outcome = match status.code() {
                _ if is_from_the_connection(&status) => return AdapterOutcome::Broken,
                Code::Unimplemented => AdapterOutcome::Refused("a worker is too old to run adapters".into()),
                Code::InvalidArgument | Code::ResourceExhausted => AdapterOutcome::Refused(format!(
                    "a worker refused: {}",
                    cause(&status).replace(char::is_control, " ")
                )),
                _ => return AdapterOutcome::Broken,
            };
        }
        outcome
    }

    async fn on_stage(&self, Peer { mut client, layers, .. }: Peer) -> Result<(), Status> {
        let bytes = self.adapter.size().stage(&layers, self.shape.layers);
        let mut parts = vec![LoadAdapterRequest { assignment: self.pipeline, adapter: self.key, bytes, chunk: None }];
        for tensor in self.adapter.tensors(&self.shape, layers) {
            parts.extend(chunks(&tensor).map(|chunk| LoadAdapterRequest { chunk: Some(chunk), ..Default::default() }));
        }
        client.load_adapter(tokio_stream::iter(parts)).await.map(drop)
    }
}
