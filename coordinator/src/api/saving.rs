//! Calls that make a state: from a prompt, or from a file.

use std::sync::Arc;

use bytes::Bytes;
use skein_model::{Context, StateFile};
use skein_proto::cluster::status_of;
use skein_proto::v1::create_state_request::Prompt as Asked;
use skein_proto::v1::{CreateStateRequest, CreateStateResponse, ImportStateRequest, SaveOptions, State, Usage};
use tokio::time::{Instant, timeout, timeout_at};
use tonic::{Status, Streaming};

use super::chat::Chat;
use super::prompt::Prompt;
use super::{Api, Caller, ModelApi, require, unexpected};
use crate::blocking::off_thread;
use crate::control::{self, InitialState, Job, Task, Update};
use crate::states::{
    History, IfTaken, MAX_EXPORTED_BYTES, MaybeHistory, NewState, OwnedStates, Record, Reservation, UNNAMED,
    check_name, expiry, now,
};

/// A state leaves its last tokens unread: one gives the logits that a reply begins with, and two show whether its text
/// ends in a blank line.
pub(super) const PENDING_TOKENS: usize = 2;
const MAX_METADATA_BYTES: usize = 16 << 10;

/// Where a new state goes, and as what.
struct Target {
    folder: Arc<OwnedStates>,
    label: Record,
    ttl_seconds: Option<u64>,
    if_taken: IfTaken,
    forgets_tokens: bool,
}

impl Api {
    pub(crate) async fn import_state(
        &self,
        caller: Caller,
        mut chunks: Streaming<ImportStateRequest>,
    ) -> Result<State, Status> {
        let first = timeout(self.config.limits.reader_timeout, chunks.message()).await;
        let first = first.map_err(|_| too_slow(self))??.unwrap_or_default();
        self.choose(caller, &first.model, "").await?.import_state(caller, first, chunks).await
    }
}

impl ModelApi {
    pub(crate) async fn create_state(
        &self,
        caller: Caller,
        request: CreateStateRequest,
    ) -> Result<CreateStateResponse, Status> {
        let CreateStateRequest { prompt, state, save, .. } = request;
        let (prompt, chat) = self
            .prepare(caller, &state, move |ModelApi { model, .. }, state| match prompt {
                Some(Asked::Text(text)) => Ok((Prompt::from_text(model, state, text.into())?, None)),
                Some(Asked::Tokens(tokens)) => Ok((Prompt::from_tokens(model, state, &tokens.ids)?, None)),
                Some(Asked::Chat(chat)) => {
                    let chat = Chat::check(model, state, chat)?;
                    Ok((chat.transcript(model, None)?, Some(chat)))
                }
                None => Ok((Prompt::from_tokens(model, state, &[])?, None)),
            })
            .await?;
        prompt.require_tokens()?;
        let (state, usage) =
            caller.in_time(self.save(caller, prompt, chat.as_ref(), &state, save.unwrap_or_default())).await?;
        Ok(CreateStateResponse { state: Some(state), usage: Some(usage) })
    }

    /// `parent` names the state that the prompt follows.
    pub(super) async fn save(
        &self,
        caller: Caller,
        prompt: Prompt,
        chat: Option<&Chat>,
        parent: &str,
        options: SaveOptions,
    ) -> Result<(State, Usage), Status> {
        let Job { initial_state, prompt: mut tokens, checkpoint, .. } = prompt.job(&self.model, Task::Save);
        let mut usage = prompt.usage();
        let mut source = blake3::Hasher::new();
        source.update(&initial_state.as_ref().map_or(0, |initial_state| initial_state.id).to_le_bytes());
        source.update(&tokens.iter().flat_map(|id| id.to_le_bytes()).collect::<Vec<_>>());
        let mut target = self.target(caller, options, source).await?;
        target.label.parent = parent.to_owned();
        if let Some(duplicate) = target.find_duplicate().await? {
            return Ok((duplicate.into(), Usage { cached_tokens: usage.prompt_tokens, ..usage }));
        }

        let context = Context {
            tokens: prompt.tokens_before() + tokens.len() as u64,
            pending: tokens.split_off(tokens.len().saturating_sub(PENDING_TOKENS)),
            tools: chat.map_or_else(|| prompt.state.as_ref()?.context.tools.clone(), |chat| chat.known_tools.clone()),
        };
        let reservation = self.reserve(caller).await?;
        let (tensors, cached) = self.take_in(caller, initial_state, tokens, checkpoint).await?;
        usage.cached_tokens += cached as u32;
        let state = self.state_file(tensors, context).await?;
        Ok((self.store(target, state, prompt.history(&self.model), reservation).await?, usage))
    }

    /// The state after those tokens, and how many of them were cached.
    pub(super) async fn take_in(
        &self,
        caller: Caller,
        initial_state: Option<InitialState>,
        prompt: Vec<u32>,
        checkpoint: Option<usize>,
    ) -> Result<(control::State, usize), Status> {
        let job =
            Job { model: self.model.id, initial_state, prompt, generated: Vec::new(), checkpoint, task: Task::Save };
        let (Update::Saved(tensors), cached) = self.run(caller, job).await? else { return Err(unexpected()) };
        Ok((tensors, cached))
    }

    pub(super) async fn state_file(&self, tensors: control::State, context: Context) -> Result<StateFile, Status> {
        let model = self.model.clone();
        let unsound = |error| Status::internal(format!("the state cannot be saved: {error}"));
        off_thread(move || StateFile::new(&model.checkpoint, tensors.to_vec(), context).map_err(unsound)).await
    }

