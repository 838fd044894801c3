use prost::Message;
use skein_proto::v1::inference_service_server::InferenceService;
use skein_proto::v1::*;
use tonic::{Request, Response, Status};

use super::large::respond;
use crate::api::{Api, Buffer, Caller, Gathered, Lease, ModelApi, Piece, Pieces, Scores};
use crate::blocking::off_thread;

/// The numbers of the fields of `GenerateResponse` whose length is known only at the end.
const TEXT: u32 = 1;
const REASONING: u32 = 2;
const TOKENS: u32 = 3;
const OTHERS: u32 = 10;

/// Messages that are written one after the other are read as one, in which repeated fields are joined. So a response
/// that may be large is encoded in parts, and is never one tree of messages.
pub(super) struct Inference {
    pub(super) api: Api,
}

#[tonic::async_trait]
impl InferenceService for Inference {
    async fn generate(&self, request: Request<GenerateRequest>) -> Result<Response<GenerateResponse>, Status> {
        let (caller, request) = (Caller::of(&request), request.into_inner());
        let replies = self.api.choose(caller, &request.model, &request.state).await?.generate(caller, request).await?;
        let mut lease = self.api.lease();
        let message = replies.gather(&mut lease, EncodedReply::finish).await?;
        respond(lease, message)
    }

    type GenerateStreamStream = Pieces;

    async fn generate_stream(&self, request: Request<GenerateStreamRequest>) -> Result<Response<Pieces>, Status> {
        let (caller, GenerateStreamRequest { request, resume }) = (Caller::of(&request), request.into_inner());
        let request = request.unwrap_or_default();
        let api = self.api.choose(caller, &request.model, &request.state).await?;
        Ok(Response::new(api.generate_resumable(caller, request, resume).await?.stream()))
    }

    async fn score(&self, request: Request<ScoreRequest>) -> Result<Response<ScoreResponse>, Status> {
        let (caller, request) = (Caller::of(&request), request.into_inner());
        let has_top_logprobs = request.top_logprobs.is_some();
        let api = self.api.choose(caller, &request.model, &request.state).await?;
        let scores = api.score(caller, request).await?;
        off_thread(move || {
            let mut lease = api.server.lease();
            let message = encode_scores(&api, scores, has_top_logprobs, &mut lease)?;
            respond(lease, message)
        })
        .await
    }

    async fn rank(&self, request: Request<RankRequest>) -> Result<Response<RankResponse>, Status> {
        let (caller, request) = (Caller::of(&request), request.into_inner());
        let response = self.api.choose(caller, &request.model, &request.state).await?.rank(caller, request).await?;
        self.encode_off_thread(response).await
    }

    async fn embed(&self, request: Request<EmbedRequest>) -> Result<Response<EmbedResponse>, Status> {
        let (caller, request) = (Caller::of(&request), request.into_inner());
        let api = self.api.choose(caller, &request.model, &request.state).await?;
        let mut lease = self.api.lease();
        let mut message = Buffer::default();
        let add = |values| {
            put(&mut message, &EmbedResponse { embeddings: vec![Embedding { values }], ..Default::default() });
            lease.resize(message.len())
        };
        let usage = Some(api.embed(caller, request, add).await?);
        put(&mut message, &EmbedResponse { embeddings: Vec::new(), usage, fingerprint: api.model.fingerprint.clone() });
        respond(lease, message)
    }

    async fn render_prompt(
        &self,
        request: Request<RenderPromptRequest>,
    ) -> Result<Response<RenderPromptResponse>, Status> {
        let (caller, request) = (Caller::of(&request), request.into_inner().request.unwrap_or_default());
        let response = self.api.choose(caller, &request.model, &request.state).await?.render(caller, request).await?;
        self.encode_off_thread(response).await
    }

    async fn tokenize(&self, request: Request<TokenizeRequest>) -> Result<Response<TokenizeResponse>, Status> {
        let (caller, TokenizeRequest { text, model }) = (Caller::of(&request), request.into_inner());
        let tokens = self.api.choose(caller, &model, "").await?.tokenize(caller, text).await?;
        self.encode_off_thread(TokenizeResponse { tokens }).await
    }

    async fn get_model(&self, request: Request<GetModelRequest>) -> Result<Response<GetModelResponse>, Status> {
        Ok(Response::new(self.api.config.catalog.get(&request.get_ref().model)?.describe()))
    }

