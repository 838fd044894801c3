//! How weights reach a stage's thread: from the cache or the coordinator, and counted for a progress report.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use skein_model::{Error, MatrixSource, Result, Shape, Tensor, Weights};
use skein_proto::cluster::assign_response::Event as Report;
use skein_proto::cluster::{AssignResponse, FetchWeightsRequest, HashWeightsResponse, receive};
use skein_proto::transport::cause;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tonic::Status;

use crate::assignment::Answer;
use crate::{Cache, Coordinator};

/// Enough for one piece, beside those that are read ahead, over a link of 5 Mbit/s.
const FETCH_TIMEOUT: Duration = Duration::from_secs(150);

/// Finds the weights of a fingerprint, if this process has them at hand.
pub type LocalWeights = Arc<dyn Fn(&[u8]) -> Option<Arc<dyn Weights>> + Send + Sync>;

pub(crate) struct Remote {
    shape: Shape,
    fingerprint: Vec<u8>,
    coordinator: Coordinator,
    cache: Option<Arc<Cache>>,
    runtime: Handle,
}

impl Remote {
    pub(crate) fn new(shape: Shape, fingerprint: Vec<u8>, coordinator: Coordinator, cache: Option<Arc<Cache>>) -> Self {
        Self { shape, fingerprint, coordinator, cache, runtime: Handle::current() }
    }

    fn read_piece(&self, request: FetchWeightsRequest) -> Result<Tensor, Status> {
        let Some(cache) = &self.cache else { return self.fetch(request) };
        let mut coordinator = self.coordinator.clone();
        let question = request.clone();
        let HashWeightsResponse { header, hash } =
            self.wait(async move { coordinator.hash_weights(question).await })?.into_inner();
        if let Some(tensor) = header.and_then(|header| cache.get(header, &hash)) {
            return Ok(tensor);
        }
        let tensor = self.fetch(request)?;
        if tensor.hash()[..] != hash {
            return Err(Status::data_loss("it does not match its hash"));
        }
        cache.put(&tensor, &hash);
        Ok(tensor)
    }

    fn fetch(&self, request: FetchWeightsRequest) -> Result<Tensor, Status> {
        let mut coordinator = self.coordinator.clone();
        let fetch = async move {
            receive(coordinator.fetch_weights(request).await?.into_inner(), MatrixSource::PIECE_BYTES).await
        };
        self.wait(fetch)?.pop().ok_or_else(|| Status::data_loss("it sent nothing"))
    }

    /// As a task, the call is simply cancelled if the runtime stops under this thread.
    fn wait<T: Send + 'static>(
        &self,
        call: impl Future<Output = Result<T, Status>> + Send + 'static,
    ) -> Result<T, Status> {
        let task = self.runtime.spawn(async { tokio::time::timeout(FETCH_TIMEOUT, call).await });
        let outcome = self.runtime.block_on(task).map_err(|error| Status::cancelled(error.to_string()))?;
        outcome.map_err(|_| Status::deadline_exceeded(format!("no answer in {FETCH_TIMEOUT:?}")))?
    }
}

impl Weights for Remote {
    fn shape(&self) -> &Shape {
        &self.shape
    }

    fn read(&self, name: &str, rows: Range<usize>) -> Result<Tensor> {
        let request = FetchWeightsRequest {
            name: name.into(),
            first_row: rows.start as u32,
            end_row: rows.end as u32,
            fingerprint: self.fingerprint.clone().into(),
        };
        let failed =
            |status: Status| Error::Failed(format!("cannot fetch {name:?} from the coordinator: {}", cause(&status)));
        self.read_piece(request).map_err(failed)
    }
}

/// Reports progress as weights are read, and stops the load once nobody listens.
pub(crate) struct Metered<'a> {
    weights: &'a dyn Weights,
    events: &'a mpsc::Sender<Answer>,
    read: AtomicUsize,
    total: usize,
}

impl<'a> Metered<'a> {
    pub(crate) fn new(weights: &'a dyn Weights, layers: Range<usize>, events: &'a mpsc::Sender<Answer>) -> Self {
        let total = weights.shape().tensors(layers).iter().map(|(_, shape)| shape.iter().product::<usize>()).sum();
        Self { weights, events, read: AtomicUsize::new(0), total }
    }
}

impl Weights for Metered<'_> {
    fn shape(&self) -> &Shape {
        self.weights.shape()
    }

    fn read(&self, name: &str, rows: Range<usize>) -> Result<Tensor> {
        let tensor = self.weights.read(name, rows)?;
        let values: usize = tensor.desc().shape.iter().product();
        let read = self.read.fetch_add(values, Ordering::Relaxed) + values;
        if tensor.desc().shape.len() > 1 {
            let report = AssignResponse { event: Some(Report::Loaded(read as f32 / self.total as f32)) };
            self.events.blocking_send(Ok(report)).map_err(|_| Error::Failed("the assignment has ended".into()))?;
        }
        Ok(tensor)
    }
}
