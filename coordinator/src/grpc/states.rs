//! The calls of `StateService`.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use skein_proto::v1::state_service_server::StateService;
use skein_proto::v1::*;
use tonic::{Request, Response, Status, Streaming};

use crate::api::{Api, Caller};
use crate::states::{OwnedStates, expiry};

const PAGE: usize = 1000;

pub(super) struct States(pub(super) Api);

impl States {
    fn callers_states<T>(&self, request: &Request<T>) -> &Arc<OwnedStates> {
        self.0.states.of(Caller::of(request).owner)
    }
}

#[tonic::async_trait]
impl StateService for States {
    async fn create_state(
        &self,
        request: Request<CreateStateRequest>,
    ) -> Result<Response<CreateStateResponse>, Status> {
        self.0.create_state(Caller::of(&request), request.into_inner()).await.map(Response::new)
    }

    async fn get_state(&self, request: Request<GetStateRequest>) -> Result<Response<GetStateResponse>, Status> {
        let record = self.callers_states(&request).get(&request.get_ref().id).await?;
        Ok(Response::new(GetStateResponse { state: Some(record.into()) }))
    }

    async fn list_states(&self, request: Request<ListStatesRequest>) -> Result<Response<ListStatesResponse>, Status> {
        let (records, next) =
            self.callers_states(&request).list(|name| *name > *request.get_ref().page_token, PAGE).await?;
        let states = records.into_iter().map(Into::into).collect();
        Ok(Response::new(ListStatesResponse { states, next_page_token: next.unwrap_or_default() }))
    }

    async fn delete_state(
        &self,
        request: Request<DeleteStateRequest>,
    ) -> Result<Response<DeleteStateResponse>, Status> {
        self.callers_states(&request)
            .delete(&request.get_ref().id)
            .await
            .map(|()| Response::new(DeleteStateResponse {}))
    }

    async fn expire_state(
        &self,
        request: Request<ExpireStateRequest>,
    ) -> Result<Response<ExpireStateResponse>, Status> {
        let ExpireStateRequest { id, ttl_seconds } = request.get_ref();
        let record = self.callers_states(&request).set_expiry(id, expiry(*ttl_seconds)).await?;
        Ok(Response::new(ExpireStateResponse { state: Some(record.into()) }))
    }

    type ExportStateStream = BoxStream<'static, Result<ExportStateResponse, Status>>;

    async fn export_state(
        &self,
        request: Request<ExportStateRequest>,
    ) -> Result<Response<Self::ExportStateStream>, Status> {
        let chunks = self.callers_states(&request).clone().export(&request.get_ref().id).await?;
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
