//! Adapters that requests choose by name, and that are loaded, replaced and unloaded while their base serves.

mod engines;

use futures_util::future::join_all;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use skein_model::reference::relative_error;
use skein_model::sampling::mix;
use skein_model::{Adapter, Checkpoint, Lora, Shape, Weights};
use skein_sdk::v1::{
    CreateStateRequest, GenerateRequest, GenerateResponse, GetStatusResponse, LoadModelRequest, ScoreRequest, TokenIds,
    score_request,
};
use skein_sdk::{Client, Code};
use skein_worker::Device;
use tempfile::NamedTempFile;

use crate::engines::tolerance;
use crate::models::{loading, probe};
use crate::support::coordinators::Coordinators;
use crate::support::http::{get, http};
use crate::support::models::{file_with, fine_tune, path, tiny};
use crate::support::pool::{Pool, Reading, seeded};
use crate::support::process::{Server, run, serve};
use crate::support::replies::uncached;
use crate::support::states::{self, COLD, creation, named};
use crate::support::{assert_mentions, device_flags, external, until};

on_every_backend!(two_models_and_three_adapters_in_two_stages_score_as_on_the_cpu + wgpu);

const V6: &str = "tests/fixtures/shapes/v6.pth";
const V7: &str = "tests/fixtures/shapes/v7.pth";
const NORA: &str = "tests/fixtures/formats/v7-nora";
/// What a LoRA that stores none is given.
const ALPHA: f32 = 32.;

/// A LoRA in RWKV-PEFT's layout, on every matrix whose name has that `part`.
fn lora(shape: &Shape, seed: u32, rank: usize, part: &str) -> NamedTempFile {
    let targets = Adapter::targets(shape, 0..shape.layers).into_iter().filter(|(name, _)| name.contains(part));
    lora_on(targets.collect(), seed, rank)
}

