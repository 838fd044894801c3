//! One row: which call it is, and that call's result.

use std::collections::HashMap;

use anyhow::{Result, bail};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use skein_sdk::Client;
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{
    Chat, EmbedInput, EmbedRequest, GenerateRequest, RankRequest, ScoreRequest, TokenIds, rank_request,
};

use crate::args::{Input, constraint};
use crate::json::{self, Message};

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text, or a list of token ids")]
enum Text {
    Text(String),
    Ids(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Score {
    score: Text,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Embed {
    embed: Text,
    layer: Option<i32>,
    #[serde(default)]
    normalize: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rank {
    prompt: Option<Text>,
    messages: Option<Vec<Message>>,
    continuations: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Generate {
    prompt: Option<Text>,
    messages: Option<Vec<Message>>,
    think: bool,
    think_budget: Option<u32>,
    tools: Vec<Value>,
    max_tokens: Option<u32>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<u32>,
    min_p: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    penalty_decay: Option<f32>,
    repetition_penalty: Option<f32>,
    logit_bias: HashMap<u32, f32>,
    seed: Option<u64>,
    stop: Option<Vec<String>>,
    n: Option<u32>,
    top_logprobs: Option<u32>,
    json_schema: Option<Value>,
    regex: Option<String>,
    choices: Vec<String>,
}

pub(super) async fn answer(
    client: &Client,
    mut defaults: GenerateRequest,
    mut fields: Map<String, Value>,
) -> Result<Value> {
    if let Some(state) = fields.remove("state") {
        defaults.state = serde_json::from_value(state)?;
    }
    let (state, task) = (
        defaults.state.clone(),
        ["score", "embed", "continuations"].into_iter().find(|task| fields.contains_key(*task)),
    );
    match task {
        Some("score") => {
            let input = Some(Input::from(Score::deserialize(fields)?.score).into());
            Ok(json::scores(
                &client.score(ScoreRequest { input, state, top_logprobs: None, ..Default::default() }).await?,
            ))
        }
        Some("embed") => {
            let Embed { embed, layer, normalize } = Embed::deserialize(fields)?;
            let inputs = vec![EmbedInput { input: Some(Input::from(embed).into()) }];
            let mut embedded =
                client.embed(EmbedRequest { inputs, layer, normalize, state, ..Default::default() }).await?;
            Ok(json!({ "embedding": embedded.embeddings.pop().unwrap_or_default().values }))
        }
        Some(_) => {
            let Rank { prompt: text, messages, continuations } = Rank::deserialize(fields)?;
            let context = Some(match prompt(text, messages, Chat::default())? {
                Prompt::Text(text) => rank_request::Context::Text(text),
                Prompt::Tokens(tokens) => rank_request::Context::Tokens(tokens),
                Prompt::Chat(chat) => rank_request::Context::Chat(chat),
            });
            let ranking = client
                .rank(RankRequest { context, continuations: continuations.clone(), state, ..Default::default() })
                .await?;
            Ok(json::ranking(&ranking, &continuations))
        }
        None => {
            let request = Generate::deserialize(fields)?.over(defaults)?;
            let is_chat = matches!(request.prompt, Some(Prompt::Chat(_)));
            Ok(json::reply(&client.generate(request).await?, is_chat))
        }
    }
}

impl Generate {
    fn over(self, mut defaults: GenerateRequest) -> Result<GenerateRequest> {
        let sampling = defaults.sampling.get_or_insert_default();
        let numbers = [
            (self.temperature, &mut sampling.temperature),
            (self.top_p, &mut sampling.top_p),
            (self.min_p, &mut sampling.min_p),
            (self.presence_penalty, &mut sampling.presence_penalty),
            (self.frequency_penalty, &mut sampling.frequency_penalty),
            (self.penalty_decay, &mut sampling.penalty_decay),
            (self.repetition_penalty, &mut sampling.repetition_penalty),
        ];
        numbers.into_iter().for_each(|(own, default)| *default = own.or(*default));
        (sampling.top_k, sampling.seed) = (self.top_k.or(sampling.top_k), self.seed.or(sampling.seed));
        sampling.logit_bias.extend(self.logit_bias);
        let chat = Chat {
            think: self.think,
            think_budget: self.think_budget,
            tools: json::tools(self.tools)?,
            ..Chat::default()
        };
        let schema = self.json_schema.map(|schema| schema.to_string());
        Ok(GenerateRequest {
            prompt: Some(prompt(self.prompt, self.messages, chat)?),
            max_tokens: self.max_tokens.or(defaults.max_tokens),
            stop: self.stop.unwrap_or(defaults.stop),
            n: self.n.or(defaults.n),
            top_logprobs: self.top_logprobs.or(defaults.top_logprobs),
            constraint: constraint(schema, self.regex, self.choices)?.or(defaults.constraint),
            ..defaults
        })
    }
}

fn prompt(text: Option<Text>, messages: Option<Vec<Message>>, chat: Chat) -> Result<Prompt> {
    match (text, messages) {
        (Some(text), None) if chat == Chat::default() => Ok(Input::from(text).into()),
        (Some(_), None) => bail!("`think`, `think_budget` and `tools` need `messages`"),
        (None, Some(messages)) => Ok(Prompt::Chat(Chat {
            messages: messages.into_iter().map(Message::parse).collect::<Result<_>>()?,
            ..chat
        })),
        _ => bail!("a row needs one of `prompt`, `messages`, `score` and `embed`"),
    }
}

impl From<Text> for Input {
    fn from(text: Text) -> Self {
        match text {
            Text::Text(text) => Self::Text(text),
            Text::Ids(ids) => Self::Tokens(TokenIds { ids }),
        }
    }
}
