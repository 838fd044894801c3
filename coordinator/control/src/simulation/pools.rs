//! Several coordinators, through crashes, freezes, partitions and outages of the store.

use super::network::Cut;
use super::solo::solo;
use super::world::Node;
use super::*;
use crate::Update;

const SECOND: Duration = Duration::from_secs(1);

fn pool(settings: Settings, model: ModelSettings, coordinators: usize, seed: u64) -> World {
    let mut world = World::empty(settings, model, seed);
    world.clients.is_pool = true;
    for _ in 0..coordinators {
        world.start(true);
    }
    for _ in 0..3 {
        world.join(900, 0.001);
    }
    world
}

/// Three coordinators that serve, with a long stream through each. Gives the leader too.
fn busy_pool(seed: u64) -> (World, Node) {
    let mut world = pool(Settings { drain_timeout: 60 * SECOND, ..settings() }, model(), 3, seed);
    world.run_for(5 * SECOND);
    for node in 0..3 {
        world.call(node, Owner(0), vec![plain(vec![3, 4], generate(1000))]);
        world.run_for(SECOND / 10);
    }
    let leader = *world.network.terms.last().unwrap();
    (world, leader)
}

fn running(world: &World) -> Vec<Node> {
    (0..world.coordinators.len()).filter(|&node| world.coordinators[node].is_running()).collect()
}

fn is_whole(world: &World, request: usize) -> bool {
    let request = &world.clients.requests[request];
    request.updates == solo(&request.job)
}

/// How long it is until the request gets tokens again, once those that were on their way have come.
fn pause_of(world: &mut World, request: usize) -> Duration {
    let began = world.agenda.now;
    world.run_for(SECOND / 10);
    let before = world.clients.requests[request].updates.len();
    while world.clients.requests[request].updates.len() == before {
        world.run_for(SECOND / 20);
    }
    world.agenda.now - began
}

/// Runs one schedule. It panics unless every call through a living coordinator ends once and rightly, and one leads.
fn run_schedule(seed: u64) -> World {
    let mut rng = Rng::with_seed(seed);
    let mut world = pool(random_settings(&mut rng), random_model("a", &mut rng), rng.usize(2..5), seed);
    for _ in 0..rng.usize(20..80) {
        let leader = world.network.terms.last().copied().filter(|&node| world.coordinators[node].is_running());
        let node = leader.filter(|_| rng.bool()).or(rng.choice(running(&world)));
        let request = rng.usize(..=world.clients.requests.len());
        let time = Duration::from_millis(rng.u64(..15_000));
        let until = world.agenda.now + time;
        match (rng.u8(..40), node) {
            (_, None) | (0..=3, _) => _ = world.start(true),
            (4..=5, Some(node)) => world.kill(node),
            (6, Some(node)) => world.freeze_coordinator(node, time),
            (7..=8, Some(node)) => world.stop(node),
            (9..=11, Some(node)) => world.network.cut(node, Cut::ALL[rng.usize(..Cut::ALL.len())], until),
            (12, _) if rng.bool() => {
                (0..world.coordinators.len()).for_each(|node| world.network.cut(node, Cut::Store, until))
            }
            (13, _) => {
                world.crash(rng.choice(world.workers.living()).unwrap());
                world.join(900, 0.001);
            }
            (14, _) => world.cancel(request),
            (15, _) => world.stall_reader(request, time),
            (16..=19, Some(node)) => world.call(node, Owner(0), (0..3).map(|_| random_job(&mut rng)).collect()),
            (_, Some(node)) => world.call(node, Owner(rng.u128(..2)), vec![random_job(&mut rng)]),
        }
        world.run_for(Duration::from_millis(rng.u64(..1500) >> rng.u8(..5)));
    }

    world.start(true);
    world.run_for(60 * SECOND);
    let epochs = world.network.terms.len();
    world.run_for(60 * SECOND);
    assert_eq!(world.network.terms.len(), epochs, "leadership did not settle");
    world.check_the_end();
    let living = running(&world).into_iter().map(|node| &world.coordinators[node]);
    assert!(living.clone().all(|coordinator| coordinator.control.health(world.agenda.now) == Health::Serving));
    assert_eq!(living.filter_map(|coordinator| coordinator.epoch()).collect::<Vec<_>>(), [epochs as u64]);
    world
}

#[test]
fn every_call_through_a_living_coordinator_ends_once_and_rightly() {
    let (mut epochs, mut requests, mut failures) = (0, 0, 0);
    for seed in 0..schedules() {
        let world = std::panic::catch_unwind(|| run_schedule(seed)).unwrap_or_else(|_| panic!("seed {seed} failed"));
        epochs += world.network.terms.len() as u64;
        requests += world.clients.requests.len();
        let has_failed = |updates: &[Update]| matches!(updates.last(), Some(Update::Failed(_)));
        failures += world.clients.requests.iter().filter(|request| has_failed(&request.updates)).count();
    }
    println!("{epochs} epochs, and {failures} failures in {requests} requests");
    assert!(epochs > 2 * schedules(), "the leader hardly ever changes");
}

#[test]
fn the_simulation_catches_planted_bugs() {
    for bug in [Bug::ForgetsTheLastToken, Bug::ObeysOldEpochs] {
        PLANTED.set(Some(bug));
        let is_caught = (0..300).any(|seed| std::panic::catch_unwind(|| run_schedule(seed)).is_err());
        PLANTED.set(None);
        assert!(is_caught, "{bug:?} went unnoticed");
    }
}

