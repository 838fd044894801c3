//! Probes, metrics, logs and `status --watch`. The tests that need Kubernetes, Prometheus or a browser are in deploy/.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::http::{get, http, metric};
use crate::support::pool::{Pool, Reading};
use crate::support::process::{Server, run, skein};
use crate::support::{ask, assert_mentions, endless, until};

async fn until_readiness(server: &Server, status: u16, text: &str) {
    until(text, async || get(&server.address, "/readyz") == (status, text.to_owned())).await;
    assert_eq!(get(&server.address, "/livez").0, 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn probes_need_no_key_and_tell_loading_from_spare_and_alone() {
    let start = |args: &[&str]| {
        let mut command = skein(&[args, &["--cluster-token=token"]].concat());
        command.envs([("SKEIN_PORT", "tcp://127.0.0.1:1"), ("SKEIN_COORDINATOR_PORT", "tcp://127.0.0.1:1")]);
        Server::spawn(command.env("SKEIN_SERVICE_HOST", "127.0.0.1"))
    };
    let server = start(&["serve", "--api-key=key", "--stages=2"]);
    let worker = |times| start(&["worker", "--coordinator", &server.address, "--simulate", times]);
    until_readiness(&server, 503, "no pipeline is ready").await;

    let spare = worker("layer=0");
    until_readiness(&spare, 200, "ready").await;
    let loading = worker("load=600");
    until_readiness(&loading, 503, "loading").await;
    assert_eq!(get(&server.address, "/readyz").0, 503);
    assert_eq!(get(&server.address, "/view/status").0, 401);

    drop(loading);
    let _replacement = worker("layer=0");
    until_readiness(&server, 200, "ready").await;
    drop(server);
    until_readiness(&spare, 503, "waiting for the coordinator").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn metrics_count_what_happened() {
    let mut pool = Pool::start(3, &["--stages=2", "--cache-slots=0"], &["--simulate=layer=0"]).await;
    let request = skein_sdk::v1::GenerateRequest { max_tokens: Some(10), ..ask("Count to 30.") };
    let usage = pool.client.generate(request).await.unwrap().usage.unwrap();
    let (prompt, first) = (f64::from(usage.prompt_tokens), pool.take_stage(0).await);
    for (series, expected) in [
        ("prompt_tokens_total", prompt),
        ("generated_tokens_total", 10.),
        ("time_to_first_token_seconds_count", 1.),
        ("time_between_tokens_seconds_count", 9.),
        ("workers{state=\"placed\"}", 2.),
        ("workers{state=\"spare\"}", 1.),
    ] {
        assert_eq!(metric(&pool.server, series), expected, "{series}");
    }
    // Two tensors of 192 f32 cross the cut for each token.
    assert_eq!(metric(&first, "worker_tokens_total"), prompt + 9.);
    let crossed = metric(&first, "link_bytes_total{direction=\"out\"}") / (prompt + 9.);
    assert!((1536.0..1700.).contains(&crossed), "{crossed}");

    let mut stream = Reading::start(&pool.client, endless(), 5).await;
    assert_eq!(metric(&pool.server, "open_requests"), 1.);
    drop(first);
    pool.until("it has failed over", |status| status.totals.unwrap().failovers == 1).await;
    stream.read_to(20).await.unwrap();
    drop(stream);
    pool.client.generate(Default::default()).await.unwrap_err();
    for outcome in ["completed", "cancelled", "invalid"] {
        until(outcome, async || metric(&pool.server, &format!("requests_total{{outcome=\"{outcome}\"}}")) == 1.).await;
    }
    assert_eq!(metric(&pool.server, "failovers_total"), 1.);
}

/// Sends two chats, the second with an id that will not do. Gives the responses, and the server's whole log.
async fn logged(options: &[&str]) -> ([String; 2], Vec<Value>) {
    let mut command = skein(
        &[&["serve", "--log=debug", "--log-format=json", "--api-key=s3cret", "--cluster-token=t0ken"], options]
            .concat(),
    );
    let mut server = Server::spawn_with_log(&mut command, Stdio::piped());
    let body = json!({ "model": "tiny", "stream": true, "max_tokens": 5, "messages": [{ "role": "user", "content": "Repeat: plum" }] });
    let responses = ["order-17", "two words"].map(|id| {
        let headers =
            format!("authorization: Bearer s3cret\r\ncontent-type: application/json\r\nx-request-id: {id}\r\n");
        http(&server.address, "POST /v1/chat/completions", &headers, &body.to_string()).1
    });
    server.signal("TERM");
    let log = BufReader::new(server.child.stderr.take().unwrap()).lines().map(Result::unwrap);
    (responses, log.map(|line| serde_json::from_str(&line).expect(&line)).collect())
}

fn lines<'a>(log: &'a [Value], message: &str) -> Vec<&'a Value> {
    log.iter().filter(|line| line["message"] == message).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_is_logged_with_its_id_and_without_its_text_unless_that_is_asked_for() {
    let (responses, log) = logged(&["--workers=1", "--simulate=layer=0"]).await;
    let ended = lines(&log, "a request ended");
    for (response, line) in responses.iter().zip(&ended) {
        assert_mentions(response, &[&format!("x-request-id: {}\r\n", line["request_id"].as_str().unwrap()), "[DONE]"]);
        assert_eq!((&line["route"], &line["outcome"]), (&json!("POST /v1/chat/completions"), &json!("completed")));
        assert_eq!(line["generated_tokens"], 5);
    }
    assert!(ended.len() == 2 && ended[0]["request_id"] == "order-17" && ended[1]["request_id"] != "two words");
    let whole = json!(log).to_string();
    assert!(!whole.contains("plum") && !whole.contains("s3cret"), "{whole}");

    let (_, log) = logged(&["--log-prompts", "--pipeline-timeout=0.1"]).await;
    let (prompt, ended) = (lines(&log, "a prompt")[0], lines(&log, "a request ended")[0]);
    assert_mentions(&prompt.to_string(), &["order-17", "User: Repeat: plum"]);
    assert_mentions(&ended.to_string(), &["order-17", "\"failed\"", "--pipeline-timeout"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn status_watch_marks_the_bottleneck_and_outlasts_the_coordinator() {
    let server = Server::start(&["serve", "--stages=2"]);
    let _workers = ["first", "second"].map(|name| server.worker(&["--worker-name", name, "--simulate=layer=0"]));
    server.ready().await;
    let mut watcher =
        skein(&["status", "--watch", "--server", &server.address]).stdout(Stdio::piped()).spawn().unwrap();
    let mut screen = BufReader::new(watcher.stdout.take().unwrap()).lines().map(Result::unwrap).take(2000);
    for wanted in ["tiny is ready", "bottleneck", "tokens a second", "ago  worker second-"] {
        assert!(screen.any(|line| line.contains(wanted)), "{wanted}");
    }
    drop(server);
    for _ in 0..2 {
        assert!(screen.any(|line| line.contains("lost the connection")));
    }
    drop(screen);
    assert!(watcher.wait().unwrap().success());
}

#[test]
fn bad_settings_are_named_and_completions_know_the_commands() {
    assert_mentions(run(&["worker", "--otlp-endpoint=collector:4317"]).error(), &["--otlp-endpoint", "http://"]);
    assert_mentions(run(&["worker", "--monitor-listen=7452"]).error(), &["--monitor-listen"]);
    assert_mentions(run(&["worker", "--worker-name=two\nlines"]).error(), &["two"]);
    for shell in ["bash", "zsh", "fish"] {
        assert_mentions(&run(&["completions", shell]).stdout, &["drain", "monitor-listen"]);
    }
}
