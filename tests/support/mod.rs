pub(crate) mod models;
pub(crate) mod pipeline;
pub(crate) mod pool;
pub(crate) mod process;

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{Chat, ChatMessage, GenerateRequest, Role, Sampling};
use skein_worker::{BackendChoice, Device};

/// Makes a test for each back end out of an `async fn(Device)`.
macro_rules! on_every_backend {
    ($($check:ident),+ $(,)?) => {$(
        mod $check {
            use skein_worker::BackendChoice;
            use crate::support::device;

            #[tokio::test(flavor = "multi_thread")]
            async fn cpu() {
                super::$check(device(BackendChoice::Cpu)).await
            }

            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs a GPU"]
            async fn gpu() {
                super::$check(device(BackendChoice::Cuda)).await
            }

            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs a GPU"]
            async fn gpu_portable() {
                super::$check(device(BackendChoice::PortableCuda)).await
            }
        }
    )+};
}

/// Opened once for all tests, so that the kernels are compiled once.
pub(crate) fn device(choice: BackendChoice) -> Device {
    static OPENED: [std::sync::OnceLock<Device>; 4] = [const { std::sync::OnceLock::new() }; 4];
    OPENED[choice as usize].get_or_init(|| Device::open(choice, 0).unwrap()).clone()
}

/// A file of the conformance data that is not kept in this repository. Without it, the test says that it is skipped.
pub(crate) fn external(file: &str) -> Option<PathBuf> {
    let path = std::env::var_os("SKEIN_TEST_CONFORMANCE").map(|folder| PathBuf::from(folder).join(file));
    if path.is_none() {
        assert!(std::env::var_os("SKEIN_TEST_NO_SKIPS").is_none(), "SKEIN_TEST_CONFORMANCE is not set");
        // The test runner would swallow `eprintln!`.
        let _ = writeln!(std::io::stderr(), "SKIPPED: {file} needs SKEIN_TEST_CONFORMANCE (see CONTRIBUTING.md)");
    }
    path
}

/// Waits for a condition. The limit only turns a hang into a failure.
pub(crate) async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition().await {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub(crate) fn greedy(prompt: Prompt, max_tokens: u32) -> GenerateRequest {
    GenerateRequest {
        prompt: Some(prompt),
        max_tokens: Some(max_tokens),
        sampling: Some(Sampling { temperature: Some(0.), ..Default::default() }),
        ..Default::default()
    }
}

pub(crate) fn ask(message: &str) -> GenerateRequest {
    let messages = vec![ChatMessage { role: Role::User.into(), content: message.into() }];
    greedy(Prompt::Chat(Chat { messages, think: false }), 2000)
}

/// A stream that goes on for longer than any test.
pub(crate) fn endless() -> GenerateRequest {
    GenerateRequest { ignore_end_of_text: true, ..greedy(Prompt::Text("Once".into()), 65_536) }
}

/// The built-in model's answer to "Count to N."
pub(crate) fn counting(to: usize) -> String {
    (1..=to).map(|number| number.to_string()).collect::<Vec<_>>().join(", ") + "."
}

#[track_caller]
pub(crate) fn assert_mentions(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "expected {parts:?} in: {text}");
}
