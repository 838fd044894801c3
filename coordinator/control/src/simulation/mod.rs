//! Runs the real state machine against simulated workers and clients on a virtual clock, through seeded schedules of
//! faults.
//!
//! A stage's "state" is a hash of the tokens that it has taken in, and of the slot's adapter at each. So a token that is
//! lost, repeated, or sent to the wrong slot changes all that follows, and so does a state that was moved too early or
//! too late. Whatever goes wrong must have a cause in the schedule: each refusal, each failed request and each failed
//! pipeline is held against what the world really did.

mod clients;
mod network;
mod operator;
mod pools;
mod scripts;
mod solo;
mod stage;
mod workers;
mod world;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use skein_model::sampling::Sampling;

use crate::{Health, InitialState, Job, ModelSettings, Owner, Permit, SamplingParams, Settings, Task};
use solo::state_of;
use workers::{LinkFault, POISON};
use world::World;

/// Mistakes that can be planted, to show that the checks notice them.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Bug {
    // These are in the control plane itself.
    MovesOvertakeSteps,
    SnapshotsAreOffByOne,
    ForgetsTheLastToken,
    // These are in the workers.
    SkipsResets,
    SkipsCopies,
    KeepsASlotsAdapter,
    RestoresAStaleState,
    KeepsParkedStates,
    ObeysOldEpochs,
}

thread_local! {
    static PLANTED: Cell<Option<Bug>> = const { Cell::new(None) };
}

pub(crate) fn is_planted(bug: Bug) -> bool {
    PLANTED.get() == Some(bug)
}

pub(crate) fn model() -> ModelSettings {
    ModelSettings {
        name: "a".into(),
        layers: 6,
        width: 1,
        vocab: 100,
        state_bytes: 1,
        stages: None,
        slots: 8,
        cache_slots: 0,
        adapter: None,
    }
}

pub(crate) fn settings() -> Settings {
    Settings {
        fixed_pool: None,
        prefill_chunk: 16,
        max_queued_requests: 1000,
        max_queued_tokens: 100_000,
        reader_buffer_bytes: 400,
        snapshot_interval: 20,
        snapshot_bytes: 4,
        settle_time: Duration::from_secs(3),
        eviction_timeout: Duration::from_secs(6),
        step_timeout: Duration::from_secs(2),
        pipeline_timeout: Duration::from_secs(20),
        queue_timeout: Duration::from_secs(7),
        reader_timeout: Duration::from_secs(8),
        drain_timeout: Duration::from_secs(10),
    }
}

pub(crate) fn plain(prompt: Vec<u32>, task: Task) -> Job {
    Job { model: 0, initial_state: None, prompt, generated: Vec::new(), checkpoint: None, task }
}

pub(crate) fn generate(max_tokens: usize) -> Task {
    Task::Generate(SamplingParams {
        sampling: Sampling::GREEDY,
        biases: Default::default(),
        max_tokens,
        top_logprobs: None,
        permit: Permit::FREE,
    })
}

/// Prompts often begin alike, and often follow one of two states.
fn random_job(rng: &mut Rng) -> Job {
    let mut prompt = vec![rng.u32(..2); [0, 35, 70][rng.usize(..3)]];
    prompt.extend((0..rng.usize(2..40) >> rng.u8(..4)).map(|_| rng.u32(0..40)));
    prompt.extend([1, 2]);
    let mut task = match rng.u8(..9) {
        0 => Task::Score { from: rng.usize(1..prompt.len()), top_logprobs: rng.bool().then_some(1) },
        1 => Task::Embed { layer: rng.u32(..2) },
        2 => Task::Save,
        _ => generate(rng.usize(1..150)),
    };
    if let Task::Generate(params) = &mut task {
        params.top_logprobs = (rng.u8(..4) == 0).then_some(1);
        params.permit = if rng.u8(..4) == 0 { solo::permit(0) } else { Permit::FREE };
    }
    let id = rng.u32(..5);
    let initial_state = (id < 2).then(|| InitialState { id: id.into(), tensors: state_of(id + 5) });
    let checkpoint = rng.bool().then(|| rng.usize(..=prompt.len()));
    Job { initial_state, checkpoint, ..plain(prompt, task) }
}

fn random_model(name: &str, rng: &mut Rng) -> ModelSettings {
    let cache_slots = rng.usize(..4);
    ModelSettings {
        name: name.into(),
        layers: if name == "a" { 6 } else { 3 },
        stages: [None, Some(1), Some(2), Some(3)][rng.usize(..4)],
        slots: rng.usize(1..8) + cache_slots,
        cache_slots,
        ..model()
    }
}

fn random_settings(rng: &mut Rng) -> Settings {
    Settings {
        prefill_chunk: rng.usize(4..40),
        max_queued_requests: [12, 1000, 1000][rng.usize(..3)],
        max_queued_tokens: [900, 100_000, 100_000][rng.usize(..3)],
        ..settings()
    }
}

