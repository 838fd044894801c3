//! Several models in one pool, which are loaded, replaced and unloaded while it serves.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use futures_util::future::join_all;
use skein_proto::v1::{GenerateStreamRequest, inference_service_client::InferenceServiceClient};
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{GenerateRequest, GenerateResponse, LoadModelRequest, TokenIds};
use skein_sdk::{Client, Code, Options};
use tokio::task::JoinSet;
use tonic::transport::Endpoint;

use crate::support::http::{get, metric};
use crate::support::models::{file_with, fine_tune, path};
use crate::support::pool::{Pool, Reading};
use crate::support::process::{Server, run, serve};
use crate::support::replies::uncached;
use crate::support::states::COLD;
use crate::support::{assert_mentions, endless, greedy, until};

const V6: &str = "tests/fixtures/shapes/v6.pth";

/// Long enough for the prefix cache. Its logprobs show the least difference in the weights.
pub(crate) fn probe(model: &str, number: u32) -> GenerateRequest {
    let prompt = Prompt::Tokens(TokenIds { ids: (40..80).chain([number]).collect() });
    GenerateRequest { model: model.into(), top_logprobs: Some(1), ignore_end_of_text: true, ..greedy(prompt, 12) }
}

pub(crate) fn loading(name: &str, source: &str) -> LoadModelRequest {
    LoadModelRequest { name: name.into(), source: source.into(), ..Default::default() }
}

/// What a server that has no other model answers to the first probes.
pub(crate) async fn alone(source: &str, probes: u32) -> Vec<GenerateResponse> {
    let (_server, client) = serve(&[COLD, &["--model", source]].concat()).await;
    join_all((0..probes).map(async |number| client.generate(probe("", number)).await.unwrap())).await
}

async fn names(client: &Client) -> Vec<String> {
    client.models().await.unwrap().into_iter().map(|model| model.name).collect()
}

#[tokio::test]
async fn models_that_share_two_stages_each_give_what_they_give_alone() {
    let (first, second, cache) = (fine_tune(1), fine_tune(2), tempfile::tempdir().unwrap());
    let models = [("a", path(&first)), ("b", path(&second)), ("old", V6)];
    let flags: Vec<_> = models.iter().map(|(name, source)| format!("--model={name}={source}")).collect();
    let flags: Vec<_> = flags.iter().map(String::as_str).chain(["--stages", "2"]).collect();
    let pool = Pool::start(2, &flags, &["--weight-cache", cache.path().to_str().unwrap()]).await;
    pool.serving(3).await;

    let expected = join_all(models.map(|(_, source)| alone(source, 6))).await;
    assert_ne!(expected[0][0].logprobs, expected[1][0].logprobs);
    for _round in 0..2 {
        let replies =
            join_all((0..18).map(|index| pool.client.generate(probe(models[index % 3].0, index as u32 / 3)))).await;
        for (index, reply) in replies.into_iter().enumerate() {
            assert_eq!(uncached(reply.unwrap()), expected[index % 3][index / 3]);
        }
    }
    assert_eq!(uncached(pool.client.generate(probe("", 0)).await.unwrap()), expected[0][0]);
    let unknown = pool.client.generate(probe("c", 0)).await.unwrap_err();
    assert_eq!(unknown.code(), Code::NotFound);
    assert_mentions(&unknown.to_string(), &["\"c\"", "\"old\""]);
    assert_eq!(metric(&pool.server, "model_serving{model=\"old\"}"), 1.);
}

#[tokio::test]
async fn a_busy_model_does_not_starve_another_on_its_device() {
    let (_server, client) = serve(&["--workers", "1", "--model", "tiny", "--model", &format!("old={V6}")]).await;
    until("both serve", async || client.status().await.unwrap().models.iter().all(|model| model.state == "serving"))
        .await;
    let _streams = join_all((0..4).map(|_| Reading::start(&client, endless(), 1))).await;
    client.generate(probe("old", 0)).await.unwrap();
    assert_eq!(client.status().await.unwrap().models[0].running, 4);
}

