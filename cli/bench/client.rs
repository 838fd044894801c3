//! Load through the public API. The clock covers the scheduler, the wire, sampling and text decoding.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{GenerateRequest, Sampling, TokenIds};
use skein_sdk::{Client, ReplyStream};
use tokio::task::JoinSet;

use super::runs::{Figure, Meter, Runs, median, quantile};
use super::{Case, SAMPLING, prompt};

pub(super) const MIXED_STREAMS: usize = 64;
pub(super) const SHORT_CONTEXT: usize = 8;
const MIXED_PROMPT_TOKENS: usize = 4096;
const DISRUPTED_CONTEXT: usize = 2000;
const MIXED_PROMPTS: usize = 16;
/// One connection is served by one task, which could not keep up with a thousand streams.
const CONNECTIONS: usize = 8;
const STREAM_TOKENS: u32 = 65_536;
/// How long a case waits for the streams of the last to end. A pool with other users may never be idle.
const SETTLE_TIME: Duration = Duration::from_secs(5);

pub(super) struct Load {
    clients: Vec<Client>,
    vocab: usize,
    /// No prompt is sent twice, so none is in the prefix cache.
    next_seed: AtomicUsize,
}

pub(super) struct Timing {
    /// Tokens a second.
    pub(super) rate: Figure,
    /// The most seconds between two tokens of a stream.
    pub(super) longest_pause: Option<f64>,
    /// When several workers decode, the busy share of the idlest.
    pub(super) least_busy: Option<f32>,
}

/// In seconds.
pub(super) struct Latencies {
    pub(super) between_tokens_median: f64,
    pub(super) between_tokens_p99: f64,
    pub(super) first_token_median: f64,
}

/// What one stream saw, from the moment when the last had begun.
struct Followed {
    meter: Meter,
    /// The seconds between its pieces.
    gaps: Vec<f64>,
}

impl Load {
    pub(super) async fn connect(connect: impl AsyncFn() -> Result<Client>, streams: usize) -> Result<Self> {
        let mut clients = Vec::new();
        for _ in 0..CONNECTIONS {
            clients.push(connect().await?);
        }
        let status = clients[0].status().await?;
        ensure!(status.ready, "the server is not ready: {}", status.detail);
        ensure!(
            status.slots as usize >= streams,
            "the pool has slots for {} streams, and {streams} are to be timed at once",
            status.slots
        );
        let vocab = clients[0].model().await?.vocab_size as usize;
        ensure!(vocab > 0, "the server's model has no vocabulary");
        let first_seed = getrandom::u32().ok().context("cannot make a seed")?;
        Ok(Self { clients, vocab, next_seed: AtomicUsize::new(first_seed as usize) })
    }

    /// Each stream that decodes has a prompt of `context` tokens.
    pub(super) async fn time(&self, case: Case, context: usize, runs: Runs) -> Result<Timing> {
        let streams = match case {
            Case::Decode(streams) => streams,
            Case::Prefill(tokens) => {
                let rate = runs.repeat(|| async { self.prefill(tokens).await.map(|_| tokens) }).await?;
                return Ok(Timing { rate, longest_pause: None, least_busy: None });
            }
        };
        let (followed, least_busy) = self.while_decoding(streams, context, runs, self.least_busy()).await?;
        let of_run = |run: usize| followed.iter().map(|stream| stream.meter.rates()[run]).sum();
        let rates: Vec<f64> = (0..runs.count).map(of_run).collect();
        Ok(Timing { rate: Figure::of(&rates), longest_pause: Some(longest_gap(&followed)), least_busy })
    }

    pub(super) async fn mixed(&self) -> Result<Latencies> {
        let prompts = async {
            self.prefill(MIXED_PROMPT_TOKENS).await?;
            let mut times = Vec::new();
            for _ in 0..MIXED_PROMPTS {
                times.push(self.prefill(MIXED_PROMPT_TOKENS).await?);
            }
            Ok(times)
        };
        let (followed, first_tokens) = self.while_decoding(MIXED_STREAMS, SHORT_CONTEXT, Runs::NONE, prompts).await?;
        let gaps: Vec<f64> = followed.into_iter().flat_map(|stream| stream.gaps).collect();
        Ok(Latencies {
            between_tokens_median: median(gaps.clone()),
            between_tokens_p99: quantile(gaps, 0.99),
            first_token_median: median(first_tokens),
        })
    }