#[test]
fn the_death_of_the_leader_is_a_short_pause_and_moves_no_weights() {
    for seed in 0..20 {
        let (mut world, leader) = busy_pool(seed);
        let loads = world.workers.loads;
        world.kill(leader);
        assert!(pause_of(&mut world, (leader + 1) % 3) < SECOND);
        world.run_for(60 * SECOND);
        assert!((0..3).all(|node| is_whole(&world, node) == (node != leader)));
        assert_eq!((world.workers.loads, world.network.terms.len()), (loads, 2));
    }
}

#[test]
fn a_leader_that_stops_hands_over_refuses_nothing_and_finishes_its_own_calls() {
    for seed in 0..20 {
        let (mut world, leader) = busy_pool(seed);
        world.stop(leader);
        for _ in 0..30 {
            world.call(leader, Owner(1), vec![plain(vec![5, 6], generate(3))]);
            world.run_for(SECOND / 10);
        }
        assert_eq!(world.coordinators[leader].control.health(world.agenda.now + SECOND), Health::Closing);
        world.run_for(60 * SECOND);
        assert!((0..33).all(|request| is_whole(&world, request)) && world.coordinators[leader].is_dead);
    }
}

#[test]
fn a_leader_that_wakes_from_a_freeze_follows_and_finishes_its_calls() {
    let (mut world, leader) = busy_pool(1);
    world.freeze_coordinator(leader, 15 * SECOND);
    assert!(pause_of(&mut world, (leader + 1) % 3) < settings().eviction_timeout + 3 * SECOND);
    world.run_for(90 * SECOND);
    assert!((0..3).all(|request| is_whole(&world, request)));
    assert_eq!((world.network.terms.len(), world.coordinators[leader].epoch()), (2, None));
}

#[test]
fn a_coordinator_that_is_cut_off_deposes_a_healthy_leader_once_at_most() {
    for (cut, epochs) in [(Cut::Peers, 1), (Cut::PeersByFirewall, 2), (Cut::Store, 1)] {
        let (mut world, leader) = busy_pool(1);
        world.network.cut((leader + 1) % 3, cut, world.agenda.now + 1000 * SECOND);
        world.run_for(900 * SECOND);
        assert_eq!(world.network.terms.len(), epochs, "{cut:?}");
    }
}

#[test]
fn a_follower_that_is_cut_off_sends_its_clients_away_until_it_hears_its_leader_again() {
    let (mut world, leader) = busy_pool(1);
    let (follower, timeout) = ((leader + 1) % 3, settings().eviction_timeout);
    world.network.cut(follower, Cut::Peers, world.agenda.now + 4 * timeout);
    let takes_a_call_after = |time| {
        world.run_for(time);
        let before = world.clients.requests.len();
        world.call(follower, Owner(1), vec![plain(vec![5, 6], generate(3))]);
        world.run_for(SECOND / 10);
        world.clients.requests.len() > before
    };
    assert_eq!([timeout, 2 * timeout, timeout + SECOND].map(takes_a_call_after), [true, false, true]);
}

#[test]
fn a_follower_that_stops_between_two_leaders_refuses_nothing() {
    let (mut world, leader) = busy_pool(1);
    let follower = (leader + 1) % 3;
    (0..3).for_each(|node| world.network.cut(node, Cut::Store, world.agenda.now + SECOND));
    world.kill(leader);
    world.run_for(SECOND / 2);
    world.stop(follower);
    for _ in 0..20 {
        world.call(follower, Owner(1), vec![plain(vec![5, 6], generate(3))]);
        world.run_for(SECOND / 10);
    }
    world.run_for(60 * SECOND);
    assert!((3..23).all(|request| is_whole(&world, request)) && world.coordinators[follower].is_dead);
}

#[test]
fn the_last_coordinator_keeps_its_port_open_while_it_stops() {
    let (mut world, leader) = busy_pool(1);
    let last = (leader + 1) % 3;
    world.network.cut(last, Cut::Store, world.agenda.now + 2 * settings().settle_time);
    world.kill((leader + 2) % 3);
    world.kill(leader);
    world.run_for(SECOND / 2);
    world.stop(last);
    while !world.coordinators[last].is_dead {
        assert_ne!(world.coordinators[last].control.health(world.agenda.now), Health::Closing);
        world.run_for(SECOND / 10);
    }
    assert!(is_whole(&world, last));
}

#[test]
fn a_leader_that_reaches_only_the_store_is_replaced() {
    let (mut world, leader) = busy_pool(1);
    world.network.cut(leader, Cut::PeersAndWorkers, world.agenda.now + 1000 * SECOND);
    world.run_for(900 * SECOND);
    assert_eq!(world.network.terms.len(), 2);
    assert!(is_whole(&world, (leader + 1) % 3));
}

#[test]
fn an_outage_of_the_store_stops_no_sitting_leader() {
    let (mut world, _) = busy_pool(1);
    (0..3).for_each(|node| world.network.cut(node, Cut::Store, world.agenda.now + 100 * SECOND));
    world.run_for(90 * SECOND);
    assert!((0..3).all(|request| is_whole(&world, request)));
    world.run_for(90 * SECOND);
    assert_eq!(world.network.terms.len(), 1);
}
