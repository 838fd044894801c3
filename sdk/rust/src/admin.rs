//! Operations on the pool. They take the admin key.

use skein_proto::v1::admin_service_client::AdminServiceClient as Admin;
use skein_proto::v1::*;

use crate::{Client, Error};

impl Client {
    /// Moves the sequences of the worker with this id or address elsewhere, and waits until it has left.
    pub async fn drain(&self, worker: &str) -> Result<(), Error> {
        let request = DrainWorkerRequest { worker: worker.to_owned() };
        self.call(request, |connection, request| async move { Admin::new(connection).drain_worker(request).await })
            .await
            .map(drop)
    }

    /// How the models would be placed on the workers that have joined, if none had loaded anything.
    pub async fn plan(&self) -> Result<Vec<Pipeline>, Error> {
        let request = PlanPlacementRequest {};
        let plan = self
            .call(request, |connection, request| async move { Admin::new(connection).plan_placement(request).await });
        Ok(plan.await?.pipelines)
    }

    /// Adds a model, or replaces the one of that name, and returns when it serves. If this fails, the old one
    /// goes on serving, unless the error says otherwise.
    pub async fn load_model(&self, request: LoadModelRequest) -> Result<GetModelResponse, Error> {
        let load =
            self.call(request, |connection, request| async move { Admin::new(connection).load_model(request).await });
        Ok(load.await?.model.unwrap_or_default())
    }

    /// New requests for the model are refused, and those that are running finish.
    pub async fn unload_model(&self, name: &str) -> Result<(), Error> {
        let request = UnloadModelRequest { name: name.to_owned() };
        self.remove(request, |connection, request| async move { Admin::new(connection).unload_model(request).await })
            .await
    }

    /// How much each owner has in the state store. [`Client::with_owner`] lists and deletes that.
    pub async fn owners(&self) -> Result<Vec<OwnerUsage>, Error> {
        let request = ListOwnersRequest {};
        let list =
            self.call(request, |connection, request| async move { Admin::new(connection).list_owners(request).await });
        Ok(list.await?.owners)
    }
}
