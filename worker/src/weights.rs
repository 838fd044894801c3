//! How weights reach the device thread: fetched from the coordinator, and counted for its progress report.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use skein_model::{Error, MatrixSource, Result, Shape, Tensor, Weights};
use skein_proto::cluster::assign_response::Event as Report;
use skein_proto::cluster::coordinator_service_client::CoordinatorServiceClient;
use skein_proto::cluster::{Assembler, AssignResponse, FetchWeightsRequest};
use skein_proto::transport::cause;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tonic::Status;
use tonic::transport::Channel;

use crate::assignment::Event;

/// Enough for one piece over a link of 5 Mbit/s.
const FETCH_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Remote {
    shape: Shape,
    coordinator: CoordinatorServiceClient<Channel>,
    runtime: Handle,
}

impl Remote {
    pub(crate) fn new(shape: Shape, coordinator: CoordinatorServiceClient<Channel>) -> Self {
        Self { shape, coordinator, runtime: Handle::current() }
    }
}

impl Weights for Remote {
    fn shape(&self) -> &Shape {
        &self.shape
    }

    fn read(&self, name: &str, rows: Range<usize>) -> Result<Tensor> {
        let request = FetchWeightsRequest { name: name.into(), first_row: rows.start as u32, end_row: rows.end as u32 };
        // As a task, the fetch is simply cancelled if the runtime stops under this thread.
        let fetch = self.runtime.spawn(fetch(self.coordinator.clone(), request));
        let fetched = self.runtime.block_on(fetch).unwrap_or_else(|error| Err(Status::cancelled(error.to_string())));
        fetched
            .map_err(|status| Error::Failed(format!("cannot fetch {name:?} from the coordinator: {}", cause(&status))))
    }
}

async fn fetch(
    mut coordinator: CoordinatorServiceClient<Channel>,
    request: FetchWeightsRequest,
) -> Result<Tensor, Status> {
    let receive = async {
        let mut chunks = coordinator.fetch_weights(request).await?.into_inner();
        let mut assembler = Assembler::new(MatrixSource::PIECE_BYTES);
        let mut tensor = None;
        while let Some(chunk) = chunks.message().await? {
            tensor = assembler.push(chunk)?;
        }
        tensor.ok_or_else(|| Status::data_loss("the tensor ended early"))
    };
    tokio::time::timeout(FETCH_TIMEOUT, receive).await.map_err(|_| Status::deadline_exceeded("no answer in 60 s"))?
}

/// Reports progress as weights are read, and stops the load once nobody listens.
pub(crate) struct Metered<'a> {
    weights: &'a dyn Weights,
    events: &'a mpsc::Sender<Event>,
    read: AtomicUsize,
    total: usize,
}

impl<'a> Metered<'a> {
    pub(crate) fn new(weights: &'a dyn Weights, layers: Range<usize>, events: &'a mpsc::Sender<Event>) -> Self {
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
