//! States that outlive their weights, and the names and metadata that a chat product gives them.

use std::sync::LazyLock;

use skein_sdk::v1::{CreateStateRequest, GenerateRequest, LoadModelRequest, SaveOptions};
use skein_sdk::{Client, Code};
use tempfile::NamedTempFile;

use crate::models::loading;
use crate::support::assert_mentions;
use crate::support::http::metric;
use crate::support::models::{fine_tune, path};
use crate::support::process::{Server, serve};
use crate::support::states::{create, creation, named, probe};

/// A file with a token for each byte.
static VOCABULARY: LazyLock<String> = LazyLock::new(|| {
    let file = format!("{}/byte-vocabulary.txt", env!("CARGO_TARGET_TMPDIR"));
    let lines: Vec<_> = (0..256).map(|byte| format!("{} b'\\x{byte:02x}' 1", byte + 1)).collect();
    std::fs::write(&file, lines.join("\n")).unwrap();
    file
});

async fn serving(file: &NamedTempFile, flags: &[&str]) -> (Server, Client) {
    serve(&[&["--workers", "1", "--model", &format!("a={}", path(file)), "--tokenizer", &VOCABULARY], flags].concat())
        .await
}

async fn load(client: &Client, name: &str, file: &NamedTempFile) {
    client.load_model(LoadModelRequest { tokenizer: VOCABULARY.clone(), ..loading(name, path(file)) }).await.unwrap();
}

async fn save(client: &Client, state: &str, text: &str, options: SaveOptions) {
    client.create_state(CreateStateRequest { save: Some(options), ..creation(state, text) }).await.unwrap();
}

/// The state must stand for that text, with the weights that its model has now.
async fn assert_stands_for(client: &Client, state: &str, text: &str) {
    let from_state = client.generate(probe(state, " so")).await.unwrap();
    let whole = client.generate(probe("", &format!("{text} so"))).await.unwrap();
    assert_eq!(from_state.logprobs, whole.logprobs);
}

#[tokio::test]
async fn a_state_is_rebuilt_at_its_first_use_after_a_swap() {
    let (old, new) = (fine_tune(1), fine_tune(2));
    let (server, client) = serving(&old, &["--max-prompt-tokens", "40"]).await;
    let parent = create(&client, "", "It was a truth").await;
    let metadata = [("topic".to_owned(), "truth".to_owned())].into();
    save(&client, &parent, " universally", SaveOptions { metadata, ttl_seconds: Some(999), ..named("child") }).await;
    client.delete_state(&parent).await.unwrap();
    save(&client, "child", &" and so on".repeat(3), named("long")).await;
    let before = client.state("child").await.unwrap();
    assert!(before.has_tokens && before.parent == parent);

    load(&client, "a", &new).await;
    let earlier = metric(&server, "prompt_tokens_total");
    futures_util::future::try_join_all((0..6).map(|_| client.generate(probe("child", "")))).await.unwrap();
    assert_eq!(metric(&server, "prompt_tokens_total") - earlier, 24. + 6. * 2., "they share one rebuild");
    assert_stands_for(&client, "child", "It was a truth universally").await;
    assert_eq!(client.state("child").await.unwrap(), before);
    // This one is longer than a prompt may be.
    let (_roomy, roomy) = serving(&new, &[]).await;
    let whole =
        roomy.generate(probe("", &format!("It was a truth universally{} so", " and so on".repeat(3)))).await.unwrap();
    assert_eq!(client.generate(probe("long", " so")).await.unwrap().logprobs, whole.logprobs);

    // What is stored now is the new weights' state.
    roomy.import_state(client.export_state("child").await.unwrap(), named("copy")).await.unwrap();
    assert_stands_for(&roomy, "copy", "It was a truth universally").await;
}

#[tokio::test]
async fn a_state_that_cannot_be_rebuilt_says_why_and_is_not_lost() {
    let (old, new, store) = (fine_tune(1), fine_tune(2), tempfile::tempdir().unwrap());
    let (_server, client) = serving(&old, &["--state-store", store.path().to_str().unwrap()]).await;
    save(&client, "", "Damaged", named("damaged")).await;
    let files =
        std::fs::read_dir(store.path().join("states-v1/anyone/files")).unwrap().map(|file| file.unwrap().path());
    files.filter(|file| file.extension().unwrap() == "tokens").for_each(|file| std::fs::write(file, b"other").unwrap());
    save(&client, "", "Secret", SaveOptions { forget_tokens: true, ..named("secret") }).await;
    save(&client, "secret", " child", named("child")).await;
    save(&client, "", "Whole", named("whole")).await;
    client.import_state(client.export_state("whole").await.unwrap(), named("imported")).await.unwrap();
    assert_mentions(&client.export_state_with_tokens("secret").await.unwrap_err().to_string(), &["without its tokens"]);

    load(&client, "a", &new).await;
    let reasons = [
        ("damaged", "damage"),
        ("secret", "saved without its tokens"),
        ("child", "follows a state that has no tokens"),
        ("imported", "imported without its tokens"),
    ];
    for (state, reason) in reasons {
        let error = client.generate(probe(state, "")).await.unwrap_err();
        assert_eq!(error.code(), Code::FailedPrecondition);
        assert_mentions(&error.to_string(), &["cannot be rebuilt", reason]);
    }
    client.load_model(loading("a", "tests/fixtures/shapes/v6.pth")).await.unwrap();
    assert_mentions(&client.generate(probe("whole", "")).await.unwrap_err().to_string(), &["another tokenizer"]);
    load(&client, "a", &old).await;
    assert_stands_for(&client, "child", "Secret child").await;
    assert_stands_for(&client, "damaged", "Damaged").await;
}

