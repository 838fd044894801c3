//! `skein batch`, and files as people really save them.

use serde_json::{Value, json};

use crate::support::models::{file_with, path};
use crate::support::process::{Server, run, run_with, serve, skein};
use crate::support::{assert_mentions, until};

const ROWS: &str = r#"{"id": "sum", "messages": [{"role": "user", "content": "Repeat: 世界 🚀"}]}
{"prompt": "User: What is 1 + 1?\n\nAssistant: ", "continuations": ["3", "2"]}
{"id": 7, "promt": "x"}
not JSON
{"prompt": [999]}
{"score": "It was"}
{"embed": "It was", "layer": 0}
"#;

/// The same text in each encoding.
fn as_saved(text: &str) -> [Vec<u8>; 4] {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let little = windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    [little[2..].into(), little, windows.encode_utf16().flat_map(u16::to_be_bytes).collect(), windows.into()]
}

fn rows(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn each_row_gets_its_result_or_its_error_in_any_encoding() {
    let (server, _) = serve(&["--workers", "1", "--cache-slots", "0"]).await;
    let batch = |bytes: &[u8]| {
        let finished = run(&["batch", path(&file_with(bytes)), "--server", &server.address, "--temperature", "0"]);
        assert_mentions(&finished.stderr, &["7 rows, of which 3 failed"]);
        rows(&finished.stdout)
    };
    let mut clean = batch(ROWS.as_bytes());
    assert_eq!(
        [&clean[0]["id"], &clean[0]["text"], &clean[1]["best"], &clean[2]["id"]],
        [&json!("sum"), &json!("世界 🚀"), &json!("2"), &json!(7)]
    );
    for (row, cause) in clean[2..5].iter().zip(["`promt`", "not a JSON object", "id 999"]) {
        assert_mentions(row["error"].as_str().unwrap(), &[cause]);
    }
    assert_eq!([&clean[5]["logprobs"], &clean[6]["embedding"]].map(|list| list.as_array().unwrap().len()), [6, 192]);

    clean.iter_mut().zip(0..).for_each(|(row, index)| row["line"] = (2 * index + 1).into());
    for bytes in as_saved(&ROWS.replace('\n', "\n \n")) {
        assert_eq!(batch(&bytes), clean);
    }
}

#[test]
fn prompts_and_settings_are_the_same_in_any_encoding() {
    let tokenize = |settings: &[u8], text: &[u8]| {
        run_with(&mut skein(&["tokenize", "--config", path(&file_with(settings))]), text).json()
    };
    let (settings, text) = ("tokenizer = \"world\"\n\njson = true\n", "A 世界\n\n🚀\n");
    let clean = tokenize(settings.as_bytes(), text.as_bytes());
    for (settings, text) in as_saved(settings).iter().zip(as_saved(text)) {
        assert_eq!(tokenize(settings, &text), clean);
    }
}

#[tokio::test]
async fn a_run_that_was_killed_goes_on_where_it_was() {
    let (server, _) = serve(&["--workers", "1", "--cache-slots", "0"]).await;
    let input: String =
        (0..30).map(|id| format!("{}\n", json!({ "id": id, "prompt": format!("{id}, "), "max_tokens": 12 }))).collect();
    let (input, output) = (file_with(input.as_bytes()), file_with(b""));
    let args = ["batch", path(&input), "--server", &server.address, "--temperature", "0"];
    let (expected, into_file) =
        (run(&args).stdout, [&args[..], &["--output", path(&output), "--concurrency", "1"]].concat());
    let written = || std::fs::read_to_string(&output).unwrap();

    let first = Server {
        child: skein(&into_file).stderr(std::process::Stdio::null()).spawn().unwrap(),
        address: String::new(),
    };
    until("some rows are done", async || written().lines().count() >= 3).await;
    drop(first);
    // The first row is marked, to see that it is not run again, and the last is cut off.
    let mark = |text: &str| text.replacen("\"id\":0", "\"id\":-1", 1);
    std::fs::write(&output, mark(&written()[..written().len() - 9])).unwrap();
    assert!(run(&into_file).succeeded);
    assert_eq!(written(), mark(&expected));

    assert_mentions(run(&[&into_file[..], &["--top-k", "3"]].concat()).error(), &["line 1", "options"]);
    assert_eq!(written(), mark(&expected));

    let other = file_with(b"{\"prompt\": \"x\"}");
    for victim in [&output, &other] {
        let before = std::fs::read(victim).unwrap();
        assert_mentions(run(&["batch", path(&other), "--output", path(victim)]).error(), &["name another file"]);
        assert_eq!(std::fs::read(victim).unwrap(), before);
    }
}

/// What a release wrote must be taken up by every later one. Never make these results anew.
#[test]
fn stored_results_are_resumed() {
    let stored = include_bytes!("fixtures/batch/results.jsonl");
    let output = file_with(stored);
    let options = ["--temperature", "0", "--max-tokens", "4", "--logit-bias", "9=1,8=-1.5", "--stop", "x"];
    let finished =
        run(&[&["batch", "tests/fixtures/batch/rows.jsonl", "--output", path(&output)], &options[..]].concat());
    assert!(finished.succeeded, "{}", finished.stderr);
    assert_eq!(std::fs::read(&output).unwrap(), stored);
}
