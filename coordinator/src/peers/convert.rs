//! Jobs and their updates as the messages of peers.proto, and back. What a peer sends is checked here.

use std::collections::VecDeque;

use skein_model::engine::{MAX_TOP_LOGPROBS, RowOutput};
use skein_model::{Tensor, Weights};
use skein_proto::cluster::job::Task as WireTask;
use skein_proto::cluster::{
    self as wire, Assembler, FollowRequest, FollowResponse, SetSampler, Signal, TensorChunk, chunks, follow_request,
    follow_response, status_of,
};
use skein_proto::transport::is_worth_retrying;
use tonic::Status;

use crate::control::{
    Failure, InitialState, Job, Owner, Permit, SamplingParams, Standing, State, Submission, Task, ToFollower, ToLeader,
    Update,
};
use crate::models::ServedModel;
use crate::{Catalog, errors};

/// Both ends keep this many initial states, as peers.proto says.
const STATES_KEPT: usize = 8;

#[derive(Default)]
pub(super) struct RequestWriter {
    /// The states that the leader has, the oldest first.
    sent_states: VecDeque<u128>,
}

impl RequestWriter {
    pub(super) fn write(&mut self, message: ToLeader) -> Vec<FollowRequest> {
        use follow_request::Says;
        let mut requests = Vec::new();
        let (job, says) = match message {
            ToLeader::Submit(id, submission) => {
                if let Some(state) =
                    submission.job.initial_state.as_ref().filter(|state| !self.sent_states.contains(&state.id))
                {
                    let parts = state.tensors.iter().flat_map(chunks);
                    requests.extend(parts.map(|chunk| FollowRequest { job: id, says: Some(Says::State(chunk)) }));
                    remember(&mut self.sent_states, state.id);
                }
                (id, Says::Submit(pack_job(*submission)))
            }
            ToLeader::Permit(id, permit) => (id, Says::Permit(pack_permit(permit))),
            ToLeader::Taken(id, count) => (id, Says::Taken(count as u64)),
            ToLeader::Cancel(id) => (id, Says::Cancel(Signal {})),
            ToLeader::Stopping => (0, Says::Stopping(Signal {})),
        };
        requests.push(FollowRequest { job, says: Some(says) });
        requests
    }
}

pub(super) struct RequestReader {
    catalog: Catalog,
    incoming: IncomingState,
    states: VecDeque<InitialState>,
}

impl RequestReader {
    pub(super) fn new(catalog: Catalog) -> Self {
        Self { catalog, incoming: IncomingState::default(), states: VecDeque::new() }
    }

    /// A message that a later release has added is passed over.
    pub(super) fn read(&mut self, FollowRequest { job: id, says }: FollowRequest) -> Result<Option<ToLeader>, Status> {
        use follow_request::Says;
        Ok(Some(match says {
            Some(Says::Submit(job)) => ToLeader::Submit(id, Box::new(self.unpack_job(job)?)),
            Some(Says::Permit(permit)) => ToLeader::Permit(id, unpack_permit(permit)),
            Some(Says::Taken(count)) => ToLeader::Taken(id, count as usize),
            Some(Says::Cancel(_)) => ToLeader::Cancel(id),
            Some(Says::Stopping(_)) => ToLeader::Stopping,
            Some(Says::State(chunk)) => return self.incoming.push(chunk).map(|()| None),
            Some(Says::Hello(_)) | None => return Ok(None),
        }))
    }

