//! Models by name, against a mock of the hub.

mod mock;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::support::process::{Finished, run_with, skein};
use crate::support::{assert_mentions, until};
use mock::{Fault, Mock, hash};

const MODEL: &str = "geese/models/v7.pth";

/// Someone with an empty cache.
struct User {
    hub: Mock,
    home: TempDir,
}

impl User {
    /// The repository has these files, each a copy of a fixture.
    fn of(repository: &str, files: &[(&str, &str)]) -> Self {
        let files = files.iter().map(|&(name, source)| (name.into(), fixture(source)));
        Self { hub: Mock::start(repository, files), home: TempDir::new().unwrap() }
    }

    fn new() -> Self {
        let files = [("a.pth", "shapes/v4.pth"), ("b c/v 6.pth", "shapes/v6.pth"), ("v7.pth", "shapes/v7.pth")];
        Self::of("geese/models", &files)
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = skein(args);
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("HF_") || name.starts_with("HUGGING")) {
            command.env_remove(name);
        }
        command.env("HF_ENDPOINT", &self.hub.hub).env("HF_HOME", self.home.path()).env("NO_PROXY", "127.0.0.1");
        command
    }

    fn inspect(&self, model: &str, variables: &[(&str, &str)]) -> Finished {
        run_with(self.command(&["inspect", "--json", "--model", model]).envs(variables.iter().copied()), b"")
    }

    fn fail(&self, faults: &[(&'static str, Fault)]) {
        self.hub.state().faults = faults.iter().copied().collect();
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--geese--models").join(path)
    }

    fn blob(&self) -> PathBuf {
        self.cached("blobs").join(hash(&fixture("shapes/v7.pth")))
    }

    /// Where each request for a large file began.
    fn starts(&self) -> Vec<usize> {
        self.hub.take("/store/").iter().map(|request| request.from).collect()
    }
}

fn fixture(name: &str) -> Vec<u8> {
    fs::read(Path::new("tests/fixtures").join(name)).unwrap()
}

#[test]
fn a_file_comes_into_the_standard_cache_once_and_then_starts_offline() {
    let user = User::new();
    assert_mentions(user.inspect(MODEL, &[("HF_HUB_OFFLINE", "1")]).error(), &["HF_HUB_OFFLINE", "is not in"]);
    let first = user.inspect(MODEL, &[]);
    assert_eq!(first.json()["name"], "v7.pth");
    assert_mentions(&first.stderr, &["Downloading", "v7.pth"]);
    assert_eq!(user.starts(), [0]);

    let commit = fs::read_to_string(user.cached("refs/main")).unwrap();
    assert_eq!(commit, user.hub.state().commit());
    let link = fs::read_link(user.cached(&format!("snapshots/{commit}/v7.pth"))).unwrap();
    assert_eq!(link, Path::new("../../blobs").join(user.blob().file_name().unwrap()));
    assert_eq!(fs::read(user.blob()).unwrap(), fixture("shapes/v7.pth"));

    // The branch moves on for another file's sake.
    user.hub.state().files.insert("README.md".into(), b"New".into());
    assert_eq!(user.inspect("geese/models/b c", &[]).json()["version"], "6");
    user.hub.take("");
    assert_eq!(user.inspect(MODEL, &[("HF_HUB_OFFLINE", "yes")]).json(), first.json());
    assert!(user.hub.take("").is_empty());

    user.fail(&[("/api/", Fault::CutAfter(0))]);
    let unreachable = user.inspect(MODEL, &[]);
    assert_eq!((unreachable.json(), user.hub.take("").len()), (first.json(), 1));
    assert_mentions(&unreachable.stderr, &["Using the cached"]);
    user.fail(&[("/tree/", Fault::Status(429, "retry-after: 1\r\n"))]);
    assert_eq!((user.inspect(MODEL, &[]).json(), user.hub.take("").len()), (first.json(), 2));

    assert_eq!((user.inspect(MODEL, &[]).json(), user.starts()), (first.json(), vec![]));
}

#[test]
fn a_folder_brings_its_shards_and_tokenizer_and_nothing_else() {
    let user = User::of("geese/models", &[("pytorch_model.bin", "shapes/v4.pth"), ("README.md", "README.md")]);
    for entry in fs::read_dir("tests/fixtures/formats/v7-fla").unwrap().map(Result::unwrap) {
        user.hub.state().files.insert(entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap());
    }
    user.hub.state().files.insert("rwkv_vocab.txt".into(), b"258 'a' 1".into());
    let model = user.inspect("geese/models", &[]).json();
    assert_eq!([&model["name"], &model["version"], &model["tokenizer"]], ["models", "7", "rwkv_vocab.txt"]);
    assert_eq!(user.hub.take("/resolve/").len(), 6);
    assert_eq!(user.inspect("geese/models", &[("HF_HUB_OFFLINE", "1")]).json(), model);

    // A copy that lacks a shard is none, so the hub is asked again.
    let commit = user.hub.state().commit();
    fs::remove_file(user.cached(&format!("snapshots/{commit}/model-00002-of-00003.safetensors"))).unwrap();
    user.fail(&[("/api/", Fault::Status(503, ""))]);
    assert_eq!(user.inspect("geese/models", &[]).json(), model);
}

#[test]
fn a_lora_and_a_tokenizer_come_by_name_too() {
    let lora =
        ["adapter_config.json", "adapter_model.safetensors"].map(|name| (name, format!("formats/v7-lora-peft/{name}")));
    let user = User::of("geese/models", &lora.each_ref().map(|(name, source)| (*name, source.as_str())));
    user.hub.state().files.insert("words/vocab.txt".into(), b"1 'a' 1\n258 'b' 1".into());
    let score = |flags: &[&str]| {
        run_with(user.command(&["score", "--json", "--model", "tests/fixtures/shapes/v7.pth"]).args(flags), b"").json()
    };
    assert_eq!(
        score(&["--lora", "geese/models", "--tokenizer", "geese/models/words", "ab"]),
        score(&["--lora", "tests/fixtures/formats/v7-lora-peft", "--tokens", "0,1,258"])
    );
}

#[test]
fn a_size_means_the_newest_model_of_that_size() {
    let names = [
        "rwkv7-g1d-0.1b-20260129-ctx8192.pth",
        "rwkv7-g1a-1.5b-20260101-ctx8192.pth",
        "rwkv7-g1a2-1.5b-20260301-ctx8192.pth",
        "rwkv7-g1z-1.5b-20250101-ctx8192.pth",
        "rwkv7-g1z-11.5b-20270101-ctx8192.pth",
        "rwkv7a-g1b-1.5b-20270101-ctx8192.pth",
    ];
    let user = User::of("BlinkDL/rwkv7-g1", &names.map(|name| (name, "shapes/v4.pth")));
    let chosen = user.inspect("1.5b", &[]);
    assert_eq!(chosen.json()["name"], names[2]);
    let pinned = chosen.stderr.split_whitespace().find(|word| word.starts_with("1.5b@")).unwrap();
    user.hub.state().files.insert("README.md".into(), b"New".into());
    assert!(user.inspect(&format!("BlinkDL/rwkv7-g1/{}", names[1]), &[]).succeeded);
    assert_eq!(user.inspect("1.5B", &[("HF_HUB_OFFLINE", "1")]).json()["name"], names[2]);
    assert_eq!(user.inspect(pinned, &[("HF_HUB_OFFLINE", "1")]).json()["name"], names[2]);
    assert_mentions(user.inspect("9b", &[]).error(), &["0.1b, 1.5b, 11.5b"]);
}

#[test]
fn a_state_follows_a_size_to_its_next_release() {
    let user = User::of("BlinkDL/rwkv7-g1", &[("rwkv7-g1a-1.5b-20260101-ctx8192.pth", "shapes/v6.pth")]);
    let store = user.home.path().join("states");
    let skein = |args: &[&str]| {
        run_with(user.command(args).args(["--json", "--model", "1.5b", "--state-store"]).arg(&store), b"").json()
    };
    skein(&["state", "create", "--name", "s", "--tokens", "1,2,3,4"]);
    user.hub.state().files.insert("rwkv7-g1b-1.5b-20260201-ctx8192.pth".into(), fixture("shapes/v7.pth"));
    let reply = |args: &[&str]| skein(&[&["generate", "--temperature", "0", "--max-tokens", "8"], args].concat());
    assert_eq!(reply(&["--state", "s", "--tokens", "5"])["tokens"], reply(&["--tokens", "1,2,3,4,5"])["tokens"]);
}

#[test]
fn a_cut_or_stalled_connection_resumes() {
    let user = User::new();
    // Progress earns more tries than the five that failures get.
    let cuts = [("/store/", Fault::CutAfter(1000)); 6];
    user.fail(&[&cuts[..], &[("/store/", Fault::StallAfter(500)), ("/store/", Fault::IgnoreRange)]].concat());
    assert_eq!(user.inspect(MODEL, &[("HF_HUB_DOWNLOAD_TIMEOUT", "2")]).json()["version"], "7");
    assert_eq!(user.starts(), [0, 1000, 2000, 3000, 4000, 5000, 6000, 6500]);
}

#[tokio::test]
async fn a_second_process_waits_for_the_first_and_takes_over_when_that_is_killed() {
    let user = User::new();
    user.fail(&[("/store/", Fault::StallAfter(5000))]);
    let spawn = |log: &Path| {
        let mut command = user.command(&["inspect", MODEL]);
        command.env("HF_HUB_DOWNLOAD_TIMEOUT", "600").stdout(Stdio::null()).stderr(fs::File::create(log).unwrap());
        command.spawn().unwrap()
    };
    let (partial, log) = (user.blob().with_extension("incomplete"), user.home.path().join("log"));
    let mut first = spawn(&log);
    until("a part has come", async || partial.metadata().is_ok_and(|file| file.len() == 5000)).await;
    let mut second = spawn(&log);
    until("the second waits", async || fs::read_to_string(&log).unwrap().contains("another process")).await;
    first.kill().unwrap();
    assert!(!first.wait().unwrap().success() && second.wait().unwrap().success());
    assert_eq!(user.starts(), [0, 5000]);
}

#[test]
fn a_wrong_hash_leaves_nothing_behind() {
    let user = User::new();
    user.fail(&[("/store/", Fault::FlipAByte)]);
    assert_mentions(user.inspect(MODEL, &[]).error(), &["v7.pth", "hash", &hash(&fixture("shapes/v7.pth"))]);
    assert_eq!(fs::read_dir(user.cached("blobs")).unwrap().count(), 0);

    fs::write(user.blob().with_extension("incomplete"), "left by a crash").unwrap();
    assert_eq!((user.inspect(MODEL, &[]).succeeded, user.starts()), (true, vec![0, 15, 0]));

    user.hub.state().files.insert("vocab.txt".into(), b"1 'a' 1".into());
    user.fail(&[("vocab.txt", Fault::FlipAByte)]);
    assert_mentions(user.inspect("geese/models/a.pth", &[]).error(), &["vocab.txt", "hash"]);
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let user = User::new();
    fs::write(user.home.path().join("token"), "from-file\r\n").unwrap();
    for (model, variable, token) in [(MODEL, "", "Bearer from-file"), ("geese/models/a.pth", "secret", "Bearer secret")]
    {
        assert!(user.inspect(model, &[("HF_TOKEN", variable)]).succeeded);
        let (stored, asked): (Vec<_>, Vec<_>) =
            user.hub.take("").into_iter().partition(|request| request.target.starts_with("/store/"));
        assert!(stored.len() == 1 && stored[0].authorization.is_none());
        assert!(asked.iter().all(|request| request.authorization.as_deref() == Some(token)));
    }
}

#[test]
fn refusals_name_the_way_out() {
    let user = User::new();
    let limited = Fault::Status(429, "retry-after: 0\r\n");
    let cases: [(&[_], &[_]); 7] = [
        (&[("/api/", Fault::Status(401, ""))], &["401", "HF_TOKEN"]),
        (&[("/resolve/", Fault::Status(403, ""))], &["403", "gated"]),
        (&[("/resolve/", Fault::Status(404, ""))], &["404", "v7.pth"]),
        (&[("/api/", limited); 5], &["429", "later"]),
        (&[("/api/", Fault::Status(429, "ratelimit: \"api\";r=0;t=9999\r\n"))], &["429"]),
        (&[("/api/", Fault::Body("<html>Sign in to the Wi-Fi"))], &["does not answer as a hub does"]),
        (&[("/api/", Fault::Body(r#"{"sha": "../.."}"#))], &["no hash"]),
    ];
    for (faults, causes) in cases {
        user.fail(faults);
        assert_mentions(user.inspect(MODEL, &[]).error(), causes);
    }
    assert_mentions(user.inspect("geese/other", &[]).error(), &["geese/other", "404"]);
    assert_mentions(user.inspect("geese/models/v8.pth", &[]).error(), &["no \"v8.pth\"", "v7.pth"]);
    assert_mentions(user.inspect("geese/models", &[]).error(), &["several models", "a.pth", "v7.pth"]);
    user.hub.state().files.insert("../escape.pth".into(), fixture("shapes/v7.pth"));
    assert_mentions(user.inspect("geese/models/../escape.pth", &[]).error(), &["has no"]);

    user.hub.state().model_type = Some("gpt2");
    assert_mentions(user.inspect(MODEL, &[]).error(), &["architecture is \"gpt2\""]);
    assert!(user.starts().is_empty());

    user.hub.state().model_type = None;
    user.fail(&[("/api/", limited), ("/tree/", Fault::Status(503, "")), ("/store/", limited)]);
    assert!(user.inspect(MODEL, &[]).succeeded);
}

#[test]
fn a_real_file_comes_from_the_hub() {
    if std::env::var_os("SKEIN_TEST_NO_SKIPS").is_none() {
        let _ = writeln!(std::io::stderr(), "SKIPPED: the real hub is asked only under SKEIN_TEST_NO_SKIPS");
        return;
    }
    let cache = TempDir::new().unwrap();
    let mut command = skein(&["tokenize", "--tokenizer", "openai-community/gpt2/tokenizer.json", "Hello world"]);
    let finished = run_with(command.env("HF_HUB_CACHE", cache.path()), b"");
    assert_eq!(finished.stdout, "15496,995\n", "{}", finished.stderr);
}

#[test]
fn what_is_pulled_is_listed_under_a_name_that_opens_it_offline() {
    let user = User::new();
    for folder in ["v7-fla", "v7-lora-peft"] {
        for entry in fs::read_dir(format!("tests/fixtures/formats/{folder}")).unwrap().map(Result::unwrap) {
            let path = format!("{folder}/{}", entry.file_name().display());
            user.hub.state().files.insert(path, fs::read(entry.path()).unwrap());
        }
    }
    user.hub.state().files.insert("other.bin".into(), b"Not a model of RWKV.".into());
    let model = |args: &[&str]| run_with(user.command(&["model", "--json"]).args(args), b"");
    assert_eq!(model(&["list", "--cached"]).json()["models"], serde_json::json!([]));

    let path = model(&["pull", MODEL]).json()["path"].take();
    assert_eq!(fs::read(path.as_str().unwrap()).unwrap(), fixture("shapes/v7.pth"));
    let first_commit = user.hub.state().commit();
    user.hub.state().files.extend([("v7.pth".into(), fixture("shapes/v6.pth")), ("README.md".into(), b"New".into())]);
    for source in [MODEL, "geese/models/v7-fla", "geese/models/v7-lora-peft"] {
        model(&["pull", source]).json();
    }
    assert_mentions(model(&["pull", "geese/models/other.bin"]).error(), &["cannot run it"]);
    assert_mentions(model(&["pull", "tiny"]).error(), &["not on Hugging Face"]);

    let listed = model(&["list", "--cached"]).json()["models"].take();
    let listed = listed.as_array().unwrap();
    let rows: Vec<_> = listed.iter().map(|row| ["source", "kind"].map(|key| row[key].as_str().unwrap())).collect();
    let older = format!("geese/models@{first_commit}/v7.pth");
    let expected = [
        ["geese/models/v7-fla", "RWKV-7"],
        ["geese/models/v7-lora-peft", "LoRA"],
        [MODEL, "RWKV-6"],
        [&older, "RWKV-7"],
    ];
    assert_eq!(rows, expected);
    assert_eq!(listed[3]["bytes"], fixture("shapes/v7.pth").len());
    for [source, kind] in rows.into_iter().filter(|[_, kind]| *kind != "LoRA") {
        assert_eq!(user.inspect(source, &[("HF_HUB_OFFLINE", "1")]).json()["version"], kind["RWKV-".len()..]);
    }
}
