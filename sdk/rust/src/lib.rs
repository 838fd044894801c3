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

mod error;
mod options;
mod states;

use std::time::Duration;

use skein_proto::transport::{Connection, Keepalive};
use skein_proto::v1 as wire;
use skein_proto::v1::admin_service_client::AdminServiceClient;
use skein_proto::v1::inference_service_client::InferenceServiceClient;
use tokio::time::Instant;
pub use tonic::Code;
use tonic::{Request, Response, Status, Streaming};

pub use error::Error;
pub use options::Options;
use v1::*;

/// Compiles the manual's example.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/sdks.md")]
struct Manual;

/// The messages of `skein.v1`. They gain fields over time, so build them with `..Default::default()`, and give a match
/// on one of their enums a catch-all arm.
pub mod v1 {
    pub use skein_proto::v1::{
        Chat, ChatMessage, Choices, Continuation, CreateStateRequest, CreateStateResponse, Effort, EmbedInput,
        EmbedRequest, EmbedResponse, Embedding, FinishReason, GenerateRequest, GenerateResponse,
        GenerateStreamResponse, GetModelResponse, GetStatusResponse, LayerRange, Pipeline, PoolEvent, RankRequest,
        RankResponse, RankedToken, RenderPromptResponse, Role, Sampling, SaveOptions, ScoreRequest, ScoreResponse,
        Stage, State, TokenIds, TokenLogprob, Tool, ToolCall, ToolChoice, Totals, Usage, Worker, create_state_request,
        embed_input, generate_request, rank_request, score_request,
    };
}

/// The longest prompt, with every token's top logprobs, fits in this.
const MAX_RESPONSE_BYTES: usize = 256 << 20;
const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(8);

/// A connection to a coordinator. Clones share it, and calls may run at the same time.
#[derive(Debug, Clone)]
pub struct Client {
    connection: Connection,
    timeout: Option<Duration>,
    retries: u32,
}

impl Client {
    /// Connects to `HOST:PORT`, or to `https://HOST[:PORT]` with the certificates that the system trusts.
    pub async fn connect(address: &str) -> Result<Self, Error> {
        Self::connect_with(address, Options::default()).await
    }

    /// Connects with a key, over TLS, or with a deadline.
    pub async fn connect_with(address: &str, Options { link, timeout, retries }: Options) -> Result<Self, Error> {
        let connection = link.connect(address, Keepalive::PATIENT).await.map_err(|status| match status.code() {
            Code::Unavailable => {
                Status::unavailable(format!("cannot reach a coordinator at {address}: {}", status.message()))
            }
            _ => status,
        })?;
        Ok(Self { connection, timeout, retries })
    }

