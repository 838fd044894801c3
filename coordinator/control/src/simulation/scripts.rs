//! Short scripts, each about one thing that the pool or the queue should do.

use super::solo::solo;
use super::*;
use crate::{Failure, Update};

const SECOND: Duration = Duration::from_secs(1);

fn world(stages: usize) -> World {
    let model = ModelSettings { stages: Some(stages), ..model() };
    World::new(Settings { snapshot_interval: usize::MAX, ..settings() }, model, 1)
}

/// One worker that serves, with that many slots.
fn serving(slots: usize, settings: Settings) -> World {
    let mut world = World::new(settings, ModelSettings { slots, ..model() }, 1);
    world.join(900, 0.001);
    world.run_for(SECOND);
    world
}

fn stream(world: &mut World, owner: u128, tokens: usize) {
    world.call(0, Owner(owner), vec![plain(vec![3, 4], generate(tokens))]);
    world.run_for(Duration::from_millis(20));
}

fn members(world: &World) -> Vec<Vec<String>> {
    let pipelines = world.control().status().pipelines.into_iter();
    pipelines.map(|pipeline| pipeline.stages.into_iter().map(|stage| stage.worker).collect()).collect()
}

fn is_whole(world: &World, request: usize) -> bool {
    let request = &world.clients.requests[request];
    request.updates == solo(&request.job)
}

#[test]
fn eight_joins_within_three_seconds_make_at_most_two_plans() {
    for seed in 0..50 {
        let mut rng = Rng::with_seed(seed);
        let mut world = world(1 + seed as usize % 2);
        for _ in 0..8 {
            world.join(900, 0.001);
            world.run_for(Duration::from_millis(rng.u64(..3000 / 7)));
        }
        world.run_for(10 * SECOND);
        assert!(world.control().status().totals.plans <= 2 && members(&world).concat().len() == 8);
    }
}

#[test]
fn noise_moves_nothing_but_a_clear_gain_does() {
    let mut world = world(3);
    [0.0011, 0.0009, 0.004].into_iter().for_each(|seconds| _ = world.join(900, seconds));
    world.run_for(5 * SECOND);
    let alike = world.join(900, 0.0036);
    world.run_for(100 * SECOND);
    assert_eq!((world.workers.loads, members(&world)), (3, vec![vec!["2".into(), "0".into(), "1".into()]]));

    world.crash(alike);
    stream(&mut world, 0, 900);
    world.join(900, 0.001);
    world.run_for(100 * SECOND);
    assert_eq!(members(&world), [["0", "1", "4"]]);
    let totals = world.control().status().totals;
    assert_eq!((totals.moved_states, totals.replayed_tokens), (1, 0));
    assert!(is_whole(&world, 0));
}

#[test]
fn a_flapping_worker_is_soon_left_out() {
    let mut world = world(1);
    world.join(900, 0.001);
    for _ in 0..60 {
        let flapper = world.join(900, 0.001);
        world.run_for(5 * SECOND);
        world.crash(flapper);
    }
    // Two tries for each minute that a loss is remembered.
    assert!(world.workers.loads <= 1 + 2 * 5 + 2, "{} loads", world.workers.loads);
}

#[test]
fn a_drain_with_nowhere_to_go_finishes_its_streams_and_new_ones_wait() {
    let mut world = serving(8, settings());
    stream(&mut world, 0, 50);
    world.drain(0);
    stream(&mut world, 0, 50);
    world.run_for(5 * SECOND);
    assert_eq!((world.workers.living().len(), world.clients.requests[1].updates.len()), (0, 0));
    world.join(900, 0.001);
    world.run_for(5 * SECOND);
    assert!(is_whole(&world, 0) && is_whole(&world, 1));
}

#[test]
fn a_second_drain_during_a_handover_does_not_strand_a_stream() {
    let mut world = world(2);
    let workers = [(); 3].map(|()| world.join(900, 0.001));
    world.run_for(5 * SECOND);
    stream(&mut world, 0, 200);
    for &worker in &workers[..2] {
        world.drain(worker);
        world.run_for(Duration::from_millis(50));
    }
    world.run_for(30 * SECOND);
    assert!(is_whole(&world, 0));
}

