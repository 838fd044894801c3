//! Workers and links that fail, and coordinators that stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use skein_sdk::Code;
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{GenerateRequest, Sampling, TokenIds};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::support::models::{changed_tiny, ids, path};
use crate::support::pool::{Pool, Reading, seeded};
use crate::support::process::Server;
use crate::support::replies::uncached;
use crate::support::{ask, assert_mentions, counting, endless, greedy, until};

#[tokio::test]
async fn a_stream_survives_the_death_of_each_stage_in_turn_from_its_snapshot() {
    let mut pool = Pool::start(5, &["--stages", "3", "--snapshot-interval", "50"], &[]).await;
    let mut witness = pool.witness().await;
    for stage in 0..3 {
        witness.read_to(pool.totals().await.generated_tokens as usize + 180).await.unwrap();
        drop(pool.take_stage(stage).await);
        pool.workers.push(pool.server.worker(&[]));
        pool.until("it has failed over", |status| status.ready && status.totals.unwrap().failovers == stage as u64 + 1)
            .await;
    }
    pool.assert_unharmed(witness).await;
    assert!(pool.totals().await.restored_snapshots > 0);
}

#[tokio::test]
async fn survivors_split_the_model_anew_and_with_no_room_requests_wait_and_then_fail() {
    let mut pool = Pool::start(1, &["--slots", "1", "--pipeline-timeout", "5"], &[]).await;
    pool.workers.extend([(); 2].map(|()| pool.server.worker(&["--memory", "9MB"])));
    pool.serving(2).await;
    let expected = pool.client.generate(seeded(1, 400)).await.unwrap();
    let readings =
        [Reading::start(&pool.client, seeded(1, 400), 1).await, Reading::start(&pool.client, seeded(1, 400), 1).await];
    pool.workers.remove(0);
    for reading in readings {
        assert_eq!(reading.finish().await.unwrap(), expected);
    }

    let reading = Reading::start(&pool.client, endless(), 1).await;
    pool.workers.remove(0);
    let error = reading.finish().await.unwrap_err();
    assert_eq!(error.code(), Code::Unavailable);
    assert_mentions(&error.to_string(), &["--pipeline-timeout", "does not fit"]);
}

#[tokio::test]
async fn a_coordinator_finishes_its_streams_and_its_workers_return_without_a_reload() {
    let mut pool = Pool::start(2, &["--stages", "2"], &[]).await;
    let reading = Reading::start(&pool.client, ask("Count to 120."), 1).await;
    pool.server.signal("TERM");
    until("it admits no more", async || {
        pool.client.generate(ask("Hi")).await.is_err_and(|error| error.code() == Code::Unavailable)
    })
    .await;
    assert_eq!(reading.finish().await.unwrap().text, counting(120));
    assert!(pool.server.exit().await);

    let next = Server::start(&["serve", "--listen", &pool.server.address]);
    let client = next.ready().await;
    assert_eq!(client.generate(ask("Count to 5.")).await.unwrap().text, counting(5));
    assert_eq!(client.status().await.unwrap().totals.unwrap().weight_bytes, 0);
}

#[tokio::test]
async fn a_stopped_worker_is_evicted_and_joins_again_when_it_wakes() {
    let mut pool = Pool::start(3, &["--stages", "2", "--heartbeat", "0.2", "--eviction-timeout", "2"], &[]).await;
    let (victim, witness) = (pool.take_stage(1).await, pool.witness().await);
    victim.signal("STOP");
    pool.until("it is evicted", |status| status.workers.len() == 2 && status.ready).await;
    victim.signal("CONT");
    pool.assert_unharmed(witness).await;
    pool.until("it is back", |status| status.workers.len() == 3).await;
    assert_eq!(pool.totals().await.failovers, 1);
}

#[tokio::test]
async fn workers_at_full_load_are_not_evicted() {
    let pool = Pool::start(
        2,
        &["--stages", "2", "--heartbeat", "0.1", "--eviction-timeout", "1.5"],
        &["--simulate", "layer=0.7"],
    )
    .await;
    assert_eq!(pool.client.generate(seeded(0, 1)).await.unwrap().tokens.len(), 1);
    assert_eq!(pool.totals().await.failovers, 0);
}

