//! Keeps the catalog, and the control plane's models, as the store's list or the leader says that they should be.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use skein_model::Weights;
use skein_proto::cluster::FollowModelsRequest;
use tokio::sync::{Mutex, watch};
use tonic::Status;

use super::catalog::{Entry, Table};
use super::list::{Changes, Listed, ModelList};
use super::{Catalog, ModelSpec, Phase, ServedModel};
use crate::blocking::off_thread;
use crate::control::{Commitment, Event, ModelId, Role};
use crate::driver::Handle;
use crate::states::Store;
use crate::{Config, Error};

/// How often it is checked whether the last call for a model has ended.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long a start waits for the store's list, and how soon that list or a model that could not be opened is tried again.
pub(super) const RETRY_INTERVAL: Duration = Duration::from_secs(3);

pub(crate) struct Registry {
    pub(super) config: Arc<Config>,
    pub(super) catalog: Catalog,
    pub(super) driver: Handle,
    pub(super) from_options: Vec<Arc<ServedModel>>,
    pub(super) list: ModelList,
    /// It is held through each change of the catalog.
    pub(super) changing: Mutex<()>,
    /// A change has failed, and may be in the store's list all the same.
    pub(super) doubts_list: AtomicBool,
    /// What each follower last said, by a number for its link.
    pub(super) reports: watch::Sender<BTreeMap<u64, FollowModelsRequest>>,
}

/// What is to be done with a model that opens as another than the one that is listed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum IfChanged {
    Serve,
    Refuse,
}

impl Registry {
    /// Fills the catalog. This takes as long as reading all the weights.
    pub(crate) async fn open(config: Arc<Config>, driver: Handle, store: Arc<Store>) -> Result<Arc<Self>, Error> {
        let mut from_options = Vec::<Arc<ServedModel>>::new();
        for model in config.models.iter().cloned() {
            let config = config.clone();
            let served =
                off_thread(move || ServedModel::new(model, &config).map_err(Status::failed_precondition)).await;
            from_options.push(Arc::new(served.map_err(|status| Error::Model(status.message().into()))?));
        }
        for opened in config.adapters.iter().cloned() {
            let base = from_options.iter().find(|model| Some(model.name()) == opened.spec.base.as_deref()).cloned();
            let base = base.ok_or_else(|| Error::Model("an adapter's base is not among the models".into()))?;
            let served =
                off_thread(move || ServedModel::adapter(opened, base).map_err(Status::failed_precondition)).await;
            from_options.push(Arc::new(served.map_err(|status| Error::Model(status.message().into()))?));
        }
        let aliases =
            config.models.iter().filter_map(|model| Some((model.alias.clone()?, model.checkpoint.name().into())));
        config.catalog.change(|table| table.aliases = aliases.collect());
        let registry = Arc::new(Self {
            catalog: config.catalog.clone(),
            list: ModelList::new(store, &config, &from_options),
            config,
            driver,
            from_options,
            changing: Mutex::new(()),
            doubts_list: AtomicBool::new(false),
            reports: watch::Sender::default(),
        });

        let mut changes = Changes::default();
        if !registry.config.is_private
            && let Ok(Ok(stored)) = tokio::time::timeout(RETRY_INTERVAL, registry.list.read()).await
        {
            changes = stored;
        }
        for Listed { name, spec, .. } in &changes.loaded {
            tracing::info!("the model {name} is {:?}, as `skein model load` left it in the state store", spec.source);
        }
        registry.serve(&changes).await;
        Ok(registry)
    }

    /// Runs for as long as the driver does.
    pub(crate) async fn run(&self) {
        let mut leadership = self.driver.leadership();
        loop {
            let now = leadership.borrow_and_update().clone();
            let work = async {
                match (&now.role, now.leader) {
                    (Role::Leading(_), _) if !self.config.is_private => self.lead().await,
                    (_, Some(leader)) => self.follow(leader).await,
                    _ => std::future::pending().await,
                }
            };
            tokio::select! {
                () = work => {}
                changed = leadership.changed() => if changed.is_err() {
                    return std::future::pending().await;
                }
            }
        }
    }