    /// A client on the same connection, whose calls have this deadline.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self.clone() }
    }

    /// Waits for the whole reply.
    pub async fn generate(&self, request: GenerateRequest) -> Result<GenerateResponse, Error> {
        self.call(repeatable(request), |request| async { self.api().generate(request).await }).await
    }

    /// Gives the reply in pieces, as it is generated.
    pub async fn generate_stream(&self, request: GenerateRequest) -> Result<ReplyStream, Error> {
        let (request, deadline) = (wire::GenerateStreamRequest { request: Some(repeatable(request)) }, self.deadline());
        let pieces = self.call(request, |request| async { self.api().generate_stream(request).await }).await?;
        Ok(ReplyStream { pieces, deadline })
    }

    /// The log-probability of each token after the first.
    pub async fn score(&self, request: ScoreRequest) -> Result<ScoreResponse, Error> {
        self.call(request, |request| async { self.api().score(request).await }).await
    }

    /// The log-probability of each of several continuations.
    pub async fn rank(&self, request: RankRequest) -> Result<RankResponse, Error> {
        self.call(request, |request| async { self.api().rank(request).await }).await
    }

    /// A hidden vector for each input.
    pub async fn embed(&self, request: EmbedRequest) -> Result<EmbedResponse, Error> {
        self.call(request, |request| async { self.api().embed(request).await }).await
    }

    /// What the model would read for this request.
    pub async fn render_prompt(&self, request: GenerateRequest) -> Result<RenderPromptResponse, Error> {
        let request = wire::RenderPromptRequest { request: Some(request) };
        self.call(request, |request| async { self.api().render_prompt(request).await }).await
    }

    /// The ids of a text, in the model's vocabulary.
    pub async fn tokenize(&self, text: &str) -> Result<Vec<u32>, Error> {
        let request = wire::TokenizeRequest { text: text.to_owned() };
        Ok(self.call(request, |request| async { self.api().tokenize(request).await }).await?.tokens)
    }

    /// Describes the model.
    pub async fn model(&self) -> Result<GetModelResponse, Error> {
        self.call(wire::GetModelRequest {}, |request| async { self.api().get_model(request).await }).await
    }

    /// Describes the workers and the load.
    pub async fn status(&self) -> Result<GetStatusResponse, Error> {
        self.call(wire::GetStatusRequest {}, |request| async { self.api().get_status(request).await }).await
    }

    /// Moves the sequences of the worker with this id or address elsewhere, and waits until it has left.
    pub async fn drain(&self, worker: &str) -> Result<(), Error> {
        let request = wire::DrainWorkerRequest { worker: worker.to_owned() };
        self.call(request, |request| async { self.admin().drain_worker(request).await }).await.map(drop)
    }

    /// How the model would be placed on the workers that have joined, if none had loaded anything.
    pub async fn plan(&self) -> Result<Vec<Pipeline>, Error> {
        let request = wire::PlanPlacementRequest {};
        Ok(self.call(request, |request| async { self.admin().plan_placement(request).await }).await?.pipelines)
    }

    /// The server is not told of the deadline: dropping the call stops its work just as well.
    async fn call<M: Clone, T, F>(&self, message: M, send: impl Fn(Request<M>) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let attempts = async {
            let mut wait = FIRST_WAIT;
            for _ in 0..self.retries {
                match send(Request::new(message.clone())).await.map_err(Error::from) {
                    Err(error) if error.is_retryable() => tokio::time::sleep(wait.mul_f32(0.5 + fastrand::f32())).await,
                    outcome => return outcome,
                }
                wait = LONGEST_WAIT.min(2 * wait);
            }
            Ok(send(Request::new(message)).await?)
        };
        before(self.deadline(), attempts).await.map(Response::into_inner)
    }

    fn deadline(&self) -> Option<Instant> {
        Instant::now().checked_add(self.timeout?)
    }

    fn api(&self) -> InferenceServiceClient<Connection> {
        InferenceServiceClient::new(self.connection.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    fn admin(&self) -> AdminServiceClient<Connection> {
        AdminServiceClient::new(self.connection.clone())
    }
}

/// A reply that is being generated. Dropping it cancels the request.
#[derive(Debug)]
pub struct ReplyStream {
    pieces: Streaming<GenerateStreamResponse>,
    deadline: Option<Instant>,
}

impl ReplyStream {
    /// The next piece, or `None` when every reply has had the one with its finish reason.
    pub async fn next(&mut self) -> Result<Option<GenerateStreamResponse>, Error> {
        before(self.deadline, async { Ok(self.pieces.message().await?) }).await
    }
}

/// With a name and a seed, a second try saves the very state that the first may have saved.
fn repeatable(mut request: GenerateRequest) -> GenerateRequest {
    if request.save.is_some() {
        request.save = request.save.map(states::named);
        request.sampling.get_or_insert_default().seed.get_or_insert_with(|| fastrand::u64(..));
    }
    request
}

async fn before<T>(deadline: Option<Instant>, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let Some(deadline) = deadline else { return work.await };
    let outcome = if deadline > Instant::now() { tokio::time::timeout_at(deadline, work).await.ok() } else { None };
    outcome.unwrap_or_else(|| Err(Status::deadline_exceeded("the call's deadline has passed").into()))
}
