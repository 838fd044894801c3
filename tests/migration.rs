//! Workers that leave in good order. Their streams move on, and no token is run twice.

use skein_worker::Device;

use crate::support::pool::{Pool, Reading};
use crate::support::process::run;
use crate::support::{ask, assert_mentions, counting, device_flags};

on_every_backend!(streams_move_to_a_cpu_replica_when_their_worker_is_drained);

async fn streams_move_to_a_cpu_replica_when_their_worker_is_drained(device: Device) {
    // The worker stands still until its drain has begun, so no stream can end before it could be moved.
    let patient = ["--eviction-timeout", "120", "--step-timeout", "120"];
    let mut pool = Pool::start(1, &patient, &device_flags(&device)).await;
    pool.workers[0].signal("STOP");
    let mut readings = Vec::new();
    for to in 197..=200 {
        readings.push((to, Reading::start(&pool.client, ask(&format!("Count to {to}.")), 0).await));
    }
    let mut replica = pool.server.worker(&[]);
    pool.serving(2).await;
    let wake = async {
        pool.until("it drains", |status| status.workers.iter().any(|worker| worker.draining)).await;
        pool.workers[0].signal("CONT");
    };
    tokio::join!(pool.client.drain(&pool.workers[0].address), wake).0.unwrap();
    assert!(pool.workers[0].exit().await);
    for (to, reading) in readings {
        assert_eq!(reading.finish().await.unwrap().text, counting(to));
    }
    let totals = pool.totals().await;
    assert!(totals.moved_states > 0 && totals.replayed_tokens + totals.failovers == 0, "{totals:?}");

    assert!(run(&["drain", &replica.address, "--server", &pool.server.address]).succeeded && replica.exit().await);
    assert_mentions(run(&["drain", "nobody", "--server", &pool.server.address]).error(), &["no worker \"nobody\""]);
}

#[tokio::test]
async fn sigterm_hands_a_stage_to_a_spare_and_then_to_a_new_split() {
    let mut pool = Pool::start(2, &["--slots", "2"], &["--memory", "9MB"]).await;
    pool.workers.push(pool.server.worker(&["--memory", "9MB"]));
    pool.until("the spare has joined", |status| status.workers.len() == 3).await;
    let witness = pool.witness().await;
    let mut leaver = pool.take_stage(1).await;
    leaver.signal("TERM");
    assert!(leaver.exit().await);
    pool.until("the stream has moved", |status| status.totals.unwrap().moved_states == 1).await;

    // Two smaller workers take the place of one, so the cuts move.
    pool.workers.extend([(); 2].map(|()| pool.server.worker(&["--memory", "7.7MB"])));
    pool.until("they have joined", |status| status.workers.len() == 4).await;
    let mut leaver = pool.take_stage(0).await;
    leaver.signal("TERM");
    assert!(leaver.exit().await);
    pool.assert_unharmed(witness).await;

    let status = pool.client.status().await.unwrap();
    let totals = status.totals.unwrap();
    assert_eq!((status.pipelines[0].stages.len(), totals.moved_states, totals.replayed_tokens), (3, 2, 0));
}

#[tokio::test]
async fn a_worker_is_drained_by_its_given_name_unless_another_has_it_too() {
    let mut pool = Pool::start(2, &[], &["--worker-name", "snow-goose"]).await;
    let mut brant = pool.server.worker(&["--worker-name", "brant"]);
    pool.until("it has joined", |status| status.workers.len() == 3).await;
    let drain = |name| run(&["drain", name, "--server", &pool.server.address]);
    assert_mentions(drain("snow-goose").error(), &["2 workers are named"]);
    assert_mentions(drain("snow").error(), &["no worker"]);
    assert!(drain("brant").succeeded && brant.exit().await);
    assert!(pool.workers.iter_mut().all(|worker| worker.child.try_wait().unwrap().is_none()));
}
