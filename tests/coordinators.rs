//! Several coordinators in one pool.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use futures_util::future::join_all;
use serde_json::Value;
use skein_model::Weights;
use skein_proto::cluster::worker_service_client::WorkerServiceClient;
use skein_proto::cluster::{AssignRequest, Term};
use skein_proto::transport::{Keepalive, Link};
use skein_sdk::v1::generate_request::Constraint;
use skein_sdk::v1::{
    EmbedInput, EmbedRequest, GenerateRequest, GenerateResponse, LoadModelRequest, ScoreRequest, embed_input,
    score_request,
};
use skein_sdk::{Client, Code, Options};

use crate::models::{alone, loading, probe};
use crate::support::coordinators::Coordinators;
use crate::support::http::{get, metric};
use crate::support::models::{fine_tune, path, tiny};
use crate::support::pool::{Reading, seeded};
use crate::support::process::{Server, run};
use crate::support::replies::uncached;
use crate::support::states::{self, create};
use crate::support::{ask, assert_mentions, counting, endless, until};

const QUICK: &[&str] = &["--heartbeat", "0.2", "--eviction-timeout", "1.5"];

/// It neither repeats a call nor resumes a stream, as a plain HTTP client does not.
async fn plain_client(server: &Server) -> Client {
    Client::connect_with(&server.address, Options::default().retries(0)).await.unwrap()
}

/// Requests that last long enough to be disturbed, each with what it must give.
async fn long_requests(client: &Client) -> Vec<(GenerateRequest, GenerateResponse)> {
    let state = create(client, "", "It was a truth").await;
    let requests = [
        GenerateRequest { top_logprobs: Some(2), stop: vec!["ee never".into()], ..seeded(1, 400) },
        GenerateRequest { constraint: Some(Constraint::Regex("([a-z]{3} ){100}".into())), ..seeded(2, 500) },
        GenerateRequest { state, ..seeded(3, 400) },
    ];
    join_all(requests.map(async |request| (request.clone(), uncached(client.generate(request).await.unwrap())))).await
}

#[tokio::test]
async fn every_kind_of_call_gives_the_same_through_a_follower() {
    let store = tempfile::tempdir().unwrap();
    let pool = Coordinators::on_folder(&store, 2, 1, &[]).await;
    let leader = pool.until_whole().await;
    let mut answers = Vec::new();
    for (index, server) in pool.servers.iter().enumerate() {
        let client = plain_client(server).await;
        let state = create(&client, "", "It was a truth").await;
        let input = Some(score_request::Input::Text(" that".into()));
        let scores = client
            .score(ScoreRequest { input, state: state.clone(), top_logprobs: Some(2), ..Default::default() })
            .await;
        let inputs = vec![EmbedInput { input: Some(embed_input::Input::Text("geese".into())) }];
        let vectors = client.embed(EmbedRequest { inputs, ..Default::default() }).await.unwrap();
        let reply = uncached(client.generate(states::probe(&state, " that")).await.unwrap());
        answers.push((scores.unwrap(), vectors, reply, client.plan().await.unwrap()));
        assert_eq!(metric(server, "coordinator_leads"), f64::from(index == leader));
    }
    assert_eq!(answers[0], answers[1]);
    let status = run(&["status", "--server", &pool.addresses()]).stdout;
    assert_mentions(&status, &[&format!("{} leads, in epoch 1", pool.servers[leader].address), "follows"]);
}

#[tokio::test]
async fn streams_through_a_follower_outlive_the_leader_and_no_weights_move() {
    let store = tempfile::tempdir().unwrap();
    let mut pool = Coordinators::on_folder(&store, 3, 2, &[QUICK, &["--stages", "2"]].concat()).await;
    let requests = long_requests(&pool.client).await;
    for signal in ["KILL", "STOP"] {
        let leader = pool.until_whole().await;
        let client = plain_client(&pool.servers[(leader + 1) % 3]).await;
        // A frozen leader's own streams go on too, once it wakes.
        let own = plain_client(&pool.servers[leader]).await;
        let own = Reading::start(&own, requests[0].0.clone(), 1).await;
        let streams = join_all(requests.iter().map(|(request, _)| Reading::start(&client, request.clone(), 1))).await;
        pool.servers[leader].signal(signal);
        for (stream, (_, expected)) in streams.into_iter().zip(&requests) {
            assert_eq!(uncached(stream.finish().await.unwrap()), *expected);
        }
        until("another leads", async || client.status().await.unwrap().ready).await;
        let status = client.status().await.unwrap();
        assert!(
            status.coordinators[0].address != pool.servers[leader].address && status.totals.unwrap().weight_bytes == 0
        );
        if signal == "KILL" {
            pool.restart(leader).await;
        } else {
            pool.servers[leader].signal("CONT");
            assert_eq!(uncached(own.finish().await.unwrap()), requests[0].1);
        }
    }
    pool.until_whole().await;
    let epoch = pool.client.status().await.unwrap().epoch;

    // No worker takes an assignment of an earlier epoch.
    let record = std::fs::read(store.path().join(format!("pools-v1/geese/epochs/{epoch:020}.json"))).unwrap();
    let id = serde_json::from_slice::<serde_json::Value>(&record).unwrap()["pool"].as_u64().unwrap();
    let request = AssignRequest {
        term: Some(Term { pool: id, epoch: epoch - 1 }),
        shape: Some((*tiny().shape()).into()),
        end_layer: tiny().shape().layers as u32,
        slots: 1,
        ..Default::default()
    };
    let mut worker =
        WorkerServiceClient::new(Link::default().connect_lazy(&pool.workers[0].address, Keepalive::BRISK).unwrap());
    assert_mentions(
        worker.assign(request).await.unwrap_err().message(),
        &[&format!("obeys the leader of epoch {epoch}")],
    );
}

