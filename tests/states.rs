//! States and the prefix cache: whatever starts from one equals a cold run.

use futures_util::future::join_all;
use skein_model::reference::relative_error;
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::*;
use skein_sdk::{Client, Code, Options};

use crate::support::models::{changed_tiny, ids, path};
use crate::support::pool::{Pool, Reading};
use crate::support::process::{Server, run, serve};
use crate::support::replies::{chat, uncached};
use crate::support::states::{COLD, create, named, probe};
use crate::support::{ask, assert_mentions, until};

const DOCUMENT: &str = "It is a truth universally acknowledged, that a single man in possession of a good fortune";

/// How many tokens of its prompt a reply paid for.
fn paid(reply: &GenerateResponse) -> usize {
    reply.usage.map(|usage| usage.prompt_tokens - usage.cached_tokens).unwrap() as usize
}

#[tokio::test]
async fn the_cache_changes_no_output() {
    let ((_warm, warm), (_cold, cold)) = (serve(&["--workers", "2"]).await, serve(COLD).await);
    let longer = format!("{DOCUMENT}, must be in want");
    for (text, expected) in [(DOCUMENT, DOCUMENT.len()), (DOCUMENT, 1), (&longer, 18), (DOCUMENT, 1)] {
        let (reply, solo) =
            (warm.generate(probe("", text)).await.unwrap(), cold.generate(probe("", text)).await.unwrap());
        assert_eq!((paid(&reply), paid(&solo)), (expected, text.len()));
        assert_eq!(uncached(reply), solo);
    }

    // A chat that is sent again pays for the last answer and the new turn.
    let first = warm.generate(ask("My name is Marika.")).await.unwrap();
    let turns = [(Role::Assistant, &*first.text), (Role::User, "What is my name?")];
    let turns = turns.map(|(role, text)| ChatMessage { role: role.into(), content: text.into(), ..Default::default() });
    let second = warm.generate(chat("My name is Marika.", |chat| chat.messages.extend(turns))).await.unwrap();
    assert_eq!(second.usage.unwrap().cached_tokens as usize, "User: My name is Marika.\n\nAssistant:".len());
    assert_eq!(second.text, "Your name is Marika.");
}

#[tokio::test]
async fn forks_equal_cold_runs_and_pay_only_for_their_suffix() {
    let ((_warm, warm), (_cold, cold)) = (serve(&["--workers", "1"]).await, serve(COLD).await);
    let parent = create(&warm, "", DOCUMENT).await;
    let file = warm.export_state(&parent).await.unwrap();
    let suffixes: Vec<_> = (0..8).map(|count| " and".repeat(count)).collect();
    let forks = join_all(suffixes.iter().map(|suffix| warm.generate(probe(&parent, suffix)))).await;
    for (fork, suffix) in forks.into_iter().map(Result::unwrap).zip(&suffixes) {
        assert!(paid(&fork) <= suffix.len() + 2);
        assert_eq!(uncached(fork), cold.generate(probe("", &format!("{DOCUMENT}{suffix}"))).await.unwrap());
    }
    assert!(warm.export_state(&parent).await.unwrap() == file);
}

#[tokio::test]
async fn states_are_mixed_up_with_no_other_state_owner_or_model() {
    let server = Server::start(&["serve", "--workers", "1", "--api-key", "one", "--api-key", "two"]);
    let connect =
        async |key| Client::connect_with(&server.address, Options::default().key(key).unwrap()).await.unwrap();
    let (one, two, (_cold, cold)) = (connect("one").await, connect("two").await, serve(COLD).await);
    let other = changed_tiny(|name, values| values[0] += f32::from(u8::from(name == "head.weight")));
    let (_other, other) = serve(&["--workers", "1", "--model", path(&other)]).await;
    for opening in ["She said: ", "1, 2, 3: "] {
        let state = create(&one, "", opening).await;
        let reply = one.generate(probe(&state, DOCUMENT)).await.unwrap();
        assert_eq!(uncached(reply), cold.generate(probe("", &format!("{opening}{DOCUMENT}"))).await.unwrap());

        let errors = [
            two.generate(probe(&state, "a")).await.err(),
            two.export_state(&state).await.err(),
            two.delete_state(&state).await.err(),
        ];
        assert_eq!(errors.map(|error| error.unwrap().code()), [Code::NotFound; 3]);
        let refusal = other.import_state(one.export_state(&state).await.unwrap(), named("")).await.unwrap_err();
        assert_eq!(refusal.code(), Code::FailedPrecondition);
        assert_mentions(&refusal.to_string(), &["\"tiny\"", "weights"]);
    }
    assert_eq!((one.states().await.unwrap().len(), two.states().await.unwrap().len()), (2, 0));
    one.generate(probe("", DOCUMENT)).await.unwrap();
    assert_eq!(paid(&two.generate(probe("", DOCUMENT)).await.unwrap()), DOCUMENT.len());
}

