//! The workers that have joined, and the pipeline that is formed from them.

use std::sync::Arc;
use std::time::Duration;

use skein_model::Weights;
use skein_model::engine::{Capacity, Step};
use skein_proto::cluster::worker_service_client::WorkerServiceClient;
use skein_proto::cluster::{DescribeResponse, RegisterResponse, StepResult};
use skein_proto::v1::{GetStatusResponse, LayerRange, Worker};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tonic::Status;
use tonic::transport::Channel;

use super::pipeline::{Event, Pipeline};
use crate::Config;
use crate::planner::{self, Offer};

const MAX_MEMBERS: usize = 1024;
/// Long enough for a dead worker's connections to close, so that the next plan leaves it out.
const SETTLE: Duration = Duration::from_millis(200);
/// A load that failed will most likely fail again.
const BACK_OFF: Duration = Duration::from_secs(3);

pub(crate) struct Pool {
    config: Arc<Config>,
    members: Vec<Member>,
    pipeline: Option<Pipeline>,
    /// When to plan next. Without a change in the members, there is no need to.
    plan_at: Option<Instant>,
    /// Why there is no pipeline.
    detail: String,
}

pub(crate) enum News {
    Ready {
        stages: usize,
        capacity: Capacity,
    },
    Result(StepResult),
    /// A pipeline that was serving is gone.
    Lost,
    /// No pipeline could be formed from these members.
    Unplaced,
}

impl Pool {
    pub(crate) fn new(config: Arc<Config>) -> Self {
        Self { config, members: Vec::new(), pipeline: None, plan_at: Some(Instant::now()), detail: "starting".into() }
    }

    pub(crate) fn handle_join(&mut self, member: Member) -> Result<(), Status> {
        self.members.retain(|other| other.id() != member.id());
        if self.members.len() >= MAX_MEMBERS {
            return Err(Status::resource_exhausted(format!("the pool already has {MAX_MEMBERS} workers")));
        }
        tracing::info!("worker {} joined from {} with {:?}", member.id(), member.address, member.description.device);
        self.members.push(member);
        self.plan_at = Some(Instant::now());
        Ok(())
    }

    /// Drops members that have left, checks deadlines, and plans if that is due.
    pub(crate) fn handle_tick(&mut self, now: Instant) -> Option<News> {
        for member in self.members.extract_if(.., |member| member.membership.is_closed()) {
            tracing::warn!("worker {} left", member.id());
            self.plan_at.get_or_insert(now);
        }
        match &self.pipeline {
            Some(pipeline) => pipeline.overdue(now).map(|cause| self.handle_failure(cause)),
            None => self.plan_at.take_if(|due| *due <= now).and_then(|_| self.plan()),
        }
    }

    pub(crate) fn handle_failure(&mut self, cause: String) -> News {
        let was_serving = self.pipeline.take().is_some_and(|pipeline| pipeline.is_ready());
        if was_serving || !self.is_complete() {
            tracing::warn!("the pipeline ended: {cause}");
        }
        self.detail = cause;
        self.plan_at = Some(Instant::now() + if was_serving { SETTLE } else { BACK_OFF });
        if was_serving { News::Lost } else { News::Unplaced }
    }

    /// The pipeline's next news. Nothing is lost if this future is dropped.
    pub(crate) async fn next(&mut self) -> News {
        let Some(pipeline) = &mut self.pipeline else { return std::future::pending().await };
        match pipeline.next().await {
            Event::Ready => {
                let (stages, capacity) = (pipeline.stages.len(), pipeline.capacity);
                tracing::info!("ready to serve, with {} slots", capacity.slots);
                self.detail.clear();
                News::Ready { stages, capacity }
            }
            Event::Result(result) => News::Result(result),
            Event::Failed { cause, gone } => {
                // If it comes back to life, it joins again.
                self.members.retain(|member| Some(member.id()) != gone.as_deref());
                self.handle_failure(cause)
            }
        }
    }

    pub(crate) fn send(&mut self, step: Step) {
        if let Some(pipeline) = &mut self.pipeline {
            pipeline.send(step);
        }
    }

    pub(crate) fn detail(&self) -> &str {
        &self.detail
    }

    /// Whether all the workers that there will ever be have joined.
    pub(crate) fn is_complete(&self) -> bool {
        self.config.fixed_pool.is_some_and(|size| self.members.len() >= size)
    }

    pub(crate) fn status(&self) -> GetStatusResponse {
        let stages = self.pipeline.as_ref().map_or(&[][..], |pipeline| &pipeline.stages);
        let worker = |member: &Member| Worker {
            id: member.id().to_owned(),
            address: member.address.clone(),
            backend: member.description.backend.clone(),
            device: member.description.device.clone(),
            memory_bytes: member.offer.memory,
            layers: (stages.iter().find(|stage| stage.worker == member.id()))
                .map(|stage| LayerRange { first: stage.layers.start as u32, end: stage.layers.end as u32 }),
        };
        GetStatusResponse {
            ready: self.pipeline.as_ref().is_some_and(Pipeline::is_ready),
            detail: self.detail.clone(),
            workers: self.members.iter().map(worker).collect(),
            slots: self.pipeline.as_ref().map_or(0, |pipeline| pipeline.capacity.slots as u32),
            loaded: self.pipeline.as_ref().map_or(0., Pipeline::loaded),
            ..Default::default()
        }
    }

    fn plan(&mut self) -> Option<News> {
        let Config { model, stages, slots, .. } = &*self.config;
        let offers: Vec<Offer> = self.members.iter().map(|member| member.offer).collect();
        match planner::plan(&offers, model.shape().layers, *stages, *slots) {
            Ok(placement) => {
                let placed: Vec<_> =
                    placement.stages.into_iter().map(|(index, layers)| (&self.members[index], layers)).collect();
                for (member, layers) in &placed {
                    tracing::info!("worker {} gets layers {layers:?}", member.id());
                }
                self.pipeline = Some(Pipeline::start(&self.config, &placed, placement.slots));
                self.detail = "loading the model".into();
                None
            }
            Err(reason) => {
                self.detail = reason.to_string();
                tracing::info!("{reason}");
                Some(News::Unplaced)
            }
        }
    }
}

/// A worker that has been dialled back. Dropping it ends its membership.
pub(crate) struct Member {
    pub(super) address: String,
    pub(super) client: WorkerServiceClient<Channel>,
    pub(super) description: DescribeResponse,
    offer: Offer,
    membership: mpsc::Sender<Result<RegisterResponse, Status>>,
}

impl Member {
    pub(super) fn new(
        address: String,
        client: WorkerServiceClient<Channel>,
        description: DescribeResponse,
        membership: mpsc::Sender<Result<RegisterResponse, Status>>,
    ) -> Result<Self, Status> {
        let DescribeResponse { worker_id, backend, device, step_tokens, step_picks, .. } = &description;
        let is_plain = |text: &&String| (1..=128).contains(&text.len()) && !text.contains(char::is_control);
        let is_sound = [worker_id, backend, device].iter().all(is_plain) && *step_tokens > 0 && *step_picks > 0;
        let footprint = description.footprint.filter(|_| is_sound);
        let footprint = footprint.ok_or_else(|| Status::invalid_argument("the worker's description is malformed"))?;
        let offer = Offer { memory: description.memory_bytes, footprint: footprint.into(), is_gpu: backend != "cpu" };
        Ok(Self { address, client, description, offer, membership })
    }

    pub(super) fn id(&self) -> &str {
        &self.description.worker_id
    }
}
