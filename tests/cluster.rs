//! A coordinator and workers, each in a process of its own.

use serde_json::{Value, json};
use skein_proto::cluster::coordinator_service_client::CoordinatorServiceClient;
use skein_proto::cluster::{PROTOCOL, RegisterRequest};
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{GenerateRequest, Sampling};
use skein_sdk::{Client, Code, Error, ReplyStream};
use skein_worker::Device;
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;

use crate::support::process::{Server, run};
use crate::support::{ask, assert_mentions, counting, endless, greedy, until};

on_every_backend!(three_worker_processes_give_every_recorded_reply);

async fn three_worker_processes_give_every_recorded_reply(device: Device) {
    let server = Server::start(&["serve", "--stages", "3"]);
    let _workers = [(); 3].map(|()| server.worker(&["--backend", device.backend(), "--memory", "4GiB"]));
    let client = server.ready().await;

    let replies: Vec<Value> = serde_json::from_str(include_str!("../model/tiny/replies.json")).unwrap();
    assert_eq!(replies.len(), 11);
    for recorded in replies {
        let text = |key: &str| recorded[key].as_str().unwrap().to_owned();
        let request = GenerateRequest { stop: vec![text("ends_with")], ..greedy(Prompt::Text(text("prompt")), 2000) };
        assert_eq!(client.generate(request).await.unwrap().text, text("reply"));
    }

    let status = run(&["status", "--server", &server.address, "--json"]).json();
    let layers: Vec<_> = status["workers"].as_array().unwrap().iter().map(|worker| &worker["layers"]).collect();
    assert_eq!((&status["ready"], json!(layers)), (&json!(true), json!([[0, 2], [2, 4], [4, 6]])));
}

async fn rest_of(mut stream: ReplyStream) -> Result<Vec<u32>, Error> {
    let mut tokens = Vec::new();
    while let Some(piece) = stream.next().await? {
        tokens.extend(piece.tokens);
    }
    Ok(tokens)
}

/// Removes the worker that holds a layer.
async fn holder(client: &Client, workers: &mut Vec<Server>, layer: u32) -> Server {
    let status = client.status().await.unwrap();
    let found = status
        .workers
        .iter()
        .find(|worker| worker.layers.is_some_and(|layers| (layers.first..layers.end).contains(&layer)));
    workers.remove(workers.iter().position(|worker| worker.address == found.unwrap().address).unwrap())
}

#[tokio::test]
async fn a_stream_survives_a_worker_that_dies_or_hangs() {
    let server = Server::start(&["serve", "--stages", "2", "--heartbeat", "0.2", "--eviction-timeout", "2"]);
    let mut workers: Vec<_> = (0..5).map(|_| server.worker(&[])).collect();
    let client = server.ready().await;
    until("all have joined", async || client.status().await.unwrap().workers.len() == 5).await;
    let sampling = Sampling { top_p: Some(0.9), frequency_penalty: Some(0.05), seed: Some(3), ..Default::default() };
    let request = GenerateRequest { sampling: Some(sampling), max_tokens: Some(600), ..endless() };
    let undisturbed = client.generate(request.clone()).await.unwrap().tokens;

    for (layer, signal) in [(0, "KILL"), (5, "KILL"), (5, "STOP")] {
        let victim = holder(&client, &mut workers, layer).await;
        let mut stream = client.generate_stream(request.clone()).await.unwrap();
        let first = stream.next().await.unwrap().unwrap().tokens;
        victim.signal(signal);
        assert_eq!(
            client.status().await.map(|status| status.running + status.waiting).unwrap(),
            1,
            "it ended too soon"
        );
        assert_eq!([first, rest_of(stream).await.unwrap()].concat(), undisturbed);
    }
}

