//! Carries the leader's table of models to its followers, and their reports back.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use skein_proto::cluster::{FollowModelsRequest, FollowModelsResponse, ModelEntry};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::list::Listed;
use super::registry::{IfChanged, POLL_INTERVAL, RETRY_INTERVAL};
use super::{ModelSpec, Phase, Registry, ServedModel};
use crate::peers::{LeaderClient, Outgoing, REDIAL};

impl Registry {
    /// The leader's end of the link. It lasts while the follower reports and the role stays.
    pub(crate) fn lead_follower(
        self: Arc<Self>,
        mut reports: Streaming<FollowModelsRequest>,
    ) -> BoxStream<'static, Result<FollowModelsResponse, Status>> {
        let (tables, stream) = mpsc::channel(1);
        tokio::spawn(async move {
            let link = fastrand::u64(..);
            let note = |report| self.reports.send_modify(|reports| drop(reports.insert(link, report)));
            note(FollowModelsRequest::default());
            let listen = async {
                while let Ok(Ok(Some(report))) = timeout(self.config.limits.eviction_timeout, reports.message()).await {
                    note(report);
                }
            };
            let tell = async {
                let mut changes = self.catalog.0.subscribe();
                while tables.send(Ok(self.table())).await.is_ok() && changes.changed().await.is_ok() {}
            };
            let mut leadership = self.driver.leadership();
            tokio::select! {
                () = listen => {}
                () = tell => {}
                _ = leadership.changed() => {}
            }
            self.reports.send_modify(|reports| drop(reports.remove(&link)));
        });
        ReceiverStream::new(stream).boxed()
    }

    /// The follower's end, for ever.
    pub(super) async fn follow(&self, leader: LeaderClient) {
        loop {
            // A coordinator that the leader does not let in keeps the models of its options.
            if self.driver.is_linked() {
                let _ = self.follow_once(leader.clone()).await;
            }
            tokio::time::sleep(REDIAL).await;
        }
    }

    async fn follow_once(&self, mut leader: LeaderClient) -> Result<(), Status> {
        let (progress, reports) = watch::channel(FollowModelsRequest::default());
        let mut tables = leader.follow_models(self.reports_of(reports)).await?.into_inner();
        let mut table = tables.message().await?;
        while let Some(FollowModelsResponse { version, models }) = &table {
            let wanted = models.iter().map(wanted).collect::<Result<_, _>>()?;
            let changing = self.changing.lock().await;
            let troubles = self.adopt(wanted, IfChanged::Refuse).await;
            drop(changing);
            let is_whole = troubles.is_empty();
            progress.send_replace(FollowModelsRequest { version: *version, troubles, in_use: Vec::new() });
            tokio::select! {
                next = tables.message() => table = next?,
                () = tokio::time::sleep(RETRY_INTERVAL), if !is_whole => {}
            }
        }
        Ok(())
    }

    /// A report at each change, and one at each heartbeat, also while a model is being opened.
    fn reports_of(&self, progress: watch::Receiver<FollowModelsRequest>) -> Outgoing<FollowModelsRequest> {
        let catalog = self.catalog.clone();
        let heartbeat = self.config.limits.heartbeat;
        let next = move |(mut progress, last): (watch::Receiver<FollowModelsRequest>, FollowModelsRequest)| {
            let catalog = catalog.clone();
            async move {
                let due = Instant::now() + heartbeat;
                loop {
                    if let Ok(Err(_)) = timeout(POLL_INTERVAL, progress.changed()).await {
                        return None;
                    }
                    // The version is read first, so that what is in use is no older than the table that it names.
                    let mut report = progress.borrow().clone();
                    report.in_use = catalog.0.borrow().in_use();
                    if report != last || due <= Instant::now() {
                        return Some((report.clone(), (progress, report)));
                    }
                }
            }
        };
        Outgoing(stream::unfold((progress, FollowModelsRequest::default()), next).boxed())
    }

    fn table(&self) -> FollowModelsResponse {
        let version = self.catalog.0.borrow().version;
        let entry = |(model, phase): (Arc<ServedModel>, Phase)| ModelEntry {
            id: model.id,
            spec: serde_json::json!(model.spec).to_string(),
            phase: phase.into(),
        };
        let mut models: Vec<_> =
            self.catalog.all().into_iter().map(|model| (model.0.name().to_owned(), entry(model))).collect();
        for name in self.catalog.missing().into_keys() {
            let spec = serde_json::json!({ "name": name }).to_string();
            models.push((name, ModelEntry { id: 0, spec, phase: Phase::Missing.into() }));
        }
        // Followers take the first for the default.
        let names = self.catalog.0.borrow().names.clone();
        models.sort_by_key(|(name, _)| names.iter().position(|known| known == name).unwrap_or(usize::MAX));
        FollowModelsResponse { version, models: models.into_iter().map(|(_, entry)| entry).collect() }
    }
}

fn wanted(entry: &ModelEntry) -> Result<(Listed, Phase), Status> {
    let spec: ModelSpec =
        serde_json::from_str(&entry.spec).map_err(|error| Status::invalid_argument(error.to_string()))?;
    Ok((Listed { name: spec.name.clone().unwrap_or_default(), id: entry.id, spec }, entry.phase()))
}
