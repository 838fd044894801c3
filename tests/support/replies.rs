//! Replies, and ways to compare them.

use skein_sdk::Client;
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{Chat, FinishReason, GenerateRequest, GenerateResponse, GenerateStreamResponse};

/// A greedy chat of one message, after a change.
pub(crate) fn chat(message: &str, change: impl FnOnce(&mut Chat)) -> GenerateRequest {
    let mut request = super::ask(message);
    if let Some(Prompt::Chat(chat)) = &mut request.prompt {
        change(chat);
    }
    request
}

/// The reply, which must be the same whole and streamed.
pub(crate) async fn reply(client: &Client, request: GenerateRequest) -> GenerateResponse {
    let whole = client.generate(request.clone()).await.unwrap();
    assert_eq!(uncached(streamed(client, request).await), uncached(whole.clone()));
    whole
}

/// A reply without what differs from one run to the next: its cache hits, and the ids of its calls.
pub(crate) fn uncached(mut reply: GenerateResponse) -> GenerateResponse {
    reply.usage.iter_mut().for_each(|usage| usage.cached_tokens = 0);
    reply.tool_calls.iter_mut().for_each(|call| call.id.clear());
    reply
}

async fn streamed(client: &Client, request: GenerateRequest) -> GenerateResponse {
    let (mut stream, mut whole) = (client.generate_stream(request).await.unwrap(), GenerateResponse::default());
    while let Some(piece) = stream.next().await.unwrap() {
        append(&mut whole, piece);
    }
    whole
}

pub(crate) fn append(whole: &mut GenerateResponse, piece: GenerateStreamResponse) {
    assert_eq!(whole.finish_reason(), FinishReason::Unspecified, "a piece follows the last");
    whole.text += &piece.text;
    whole.reasoning += &piece.reasoning;
    whole.tokens.extend(piece.tokens);
    whole.tool_calls.extend(piece.tool_calls);
    whole.logprobs.extend(piece.logprobs);
    whole.prompt_token_ids.extend(piece.prompt_token_ids);
    whole.samples.extend(piece.samples);
    whole.finish_reason = piece.finish_reason;
    whole.usage = piece.usage;
    whole.stop = piece.stop;
    whole.state = piece.state;
    whole.save_error = piece.save_error;
    whole.fingerprint = piece.fingerprint;
}
