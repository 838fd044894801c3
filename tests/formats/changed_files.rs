//! A file that changes while it is served gives an error, never other weights.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use skein_model::{Checkpoint, Lora, Weights};
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{GenerateRequest, TokenIds};

use super::files::{Folder, kept};
use super::{V7, fingerprint};
use crate::support::process::Server;
use crate::support::{assert_mentions, greedy, until};

/// A file is usually older than the process that serves it. A copy that was made just now could get the same time from
/// the system's coarse clock as the write that follows.
fn make_old(path: &str) {
    let file = File::options().write(true).open(path).unwrap();
    file.set_modified(SystemTime::now() - Duration::from_secs(60)).unwrap();
}

fn overwrite(path: &str) {
    let mut bytes = fs::read(path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle..middle + 1000].fill(0);
    fs::write(path, bytes).unwrap();
}

fn truncate(path: &str) {
    fs::write(path, "").unwrap();
}

#[test]
fn a_write_into_any_kind_of_file_fails_the_next_read() {
    let files = [
        (V7, "v7.pth"),
        ("formats/v7-q8_0.gguf", "v7-q8_0.gguf"),
        ("formats/v4-hf", "model.safetensors"),
        ("formats/v7-fla", "model-00002-of-00003.safetensors"),
    ];
    for (fixture, name) in files {
        for change in [overwrite, truncate] {
            let folder = Folder::of(fixture);
            make_old(&folder.path(name));
            let model = Checkpoint::open(&folder.path("")).unwrap();
            change(&folder.path(name));
            assert_mentions(&model.fingerprint().unwrap_err().to_string(), &[name, "has changed", "restart"]);
        }
    }

    let folder = Folder::of("formats/v7-lora.pth");
    let lora = Lora::open(&folder.path("v7-lora.pth")).unwrap();
    let model = Checkpoint::open(&kept(V7)).unwrap().merged(&lora, 32.).unwrap();
    truncate(&folder.path("v7-lora.pth"));
    assert_mentions(&model.fingerprint().unwrap_err().to_string(), &["v7-lora.pth", "has changed"]);
}

#[test]
fn what_was_read_before_a_write_stays_as_it_was() {
    let folder = Folder::of(V7);
    let read = |path: &str| Checkpoint::open(path).unwrap().read("head.weight", 0..259).unwrap();
    let before = read(&folder.path("v7.pth"));
    truncate(&folder.path("v7.pth"));
    assert_eq!(before, read(&kept(V7)));
}

#[test]
fn a_file_may_be_replaced_by_renaming_or_be_deleted() {
    let folder = Folder::of(V7);
    let path = folder.path("v7.pth");
    let replaced = Checkpoint::open(&path).unwrap();
    fs::rename(folder.copy("shapes/v6.pth", "new"), &path).unwrap();
    let deleted = Checkpoint::open(&path).unwrap();
    fs::remove_file(&path).unwrap();
    assert_eq!(replaced.fingerprint().unwrap(), fingerprint(&kept(V7)));
    assert_eq!(deleted.fingerprint().unwrap(), fingerprint(&kept("shapes/v6.pth")));
}

#[tokio::test]
async fn a_pool_serves_the_weights_that_it_has_and_says_why_it_loads_no_more() {
    for change in [overwrite, truncate] {
        let folder = Folder::of(V7);
        let path = folder.path("v7.pth");
        make_old(&path);
        let log = folder.path("log");
        let mut command = crate::support::process::skein(&["serve", "--model", &path, "--cache-slots", "0"]);
        let server = Server::spawn_with_log(&mut command, File::create(&log).unwrap().into());
        let worker = server.worker(&[]);
        let client = server.ready().await;
        let prompt = Prompt::Tokens(TokenIds { ids: vec![5, 80, 33] });
        let request = GenerateRequest { top_logprobs: Some(2), ..greedy(prompt, 4) };
        let before = client.generate(request.clone()).await.unwrap();

        change(&path);
        assert_eq!(client.generate(request).await.unwrap(), before);
        drop(worker);
        let _replacement = server.worker(&[]);
        until("the log says why", async || fs::read_to_string(&log).unwrap().contains("has changed since")).await;
        assert!(!client.status().await.unwrap().ready);
    }
}
