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

use skein_proto::security::Secret;
use skein_proto::transport::{self, Connection, Keepalive, Link};
use skein_proto::v1::admin_service_client::AdminServiceClient;
use skein_proto::v1::inference_service_client::InferenceServiceClient;
pub use tonic::Code;
use tonic::{Status, Streaming};
use v1::*;

/// The messages of `skein.v1`. They gain fields over time, so build them with `..Default::default()`, and give a match
/// on one of their enums a catch-all arm.
pub mod v1 {
    pub use skein_proto::v1::{
        Chat, ChatMessage, FinishReason, GenerateRequest, GenerateResponse, GenerateStreamResponse, GetModelResponse,
        GetStatusResponse, LayerRange, Pipeline, Role, Sampling, ScoreRequest, ScoreResponse, Stage, TokenIds, Totals,
        Usage, Worker, generate_request, score_request,
    };
}

/// The longest reply, with the longest tokens, fits in this.
const MAX_RESPONSE_BYTES: usize = 64 << 20;

/// A connection to a coordinator. Clones share it, and calls may run at the same time.
#[derive(Debug, Clone)]
pub struct Client {
    api: InferenceServiceClient<Connection>,
    admin: AdminServiceClient<Connection>,
}

impl Client {
    /// Connects to `HOST:PORT`.
    pub async fn connect(address: &str) -> Result<Self, Error> {
        Self::connect_with(address, Options::default()).await
    }

    /// Connects with a key, or over TLS.
    pub async fn connect_with(address: &str, options: Options) -> Result<Self, Error> {
        let connection =
            options.0.connect(address, Keepalive::PATIENT).await.map_err(|status| match status.code() {
                code @ Code::Unavailable => {
                    Error { code, message: format!("cannot reach a coordinator at {address}: {}", status.message()) }
                }
                _ => status.into(),
            })?;
        let api = InferenceServiceClient::new(connection.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES);
        Ok(Self { api, admin: AdminServiceClient::new(connection) })
    }

    /// Waits for the whole reply.
    pub async fn generate(&self, request: GenerateRequest) -> Result<GenerateResponse, Error> {
        Ok(self.api.clone().generate(request).await?.into_inner())
    }

    /// Gives the reply in pieces, as it is generated.
    pub async fn generate_stream(&self, request: GenerateRequest) -> Result<ReplyStream, Error> {
        let request = skein_proto::v1::GenerateStreamRequest { request: Some(request) };
        Ok(ReplyStream(self.api.clone().generate_stream(request).await?.into_inner()))
    }

    /// The log-probability of each token after the first.
    pub async fn score(&self, request: ScoreRequest) -> Result<ScoreResponse, Error> {
        Ok(self.api.clone().score(request).await?.into_inner())
    }

    /// The ids of a text, in the model's vocabulary.
    pub async fn tokenize(&self, text: &str) -> Result<Vec<u32>, Error> {
        let request = skein_proto::v1::TokenizeRequest { text: text.to_owned() };
        Ok(self.api.clone().tokenize(request).await?.into_inner().tokens)
    }

    /// Describes the model.
    pub async fn model(&self) -> Result<GetModelResponse, Error> {
        Ok(self.api.clone().get_model(skein_proto::v1::GetModelRequest {}).await?.into_inner())
    }

    /// Describes the workers and the load.
    pub async fn status(&self) -> Result<GetStatusResponse, Error> {
        Ok(self.api.clone().get_status(skein_proto::v1::GetStatusRequest {}).await?.into_inner())
    }

    /// Moves the sequences of the worker with this id or address elsewhere, and waits until it has left.
    pub async fn drain(&self, worker: &str) -> Result<(), Error> {
        self.admin.clone().drain_worker(skein_proto::v1::DrainWorkerRequest { worker: worker.to_owned() }).await?;
        Ok(())
    }

    /// How the model would be placed on the workers that have joined, if none had loaded anything.
    pub async fn plan(&self) -> Result<Vec<Pipeline>, Error> {
        Ok(self.admin.clone().plan_placement(skein_proto::v1::PlanPlacementRequest {}).await?.into_inner().pipelines)
    }
}

/// How to connect: with which key, and whether over TLS.
#[derive(Debug, Clone, Default)]
pub struct Options(Link);

impl Options {
    /// An API key, or the admin key.
    pub fn key(mut self, key: &str) -> Result<Self, Error> {
        let malformed = || Status::invalid_argument("a key has 1 to 1,024 printable ASCII characters, and no space");
        self.0.key = Some(Secret::new(key).ok_or_else(malformed)?);
        Ok(self)
    }

    /// Uses TLS, and trusts these PEM certificates.
    pub fn tls_authority(mut self, pem: &[u8]) -> Self {
        self.0.tls.get_or_insert_default().authority = pem.to_vec();
        self
    }

    /// A PEM certificate chain and its private key, for a server that asks for one.
    pub fn tls_identity(mut self, certificate: &[u8], key: &[u8]) -> Self {
        self.0.tls.get_or_insert_default().identity = Some((certificate.to_vec(), key.to_vec()));
        self
    }

    /// The name that the server's certificate must have, if that is not the host that is dialled.
    pub fn tls_name(mut self, name: &str) -> Self {
        self.0.tls.get_or_insert_default().name = Some(name.to_owned());
        self
    }
}

#[doc(hidden)]
impl From<Link> for Options {
    fn from(link: Link) -> Self {
        Self(link)
    }
}

/// A reply that is being generated. Dropping it cancels the request.
#[derive(Debug)]
pub struct ReplyStream(Streaming<GenerateStreamResponse>);

impl ReplyStream {
    /// The next piece, or `None` after the one that has the finish reason.
    pub async fn next(&mut self) -> Result<Option<GenerateStreamResponse>, Error> {
        Ok(self.0.message().await?)
    }
}

/// A call that failed. Its message names the cause.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    code: Code,
    message: String,
}

impl Error {
    /// The gRPC code. [`Code::Unavailable`] and [`Code::ResourceExhausted`] are worth another try.
    pub fn code(&self) -> Code {
        self.code
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let cause = transport::cause(&status);
        match std::error::Error::source(&status) {
            Some(_) => {
                Self { code: Code::Unavailable, message: format!("lost the connection to the coordinator: {cause}") }
            }
            None if cause.is_empty() && status.code() == Code::Unimplemented => {
                Self { code: status.code(), message: "the server at that address is not a Skein coordinator".into() }
            }
            None if cause.is_empty() => Self { code: status.code(), message: status.code().to_string() },
            None => Self { code: status.code(), message: cause },
        }
    }
}