    fn unpack_job(&mut self, job: wire::Job) -> Result<Submission, Status> {
        let top_logprobs = job.top_logprobs.map(|top| top as usize);
        let task = match job.task.ok_or_else(malformed)? {
            WireTask::Generate(wire::Generate { sampler, max_tokens, permit }) => {
                let sampler = sampler.ok_or_else(malformed)?;
                Task::Generate(SamplingParams {
                    sampling: sampler.sampling(),
                    biases: sampler.biases(),
                    max_tokens: max_tokens as usize,
                    top_logprobs,
                    permit: unpack_permit(permit.ok_or_else(malformed)?),
                })
            }
            WireTask::ScoreFrom(from) => Task::Score { from: from as usize, top_logprobs },
            WireTask::EmbedLayer(layer) => Task::Embed { layer },
            WireTask::Save(_) => Task::Save,
        };
        let submission = Submission {
            owner: Owner(number(&job.owner)?),
            job: Job {
                model: job.model,
                initial_state: if job.state.is_empty() { None } else { Some(self.state(number(&job.state)?)?) },
                prompt: job.prompt,
                generated: job.generated,
                checkpoint: job.checkpoint.map(|position| position as usize),
                task,
            },
            may_be_refused: job.may_be_refused,
            has_started: job.has_started,
            unread: job.unread.min(u32::MAX.into()) as usize,
        };
        // The control plane fails a job whose model has gone.
        if let Some(model) = self.catalog.by_id(job.model) {
            check_job(&submission.job, &model)?;
        }
        Ok(submission)
    }

    fn state(&mut self, id: u128) -> Result<InitialState, Status> {
        if let Some(tensors) = self.incoming.take()? {
            remember(&mut self.states, InitialState { id, tensors });
        }
        self.states.iter().find(|state| state.id == id).cloned().ok_or_else(malformed)
    }
}

pub(super) fn responses_of(message: ToFollower) -> Vec<FollowResponse> {
    use follow_response::Says;
    let only = |job, says| vec![FollowResponse { job, says: Some(says) }];
    let (id, update) = match message {
        ToFollower::Update(id, update) => (id, update),
        ToFollower::TakeOver => return only(0, Says::TakeOver(Signal {})),
        ToFollower::Standing(Standing { is_serving, free_slots }) => {
            return only(0, Says::Standing(wire::Standing { is_serving, free_slots: free_slots as u64 }));
        }
    };
    let says = match update {
        Update::Queued => Says::Queued(Signal {}),
        Update::Cached(tokens) => Says::Cached(tokens as u64),
        Update::Token(token, logprobs) => Says::Output(RowOutput::Sampled(token, logprobs).into()),
        Update::Scored(scores) => Says::Output(RowOutput::Scored(scores).into()),
        Update::Embedded(vector) => Says::Output(RowOutput::Hidden(vector).into()),
        Update::Finished => Says::Finished(Signal {}),
        Update::Saved(state) => {
            let parts = state.iter().flat_map(chunks).map(Says::State).chain([Says::Saved(Signal {})]);
            return parts.map(|says| FollowResponse { job: id, says: Some(says) }).collect();
        }
        Update::Failed(failure) => {
            let status = errors::failed(&failure);
            let is_temporary = is_worth_retrying(&status);
            Says::Failed(wire::Failure { code: status.code().into(), message: status.message().into(), is_temporary })
        }
    };
    only(id, says)
}

#[derive(Default)]
pub(super) struct ResponseReader(IncomingState);

impl ResponseReader {
    /// A message that a later release has added is passed over.
    pub(super) fn read(
        &mut self,
        FollowResponse { job: id, says }: FollowResponse,
    ) -> Result<Option<ToFollower>, Status> {
        use follow_response::Says;
        let update = match says {
            None => return Ok(None),
            Some(Says::State(chunk)) => return self.0.push(chunk).map(|()| None),
            Some(Says::TakeOver(_)) => return Ok(Some(ToFollower::TakeOver)),
            Some(Says::Standing(wire::Standing { is_serving, free_slots })) => {
                let free_slots = free_slots.min(u32::MAX.into()) as usize;
                return Ok(Some(ToFollower::Standing(Standing { is_serving, free_slots })));
            }
            Some(Says::Queued(_)) => Update::Queued,
            Some(Says::Cached(tokens)) => Update::Cached(tokens as usize),
            Some(Says::Output(output)) => match output.into() {
                RowOutput::Sampled(token, logprobs) => Update::Token(token, logprobs),
                RowOutput::Scored(scores) => Update::Scored(scores),
                RowOutput::Hidden(vector) => Update::Embedded(vector),
                _ => return Err(malformed()),
            },
            Some(Says::Finished(_)) => Update::Finished,
            Some(Says::Saved(_)) => Update::Saved(self.0.take()?.ok_or_else(malformed)?),
            Some(Says::Failed(wire::Failure { code, message, is_temporary })) => {
                Update::Failed(Failure::AtLeader { code, message: message.into(), is_temporary })
            }
        };
        Ok(Some(ToFollower::Update(id, update)))
    }
}

