//! Loads, replaces and unloads models and adapters on the leader, while they serve.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::MutexGuard;
use tokio::time::timeout;
use tonic::Status;

use super::catalog::Entry;
use super::list::{Changes, Listed};
use super::registry::POLL_INTERVAL;
use super::{ModelSpec, Phase, Registry, ServedModel};
use crate::control::{Commitment, Event, ModelId, Role, Trial};
use crate::errors::task_failed;

const MAX_MODELS: usize = 256;

impl Registry {
    /// Returns when the model serves. It goes on if the caller leaves, so that nothing is left half done.
    pub(crate) async fn load(self: Arc<Self>, spec: ModelSpec) -> Result<Arc<ServedModel>, Status> {
        let name = spec.name.clone().unwrap_or_default();
        let is_known = self.catalog.0.borrow().names.contains(&name);
        if !is_known && !ModelSpec::is_name(&name) {
            return Err(Status::invalid_argument("a model's name has 1 to 128 letters, digits, `.`, `_` and `-`"));
        }
        if !is_known && self.catalog.served().len() >= MAX_MODELS {
            return Err(Status::failed_precondition(format!("the pool already has {MAX_MODELS} models")));
        }
        let load = async move {
            let base = self.catalog.0.borrow().base_for(&spec)?;
            let model = self.open_model(spec, base).await?;
            let (_changing, changes) = self.begin_change().await?;
            self.check_replacement(&model, &changes)?;
            self.put_in_service(&model, changes).await?;
            tracing::info!(
                "the model {name} is now {:?}, with the fingerprint {}",
                model.spec.source,
                model.fingerprint
            );
            Ok(model)
        };
        tokio::spawn(load).await.map_err(task_failed)?
    }

    pub(crate) async fn unload(self: Arc<Self>, name: String) -> Result<(), Status> {
        let unload = async move {
            let (_changing, mut changes) = self.begin_change().await?;
            let names = self.catalog.0.borrow().names.clone();
            if !names.contains(&name) {
                let name: String = name.chars().take(128).collect();
                return Err(Status::not_found(format!("there is no model {name:?}; the server has {names:?}")));
            }
            self.check_no_adapters(&name, &changes)?;
            if names.len() == 1 {
                return Err(Status::failed_precondition("the last model cannot be unloaded; load another first"));
            }
            changes.unload(&name, self.from_options.iter().any(|model| model.name() == name));
            self.commit(&changes).await?;
            tracing::info!("the model {name} is unloaded");
            Ok(())
        };
        tokio::spawn(unload).await.map_err(task_failed)?
    }

    async fn begin_change(&self) -> Result<(MutexGuard<'_, ()>, Changes), Status> {
        let limit = self.config.limits.queue_timeout;
        let busy =
            |_| Status::unavailable(format!("other loads kept this one waiting for {limit:?} (--queue-timeout)"));
        let changing = timeout(limit, self.changing.lock()).await.map_err(busy)?;
        self.check_leading()?;
        Ok((changing, self.catch_up().await?))
    }

    /// What was true when the model was opened may have changed since.
    fn check_replacement(&self, model: &ServedModel, changes: &Changes) -> Result<(), Status> {
        let is_current = |model: &ServedModel| {
            self.catalog.0.borrow().current(model.name()).is_some_and(|entry| entry.model.id == model.id)
        };
        if model.base().is_some_and(|base| !is_current(base)) {
            return Err(Status::failed_precondition("its base was replaced or unloaded meanwhile"));
        }
        if is_current(model) { Ok(()) } else { self.check_no_adapters(model.name(), changes) }
    }

    /// An adapter was trained for its base's weights, so it is neither moved to others nor dropped in silence.
    fn check_no_adapters(&self, name: &str, changes: &Changes) -> Result<(), Status> {
        let served = changes.applied_to(&self.from_options).into_iter();
        let own = served.filter(|listed| listed.spec.base.as_deref() == Some(name));
        let adapters: Vec<_> = own.map(|listed| listed.name).collect();
        if adapters.is_empty() {
            return Ok(());
        }
        Err(Status::failed_precondition(format!(
            "{name:?} is the base of the adapters {adapters:?}; unload them first"
        )))
    }