    /// The ids of the options' models, by their names.
    pub(crate) fn option_ids(&self) -> HashMap<String, ModelId> {
        self.from_options.iter().map(|model| (model.name().to_owned(), model.id)).collect()
    }

    /// The first name for which another coordinator's options give another model than would be served here.
    pub(crate) fn disagreement(&self, theirs: &HashMap<String, ModelId>) -> Option<String> {
        let ours = self.option_ids();
        let table = self.catalog.0.borrow();
        let differs = |name: &&String| ours.get(*name) != theirs.get(*name) && !table.overridden.contains(*name);
        ours.keys().chain(theirs.keys()).filter(differs).min().cloned()
    }

    /// Catches up with the store's list, and then removes the models that nobody uses any more.
    async fn lead(&self) {
        // Followers that still use an old model need a moment to say so.
        let grace = if self.config.pool.is_some() { self.config.limits.settle_time } else { Duration::ZERO };
        let tidy_from = tokio::time::Instant::now() + grace;
        let mut read_at = Some(tokio::time::Instant::now());
        let mut has_warned = false;
        loop {
            let changing = self.changing.lock().await;
            if self.doubts_list.swap(false, Relaxed) || read_at.is_some_and(|time| time <= tokio::time::Instant::now())
            {
                let outcome = self.catch_up().await;
                if let (Err(status), false) = (&outcome, has_warned) {
                    tracing::warn!("cannot read the list of models: {}", status.message());
                    has_warned = true;
                }
                let is_done = outcome.is_ok() && self.catalog.missing().is_empty();
                read_at = (!is_done).then(|| tokio::time::Instant::now() + RETRY_INTERVAL);
            }
            let retiring = self.catalog.0.borrow().ids(Phase::Retiring);
            for id in retiring {
                if tidy_from <= tokio::time::Instant::now() && self.is_unused(id) {
                    self.remove(id).await;
                }
            }
            drop(changing);
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Serves what the store's list says, and gives that list. The caller holds `changing`.
    pub(super) async fn catch_up(&self) -> Result<Changes, Status> {
        // An earlier leader may have left in the middle of a swap.
        let paused = self.catalog.0.borrow().ids(Phase::Paused);
        for id in paused {
            self.catalog.change(|table| table.set_phase(id, Phase::Serving));
        }
        let changes = self.list.read().await?;
        self.serve(&changes).await;
        Ok(changes)
    }

    /// Serves the options' models with these changes. Any others retire, but for those that have no calls to finish.
    pub(super) async fn serve(&self, changes: &Changes) {
        let served = changes.applied_to(&self.from_options);
        let is_replaced = |model: &ServedModel| served.iter().all(|listed| listed.id != model.id);
        let retiring = self
            .catalog
            .all()
            .into_iter()
            .filter(|(model, phase)| matches!(phase, Phase::Serving | Phase::Retiring) && is_replaced(model));
        let retiring: Vec<_> = retiring.map(|(model, _)| (Listed::of(&model), Phase::Retiring)).collect();
        let wanted = served.into_iter().map(|listed| (listed, Phase::Serving)).chain(retiring);
        self.adopt(wanted.collect(), IfChanged::Serve).await;
        self.catalog.0.send_modify(|table| table.overridden = changes.names().collect());
    }

    /// Makes these the catalog's models, and opens those that it lacks. It says why some cannot be opened.
    pub(super) async fn adopt(
        &self,
        mut wanted: Vec<(Listed, Phase)>,
        if_changed: IfChanged,
    ) -> HashMap<ModelId, String> {
        let mut next = Table::default();
        let mut troubles = HashMap::new();
        // An adapter is opened on its base, and the control plane must know that first.
        wanted.sort_by_key(|(listed, _)| listed.spec.base.is_some());
        for (listed, phase) in wanted {
            let is_current = matches!(phase, Phase::Serving | Phase::Paused | Phase::Missing);
            if is_current {
                next.names.push(listed.name.clone());
            }
            let known = self.catalog.by_id(listed.id);
            let known = known.or_else(|| self.from_options.iter().find(|model| model.id == listed.id).cloned());
            let is_on_its_base =
                |model: &Arc<ServedModel>| model.base().is_none_or(|base| next.entry(base.id).is_some());
            let opened = match known.filter(is_on_its_base) {
                Some(model) => Ok(model),
                None if phase == Phase::Retiring => continue,
                None if phase == Phase::Missing => Err("the leader cannot open it".into()),
                None => self.open_listed(&listed, &next, if_changed).await,
            };
            match opened {
                Ok(model) if next.entry(model.id).is_none() => next.entries.push(Entry { model, phase }),
                Ok(_) => {}
                Err(reason) => {
                    if is_current && self.catalog.missing().get(&listed.name) != Some(&reason) {
                        tracing::warn!("cannot open the model {}: {reason}", listed.name);
                    }
                    next.missing.extend(is_current.then(|| (listed.name, reason.clone())));
                    troubles.insert(listed.id, reason);
                }
            }
        }

        // The catalog has a model for as long as the control plane may ask for it, and no call gets one before that knows it.
        let gone = self.catalog.all().into_iter().map(|(model, _)| model.id).filter(|&id| next.entry(id).is_none());
        for id in gone.collect::<Vec<_>>() {
            self.driver.tell(Event::RemoveModel(id)).await;
        }
        for Entry { model, phase } in &next.entries {
            if self.catalog.by_id(model.id).is_none() {
                self.catalog
                    .0
                    .send_modify(|table| table.entries.push(Entry { model: model.clone(), phase: Phase::Loading }));
            }
            if *phase != Phase::Loading {
                let is_from_options = self.from_options.iter().any(|other| other.id == model.id);
                let commitment = if is_from_options { Commitment::Required } else { Commitment::Kept };
                self.driver.tell(Event::AddModel(model.id, model.settings.clone(), commitment)).await;
            }
        }
        self.catalog.change(|table| {
            table.entries = next.entries;
            table.names = next.names;
            table.missing = next.missing;
        });
        troubles
    }

    /// An adapter comes with its `base`.
    pub(super) async fn open_model(
        &self,
        spec: ModelSpec,
        base: Option<Arc<ServedModel>>,
    ) -> Result<Arc<ServedModel>, Status> {
        let config = self.config.clone();
        let open = move || match base {
            Some(base) => {
                let spec = ModelSpec { base: Some(base.name().to_owned()), ..spec };
                ServedModel::adapter((config.adapter_opener)(&spec, base.checkpoint.shape())?, base)
            }
            None => ServedModel::new((config.opener)(&spec)?, &config),
        };
        let model = off_thread(move || open().map_err(Status::failed_precondition)).await?;
        Ok(self.catalog.by_id(model.id).unwrap_or_else(|| Arc::new(model)))
    }

    /// Whether no call on any coordinator uses the model, which takes no new ones.
    pub(super) fn is_unused(&self, id: ModelId) -> bool {
        let table = self.catalog.0.borrow();
        let has_let_go = |report: &FollowModelsRequest| report.version == table.version && !report.in_use.contains(&id);
        !table.in_use().contains(&id) && self.reports.borrow().values().all(has_let_go)
    }

    pub(super) async fn remove(&self, id: ModelId) {
        self.driver.tell(Event::RemoveModel(id)).await;
        self.catalog.change(|table| table.entries.retain(|entry| entry.model.id != id));
    }

    async fn open_listed(
        &self,
        listed: &Listed,
        table: &Table,
        if_changed: IfChanged,
    ) -> Result<Arc<ServedModel>, String> {
        let open = async { self.open_model(listed.spec.clone(), table.base_for(&listed.spec)?).await };
        let model = open.await.map_err(|status| status.message().to_owned())?;
        if model.id != listed.id && if_changed == IfChanged::Refuse {
            return Err(format!("{:?} is not the same model here as on the leader", listed.spec.source));
        }
        Ok(model)
    }
}