/// Runs one schedule. It panics unless every call ends once and rightly, and nothing is left behind.
fn run_schedule(seed: u64) -> World {
    let mut rng = Rng::with_seed(seed);
    let mut world = World::new(random_settings(&mut rng), random_model("a", &mut rng), seed);
    let changes_models = rng.bool();
    let has_adapters = seed.is_multiple_of(3);
    world.workers.has_bad_loads = true;
    for _ in 0..rng.usize(1..6) {
        world.join(rng.u64(300..900), 0.001);
    }
    for _ in 0..rng.usize(20..120) {
        let worker = rng.choice(world.workers.living());
        let request = rng.usize(..=world.clients.requests.len());
        let owner = Owner(rng.u128(..3) / 2);
        let name = ["a", "a", "b", "c"][rng.usize(..4)];
        let model = rng.choice(world.operator.served.values().copied());
        let mut call = |jobs: Vec<Job>| {
            if let Some(model) = model {
                world.call(0, owner, jobs.into_iter().map(|job| Job { model, ..job }).collect());
            }
        };
        match (rng.u8(..40), worker) {
            (0..=3, _) => _ = world.join(rng.u64(300..900), 0.001 * f64::from(rng.u8(1..6))),
            (4..=5, Some(worker)) => world.crash(worker),
            (6, Some(worker)) => world.freeze(worker),
            (7..=9, Some(worker)) => world.drain(worker),
            (10..=11, Some(worker)) => world.break_link(worker, LinkFault::ALL[rng.usize(..LinkFault::ALL.len())]),
            (12..=13, _) => world.cancel(request),
            (14..=15, _) => world.stall_reader(request, Duration::from_secs(rng.u64(..14))),
            (16, _) if rng.u8(..4) == 0 => call(vec![plain(vec![1, POISON, 2], generate(5))]),
            (17..=20, _) => call((0..3).map(|_| random_job(&mut rng)).collect()),
            (25..=28, _) if has_adapters => {
                let name = ["x", "y"][rng.usize(..2)];
                match model.filter(|_| rng.u8(..6) > 0) {
                    Some(base) => world.operator.load_adapter(name, base, rng.u64(1..30)),
                    None => world.operator.unload(name),
                }
            }
            (21..=23, _) if changes_models => world.operator.load(random_model(name, &mut rng)),
            (24, _) if changes_models => world.operator.unload(name),
            _ => call(vec![random_job(&mut rng)]),
        }
        world.run_for(Duration::from_millis(rng.u64(..600) >> rng.u8(..5)));
    }

    // Sometimes help is long in coming.
    if rng.u8(..4) == 0 {
        world.run_for(Duration::from_secs(30));
    }
    let is_stopped = rng.u8(..4) == 0;
    if is_stopped {
        world.stop(0);
        world.call(0, Owner(0), vec![random_job(&mut rng)]);
    }
    world.workers.has_bad_loads = false;
    world.workers.mend_links(&mut world.agenda);
    // From here on, three workers that could each hold all the models are kept up.
    let mut large = Vec::new();
    for _ in 0..90 {
        large.retain(|worker| world.workers.living().contains(worker));
        if large.len() < 3 {
            large.push(world.join(2500, 0.001));
        }
        world.run_for(Duration::from_secs(2));
    }
    world.check_the_end();
    assert_eq!(world.control().health(world.agenda.now), if is_stopped { Health::Stopped } else { Health::Serving });
    let models = world.control().status().models;
    assert!(world.operator.is_idle() && models.len() == world.operator.served.len(), "a model is left over");
    assert!(models.iter().all(|model| model.trouble.is_none()), "a model is not served");
    world
}

/// `SKEIN_TEST_SCHEDULES=10000` runs the full number.
fn schedules() -> u64 {
    std::env::var("SKEIN_TEST_SCHEDULES").map_or(300, |count| count.parse().unwrap())
}

#[test]
fn every_call_ends_once_and_rightly_under_any_schedule() {
    let schedules = schedules();
    let mut seen = BTreeMap::<&str, u64>::new();
    for seed in 0..schedules {
        let world = std::panic::catch_unwind(|| run_schedule(seed)).unwrap_or_else(|_| panic!("seed {seed} failed"));
        let totals = world.control().status().totals;
        let counts =
            [("failover", totals.failovers), ("move", totals.moved_states), ("restore", totals.restored_snapshots)];
        for (what, count) in
            counts.into_iter().chain(world.clients.seen).chain(world.workers.seen).chain(world.operator.seen)
        {
            *seen.entry(what).or_default() += count;
        }
    }
    println!("{seen:?}");
    let common = ["failover", "move", "restore", "cache hit", "pause", "queue full"];
    let rare = [
        "crashed",
        "no pipeline",
        "no slot",
        "slow reader",
        "stopping",
        "slow load",
        "stalled load",
        "located stall",
        "dark return",
        "held output",
        "load",
        "refused load",
        "swap",
        "swap in place",
        "unload",
        "adapter",
        "adapter row",
        "refused adapter",
    ];
    for (kinds, least) in [(&common[..], schedules / 2), (&rare[..], schedules / 100)] {
        for kind in kinds {
            assert!(seen.get(kind).is_some_and(|&count| count >= least), "the schedules hardly reach {kind:?}");
        }
    }
}

#[test]
fn the_simulation_catches_planted_bugs() {
    use Bug::*;
    for bug in [
        MovesOvertakeSteps,
        SnapshotsAreOffByOne,
        SkipsResets,
        SkipsCopies,
        KeepsASlotsAdapter,
        RestoresAStaleState,
        KeepsParkedStates,
    ] {
        PLANTED.set(Some(bug));
        let is_caught = (0..100).any(|seed| std::panic::catch_unwind(|| run_schedule(seed)).is_err());
        PLANTED.set(None);
        assert!(is_caught, "{bug:?} went unnoticed");
    }
}
