//! What the API's features cost: a question on a stored document, HTTP in place of gRPC, and a JSON schema.

use std::fmt;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use skein_sdk::Client;
use skein_sdk::v1::generate_request::Constraint;
use skein_sdk::v1::{CreateStateRequest, GenerateRequest, TokenIds, create_state_request};
use tokio::task::JoinSet;

use super::SAMPLING;
use super::client::{Load, SHORT_CONTEXT};
use super::runs::{Runs, median};
use crate::local::Cluster;

pub(super) const STREAMS: usize = 128;
const DOCUMENT_TOKENS: usize = 16_000;
const QUESTION_TOKENS: usize = 24;
const REPLY_TOKENS: u32 = 512;
/// No reply can reach the end of this.
const SCHEMA: &str = r#"{"type": "array", "minItems": 512, "items": {"type": "object", "required": ["name", "age"],
    "properties": {"name": {"type": "string", "maxLength": 24}, "age": {"type": "integer", "minimum": 0, "maximum": 150}},
    "additionalProperties": false}}"#;

pub(super) struct Costs {
    /// The first question brings the state from the store to the workers. Later ones find it in the prefix cache.
    first_question_seconds: f64,
    question_seconds: f64,
    /// Tokens a second, from the first request to the last token.
    grpc: f64,
    /// Those of `/v1/completions`, `/v1/responses` and `/v1/messages`.
    http: f64,
    responses: f64,
    messages: f64,
    /// A simulated device obeys no mask.
    schema: Option<f64>,
}

impl Load {
    pub(super) async fn api_costs(&self, cluster: &Cluster, runs: Runs, has_masks: bool) -> Result<Costs> {
        let grpc = |constraint: Option<Constraint>| {
            move |index| {
                let request = GenerateRequest {
                    constraint: constraint.clone(),
                    ..self.request(index, SHORT_CONTEXT, REPLY_TOKENS)
                };
                read_grpc(self.client(index).clone(), request)
            }
        };
        let http = reqwest::Client::builder().no_proxy().build()?;
        let post = |route: &str, index: usize, mut body: Value, cut_off: &'static str| {
            body["max_tokens"] = REPLY_TOKENS.into();
            body["top_p"] = SAMPLING.top_p.into();
            body["seed"] = index.into();
            body["ignore_eos"] = true.into();
            body["stream"] = true.into();
            let url = format!("http://{}/v1/{route}", cluster.address());
            read_http(http.post(url).bearer_auth(cluster.key()).json(&body), cut_off)
        };
        let completion = |index| {
            post("completions", index, json!({ "prompt": self.prompt(SHORT_CONTEXT) }), r#""finish_reason":"length""#)
        };
        let response = |index| post("responses", index, json!({ "input": "Hi" }), "event: response.incomplete");
        let message = |index| {
            let body = json!({ "messages": [{ "role": "user", "content": "Hi" }] });
            post("messages", index, body, r#""stop_reason":"max_tokens""#)
        };
        let mut questions = self.questions(runs.count + 1).await?;
        Ok(Costs {
            first_question_seconds: questions[0],
            question_seconds: median(questions.split_off(1)),
            grpc: rate(runs, grpc(None)).await?,
            http: rate(runs, completion).await?,
            responses: rate(runs, response).await?,
            messages: rate(runs, message).await?,
            schema: if has_masks {
                Some(rate(runs, grpc(Some(Constraint::JsonSchema(SCHEMA.into())))).await?)
            } else {
                None
            },
        })
    }

    /// The seconds to the first token of each.
    async fn questions(&self, count: usize) -> Result<Vec<f64>> {
        let document = create_state_request::Prompt::Tokens(TokenIds { ids: self.prompt(DOCUMENT_TOKENS) });
        let created = self.client(0).create_state(CreateStateRequest { prompt: Some(document), ..Default::default() });
        let (state, mut times) = (created.await?.state.unwrap_or_default().id, Vec::new());
        for run in 0..count {
            let request = GenerateRequest { state: state.clone(), ..self.request(run, QUESTION_TOKENS, 1) };
            let started = Instant::now();
            self.client(0).generate(request).await?;
            times.push(started.elapsed().as_secs_f64());
        }
        self.client(0).delete_state(&state).await?;
        Ok(times)
    }
}

async fn rate<F: Future<Output = Result<()>> + Send + 'static>(runs: Runs, stream: impl Fn(usize) -> F) -> Result<f64> {
    let all_streams = || async {
        JoinSet::from_iter((0..STREAMS).map(&stream)).join_all().await.into_iter().collect::<Result<()>>()?;
        Ok(STREAMS * REPLY_TOKENS as usize)
    };
    Ok(runs.repeat(all_streams).await?.median)
}

async fn read_grpc(client: Client, request: GenerateRequest) -> Result<()> {
    let (mut stream, mut tokens) = (client.generate_stream(request).await?, 0);
    while let Some(piece) = stream.next().await? {
        tokens += piece.tokens.len();
    }
    ensure!(tokens == REPLY_TOKENS as usize, "a reply ended after {tokens} tokens");
    Ok(())
}

/// `cut_off` is how the route says that a reply has reached its length.
async fn read_http(request: reqwest::RequestBuilder, cut_off: &str) -> Result<()> {
    let events = request.send().await?.error_for_status()?.text().await?;
    ensure!(events.contains(cut_off), "a reply over HTTP ended early");
    Ok(())
}

impl Costs {
    pub(super) fn to_json(&self) -> Value {
        json!({
            "first_question_seconds": self.first_question_seconds,
            "question_seconds": self.question_seconds, "grpc": self.grpc, "http": self.http,
            "responses": self.responses, "messages": self.messages, "schema": self.schema,
        })
    }
}

impl fmt::Display for Costs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { first_question_seconds, question_seconds, grpc, http, responses, messages, schema } = self;
        writeln!(
            f,
            "A question on {DOCUMENT_TOKENS} stored tokens: {:.1} ms to the first token, and {:.1} ms once they are cached",
            1e3 * first_question_seconds,
            1e3 * question_seconds
        )?;
        let shown = |rate: &f64| format!("{rate:.0} ({:.0}%)", 100. * rate / grpc);
        let schema = schema.map(|rate| format!(", {} with a JSON schema", shown(&rate))).unwrap_or_default();
        writeln!(f, "{STREAMS} streams: {grpc:.0} tokens a second by gRPC, {} by HTTP{schema}", shown(http))?;
        writeln!(f, "The same by /v1/responses: {}, and by /v1/messages: {}", shown(responses), shown(messages))
    }
}
