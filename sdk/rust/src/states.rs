//! Calls on stored states.

use bytes::Bytes;
use futures_util::stream;
use skein_proto::transport::Connection;
use skein_proto::v1::state_service_client::StateServiceClient;
use skein_proto::v1::*;
use tonic::Response;

use crate::{Client, Error, MAX_RESPONSE_BYTES, Repeat};

/// Below any sensible `--max-request-bytes`.
const CHUNK_BYTES: usize = 256 << 10;

impl Client {
    /// Reads a prompt, and saves the state after it.
    pub async fn create_state(&self, mut request: CreateStateRequest) -> Result<CreateStateResponse, Error> {
        request.save = Some(named(request.save.unwrap_or_default()));
        request.model = self.model_or(request.model);
        let repeat = Repeat::of(&request.state, &request.save);
        let created = self.call_as(repeat, request, |connection, request| async move {
            store(connection).create_state(request).await
        });
        Ok(created.await?.1)
    }

    /// Describes one state.
    pub async fn state(&self, id: &str) -> Result<State, Error> {
        let request = GetStateRequest { id: id.into(), owner: self.owner.clone() };
        let found = self.call(request, |connection, request| async move { store(connection).get_state(request).await });
        Ok(found.await?.state.unwrap_or_default())
    }

    /// All the states that this key can use, by id.
    pub async fn states(&self) -> Result<Vec<State>, Error> {
        self.states_with_prefix("").await
    }

    /// Those of them whose ids begin with the prefix.
    pub async fn states_with_prefix(&self, prefix: &str) -> Result<Vec<State>, Error> {
        let mut states = Vec::new();
        let mut page_token = String::new();
        loop {
            let request = ListStatesRequest { page_token, prefix: prefix.into(), owner: self.owner.clone() };
            let page = self
                .call(request, |connection, request| async move { store(connection).list_states(request).await })
                .await?;
            states.extend(page.states);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok(states);
            }
        }
    }

    /// Requests that are running from the state, and states that were made from it, are not affected.
    pub async fn delete_state(&self, id: &str) -> Result<(), Error> {
        let request = DeleteStateRequest { id: id.into(), owner: self.owner.clone() };
        self.remove(request, |connection, request| async move { store(connection).delete_state(request).await }).await
    }

    /// Has the state deleted after that many seconds from now, or never.
    pub async fn expire_state(&self, id: &str, ttl_seconds: Option<u64>) -> Result<State, Error> {
        let request = ExpireStateRequest { id: id.into(), ttl_seconds };
        let changed =
            self.call(request, |connection, request| async move { store(connection).expire_state(request).await });
        Ok(changed.await?.state.unwrap_or_default())
    }

    /// The state's file.
    pub async fn export_state(&self, id: &str) -> Result<Vec<u8>, Error> {
        self.export(ExportStateRequest { id: id.into(), with_tokens: false }).await
    }

    /// The state's file with all its tokens, and so its text. Other weights with the same tokenizer can import that.
    pub async fn export_state_with_tokens(&self, id: &str) -> Result<Vec<u8>, Error> {
        self.export(ExportStateRequest { id: id.into(), with_tokens: true }).await
    }

    /// Takes an exported file, or a tuned state's `.pth` or `.st`.
    pub async fn import_state(&self, file: Vec<u8>, save: SaveOptions) -> Result<State, Error> {
        let file = Bytes::from(file);
        let first = ImportStateRequest { save: Some(named(save)), model: self.model.clone(), chunk: Bytes::new() };
        let message = |chunk| ImportStateRequest { chunk: file.slice_ref(chunk), ..Default::default() };
        let messages: Vec<_> = [first].into_iter().chain(file.chunks(CHUNK_BYTES).map(message)).collect();
        let upload = |connection, messages| async move { store(connection).import_state(stream::iter(messages)).await };
        Ok(self.call(messages, upload).await?.state.unwrap_or_default())
    }

    async fn export(&self, request: ExportStateRequest) -> Result<Vec<u8>, Error> {
        let download = |connection, request| async move {
            let mut chunks = store(connection).export_state(request).await?.into_inner();
            let mut file = Vec::new();
            while let Some(ExportStateResponse { chunk }) = chunks.message().await? {
                file.extend_from_slice(&chunk);
            }
            Ok(Response::new(file))
        };
        self.call(request, download).await
    }
}

fn store(connection: Connection) -> StateServiceClient<Connection> {
    StateServiceClient::new(connection).max_decoding_message_size(MAX_RESPONSE_BYTES)
}

/// A save that has a name is safe to repeat.
pub(crate) fn named(mut save: SaveOptions) -> SaveOptions {
    if save.name.is_empty() {
        save.name = format!("st-{:024x}", fastrand::u128(..1 << 96));
    }
    save
}