    /// If this fails, the catalog is as it was.
    async fn put_in_service(&self, model: &Arc<ServedModel>, mut changes: Changes) -> Result<(), Status> {
        changes.load(Listed::of(model));
        if self.catalog.by_id(model.id).is_some() {
            return self.commit(&changes).await;
        }
        let old = self.catalog.0.borrow().current(model.name()).map(|entry| entry.model.clone());
        self.catalog.change(|table| table.entries.push(Entry { model: model.clone(), phase: Phase::Loading }));
        let attempt = async {
            self.wait_for_followers().await?;
            self.check_followers_have(model.id)?;
            self.try_model(model, old.as_deref()).await?;
            self.commit(&changes).await
        };
        let outcome = attempt.await;
        if outcome.is_err() {
            self.remove(model.id).await;
            if let Some(old) = old {
                self.driver.tell(Event::AddModel(old.id, old.settings.clone(), Commitment::Kept)).await;
                self.catalog.change(|table| table.set_phase(old.id, Phase::Serving));
            }
        }
        outcome
    }

    /// Has the workers load it: beside the old weights if both fit, and otherwise in their place.
    async fn try_model(&self, model: &ServedModel, mut old: Option<&ServedModel>) -> Result<(), Status> {
        loop {
            let retiring = self.catalog.0.borrow().ids(Phase::Retiring);
            let replaces = retiring.iter().copied().chain(old.map(|old| old.id)).collect();
            match self.driver.try_model(model.id, model.settings.clone(), replaces).await? {
                Trial::Ready => return Ok(()),
                Trial::Failed(reason) => {
                    self.check_leading()?;
                    return Err(Status::failed_precondition(reason));
                }
                Trial::NeedsRoom if !retiring.is_empty() => {
                    for id in retiring {
                        self.wait_until_unused(id).await?;
                        self.remove(id).await;
                    }
                }
                Trial::NeedsRoom => {
                    let old = old.take().ok_or_else(|| Status::internal("a model waits for one that has gone"))?;
                    self.catalog.change(|table| table.set_phase(old.id, Phase::Paused));
                    self.wait_until_unused(old.id).await?;
                    self.driver.tell(Event::RemoveModel(old.id)).await;
                }
            }
        }
    }

    /// Writes the list, and returns when every coordinator serves by it.
    async fn commit(&self, changes: &Changes) -> Result<(), Status> {
        self.check_leading()?;
        if let Err(status) = self.list.write(changes).await.and_then(|()| self.check_leading()) {
            self.doubts_list.store(true, Relaxed);
            let message = format!("{}; the change may take effect all the same", status.message());
            return Err(Status::new(status.code(), message));
        }
        self.serve(changes).await;
        // One that does not answer catches up when it does.
        let _ = timeout(self.config.limits.eviction_timeout, self.wait_for_followers()).await;
        Ok(())
    }

    /// Waits until they have the present table.
    async fn wait_for_followers(&self) -> Result<(), Status> {
        let version = self.catalog.0.borrow().version;
        let limit = self.config.limits.queue_timeout;
        let mut reports = self.reports.subscribe();
        let all = reports.wait_for(|reports| reports.values().all(|report| report.version >= version));
        match timeout(limit, all).await {
            Ok(Ok(_)) => Ok(()),
            _ => {
                Err(Status::unavailable(format!("another coordinator did not open it in {limit:?} (--queue-timeout)")))
            }
        }
    }

    fn check_followers_have(&self, id: ModelId) -> Result<(), Status> {
        match self.reports.borrow().values().find_map(|report| report.troubles.get(&id)) {
            Some(trouble) => Err(Status::failed_precondition(format!("another coordinator cannot open it: {trouble}"))),
            None => Ok(()),
        }
    }

    async fn wait_until_unused(&self, id: ModelId) -> Result<(), Status> {
        let limit = self.config.limits.drain_timeout;
        let unused = async {
            while !self.is_unused(id) {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        timeout(limit, unused).await.map_err(|_| {
            Status::failed_precondition(format!(
                "the new weights do not fit beside the old, whose requests still ran after {limit:?} (--drain-timeout)"
            ))
        })
    }

    fn check_leading(&self) -> Result<(), Status> {
        match self.driver.leadership().borrow().role {
            Role::Leading(_) => Ok(()),
            _ => Err(Status::unavailable("another coordinator has taken the lead; try again")),
        }
    }
}
