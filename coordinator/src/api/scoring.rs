//! Calls that read text and sample nothing: scores, rankings and hidden vectors.

use futures_util::{StreamExt, TryStreamExt, stream};
use skein_model::Weights;
use skein_proto::v1::{
    Continuation, EmbedRequest, EmbedResponse, Embedding, RankRequest, RankResponse, ScoreRequest, ScoreResponse,
    Usage, embed_input, rank_request, score_request,
};
use tonic::Status;

use super::chat::Chat;
use super::prompt::{Prompt, encode, pending, tokenizer};
use super::{Api, Caller, require, unexpected, validate, within};
use crate::control::{Job, Logprobs, Task, Update};
use crate::text::chat::Thinking;

/// How many of one call's sequences are queued at once.
const AT_ONCE: usize = 64;

impl Api {
    pub(crate) async fn score(&self, caller: Caller, request: ScoreRequest) -> Result<ScoreResponse, Status> {
        let top_logprobs = validate::top_logprobs(&self.config, request.top_logprobs)?;
        let prompt = self
            .prepare(caller, &request.state, move |Api { config, .. }, state| {
                let ids = match request.input {
                    Some(score_request::Input::Text(text)) => {
                        let opening = tokenizer(config)?.end_of_text().filter(|_| pending(&state).is_empty());
                        opening.into_iter().chain(encode(config, text.as_bytes())?).collect()
                    }
                    Some(score_request::Input::Tokens(tokens)) => tokens.ids,
                    None => Vec::new(),
                };
                Prompt::from_tokens(config, state, &ids)
            })
            .await?;
        let from = pending(&prompt.state).len().max(1);
        require(prompt.tokens.len() > from, "there is nothing to score; give text, or at least two token ids")?;
        validate::check_response(&self.config, prompt.tokens.len(), top_logprobs)?;

        let job = Job { checkpoint: None, ..prompt.job(caller, Task::Score { from, top_logprobs }) };
        let (scores, _) = caller.in_time(self.scores(job)).await?;
        let (tokens, logprobs) =
            (prompt.tokens[from - 1..].to_vec(), scores.iter().map(|score| score.logprob).collect());
        let ranked = tokens[1..]
            .iter()
            .zip(scores)
            .filter(|_| top_logprobs.is_some())
            .map(|(&id, score)| self.ranked(id, score));
        Ok(ScoreResponse { ranked: ranked.collect(), tokens, logprobs, usage: Some(prompt.usage()) })
    }

    pub(crate) async fn rank(&self, caller: Caller, request: RankRequest) -> Result<RankResponse, Status> {
        let RankRequest { context, continuations, state } = request;
        let limits = self.config.limits;
        within("the number of continuations is", continuations.len(), limits.max_replies, "max-replies")?;
        let is_sound = !continuations.is_empty() && !continuations.contains(&String::new());
        require(is_sound, "there must be continuations, and none may be empty")?;
        let (prompt, endings) = self
            .prepare(caller, &state, move |Api { config, .. }, state| {
                let prompt = match context {
                    Some(rank_request::Context::Text(text)) => Prompt::from_text(config, state, text.into()),
                    Some(rank_request::Context::Tokens(tokens)) => Prompt::from_tokens(config, state, &tokens.ids),
                    Some(rank_request::Context::Chat(chat)) => {
                        let chat = Chat::check(config, state, chat)?;
                        require(
                            chat.thinking == Thinking::Off,
                            "answers are ranked with no thought, so leave thinking off",
                        )?;
                        chat.ask(config)
                    }
                    None => Prompt::from_tokens(config, state, &[]),
                }?;
                let endings: Vec<_> =
                    continuations.iter().map(|text| encode(config, text.as_bytes())).collect::<Result<_, _>>()?;
                let longest = prompt.tokens.len() + endings.iter().map(Vec::len).max().unwrap_or(0);
                within(
                    "the longest text's length in tokens is",
                    longest,
                    limits.max_prompt_tokens,
                    "max-prompt-tokens",
                )?;
                prompt.require_tokens().map(|()| (prompt, endings))
            })
            .await?;

        let from = prompt.tokens.len();
        let score = |tokens: Vec<u32>| {
            let mut job =
                Job { checkpoint: Some(from - 1), ..prompt.job(caller, Task::Score { from, top_logprobs: None }) };
            job.prompt.extend(&tokens);
            async move {
                let (scores, cached) = self.scores(job).await?;
                let logprobs: Vec<f32> = scores.iter().map(|score| score.logprob).collect();
                Ok::<_, Status>((Continuation { tokens, logprob: logprobs.iter().sum(), logprobs }, cached))
            }
        };
        let scored = stream::iter(endings).map(score).buffered(AT_ONCE).try_collect::<(Vec<_>, Vec<_>)>();
        let (continuations, cached) = caller.in_time(scored).await?;

        // The context counts once, and as cached as far as none of them had to read it.
        let mut usage = prompt.usage();
        usage.prompt_tokens += continuations.iter().map(|ending| ending.tokens.len() as u32).sum::<u32>();
        usage.cached_tokens += cached.into_iter().min().unwrap_or(0) as u32;
        let best =
            skein_model::sampling::arg_max(&continuations.iter().map(|ending| ending.logprob).collect::<Vec<_>>());
        Ok(RankResponse { continuations, best, usage: Some(usage) })
    }

