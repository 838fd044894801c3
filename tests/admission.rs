//! A call is admitted once. It is refused before any work is done for it, or else it is finished.

use serde_json::{Value, json};
use skein_sdk::v1::GenerateRequest;
use skein_sdk::{Client, Code, Options};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::pool::{Pool, Reading, seeded};
use crate::support::process::{Server, serve};
use crate::support::states::named;
use crate::support::{ask, assert_mentions, counting, endless, until};

/// Sends the head of a request whose body has that length, and then as much of the body as is given.
async fn begin_post(server: &Server, path: &str, length: usize, body: &str) -> TcpStream {
    let mut socket = TcpStream::connect(&server.address).await.unwrap();
    let head = format!("POST {path} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {length}\r\n\r\n");
    socket.write_all((head + body).as_bytes()).await.unwrap();
    socket
}

async fn post(server: &Server, path: &str, body: Value) -> TcpStream {
    let body = body.to_string();
    begin_post(server, path, body.len(), &body).await
}

async fn answer(mut socket: TcpStream) -> Value {
    let mut response = String::new();
    socket.read_to_string(&mut response).await.unwrap();
    serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
}

#[tokio::test]
async fn after_sigterm_a_call_still_gets_every_sequence_that_it_needs() {
    let patient = ["--eviction-timeout", "120", "--step-timeout", "120", "--reader-timeout", "120"];
    let mut pool = Pool::start(1, &patient, &["--simulate", "layer=0"]).await;
    // The worker stands still, so each call has queued only its first sequences when the signal comes.
    pool.workers[0].signal("STOP");
    let saving = GenerateRequest { save: Some(named("last")), ..seeded(1, 5) };
    let saving = Reading::start(&pool.client, saving, 0).await;
    let texts: Vec<_> = (0..600).map(|number| number.to_string()).collect();
    let mut calls = Vec::new();
    for (path, body) in [
        ("/v1/completions", json!({ "prompt": "It was a", "max_tokens": 2, "echo": true, "logprobs": 1 })),
        // This reply is too large for a socket's buffers, and is read only when all else has ended.
        ("/v1/embeddings", json!({ "input": vec!["a"; 2048] })),
        ("/v1/completions", json!({ "prompt": texts, "max_tokens": 2, "ignore_eos": true })),
    ] {
        let open = async || pool.client.status().await.map(|status| status.running + status.waiting).unwrap();
        let before = open().await;
        calls.push(post(&pool.server, path, body).await);
        // A call that queues many sequences does so in one go.
        let expected = before + if calls.len() == 2 { 64 } else { 1 };
        until("the call has queued", async || open().await >= expected).await;
    }
    pool.server.signal("TERM");
    pool.until("it is stopping", |status| !status.ready).await;
    let late = answer(post(&pool.server, "/v1/completions", json!({ "prompt": "a" })).await).await;
    assert_eq!(late["error"]["message"], "the server is stopping");
    pool.workers[0].signal("CONT");

    let saved = saving.finish().await.unwrap();
    assert_eq!((saved.state.unwrap_or_default().id, saved.save_error), ("last".into(), String::new()));
    let [echo, embeddings, prompts] = calls.try_into().unwrap();
    assert!(answer(echo).await["choices"][0]["text"].as_str().unwrap().starts_with("It was a"));
    assert_eq!(answer(prompts).await["choices"].as_array().unwrap().len(), 600);
    assert_eq!(answer(embeddings).await["data"].as_array().unwrap().len(), 2048);
    assert!(pool.server.exit().await);
}

#[tokio::test]
async fn a_call_counts_against_the_queue_before_its_body_has_come() {
    let (server, _) = serve(&["--workers", "1", "--slots", "1", "--max-queued-requests", "2"]).await;
    let body = json!({ "prompt": "It was", "max_tokens": 1 }).to_string();
    let (begun, rest) = body.split_at(5);
    // There is room for one call in the slot, and for two in the queue. A probe can take a place from an unfinished
    // call that arrives with it, so one more is begun before each.
    let mut unfinished = Vec::new();
    until("the queue is full", async || {
        unfinished.push(begin_post(&server, "/v1/completions", body.len(), begun).await);
        let reply = answer(post(&server, "/tokenize", json!({ "prompt": "a" })).await).await;
        reply["error"]["message"].as_str().is_some_and(|message| message.contains("--max-queued-requests"))
    })
    .await;
    let mut served = 0;
    for mut socket in unfinished {
        socket.write_all(rest.as_bytes()).await.unwrap();
        served += usize::from(answer(socket).await["usage"]["completion_tokens"] == 1);
    }
    assert!(served >= 3, "only {served} were admitted and served");
}

#[tokio::test]
async fn a_key_that_holds_every_slot_gives_one_up_and_its_stream_goes_on_unchanged() {
    let flags = ["serve", "--workers", "1", "--slots", "2", "--api-key", "greedy", "--api-key", "modest"];
    let server = Server::start(&flags);
    let client = async |key| Client::connect_with(&server.address, Options::default().key(key).unwrap()).await.unwrap();
    let (greedy, modest) = (client("greedy").await, client("modest").await);
    let older = Reading::start(&greedy, endless(), 1).await;
    let mut newer = Reading::start(&greedy, seeded(1, 65_536), 1).await;
    assert_eq!(modest.generate(ask("Count to 3.")).await.unwrap().text, counting(3));

    drop(older);
    let moved = async || greedy.status().await.unwrap().totals.unwrap();
    until("the stream has a slot again", async || moved().await.moved_states == 1).await;
    let count = moved().await.generated_tokens as usize;
    newer.read_to(count).await.unwrap();
    let tokens = std::mem::take(&mut newer.so_far.tokens);
    drop(newer);
    assert!(greedy.generate(seeded(1, count as u32)).await.unwrap().tokens == tokens[..count]);
}

#[tokio::test]
async fn the_wait_for_a_slot_ends_at_the_queue_timeout() {
    let (server, client) =
        serve(&["--workers", "1", "--slots", "1", "--queue-timeout", "0.5", "--simulate", "layer=0.01"]).await;
    let _holder = Reading::start(&client, endless(), 1).await;
    let impatient = Client::connect_with(&server.address, Options::default().retries(0)).await.unwrap();
    let error = impatient.generate(ask("Hi")).await.unwrap_err();
    assert_eq!(error.code(), Code::ResourceExhausted);
    assert_mentions(&error.to_string(), &["--queue-timeout"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn large_calls_that_wait_their_turn_do_not_block_their_connection() {
    let (_server, client) = serve(&["--workers", "1", "--max-request-bytes", "2MiB"]).await;
    // Together they are more than a connection's window. Each is refused for its stop, which shows that it was read.
    let request = GenerateRequest { stop: vec!["a".repeat(2_000_000)], ..ask("Hi") };
    let calls = (0..48).map(|_| client.generate(request.clone()));
    for reply in futures_util::future::join_all(calls).await {
        assert_mentions(&reply.unwrap_err().to_string(), &["--max-stop-bytes"]);
    }
}
