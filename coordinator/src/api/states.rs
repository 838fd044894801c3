//! Calls that make a state: from a prompt, or from a file.

use bytes::Bytes;
use skein_model::{Context, StateFile};
use skein_proto::cluster::status_of;
use skein_proto::v1::create_state_request::Prompt as Asked;
use skein_proto::v1::{CreateStateRequest, CreateStateResponse, ImportStateRequest, SaveOptions, State, Usage};
use tonic::{Status, Streaming};

use super::chat::Chat;
use super::prompt::Prompt;
use super::{Api, Caller, unexpected};
use crate::Config;
use crate::blocking::off_thread;
use crate::control::{Task, Update};
use crate::states::{Label, Record, UNNAMED, check_name, expiry};

/// A state leaves its last tokens unread: one gives the logits that a reply begins with, and two show whether its text
/// ends in a blank line.
const PENDING_TOKENS: usize = 2;

impl Api {
    pub(crate) async fn create_state(
        &self,
        caller: Caller,
        request: CreateStateRequest,
    ) -> Result<CreateStateResponse, Status> {
        let CreateStateRequest { prompt, state, save } = request;
        let (prompt, chat) = self
            .prepare(caller, &state, move |Api { config, .. }, state| match prompt {
                Some(Asked::Text(text)) => Ok((Prompt::from_text(config, state, text.into())?, None)),
                Some(Asked::Tokens(tokens)) => Ok((Prompt::from_tokens(config, state, &tokens.ids)?, None)),
                Some(Asked::Chat(chat)) => {
                    let chat = Chat::check(config, state, chat)?;
                    Ok((chat.transcript(config, None)?, Some(chat)))
                }
                None => Ok((Prompt::from_tokens(config, state, &[])?, None)),
            })
            .await?;
        prompt.require_tokens()?;
        let (state, usage) = caller.in_time(self.save(caller, prompt, chat.as_ref(), save.unwrap_or_default())).await?;
        Ok(CreateStateResponse { state: Some(state), usage: Some(usage) })
    }

    pub(super) async fn save(
        &self,
        caller: Caller,
        prompt: Prompt,
        chat: Option<&Chat>,
        options: SaveOptions,
    ) -> Result<(State, Usage), Status> {
        let (mut job, mut usage) = (prompt.job(caller, Task::Save), prompt.usage());
        let mut source = blake3::Hasher::new();

        source.update(&job.initial_state.as_ref().map_or(0, |initial_state| initial_state.id).to_le_bytes());
        source.update(&job.prompt.iter().flat_map(|id| id.to_le_bytes()).collect::<Vec<_>>());
        let config = self.config.clone();
        let label = off_thread(move || label(&config, options, source)).await?;
        if let Some(twin) =
            self.states.shelf(caller.owner).twin(&label.name, &label.source, expiry(label.ttl_seconds)).await?
        {
            return Ok((twin.into(), Usage { cached_tokens: usage.prompt_tokens, ..usage }));
        }

        let context = Context {
            tokens: prompt.tokens_before() + job.prompt.len() as u64,
            pending: job.prompt.split_off(job.prompt.len().saturating_sub(PENDING_TOKENS)),
            tools: chat.map_or_else(|| prompt.state.as_ref()?.context.tools.clone(), |chat| chat.known_tools.clone()),
        };
        let share = self.states.reserve(caller.owner).await?;
        let (Update::Saved(tensors), cached) = self.run(job).await? else { return Err(unexpected()) };
        usage.cached_tokens += cached as u32;
        let config = self.config.clone();
        let state = off_thread(move || {
            let state = StateFile::new(&config.model, tensors.to_vec(), context);
            state.map_err(|error| Status::internal(format!("the state cannot be saved: {error}")))
        });
        Ok((self.states.save(caller.owner, label, state.await?, share).await?.into(), usage))
    }

    pub(crate) async fn import_state(
        &self,
        caller: Caller,
        mut chunks: Streaming<ImportStateRequest>,
    ) -> Result<State, Status> {
        let (share, limit, timeout) =
            (self.states.reserve(caller.owner).await?, self.states.max_file_bytes(), self.config.limits.reader_timeout);
        let (mut bytes, mut options) = (Vec::new(), None);
        // The upload holds memory that others may wait for, so each MiB must come in time.
        let started = tokio::time::Instant::now();
        let slow = |_| {
            Status::deadline_exceeded(format!("the file came at less than 1 MiB in {timeout:?} (--reader-timeout)"))
        };
        while let Some(ImportStateRequest { save, chunk }) =
            tokio::time::timeout_at(started + timeout * (1 + (bytes.len() >> 20) as u32), chunks.message())
                .await
                .map_err(slow)??
        {
            if bytes.len() + chunk.len() > limit {
                let message = format!("the file is larger than {limit} bytes, so it is no state of this model");
                return Err(Status::invalid_argument(message));
            }
            options.get_or_insert(save.unwrap_or_default());
            bytes.extend_from_slice(&chunk);
        }

        let config = self.config.clone();
        let (label, state) = off_thread(move || {
            let label = label(&config, options.unwrap_or_default(), blake3::Hasher::new().update(&bytes).clone())?;
            let state = StateFile::import(Bytes::from(bytes), &config.model).map_err(status_of)?;
            state.check(&config.model).map_err(|error| Status::failed_precondition(error.to_string()))?;
            Ok((label, state))
        })
        .await?;
        match self.states.shelf(caller.owner).twin(&label.name, &label.source, expiry(label.ttl_seconds)).await? {
            Some(twin) => Ok(twin.into()),
            None => self.states.save(caller.owner, label, state, share).await.map(Into::into),
        }
    }
}

/// `source` has hashed what the state is made from, but for the model.
fn label(
    config: &Config,
    SaveOptions { name, ttl_seconds }: SaveOptions,
    mut source: blake3::Hasher,
) -> Result<Label, Status> {
    let source = source.update(&config.model.fingerprint().map_err(status_of)?).finalize();
    let name = if name.is_empty() { format!("{UNNAMED}{:024x}", fastrand::u128(..1 << 96)) } else { name };
    check_name(&name).map(|()| Label { name, source: source.to_string(), ttl_seconds })
}

impl From<Record> for State {
    fn from(Record { name, tokens, bytes, created, expires, model, .. }: Record) -> Self {
        Self { id: name, tokens, bytes, created, expires, model }
    }
}
