//! Real processes and 32 streams, under seeded kills, stops and drains. `SKEIN_TEST_FAULTS=100` is the full run for workers
//! alone, and `SKEIN_TEST_POOL_FAULTS=200` that for workers and coordinators.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use skein_sdk::v1::GenerateRequest;
use skein_sdk::v1::generate_request::Constraint;
use tokio::task::JoinSet;

use crate::support::coordinators::Coordinators;
use crate::support::pool::{Pool, Reading, seeded};
use crate::support::replies::uncached;
use crate::support::s3::{seaweed, with_s3};
use crate::support::states::named;
use crate::support::until;

const STREAMS: usize = 32;

#[tokio::test(flavor = "multi_thread")]
async fn every_reply_arrives_exactly() {
    let faults: usize = std::env::var("SKEIN_TEST_FAULTS").map_or(6, |count| count.parse().unwrap());
    let settings = ["--stages", "2", "--heartbeat", "0.2", "--eviction-timeout", "1.5", "--snapshot-interval", "16"];
    let mut pool = Pool::start(5, &settings, &[]).await;
    let (is_over, tokens) = (Arc::new(AtomicBool::new(false)), Arc::new([(); STREAMS].map(|()| AtomicUsize::new(0))));
    let mut streams = JoinSet::new();
    for index in 0..STREAMS {
        let (client, is_over, tokens, request) =
            (pool.client.clone(), is_over.clone(), tokens.clone(), seeded(index as u64, 40));
        let expected = client.generate(request.clone()).await.unwrap();
        streams.spawn(async move {
            let mut replies = 0;
            while !is_over.load(SeqCst) {
                let mut reading = Reading::start(&client, request.clone(), 0).await;
                for count in 1..40 {
                    reading.read_to(count).await.unwrap();
                    tokens[index].fetch_add(1, SeqCst);
                }
                assert_eq!(reading.finish().await.unwrap(), expected);
                replies += 1;
            }
            replies
        });
    }

    let (mut rng, mut memory) = (fastrand::Rng::with_seed(1), Vec::new());
    for fault in 0..faults {
        let mut victim = pool.workers.swap_remove(rng.usize(..5));
        victim.signal(["KILL", "STOP", "TERM"][fault % 3]);
        pool.until("it is out", |status| status.workers.iter().all(|worker| worker.address != victim.address)).await;
        match fault % 3 {
            0 => victim = pool.server.worker(&[]),
            1 => victim.signal("CONT"),
            _ => assert!(std::mem::replace(&mut victim, pool.server.worker(&[])).exit().await),
        }
        pool.workers.push(victim);
        let before = tokens.each_ref().map(|count| count.load(SeqCst));
        until("every stream has gone on", async || {
            assert!(streams.try_join_next().is_none(), "a stream failed");
            tokens.iter().zip(before).all(|(count, before)| count.load(SeqCst) > before + 2)
        })
        .await;
        pool.until("the pool is whole", |status| status.workers.len() == 5).await;
        memory.push(resident_kibibytes(pool.server.child.id()));
    }
    is_over.store(true, SeqCst);
    let replies: usize = streams.join_all().await.iter().sum();
    let totals = pool.totals().await;
    let (warm, last) = (memory[..=faults / 3].iter().max().unwrap(), memory[faults - 1]);
    println!("{replies} replies through {faults} faults; the coordinator went from {warm} to {last} KiB; {totals:?}");
    assert!(totals.failovers > 0 && (faults < 100 || last <= warm + warm / 10));
}