    async fn list_models(&self, _: Request<ListModelsRequest>) -> Result<Response<ListModelsResponse>, Status> {
        let models = self.api.config.catalog.served().iter().map(|model| model.describe()).collect();
        Ok(Response::new(ListModelsResponse { models }))
    }

    async fn get_status(&self, _: Request<GetStatusRequest>) -> Result<Response<GetStatusResponse>, Status> {
        self.api.operations.status().await.map(Response::new)
    }
}

impl Inference {
    /// For a response whose size is in proportion to its request's.
    async fn encode_off_thread<T: Message + Default + 'static>(&self, response: T) -> Result<Response<T>, Status> {
        let lease = self.api.lease();
        off_thread(move || {
            let mut message = Buffer::default();
            put(&mut message, &response);
            respond(lease, message)
        })
        .await
    }
}

/// A `GenerateResponse` so far.
#[derive(Default)]
struct EncodedReply {
    text: Buffer,
    reasoning: Buffer,
    tokens: Buffer,
    lists: Buffer,
}

impl Gathered for EncodedReply {
    fn add(&mut self, piece: &Piece) {
        self.text.put(piece.text.as_bytes());
        self.reasoning.put(piece.reasoning.as_bytes());
        for &token in &piece.tokens {
            put_varint(&mut self.tokens, token.into());
        }
        let part = GenerateResponse {
            tool_calls: piece.tool_calls.clone(),
            logprobs: piece.logprobs.clone(),
            prompt_token_ids: piece.prompt_token_ids.clone(),
            samples: piece.samples.clone(),
            ..GenerateResponse::default()
        };
        put(&mut self.lists, &part);
    }

    fn size(&self) -> usize {
        self.text.len() + self.reasoning.len() + self.tokens.len() + self.lists.len()
    }
}

impl EncodedReply {
    /// The first reply is the response itself, and each later one is among its `others`.
    fn finish(self, last: &Piece) -> Buffer {
        let mut reply = self.lists;
        put_field(&mut reply, TEXT, self.text);
        put_field(&mut reply, REASONING, self.reasoning);
        put_field(&mut reply, TOKENS, self.tokens);
        let ending = GenerateResponse {
            finish_reason: last.finish_reason,
            usage: last.usage,
            state: last.state.clone(),
            save_error: last.save_error.clone(),
            stop: last.stop.clone(),
            fingerprint: last.fingerprint.clone(),
            ..GenerateResponse::default()
        };
        put(&mut reply, &ending);
        if last.index == 0 {
            return reply;
        }
        let mut other = Buffer::default();
        put_field(&mut other, OTHERS, reply);
        other
    }
}

fn encode_scores(api: &ModelApi, scores: Scores, has_top_logprobs: bool, lease: &mut Lease) -> Result<Buffer, Status> {
    let Scores { tokens, logprobs, usage } = scores;
    let mut message = Buffer::default();
    let mut own_logprobs = Vec::with_capacity(logprobs.len());
    for (&id, logprobs) in tokens[1..].iter().zip(logprobs) {
        own_logprobs.push(logprobs.logprob);
        if has_top_logprobs {
            put(&mut message, &ScoreResponse { ranked: vec![api.with_text(id, &logprobs)], ..Default::default() });
            lease.resize(message.len())?;
        }
    }
    let fingerprint = api.model.fingerprint.clone();
    put(
        &mut message,
        &ScoreResponse { tokens, logprobs: own_logprobs, ranked: Vec::new(), usage: Some(usage), fingerprint },
    );
    Ok(message)
}

fn put(buffer: &mut Buffer, message: &impl Message) {
    buffer.put(&message.encode_to_vec());
}

/// A string, a packed list or a message, whose bytes are given.
fn put_field(buffer: &mut Buffer, number: u32, value: Buffer) {
    if value.is_empty() {
        return;
    }
    put_varint(buffer, u64::from(number) << 3 | prost::encoding::WireType::LengthDelimited as u64);
    put_varint(buffer, value.len() as u64);
    buffer.append(value);
}

fn put_varint(buffer: &mut Buffer, value: u64) {
    let mut bytes = [0; 10];
    prost::encoding::encode_varint(value, &mut &mut bytes[..]);
    buffer.put(&bytes[..prost::encoding::encoded_len_varint(value)]);
}
