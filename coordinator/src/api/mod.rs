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
mod resume;
mod saving;
mod scoring;
mod states;
mod steering;
mod validate;
mod whole;
mod writer;

use std::sync::Arc;

use skein_proto::v1::{GenerateRequest, RankedToken, RenderPromptResponse, TokenLogprob};
use tokio::sync::Semaphore;
use tonic::Status;

use crate::Config;
use crate::blocking::off_thread;
use crate::control::{Job, Logprobs, Update};
use crate::driver::{Handle, Updates};
use crate::models::{Held, ServedModel};
use crate::operations::Operations;
use crate::responses::Responses;
use crate::states::{Loaded, States};
use crate::telemetry::Request;
pub(crate) use buffer::Buffer;
pub(crate) use caller::Caller;
pub(crate) use completion::Completion;
use constraint::Grammars;
pub(crate) use generation::{Piece, Pieces, Replies};
pub(crate) use prompt::Input;
pub(crate) use relay::relay;
pub(crate) use scoring::Scores;
use whole::ReplyMemory;
pub(crate) use whole::{Gathered, Lease, WholeReply};

/// What all models share. Clones share it.
#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) config: Arc<Config>,
    pub(crate) operations: Operations,
    pub(crate) states: Arc<States>,
    pub(crate) responses: Arc<Responses>,
    driver: Handle,
    grammars: Arc<Grammars>,
    /// A permit for each large request that is being parsed.
    parsing: Arc<Semaphore>,
    reply_memory: Arc<ReplyMemory>,
}

/// The API of one set of weights. A call keeps this from start to end, whatever happens to the model's name meanwhile.
#[derive(Clone)]
pub(crate) struct ModelApi {
    pub(crate) server: Api,
    pub(crate) model: Arc<ServedModel>,
    held: Option<Held>,
}

impl Api {
    pub(crate) fn new(config: Arc<Config>, operations: Operations, states: Arc<States>) -> Self {
        Self {
            responses: Arc::new(Responses::new(states.clone(), &config.limits)),
            grammars: Arc::new(Grammars::new()),
            parsing: Arc::new(Semaphore::new(half_the_cores())),
            reply_memory: Arc::new(ReplyMemory::new(&config.limits)),
            driver: operations.driver.clone(),
            config,
            operations,
            states,
        }
    }

    /// The model of that name. If the name is empty, it is the state's model, or else the default.
    pub(crate) async fn choose(&self, caller: Caller, name: &str, state: &str) -> Result<ModelApi, Status> {
        let catalog = &self.config.catalog;
        let mut name = name.to_owned();
        if name.is_empty() && !state.is_empty() && catalog.served().len() > 1 {
            let (_, record) = caller.in_time(self.states.view(caller.identity).find(state)).await?;
            // The same weights may be served under another name.
            name = [record.model].into_iter().chain(record.alias).find(|name| catalog.knows(name)).unwrap_or_default();
        }
        let (model, held) = caller.in_time(catalog.hold(&name)).await?;
        Ok(ModelApi { server: self.clone(), model, held: Some(held) })
    }
}

impl ModelApi {
    pub(crate) async fn render(
        &self,
        caller: Caller,
        request: GenerateRequest,
    ) -> Result<RenderPromptResponse, Status> {
        let (request, _guides) = self.validate(caller, request).await?;
        Ok(RenderPromptResponse { text: request.prompt.shown(&self.model), tokens: request.prompt.tokens })
    }

    /// What the request's usage would give as `prompt_tokens`.
    pub(crate) async fn count_tokens(&self, caller: Caller, request: GenerateRequest) -> Result<u32, Status> {
        let (request, _guides) = self.validate(caller, request).await?;
        Ok(request.prompt.usage().prompt_tokens)
    }

    pub(crate) async fn tokenize(&self, caller: Caller, text: String) -> Result<Vec<u32>, Status> {
        self.prepare(caller, "", move |api, _| prompt::encode(&api.model, text.as_bytes())).await
    }

    /// For what only writes out the tokens of a sequence, which holds the model itself for as long as it runs.
    fn without_hold(&self) -> Self {
        Self { held: None, ..self.clone() }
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

    async fn submit(&self, caller: Caller, job: Job) -> Result<Updates, Status> {
        Request::current().log_prompt(|| String::from_utf8_lossy(&self.model.bytes(&job.prompt)).into_owned());
        caller.in_time(self.server.driver.submit(caller.call, job, self.held.clone())).await
    }

    /// Runs a job that samples no tokens. Gives its last update, and how many of its tokens were cached.
    async fn run(&self, caller: Caller, job: Job) -> Result<(Update, usize), Status> {
        let mut updates = self.submit(caller, job).await?;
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
        let token = |&(id, logprob)| TokenLogprob { id, piece: self.model.piece(id).to_vec().into(), logprob };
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
