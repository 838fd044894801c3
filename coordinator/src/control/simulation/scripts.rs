//! Short scripts about when the pool plans, and when it leaves things alone.

use super::*;

const SECOND: Duration = Duration::from_secs(1);

fn world(stages: usize) -> World {
    World::new(Settings { stages: Some(stages), snapshot_interval: usize::MAX, ..settings() }, 1)
}

fn members(world: &World) -> Vec<Vec<String>> {
    let pipelines = world.control.status().pipelines.into_iter();
    pipelines.map(|pipeline| pipeline.stages.into_iter().map(|stage| stage.worker_id).collect()).collect()
}

#[test]
fn d6_eight_joins_within_three_seconds_make_at_most_two_plans() {
    for seed in 0..50 {
        let (mut rng, mut world) = (Rng::with_seed(seed), world(1 + seed as usize % 2));
        for _ in 0..8 {
            world.join(900, 0.001);
            world.run_for(Duration::from_millis(rng.u64(..3000 / 7)));
        }
        world.run_for(10 * SECOND);
        assert!(world.control.out.totals.plans <= 2 && members(&world).concat().len() == 8);
    }
}

#[test]
fn c8_noise_moves_nothing_but_a_clear_gain_does() {
    let mut world = world(3);
    [0.0011, 0.0009, 0.004].into_iter().for_each(|seconds| _ = world.join(900, seconds));
    world.run_for(5 * SECOND);
    let alike = world.join(900, 0.0036);
    world.run_for(100 * SECOND);
    assert_eq!((world.loads, members(&world)), (3, vec![vec!["2".into(), "0".into(), "1".into()]]));

    world.crash(alike);
    world.submit(Job { task: generate(900, None), ..work(&mut Rng::with_seed(0), 1) });
    world.join(900, 0.001);
    world.run_for(100 * SECOND);
    assert_eq!(members(&world), [["0", "1", "4"]]);
    let totals = world.control.out.totals;
    assert_eq!((totals.moved_states, totals.replayed_tokens), (1, 0));
    assert_eq!(world.requests[0].updates, solo(&world.requests[0].work));
}

#[test]
fn c8_a_flapping_worker_is_soon_left_out() {
    let mut world = world(1);
    world.join(900, 0.001);
    for _ in 0..60 {
        let flapper = world.join(900, 0.001);
        world.run_for(5 * SECOND);
        world.crash(flapper);
    }
    // Two tries for each minute that a loss is remembered.
    assert!(world.loads <= 1 + 2 * 5 + 2, "{} loads", world.loads);
}

#[test]
fn a_drain_with_nowhere_to_go_finishes_its_streams_and_new_ones_wait() {
    let (mut world, mut rng) = (world(1), Rng::with_seed(0));
    let only = world.join(900, 0.001);
    world.run_for(SECOND);
    world.submit(work(&mut rng, 50));
    world.send(Event::Drain(only));
    world.submit(work(&mut rng, 50));
    world.run_for(5 * SECOND);
    assert_eq!((world.living().len(), world.requests[1].updates.len()), (0, 0));
    world.join(900, 0.001);
    world.run_for(5 * SECOND);
    assert!(world.requests.iter().all(|request| request.updates == solo(&request.work)));
}

#[test]
fn a_second_drain_during_a_handover_does_not_strand_a_stream() {
    let mut world = world(2);
    let workers = [(); 3].map(|()| world.join(900, 0.001));
    world.run_for(5 * SECOND);
    let task = generate(200, None);
    world.submit(Job { task, ..work(&mut Rng::with_seed(0), 1) });
    for worker in &workers[..2] {
        world.send(Event::Drain(*worker));
        world.run_for(Duration::from_millis(50));
    }
    world.run_for(30 * SECOND);
    assert_eq!(world.requests[0].updates, solo(&world.requests[0].work));
}