#[tokio::test]
async fn a_leader_that_is_stopped_hands_over_and_refuses_nothing_until_its_port_closes() {
    let store = tempfile::tempdir().unwrap();
    let mut pool = Coordinators::on_folder(&store, 2, 1, &[]).await;
    let requests = long_requests(&pool.client).await;
    let leader = pool.until_whole().await;
    let client = plain_client(&pool.servers[leader]).await;
    let streams = join_all(requests.iter().map(|(request, _)| Reading::start(&client, request.clone(), 1))).await;
    pool.servers[leader].signal("TERM");
    let refusal = loop {
        match client.generate(ask("Count to 2.")).await {
            Ok(reply) => assert_eq!(reply.text, counting(2)),
            Err(error) => break error,
        }
    };
    assert_mentions(&refusal.to_string(), &["lost the connection"]);
    for (stream, (_, expected)) in streams.into_iter().zip(&requests) {
        assert_eq!(uncached(stream.finish().await.unwrap()), *expected);
    }
    assert!(pool.servers[leader].exit().await);
    assert_eq!(pool.client.status().await.unwrap().epoch, 2);
}

#[tokio::test]
async fn the_sdk_and_the_command_line_resume_through_another_coordinator_or_the_same_one() {
    let store = tempfile::tempdir().unwrap();
    let mut pool = Coordinators::on_folder(&store, 2, 1, &[]).await;
    let requests = long_requests(&pool.client).await;
    let streams = join_all(requests.iter().map(|(request, _)| Reading::start(&pool.client, request.clone(), 1))).await;
    pool.servers.iter().for_each(|server| server.signal("KILL"));
    let finish = join_all(streams.into_iter().map(Reading::finish));
    let (replies, ()) = tokio::join!(finish, pool.restart(0));
    for (reply, (_, expected)) in replies.into_iter().zip(&requests) {
        assert_eq!(uncached(reply.unwrap()), *expected);
    }

    pool.restart(1).await;
    pool.until_whole().await;
    let (addresses, before) = (pool.addresses(), metric(&pool.servers[0], "generated_tokens_total"));
    let chat = std::thread::spawn(move || run(&["chat", "Count to 99.", "--temperature", "0", "--server", &addresses]));
    until("it has begun", async || metric(&pool.servers[0], "generated_tokens_total") > before).await;
    pool.servers[0].signal("KILL");
    assert_eq!(chat.join().unwrap().stdout.trim_end(), counting(99));
}

#[tokio::test]
async fn models_and_limits_are_the_whole_pools() {
    let (store, files) = (tempfile::tempdir().unwrap(), [fine_tune(1), fine_tune(2)]);
    let mut pool = Coordinators::on_folder(&store, 2, 1, &["--slots", "1", "--max-queued-requests", "1"]).await;
    let leader = pool.until_whole().await;
    let (first, second) = (plain_client(&pool.servers[leader]).await, plain_client(&pool.servers[1 - leader]).await);
    let running = Reading::start(&first, endless(), 1).await;
    let waiting = first.generate_stream(endless()).await.unwrap();
    assert_eq!(second.generate_stream(ask("Hi")).await.unwrap_err().code(), Code::ResourceExhausted);
    drop((running, waiting));

    second.load_model(loading("a", path(&files[0]))).await.unwrap();
    let mut old = Reading::start(&second, GenerateRequest { max_tokens: Some(65_536), ..probe("a", 0) }, 1).await;
    first.load_model(loading("a", path(&files[1]))).await.unwrap();
    let expected = alone(path(&files[1]), 1).await.remove(0);
    assert_eq!(uncached(second.generate(probe("a", 0)).await.unwrap()), expected);
    // The old weights stay for as long as a follower's call uses them.
    old.read_to(metric(&pool.servers[1 - leader], "generated_tokens_total") as usize + 20).await.unwrap();
    drop(old);
    until("they have gone", async || second.status().await.unwrap().models.len() == 2).await;

    for index in [leader, 1 - leader] {
        pool.servers[index].signal("KILL");
        pool.restart(index).await;
        pool.until_whole().await;
        assert_eq!(uncached(pool.client.generate(probe("a", 0)).await.unwrap()), expected);
    }
}