#[tokio::test]
async fn a_state_keeps_to_its_model_and_its_file_has_the_text_only_if_asked() {
    let (first, second) = (fine_tune(1), fine_tune(2));
    let (_server, client) = serving(&first, &[]).await;
    load(&client, "b", &second).await;
    let of_b = client.with_model("b");
    save(&of_b, "", "It was a truth", named("s")).await;
    let expected = of_b.generate(probe("s", " so")).await.unwrap();
    assert_eq!(client.generate(probe("s", " so")).await.unwrap().logprobs, expected.logprobs);
    let confused = client.with_model("a").generate(probe("s", " so")).await.unwrap_err();
    assert_mentions(&confused.to_string(), &["belongs to a model named \"b\""]);

    let plain = client.export_state("s").await.unwrap();
    assert_eq!(client.import_state(plain, named("t")).await.unwrap_err().code(), Code::FailedPrecondition);
    let with_tokens = client.export_state_with_tokens("s").await.unwrap();
    assert!(client.import_state(with_tokens, named("t")).await.unwrap().has_tokens);
    assert_stands_for(&client, "t", "It was a truth").await;

    let (_forgetful, forgetful) = serving(&first, &["--forget-tokens"]).await;
    assert!(!forgetful.create_state(creation("", "Secret")).await.unwrap().state.unwrap().has_tokens);
}

#[tokio::test]
async fn a_name_moves_in_one_step_while_others_use_it() {
    let store = tempfile::tempdir().unwrap();
    let flags = ["--workers", "1", "--state-store", store.path().to_str().unwrap(), "--state-quota-bytes", "400KB"];
    let (_server, client) = serve(&flags).await;
    let moving = || SaveOptions { replace: true, ..named("chat.1") };
    save(&client, "", "One", moving()).await;
    let moves = async {
        for _ in 0..10 {
            let reply =
                client.generate(GenerateRequest { save: Some(moving()), ..probe("chat.1", " more") }).await.unwrap();
            assert_eq!(reply.save_error, "");
        }
    };
    let uses = async {
        loop {
            client.generate(GenerateRequest { max_tokens: Some(1), ..probe("chat.1", "") }).await.unwrap();
        }
    };
    tokio::select! {
        () = moves => {}
        () = uses => {}
    }
    let states = client.states_with_prefix("chat.").await.unwrap();
    assert_eq!((states.len(), states[0].tokens, &*states[0].parent), (1, 3 + 10 * (5 + 6), "chat.1"));
    assert_eq!(client.states_with_prefix("chats").await.unwrap(), []);
    assert_eq!(std::fs::read_dir(store.path().join("states-v1/anyone/files")).unwrap().count(), 2);
}

/// What a release stored must open in every later one. Never make this folder anew.
#[tokio::test]
async fn a_pools_records_and_a_states_tokens_of_version_1_open() {
    let store = tempfile::tempdir().unwrap();
    let copy = std::process::Command::new("cp").arg("-r").arg("tests/fixtures/pool/.").arg(store.path()).status();
    assert!(copy.unwrap().success());
    let server = Server::start(&[
        "serve",
        "--pool",
        "geese",
        "--state-store",
        store.path().to_str().unwrap(),
        "--eviction-timeout",
        "1.5",
    ]);
    let _worker = server.worker(&[]);
    let client = server.ready().await;
    assert_eq!(client.status().await.unwrap().epoch, 2);
    let [model] = &client.models().await.unwrap()[..] else { panic!("`tiny` was unloaded") };
    assert_eq!((&*model.name, model.default_sampling.as_ref().unwrap().top_p), ("chat", Some(0.5)));

    let state = client.state("marika").await.unwrap();
    assert!(state.has_tokens && state.metadata["topic"] == "names");
    client.export_state_with_tokens("marika").await.unwrap();
    let exported = std::fs::read("tests/fixtures/pool/exported.safetensors").unwrap();
    assert!(client.import_state(exported, named("copy")).await.unwrap().has_tokens);
    assert_stands_for(&client, "marika", "User: My name is Marika.").await;
}