/// Swaps `a` between two fine-tunes under load, and gives the pool.
async fn swap_under_load(swaps: usize, worker: &[&str]) -> Pool {
    let files = [fine_tune(1), fine_tune(2)];
    let expected = Arc::new(join_all(files.iter().map(|file| alone(path(file), 1))).await.concat());
    let model = format!("a={}", path(&files[0]));
    let pool = Pool::start(2, &["--model", &model, "--stages", "2", "--slots", "8"], worker).await;
    let client = Client::connect_with(&pool.server.address, Options::default().retries(0)).await.unwrap();
    let (is_over, replies) = (Arc::new(AtomicBool::new(false)), Arc::new([0, 0].map(AtomicUsize::new)));
    let mut callers = JoinSet::new();
    for _ in 0..4 {
        let (client, expected, is_over, replies) = (client.clone(), expected.clone(), is_over.clone(), replies.clone());
        callers.spawn(async move {
            while !is_over.load(SeqCst) {
                let reply = uncached(Reading::start(&client, probe("a", 0), 0).await.finish().await.unwrap());
                replies[expected.iter().position(|whole| *whole == reply).expect("a reply mixes two weights")]
                    .fetch_add(1, SeqCst);
            }
        });
    }
    for swap in 1..=swaps {
        let loaded = client.load_model(loading("a", path(&files[swap % 2]))).await.unwrap();
        assert_eq!(loaded.fingerprint, expected[swap % 2].fingerprint);
        assert_eq!(uncached(client.generate(probe("a", 0)).await.unwrap()), expected[swap % 2]);
        let before = replies[swap % 2].load(SeqCst);
        until("the callers get the new weights", async || {
            assert!(callers.try_join_next().is_none(), "a request failed");
            replies[swap % 2].load(SeqCst) > before
        })
        .await;
        pool.until("the old weights have gone", |status| status.models.len() == 1).await;
    }
    is_over.store(true, SeqCst);
    callers.join_all().await;
    assert_eq!(pool.totals().await.failovers, 0);
    pool
}

