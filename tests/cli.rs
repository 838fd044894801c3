//! The command line, as scripts use it.

use serde_json::json;

use crate::support::models::{file_with, ids, path};
use crate::support::process::{Server, run, run_with, serve, skein};
use crate::support::{assert_mentions, counting, until};

const V7: &str = "tests/fixtures/shapes/v7.pth";

#[test]
fn the_readmes_command_counts_and_says_once_that_it_is_a_demonstration() {
    let mut command = skein(&["chat", "--workers", "3", "--temperature", "0", "Count to 30."]);
    let finished = run_with(command.env_remove("SKEIN_BACKEND"), b"");
    assert_eq!(finished.stdout, counting(30) + "\n");
    assert_eq!(finished.stderr.matches("demonstration").count(), 1);
    let report = run(&["doctor", "--json"]).json();
    let has_gpu = report["devices"].as_array().unwrap().iter().any(|device| {
        device["state"] == "ok" && device["backend"] != "cpu" && !device["detail"].to_string().contains("on the CPU")
    });
    assert_eq!(finished.stderr.contains("running on the CPU, because"), !has_gpu);
}

#[tokio::test]
async fn clients_print_one_json_object() {
    let (server, client) = serve(&["--workers", "1"]).await;
    let fingerprint = client.model().await.unwrap().fingerprint;
    let json = |args: &[&str], stdin: &str| {
        run_with(skein(args).args(["--json", "--server", &server.address]), stdin.as_bytes()).json()
    };
    let usage = json!({ "prompt_tokens": 46, "completion_tokens": 4, "cached_tokens": 0 });
    assert_eq!(
        json(&["chat", "--temperature", "0", "--max-tokens", "4"], "\u{feff}Count to 9.\r\n\r\n"),
        json!({ "text": "1, 2", "reasoning": "", "tokens": ids("1, 2"), "finish_reason": "length", "usage": usage, "fingerprint": fingerprint })
    );
    let usage = json!({ "prompt_tokens": 46, "completion_tokens": 2, "cached_tokens": 29 });
    assert_eq!(
        json(&["generate", "--stop", ",", "-"], "User: Count to 9.\n\nAssistant: <think></think>\n"),
        json!({ "text": "1", "tokens": ids("1,"), "finish_reason": "stop", "usage": usage, "fingerprint": fingerprint })
    );
    assert_eq!(json(&["tokenize", "hé"], ""), json!({ "tokens": ids("hé") }));
    let scored = json(&["score", "hi"], "");
    assert_eq!((&scored["tokens"], scored["logprobs"].as_array().unwrap().len()), (&json!([0, 105, 106]), 2));
    assert_eq!(json(&["score", "--tokens", "0,105,106"], ""), scored);
}

#[test]
fn tokenize_and_inspect_need_no_worker() {
    assert_eq!(run(&["tokenize", "--tokenizer", "world", "안녕하세요"]).stdout, "18815,3266,150,19052,18777,18862\n");
    let model = run(&["inspect", V7, "--json", "--tensors"]).json();
    assert_eq!(
        json!([model["layers"], model["width"], model["vocab_size"], model["dtype"]]),
        json!([3, 128, 259, "bf16"])
    );
    assert_eq!(model["tensors"][0], json!({ "name": "emb.weight", "dtype": "bf16", "shape": [259, 128] }));
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let file = file_with(
        "\u{feff}# Settings\r\n\r\nmax_tokens = 2\r\ntemperature = 0\r\njson = true\r\nserver = 'nowhere'\r\nstop = ['x', 'y']\r\n"
            .as_bytes(),
    );
    let length = |args: &[&str], variables: &[(&str, &str)]| {
        let mut command = skein(&["chat", "Count to 9.", "--model", "tiny", "--config", path(&file)]);
        command.args(args).envs(variables.iter().copied()).env("SKEIN_PORT", "tcp://unknown:1").env("SKEIN_SEED", "");
        run_with(&mut command, b"").json()["text"].as_str().unwrap().len()
    };
    assert_eq!(length(&[], &[]), 2);
    assert_eq!(length(&[], &[("SKEIN_MAX_TOKENS", "3")]), 3);
    assert_eq!(length(&["--max-tokens", "4"], &[("SKEIN_MAX_TOKENS", "3")]), 4);

    assert_mentions(run_with(skein(&["chat", "Hi"]).env("SKEIN_TOP_K", "many"), b"").error(), &["SKEIN_TOP_K"]);
    for (settings, cause) in
        [("max_tokenz = 2", "max_tokenz"), ("top-k = 'many'", "top-k"), ("seed = [1, 2]", "one value")]
    {
        assert_mentions(run(&["chat", "Hi", "--config", path(&file_with(settings.as_bytes()))]).error(), &[cause]);
    }
}

#[test]
fn the_wrong_vocabulary_is_refused_at_load() {
    assert_mentions(run(&["serve", "--model", V7, "--tokenizer", "world"]).error(), &["65530", "259"]);
    assert_mentions(run(&["serve", "--model", "random:0.1b", "--tokenizer", "bytes"]).error(), &["256", "65536"]);
    assert_mentions(run(&["serve", "--model", V7, "--tokenizer", "bytes"]).error(), &["256", "259"]);
}

