//! Runs the real state machine against simulated workers on a virtual clock, through seeded schedules of faults.
//!
//! A stage's "state" is a hash of the tokens that it has read. So a token that is lost, repeated, or read in the wrong
//! slot changes all that follows, and so does a state that was moved too early or too late.

mod scripts;
mod solo;
mod world;

use std::time::Duration;

use fastrand::Rng;
use skein_model::sampling::Sampling;
use skein_proto::security::Owner;

use super::{SamplingParams, Event, Task, InitialState, Permit, Settings, Update, Job};
use solo::{solo, state_of};
use world::{Bug, POISON, World};

pub(super) fn settings() -> Settings {
    Settings {
        layers: 6,
        width: 1,
        vocab: 100,
        stages: None,
        slots: 8,
        cache_slots: 0,
        fixed_pool: None,
        prefill_chunk: 16,
        snapshot_interval: 20,
        max_snapshots: 4,
        settle_time: Duration::from_secs(3),
        step_timeout: Duration::from_secs(2),
        pipeline_timeout: Duration::from_secs(20),
        drain_timeout: Duration::from_secs(10),
    }
}

pub(super) fn plain(prompt: Vec<u32>, task: Task) -> Job {
    Job { owner: Owner(0), initial_state: None, prompt, checkpoint: None, task }
}

pub(super) fn generate(max_tokens: usize, end_of_text: Option<u32>) -> Task {
    let (sampling, biases) = (Sampling::GREEDY, Default::default());
    Task::Generate(SamplingParams { sampling, biases, max_tokens, end_of_text, ranks: None, permit: Permit::FREE })
}

/// Prompts often begin alike, and often follow one of two states.
fn work(rng: &mut Rng, max_tokens: usize) -> Job {
    let opening = std::iter::repeat_n(rng.u32(..2), [0, 35, 70][rng.usize(..3)]);
    let prompt: Vec<_> =
        opening.chain((0..rng.usize(2..40) >> rng.u8(..4)).map(|_| rng.u32(0..40))).chain([1, 2]).collect();
    let mut task = match rng.u8(..9) {
        0 => Task::Score { from: rng.usize(1..prompt.len()), ranks: rng.bool().then_some(1) },
        1 => Task::Embed { layer: rng.u32(..2) },
        2 => Task::Save,
        _ => generate(max_tokens, rng.bool().then_some(0)),
    };
    if let Task::Generate(params) = &mut task {
        params.ranks = (rng.u8(..4) == 0).then_some(1);
        params.permit = if rng.u8(..4) == 0 { solo::permit(0) } else { Permit::FREE };
    }
    let initial_state = Some(rng.u32(..5)).filter(|&id| id < 2).map(|id| InitialState { id: id.into(), tensors: state_of(id + 5) });
    let checkpoint = rng.bool().then(|| rng.usize(..=prompt.len()));
    Job { owner: Owner(rng.usize(..3) / 2), initial_state, prompt, checkpoint, task }
}

/// Runs one schedule. It fails unless every request ends once, rightly, and nothing is left behind.
fn run_schedule(seed: u64, bug: Option<Bug>) -> Result<World, String> {
    let mut rng = Rng::with_seed(seed);
    let stages = Some(rng.usize(..4)).filter(|&stages| stages > 0);
    let (running, cache_slots) = (rng.usize(1..8), rng.usize(..4));
    let settings =
        Settings { stages, slots: running + cache_slots, cache_slots, prefill_chunk: rng.usize(4..40), ..settings() };
    let mut world = World::new(settings, seed);
    world.bug = bug;
    for _ in 0..rng.usize(1..6) {
        world.join(rng.u64(300..900), 0.001);
    }
    for _ in 0..rng.usize(20..120) {
        let (worker, request) = (rng.choice(world.living()), rng.u64(..=world.requests.len() as u64));
        match (rng.u8(..32), worker) {
            (0..=3, _) => _ = world.join(rng.u64(300..900), 0.001 * f64::from(rng.u8(1..6))),
            (4..=5, Some(worker)) => world.crash(worker),
            (6, Some(worker)) => world.hang(worker),
            (7..=9, Some(worker)) => world.send(Event::Drain(worker)),
            (10..=11, _) => world.cancel(request),
            (12..=13, _) => world.send(Event::Pause(request, rng.bool())),
            (14, _) if rng.u8(..4) == 0 => world.submit(plain(vec![1, POISON, 2], generate(5, None))),
            _ => {
                let max_tokens = rng.usize(1..150);
                world.submit(work(&mut rng, max_tokens));
            }
        }
        world.run_for(Duration::from_millis(rng.u64(..600) >> rng.u8(..5)));
    }

    (0..world.requests.len() as u64).for_each(|id| world.send(Event::Pause(id, false)));
    for _ in 0..60 {
        if world.living().len() < 4 {
            world.join(900, 0.001);
        }
        world.run_for(Duration::from_secs(2));
    }
    for (id, request) in world.requests.iter().enumerate() {
        let (expected, got) = (solo(&request.work), &request.updates[..]);
        let is_right = match got.split_last() {
            _ if request.is_cancelled && expected.starts_with(got) => true,
            Some((Update::Failed(_), before)) => expected.starts_with(before) && before.len() < expected.len(),
            _ => got == expected,
        };
        if !is_right {
            return Err(format!("seed {seed}: request {id} got {got:?} instead of {expected:?}"));
        }
    }
    world.is_clean().then_some(world).ok_or_else(|| format!("seed {seed}: a slot, a state or a worker was left behind"))
}

/// `SKEIN_TEST_SCHEDULES=10000` runs the full number.
#[test]
fn every_request_ends_once_and_rightly_under_any_schedule() {
    let schedules = std::env::var("SKEIN_TEST_SCHEDULES").map_or(300, |count| count.parse().unwrap());
    let (mut totals, mut failed, mut all) = ([0; 5], 0, 0);
    for seed in 0..schedules {
        let world = run_schedule(seed, None).unwrap_or_else(|failure| panic!("{failure}"));
        let done = world.control.out.totals;
        let counts = [done.failovers, done.moved_states, done.restored_snapshots, done.replayed_tokens, world.hits];
        totals.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
        let innocent = world.requests.iter().filter(|request| !request.job.prompt.contains(&POISON));
        failed += innocent.filter(|request| matches!(request.updates.last(), Some(Update::Failed(_)))).count();
        all += world.requests.len();
    }
    println!("{all} requests, {failed} innocent ones failed; failovers, moves, restores, replays, hits: {totals:?}");
    assert!(totals.iter().all(|&total| total >= schedules) && failed * 10 < all);
}

#[test]
fn the_simulation_catches_planted_bugs() {
    for bug in [Bug::SkipsResets, Bug::RestoresAStaleState, Bug::KeepsParkedStates, Bug::SkipsCopies] {
        assert!((0..100).any(|seed| run_schedule(seed, Some(bug)).is_err()), "{bug:?} went unnoticed");
    }
}
