pub(crate) mod coordinators;
pub(crate) mod http;
pub(crate) mod models;
pub(crate) mod pipeline;
pub(crate) mod pool;
pub(crate) mod process;
pub(crate) mod replies;
pub(crate) mod s3;
pub(crate) mod states;

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{Chat, ChatMessage, GenerateRequest, Role, Sampling};
use skein_worker::{BackendChoice, Device};

/// Makes a test for each back end out of an `async fn(Device)`. One that is marked `+ wgpu` is quick enough to run on
/// any WGPU adapter, lavapipe included.
macro_rules! on_every_backend {
    ($($check:ident $(+ $wgpu:ident)?),+ $(,)?) => {$(
        mod $check {
            use skein_worker::{BackendChoice, CudaKernels, WgpuPath};
            use crate::support::{device, on_gpu};

            #[tokio::test(flavor = "multi_thread")]
            async fn cpu() {
                super::$check(device(BackendChoice::Cpu)).await
            }

            $(#[tokio::test(flavor = "multi_thread")]
            async fn $wgpu() {
                let Some(device) = crate::support::any_wgpu() else { return };
                super::$check(device).await
            })?

            on_every_backend!(@gpu $check:
                gpu = BackendChoice::Cuda(CudaKernels::Auto),
                gpu_sm75 = BackendChoice::Cuda(CudaKernels::Sm75),
                gpu_sm80 = BackendChoice::Cuda(CudaKernels::Sm80),
                gpu_sm120 = BackendChoice::Cuda(CudaKernels::Sm120),
                gpu_wgpu_portable = on_gpu(WgpuPath::Portable),
                gpu_wgpu_f16 = on_gpu(WgpuPath::F16),
                gpu_wgpu_subgroups = on_gpu(WgpuPath::Subgroups),
                gpu_wgpu_matrices = on_gpu(WgpuPath::Matrices)
            );
        }
    )+};
    (@gpu $check:ident: $($name:ident = $choice:expr),+) => {$(
        #[tokio::test(flavor = "multi_thread")]
        #[ignore = "needs a GPU"]
        async fn $name() {
            super::$check(device($choice)).await
        }
    )+};
}

/// Opened once for all tests, so that the kernels are compiled once.
fn open(choice: BackendChoice) -> skein_model::Result<Device> {
    static OPENED: std::sync::Mutex<Vec<(BackendChoice, Device)>> = std::sync::Mutex::new(Vec::new());
    let mut opened = OPENED.lock().unwrap();
    if let Some((_, device)) = opened.iter().find(|(known, _)| *known == choice) {
        return Ok(device.clone());
    }
    Device::open(choice, 0).inspect(|device| opened.push((choice, device.clone())))
}

pub(crate) fn device(choice: BackendChoice) -> Device {
    open(choice).unwrap()
}

pub(crate) fn on_gpu(path: skein_worker::WgpuPath) -> BackendChoice {
    BackendChoice::Wgpu(skein_worker::WgpuOptions { path: Some(path), ..Default::default() })
}

/// The options that have a server compute on that device. None of them chooses Turing's kernels, or a path of WGPU.
pub(crate) fn device_flags(device: &Device) -> [&'static str; 4] {
    let class = ["sm80", "sm120"].into_iter().find(|class| device.name().contains(class));
    ["--backend", device.backend(), "--cuda-kernels", class.unwrap_or("auto")]
}

/// Whether it is a WGPU adapter like lavapipe, which has time for only a share of a check's cases.
pub(crate) fn is_software(device: &Device) -> bool {
    device.name().contains("on the CPU")
}

/// Without an adapter, the test says that it is skipped.
pub(crate) fn any_wgpu() -> Option<Device> {
    let skip = |why: &skein_model::Error| {
        assert!(std::env::var_os("SKEIN_TEST_NO_SKIPS").is_none(), "{why}");
        let _ = writeln!(std::io::stderr(), "SKIPPED: {why} (see CONTRIBUTING.md)");
    };
    open(BackendChoice::WGPU).inspect_err(skip).ok()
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
    let messages = vec![ChatMessage { role: Role::User.into(), content: message.into(), ..Default::default() }];
    greedy(Prompt::Chat(Chat { messages, ..Default::default() }), 2000)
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
