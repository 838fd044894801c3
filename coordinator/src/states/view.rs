//! The states that one caller sees under their names: their owner's, and then those that are published.

use std::collections::BTreeMap;
use std::sync::Arc;

use tonic::{Code, Status};

use super::owned::not_found;
use super::{OwnedStates, Record};

pub(crate) struct View {
    pub(super) own: Arc<OwnedStates>,
    /// What the key saved before it had an owner's name, as far as that has not moved yet. It is looked at first, since
    /// a move copies before it deletes.
    pub(super) former: Option<Arc<OwnedStates>>,
    pub(super) published: Option<Arc<OwnedStates>>,
    pub(super) is_admin: bool,
}

impl View {
    /// The state of that name, and where it is.
    pub(crate) async fn find(&self, name: &str) -> Result<(Arc<OwnedStates>, Record), Status> {
        for folder in self.folders() {
            match folder.get(name).await {
                Err(status) if status.code() == Code::NotFound => {}
                found => return found.map(|record| (folder.clone(), record)),
            }
        }
        Err(not_found(name))
    }

    /// Where the state of that name is, if the caller may change it. It may be damaged.
    pub(crate) async fn holder(&self, name: &str) -> Result<Arc<OwnedStates>, Status> {
        for folder in self.former.iter().chain([&self.own]) {
            if folder.has(name).await? {
                return Ok(folder.clone());
            }
        }
        match &self.published {
            Some(published) if published.has(name).await? => self.publishing("change a published state"),
            _ => Err(not_found(name)),
        }
    }

    /// Where a new state of that name goes.
    pub(crate) async fn destination(&self, name: &str, is_published: bool) -> Result<Arc<OwnedStates>, Status> {
        match &self.former {
            _ if is_published => self.publishing("publish a state"),
            Some(former) if former.has(name).await? => Ok(former.clone()),
            _ => Ok(self.own.clone()),
        }
    }

    /// The first `count` states whose names are wanted, and if there may be more, the name after which they begin.
    pub(crate) async fn list(
        &self,
        is_wanted: impl Fn(&str) -> bool,
        count: usize,
    ) -> Result<(Vec<Record>, Option<String>), Status> {
        let mut by_name = BTreeMap::new();
        let mut ends = Vec::new();
        for folder in self.folders() {
            let (records, end) = folder.list(&is_wanted, count).await?;
            ends.extend(end);
            for record in records {
                by_name.entry(record.name.clone()).or_insert(record);
            }
        }
        if by_name.len() > count {
            ends.extend(by_name.keys().nth(count - 1).cloned());
        }
        let end = ends.into_iter().min();
        let records = by_name.into_values().filter(|record| end.as_ref().is_none_or(|end| record.name <= *end));
        Ok((records.collect(), end))
    }

    fn publishing(&self, what: &str) -> Result<Arc<OwnedStates>, Status> {
        let published = self.published.clone().filter(|_| self.is_admin);
        published.ok_or_else(|| Status::permission_denied(format!("only the --admin-key can {what}")))
    }

    fn folders(&self) -> impl Iterator<Item = &Arc<OwnedStates>> {
        self.former.iter().chain([&self.own]).chain(&self.published)
    }
}