#[test]
fn a_key_that_holds_every_slot_gives_one_up_and_loses_nothing() {
    let mut world = serving(4, settings());
    (0..4).for_each(|_| stream(&mut world, 0, 3000));
    stream(&mut world, 1, 10);
    world.run_for(2 * SECOND);
    assert!(is_whole(&world, 4) && !is_whole(&world, 0));
    world.run_for(200 * SECOND);
    world.check_the_end();
    assert!((0..4).all(|request| is_whole(&world, request)));
    assert_eq!(world.control().status().totals.moved_states, 1);
}

#[test]
fn the_wait_for_a_slot_is_bounded_but_a_queue_that_moves_fails_nobody() {
    let mut world = serving(1, settings());
    (0..12).for_each(|_| stream(&mut world, 0, 100));
    world.run_for(60 * SECOND);
    assert!((0..12).all(|request| is_whole(&world, request)));

    stream(&mut world, 0, 3000);
    stream(&mut world, 1, 1);
    world.run_for(8 * SECOND);
    assert_eq!(world.clients.requests[13].updates, [Update::Failed(Failure::NoSlot(7 * SECOND))]);
}

#[test]
fn a_call_that_was_admitted_runs_all_its_jobs_through_a_full_queue_and_a_stop() {
    let mut world = serving(1, Settings { max_queued_requests: 2, ..settings() });
    world.call(0, Owner(0), vec![plain(vec![3, 4], generate(20)), plain(vec![3, 4, 5], Task::Save)]);
    (0..3).for_each(|_| stream(&mut world, 0, 20));
    assert_eq!(world.clients.seen["queue full"], 2);
    world.stop(0);
    assert_eq!(world.control().health(world.agenda.now), Health::Stopping);
    world.run_for(3 * SECOND);
    assert!((0..3).all(|request| is_whole(&world, request)));
    assert_eq!(world.control().health(world.agenda.now), Health::Stopped);
}

#[test]
fn a_hung_device_is_noticed_within_the_step_timeout_however_large_the_step() {
    let mut world = serving(8, settings());
    world.break_link(0, LinkFault::HungDevice);
    world.call(0, Owner(0), vec![plain(vec![3; 2000], generate(1))]);
    world.run_for(settings().step_timeout + SECOND / 4);
    assert_eq!(world.control().status().totals.failovers, 1);
}

fn pipelines(world: &World) -> Vec<(String, usize)> {
    world.control().status().pipelines.into_iter().map(|pipeline| (pipeline.model, pipeline.slots)).collect()
}

fn named(name: &str) -> ModelSettings {
    ModelSettings { name: name.into(), ..model() }
}

#[test]
fn a_spare_copy_gives_way_to_a_second_model_and_a_third_disturbs_nothing() {
    let mut world = serving(8, settings());
    world.join(900, 0.001);
    world.run_for(5 * SECOND);
    (0..4).for_each(|_| stream(&mut world, 0, 500));
    world.operator.load(named("b"));
    world.run_for(3 * SECOND);
    assert_eq!(pipelines(&world), [("a".into(), 8), ("b".into(), 8)]);

    let loads = world.workers.loads;
    world.operator.load(named("c"));
    world.run_for(30 * SECOND);
    assert_eq!((world.operator.seen["refused load"], world.workers.loads, pipelines(&world).len()), (1, loads, 2));
    assert!((0..4).all(|request| is_whole(&world, request)));
    assert_eq!(world.control().status().totals.replayed_tokens, 0);
}

#[test]
fn a_model_that_gave_up_slots_to_the_one_it_replaced_gets_them_back_with_no_load() {
    let mut world = World::new(settings(), ModelSettings { slots: 40, ..model() }, 1);
    world.join(840 + 600 + 6 * 20, 0.001);
    world.run_for(SECOND);
    stream(&mut world, 0, 300);
    world.operator.load(ModelSettings { slots: 40, ..model() });
    world.run_for(2 * SECOND);
    assert_eq!(pipelines(&world), [("a".into(), 40), ("a".into(), 20)]);
    world.run_for(30 * SECOND);
    assert_eq!((pipelines(&world), world.workers.loads), (vec![("a".into(), 40)], 2));
}
