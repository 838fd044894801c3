//! A coordinator and workers, each in a process of its own.

use serde_json::{Value, json};
use skein_proto::cluster::coordinator_service_client::CoordinatorServiceClient;
use skein_proto::cluster::{OLDEST_PROTOCOL, PROTOCOL, RegisterRequest};
use skein_sdk::v1::GenerateRequest;
use skein_sdk::v1::generate_request::Prompt;
use skein_worker::{Device, WgpuPath};
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;

use crate::support::process::{Server, run};
use crate::support::{any_wgpu, ask, assert_mentions, counting, device, greedy, on_gpu, until};

on_every_backend!(three_worker_processes_give_every_recorded_reply);

async fn three_worker_processes_give_every_recorded_reply(device: Device) {
    check_replies([device.backend(); 3]).await
}

#[tokio::test]
async fn wgpu_and_cpu_workers_share_a_pipeline() {
    if any_wgpu().is_some() {
        check_replies(["cpu", "wgpu", "cpu"]).await
    }
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn gpu_cuda_wgpu_and_cpu_workers_share_a_pipeline() {
    device(on_gpu(WgpuPath::Portable));
    check_replies(["cuda", "wgpu", "cpu"]).await
}

async fn check_replies(backends: [&str; 3]) {
    let server = Server::start(&["serve", "--stages", "3"]);
    let _workers = backends.map(|backend| server.worker(&["--backend", backend, "--memory", "4GiB"]));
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
    assert!(backends.iter().all(|&name| status["workers"].as_array().unwrap().iter().any(|it| it["backend"] == name)));
    let mut layers: Vec<[u32; 2]> = serde_json::from_value(json!(layers)).unwrap();
    layers.sort();
    assert_eq!(
        (&status["ready"], layers.into_iter().flat_map(|[first, end]| first..end).collect()),
        (&json!(true), vec![0, 1, 2, 3, 4, 5])
    );
}

#[tokio::test]
async fn a_model_too_large_for_one_worker_is_divided_by_memory() {
    let server = Server::start(&["serve", "--slots", "2"]);
    let client = server.client().await;
    let _small = server.worker(&["--memory", "7MB"]);
    until("it says what is missing", async || client.status().await.unwrap().detail.contains("the workers lack")).await;
    let _large = server.worker(&["--memory", "11MB"]);
    assert_eq!(client.generate(ask("Count to 5.")).await.unwrap().text, counting(5));
    let layers: Vec<_> = client.status().await.unwrap().workers.iter().map(|worker| worker.layers.unwrap()).collect();
    assert!(layers[0].end - layers[0].first < layers[1].end - layers[1].first, "{layers:?}");
}

#[tokio::test]
async fn a_slower_worker_gets_fewer_layers_and_plan_says_so_too() {
    let server = Server::start(&["serve", "--stages", "2", "--model", "random:0.1b,layers=20"]);
    let _workers = ["layer=0.004", "layer=0.016"].map(|times| server.worker(&["--simulate", times]));
    let status = server.ready().await.status().await.unwrap();
    let slow = status.workers.iter().find(|worker| worker.device.contains("16ms")).unwrap().layers.unwrap();
    assert!((4..=6).contains(&(slow.end - slow.first)), "{slow:?} of 20 layers and a head that weighs 7");

    let layers =
        |args: &[&str]| run(&[args, &["--json"]].concat()).json()["pipelines"][0]["stages"][0]["layers"].clone();
    assert_eq!(layers(&["plan", "--server", &server.address]), layers(&["status", "--server", &server.address]));
    assert_eq!(layers(&["plan", "--model", "random:7.2b", "--gpus", "2x24GiB,8GiB"]), json!([0, 32]));
    assert_mentions(run(&["plan", "--model", "random:13.3b", "--gpus", "2x8GiB"]).error(), &["lack"]);
}

#[tokio::test]
async fn a_restart_moves_no_weights_unless_the_cache_is_damaged() {
    let (server, folder) = (Server::start(&["serve"]), tempfile::tempdir().unwrap());
    let client = server.client().await;
    let fetched = async |cache: &str| {
        let before = client.status().await.unwrap().totals.unwrap().weight_bytes;
        let _worker = server.worker(&["--weight-cache", cache]);
        assert_eq!(client.generate(ask("Count to 5.")).await.unwrap().text, counting(5));
        client.status().await.unwrap().totals.unwrap().weight_bytes - before
    };
    let cache = folder.path().to_str().unwrap();
    assert!(fetched(cache).await > 6_000_000);
    assert_eq!(fetched(cache).await, 0);

    let piece = std::fs::read_dir(folder.path().join("weights-v1")).unwrap().next().unwrap().unwrap().path();
    let mut bytes = std::fs::read(&piece).unwrap();
    bytes[5] ^= 1;
    std::fs::write(&piece, &bytes).unwrap();
    assert_eq!(fetched(cache).await, bytes.len() as u64);
    assert!(fetched(piece.to_str().unwrap()).await > 6_000_000, "a cache that cannot be written is no obstacle");
}

#[tokio::test]
async fn slow_loads_overlap_and_are_live_but_not_ready() {
    let server = Server::start(&[
        "serve",
        "--stages",
        "2",
        "--heartbeat",
        "0.1",
        "--eviction-timeout",
        "1.5",
        "--step-timeout",
        "1.5",
    ]);
    let workers = [(); 2].map(|()| server.worker(&["--simulate", "load=3"]));
    let client = server.client().await;
    until("it loads", async || client.status().await.unwrap().detail == "loading the model").await;
    for live in workers.iter().chain([&server]) {
        let health = HealthClient::new(channel(live)).check(HealthCheckRequest::default()).await.unwrap();
        assert_eq!(health.into_inner().status(), ServingStatus::Serving);
    }
    let mut shares = Vec::new();
    until("it is ready", async || client.status().await.map(|status| *shares.push_mut(status.loaded) == 1.).unwrap())
        .await;
    assert!(3 * shares.iter().filter(|&&share| share == 0.5).count() < shares.len(), "one load waited for the other");
    assert_eq!(client.status().await.unwrap().totals.unwrap().plans, 1);
}

#[tokio::test]
async fn workers_are_known_by_what_answers_and_share_their_memory() {
    let server = Server::start(&["serve"]);
    let first = server.worker(&[]);
    let known = server.ready().await.status().await.unwrap().workers.remove(0);
    let anywhere = first.address.replace("127.0.0.1", "0.0.0.0");
    drop(first);
    let _second = server.worker(&["--listen", &anywhere, "--insecure"]);
    let client = server.client().await;
    assert_eq!(client.generate(ask("Count to 5.")).await.unwrap().text, counting(5));
    let workers = client.status().await.unwrap().workers;
    assert!(workers.len() == 1 && workers[0].address == known.address && workers[0].id != known.id);

    let shared = Server::start(&["serve", "--workers", "4", "--simulate", "layer=0"]);
    let offers = shared.ready().await.status().await.unwrap().workers;
    assert_eq!(offers.iter().map(|worker| worker.memory_bytes).sum::<u64>(), 1 << 40);
}

fn channel(server: &Server) -> Channel {
    Endpoint::from_shared(format!("http://{}", server.address)).unwrap().connect_lazy()
}

#[tokio::test]
async fn a_worker_of_too_old_a_protocol_or_at_anothers_address_is_refused() {
    let server = Server::start(&["serve"]);
    let worker = server.worker(&[]);
    let both = format!("protocol 4, and the coordinator needs {OLDEST_PROTOCOL}");
    for (protocol, cause) in
        [(4, &*both), (PROTOCOL, "another worker answers"), (PROTOCOL + 1, "another worker answers")]
    {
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
