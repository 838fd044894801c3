//! Bad requests get one clear error, and disturb no other stream.

use skein_proto::v1::GenerateStreamRequest;
use skein_proto::v1::inference_service_client::InferenceServiceClient;
use skein_sdk::Code;
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{Chat, ChatMessage, GenerateRequest, Role, Sampling, ScoreRequest, TokenIds, score_request};
use tonic::transport::Endpoint;

use crate::support::process::{Server, serve};
use crate::support::{ask, assert_mentions, counting, endless, greedy, until};

#[tokio::test]
async fn bad_requests_are_named_while_a_stream_goes_on() {
    let (_server, client) = serve(&["--workers", "2", "--max-prompt-tokens", "100", "--max-messages", "2"]).await;
    let mut bystander = client.generate_stream(ask("Count to 60.")).await.unwrap();

    let tokens = |ids: &[u32]| greedy(Prompt::Tokens(TokenIds { ids: ids.into() }), 5);
    let stops = |stop| GenerateRequest { stop, ..ask("Hi") };
    let sampled = |sampling| GenerateRequest { sampling: Some(sampling), ..ask("Hi") };
    let chat = |roles: &[Role]| {
        let messages = roles
            .iter()
            .map(|&role| ChatMessage { role: role.into(), content: "Hi".into(), ..Default::default() })
            .collect();
        greedy(Prompt::Chat(Chat { messages, ..Default::default() }), 5)
    };
    let cases: [(GenerateRequest, &[&str]); 15] = [
        (tokens(&[1, 260]), &["id 260", "position 1", "vocabulary of 260"]),
        (tokens(&[u32::MAX]), &["id 4294967295"]),
        (tokens(&[]), &["empty"]),
        (GenerateRequest::default(), &["empty"]),
        (tokens(&[1; 101]), &["101", "--max-prompt-tokens"]),
        (GenerateRequest { max_tokens: Some(0), ..ask("Hi") }, &["max_tokens"]),
        (GenerateRequest { max_tokens: Some(65_537), ..ask("Hi") }, &["65536", "--max-output-tokens"]),
        (stops(vec!["x".into(); 17]), &["--max-stops"]),
        (stops(vec!["x".repeat(257)]), &["--max-stop-bytes"]),
        (stops(vec![String::new()]), &["stop is empty"]),
        (sampled(Sampling { temperature: Some(f32::NAN), ..Default::default() }), &["temperature", "NaN"]),
        (sampled(Sampling { top_p: Some(1.5), ..Default::default() }), &["top_p"]),
        (chat(&[Role::User; 3]), &["--max-messages"]),
        (chat(&[]), &["needs a message"]),
        (chat(&[Role::Unspecified]), &["role"]),
    ];
    for (request, parts) in cases {
        let error = client.generate(request).await.unwrap_err();
        assert_eq!(error.code(), Code::InvalidArgument);
        assert_mentions(&error.to_string(), parts);
    }
    let huge = client.generate(greedy(Prompt::Text("x".repeat(5 << 20)), 1)).await.unwrap_err();
    assert_mentions(&huge.to_string(), &["--max-request-bytes"]);
    let input = Some(score_request::Input::Tokens(TokenIds { ids: vec![5] }));
    assert_mentions(
        &client.score(ScoreRequest { input, ..Default::default() }).await.unwrap_err().to_string(),
        &["at least two"],
    );

    let mut text = String::new();
    while let Some(piece) = bystander.next().await.unwrap() {
        text += &piece.text;
    }
    assert_eq!(text, counting(60));
}

#[tokio::test]
async fn a_full_queue_refuses_and_then_drains() {
    let (_server, client) =
        serve(&["--workers", "1", "--slots", "1", "--max-queued-requests", "2", "--max-queued-tokens", "200"]).await;
    let refused = async |request, setting| {
        let error = client.generate(request).await.unwrap_err();
        assert_eq!(error.code(), Code::ResourceExhausted);
        assert_mentions(&error.to_string(), &[setting]);
    };
    let running = client.generate_stream(endless()).await.unwrap();
    let mut queued = client.generate_stream(ask("Count to 1.")).await.unwrap();
    refused(ask(&"x".repeat(140)), "--max-queued-tokens").await;
    let abandoned = client.generate_stream(endless()).await.unwrap();
    refused(ask("Hi"), "--max-queued-requests").await;

    drop((running, abandoned));
    assert!(queued.next().await.unwrap().is_some());
    until("all is idle", async || client.status().await.is_ok_and(|status| status.running + status.waiting == 0)).await;
}

