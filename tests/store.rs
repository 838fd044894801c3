//! The state store: restarts, crashes, a real S3 server, and stores that fail.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use serde_json::Value;
use skein_sdk::v1::{CreateStateRequest, GenerateRequest};
use skein_sdk::{Client, Code, Options};

use crate::support::process::{Server, run, run_with, serve, skein};
use crate::support::replies::{chat, uncached};
use crate::support::s3::{seaweed, with_s3};
use crate::support::states::{COLD, create, creation, named, probe};
use crate::support::{any_wgpu, ask, assert_mentions, until};

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

fn on_s3(endpoint: &str, args: &[&str]) -> Server {
    Server::spawn(&mut with_s3(
        endpoint,
        &[&["serve", "--workers", "1", "--state-store", "s3://states/a/b"], args].concat(),
    ))
}

#[test]
fn a_state_of_three_cpu_stages_goes_on_in_one_wgpu_stage() {
    let (folder, Some(_)) = (tempfile::tempdir().unwrap(), any_wgpu()) else { return };
    let chat = |args: &[&str]| {
        run(&[&["chat", "--temperature", "0", "--json", "--state-store", text(folder.path())], args].concat()).json()
    };
    chat(&["--workers", "3", "--save-state", "week", "My name is Marika."]);
    assert_eq!(chat(&["--backend", "wgpu", "--state", "week", "What is my name?"])["text"], "Your name is Marika.");
}

#[test]
fn the_command_line_keeps_states() {
    let folder = tempfile::tempdir().unwrap();
    let (store, file) = (folder.path().join("my states"), folder.path().join("a.safetensors"));
    let state = |args: &[&str]| run(&[&["state", "--json", "--state-store", text(&store)], args].concat());
    assert_eq!(state(&["create", "User: My name is Marika.", "--name", "a", "--ttl", "999"]).json()["tokens"], 24);
    assert!(state(&["expire", "a"]).json()["expires"].is_null());
    state(&["export", "a", text(&file)]).json();
    state(&["import", text(&file), "--name", "b"]).json();
    state(&["delete", "a"]).json();
    assert_eq!(state(&["list"]).json()["states"], serde_json::json!([state(&["show", "b"]).json()]));
    assert_mentions(state(&["show", "a"]).error(), &["no state \"a\""]);
    assert_mentions(state(&["export", "b"]).error(), &["export ID FILE"]);
    assert_mentions(state(&["expire", "b", "--name", "c"]).error(), &["--name has no effect"]);
    assert_mentions(run(&["chat", "Hi", "--ttl", "9"]).error(), &["--ttl", "--save-state"]);
    assert_mentions(run(&["chat", "Hi", "--save-state", "c"]).error(), &["--state-store"]);
}

/// What a release stored must open in every later one. Never make this folder anew.
#[test]
fn a_store_of_version_1_opens() {
    let args =
        ["chat", "--temperature", "0", "--json", "--state-store", "tests/fixtures/states/store", "--state", "marika"];
    assert_eq!(run_with(&mut skein(&args), b"What is my name?").json()["text"], "Your name is Marika.");
}

#[tokio::test]
async fn killing_the_coordinator_loses_no_acknowledged_state() {
    let (folder, mut acknowledged) = (tempfile::tempdir().unwrap(), Vec::new());
    let args = ["--workers", "1", "--state-store", text(folder.path())];
    for round in 1..=3 {
        let (mut server, _) = serve(&args).await;
        let client = Client::connect_with(&server.address, Options::default().retries(0)).await.unwrap();
        let mut saves = stream::iter(0..64)
            .map(|number| client.create_state(creation("", &format!("No. {number}"))))
            .buffer_unordered(16);
        while let Some(saved) = saves.next().await {
            acknowledged.extend(saved.ok().and_then(|saved| saved.state).map(|state| state.id));
            if acknowledged.len() >= 7 * round {
                server.child.kill().unwrap();
            }
        }
    }
    let (_server, client) = serve(&args).await;
    let listed: Vec<_> = client.states().await.unwrap().into_iter().map(|state| state.id).collect();
    assert!(acknowledged.len() >= 21 && acknowledged.iter().all(|id| listed.contains(id)));
    for reply in join_all(listed.iter().map(|id| client.generate(probe(id, "")))).await {
        assert_eq!(reply.unwrap().tokens.len(), 6);
    }
}

