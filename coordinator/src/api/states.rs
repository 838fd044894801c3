//! Finds the state that a request starts from, and rebuilds it if its model has got other weights.

use std::sync::Arc;

use skein_model::{Context, StateFile, Weights};
use tonic::{Code, Status};

use super::saving::PENDING_TOKENS;
use super::{Caller, ModelApi};
use crate::blocking::off_thread;
use crate::control::InitialState;
use crate::states::{History, IfTaken, Loaded, NewState, OwnedStates, Record};

/// A name may move to another state, and its first file go, between the reading of its record and of that file.
const TRIES: usize = 4;

impl ModelApi {
    pub(super) async fn load(&self, caller: Caller, name: &str) -> Result<Option<Arc<Loaded>>, Status> {
        if name.is_empty() {
            return Ok(self.model.initial_state.clone());
        }
        caller.in_time(Box::pin(self.load_named(caller, name))).await.map(Some)
    }

    async fn load_named(&self, caller: Caller, name: &str) -> Result<Arc<Loaded>, Status> {
        let states = &self.server.states;
        for _ in 0..TRIES {
            let (folder, record) = states.view(caller.identity).find(name).await?;
            let attempt = if self.is_outdated(&record).await? {
                self.rebuild(caller, folder, record).await.map(|()| None)
            } else {
                states.load(caller.identity.owner, &folder, &record, &self.model).await.map(Some)
            };
            match attempt {
                Ok(Some(loaded)) => return Ok(loaded),
                Err(status) if status.code() != Code::NotFound => return Err(status),
                Ok(None) | Err(_) => {}
            }
        }
        Err(Status::unavailable(format!("state {name:?} keeps being replaced; try again")))
    }

    /// Whether it was made under this model's name, by other weights.
    async fn is_outdated(&self, record: &Record) -> Result<bool, Status> {
        let name = self.model.name();
        let alias = self.server.config.catalog.alias_of(name).unwrap_or_else(|| name.to_owned());
        let has_its_name = record.model == name || record.alias == Some(alias);
        let Some(fingerprint) = record.fingerprint.as_ref().filter(|_| has_its_name) else {
            return Ok(false);
        };
        let model = self.model.clone();
        Ok(*fingerprint != off_thread(move || model.whole_fingerprint()).await?)
    }

    /// Makes the state anew from its tokens, and stores that in its place.
    async fn rebuild(&self, caller: Caller, folder: Arc<OwnedStates>, record: Record) -> Result<(), Status> {
        let _alone = self.server.states.lock_for_rebuild(&record).await;
        if folder.get(&record.name).await?.file != record.file {
            return Ok(());
        }
        let history = folder.read_history(&record).await?.and_then(|history| self.check_history(history));
        let history = history.map_err(|why| {
            Status::failed_precondition(format!(
                "state {:?} was made by other weights than the model {:?} has now, and cannot be rebuilt, since it {why}",
                record.name, record.model
            ))
        })?;
        let reservation = self.reserve(caller).await?;
        let state = self.state_after(caller, &history, record.tools.clone()).await?;
        let if_taken = IfTaken::ReplaceOnly(record.file.clone());
        let new = NewState { label: record, state, history: Ok(history), if_taken };
        self.server.states.save(folder, self.model.clone(), new, reservation).await.map(drop)
    }

    /// The error follows the word "it".
    pub(super) fn check_history(&self, history: History) -> Result<History, String> {
        let vocab = self.model.checkpoint.shape().vocab;
        if history.vocabulary != self.model.vocabulary || history.tokens.iter().any(|&id| id as usize >= vocab) {
            return Err("has the tokens of another tokenizer".into());
        }
        Ok(history)
    }

    /// Has the model take in all the tokens, in jobs no longer than a prompt may be.
    pub(super) async fn state_after(
        &self,
        caller: Caller,
        history: &History,
        tools: Option<String>,
    ) -> Result<StateFile, Status> {
        let (taken_in, pending) = history.tokens.split_at(history.tokens.len().saturating_sub(PENDING_TOKENS));
        let mut prompts = taken_in.chunks(self.model.limits.max_prompt_tokens);
        let start = self.model.initial_state.as_ref().map(|state| state.initial_state.clone());
        let (mut tensors, _cached) =
            self.take_in(caller, start, prompts.next().unwrap_or_default().to_vec(), None).await?;
        for prompt in prompts {
            let so_far = InitialState { id: fastrand::u128(..), tensors };
            (tensors, _) = self.take_in(caller, Some(so_far), prompt.to_vec(), None).await?;
        }
        self.state_file(tensors, Context { tokens: history.tokens.len() as u64, pending: pending.to_vec(), tools })
            .await
    }
}