fn lora_on(matrices: Vec<(String, [usize; 2])>, seed: u32, rank: usize) -> NamedTempFile {
    let mut tensors = Vec::new();
    for (name, [outputs, inputs]) in matrices {
        let down = ("lora_A", vec![rank, inputs], (inputs as f32).sqrt().recip());
        let up = ("lora_B", vec![outputs, rank], 0.4 * (rank as f32).sqrt() / ALPHA);
        for (factor, axes, size) in [down, up] {
            let key = mix(mix(seed) ^ tensors.len() as u32);
            let value = |index: usize| size * (mix(key ^ index as u32) as i32 as f32 / i32::MAX as f32);
            let values: Vec<f32> = (0..axes[0] * axes[1]).map(value).collect();
            tensors.push((name.replace("weight", factor), axes, values));
        }
    }
    let views = tensors.iter().map(|(name, axes, values)| {
        (name, TensorView::new(Dtype::F32, axes.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    file_with(&safetensors::serialize(views, None).unwrap())
}

fn tiny_lora(seed: u32) -> NamedTempFile {
    lora(tiny().shape(), seed, 8, "")
}

fn on(base: &str, name: &str, source: &str) -> LoadModelRequest {
    LoadModelRequest { base: base.into(), ..loading(name, source) }
}

/// What a server of one stage, with no cache and at most this adapter, answers to each of the first probes in turn.
async fn alone(base: &str, adapter: Option<&str>, probes: u32) -> Vec<GenerateResponse> {
    let (_server, client) = serve(&[COLD, &["--model", &format!("base={base}")]].concat()).await;
    if let Some(source) = adapter {
        client.load_model(on("base", "own", source)).await.unwrap();
    }
    let mut replies = Vec::new();
    for number in 0..probes {
        replies.push(client.generate(probe(adapter.map_or("base", |_| "own"), number)).await.unwrap());
    }
    replies
}

async fn names(client: &Client) -> Vec<String> {
    client.models().await.unwrap().into_iter().map(|model| model.name).collect()
}

async fn answer(client: &Client, model: &str) -> GenerateResponse {
    uncached(client.generate(probe(model, 0)).await.unwrap())
}

#[tokio::test]
async fn two_models_and_three_adapters_in_two_stages_each_give_what_they_give_alone() {
    let peft = "tests/fixtures/formats/v7-lora-peft";
    let on_old = lora(Checkpoint::open(V6).unwrap().shape(), 1, 5, "");
    let flags = [format!("--model=new={V7}"), format!("--model=old={V6}"), format!("--adapter=nora={NORA}")];
    let flags: Vec<_> = flags.iter().map(String::as_str).chain(["--stages", "2"]).collect();
    let pool = Pool::start(2, &flags, &[]).await;
    pool.serving(2).await;
    pool.client.load_model(on("new", "peft", peft)).await.unwrap();
    let address = &pool.server.address;
    let loaded = run(&["model", "load", "late", path(&on_old), "--base", "old", "--server", address, "--json"]).json();
    assert_eq!(loaded["base"], "old");

    let served = [
        ("new", V7, None),
        ("old", V6, None),
        ("nora", V7, Some(NORA)),
        ("peft", V7, Some(peft)),
        ("late", V6, Some(path(&on_old))),
    ];
    let expected = join_all(served.map(|(_, base, adapter)| alone(base, adapter, 4))).await;
    for (index, one) in expected.iter().enumerate() {
        for other in &expected[..index] {
            assert!(one[0].logprobs != other[0].logprobs && one[0].fingerprint != other[0].fingerprint);
        }
    }
    // All have the same prompts, and the second round finds them in the prefix cache.
    for round in 0..2 {
        let requests = (0..20).map(|index| pool.client.generate(probe(served[index % 5].0, index as u32 / 5)));
        for (index, reply) in join_all(requests).await.into_iter().enumerate() {
            let reply = reply.unwrap();
            assert!(round == 0 || reply.usage.unwrap().cached_tokens > 0);
            assert_eq!(uncached(reply), expected[index % 5][index / 5]);
        }
    }
    let totals = pool.totals().await;
    assert_eq!(totals.failovers, 0);

    let order = served.map(|(name, ..)| name);
    assert_eq!(names(&pool.client).await, order);
    let listed: Value = serde_json::from_str(&get(address, "/v1/models").1).unwrap();
    assert_eq!(listed["data"].as_array().unwrap().iter().map(|entry| &entry["id"]).collect::<Vec<_>>(), order);
    assert_mentions(&run(&["model", "list", "--server", address]).stdout, &["late  adapter on old"]);
    assert_mentions(&run(&["status", "--server", address]).stdout, &["Adapter peft on new", "serving"]);
}

async fn two_models_and_three_adapters_in_two_stages_score_as_on_the_cpu(device: Device) {
    const NAMES: [&str; 5] = ["new", "old", "nora", "peft", "late"];
    let on_old = lora(Checkpoint::open(V6).unwrap().shape(), 1, 5, "");
    let scores = async |device: &[&str], workers: &str| {
        let (new, old) = (format!("--model=new={V7}"), format!("--model=old={V6}"));
        let (_server, client) = serve(&[&[&new, &old, "--workers", workers], device].concat()).await;
        let peft = "tests/fixtures/formats/v7-lora-peft";
        for adapter in [on("new", "nora", NORA), on("new", "peft", peft), on("old", "late", path(&on_old))] {
            client.load_model(adapter).await.unwrap();
        }
        assert!(client.status().await.unwrap().pipelines.iter().all(|it| it.stages.len().to_string() == workers));
        let requests = (0..15).map(|index| {
            let ids = (0..40).map(|at| mix(index / 5 * 40 + at) % 256).collect();
            let input = Some(score_request::Input::Tokens(TokenIds { ids }));
            client.score(ScoreRequest { model: NAMES[index as usize % 5].into(), input, ..Default::default() })
        });
        join_all(requests).await.into_iter().map(|reply| reply.unwrap().logprobs).collect::<Vec<_>>()
    };
    let (found, expected) = (scores(&device_flags(&device), "2").await, scores(&["--backend", "cpu"], "1").await);
    for (index, found) in found.iter().enumerate() {
        let matching = expected.iter().map(|expected| relative_error(found, expected) <= tolerance(&device));
        assert!(matching.eq((0..15).map(|other| other == index)), "request {index}, to {}", NAMES[index % 5]);
    }
}

#[tokio::test]
async fn a_nora_gives_its_oracles_scores_by_name() {
    let Some(oracle) = external("variants/nora.json") else { return };
    let adapter = format!("nora={}", oracle.with_extension("").display());
    let oracle: Value = serde_json::from_slice(&std::fs::read(oracle).unwrap()).unwrap();
    let (server, _) = serve(&["--workers", "2", "--model", V7, "--adapter", &adapter]).await;
    for prompt in oracle["prompts"].as_array().unwrap() {
        let ids = prompt["prompt_ids"].to_string();
        let ids = ids.trim_matches(['[', ']']);
        let reply = run(&["score", "--json", "--tokens", ids, "--server", &server.address, "--model", "nora"]).json();
        let ours: Vec<f32> = serde_json::from_value(reply["logprobs"].clone()).unwrap();
        let theirs: Vec<Option<f32>> = serde_json::from_value(prompt["prompt_logprobs"].clone()).unwrap();
        assert_eq!(ours.len() + 1, theirs.len());
        assert!(
            ours.iter().zip(theirs.iter().flatten()).all(|(ours, theirs)| (ours - theirs).abs() < 0.005),
            "{ours:?}"
        );
    }
}

#[tokio::test]
async fn a_stream_keeps_its_adapter_through_a_swap_and_a_failover() {
    let (old, new) = (tiny_lora(1), tiny_lora(2));
    let mut pool = Pool::start(3, &["--stages", "2", "--adapter", &format!("a={}", path(&old))], &[]).await;
    let request = |model: &str, tokens| GenerateRequest { model: model.into(), ..seeded(1, tokens) };
    let mut streams =
        join_all(["a", "tiny"].map(|model| Reading::start(&pool.client, request(model, 65_536), 1))).await;

    let plans = pool.totals().await.plans;
    let loaded = pool.client.load_model(on("tiny", "a", path(&new))).await.unwrap();
    assert_eq!(pool.totals().await.plans, plans);
    let swapped = answer(&pool.client, "a").await;
    assert_eq!(swapped.fingerprint, loaded.fingerprint);

    drop(pool.take_stage(1).await);
    pool.until("the pipeline has failed", |status| status.totals.unwrap().failovers == 1).await;
    assert_eq!(answer(&pool.client, "a").await, swapped);
    let count = pool.totals().await.generated_tokens as usize + 20;
    let mut tokens = Vec::new();
    for mut stream in streams.drain(..) {
        stream.read_to(count).await.unwrap();
        tokens.push(stream.so_far.tokens[..count].to_vec());
    }
    pool.until("the old adapter has gone", |status| status.models.len() == 2).await;

    pool.client.load_model(on("tiny", "a", path(&old))).await.unwrap();
    assert_ne!(answer(&pool.client, "a").await.logprobs, swapped.logprobs);
    assert_ne!(tokens[0], tokens[1]);
    for (model, tokens) in ["a", "tiny"].into_iter().zip(tokens) {
        assert!(pool.client.generate(request(model, count as u32)).await.unwrap().tokens == tokens, "{model}");
    }
}

#[tokio::test]
async fn a_state_belongs_to_its_adapter_and_is_rebuilt_when_that_is_replaced() {
    let (first, second) = (tiny_lora(1), tiny_lora(2));
    let (server, client) = serve(&["--workers", "1", "--adapter", &format!("a={}", path(&first))]).await;
    client.load_model(on("tiny", "b", path(&second))).await.unwrap();
    let creation = CreateStateRequest { model: "a".into(), save: Some(named("s")), ..creation("", "It was a truth") };
    client.create_state(creation).await.unwrap();
    let ask = async |model: &str, state, text| {
        client.generate(GenerateRequest { model: model.into(), ..states::probe(state, text) }).await
    };

    let before = ask("", "s", " so").await.unwrap();
    assert_eq!(before.logprobs, ask("a", "", "It was a truth so").await.unwrap().logprobs);
    for other in ["tiny", "b"] {
        let refusal = ask(other, "s", " so").await.unwrap_err();
        assert_eq!(refusal.code(), Code::FailedPrecondition);
        assert_mentions(&refusal.to_string(), &["\"a\"", "other weights"]);
    }

    let loaded = client.load_model(on("tiny", "a", path(&second))).await.unwrap();
    let after = ask("a", "s", " so").await.unwrap();
    assert_ne!(after.logprobs, before.logprobs);
    assert_eq!(after.logprobs, ask("b", "", "It was a truth so").await.unwrap().logprobs);

    let body = json!({ "model": "a", "prompt": "It was", "max_tokens": 2 }).to_string();
    let (status, response) = http(&server.address, "POST /v1/completions", "content-type: application/json\r\n", &body);
    assert_eq!(status, 200, "{response}");
    assert_mentions(&response, &[&loaded.fingerprint]);
}

#[tokio::test]
async fn what_cannot_be_an_adapter_is_refused_and_a_base_waits_for_its_adapters() {
    let (good, tuned) = (tiny_lora(1), fine_tune(1));
    let (_server, client) = serve(&["--workers", "1", "--adapter", &format!("a={}", path(&good))]).await;
    let before = answer(&client, "a").await;
    let on_embedding = lora_on(vec![("emb.weight".into(), [260, 192])], 1, 4);
    let too_wide = lora_on(vec![("head.weight".into(), [260, 192])], 1, 257);
    let refusals = [
        (on("tiny", "a", "tests/fixtures/formats/v7-lora.pth"), &["replaces the whole tensor", "--lora"][..]),
        (on("tiny", "a", path(&on_embedding)), &["emb.weight", "--lora"]),
        (on("tiny", "a", path(&too_wide)), &["rank of 257", "--lora"]),
        (on("tiny", "a", NORA), &["do not fit"]),
        (on("tiny", "a", path(&tuned)), &["no lora_A"]),
        (LoadModelRequest { slots: Some(4), ..on("tiny", "a", path(&good)) }, &["--slots"]),
        (on("absent", "b", path(&good)), &["no model \"absent\""]),
        (on("a", "b", path(&good)), &["is an adapter"]),
        (on("tiny", "tiny", path(&good)), &["name of its base"]),
        (loading("tiny", path(&tuned)), &["[\"a\"]", "unload them first"]),
    ];
    for (request, words) in refusals {
        assert_mentions(&client.load_model(request).await.unwrap_err().to_string(), words);
    }
    assert_mentions(&client.unload_model("tiny").await.unwrap_err().to_string(), &["unload them first"]);
    assert_eq!(answer(&client, "a").await, before);
    assert_mentions(run(&["generate", "--adapter", "a=b", "Once"]).error(), &["--lora"]);

    // A stream outlasts both its adapter's name and its base's.
    let request = GenerateRequest { model: "a".into(), ..seeded(1, 65_536) };
    let mut stream = Reading::start(&client, request, 1).await;
    client.unload_model("a").await.unwrap();
    client.load_model(loading("tiny", path(&tuned))).await.unwrap();
    assert_eq!(client.generate(probe("a", 0)).await.unwrap_err().code(), Code::NotFound);
    let count = client.status().await.unwrap().totals.unwrap().generated_tokens as usize + 200;
    stream.read_to(count).await.unwrap();
    assert!(stream.so_far.tokens.len() >= count);
}

#[tokio::test]
async fn an_adapter_that_does_not_fit_is_refused_and_one_that_replaces_another_takes_its_memory() {
    let files = [1, 2].map(tiny_lora);
    let bytes = |status: GetStatusResponse| status.pipelines[0].stages[0].bytes;
    let (_roomy, roomy) = serve(&["--workers", "1", "--slots", "4"]).await;
    let bare = bytes(roomy.status().await.unwrap());
    let mut expected = Vec::new();
    for (name, file) in ["a", "b"].into_iter().zip(&files) {
        roomy.load_model(on("tiny", name, path(file))).await.unwrap();
        expected.push(answer(&roomy, name).await);
    }
    let each = (bytes(roomy.status().await.unwrap()) - bare) / 2;

    let pool = Pool::start(1, &["--slots", "4"], &["--memory", &(bare + 2 * each - 100).to_string()]).await;
    let witness = pool.witness().await;
    pool.client.load_model(on("tiny", "a", path(&files[0]))).await.unwrap();
    let refusal = pool.client.load_model(on("tiny", "b", path(&files[1]))).await.unwrap_err();
    assert_mentions(&refusal.to_string(), &["does not fit", "lacks 100 bytes"]);
    assert_eq!(names(&pool.client).await, ["tiny", "a"]);
    for swap in 1..6 {
        pool.client.load_model(on("tiny", "a", path(&files[swap % 2]))).await.unwrap();
        assert_eq!(answer(&pool.client, "a").await, expected[swap % 2]);
    }
    let totals = pool.totals().await;
    assert_eq!((totals.plans, totals.failovers), (1, 0));
    pool.assert_unharmed(witness).await;
}

#[tokio::test]
async fn an_adapter_holds_across_coordinators_and_their_restarts() {
    let (file, store) = (tiny_lora(1), tempfile::tempdir().unwrap());
    let expected = alone("tiny", Some(path(&file)), 1).await.remove(0);
    let mut pool = Coordinators::on_folder(&store, 2, 1, &["--heartbeat", "0.2", "--eviction-timeout", "1.5"]).await;
    let leader = pool.until_whole().await;
    let follower = pool.client_from(1 - leader).await;
    follower.load_model(on("tiny", "a", path(&file))).await.unwrap();
    assert_eq!(answer(&follower, "a").await, expected);

    pool.servers[leader].signal("KILL");
    pool.restart(leader).await;
    pool.until_whole().await;
    for server in &pool.servers {
        assert_eq!(answer(&server.client().await, "a").await, expected);
    }
    pool.client.unload_model("a").await.unwrap();
    for server in &pool.servers {
        assert_eq!(names(&server.client().await).await, ["tiny"]);
    }
}

#[test]
fn a_plan_counts_the_adapters_of_a_settings_file() {
    let (file, folder) = (tiny_lora(1), tempfile::tempdir().unwrap());
    let settings = folder.path().join("skein.toml");
    let bytes = |adapters: &str| {
        std::fs::write(&settings, format!("[[models]]\nname = 'chat'\nsource = 'tiny'\n{adapters}")).unwrap();
        let plan = run(&["plan", "--gpus", "8GiB", "--json", "--config", settings.to_str().unwrap()]).json();
        plan["pipelines"][0]["stages"][0]["bytes"].as_u64().unwrap()
    };
    let added = bytes(&format!("[[models]]\nname = 'a'\nbase = 'chat'\nsource = '{}'", path(&file))) - bytes("");
    let size = Lora::open(path(&file)).unwrap().adapter(tiny().shape(), ALPHA).unwrap().size();
    assert_eq!(added, size.stage(&(0..6), 6));
}

#[tokio::test]
async fn a_load_waits_for_its_base_to_have_a_pipeline() {
    let server = Server::start(&["serve"]);
    let (client, file) = (server.client().await, tiny_lora(1));
    let join = async {
        until("the adapter is on trial", async || client.status().await.unwrap().models.len() == 2).await;
        server.worker(&[])
    };
    let (loaded, _worker) = tokio::join!(client.load_model(on("tiny", "own", path(&file))), join);
    assert_eq!(loaded.unwrap().base, "tiny");
    client.generate(probe("own", 0)).await.unwrap();
}

#[test]
fn the_benchmark_times_adapters() {
    let flags = ["--engine-only", "--no-verify", "--decode", "4", "--run-time", "0.05", "--adapters", "2", "--json"];
    let report = run(&[&["bench"], &flags[..]].concat()).json();
    for rate in ["unused_tokens_per_second", "used_tokens_per_second"] {
        assert!(report["adapters"]["cases"][0][rate].as_f64().unwrap() > 0., "{report}");
    }
}
