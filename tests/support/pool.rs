//! A coordinator with worker processes that a test can add, signal and lose.

use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{GenerateRequest, GenerateResponse, GetStatusResponse, Sampling, Totals};
use skein_sdk::{Client, Error, ReplyStream};

use super::process::Server;
use super::replies::append;
use super::{greedy, until};

const WITNESS_SEED: u64 = 1;

pub(crate) struct Pool {
    pub(crate) server: Server,
    pub(crate) workers: Vec<Server>,
    pub(crate) client: Client,
}

impl Pool {
    /// Waits until the workers have joined and the first pipeline serves.
    pub(crate) async fn start(workers: usize, serve: &[&str], worker: &[&str]) -> Self {
        let server = Server::start(&[&["serve", "--settle-time", "0.2"], serve].concat());
        let workers = (0..workers).map(|_| server.worker(worker)).collect();
        let pool = Self { client: server.ready().await, server, workers };
        pool.until("all have joined", |status| status.workers.len() == pool.workers.len()).await;
        pool
    }

    pub(crate) async fn until(&self, what: &str, condition: impl Fn(&GetStatusResponse) -> bool) {
        until(what, async || condition(&self.client.status().await.unwrap())).await;
    }

    pub(crate) async fn serving(&self, pipelines: usize) {
        let count =
            |status: &GetStatusResponse| status.pipelines.iter().filter(|pipeline| pipeline.state == "serving").count();
        self.until("the pipelines serve", |status| count(status) == pipelines).await;
    }

    pub(crate) async fn totals(&self) -> Totals {
        self.client.status().await.unwrap().totals.unwrap()
    }

    /// Starts a stream that outlasts whatever the test does to the pool.
    pub(crate) async fn witness(&self) -> Reading {
        Reading::start(&self.client, seeded(WITNESS_SEED, 65_536), 1).await
    }

    /// Reads a witness past all that has been generated so far, and compares it with a run that nothing disturbs.
    pub(crate) async fn assert_unharmed(&self, mut witness: Reading) {
        let count = self.totals().await.generated_tokens as usize + 20;
        witness.read_to(count).await.unwrap();
        drop(witness.stream);
        let expected = self.client.generate(seeded(WITNESS_SEED, count as u32)).await.unwrap();
        assert!(witness.so_far.tokens[..count] == expected.tokens);
    }

    /// Takes out the process of a stage of the first pipeline.
    pub(crate) async fn take_stage(&mut self, stage: usize) -> Server {
        let status = self.client.status().await.unwrap();
        let known =
            status.workers.iter().find(|worker| worker.id == status.pipelines[0].stages[stage].worker_id).unwrap();
        self.workers.remove(self.workers.iter().position(|worker| worker.address == known.address).unwrap())
    }
}

/// A request whose every token depends on the seed, the penalties and all tokens before.
pub(crate) fn seeded(seed: u64, tokens: u32) -> GenerateRequest {
    let sampling = Sampling { top_p: Some(0.9), frequency_penalty: Some(0.05), seed: Some(seed), ..Default::default() };
    GenerateRequest {
        sampling: Some(sampling),
        ignore_end_of_text: true,
        ..greedy(Prompt::Text(format!("{seed} It was")), tokens)
    }
}

/// A stream that is read bit by bit.
pub(crate) struct Reading {
    stream: ReplyStream,
    pub(crate) so_far: GenerateResponse,
}

impl Reading {
    /// Returns once that many tokens have come.
    pub(crate) async fn start(client: &Client, request: GenerateRequest, tokens: usize) -> Self {
        let mut reading =
            Self { stream: client.generate_stream(request).await.unwrap(), so_far: GenerateResponse::default() };
        reading.read_to(tokens).await.unwrap();
        reading
    }

    pub(crate) async fn read_to(&mut self, tokens: usize) -> Result<(), Error> {
        while self.so_far.tokens.len() < tokens
            && let Some(piece) = self.stream.next().await?
        {
            append(&mut self.so_far, piece);
        }
        Ok(())
    }

    pub(crate) async fn finish(mut self) -> Result<GenerateResponse, Error> {
        self.read_to(usize::MAX).await.map(|()| self.so_far)
    }
}