#[tokio::test]
async fn without_a_spare_a_stream_ends_as_unavailable_and_a_new_worker_restores_service() {
    let server = Server::start(&["serve", "--stages", "2", "--pipeline-timeout", "2"]);
    let (_stays, dies) = (server.worker(&[]), server.worker(&[]));
    let client = server.ready().await;
    let stream = client.generate_stream(endless()).await.unwrap();
    drop(dies);
    assert_eq!(rest_of(stream).await.unwrap_err().code(), Code::Unavailable);

    let _joins = server.worker(&["--listen", "0.0.0.0:0"]);
    assert_eq!(server.ready().await.generate(ask("Count to 5.")).await.unwrap().text, counting(5));
}

#[tokio::test]
async fn a_coordinator_tells_its_clients_when_it_stops_and_its_workers_join_the_next() {
    let mut server = Server::start(&["serve"]);
    let _worker = server.worker(&[]);
    let stream = server.ready().await.generate_stream(endless()).await.unwrap();
    server.signal("TERM");
    let error = rest_of(stream).await.unwrap_err();
    assert_eq!((error.code(), &*error.to_string()), (Code::Unavailable, "the server is stopping"));
    assert!(server.child.wait().unwrap().success());

    let next = Server::start(&["serve", "--listen", &server.address]);
    assert_eq!(next.ready().await.generate(ask("Count to 5.")).await.unwrap().text, counting(5));
}

#[tokio::test]
async fn a_model_too_large_for_one_worker_is_divided_by_memory() {
    let server = Server::start(&["serve", "--slots", "2"]);
    let client = server.client().await;
    let _small = server.worker(&["--memory", "8MB"]);
    until("it says what is missing", async || client.status().await.unwrap().detail.contains("the workers lack")).await;
    let _large = server.worker(&["--memory", "11MB"]);
    assert_eq!(client.generate(ask("Count to 5.")).await.unwrap().text, counting(5));
    let layers: Vec<_> = client.status().await.unwrap().workers.iter().map(|worker| worker.layers.unwrap()).collect();
    assert!(layers[0].end - layers[0].first < layers[1].end - layers[1].first, "{layers:?}");
}

fn channel(server: &Server) -> Channel {
    Endpoint::from_shared(format!("http://{}", server.address)).unwrap().connect_lazy()
}

#[tokio::test]
async fn a_worker_of_another_protocol_or_at_anothers_address_is_refused() {
    let server = Server::start(&["serve"]);
    let worker = server.worker(&[]);
    for (protocol, cause) in [(99, "protocol 99, and the coordinator 1"), (PROTOCOL, "another worker answers")] {
        let request = RegisterRequest { protocol, worker_id: "other".into(), address: worker.address.clone() };
        let status = CoordinatorServiceClient::new(channel(&server)).register(request).await.unwrap_err();
        assert_mentions(status.message(), &[cause]);
    }
}

#[tokio::test]
async fn health_follows_readiness_and_reflection_describes_the_api() {
    let server = Server::start(&["serve"]);
    let health = async |server, service: &str| {
        let request = HealthCheckRequest { service: service.into() };
        HealthClient::new(channel(server)).check(request).await.unwrap().into_inner().status()
    };
    assert_eq!(health(&server, "").await, ServingStatus::Serving);
    assert_eq!(health(&server, "skein.v1.InferenceService").await, ServingStatus::NotServing);
    let worker = server.worker(&[]);
    server.ready().await;
    assert_eq!(health(&server, "skein.v1.InferenceService").await, ServingStatus::Serving);
    assert_eq!(health(&worker, "").await, ServingStatus::Serving);

    let request = ServerReflectionRequest {
        message_request: Some(MessageRequest::ListServices(String::new())),
        ..Default::default()
    };
    let answers =
        ServerReflectionClient::new(channel(&server)).server_reflection_info(tokio_stream::once(request)).await;
    let listing = answers.unwrap().into_inner().message().await.unwrap();
    assert_mentions(&format!("{listing:?}"), &["skein.v1.InferenceService", "grpc.health.v1.Health"]);
}