    pub(crate) async fn embed(&self, caller: Caller, request: EmbedRequest) -> Result<EmbedResponse, Status> {
        let EmbedRequest { inputs, layer, normalize, state } = request;
        let (layer, layers) = (layer.unwrap_or(-1), self.config.model.shape().layers as i32);
        require((-layers..layers).contains(&layer), &format!("a model of {layers} layers has no layer {layer}"))?;
        require(!inputs.is_empty(), "there is no input")?;
        within("the number of inputs is", inputs.len(), self.config.limits.max_inputs, "max-inputs")?;
        let prompts: Vec<_> = self
            .prepare(caller, &state, move |Api { config, .. }, state| {
                let prompt = |input| match input {
                    Some(embed_input::Input::Text(text)) => Prompt::from_text(config, state.clone(), text.into()),
                    Some(embed_input::Input::Tokens(tokens)) => Prompt::from_tokens(config, state.clone(), &tokens.ids),
                    None => Prompt::from_tokens(config, state.clone(), &[]),
                };
                inputs.into_iter().map(|input| prompt(input.input)).collect()
            })
            .await?;
        require(prompts.iter().all(|prompt| !prompt.tokens.is_empty()), "an input is empty")?;

        let task = Task::Embed { layer: layer.rem_euclid(layers) as u32 };
        let embed = |prompt: Prompt| {
            let job = Job { checkpoint: None, ..prompt.job(caller, task.clone()) };
            async move {
                let (Update::Embedded(mut values), cached) = self.run(job).await? else { return Err(unexpected()) };
                let length = values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt() as f32;
                values.iter_mut().filter(|_| normalize && length > 0.).for_each(|value| *value /= length);
                Ok((Embedding { values }, (prompt.usage(), cached)))
            }
        };
        let embedded = stream::iter(prompts).map(embed).buffered(AT_ONCE).try_collect::<(Vec<_>, Vec<_>)>();
        let (embeddings, usages) = caller.in_time(embedded).await?;
        let usage = usages.into_iter().fold(Usage::default(), |sum, (usage, cached)| Usage {
            prompt_tokens: sum.prompt_tokens.saturating_add(usage.prompt_tokens),
            cached_tokens: sum.cached_tokens.saturating_add(usage.cached_tokens + cached as u32),
            completion_tokens: 0,
        });
        Ok(EmbedResponse { embeddings, usage: Some(usage) })
    }

    async fn scores(&self, job: Job) -> Result<(Vec<Logprobs>, usize), Status> {
        let (Update::Scored(scores), cached) = self.run(job).await? else { return Err(unexpected()) };
        Ok((scores, cached))
    }
}