#[tokio::test]
async fn a_failover_inside_a_character_or_a_stop_changes_no_byte() {
    let mut pool = Pool::start(3, &["--stages", "2"], &[]).await;
    let sampling =
        Sampling { presence_penalty: Some(0.1), frequency_penalty: Some(0.1), seed: Some(4), ..Default::default() };
    // From the second token on, all that is written is held back: as part of a character, or as the start of this stop.
    let stop = vec!["世界 你好 안녕하세요 こんにちは 谢谢!".into()];
    let request =
        GenerateRequest {
            sampling: Some(sampling), stop, ..ask("Repeat: 世界 你好 안녕하세요 こんにちは 谢谢")
        };
    let expected = pool.client.generate(request.clone()).await.unwrap();
    assert!(expected.text.starts_with("世界 你好"), "{expected:?}");
    for _ in 0..20 {
        let victim = pool.take_stage(0).await;
        let (before, reading) =
            (pool.totals().await.replayed_tokens, Reading::start(&pool.client, request.clone(), 1).await);
        drop(victim);
        assert_eq!(uncached(reading.finish().await.unwrap()), expected);
        if pool.totals().await.replayed_tokens > before {
            return;
        }
        pool.workers.push(pool.server.worker(&[]));
        pool.until("it is whole again", |status| status.ready && status.workers.len() == 3).await;
    }
    panic!("every reply ended before the worker did");
}

#[tokio::test]
async fn a_request_that_breaks_devices_fails_alone_and_their_workers_exit() {
    for fault in ["fail=7", "hang=7"] {
        let worker = ["--simulate", &format!("layer=0.002,{fault}"), "--hang-timeout", "1"];
        let mut pool = Pool::start(4, &["--step-timeout", "2"], &worker).await;
        let expected = pool.client.generate(seeded(3, 300)).await.unwrap();
        pool.serving(4).await;
        let mut others = Vec::new();
        for _ in 0..8 {
            others.push(Reading::start(&pool.client, seeded(3, 300), 1).await);
        }
        let error = pool.client.generate(greedy(Prompt::Tokens(TokenIds { ids: vec![1, 7, 2] }), 5)).await.unwrap_err();
        assert_mentions(&error.to_string(), &["three pipelines failed"]);
        for other in others {
            assert_eq!(other.finish().await.unwrap(), expected);
        }
        let mut failed = || {
            pool.workers
                .iter_mut()
                .filter_map(|worker| worker.child.try_wait().unwrap())
                .filter(|exit| !exit.success())
                .count()
        };
        until("three have exited with an error", async || failed() == 3).await;
    }
}

/// Stands before a worker. It passes the first connection, which is the coordinator's, and can harm all later ones.
#[derive(Default)]
struct Proxy {
    /// Connections are cut when this many more bytes have gone towards the worker.
    cut_after: AtomicUsize,
    is_dark: AtomicBool,
}

impl Proxy {
    async fn add_worker(pool: &mut Pool, tasks: &mut JoinSet<()>) -> Arc<Self> {
        let (listener, proxy) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(Self::default()));
        let worker = pool.server.worker(&["--advertise", &listener.local_addr().unwrap().to_string()]);
        let (target, shared) = (worker.address.clone(), proxy.clone());
        pool.workers.push(worker);
        tasks.spawn(async move {
            for index in 0.. {
                let (from, to) = (listener.accept().await.unwrap().0, TcpStream::connect(&target).await.unwrap());
                tokio::spawn(if index == 0 { Arc::default() } else { shared.clone() }.relay(from, to));
            }
        });
        proxy
    }

    async fn relay(self: Arc<Self>, mut from: TcpStream, mut to: TcpStream) -> std::io::Result<()> {
        from.set_nodelay(true).and(to.set_nodelay(true))?;
        let ((mut requests, mut back), (mut answers, mut onward)) = (from.split(), to.split());
        let forward = async {
            let mut buffer = [0; 4096];
            while let count @ 1.. = requests.read(&mut buffer).await? {
                let left =
                    self.cut_after.fetch_update(SeqCst, SeqCst, |left| Some(left.saturating_sub(count))).unwrap();
                if (1..=count).contains(&left) {
                    return onward.write_all(&buffer[..left]).await;
                } else if !self.is_dark.load(SeqCst) {
                    onward.write_all(&buffer[..count]).await?;
                }
            }
            Ok(())
        };
        tokio::select! {
            ended = forward => ended,
            ended = tokio::io::copy(&mut answers, &mut back) => ended.map(drop),
        }
    }
}