#[tokio::test]
async fn a_state_is_listed_only_while_it_has_its_file() {
    let folder = tempfile::tempdir().unwrap();
    let (_server, client) = serve(&["--workers", "1", "--state-store", text(folder.path())]).await;
    for _ in 0..10 {
        let state = create(&client, "", "Once").await;
        tokio::join!(client.expire_state(&state, Some(99)), client.delete_state(&state)).1.unwrap();
    }
    assert_eq!(client.states().await.unwrap(), []);

    let save = || client.create_state(CreateStateRequest { save: Some(named("a")), ..creation("", "Once") });
    save().await.unwrap();
    std::fs::remove_dir_all(folder.path().join("states-v1/anyone/files")).unwrap();
    assert_eq!(client.generate(probe("a", "")).await.unwrap_err().code(), Code::DataLoss);
    save().await.unwrap();
    client.generate(probe("a", "")).await.unwrap();
}

#[tokio::test]
async fn two_hundred_restores_at_once_stay_within_the_budget() {
    let folder = tempfile::tempdir().unwrap();
    let (_maker, maker) = serve(&["--workers", "1", "--state-store", text(folder.path())]).await;
    let states = join_all((0..200).map(async |number| create(&maker, "", &number.to_string()).await)).await;

    // With no worker yet, every request holds its state for as long as the test likes. Six fit.
    let server = Server::start(&["serve", "--state-store", text(folder.path()), "--state-memory-bytes", "4MB"]);
    let client = server.client().await;
    let requests = join_all(
        states.iter().map(|state| client.generate(GenerateRequest { max_tokens: Some(1), ..probe(state, "") })),
    );
    let watch = async {
        until("the budget is full", async || client.status().await.unwrap().waiting >= 6).await;
        let worker = server.worker(&[]);
        loop {
            let (status, _) = (client.status().await.unwrap(), &worker);
            assert!(status.waiting + status.running <= 6, "{status:?}");
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    };
    tokio::select! {
        replies = requests => assert!(replies.into_iter().all(|reply| reply.unwrap().tokens.len() == 1)),
        () = watch => {}
    }
}

#[tokio::test]
async fn when_the_store_is_full_or_hangs_only_the_save_fails() {
    // The limit on a file's size stands in for a full disk.
    let (folder, binary) = (tempfile::tempdir().unwrap(), skein(&[]).get_program().to_owned());
    let script = r#"trap '' XFSZ; ulimit -f 64; exec "$0" serve --workers 1 --backend cpu --state-store "$1""#;
    let full = Server::spawn(Command::new("sh").arg("-c").arg(script).arg(binary).arg(folder.path()));
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let hung = on_s3(&format!("http://{}", silent.local_addr().unwrap()), &["--store-timeout", "0.3"]);
    for server in [&full, &hung] {
        let client = server.ready().await;
        let reply = client.generate(GenerateRequest { save: Some(named("a")), ..ask("What is 1 + 2?") }).await.unwrap();
        assert_eq!((&*reply.text, reply.state), ("3", None));
        assert_mentions(&reply.save_error, &["the state store"]);
        assert_eq!(client.create_state(creation("", "Once")).await.unwrap_err().code(), Code::Unavailable);
    }
    assert_eq!(full.client().await.states().await.unwrap(), []);
    until("no file is left", async || fs::read_dir(folder.path().join("states-v1/anyone/files")).unwrap().count() == 0)
        .await;
}

/// The state file of a store that has one state.
fn only_file(store: &Path) -> PathBuf {
    let mut files: Vec<_> =
        fs::read_dir(store.join("states-v1/anyone/files")).unwrap().map(|file| file.unwrap().path()).collect();
    files.sort();
    assert!(files.len() == 2 && files[1] == files[0].with_extension("safetensors.tokens"));
    files.remove(0)
}

#[tokio::test]
async fn damage_fails_an_export_and_an_extension_and_a_repeated_save_mends_it() {
    let folder = tempfile::tempdir().unwrap();
    let (_server, client) = serve(&["--workers", "1", "--state-store", text(folder.path())]).await;
    let save = || client.create_state(CreateStateRequest { save: Some(named("a")), ..creation("", "Once") });
    let damages: [fn(&mut Vec<u8>); 4] =
        [|file| file.truncate(1000), |file| file[9000] ^= 1, |file| file.push(0), Vec::clear];
    for damage in damages {
        save().await.unwrap();
        let mut file = client.export_state("a").await.unwrap();
        damage(&mut file);
        fs::write(only_file(folder.path()), file).unwrap();
        let errors = [client.export_state("a").await.unwrap_err(), client.expire_state("a", None).await.unwrap_err()];
        for error in errors {
            assert!(error.code() == Code::DataLoss && error.to_string().contains("\"a\" is damaged"), "{error}");
        }
    }
    assert_eq!(client.generate(probe("a", "")).await.unwrap_err().code(), Code::DataLoss);
    save().await.unwrap();
    client.generate(probe("a", "")).await.unwrap();
    assert!(client.export_state("a").await.unwrap() == fs::read(only_file(folder.path())).unwrap());
}

#[tokio::test]
async fn damaged_tokens_pass_in_no_export_or_acknowledgement() {
    let folder = tempfile::tempdir().unwrap();
    let (_server, client) = serve(&["--workers", "1", "--state-store", text(folder.path())]).await;
    let save = || client.create_state(CreateStateRequest { save: Some(named("a")), ..creation("", "Once") });
    let damage = || fs::write(only_file(folder.path()).with_extension("safetensors.tokens"), b"four").unwrap();
    save().await.unwrap();
    damage();
    save().await.unwrap();
    client.export_state_with_tokens("a").await.unwrap();

    damage();
    let errors = [
        client.export_state("a").await.unwrap_err(),
        client.export_state_with_tokens("a").await.unwrap_err(),
        client.expire_state("a", None).await.unwrap_err(),
    ];
    for error in errors {
        assert!(error.code() == Code::DataLoss && error.to_string().contains("\"a\" has lost its tokens"), "{error}");
    }
    let copy = create(&client, "a", "").await;
    client.export_state(&copy).await.unwrap();
    let reply = async |state| uncached(client.generate(probe(state, "")).await.unwrap());
    assert_eq!(reply(&copy).await, reply("a").await);

    let without_workers = Server::start(&["serve", "--pipeline-timeout", "0.1", "--state-store", text(folder.path())]);
    let stuck = Client::connect_with(&without_workers.address, Options::default().retries(0)).await.unwrap();
    let failed = stuck.create_state(CreateStateRequest { save: Some(named("a")), ..creation("", "Once") }).await;
    assert_eq!(failed.unwrap_err().code(), Code::Unavailable);
    client.state("a").await.expect("a save that fails deletes nothing");
}

#[tokio::test]
async fn what_a_crash_or_an_old_key_left_behind_is_swept() {
    let folder = tempfile::tempdir().unwrap();
    let args = ["--workers", "1", "--state-store", text(folder.path())];
    let (first, client) = serve(&args).await;
    let state = create(&client, "", "Once").await;
    drop(first);
    let record = folder.path().join(format!("states-v1/anyone/records/{state}.json"));
    let mut expired: Value = serde_json::from_slice(&fs::read(record).unwrap()).unwrap();
    expired["name"] = "expired".into();
    expired["file"] = "expired.safetensors".into();
    expired["expires"] = 1.into();

    let leave = |name: &str, hours: u64| {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, expired.to_string()).unwrap();
        let written = SystemTime::now() - Duration::from_secs(3600 * hours);
        fs::File::options().write(true).open(&path).unwrap().set_modified(written).unwrap();
        path
    };
    let litter = [
        leave("states-v1/anyone/files/half-written.safetensors#1", 2),
        leave("states-v1/anyone/records/half-written.json#2", 2),
        leave("states-v1/anyone/files/without-record.safetensors", 2),
        leave("states-v1/0123456789abcdef0123456789abcdef/records/expired.json", 0),
        leave("states-v1/0123456789abcdef0123456789abcdef/files/expired.safetensors", 0),
    ];
    let others = [
        leave("states-v1/anyone/files/being-written.safetensors#1", 0),
        leave("states-v1/anyone/files/awaiting-its-record.safetensors", 0),
        leave("the-users-own#1", 2),
    ];
    let (_server, client) = serve(&args).await;
    until("all is swept", async || !litter.iter().any(|path| path.exists())).await;
    assert!(others.iter().all(|path| path.exists()));
    client.export_state(&state).await.unwrap();
}