#[tokio::test]
async fn a_saved_state_holds_what_was_delivered_and_no_more() {
    let ((_warm, warm), (_cold, cold)) = (serve(&["--workers", "1"]).await, serve(COLD).await);
    let opening = "User: Count to 9.\n\nAssistant: ";
    for prompt in [Prompt::Text(opening.into()), Prompt::Tokens(TokenIds { ids: ids(opening) })] {
        let request =
            GenerateRequest { prompt: Some(prompt), stop: vec![", 4".into()], save: Some(named("")), ..ask("") };
        let stopped = warm.generate(request).await.unwrap();
        assert_eq!(stopped.text, "1, 2, 3");
        let after = warm.generate(probe(&stopped.state.unwrap().id, "")).await.unwrap();
        assert_eq!(uncached(after), cold.generate(probe("", &format!("{opening}1, 2, 3"))).await.unwrap());
    }

    let told = GenerateRequest { save: Some(named("chat")), ..chat("My name is Marika.", |chat| chat.think = true) };
    let transcript = format!("User: My name is Marika.\n\nAssistant: {}\n\n", warm.generate(told).await.unwrap().text);
    assert_eq!(
        uncached(warm.generate(probe("chat", "")).await.unwrap()),
        cold.generate(probe("", &transcript)).await.unwrap()
    );
    let asked = warm.generate(GenerateRequest { state: "chat".into(), ..ask("What is my name?") }).await.unwrap();
    assert_eq!(asked.text, "Your name is Marika.");
}

#[tokio::test]
async fn a_stream_and_a_child_outlive_their_state_and_a_worker() {
    let mut pool = Pool::start(3, &["--stages", "2", "--reader-buffer-bytes", "1KiB"], &[]).await;
    let parent = create(&pool.client, "", DOCUMENT).await;
    let child = create(&pool.client, &parent, " must").await;
    let long = GenerateRequest { max_tokens: Some(600), ..probe(&parent, ",") };
    let expected = pool.client.generate(long.clone()).await.unwrap().tokens;
    let before = uncached(pool.client.generate(probe(&child, "")).await.unwrap());

    let reading = Reading::start(&pool.client, long, 1).await;
    let victim = pool.take_stage(1).await;
    victim.signal("STOP");
    pool.client.delete_state(&parent).await.unwrap();
    drop(victim);
    assert_eq!(reading.finish().await.unwrap().tokens, expected);
    assert_eq!(uncached(pool.client.generate(probe(&child, "")).await.unwrap()), before);
    assert_eq!(pool.client.generate(probe(&parent, "")).await.unwrap_err().code(), Code::NotFound);
    assert_eq!(pool.totals().await.failovers, 1);
}

#[tokio::test]
async fn keys_take_turns_at_the_memory_for_saving() {
    // One save fits, and with no worker yet, the first keeps its place until all others wait.
    let keys = ["--api-key", "one", "--api-key", "two", "--cluster-token", "token"];
    let server = Server::start(&[&["serve", "--state-memory-bytes", "1MB"], &keys[..]].concat());
    let connect =
        async |key| Client::connect_with(&server.address, Options::default().key(key).unwrap()).await.unwrap();
    let (greedy, modest) = (connect("one").await, connect("two").await);
    let many = join_all((0..40).map(async |number| create(&greedy, "", &format!("{number} {DOCUMENT}")).await));
    let one = async {
        until("the first waits for a slot", async || greedy.status().await.unwrap().waiting == 1).await;
        let _worker = server.worker(&keys[4..]);
        create(&modest, "", DOCUMENT).await;
        greedy.states().await.unwrap().len()
    };
    tokio::select! {
        _ = many => panic!("the key with one save came last"),
        before = one => assert!(before < 20, "{before} saves came first"),
    }
}

#[tokio::test]
async fn names_expiry_and_the_quota_hold() {
    let (_server, client) = serve(&["--workers", "1", "--state-quota-bytes", "700kB"]).await;
    let save = |name, text: &str| {
        let prompt = Some(create_state_request::Prompt::Text(text.into()));
        client.create_state(CreateStateRequest { prompt, save: Some(named(name)), ..Default::default() })
    };
    let first = save("a", "Once").await.unwrap().state;
    assert_eq!(save("a", "Once").await.unwrap().state, first);
    assert_eq!(save("a", "Twice").await.unwrap_err().code(), Code::AlreadyExists);
    save("b", "Twice").await.unwrap();
    let full = save("c", "Thrice").await.unwrap_err();
    assert!(
        full.code() == Code::ResourceExhausted
            && !full.is_retryable()
            && full.to_string().contains("--state-quota-bytes")
    );

    assert!(client.expire_state("b", Some(99)).await.unwrap().expires > Some(first.unwrap().created));
    assert_eq!(save("b", "Twice").await.unwrap().state.unwrap().expires, None);
    client.expire_state("a", Some(0)).await.unwrap();
    assert_eq!(client.state("a").await.unwrap_err().code(), Code::NotFound);
    save("c", "Thrice").await.unwrap();
    assert_eq!(client.states().await.unwrap().iter().map(|state| &*state.id).collect::<Vec<_>>(), ["b", "c"]);
}

