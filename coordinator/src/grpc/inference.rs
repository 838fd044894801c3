use skein_proto::v1::inference_service_server::InferenceService;
use skein_proto::v1::*;
use tonic::{Request, Response, Status};

use crate::api::{Api, Caller, Pieces, gather};

pub(super) struct Inference {
    pub(super) api: Api,
}

#[tonic::async_trait]
impl InferenceService for Inference {
    async fn generate(&self, request: Request<GenerateRequest>) -> Result<Response<GenerateResponse>, Status> {
        let whole = |reply| {
            let GenerateStreamResponse {
                text,
                reasoning,
                tokens,
                finish_reason,
                usage,
                tool_calls,
                logprobs,
                state,
                save_error,
                ..
            } = reply;
            GenerateResponse {
                text,
                reasoning,
                tokens,
                finish_reason,
                usage,
                tool_calls,
                logprobs,
                state,
                save_error,
                others: Vec::new(),
            }
        };
        let pieces = self.api.generate(Caller::of(&request), request.into_inner()).await?;
        let mut replies = gather(pieces).await?.into_iter().map(whole);
        let first = replies.next().unwrap_or_default();
        Ok(Response::new(GenerateResponse { others: replies.collect(), ..first }))
    }

    type GenerateStreamStream = Pieces;

    async fn generate_stream(&self, request: Request<GenerateStreamRequest>) -> Result<Response<Pieces>, Status> {
        self.api
            .generate(Caller::of(&request), request.into_inner().request.unwrap_or_default())
            .await
            .map(Response::new)
    }

    async fn score(&self, request: Request<ScoreRequest>) -> Result<Response<ScoreResponse>, Status> {
        self.api.score(Caller::of(&request), request.into_inner()).await.map(Response::new)
    }

    async fn rank(&self, request: Request<RankRequest>) -> Result<Response<RankResponse>, Status> {
        self.api.rank(Caller::of(&request), request.into_inner()).await.map(Response::new)
    }

    async fn embed(&self, request: Request<EmbedRequest>) -> Result<Response<EmbedResponse>, Status> {
        self.api.embed(Caller::of(&request), request.into_inner()).await.map(Response::new)
    }

    async fn render_prompt(
        &self,
        request: Request<RenderPromptRequest>,
    ) -> Result<Response<RenderPromptResponse>, Status> {
        self.api.render(Caller::of(&request), request.into_inner().request.unwrap_or_default()).await.map(Response::new)
    }

    async fn tokenize(&self, request: Request<TokenizeRequest>) -> Result<Response<TokenizeResponse>, Status> {
        let tokens = self.api.tokenize(Caller::of(&request), request.into_inner().text).await?;
        Ok(Response::new(TokenizeResponse { tokens }))
    }

    async fn get_model(&self, _: Request<GetModelRequest>) -> Result<Response<GetModelResponse>, Status> {
        Ok(Response::new(self.api.model()))
    }

    async fn get_status(&self, _: Request<GetStatusRequest>) -> Result<Response<GetStatusResponse>, Status> {
        self.api.driver.status().await.map(Response::new)
    }
}
