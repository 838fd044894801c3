//! Load through the public API. The clock covers the scheduler, the wire, sampling and text decoding.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{GenerateRequest, Sampling, TokenIds};
use skein_sdk::{Client, ReplyStream};
use tokio::task::JoinSet;

use super::{Case, RUN_TIME, SAMPLING, median, prompt, quantile};
use crate::local::Cluster;

pub(super) const MIXED_STREAMS: usize = 64;
const MIXED_PROMPT_TOKENS: usize = 4096;
const DISRUPTED_CONTEXT: usize = 2000;
const MIXED_PROMPTS: usize = 16;
/// One connection is served by one task, which could not keep up with a thousand streams.
const CONNECTIONS: usize = 8;
const STREAM_TOKENS: u32 = 65_536;

pub(super) struct Load {
    clients: Vec<Client>,
    pub(super) vocab: usize,
}

/// In seconds.
pub(super) struct Latencies {
    pub(super) between_tokens_median: f64,
    pub(super) between_tokens_p99: f64,
    pub(super) first_token_median: f64,
}

/// When each piece of a stream arrived, and how many tokens it had.
type Arrivals = Vec<(Instant, usize)>;

impl Load {
    pub(super) async fn connect(cluster: &Cluster, vocab: usize, slots: usize) -> Result<Self> {
        let mut clients = Vec::new();
        for _ in 0..CONNECTIONS {
            clients.push(cluster.client().await?);
        }
        let available = clients[0].status().await?.slots;
        ensure!(
            available as usize >= slots,
            "the memory holds {available} streams, not {slots}; pass fewer to --decode"
        );
        Ok(Self { clients, vocab })
    }

    /// The tokens a second of each run; and when several workers decode, the busy share of the idlest.
    pub(super) async fn time(&self, case: Case, runs: usize) -> Result<(Vec<f64>, Option<f32>)> {
        let streams = match case {
            Case::Decode(streams) => streams,
            Case::Prefill(tokens) => {
                return Ok((self.prefill(tokens, runs).await?.iter().map(|time| tokens as f64 / time).collect(), None));
            }
        };
        let least_busy = async {
            if self.clients[0].status().await?.workers.len() == 1 {
                return Ok(None);
            }
            // The share is a moving mean, which needs a while to forget the idle time before.
            tokio::time::sleep(Duration::from_secs(4)).await;
            let pipelines = self.clients[0].status().await?.pipelines;
            Ok(pipelines.iter().flat_map(|pipeline| &pipeline.stages).map(|stage| stage.busy).reduce(f32::min))
        };
        let (arrivals, least_busy) = self.while_decoding(streams, 8, runs, least_busy).await?;
        let rates: Vec<_> = arrivals.iter().map(|arrivals| rates(arrivals)).collect();
        Ok(((1..=runs).map(|run| rates.iter().map(|rates| rates[run]).sum()).collect(), least_busy))
    }

    pub(super) async fn mixed(&self) -> Result<Latencies> {
        let prompts = self.prefill(MIXED_PROMPT_TOKENS, MIXED_PROMPTS);
        let (arrivals, first_tokens) = self.while_decoding(MIXED_STREAMS, 8, 0, prompts).await?;
        let gaps = gaps(&arrivals);
        Ok(Latencies {
            between_tokens_median: median(gaps.clone()),
            between_tokens_p99: quantile(gaps, 0.99),
            first_token_median: median(first_tokens),
        })
    }

    /// The most seconds between two tokens of any stream while `disruption` runs.
    pub(super) async fn longest_pause(&self, disruption: impl Future<Output = Result<()>>) -> Result<f64> {
        let (arrivals, ()) = self.while_decoding(MIXED_STREAMS, DISRUPTED_CONTEXT, 0, disruption).await?;
        Ok(gaps(&arrivals).into_iter().fold(0., f64::max))
    }

    /// The seconds to the first token of each prompt, after one to warm up.
    async fn prefill(&self, tokens: usize, runs: usize) -> Result<Vec<f64>> {
        let mut times = Vec::new();
        for run in 0..=runs {
            let (request, started) = (self.request(run, tokens, 1), Instant::now());
            self.clients[0].generate(request).await?;
            times.push(started.elapsed().as_secs_f64());
        }
        Ok(times.split_off(1))
    }

    /// Keeps streams decoding for `runs` after a warm-up, and until `work` is done. Arrivals are recorded from the
    /// moment when the last stream has begun.
    async fn while_decoding<T>(
        &self,
        streams: usize,
        context: usize,
        runs: usize,
        work: impl Future<Output = Result<T>>,
    ) -> Result<(Vec<Arrivals>, T)> {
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
            let mut arrivals = Vec::new();
            while let Some(stream) = tasks.join_next().await {
                arrivals.push(stream??);
            }
            Ok(arrivals)
        };
        let outcome = tokio::try_join!(collect, work)?;
        while self.clients[0].status().await?.running > 0 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(outcome)
    }

    pub(super) fn client(&self, index: usize) -> &Client {
        &self.clients[index % CONNECTIONS]
    }

    pub(super) fn request(&self, seed: usize, prompt_tokens: usize, max_tokens: u32) -> GenerateRequest {
        GenerateRequest {
            prompt: Some(Prompt::Tokens(TokenIds { ids: prompt(seed, prompt_tokens, self.vocab) })),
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
    async fn follow(&self, mut stream: ReplyStream, runs: usize) -> Result<Arrivals> {
        let mut next = async || stream.next().await?.context("a stream ran out of tokens; pass fewer --runs");
        next().await?;
        self.starting.fetch_sub(1, Relaxed);
        while self.starting.load(Relaxed) > 0 {
            next().await?;
        }
        let (mut arrivals, mut run_began, mut runs_left) = (Arrivals::new(), None, runs + 1);
        while self.unfinished.load(Relaxed) > 0 {
            let (tokens, now) = (next().await?.tokens.len(), Instant::now());
            arrivals.push((now, tokens));
            if runs_left > 0 && now - *run_began.get_or_insert(now) >= RUN_TIME {
                (run_began, runs_left) = (Some(now), runs_left - 1);
                self.unfinished.fetch_sub(usize::from(runs_left == 0), Relaxed);
            }
        }
        Ok(arrivals)
    }
}

fn gaps(streams: &[Arrivals]) -> Vec<f64> {
    let pairs = streams.iter().flat_map(|arrivals| arrivals.windows(2));
    pairs.map(|pair| (pair[1].0 - pair[0].0).as_secs_f64()).collect()
}

/// One stream's tokens a second in each run. A run begins and ends at an arrival, so no step is counted in part.
fn rates(arrivals: &[(Instant, usize)]) -> Vec<f64> {
    let (mut rates, mut began, mut count) = (Vec::new(), arrivals[0].0, 0);
    for &(time, tokens) in &arrivals[1..] {
        count += tokens;
        if time - began >= RUN_TIME {
            rates.push(count as f64 / (time - began).as_secs_f64());
            (began, count) = (time, 0);
        }
    }
    rates
}