    pub(super) async fn reserve(&self, caller: Caller) -> Result<Reservation, Status> {
        self.server.states.reserve(caller.identity.owner, StateFile::max_bytes(&self.model.checkpoint)).await
    }

    /// A file that other weights made is rebuilt, if it has its tokens.
    async fn import_state(
        &self,
        caller: Caller,
        first: ImportStateRequest,
        chunks: Streaming<ImportStateRequest>,
    ) -> Result<State, Status> {
        let limit = StateFile::max_bytes(&self.model.checkpoint) + MAX_EXPORTED_BYTES;
        let reservation = self.server.states.reserve(caller.identity.owner, limit).await?;
        let file = self.receive_file(first.chunk, chunks, limit).await?;
        let model = self.model.clone();
        let (source, mut state, history, misfit) = off_thread(move || {
            let source = blake3::Hasher::new().update(&file).clone();
            let history = History::from_file(&file)?;
            let state = StateFile::import(file, &model.checkpoint).map_err(status_of)?;
            let misfit = state.check(&model.checkpoint).err();
            Ok((source, state, history, misfit))
        })
        .await?;
        if let Some(History { tokens, .. }) = &history {
            let is_its_own = tokens.len() as u64 == state.context.tokens && tokens.ends_with(&state.context.pending);
            require(is_its_own, "the state file's tokens are not its own")?;
        }
        let history = history.ok_or_else(|| "was imported without its tokens".to_owned());
        let history = history.and_then(|history| self.check_history(history));
        if let (Some(misfit), Err(_)) = (&misfit, &history) {
            return Err(Status::failed_precondition(misfit.to_string()));
        }

        let target = self.target(caller, first.save.unwrap_or_default(), source).await?;
        if let Some(duplicate) = target.find_duplicate().await? {
            return Ok(duplicate.into());
        }
        if let (Some(_), Ok(history)) = (misfit, &history) {
            state = self.state_after(caller, history, state.context.tools).await?;
        }
        self.store(target, state, history, reservation).await
    }

    /// The upload holds memory that others may wait for, so each MiB must come in time.
    async fn receive_file(
        &self,
        mut chunk: Bytes,
        mut chunks: Streaming<ImportStateRequest>,
        limit: usize,
    ) -> Result<Bytes, Status> {
        let started = Instant::now();
        let mut bytes = Vec::new();
        loop {
            if bytes.len() + chunk.len() > limit {
                let message = format!("the file is larger than {limit} bytes, so it is no state of this model");
                return Err(Status::invalid_argument(message));
            }
            bytes.extend_from_slice(&chunk);
            let deadline = started + self.model.limits.reader_timeout * (1 + (bytes.len() >> 20) as u32);
            match timeout_at(deadline, chunks.message()).await.map_err(|_| too_slow(&self.server))?? {
                Some(message) => chunk = message.chunk,
                None => return Ok(bytes.into()),
            }
        }
    }

    /// `source` has hashed what the state is made from, but for the model.
    async fn target(&self, caller: Caller, options: SaveOptions, mut source: blake3::Hasher) -> Result<Target, Status> {
        check_options(&options)?;
        let model = self.model.clone();
        source.update(&off_thread(move || model.checkpoint.fingerprint().map_err(status_of)).await?);
        let SaveOptions { name, ttl_seconds, replace, metadata, forget_tokens, publish } = options;
        let name = if name.is_empty() { format!("{UNNAMED}{:024x}", fastrand::u128(..1 << 96)) } else { name };
        Ok(Target {
            folder: self.server.states.view(caller.identity).destination(&name, publish).await?,
            label: Record {
                name,
                source: source.finalize().to_string(),
                metadata: metadata.into_iter().collect(),
                published: publish,
                ..Record::default()
            },
            ttl_seconds,
            if_taken: if replace { IfTaken::Replace } else { IfTaken::Refuse },
            forgets_tokens: forget_tokens,
        })
    }

    async fn store(
        &self,
        target: Target,
        state: StateFile,
        history: MaybeHistory,
        reservation: Reservation,
    ) -> Result<State, Status> {
        let Target { folder, label, ttl_seconds, if_taken, forgets_tokens } = target;
        let label = Record { created: now(), expires: expiry(ttl_seconds), ..label };
        let history = if forgets_tokens { Err("was saved without its tokens".into()) } else { history };
        let new = NewState { label, state, history, if_taken };
        self.server.states.save(folder, self.model.clone(), new, reservation).await.map(State::from)
    }
}

impl Target {
    /// A save that replaces is always made anew, since its metadata may be other.
    async fn find_duplicate(&self) -> Result<Option<Record>, Status> {
        if self.if_taken != IfTaken::Refuse {
            return Ok(None);
        }
        self.folder.find_duplicate(&self.label.name, &self.label.source, expiry(self.ttl_seconds)).await
    }
}

pub(super) fn check_options(options: &SaveOptions) -> Result<(), Status> {
    if options.name.is_empty() {
        require(!options.publish, "a state that is published needs a name")?;
    } else {
        check_name(&options.name)?;
    }
    let bytes = serde_json::json!(options.metadata).to_string().len();
    require(
        bytes <= MAX_METADATA_BYTES,
        &format!("a state's metadata takes at most {MAX_METADATA_BYTES} bytes as JSON, not {bytes}"),
    )
}

fn too_slow(api: &Api) -> Status {
    let timeout = api.config.limits.reader_timeout;
    Status::deadline_exceeded(format!("the file came at less than 1 MiB in {timeout:?} (--reader-timeout)"))
}