#[tokio::test(flavor = "multi_thread")]
async fn a_swap_under_load_fails_no_request_and_mixes_no_weights() {
    let pool = swap_under_load(6, &[]).await;
    // Each stage has a thread for as long as it has its weights.
    let stages = |worker: &Server| {
        let threads = std::fs::read_dir(format!("/proc/{}/task", worker.child.id())).unwrap();
        threads
            .filter(|thread| {
                std::fs::read(thread.as_ref().unwrap().path().join("comm")).is_ok_and(|name| name == b"device\n")
            })
            .count()
    };
    until("the old weights are freed", async || pool.workers.iter().map(stages).sum::<usize>() <= 2).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn when_both_weights_do_not_fit_requests_wait_and_a_model_that_does_not_fit_disturbs_nothing() {
    let file = fine_tune(1);
    let roomy = Pool::start(2, &["--model", path(&file), "--stages", "2", "--slots", "8"], &[]).await;
    let needed =
        roomy.client.status().await.unwrap().pipelines[0].stages.iter().map(|stage| stage.bytes).max().unwrap();
    let pool = swap_under_load(3, &["--memory", &(needed + needed / 8).to_string()]).await;

    let before = (pool.totals().await, pool.client.generate(probe("a", 0)).await.unwrap());
    let refusal = pool.client.load_model(loading("b", path(&file))).await.unwrap_err();
    assert_eq!(refusal.code(), Code::FailedPrecondition);
    assert_mentions(&refusal.to_string(), &["does not fit", "bytes"]);
    let after = pool.totals().await;
    assert_eq!(
        (after.plans, after.weight_bytes, names(&pool.client).await),
        (before.0.plans, before.0.weight_bytes, vec!["a".into()])
    );
    assert_eq!(pool.client.generate(probe("a", 0)).await.unwrap().logprobs, before.1.logprobs);
}

#[tokio::test]
async fn a_client_that_stops_reading_does_not_keep_old_weights() {
    let (server, client) = serve(&["--workers", "1", "--reader-buffer-bytes", "64", "--reader-timeout", "1"]).await;
    let narrow = Endpoint::from_shared(format!("http://{}", server.address)).unwrap().initial_stream_window_size(64);
    let mut sleeper = InferenceServiceClient::new(narrow.connect().await.unwrap());
    let request = GenerateStreamRequest { request: Some(endless()), ..Default::default() };
    let _unread = sleeper.generate_stream(request).await.unwrap();
    client.load_model(loading("tiny", V6)).await.unwrap();
    until("the old weights have gone", async || client.status().await.unwrap().models.len() == 1).await;
}

#[tokio::test]
async fn a_load_that_fails_leaves_the_old_model_serving() {
    let (_server, client) = serve(&["--workers", "1"]).await;
    let before = client.generate(probe("tiny", 0)).await.unwrap();
    let garbage = file_with(b"no model at all");
    let cases = [
        (loading("tiny", path(&garbage)), "neither"),
        (LoadModelRequest { quant: "fp8".into(), ..loading("tiny", V6) }, "use --quant int8"),
        (LoadModelRequest { quant: "int3".into(), ..loading("tiny", V6) }, "one of none, int8"),
        (LoadModelRequest { stages: Some(2), ..loading("tiny", V6) }, "1 of 2 have joined"),
        (LoadModelRequest { slots: Some(0), ..loading("tiny", V6) }, "one slot"),
        (loading("a b", V6), "name"),
        (loading("b", ""), "no source"),
    ];
    for (request, cause) in cases {
        assert_mentions(&client.load_model(request).await.unwrap_err().to_string(), &[cause]);
        assert_eq!(uncached(client.generate(probe("tiny", 0)).await.unwrap()), before);
    }
    assert_mentions(&client.unload_model("tiny").await.unwrap_err().to_string(), &["last model"]);
    assert_eq!(client.status().await.unwrap().models.len(), 1);
}

#[tokio::test]
async fn the_command_line_loads_and_unloads_and_a_restart_serves_the_same() {
    let store = tempfile::tempdir().unwrap();
    let flags = ["--workers", "1", "--admin-key", "admin", "--state-store", store.path().to_str().unwrap()];
    let (server, client) = serve(&flags).await;
    let skein = |args: &[&str]| run(&[args, &["--json", "--server", &server.address]].concat());
    assert_mentions(skein(&["model", "load", "old", V6]).error(), &["--admin-key"]);
    let loaded = skein(&["model", "load", "old", V6, "--top-p", "0.9", "--admin-key", "admin"]).json();
    assert_eq!(skein(&["model", "list"]).json()["models"][1], loaded);
    assert_eq!(
        skein(&["generate", "--tokens", "1,2", "--max-tokens", "2", "--model", "old"]).json()["fingerprint"],
        loaded["fingerprint"]
    );
    assert_mentions(&get(&server.address, "/v1/models").1, &["\"tiny\"", "\"old\""]);

    // A request that is running when its model is unloaded finishes.
    let mut stream = Reading::start(&client, endless(), 1).await;
    skein(&["model", "unload", "tiny", "--admin-key", "admin"]).json();
    assert_mentions(skein(&["generate", "Hi", "--model", "tiny"]).error(), &["no model \"tiny\""]);
    stream.read_to(client.status().await.unwrap().totals.unwrap().generated_tokens as usize + 20).await.unwrap();

    drop(server);
    let (_server, client) = serve(&flags).await;
    let model = client.model().await.unwrap();
    assert_eq!((names(&client).await, model.default_sampling.unwrap().top_p), (vec!["old".into()], Some(0.9)));
    let (_other, client) = serve(&[&flags[..], &["--model", "other=tiny"]].concat()).await;
    assert_eq!(names(&client).await, ["other"]);
}

#[tokio::test]
async fn the_settings_file_gives_each_model_its_own_settings() {
    let settings = format!(
        "slots = 5\n[[models]]\nsource = 'tiny'\n[[models]]\nname = 'old'\nsource = '{V6}'\nslots = 3\ncache-slots = 0\ntemperature = 0.5\n"
    );
    let file = file_with(settings.as_bytes());
    let (_server, client) = serve(&["--workers", "1", "--config", path(&file)]).await;
    let pipelines = client.status().await.unwrap().pipelines;
    let mut slots: Vec<_> = pipelines.iter().map(|pipeline| (&*pipeline.model, pipeline.slots)).collect();
    slots.sort_unstable();
    assert_eq!(slots, [("old", 3), ("tiny", 5)]);
    assert_eq!(client.with_model("old").model().await.unwrap().default_sampling.unwrap().temperature, Some(0.5));

    let misspelt = file_with(b"[[models]]\nsource = 'tiny'\nslot = 3\n");
    assert_mentions(run(&["serve", "--config", path(&misspelt)]).error(), &["\"slot\"", "[[models]]"]);
    assert_mentions(
        run(&["serve", "--listen", "127.0.0.1:0", "--model", "tiny", "--model", "tiny"]).error(),
        &["two models"],
    );
    let plan =
        run(&["plan", "--json", "--gpus", "2x24GiB", "--model", "a=random:7.2b", "--model", "b=random:7.2b"]).json();
    let placed: Vec<_> = (0..2).map(|index| &plan["pipelines"][index]).collect();
    assert!(
        placed[0]["model"] != placed[1]["model"]
            && placed[0]["stages"][0]["worker"] != placed[1]["stages"][0]["worker"]
    );
}