#[tokio::test]
async fn two_coordinators_share_a_real_s3_bucket() {
    let folder = tempfile::tempdir().unwrap();
    let Some(s3) = seaweed(folder.path()).await else { return };
    let endpoint = format!("http://{}", s3.address);
    let (first, second, (_cold, cold)) = (on_s3(&endpoint, &[]), on_s3(&endpoint, &[]), serve(COLD).await);
    let (one, two) = (first.ready().await, second.ready().await);
    until("the bucket takes files", async || one.create_state(creation("", "Ready?")).await.is_ok()).await;

    let racers = [(&one, "Hi"), (&two, "Hello")]
        .map(|(client, text)| client.generate(GenerateRequest { save: Some(named("a")), ..chat(text, |_| {}) }));
    assert_eq!(join_all(racers).await.into_iter().filter_map(|reply| reply.unwrap().state).count(), 1);
    let state = create(&one, "", "It was a truth").await;
    drop(first);
    assert_eq!(
        uncached(two.generate(probe(&state, " that")).await.unwrap()),
        cold.generate(probe("", "It was a truth that")).await.unwrap()
    );
    cold.import_state(two.export_state(&state).await.unwrap(), named("")).await.unwrap();
    two.delete_state("a").await.unwrap();
    let listed: Vec<_> = two.states().await.unwrap().into_iter().map(|state| state.id).collect();
    assert!(listed.contains(&state) && !listed.contains(&"a".into()), "{listed:?}");
}
