//! OpenAI's routes for chats, completions and embeddings.

mod chat;
mod choices;
mod completions;
mod embeddings;
mod tokens;

use axum::Router;
use axum::routing::{get, post};

use super::Server;

pub(super) fn routes() -> Router<Server> {
    Router::new()
        .route("/v1/chat/completions", post(chat::create))
        .route("/v1/completions", post(completions::create))
        .route("/v1/embeddings", post(embeddings::create))
        .route("/tokenizer_info", get(tokens::info))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
}
