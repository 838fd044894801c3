//! Checks one operation against a plain twin at any shape, and times it. CONTRIBUTING.md says how to run it.
//!
//! A case is an operation's name and its settings, as in `matmul quant=int8 tokens=128 rows=4096 columns=4096`.
//! Every operation takes `kernels`, a class of card, and `untimed`, which suits a run under a sanitizer.

mod matmul;
mod recurrence;
mod twins;

use std::collections::HashMap;
use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use half::f16;
use rayon::prelude::*;
use skein_model::Version;
use skein_model::sampling::mix;

use super::{Cuda, CudaKernels, Gpu};

const CLASSES: [CudaKernels; 4] = [CudaKernels::Auto, CudaKernels::Sm75, CudaKernels::Sm80, CudaKernels::Sm120];

#[test]
#[ignore = "needs a GPU"]
fn gpu_times_the_operations_that_are_named() {
    let Ok(cases) = std::env::var("SKEIN_TEST_OPERATIONS") else {
        let _ = writeln!(std::io::stderr(), "SKIPPED: SKEIN_TEST_OPERATIONS names no operations");
        return;
    };
    let cases: Vec<String> = cases.split(';').map(str::to_owned).collect();
    check_all(&cases, true);
}

/// Runs every case, and then fails if any was wrong.
fn check_all(cases: &[String], is_timed: bool) {
    let mut wrong = Vec::new();
    for text in cases {
        let case = Case::parse(text, is_timed);
        let outcome = match text.split_whitespace().next() {
            Some("matmul") => matmul::run(&case),
            Some("wkv7") => recurrence::run(&case, Version::V7),
            Some("arwkv") => recurrence::run(&case, Version::Arwkv),
            Some("wkv6") => recurrence::run(&case, Version::V6),
            Some("gla") => recurrence::run(&case, Version::Rwkv6Qwen2),
            _ => panic!("{text:?} begins with none of matmul, wkv7, arwkv, wkv6 and gla"),
        };
        let Outcome { kernel, error, tolerance, time } = outcome;
        let time = time.map_or(String::new(), |time| format!(", {:.1} µs", 1e6 * time.as_secs_f64()));
        let line = format!("{}: {kernel}, error {error:.1e}{time}", text.trim());
        println!("{line}");
        if error.is_nan() || error > tolerance {
            wrong.push(line);
        }
    }
    assert!(wrong.is_empty(), "{} of {} cases are wrong:\n{}", wrong.len(), cases.len(), wrong.join("\n"));
}

struct Case<'a> {
    settings: HashMap<&'a str, &'a str>,
    is_timed: bool,
}

struct Outcome {
    kernel: String,
    /// The largest relative error of a token's output, or of a state.
    error: f64,
    tolerance: f64,
    time: Option<Duration>,
}

impl<'a> Case<'a> {
    fn parse(text: &'a str, is_timed: bool) -> Self {
        let settings = text.split_whitespace().skip(1).map(|word| word.split_once('=').unwrap_or((word, "")));
        let settings: HashMap<_, _> = settings.collect();
        Self { is_timed: is_timed && !settings.contains_key("untimed"), settings }
    }

    fn has(&self, name: &str) -> bool {
        self.settings.contains_key(name)
    }

    fn number(&self, name: &str, default: usize) -> usize {
        self.settings.get(name).map_or(default, |value| value.parse().expect(name))
    }

    /// The one of `options` that the setting spells, if it is there.
    fn one_of<T: ToString + Copy>(&self, name: &str, options: &[T]) -> Option<T> {
        let value = self.settings.get(name)?;
        Some(*options.iter().find(|option| option.to_string() == *value).expect(name))
    }

    fn gpu(&self) -> Arc<Gpu> {
        open(self.one_of("kernels", &CLASSES).unwrap_or_default()).unwrap()
    }
}

/// Each class is opened once, so that its kernels are loaded once. A card may be too old for a class.
fn open(class: CudaKernels) -> skein_model::Result<Arc<Gpu>> {
    static OPENED: Mutex<Vec<(CudaKernels, Arc<Gpu>)>> = Mutex::new(Vec::new());
    let mut opened = OPENED.lock().unwrap();
    if let Some((_, gpu)) = opened.iter().find(|(known, _)| *known == class) {
        return Ok(gpu.clone());
    }
    let gpu = Arc::new(Gpu::open(0, class)?);
    opened.push((class, gpu.clone()));
    Ok(gpu)
}

/// The same values for the same seed, from `-size` to `size`.
fn random(seed: usize, count: usize, size: f32) -> Vec<f32> {
    let seed = mix(seed as u32 + 1);
    let value = |index: usize| (mix(seed ^ index as u32) as f32 / u32::MAX as f32 * 2. - 1.) * size;
    (0..count).into_par_iter().with_min_len(1 << 14).map(|index| f16::from_f32(value(index)).to_f32()).collect()
}

fn to_f16(values: &[f32]) -> Vec<f16> {
    values.par_iter().with_min_len(1 << 14).map(|&value| f16::from_f32(value)).collect()
}

/// The median time of `work`, which is run once first to warm up.
fn median_time(cuda: &mut Cuda, mut work: impl FnMut(&mut Cuda)) -> Duration {
    let mut times = Vec::new();
    for _ in 0..6 {
        cuda.stream.drain().unwrap();
        let started = Instant::now();
        work(cuda);
        cuda.stream.drain().unwrap();
        times.push(started.elapsed());
    }
    times[1..].sort();
    times[3]
}