#[tokio::test]
async fn a_client_that_stops_reading_loses_its_slot_and_learns_why() {
    let (server, client) =
        serve(&["--workers", "1", "--slots", "1", "--reader-buffer-bytes", "64", "--reader-timeout", "0.2"]).await;
    let narrow = Endpoint::from_shared(format!("http://{}", server.address)).unwrap().initial_stream_window_size(64);
    let mut sleeper = InferenceServiceClient::new(narrow.connect().await.unwrap());
    let mut stream = sleeper
        .generate_stream(GenerateStreamRequest { request: Some(endless()), ..Default::default() })
        .await
        .unwrap()
        .into_inner();

    assert_eq!(client.generate(ask("Count to 3.")).await.unwrap().text, counting(3));
    let error = loop {
        if let Err(status) = stream.message().await.map(Option::unwrap) {
            break status;
        }
    };
    assert_eq!(error.code(), Code::ResourceExhausted);
    assert_mentions(error.message(), &["--reader-timeout"]);
}

#[tokio::test]
async fn a_request_waits_only_so_long_for_workers() {
    let server = Server::start(&["serve", "--stages", "2", "--pipeline-timeout", "0.2"]);
    let error = server.client().await.generate(ask("Hi")).await.unwrap_err();
    assert_eq!(error.code(), Code::Unavailable);
    assert_mentions(&error.to_string(), &["--pipeline-timeout", "0 of 2"]);
}

#[tokio::test]
async fn a_model_without_a_tokenizer_serves_only_ids() {
    let (_server, client) = serve(&["--workers", "1", "--model", "tests/fixtures/shapes/v7.pth"]).await;
    let error = client.generate(ask("Hi")).await.unwrap_err();
    assert_eq!(error.code(), Code::FailedPrecondition);
    assert_mentions(&error.to_string(), &["259", "--tokenizer"]);
    let request = GenerateRequest { ignore_end_of_text: true, ..greedy(Prompt::Tokens(TokenIds { ids: vec![1] }), 3) };
    assert_eq!(client.generate(request).await.unwrap().tokens.len(), 3);
}

#[tokio::test]
async fn at_ten_times_capacity_each_call_completes_or_is_refused() {
    let (_server, client) = serve(&["--workers", "1", "--slots", "4", "--max-queued-requests", "4"]).await;
    let mut calls = tokio::task::JoinSet::new();
    for client in vec![client.clone(); 80] {
        calls.spawn(async move {
            client.generate(ask("Count to 20.")).await.map(|reply| reply.text).map_err(|error| error.code())
        });
    }
    let outcomes = calls.join_all().await;
    let count = |outcome| outcomes.iter().filter(|&other| *other == outcome).count();
    let (served, refused) = (count(Ok(counting(20))), count(Err(Code::ResourceExhausted)));
    assert!(served >= 8 && refused > 0 && served + refused == 80, "{outcomes:?}");
    until("all is idle", async || client.status().await.is_ok_and(|status| status.running + status.waiting == 0)).await;
}

#[tokio::test]
async fn a_deadline_or_a_disconnect_ends_streamed_queued_and_unary_work() {
    let (server, client) = serve(&["--workers", "1", "--slots", "1"]).await;
    let load = async |wanted| {
        until("the load changes", async || client.status().await.is_ok_and(|now| (now.running, now.waiting) == wanted))
            .await
    };
    let mut request = tonic::Request::new(GenerateStreamRequest { request: Some(endless()), ..Default::default() });
    request.set_timeout(std::time::Duration::from_secs(1));
    let mut raw = InferenceServiceClient::connect(format!("http://{}", server.address)).await.unwrap();
    let mut stream = raw.generate_stream(request).await.unwrap().into_inner();
    let ending = async {
        while stream.message().await?.is_some() {}
        Ok::<_, tonic::Status>(())
    };
    assert_eq!(ending.await.unwrap_err().code(), Code::DeadlineExceeded);
    load((0, 0)).await;

    let other = server.client().await;
    tokio::select! {
        _ = async { tokio::join!(other.generate(endless()), other.generate(endless())) } => panic!("they are endless"),
        () = load((1, 1)) => {}
    }
    load((0, 0)).await;
}
