//! What clients can ask for, in the messages of `skein.v1`. The gRPC services and the OpenAI routes both end here, and
//! the messages go no further.

mod caller;
mod chat;
mod generation;
mod prompt;
mod relay;
mod scoring;
mod states;
mod steering;
mod validate;

use std::sync::{Arc, OnceLock};

use skein_model::Weights;
use skein_proto::v1::{
    GenerateRequest, GetModelResponse, RankedToken, RenderPromptResponse, Sampling, TokenLogprob, generate_request,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;

use crate::Config;
use crate::blocking::off_thread;
use crate::control::{Job, Logprobs, Update};
use crate::driver::Handle;
use crate::states::{Loaded, States};
use crate::text::{Compiler, Guide};
pub(crate) use caller::Caller;
pub(crate) use generation::{Pieces, gather};
use validate::ValidRequest;
pub(crate) use validate::check_response;

/// Compiling a grammar cannot be interrupted, so hard ones must not take every core, nor a few of them every turn.
fn grammars_at_once() -> usize {
    half_the_cores().max(4)
}

fn half_the_cores() -> usize {
    std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2))
}

/// Clones share it.
#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) config: Arc<Config>,
    pub(crate) driver: Handle,
    pub(crate) states: Arc<States>,
    /// Made at the first request that has a constraint.
    compiler: Arc<OnceLock<Result<Compiler, String>>>,
    compiling: Arc<Semaphore>,
}

impl Api {
    pub(crate) fn new(config: Arc<Config>, driver: Handle, states: Arc<States>) -> Self {
        Self { config, driver, states, compiler: Arc::default(), compiling: Semaphore::new(grammars_at_once()).into() }
    }

    pub(crate) async fn render(
        &self,
        caller: Caller,
        request: GenerateRequest,
    ) -> Result<RenderPromptResponse, Status> {
        let (ValidRequest { prompt, .. }, _) = self.order(caller, request).await?;
        Ok(RenderPromptResponse { text: prompt.shown(&self.config), tokens: prompt.tokens })
    }

    pub(crate) async fn tokenize(&self, caller: Caller, text: String) -> Result<Vec<u32>, Status> {
        self.prepare(caller, "", move |api, _| prompt::encode(&api.config, text.as_bytes())).await
    }

    pub(crate) fn model(&self) -> GetModelResponse {
        let Config { model, tokenizer, .. } = &*self.config;
        let (shape, sampling) = (model.shape(), self.config.default_sampling());
        GetModelResponse {
            name: model.name().to_owned(),
            version: shape.version.to_string(),
            layers: shape.layers as u32,
            width: shape.width as u32,
            head_size: shape.head_size as u32,
            vocab_size: shape.vocab as u32,
            parameters: shape.parameters(),
            tokenizer: tokenizer.as_ref().map(|tokenizer| tokenizer.name().to_owned()).unwrap_or_default(),
            built_in: model.is_built_in(),
            default_sampling: Some(Sampling {
                temperature: Some(sampling.temperature),
                top_p: Some(sampling.top_p),
                top_k: Some(sampling.top_k),
                min_p: Some(sampling.min_p),
                presence_penalty: Some(sampling.presence_penalty),
                frequency_penalty: Some(sampling.frequency_penalty),
                penalty_decay: Some(sampling.penalty_decay),
                ..Sampling::default()
            }),
        }
    }

    async fn order(&self, caller: Caller, request: GenerateRequest) -> Result<(ValidRequest, Vec<Guide>), Status> {
        let has_tools = matches!(&request.prompt, Some(generate_request::Prompt::Chat(chat)) if !chat.tools.is_empty());
        let (state, api) = (self.load(caller, &request.state).await?, self.clone());
        let may_compile = has_tools || request.constraint.is_some();
        let turn = if may_compile { Some(caller.in_time(self.turn_to_compile()).await?) } else { None };
        let check = move || {
            let _turn = turn;
            validate::generate(&api, caller, state, request)
        };
        caller.in_time(off_thread(check)).await
    }

    async fn turn_to_compile(&self) -> Result<OwnedSemaphorePermit, Status> {
        let turn = tokio::time::timeout(self.config.limits.pipeline_timeout, self.compiling.clone().acquire_owned());
        let busy = || Status::resource_exhausted("too many constraints are being compiled; try again later");
        turn.await.ok().and_then(Result::ok).ok_or_else(busy)
    }

    async fn load(&self, caller: Caller, state: &str) -> Result<Option<Arc<Loaded>>, Status> {
        if state.is_empty() {
            Ok(self.states.initial())
        } else {
            caller.in_time(self.states.load(caller.owner, state)).await.map(Some)
        }
    }

    /// Loads the request's state, if it names one, and checks the request on a thread that may take its time.
    async fn prepare<T: Send + 'static>(
        &self,
        caller: Caller,
        state: &str,
        check: impl FnOnce(&Self, Option<Arc<Loaded>>) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let (state, api) = (self.load(caller, state).await?, self.clone());
        off_thread(move || check(&api, state)).await
    }

    /// Runs work that samples no tokens. Gives its last update, and how many of its tokens were cached.
    async fn run(&self, job: Job) -> Result<(Update, usize), Status> {
        let (mut updates, mut cached) = (self.driver.submit(job).await?, 0);
        loop {
            match updates.recv().await? {
                Update::Cached(tokens) => cached = tokens,
                last => return Ok((last, cached)),
            }
        }
    }

    fn ranked(&self, id: u32, Logprobs { logprob, top }: Logprobs) -> RankedToken {
        let token = |(id, logprob)| TokenLogprob { id, piece: self.config.piece(id).to_vec().into(), logprob };
        RankedToken { token: Some(token((id, logprob))), top: top.into_iter().map(token).collect() }
    }
}

fn require(condition: bool, message: &str) -> Result<(), Status> {
    if condition { Ok(()) } else { Err(Status::invalid_argument(message)) }
}

pub(crate) fn within(what: &str, value: usize, limit: usize, setting: &str) -> Result<(), Status> {
    let refusal = || format!("{what} {value}, above the server's limit of {limit} (--{setting})");
    if value <= limit { Ok(()) } else { Err(Status::invalid_argument(refusal())) }
}

/// The scheduler answers each task with its own kind of update.
fn unexpected() -> Status {
    Status::internal("the scheduler's answer does not fit the request")
}
