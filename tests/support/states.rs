//! Making states, and seeing whether two are the same.

use skein_sdk::Client;
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{CreateStateRequest, GenerateRequest, SaveOptions, create_state_request};

/// The arguments of a server that remembers nothing.
pub(crate) const COLD: &[&str] = &["--workers", "1", "--cache-slots", "0"];

pub(crate) fn named(name: &str) -> SaveOptions {
    SaveOptions { name: name.into(), ..Default::default() }
}

pub(crate) fn creation(state: &str, text: &str) -> CreateStateRequest {
    CreateStateRequest {
        prompt: Some(create_state_request::Prompt::Text(text.into())),
        state: state.into(),
        ..Default::default()
    }
}

pub(crate) async fn create(client: &Client, state: &str, text: &str) -> String {
    client.create_state(creation(state, text)).await.unwrap().state.unwrap().id
}

/// A request whose log-probabilities show the least difference in what came before.
pub(crate) fn probe(state: &str, text: &str) -> GenerateRequest {
    let request = super::greedy(Prompt::Text(text.into()), 6);
    GenerateRequest { state: state.into(), top_logprobs: Some(2), ignore_end_of_text: true, ..request }
}