fn resident_kibibytes(process: u32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    status.split("VmRSS:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

const QUICK: [&str; 6] = ["--stages", "2", "--heartbeat", "0.2", "--eviction-timeout", "1.5"];

#[tokio::test(flavor = "multi_thread")]
async fn every_reply_and_state_outlives_coordinators_that_share_a_folder() {
    let store = tempfile::tempdir().unwrap();
    disturb(Coordinators::on_folder(&store, 3, 4, &QUICK).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_reply_and_state_outlives_coordinators_that_share_a_bucket() {
    let folder = tempfile::tempdir().unwrap();
    let Some(s3) = seaweed(folder.path()).await else { return };
    let endpoint = format!("http://{}", s3.address);
    let command =
        move |args: &[&str]| with_s3(&endpoint, &[args, &QUICK, &["--state-store", "s3://states/pool"]].concat());
    disturb(Coordinators::start(command, 3, 4).await).await;
}

/// A quarter of the streams have a constraint, and an eighth save their state.
async fn disturb(mut pool: Coordinators) {
    let faults: usize = std::env::var("SKEIN_TEST_POOL_FAULTS").map_or(6, |count| count.parse().unwrap());
    let is_over = Arc::new(AtomicBool::new(false));
    let tokens = Arc::new([(); STREAMS].map(|()| AtomicUsize::new(0)));
    let mut streams = JoinSet::new();
    for index in 0..STREAMS {
        let constraint = (index % 4 == 0).then(|| Constraint::Regex("[a-z ]{40}".into()));
        let request = GenerateRequest { constraint, ..seeded(index as u64, 40) };
        let expected = uncached(pool.client.generate(request.clone()).await.unwrap());
        // Each has a client of its own, so that they spread over the coordinators.
        let client = pool.client_from(index % 3).await;
        let (is_over, tokens) = (is_over.clone(), tokens.clone());
        streams.spawn(async move {
            let mut saved = Vec::new();
            while !is_over.load(SeqCst) {
                let save = (index % 8 == 1).then(|| named(&format!("{index}-{}", saved.len())));
                let mut reading = Reading::start(&client, GenerateRequest { save, ..request.clone() }, 0).await;
                for count in 1..40 {
                    reading.read_to(count).await.unwrap();
                    tokens[index].fetch_add(1, SeqCst);
                }
                let mut reply = uncached(reading.finish().await.unwrap());
                saved.extend(reply.state.take().map(|state| state.id));
                assert_eq!(reply, expected);
            }
            saved
        });
    }

    let mut rng = fastrand::Rng::with_seed(1);
    for fault in 0..faults {
        let signal = ["KILL", "STOP", "TERM"][fault / 2 % 3];
        let leader = pool.until_whole().await;
        // The first six faults are one of each kind, and hit the leader.
        let coordinator = if fault < 6 || rng.bool() { leader } else { rng.usize(..3) };
        let worker = rng.usize(..4);
        let victim = if fault % 2 == 0 { &pool.servers[coordinator] } else { &pool.workers[worker] };
        victim.signal(signal);
        let witness = pool.servers[(coordinator + 1) % 3].client().await;
        until("the pool goes on without it", async || {
            let status = witness.status().await.unwrap();
            let members = status.coordinators.iter().map(|known| &known.address);
            status.ready
                && members
                    .chain(status.workers.iter().map(|known| &known.address))
                    .all(|known| *known != victim.address)
        })
        .await;
        match (signal, fault % 2) {
            ("STOP", _) => victim.signal("CONT"),
            (_, 0) => pool.restart(coordinator).await,
            _ => {
                assert_eq!(pool.workers[worker].exit().await, signal == "TERM");
                pool.workers[worker] = pool.worker();
            }
        }
        let before = tokens.each_ref().map(|count| count.load(SeqCst));
        until("every stream has gone on", async || {
            assert!(streams.try_join_next().is_none(), "a stream failed");
            tokens.iter().zip(before).all(|(count, before)| count.load(SeqCst) > before + 2)
        })
        .await;
    }
    is_over.store(true, SeqCst);
    let saved = streams.join_all().await.concat();
    for state in &saved {
        pool.client.export_state_with_tokens(state).await.unwrap();
    }
    let epochs = pool.client.status().await.unwrap().epoch;
    println!("{} states and {epochs} epochs through {faults} faults", saved.len());
    assert!(saved.len() >= STREAMS / 8 && epochs > 3);
}