#[test]
fn a_pointer_and_a_cut_off_download_are_told_apart() {
    let (pth, safetensors) = (std::fs::read(V7).unwrap(), std::fs::read("model/tiny/tiny.safetensors").unwrap());
    let cases: [(&[u8], &str); 8] = [
        (&[&safetensors[..], b"\n"].concat(), "after its last tensor"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "Git LFS pointer"),
        (&pth[..pth.len() / 2], "cut off"),
        (&pth[..pth.len() - 1], "cut off"),
        (&safetensors[..safetensors.len() - 1], "cut off"),
        (&safetensors[..100], "cut off"),
        (b"", "cut off"),
        (b"<!DOCTYPE html><title>Not found</title>", "neither"),
    ];
    for (bytes, cause) in cases {
        assert_mentions(run(&["generate", "Hi", "--model", path(&file_with(bytes))]).error(), &[cause]);
    }
}

#[test]
fn failures_name_their_cause() {
    let cases: [(&[&str], &[&str]); 8] = [
        (&["chat", "Hi", "--workers", "7"], &["6 layers", "7 stages"]),
        (&["chat", "Hi", "--workers", "2", "--stages", "3"], &["--stages", "--workers"]),
        (&["chat", "Hi", "--memory", "1MB"], &["does not fit", "--memory"]),
        (&["chat", "Hi", "--model", "missing.pth"], &["missing.pth", "No such file"]),
        (&["chat", "Hi", "--model", "random:9b"], &["7.2b"]),
        (&["generate", "--tokens", "1,999"], &["id 999"]),
        (&["status", "--server", "nowhere"], &["HOST:PORT"]),
        (&["chat", "Hi", "--server", "nowhere", "--quant", "int8"], &["--quant has no effect"]),
    ];
    for (args, parts) in cases {
        assert_mentions(run(args).error(), parts);
    }
}

#[test]
fn bench_times_and_checks_each_case() {
    let report = run(&["bench", "--decode", "3", "--prefill", "40", "--run-time", "0.1", "--json"]).json();
    let cases = report["cases"].as_array().unwrap();
    assert_eq!(
        cases.iter().map(|case| json!([case["kind"], case["size"]])).collect::<Vec<_>>(),
        [json!(["decode", 3]), json!(["prefill", 40])]
    );
    for case in cases {
        for key in ["tokens_per_second", "engine_tokens_per_second", "error", "layer_error", "state_error"] {
            assert!(case[key].as_f64() > Some(0.), "{key}: {case}");
        }
    }
}

#[test]
fn bench_runs_jobs() {
    let flags = ["--simulate", "layer=0", "--runs", "1", "--run-time", "0.01", "--json"];
    let report = run(&[&["bench", "--jobs", "rollouts-logprobs,score,save"], &flags[..]].concat()).json();
    let jobs = report["jobs"].as_array().unwrap();
    assert_eq!(jobs.iter().map(|job| &job["unit"]).collect::<Vec<_>>(), ["reply tokens", "prompt tokens", "states"]);
    assert!(jobs.iter().all(|job| job["per_second"].as_f64() > Some(0.)), "{report}");
    assert_eq!(report["cases"], json!([]));
}

#[tokio::test]
async fn bench_times_a_running_pool() {
    let server = Server::start(&["serve", "--workers", "1", "--slots", "4"]);
    let client = server.client().await;
    until("it is ready", async || client.status().await.unwrap().ready).await;
    let bench = |cases: &[&str]| run(&[&["bench", "--against", &server.address, "--run-time", "0.05"], cases].concat());
    let report = bench(&["--decode", "2", "--context", "300", "--prefill", "300", "--json"]).json();
    assert!(report["cases"][0]["longest_pause_seconds"].as_f64() > Some(0.), "{report}");
    assert!(report["cases"][1]["tokens_per_second"].as_f64() > Some(0.), "{report}");
    assert!(client.status().await.unwrap().totals.unwrap().generated_tokens > 0);
    assert_mentions(bench(&["--decode", "5"]).error(), &["slots for 4 streams"]);
}

#[test]
fn the_manual_lists_every_limit_with_its_default() {
    let help = run(&["serve", "--help"]).stdout;
    let limits: Vec<_> =
        help.split("Limits:").nth(1).unwrap().split("\n\nSecurity").next().unwrap().split("  --").skip(1).collect();
    assert!(limits.len() >= 15);
    for limit in limits {
        let (name, default) =
            (limit.split(' ').next().unwrap(), limit.split("[default: ").nth(1).unwrap().split(']').next().unwrap());
        assert_mentions(include_str!("../docs/cli.md"), &[&format!("| `--{name}` | {default} |")]);
    }
}

#[test]
fn a_last_dash_joins_piped_text_to_the_message() {
    let prompt = |args: &[&str]| run_with(skein(&["chat", "--show-prompt"]).args(args), b"the piped text\r\n").stdout;
    assert!(prompt(&["Repeat", "this:", "-"]).starts_with("User: Repeat this:\nthe piped text\n\n"));
    assert!(prompt(&["-"]).starts_with("User: the piped text\n\n"));
    assert_mentions(&run(&["chat", "--verbose", "Count to 30."]).stderr, &["--model 1.5b", "tokens a second"]);
}

#[test]
fn short_help_fits_a_screen_and_has_an_example() {
    let top = run(&["-h"]).stdout;
    let commands = top.lines().filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let pages: Vec<_> = commands.filter(|&name| name != "help").map(|name| run(&[name, "-h"]).stdout).collect();
    assert!(pages.len() >= 17);
    for page in pages.iter().chain([&top]) {
        assert!(page.lines().count() <= 24 && page.lines().all(|line| line.chars().count() <= 80), "{page}");
        assert_mentions(page, &["Example:", "--help"]);
    }
    assert_mentions(&run(&["chat", "--help"]).stdout, &["--penalty-decay", "--tls-ca", "Example:"]);
}