#[tokio::test]
async fn a_link_that_is_cut_or_goes_dark_changes_no_token_and_restarts_no_process() {
    let server = Server::start(&["serve", "--stages", "2", "--step-timeout", "2"]);
    let mut pool = Pool { client: server.client().await, workers: vec![server.worker(&[])], server };
    pool.until("the first has joined", |status| status.workers.len() == 1).await;
    let mut tasks = JoinSet::new();
    let proxy = Proxy::add_worker(&mut pool, &mut tasks).await;
    let expected = pool.client.generate(seeded(5, 100)).await.unwrap();

    let mut rng = fastrand::Rng::with_seed(1);
    for cuts in 1..=6 {
        proxy.cut_after.store(rng.usize(1..150_000), SeqCst);
        assert_eq!(pool.client.generate(seeded(5, 100)).await.unwrap(), expected);
        assert_eq!(pool.totals().await.failovers, cuts);
    }

    pool.workers.push(pool.server.worker(&[]));
    pool.until("a spare has joined", |status| status.workers.len() == 3).await;
    proxy.is_dark.store(true, SeqCst);
    assert_eq!(pool.client.generate(seeded(5, 100)).await.unwrap(), expected);
    assert!(pool.workers.iter_mut().all(|worker| worker.child.try_wait().unwrap().is_none()));
}

#[tokio::test]
async fn the_link_that_closes_the_ring_may_be_cut_or_go_dark_too() {
    let server = Server::start(&["serve", "--stages", "2", "--step-timeout", "2"]);
    let mut pool = Pool { client: server.client().await, workers: Vec::new(), server };
    let mut tasks = JoinSet::new();
    let mut proxies = Vec::new();
    for count in 1..=2 {
        proxies.push(Proxy::add_worker(&mut pool, &mut tasks).await);
        pool.until("it has joined", |status| status.workers.len() == count).await;
    }
    let expected = pool.client.generate(seeded(5, 100)).await.unwrap();
    let status = pool.client.status().await.unwrap();
    let [first, last] = [0, 1].map(|stage| status.pipelines[0].stages[stage].worker_id.clone());
    // Besides the coordinator, only the last stage calls the first.
    let before_the_first = &proxies[status.workers.iter().position(|worker| worker.id == first).unwrap()];

    before_the_first.cut_after.store(700, SeqCst);
    assert_eq!(pool.client.generate(seeded(5, 100)).await.unwrap(), expected);
    assert_eq!(pool.totals().await.failovers, 1);

    pool.workers.push(pool.server.worker(&[]));
    pool.until("a spare has joined", |status| status.workers.len() == 3).await;
    before_the_first.is_dark.store(true, SeqCst);
    assert_eq!(pool.client.generate(seeded(5, 100)).await.unwrap(), expected);
    let status = pool.client.status().await.unwrap();
    let warnings: Vec<_> = status.events.iter().filter(|event| event.is_warning).collect();
    assert!(warnings.len() == 2 && warnings.iter().all(|warning| warning.text.contains(&last)), "{warnings:?}");
    assert!(status.pipelines[0].stages.iter().all(|stage| stage.worker_id != first));
}

#[tokio::test]
async fn a_hang_in_a_large_step_gets_no_more_time_than_one_in_a_small_step() {
    // Ten times one token's time for each token of this step would be twenty minutes.
    let pool = Pool::start(1, &["--step-timeout", "1"], &["--simulate", "layer=0.005,hang=7"]).await;
    let request = pool.client.generate(greedy(Prompt::Tokens(TokenIds { ids: vec![7; 4000] }), 1));
    tokio::select! {
        ended = request => panic!("{ended:?}"),
        () = pool.until("it is noticed", |status| status.totals.unwrap().failovers == 1) => {}
    }
}

#[tokio::test]
async fn a_worker_keeps_its_weights_for_other_slots_but_not_for_other_weights_of_the_same_shape() {
    let mut pool = Pool::start(1, &["--slots", "2"], &[]).await;
    let request = || greedy(Prompt::Tokens(TokenIds { ids: ids("It was") }), 30);
    let expected = pool.client.generate(request()).await.unwrap();
    let tuned = changed_tiny(|name, values| {
        if name == "head.weight" {
            values.reverse();
        }
    });
    for (flags, is_same_model) in
        [(["--slots", "9"], true), (["--slots", "1"], true), (["--model", path(&tuned)], false)]
    {
        pool.server.signal("KILL");
        pool.server.exit().await;
        pool.server = Server::start(&[&["serve", "--listen", &pool.server.address], &flags[..]].concat());
        pool.client = pool.server.ready().await;
        assert_eq!(pool.totals().await.weight_bytes == 0, is_same_model);
        assert_eq!(pool.client.generate(request()).await.unwrap().tokens == expected.tokens, is_same_model);
    }
}
