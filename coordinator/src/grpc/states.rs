//! The calls of `StateService`.

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use skein_proto::v1::state_service_server::StateService;
use skein_proto::v1::*;
use tonic::{Request, Response, Status, Streaming};

use crate::api::{Api, Caller, relay};
use crate::states::{PAGE, View, expiry};

pub(super) struct States(pub(super) Api);

impl States {
    fn view<T>(&self, request: &Request<T>, owner: &str) -> Result<View, Status> {
        self.0.states.view_of(Caller::of(request).identity, owner)
    }
}

#[tonic::async_trait]
impl StateService for States {
    async fn create_state(
        &self,
        request: Request<CreateStateRequest>,
    ) -> Result<Response<CreateStateResponse>, Status> {
        let (caller, request) = (Caller::of(&request), request.into_inner());
        self.0
            .choose(caller, &request.model, &request.state)
            .await?
            .create_state(caller, request)
            .await
            .map(Response::new)
    }

    async fn get_state(&self, request: Request<GetStateRequest>) -> Result<Response<GetStateResponse>, Status> {
        let GetStateRequest { id, owner } = request.get_ref();
        let (_, record) = self.view(&request, owner)?.find(id).await?;
        Ok(Response::new(GetStateResponse { state: Some(record.into()) }))
    }

    async fn list_states(&self, request: Request<ListStatesRequest>) -> Result<Response<ListStatesResponse>, Status> {
        let ListStatesRequest { page_token, prefix, owner } = request.get_ref();
        let is_wanted = |name: &str| *name > **page_token && name.starts_with(prefix);
        let (records, next) = self.view(&request, owner)?.list(is_wanted, PAGE).await?;
        let states = records.into_iter().map(Into::into).collect();
        Ok(Response::new(ListStatesResponse { states, next_page_token: next.unwrap_or_default() }))
    }

    async fn delete_state(
        &self,
        request: Request<DeleteStateRequest>,
    ) -> Result<Response<DeleteStateResponse>, Status> {
        let DeleteStateRequest { id, owner } = request.get_ref();
        self.view(&request, owner)?.holder(id).await?.delete(id).await?;
        Ok(Response::new(DeleteStateResponse {}))
    }

    async fn expire_state(
        &self,
        request: Request<ExpireStateRequest>,
    ) -> Result<Response<ExpireStateResponse>, Status> {
        let ExpireStateRequest { id, ttl_seconds } = request.get_ref();
        let record = self.view(&request, "")?.holder(id).await?.set_expiry(id, expiry(*ttl_seconds)).await?;
        Ok(Response::new(ExpireStateResponse { state: Some(record.into()) }))
    }

    type ExportStateStream = BoxStream<'static, Result<ExportStateResponse, Status>>;

    async fn export_state(
        &self,
        request: Request<ExportStateRequest>,
    ) -> Result<Response<Self::ExportStateStream>, Status> {
        let ExportStateRequest { id, with_tokens } = request.get_ref();
        let (folder, record) = self.view(&request, "")?.find(id).await?;
        let chunks = if *with_tokens {
            // This file is in memory, which a reader that stalls must give back.
            let chunks = self.0.states.export_with_tokens(Caller::of(&request).identity.owner, &folder, record).await?;
            relay(chunks, 1, self.0.config.limits.reader_timeout)
        } else {
            folder.export(record).await?
        };
        Ok(Response::new(chunks.map_ok(|chunk| ExportStateResponse { chunk }).boxed()))
    }

    async fn import_state(
        &self,
        request: Request<Streaming<ImportStateRequest>>,
    ) -> Result<Response<ImportStateResponse>, Status> {
        let caller = Caller::of(&request);
        let state = caller.in_time(self.0.import_state(caller, request.into_inner())).await?;
        Ok(Response::new(ImportStateResponse { state: Some(state) }))
    }
}
