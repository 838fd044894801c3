//! Real workers, driven over the cluster protocol with no coordinator. That reaches logits and states.

use std::sync::Arc;

use skein_model::engine::{self, OutputKind, Row};
use skein_model::{Checkpoint, DType, Tensor, Weights};
use skein_proto::cluster::assign_response::Event;
use skein_proto::cluster::run_steps_request::Part;
use skein_proto::cluster::worker_service_client::WorkerServiceClient;
use skein_proto::cluster::*;
use skein_proto::transport::{Connection, Keepalive, Link};
use skein_worker::{Config, Device};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

pub(crate) const ASSIGNMENT: u64 = 7;
const FINGERPRINT: [u8; 32] = [7; 32];

pub(crate) struct Pipeline {
    pub(crate) stages: Vec<Stage>,
    pub(crate) steps: mpsc::Sender<RunStepsRequest>,
    next_number: u64,
    _tasks: JoinSet<()>,
    /// Where the workers look for a coordinator. It never answers.
    _coordinator: TcpListener,
}

pub(crate) struct Stage {
    pub(crate) client: WorkerServiceClient<Connection>,
    pub(crate) events: Streaming<AssignResponse>,
    state_tensors: usize,
}

impl Pipeline {
    /// A stage begins at layer 0, and at each of the cuts.
    pub(crate) async fn start(device: &Device, model: &Checkpoint, cuts: &[usize], state: Option<DType>) -> Self {
        let coordinator = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let bounds = [&[0], cuts, &[model.shape().layers]].concat();
        let (mut tasks, mut stages, mut next) = (JoinSet::new(), Vec::new(), String::new());
        for layers in bounds.windows(2).rev() {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = listener.local_addr().unwrap().to_string();
            let weights = Arc::new(model.clone());
            let config = Config {
                name: None,
                monitor: skein_monitor::Monitor::worker(),
                coordinators: vec![coordinator.local_addr().unwrap().to_string()],
                advertise: None,
                device: device.clone(),
                memory: 1 << 30,
                link: Link::default(),
                cache: None,
                hang_timeout: std::time::Duration::from_secs(600),
                weights: Some(Arc::new(move |_| Some(weights.clone()))),
            };
            tasks.spawn(async { skein_worker::run(config, listener, std::future::pending()).await.unwrap() });

            let mut client =
                WorkerServiceClient::new(Link::default().connect_lazy(&address, Keepalive::PATIENT).unwrap());
            let request = AssignRequest {
                assignment: ASSIGNMENT,
                shape: Some((*model.shape()).into()),
                first_layer: layers[0] as u32,
                end_layer: layers[1] as u32,
                slots: 8,
                fingerprint: FINGERPRINT.to_vec().into(),
                step_tokens: 128,
                step_logit_rows: 128,
                state_dtype: skein_proto::cluster::DType::from(state).into(),
                quant: Quant::Unspecified.into(),
                next: std::mem::replace(&mut next, address),
                ..Default::default()
            };
            let mut events = client.assign(request).await.unwrap().into_inner();
            while !matches!(events.message().await.unwrap().unwrap().event, Some(Event::Ready(_))) {}
            let state_tensors = model.shape().state_tensors(0).len() * (layers[1] - layers[0]);
            stages.insert(0, Stage { client, events, state_tensors });
        }
        let (steps, stream) = mpsc::channel(8);
        let mut first = stages[0].client.clone();
        tasks.spawn(async move { drop(first.run_steps(ReceiverStream::new(stream)).await) });
        Self { stages, steps, next_number: 0, _tasks: tasks, _coordinator: coordinator }
    }

    pub(crate) fn step(&mut self, slot: u32, tokens: &[u32]) -> Step {
        let rows = vec![Row { slot, len: tokens.len() as u32, output: OutputKind::Logits }];
        self.next_number += 1;
        Step::pack(
            ASSIGNMENT,
            self.next_number - 1,
            engine::Step { rows, tokens: tokens.to_vec(), ..Default::default() },
        )
    }

    /// Feeds tokens to a slot in chunks, and gives the logits after each token, end to end.
    pub(crate) async fn logits(&mut self, slot: u32, tokens: &[u32], chunk: usize) -> Vec<f32> {
        let mut logits = Vec::new();
        for tokens in tokens.chunks(chunk) {
            let step = self.step(slot, tokens);
            self.steps.send(RunStepsRequest { part: Some(Part::Step(step)) }).await.unwrap();
            let (events, mut assembler) = (&mut self.stages.last_mut().unwrap().events, Assembler::new(usize::MAX));
            loop {
                match events.message().await.unwrap().unwrap().event {
                    Some(Event::Logits(chunk)) => {
                        logits.extend(assembler.push(chunk).unwrap().iter().flat_map(Tensor::to_f32))
                    }
                    Some(Event::Result(_)) => break,
                    _ => {}
                }
            }
        }
        logits
    }

    pub(crate) async fn read_state(&mut self, slot: u32) -> Vec<Tensor> {
        let (mut state, mut assembler) = (Vec::new(), Assembler::new(usize::MAX));
        for stage in &mut self.stages {
            let request = ReadStateRequest { assignment: ASSIGNMENT, slot };
            let mut chunks = stage.client.read_state(request).await.unwrap().into_inner();
            while let Some(chunk) = chunks.message().await.unwrap() {
                state.extend(assembler.push(chunk).unwrap());
            }
        }
        state
    }

    pub(crate) async fn write_state(&mut self, slot: u32, mut state: &[Tensor]) {
        for stage in &mut self.stages {
            let own = state.split_off(..stage.state_tensors).unwrap();
            stage.write_state(slot, own.iter().flat_map(chunks).collect()).await.unwrap();
        }
    }
}

impl Stage {
    pub(crate) async fn write_state(&mut self, slot: u32, chunks: Vec<TensorChunk>) -> Result<(), Status> {
        let parts =
            chunks.into_iter().map(move |chunk| WriteStateRequest { assignment: ASSIGNMENT, slot, chunk: Some(chunk) });
        self.client.write_state(tokio_stream::iter(parts)).await.map(drop)
    }
}
