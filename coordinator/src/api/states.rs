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
        if let Some(duplicate) = self.find_duplicate(caller, &label).await? {
            return Ok((duplicate.into(), Usage { cached_tokens: usage.prompt_tokens, ..usage }));
        }

        let context = Context {
            tokens: prompt.tokens_before() + job.prompt.len() as u64,
            pending: job.prompt.split_off(job.prompt.len().saturating_sub(PENDING_TOKENS)),
            tools: chat.map_or_else(|| prompt.state.as_ref()?.context.tools.clone(), |chat| chat.known_tools.clone()),
        };
        let reservation = self.states.reserve(caller.owner).await?;
        let (Update::Saved(tensors), cached) = self.run(job).await? else { return Err(unexpected()) };
        usage.cached_tokens += cached as u32;
        let config = self.config.clone();
        let state = off_thread(move || {
            let state = StateFile::new(&config.model, tensors.to_vec(), context);
            state.map_err(|error| Status::internal(format!("the state cannot be saved: {error}")))
        });
        Ok((self.states.save(caller.owner, label, state.await?, reservation).await?.into(), usage))
    }

    pub(crate) async fn import_state(
        &self,
        caller: Caller,
        chunks: Streaming<ImportStateRequest>,
    ) -> Result<State, Status> {
        let reservation = self.states.reserve(caller.owner).await?;
        let (options, bytes) = self.receive_file(chunks).await?;
        let config = self.config.clone();
        let (label, state) = off_thread(move || {
            let label = label(&config, options, blake3::Hasher::new().update(&bytes).clone())?;
            let state = StateFile::import(Bytes::from(bytes), &config.model).map_err(status_of)?;
            state.check(&config.model).map_err(|error| Status::failed_precondition(error.to_string()))?;
            Ok((label, state))
        })
        .await?;
        match self.find_duplicate(caller, &label).await? {
            Some(duplicate) => Ok(duplicate.into()),
            None => Ok(self.states.save(caller.owner, label, state, reservation).await?.into()),
        }
    }

    /// The upload holds memory that others may wait for, so each MiB must come in time.
    async fn receive_file(&self, mut chunks: Streaming<ImportStateRequest>) -> Result<(SaveOptions, Vec<u8>), Status> {
        let limit = self.states.max_file_bytes();
        let timeout = self.config.limits.reader_timeout;
        let started = tokio::time::Instant::now();
        let mut options = None;
        let mut bytes = Vec::new();
        loop {
            let deadline = started + timeout * (1 + (bytes.len() >> 20) as u32);
            let Ok(message) = tokio::time::timeout_at(deadline, chunks.message()).await else {
                let message = format!("the file came at less than 1 MiB in {timeout:?} (--reader-timeout)");
                return Err(Status::deadline_exceeded(message));
            };
            let Some(ImportStateRequest { save, chunk }) = message? else {
                return Ok((options.unwrap_or_default(), bytes));
            };
            if bytes.len() + chunk.len() > limit {
                let message = format!("the file is larger than {limit} bytes, so it is no state of this model");
                return Err(Status::invalid_argument(message));
            }
            if options.is_none() {
                options = Some(save.unwrap_or_default());
            }
            bytes.extend_from_slice(&chunk);
        }
    }

    async fn find_duplicate(&self, caller: Caller, label: &Label) -> Result<Option<Record>, Status> {
        self.states.of(caller.owner).find_duplicate(&label.name, &label.source, expiry(label.ttl_seconds)).await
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
