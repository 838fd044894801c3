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

use skein_proto::transport::{self, Keepalive};
use skein_proto::v1::inference_service_client::InferenceServiceClient;
pub use tonic::Code;
use tonic::transport::Channel;
use tonic::{Status, Streaming};
use v1::*;

/// The messages of `skein.v1`. They gain fields over time, so build them with `..Default::default()`, and give a match
/// on one of their enums a catch-all arm.
pub mod v1 {
    pub use skein_proto::v1::{
        Chat, ChatMessage, FinishReason, GenerateRequest, GenerateResponse, GenerateStreamResponse, GetModelResponse,
        GetStatusResponse, LayerRange, Role, Sampling, ScoreRequest, ScoreResponse, TokenIds, Usage, Worker,
        generate_request, score_request,
    };
}

/// The longest reply, with the longest tokens, fits in this.
const MAX_RESPONSE_BYTES: usize = 64 << 20;

/// A connection to a coordinator. Clones share it, and calls may run at the same time.
#[derive(Debug, Clone)]
pub struct Client(InferenceServiceClient<Channel>);

impl Client {
    /// Connects to `HOST:PORT`.
    pub async fn connect(address: &str) -> Result<Self, Error> {
        let channel = transport::endpoint(address, Keepalive::PATIENT)?.connect().await.map_err(|error| Error {
            code: Code::Unavailable,
            message: format!("cannot reach a coordinator at {address}: {}", transport::cause(&error)),
        })?;
        Ok(Self(InferenceServiceClient::new(channel).max_decoding_message_size(MAX_RESPONSE_BYTES)))
    }

    /// Waits for the whole reply.
    pub async fn generate(&self, request: GenerateRequest) -> Result<GenerateResponse, Error> {
        Ok(self.0.clone().generate(request).await?.into_inner())
    }

    /// Gives the reply in pieces, as it is generated.
    pub async fn generate_stream(&self, request: GenerateRequest) -> Result<ReplyStream, Error> {
        let request = skein_proto::v1::GenerateStreamRequest { request: Some(request) };
        Ok(ReplyStream(self.0.clone().generate_stream(request).await?.into_inner()))
    }

    /// The log-probability of each token after the first.
    pub async fn score(&self, request: ScoreRequest) -> Result<ScoreResponse, Error> {
        Ok(self.0.clone().score(request).await?.into_inner())
    }

    /// The ids of a text, in the model's vocabulary.
    pub async fn tokenize(&self, text: &str) -> Result<Vec<u32>, Error> {
        let request = skein_proto::v1::TokenizeRequest { text: text.to_owned() };
        Ok(self.0.clone().tokenize(request).await?.into_inner().tokens)
    }

    /// Describes the model.
    pub async fn model(&self) -> Result<GetModelResponse, Error> {
        Ok(self.0.clone().get_model(skein_proto::v1::GetModelRequest {}).await?.into_inner())
    }

    /// Describes the workers and the load.
    pub async fn status(&self) -> Result<GetStatusResponse, Error> {
        Ok(self.0.clone().get_status(skein_proto::v1::GetStatusRequest {}).await?.into_inner())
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
