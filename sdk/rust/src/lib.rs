//! The Rust client of Skein.
//!
//! ```no_run
//! use skein_sdk::Client;
//! use skein_sdk::v1::{GenerateRequest, generate_request::Prompt};
//!
//! # async fn example() -> Result<(), skein_sdk::Error> {
//! let client = Client::connect("127.0.0.1:7450").await?;
//! let request = GenerateRequest { prompt: Some(Prompt::Text("Once upon".into())), ..Default::default() };
//! let mut reply = client.generate_stream(request).await?;
//! while let Some(piece) = reply.next().await? {
//!     print!("{}", piece.text);
//! }
//! # Ok(())
//! # }
//! ```

mod admin;
mod coordinators;
mod error;
mod options;
mod states;
mod stream;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use skein_proto::transport::Connection;
use skein_proto::v1 as wire;
use skein_proto::v1::inference_service_client::InferenceServiceClient;
use tokio::time::Instant;
pub use tonic::Code;
use tonic::{Response, Status};

use coordinators::Coordinators;
pub use error::Error;
pub use options::Options;
pub use stream::ReplyStream;
use v1::*;

/// Compiles the manual's example.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/sdks.md")]
struct Manual;

/// The messages of `skein.v1`. They gain fields over time, so build them with `..Default::default()`, and give a match
/// on one of their enums a catch-all arm.
pub mod v1 {
    pub use skein_proto::v1::{
        Chat, ChatMessage, Choices, Continuation, Coordinator, CreateStateRequest, CreateStateResponse, Effort,
        EmbedInput, EmbedRequest, EmbedResponse, Embedding, FinishReason, GenerateRequest, GenerateResponse,
        GenerateStreamResponse, GetModelResponse, GetStatusResponse, LayerRange, LoadModelRequest, ModelStatus,
        OwnerUsage, Pipeline, PoolEvent, RankRequest, RankResponse, RankedToken, RenderPromptResponse, Role, Sample,
        Sampling, SaveOptions, ScoreRequest, ScoreResponse, Stage, State, TokenIds, TokenLogprob, Tool, ToolCall,
        ToolChoice, Totals, Usage, Worker, create_state_request, embed_input, generate_request, rank_request,
        score_request,
    };
}

/// The longest prompt, with every token's top logprobs, fits in this.
const MAX_RESPONSE_BYTES: usize = 256 << 20;
const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(8);

/// A connection to a coordinator, or to several of one pool. Clones share it, and calls may run at the same time.
#[derive(Debug, Clone)]
pub struct Client {
    coordinators: Arc<Coordinators>,
    model: String,
    owner: String,
    timeout: Option<Duration>,
    retries: u32,
}

/// When a call may be sent again.
#[derive(Clone, Copy, PartialEq)]
enum Repeat {
    Freely,
    /// It moves the name of the state that it starts from, so a second success would add its text twice.
    IfItHadNoEffect,
}

impl Repeat {
    fn of(state: &str, save: &Option<SaveOptions>) -> Self {
        match save {
            Some(save) if save.replace && save.name == state => Self::IfItHadNoEffect,
            _ => Self::Freely,
        }
    }
}

impl Client {
    /// Connects to `HOST:PORT`, or to `https://HOST[:PORT]` with the certificates that the system trusts. A pool's
    /// coordinators are given with commas between them.
    pub async fn connect(address: &str) -> Result<Self, Error> {
        Self::connect_with(address, Options::default()).await
    }

    /// Connects with a key, over TLS, or with a deadline.
    pub async fn connect_with(address: &str, Options { link, timeout, retries }: Options) -> Result<Self, Error> {
        let coordinators = Arc::new(Coordinators::connect(address, &link).await?);
        Ok(Self { coordinators, model: String::new(), owner: String::new(), timeout, retries })
    }