/// A state whose chunks are arriving.
#[derive(Default)]
struct IncomingState {
    parts: Option<(Assembler, Vec<Tensor>)>,
}

impl IncomingState {
    /// Its model may have gone, and that must fail its job and not the link. So the bound is no model's own.
    const MAX_BYTES: usize = 1 << 30;

    fn push(&mut self, chunk: TensorChunk) -> Result<(), Status> {
        let (assembler, tensors) = self.parts.get_or_insert_with(|| (Assembler::new(Self::MAX_BYTES), Vec::new()));
        tensors.extend(assembler.push(chunk)?);
        Ok(())
    }

    fn take(&mut self) -> Result<Option<State>, Status> {
        let Some((assembler, tensors)) = self.parts.take() else { return Ok(None) };
        assembler.finish().map(|()| Some(tensors.into()))
    }
}

fn pack_job(Submission { owner, job, may_be_refused, has_started, unread }: Submission) -> wire::Job {
    let (task, top_logprobs) = match job.task {
        Task::Generate(SamplingParams { sampling, biases, max_tokens, top_logprobs, permit }) => {
            let sampler = Some(SetSampler::new(sampling, &biases));
            let generate = wire::Generate { sampler, max_tokens: max_tokens as u64, permit: Some(pack_permit(permit)) };
            (WireTask::Generate(generate), top_logprobs)
        }
        Task::Score { from, top_logprobs } => (WireTask::ScoreFrom(from as u64), top_logprobs),
        Task::Embed { layer } => (WireTask::EmbedLayer(layer), None),
        Task::Save => (WireTask::Save(Signal {}), None),
    };
    wire::Job {
        owner: owner.0.to_be_bytes().to_vec().into(),
        model: job.model,
        state: job.initial_state.map_or_else(Vec::new, |state| state.id.to_be_bytes().to_vec()).into(),
        prompt: job.prompt,
        generated: job.generated,
        checkpoint: job.checkpoint.map(|position| position as u64),
        top_logprobs: top_logprobs.map(|top| top as u32),
        task: Some(task),
        may_be_refused,
        has_started,
        unread: unread as u64,
    }
}

/// What the scheduler takes for granted. The workers check all the rest.
fn check_job(job: &Job, model: &ServedModel) -> Result<(), Status> {
    let shape = model.checkpoint.shape();
    let has_known_ids = job.prompt.iter().chain(&job.generated).all(|&id| (id as usize) < shape.vocab);
    let is_few = |top: Option<usize>| top.is_none_or(|top| top <= MAX_TOP_LOGPROBS);
    let is_sound = match &job.task {
        Task::Generate(params) => {
            params.sampling.validate().map_err(status_of)?;
            !job.prompt.is_empty() && is_few(params.top_logprobs)
        }
        _ if !job.generated.is_empty() => false,
        Task::Score { from, top_logprobs } => (1..job.prompt.len()).contains(from) && is_few(*top_logprobs),
        Task::Embed { layer } => !job.prompt.is_empty() && (*layer as usize) < shape.layers,
        Task::Save => true,
    };
    if has_known_ids && is_sound { Ok(()) } else { Err(malformed()) }
}

fn pack_permit(Permit { until, mask }: Permit) -> wire::Permit {
    wire::Permit { until: until as u64, mask: mask.map_or_else(Vec::new, |mask| mask.to_vec()) }
}

fn unpack_permit(wire::Permit { until, mask }: wire::Permit) -> Permit {
    Permit { until: until as usize, mask: (!mask.is_empty()).then(|| mask.into()) }
}

fn remember<T>(kept: &mut VecDeque<T>, state: T) {
    if kept.len() == STATES_KEPT {
        kept.pop_front();
    }
    kept.push_back(state);
}

fn number(bytes: &[u8]) -> Result<u128, Status> {
    bytes.try_into().map(u128::from_be_bytes).map_err(|_| malformed())
}

fn malformed() -> Status {
    Status::invalid_argument("another coordinator has sent a malformed message")
}
