//! Five worker processes and 32 streams, under seeded kills, stops and drains. `SKEIN_TEST_FAULTS=100` is the full run.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use tokio::task::JoinSet;

use crate::support::pool::{Pool, Reading, seeded};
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