    /// A client on the same connection, whose calls have this deadline.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self.clone() }
    }

    /// A client on the same connection, whose calls use this model unless they name their own.
    pub fn with_model(&self, name: &str) -> Self {
        Self { model: name.to_owned(), ..self.clone() }
    }

    /// A client on the same connection, which gets, lists and deletes that owner's states. It needs the admin key.
    pub fn with_owner(&self, owner: &str) -> Self {
        Self { owner: owner.to_owned(), ..self.clone() }
    }

    /// Waits for the whole reply.
    pub async fn generate(&self, request: GenerateRequest) -> Result<GenerateResponse, Error> {
        let request = self.repeatable(request);
        let repeat = Repeat::of(&request.state, &request.save);
        let reply = self.call_as(repeat, request, |connection, request| async move {
            inference(connection).generate(request).await
        });
        Ok(reply.await?.1)
    }

    /// Gives the reply in pieces, as it is generated.
    pub async fn generate_stream(&self, request: GenerateRequest) -> Result<ReplyStream, Error> {
        ReplyStream::open(self.clone(), self.repeatable(request)).await
    }

    /// The log-probability of each token after the first.
    pub async fn score(&self, request: ScoreRequest) -> Result<ScoreResponse, Error> {
        let request = ScoreRequest { model: self.model_or(request.model), ..request };
        self.call(request, |connection, request| async move { inference(connection).score(request).await }).await
    }

    /// The log-probability of each of several continuations.
    pub async fn rank(&self, request: RankRequest) -> Result<RankResponse, Error> {
        let request = RankRequest { model: self.model_or(request.model), ..request };
        self.call(request, |connection, request| async move { inference(connection).rank(request).await }).await
    }

    /// A hidden vector for each input.
    pub async fn embed(&self, request: EmbedRequest) -> Result<EmbedResponse, Error> {
        let request = EmbedRequest { model: self.model_or(request.model), ..request };
        self.call(request, |connection, request| async move { inference(connection).embed(request).await }).await
    }

    /// What the model would read for this request.
    pub async fn render_prompt(&self, request: GenerateRequest) -> Result<RenderPromptResponse, Error> {
        let request = wire::RenderPromptRequest {
            request: Some(GenerateRequest { model: self.model_or(request.model), ..request }),
        };
        self.call(request, |connection, request| async move { inference(connection).render_prompt(request).await })
            .await
    }

    /// The ids of a text, in the model's vocabulary.
    pub async fn tokenize(&self, text: &str) -> Result<Vec<u32>, Error> {
        let request = wire::TokenizeRequest { text: text.to_owned(), model: self.model.clone() };
        Ok(self
            .call(request, |connection, request| async move { inference(connection).tokenize(request).await })
            .await?
            .tokens)
    }

    /// Describes the model.
    pub async fn model(&self) -> Result<GetModelResponse, Error> {
        let request = wire::GetModelRequest { model: self.model.clone() };
        self.call(request, |connection, request| async move { inference(connection).get_model(request).await }).await
    }

    /// Describes all of the server's models, the default first.
    pub async fn models(&self) -> Result<Vec<GetModelResponse>, Error> {
        let request = wire::ListModelsRequest {};
        Ok(self
            .call(request, |connection, request| async move { inference(connection).list_models(request).await })
            .await?
            .models)
    }

    /// Describes the workers and the load.
    pub async fn status(&self) -> Result<GetStatusResponse, Error> {
        let request = wire::GetStatusRequest {};
        self.call(request, |connection, request| async move { inference(connection).get_status(request).await }).await
    }

    async fn call<M: Clone, T, F>(&self, message: M, send: impl Fn(Connection, M) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        Ok(self.call_as(Repeat::Freely, message, send).await?.1)
    }

    /// Also gives the coordinator that answered. The server is not told of the deadline: dropping the call stops its work
    /// just as well.
    async fn call_as<M: Clone, T, F>(
        &self,
        repeat: Repeat,
        message: M,
        send: impl Fn(Connection, M) -> F,
    ) -> Result<(usize, T), Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let attempts = async {
            let mut wait = FIRST_WAIT;
            let mut retries = self.retries;
            let mut untried = self.coordinators.len();
            loop {
                let (coordinator, connection) = self.coordinators.current();
                let error = match send(connection, message.clone()).await {
                    Ok(response) => return Ok((coordinator, response.into_inner())),
                    Err(status) => Error::from(status),
                };
                if !error.is_retryable() || (repeat == Repeat::IfItHadNoEffect && error.may_have_had_effect()) {
                    return Err(error);
                }
                // A queue that is full is the whole pool's.
                if error.code() == Code::Unavailable {
                    self.coordinators.leave(coordinator);
                    untried -= 1;
                    if untried > 0 {
                        continue;
                    }
                }
                if retries == 0 {
                    return Err(error);
                }
                tokio::time::sleep(wait.mul_f32(0.5 + fastrand::f32())).await;
                wait = LONGEST_WAIT.min(2 * wait);
                retries -= 1;
                untried = self.coordinators.len();
            }
        };
        before(self.deadline(), attempts).await
    }

    /// For a call that deletes something. If a later try does not find that, an earlier one got through.
    async fn remove<M: Clone, T, F>(&self, message: M, send: impl Fn(Connection, M) -> F) -> Result<(), Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let may_be_gone = &AtomicBool::new(false);
        let removed = self.call(message, |connection, message| {
            let sent = send(connection, message);
            async move {
                sent.await.inspect_err(|status| {
                    may_be_gone.fetch_or(
                        status.code() != Code::NotFound && !skein_proto::transport::was_refused(status),
                        Relaxed,
                    );
                })
            }
        });
        match removed.await {
            Err(error) if error.code() == Code::NotFound && may_be_gone.load(Relaxed) => Ok(()),
            removed => removed.map(drop),
        }
    }

    /// With a name and a seed, a second try saves the very state that the first may have saved.
    fn repeatable(&self, mut request: GenerateRequest) -> GenerateRequest {
        if request.save.is_some() {
            request.save = request.save.map(states::named);
            request.sampling.get_or_insert_default().seed.get_or_insert_with(|| fastrand::u64(..));
        }
        GenerateRequest { model: self.model_or(request.model), ..request }
    }

    fn model_or(&self, own: String) -> String {
        if own.is_empty() { self.model.clone() } else { own }
    }

    fn deadline(&self) -> Option<Instant> {
        Instant::now().checked_add(self.timeout?)
    }
}

fn inference(connection: Connection) -> InferenceServiceClient<Connection> {
    InferenceServiceClient::new(connection).max_decoding_message_size(MAX_RESPONSE_BYTES)
}

async fn before<T>(deadline: Option<Instant>, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let Some(deadline) = deadline else { return work.await };
    let outcome = if deadline > Instant::now() { tokio::time::timeout_at(deadline, work).await.ok() } else { None };
    outcome.unwrap_or_else(|| Err(Status::deadline_exceeded("the call's deadline has passed").into()))
}
