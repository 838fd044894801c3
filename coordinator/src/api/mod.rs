//! What clients can ask for, in the messages of `skein.v1`. The gRPC services and every HTTP dialect end here.

mod body;
mod buffer;
mod caller;
mod chat;
mod completion;
mod constraint;
mod generation;
mod prompt;
mod relay;
mod scoring;
mod states;
mod steering;
mod validate;
mod whole;

use std::sync::Arc;

use skein_model::Weights;
use skein_proto::v1::{GenerateRequest, GetModelResponse, RankedToken, RenderPromptResponse, Sampling, TokenLogprob};
use tokio::sync::Semaphore;
use tonic::Status;

use crate::Config;
use crate::blocking::off_thread;
use crate::control::{Job, Logprobs, Update};
use crate::driver::Handle;
use crate::responses::Responses;
use crate::states::{Loaded, States};
pub(crate) use buffer::Buffer;
pub(crate) use caller::Caller;
pub(crate) use completion::Completion;
use constraint::Grammars;
pub(crate) use generation::{Piece, Pieces, Replies};
pub(crate) use prompt::Input;
pub(crate) use scoring::Scores;
use whole::ReplyMemory;
pub(crate) use whole::{Gathered, Lease, WholeReply};

/// Clones share it.
#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) config: Arc<Config>,
    pub(crate) driver: Handle,
    pub(crate) states: Arc<States>,
    pub(crate) responses: Arc<Responses>,
    grammars: Arc<Grammars>,
    /// A permit for each large request that is being parsed.
    parsing: Arc<Semaphore>,
    reply_memory: Arc<ReplyMemory>,
}

impl Api {
    pub(crate) fn new(config: Arc<Config>, driver: Handle, states: Arc<States>) -> Self {
        Self {
            responses: Arc::new(Responses::new(states.clone(), &config.limits)),
            grammars: Arc::new(Grammars::new()),
            parsing: Arc::new(Semaphore::new(half_the_cores())),
            reply_memory: Arc::new(ReplyMemory::new(&config.limits)),
            config,
            driver,
            states,
        }
    }

    pub(crate) async fn render(
        &self,
        caller: Caller,
        request: GenerateRequest,
    ) -> Result<RenderPromptResponse, Status> {
        let (request, _guides) = self.validate(caller, request).await?;
        Ok(RenderPromptResponse { text: request.prompt.shown(&self.config), tokens: request.prompt.tokens })
    }

    /// What the request's usage would give as `prompt_tokens`.
    pub(crate) async fn count_tokens(&self, caller: Caller, request: GenerateRequest) -> Result<u32, Status> {
        let (request, _guides) = self.validate(caller, request).await?;
        Ok(request.prompt.usage().prompt_tokens)
    }

    pub(crate) async fn tokenize(&self, caller: Caller, text: String) -> Result<Vec<u32>, Status> {
        self.prepare(caller, "", move |api, _| prompt::encode(&api.config, text.as_bytes())).await
    }

    pub(crate) fn model(&self) -> GetModelResponse {
        let Config { model, tokenizer, .. } = &*self.config;
        let shape = model.shape();
        let sampling = self.config.default_sampling();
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
                repetition_penalty: Some(sampling.repetition_penalty),
                ..Sampling::default()
            }),
        }
    }

    async fn load(&self, caller: Caller, state: &str) -> Result<Option<Arc<Loaded>>, Status> {
        if state.is_empty() {
            return Ok(self.states.initial());
        }
        caller.in_time(self.states.load(caller.owner, state)).await.map(Some)
    }

    /// Loads the request's state, if it names one, and checks the request on a thread that may take its time.
    async fn prepare<T: Send + 'static>(
        &self,
        caller: Caller,
        state: &str,
        check: impl FnOnce(&Self, Option<Arc<Loaded>>) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let state = self.load(caller, state).await?;
        let api = self.clone();
        off_thread(move || check(&api, state)).await
    }

    /// Runs a job that samples no tokens. Gives its last update, and how many of its tokens were cached.
    async fn run(&self, job: Job) -> Result<(Update, usize), Status> {
        let mut updates = self.driver.submit(job).await?;
        let mut cached = 0;
        loop {
            match updates.recv().await? {
                Update::Cached(tokens) => cached = tokens,
                last => return Ok((last, cached)),
            }
        }
    }

    /// A token's logprobs as a client gets them, with the text of each token.
    pub(crate) fn with_text(&self, id: u32, logprobs: &Logprobs) -> RankedToken {
        let token = |&(id, logprob)| TokenLogprob { id, piece: self.config.piece(id).to_vec().into(), logprob };
        RankedToken { token: Some(token(&(id, logprobs.logprob))), top: logprobs.top.iter().map(token).collect() }
    }
}

fn half_the_cores() -> usize {
    std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2))
}

fn require(condition: bool, message: &str) -> Result<(), Status> {
    if condition { Ok(()) } else { Err(Status::invalid_argument(message)) }
}

pub(crate) fn within(what: &str, value: usize, limit: usize, setting: &str) -> Result<(), Status> {
    if value <= limit {
        return Ok(());
    }
    Err(Status::invalid_argument(format!("{what} {value}, above the server's limit of {limit} (--{setting})")))
}

/// The scheduler answers each task with its own kind of update.
fn unexpected() -> Status {
    Status::internal("the scheduler's answer does not fit the request")
}