/// Coordinators of two releases serve one pool only if they give a model the same id. So these can never change.
#[tokio::test]
async fn a_models_id_is_the_same_in_every_release() {
    let store = tempfile::tempdir().unwrap();
    let pool = Coordinators::on_folder(&store, 1, 1, &[]).await;
    let chat_template = "tests/fixtures/templates/plain.jinja".into();
    let models = [
        loading("plain", "tests/fixtures/shapes/v7.pth"),
        LoadModelRequest { chat_template, ..loading("templated", "tiny") },
        LoadModelRequest { base: "plain".into(), ..loading("adapter", "tests/fixtures/formats/v7-nora") },
    ];
    for model in models {
        pool.client.load_model(model).await.unwrap();
    }
    let lists = fs::read_dir(store.path().join("models-v1/pool-geese")).unwrap();
    let newest = lists.map(|list| list.unwrap().path()).max().unwrap();
    let list: Value = serde_json::from_slice(&fs::read(newest).unwrap()).unwrap();
    let ids = list["loaded"].as_array().unwrap().iter().map(|model| model["id"].as_u64().unwrap());
    assert_eq!(Vec::from_iter(ids), [8570010116199839979, 1061871886083986109, 4942742485481785115]);
}

#[tokio::test]
async fn a_model_whose_file_has_gone_is_unavailable_until_it_is_replaced() {
    let (store, gone, next) = (tempfile::tempdir().unwrap(), fine_tune(1), fine_tune(2));
    let mut pool = Coordinators::on_folder(&store, 2, 1, &[]).await;
    let leader = pool.until_whole().await;
    pool.client.load_model(loading("a", path(&gone))).await.unwrap();
    drop(gone);
    pool.servers[1 - leader].signal("KILL");
    pool.restart(1 - leader).await;
    let (old, new) = (plain_client(&pool.servers[leader]).await, plain_client(&pool.servers[1 - leader]).await);
    until("it follows", async || old.status().await.unwrap().coordinators.len() == 2).await;
    old.load_model(loading("b", path(&next))).await.unwrap();

    // The coordinator that lacks the file takes the lead, and its follower must not take the name for unknown.
    pool.servers[leader].signal("STOP");
    until("it leads", async || metric(&pool.servers[1 - leader], "coordinator_leads") == 1.).await;
    pool.servers[leader].signal("CONT");
    until("the follower has the leader's table", async || old.models().await.is_ok_and(|models| models.len() == 2))
        .await;
    assert_eq!(old.generate(probe("a", 0)).await.unwrap_err().code(), Code::Unavailable);
    new.load_model(loading("a", path(&next))).await.unwrap();
    old.generate(probe("a", 0)).await.unwrap();
}

#[tokio::test]
async fn a_coordinator_that_disagrees_says_so_and_stays_out() {
    let (store, file) = (tempfile::tempdir().unwrap(), fine_tune(1));
    let pool = Coordinators::on_folder(&store, 1, 1, &[]).await;
    let model = format!("tiny={}", path(&file));
    for (flags, cause) in
        [(["--model", &*model], "the model \"tiny\""), (["--state-quota-bytes", "5"], "its --state-quota-bytes is 5")]
    {
        let other = pool.another(&flags);
        let client = plain_client(&other).await;
        until("it says why", async || client.status().await.unwrap().detail.contains(cause)).await;
        assert_mentions(&client.generate(ask("Hi")).await.unwrap_err().to_string(), &["stays out"]);
        assert_eq!(get(&other.address, "/readyz").0, 503);

        let mut kept_alive = TcpStream::connect(&other.address).unwrap();
        write!(kept_alive, "POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: 0\r\n\r\n").unwrap();
        let head = BufReader::new(kept_alive).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        assert_mentions(&String::from_iter(head), &["503", "connection: close"]);
    }
    assert_eq!(pool.client.status().await.unwrap().epoch, 1);

    let cases: [(&[&str], &str); 4] = [
        (&["--pool", "p"], "--state-store"),
        (&["--pool", "../p", "--state-store", "unused"], "letters"),
        (&["--pool", "p", "--state-store", "unused", "--workers", "1"], "skein worker"),
        (&["--pool", "p", "--state-store", "unused", "--advertise", "no address"], "--advertise"),
    ];
    for (flags, cause) in cases {
        assert_mentions(run(&[&["serve", "--listen", "127.0.0.1:0"], flags].concat()).error(), &[cause]);
    }
}
