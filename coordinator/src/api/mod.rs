//! The client API, `skein.v1`. Wire types stop here.

mod admin;
mod caller;
mod explain_size;
mod generation;
mod validate;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use skein_model::Weights;
use skein_proto::v1::inference_service_server::InferenceService;
use skein_proto::v1::{
    GenerateRequest, GenerateResponse, GenerateStreamRequest, GetModelRequest, GetModelResponse, GetStatusRequest,
    GetStatusResponse, Sampling, ScoreRequest, ScoreResponse, TokenizeRequest, TokenizeResponse,
};
use tokio_stream::StreamExt;
use tonic::{Request, Response, Status};

use crate::Config;
use crate::control::{Update, Work};
use crate::driver::{Handle, stopping};
pub(crate) use admin::Admin;
use caller::Caller;
pub(crate) use explain_size::ExplainSize;
use generation::Generation;

pub(crate) struct Service {
    config: Arc<Config>,
    driver: Handle,
    weight_bytes: Arc<AtomicU64>,
}

impl Service {
    pub(crate) fn new(config: Arc<Config>, driver: Handle, weight_bytes: Arc<AtomicU64>) -> Self {
        Self { config, driver, weight_bytes }
    }

    async fn start(&self, caller: Caller, request: GenerateRequest) -> Result<Generation, Status> {
        let (work, reply) = self.off_thread(|config| validate::generate(config, request)).await?;
        let prompt_tokens = work.prompt.len();
        let updates = self.driver.submit(Work { owner: caller.owner, ..work }).await?;
        Ok(Generation::new(self.config.clone(), updates, reply, prompt_tokens, caller.deadline))
    }

    /// Tokenizing a long text would hold up every stream on this thread.
    async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Config) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let config = self.config.clone();
        tokio::task::spawn_blocking(move || work(&config)).await.map_err(|_| stopping())?
    }
}

#[tonic::async_trait]
impl InferenceService for Service {
    async fn generate(&self, request: Request<GenerateRequest>) -> Result<Response<GenerateResponse>, Status> {
        let mut pieces = self.start(Caller::of(&request), request.into_inner()).await?;
        let mut whole = GenerateResponse::default();
        while let Some(piece) = pieces.try_next().await? {
            whole.text += &piece.text;
            whole.reasoning += &piece.reasoning;
            whole.tokens.extend(piece.tokens);
            (whole.finish_reason, whole.usage) = (piece.finish_reason, piece.usage);
        }
        Ok(Response::new(whole))
    }

    type GenerateStreamStream = Generation;

    async fn generate_stream(&self, request: Request<GenerateStreamRequest>) -> Result<Response<Generation>, Status> {
        self.start(Caller::of(&request), request.into_inner().request.unwrap_or_default()).await.map(Response::new)
    }

    async fn score(&self, request: Request<ScoreRequest>) -> Result<Response<ScoreResponse>, Status> {
        let caller = Caller::of(&request);
        let work = self.off_thread(|config| validate::score(config, request.into_inner())).await?;
        let tokens = work.prompt.clone();
        let mut updates = self.driver.submit(Work { owner: caller.owner, ..work }).await?;
        match caller.in_time(async { updates.recv().await.ok_or_else(stopping)?.map_err(|status| *status) }).await? {
            Update::Scored(logprobs) => Ok(Response::new(ScoreResponse { tokens, logprobs })),
            _ => Err(not_finite()),
        }
    }

    async fn tokenize(&self, request: Request<TokenizeRequest>) -> Result<Response<TokenizeResponse>, Status> {
        let tokens = self.off_thread(move |config| validate::encode(config, &request.get_ref().text)).await?;
        Ok(Response::new(TokenizeResponse { tokens }))
    }

    async fn get_model(&self, _: Request<GetModelRequest>) -> Result<Response<GetModelResponse>, Status> {
        let Config { model, tokenizer, .. } = &*self.config;
        let (shape, sampling) = (model.shape(), self.config.default_sampling());
        Ok(Response::new(GetModelResponse {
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
                presence_penalty: Some(sampling.presence_penalty),
                frequency_penalty: Some(sampling.frequency_penalty),
                penalty_decay: Some(sampling.penalty_decay),
                seed: None,
            }),
        }))
    }

    async fn get_status(&self, _: Request<GetStatusRequest>) -> Result<Response<GetStatusResponse>, Status> {
        let mut status = self.driver.status().await?;
        status.totals.get_or_insert_default().weight_bytes = self.weight_bytes.load(Ordering::Relaxed);
        Ok(Response::new(status))
    }
}

fn not_finite() -> Status {
    Status::internal("the model's logits are not finite for this request; its weights may be damaged")
}
