//! Large requests and replies take bounded memory.

use prost::Message;
use serde_json::{Value, json};
use skein_sdk::Code;
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{EmbedInput, EmbedRequest, GenerateRequest, ScoreRequest, TokenIds, embed_input, score_request};

use crate::support::pool::Pool;
use crate::support::{assert_mentions, endless, greedy};

async fn simulated(options: &[&str]) -> Pool {
    Pool::start(1, options, &["--simulate", "layer=0.00001"]).await
}

async fn post(pool: &Pool, path: &str, body: Value) -> reqwest::Response {
    #[allow(deprecated, reason = "the other provider needs a C toolchain and minutes to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    client.post(format!("http://{}{path}", pool.server.address)).json(&body).send().await.unwrap()
}

fn with_logprobs(n: u32, tokens: u32) -> GenerateRequest {
    GenerateRequest { n: Some(n), max_tokens: Some(tokens), top_logprobs: Some(20), ..endless() }
}

fn http_with_logprobs(n: u32, tokens: u32) -> Value {
    json!({ "prompt": "Once", "n": n, "max_tokens": tokens, "logprobs": 20, "ignore_eos": true })
}

/// Fails unless the coordinator's peak of memory grows by at most three times the size that `call` gives.
#[cfg(target_os = "linux")]
async fn assert_frugal(call: impl AsyncFnOnce(&Pool) -> usize) {
    let pool = simulated(&[]).await;
    let peak = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", pool.server.child.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        1024 * line.trim().trim_end_matches(" kB").parse::<usize>().unwrap()
    };
    // The first call brings the server's code into memory.
    pool.client.generate(with_logprobs(2, 2)).await.unwrap();
    let before = peak();
    let size = call(&pool).await;
    let growth = peak() - before;
    assert!(size > 8 << 20 && growth <= 3 * size, "a reply of {size} bytes took {growth}");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_whole_reply_takes_at_most_three_times_its_size() {
    assert_frugal(async |pool| {
        let reply = pool.client.generate(with_logprobs(32, 2000)).await.unwrap();
        assert!(reply.others.len() == 31 && reply.others.iter().all(|other| other.logprobs.len() == 2000));
        reply.encoded_len()
    })
    .await;
    assert_frugal(async |pool| {
        let body = post(pool, "/v1/completions", http_with_logprobs(32, 1500)).await.bytes().await.unwrap();
        let reply: Value = serde_json::from_slice(&body).unwrap();
        assert_eq!(reply["choices"][31]["logprobs"]["top_logprobs"].as_array().unwrap().len(), 1500);
        body.len()
    })
    .await;
}

#[tokio::test]
async fn every_whole_reply_counts_towards_the_limit_and_a_stream_does_not() {
    let pool = simulated(&["--reply-memory-bytes", "16KiB"]).await;
    let tokens = |count| TokenIds { ids: vec![5; count] };
    let score = ScoreRequest {
        input: Some(score_request::Input::Tokens(tokens(1000))),
        top_logprobs: Some(20),
        ..Default::default()
    };
    let inputs = vec![EmbedInput { input: Some(embed_input::Input::Tokens(tokens(1))) }; 200];
    for error in [
        pool.client.generate(with_logprobs(2, 500)).await.unwrap_err(),
        pool.client.score(score).await.unwrap_err(),
        pool.client.embed(EmbedRequest { inputs, ..Default::default() }).await.unwrap_err(),
    ] {
        assert_eq!(error.code(), Code::ResourceExhausted);
        assert_mentions(&error.to_string(), &["--reply-memory-bytes"]);
    }
    let mut body = http_with_logprobs(2, 500);
    assert_eq!(post(&pool, "/v1/completions", body.clone()).await.status(), 429);
    assert_eq!(post(&pool, "/v1/embeddings", json!({ "input": vec!["a"; 400] })).await.status(), 429);

    body["stream"] = true.into();
    assert!(post(&pool, "/v1/completions", body).await.text().await.unwrap().ends_with("data: [DONE]\n\n"));
    assert_eq!(pool.client.generate(with_logprobs(1, 5)).await.unwrap().logprobs.len(), 5);
}

#[tokio::test]
async fn a_request_that_is_parsed_aside_is_served_as_any_other() {
    let pool = simulated(&[]).await;
    let ids = vec![200; 40_000];
    let reply = pool.client.generate(greedy(Prompt::Tokens(TokenIds { ids: ids.clone() }), 1)).await.unwrap();
    assert_eq!(reply.usage.unwrap().prompt_tokens, 40_000);
    let reply: Value = post(&pool, "/v1/completions", json!({ "prompt": ids })).await.json().await.unwrap();
    assert_eq!(reply["usage"]["prompt_tokens"], 40_000);
}
