//! Calls on stored states.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::stream;
use skein_proto::transport::Connection;
use skein_proto::v1::state_service_client::StateServiceClient;
use skein_proto::v1::*;
use tonic::{Code, Request, Response};

use crate::{Client, Error};

/// Below any sensible `--max-request-bytes`.
const CHUNK_BYTES: usize = 256 << 10;

impl Client {
    /// Reads a prompt, and saves the state after it.
    pub async fn create_state(&self, mut request: CreateStateRequest) -> Result<CreateStateResponse, Error> {
        request.save = Some(named(request.save.unwrap_or_default()));
        self.call(request, |request| async { self.store().create_state(request).await }).await
    }

    /// Describes one state.
    pub async fn state(&self, id: &str) -> Result<State, Error> {
        let found =
            self.call(GetStateRequest { id: id.into() }, |request| async { self.store().get_state(request).await });
        Ok(found.await?.state.unwrap_or_default())
    }

    /// All of this key's states, by id.
    pub async fn states(&self) -> Result<Vec<State>, Error> {
        let (mut states, mut request) = (Vec::new(), ListStatesRequest::default());
        loop {
            let page = self.call(request, |request| async { self.store().list_states(request).await }).await?;
            states.extend(page.states);
            if page.next_page_token.is_empty() {
                return Ok(states);
            }
            request = ListStatesRequest { page_token: page.next_page_token };
        }
    }

    /// Requests that are running from the state, and states that were made from it, are not affected.
    pub async fn delete_state(&self, id: &str) -> Result<(), Error> {
        let tries = AtomicU32::new(0);
        let deleted = self.call(DeleteStateRequest { id: id.into() }, |request| {
            tries.fetch_add(1, Relaxed);
            async { self.store().delete_state(request).await }
        });
        match deleted.await {
            // The first try got through.
            Err(error) if error.code() == Code::NotFound && tries.load(Relaxed) > 1 => Ok(()),
            deleted => deleted.map(drop),
        }
    }

    /// Has the state deleted after that many seconds from now, or never.
    pub async fn expire_state(&self, id: &str, ttl_seconds: Option<u64>) -> Result<State, Error> {
        let request = ExpireStateRequest { id: id.into(), ttl_seconds };
        Ok(self
            .call(request, |request| async { self.store().expire_state(request).await })
            .await?
            .state
            .unwrap_or_default())
    }

    /// The state's file.
    pub async fn export_state(&self, id: &str) -> Result<Vec<u8>, Error> {
        let download = |request| async {
            let (mut chunks, mut file) = (self.store().export_state(request).await?.into_inner(), Vec::new());
            while let Some(ExportStateResponse { chunk }) = chunks.message().await? {
                file.extend_from_slice(&chunk);
            }
            Ok(Response::new(file))
        };
        self.call(ExportStateRequest { id: id.into() }, download).await
    }

    /// Takes an exported file, or a tuned state's `.pth` or `.st`.
    pub async fn import_state(&self, file: Vec<u8>, save: SaveOptions) -> Result<State, Error> {
        let (file, mut save) = (Bytes::from(file), Some(named(save)));
        let message = |chunk| ImportStateRequest { save: save.take(), chunk: file.slice_ref(chunk) };
        let messages: Vec<_> = file.chunks(CHUNK_BYTES).map(message).collect();
        let upload = |messages: Request<Vec<_>>| async { self.store().import_state(messages.map(stream::iter)).await };
        Ok(self.call(messages, upload).await?.state.unwrap_or_default())
    }

    fn store(&self) -> StateServiceClient<Connection> {
        StateServiceClient::new(self.connection.clone())
    }
}

/// A save that has a name is safe to repeat.
pub(crate) fn named(mut save: SaveOptions) -> SaveOptions {
    if save.name.is_empty() {
        save.name = format!("st-{:024x}", fastrand::u128(..1 << 96));
    }
    save
}