    /// The most seconds between two tokens of any stream while `disruption` runs.
    pub(super) async fn longest_pause(&self, disruption: impl Future<Output = Result<()>>) -> Result<f64> {
        let (followed, ()) = self.while_decoding(MIXED_STREAMS, DISRUPTED_CONTEXT, Runs::NONE, disruption).await?;
        Ok(longest_gap(&followed))
    }

    async fn least_busy(&self) -> Result<Option<f32>> {
        if self.clients[0].status().await?.workers.len() == 1 {
            return Ok(None);
        }
        // The share is a moving mean, which needs a while to forget the idle time before.
        tokio::time::sleep(Duration::from_secs(4)).await;
        let pipelines = self.clients[0].status().await?.pipelines;
        Ok(pipelines.iter().flat_map(|pipeline| &pipeline.stages).map(|stage| stage.busy).reduce(f32::min))
    }

    /// The seconds to a prompt's first token.
    async fn prefill(&self, tokens: usize) -> Result<f64> {
        let request = self.request(0, tokens, 1);
        let started = Instant::now();
        self.clients[0].generate(request).await?;
        Ok(started.elapsed().as_secs_f64())
    }

    /// Keeps streams decoding for the runs, and until `work` is done. Both start when the last stream has begun.
    async fn while_decoding<T>(
        &self,
        streams: usize,
        context: usize,
        runs: Runs,
        work: impl Future<Output = Result<T>>,
    ) -> Result<(Vec<Followed>, T)> {
        let progress = Arc::new(Progress { starting: streams.into(), unfinished: (streams + 1).into() });
        let mut tasks = JoinSet::new();
        for index in 0..streams {
            let (client, request) = (self.client(index).clone(), self.request(index, context, STREAM_TOKENS));
            let progress = progress.clone();
            tasks.spawn(async move { progress.follow(client.generate_stream(request).await?, runs).await });
        }
        let work = async {
            while progress.starting.load(Relaxed) > 0 {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            let done = work.await;
            progress.unfinished.fetch_sub(1, Relaxed);
            done
        };
        let collect = async {
            let mut followed = Vec::new();
            while let Some(stream) = tasks.join_next().await {
                followed.push(stream??);
            }
            Ok(followed)
        };
        let outcome = tokio::try_join!(collect, work)?;
        let ended = Instant::now();
        while self.clients[0].status().await?.running > 0 && ended.elapsed() < SETTLE_TIME {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(outcome)
    }

    pub(super) fn client(&self, index: usize) -> &Client {
        &self.clients[index % CONNECTIONS]
    }

    pub(super) fn prompt(&self, tokens: usize) -> Vec<u32> {
        prompt(self.next_seed.fetch_add(1, Relaxed), tokens, self.vocab)
    }

    pub(super) fn request(&self, seed: usize, prompt_tokens: usize, max_tokens: u32) -> GenerateRequest {
        GenerateRequest {
            prompt: Some(Prompt::Tokens(TokenIds { ids: self.prompt(prompt_tokens) })),
            max_tokens: Some(max_tokens),
            sampling: Some(Sampling {
                temperature: Some(SAMPLING.temperature),
                top_p: Some(SAMPLING.top_p),
                presence_penalty: Some(SAMPLING.presence_penalty),
                frequency_penalty: Some(SAMPLING.frequency_penalty),
                seed: Some(seed as u64),
                ..Default::default()
            }),
            ignore_end_of_text: true,
            ..Default::default()
        }
    }
}

/// No stream is timed before all have begun, and none ends before all have been timed.
struct Progress {
    starting: AtomicUsize,
    unfinished: AtomicUsize,
}

impl Progress {
    async fn follow(&self, mut stream: ReplyStream, runs: Runs) -> Result<Followed> {
        let mut next = async || stream.next().await?.context("a stream ran out of tokens; pass fewer or shorter runs");
        next().await?;
        self.starting.fetch_sub(1, Relaxed);
        while self.starting.load(Relaxed) > 0 {
            next().await?;
        }
        let mut followed = Followed { meter: Meter::start(runs), gaps: Vec::new() };
        let mut last_piece = Instant::now();
        while self.unfinished.load(Relaxed) > 0 {
            let tokens = next().await?.tokens.len();
            let gap = last_piece.elapsed();
            last_piece += gap;
            followed.gaps.push(gap.as_secs_f64());
            if !followed.meter.is_done() {
                followed.meter.count(tokens);
                if followed.meter.is_done() {
                    self.unfinished.fetch_sub(1, Relaxed);
                }
            }
        }
        Ok(followed)
    }
}

fn longest_gap(streams: &[Followed]) -> f64 {
    streams.iter().flat_map(|stream| &stream.gaps).copied().fold(0., f64::max)
}