#[test]
fn a_tuned_state_matches_from_both_of_its_files() {
    let file = std::fs::read("tests/fixtures/states/v7-state.expected.safetensors").unwrap();
    let expected = safetensors::SafeTensors::deserialize(&file).unwrap();
    let get = |name| bytemuck::pod_collect_to_vec::<u8, u32>(expected.tensor(name).unwrap().data());
    let (tokens, logits) = (get("tokens"), get("logits").into_iter().map(f32::from_bits).collect::<Vec<_>>());
    let log_softmax =
        |(logits, &next): (&[f32], &u32)| logits[next as usize] - logits.iter().map(|x| x.exp()).sum::<f32>().ln();
    let wanted: Vec<_> = logits.chunks(259).zip(&tokens[1..]).map(log_softmax).collect();
    let tokens = tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    for (state, workers) in [("tests/fixtures/states/v7-state.pth", "1"), ("tests/fixtures/states/v7-state.st", "3")] {
        let common = [
            "--model",
            "tests/fixtures/shapes/v7.pth",
            "--state",
            state,
            "--workers",
            workers,
            "--tokens",
            &tokens,
            "--json",
        ];
        let scores: Vec<f32> =
            serde_json::from_value(run(&[&["score"], &common[..]].concat()).json()["logprobs"].take()).unwrap();
        assert!(scores.len() == wanted.len() && relative_error(&scores, &wanted) < 2e-5, "{state}");
        let reply = run(&[&["generate", "--temperature", "0", "--max-tokens", "48"], &common[..]].concat()).json();
        assert_eq!(reply["tokens"], serde_json::json!(get("greedy_tokens").split(|&id| id == 0).next()));
    }
    assert_mentions(
        run(&["generate", "Hi", "--state", "tests/fixtures/states/v7-state.pth"]).error(),
        &["[2, 64, 64]", "[3, 64, 64]"],
    );
}

#[tokio::test]
async fn a_damaged_file_is_refused() {
    let (_server, client) = serve(&["--workers", "1"]).await;
    let (file, mut rng) =
        (client.export_state(&create(&client, "", "Once").await).await.unwrap(), fastrand::Rng::with_seed(1));
    let mut flipped = file.clone();
    *flipped.last_mut().unwrap() ^= 1;
    let newer = String::from_utf8_lossy(&file[8..900])
        .find(r#""version":"1""#)
        .map(|at| [&file[..at + 19], b"2", &file[at + 20..]].concat());
    for (bytes, cause) in [
        (flipped, "checksum"),
        (newer.unwrap(), "version \"2\""),
        (Vec::new(), "empty"),
        (file[..9000].into(), "cut"),
        (vec![0; 8 << 20], "larger than"),
    ] {
        assert_mentions(&client.import_state(bytes, named("")).await.unwrap_err().to_string(), &[cause]);
    }
    for _ in 0..100 {
        let mut bytes = file.clone();
        bytes[rng.usize(..1800)] = rng.alphanumeric() as u8;
        let code = client.import_state(bytes, named("")).await.err().map(|error| error.code());
        assert!(matches!(code, None | Some(Code::InvalidArgument | Code::FailedPrecondition)), "{code:?}");
    }
}

#[tokio::test]
async fn a_state_of_63_mib_is_imported_and_exported() {
    let server = Server::start(&["serve", "--model", "random:13.3b"]);
    let (client, ones) = (server.client().await, vec![0x3c; 2 * 64 * 64 * 64]);
    let view = || safetensors::tensor::TensorView::new(safetensors::Dtype::F16, vec![64; 3], &ones).unwrap();
    let tuned =
        safetensors::serialize((0..61).map(|layer| (format!("blocks.{layer}.att.time_state"), view())), None).unwrap();
    client.import_state(tuned, named("tuned")).await.unwrap();
    let file = client.export_state("tuned").await.unwrap();
    assert_eq!(file.len() >> 20, 62);
    assert_eq!(client.import_state(file.clone(), named("copy")).await.unwrap().bytes, file.len() as u64);
}
