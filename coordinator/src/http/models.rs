//! `/v1/models`: the model, and each of the caller's states that has a name. Such a state serves as a persona.

use axum::Json;
use axum::extract::Path;
use axum::http::HeaderMap;
use serde_json::{Value, json};
use tonic::Code;

use super::{Call, Error, Fields, Result, anthropic};
use crate::states::UNNAMED;

const MAX_LISTED: usize = 1000;

pub(super) async fn list(call: Call, headers: HeaderMap) -> Result<Json<Value>> {
    let model = call.api.config.model.name();
    let is_persona = |name: &str| !name.starts_with(UNNAMED) && name != model;
    // A store that is down must not hide the model.
    let (states, _) = call.api.states.of(call.caller.owner).list(is_persona, MAX_LISTED).await.unwrap_or_default();
    let mut models = vec![entry(model, 0, &headers)];
    models.extend(states.iter().map(|state| entry(&state.name, state.created, &headers)));
    if anthropic::is_its_client(&headers) {
        let last = states.last().map_or(model, |state| &state.name);
        return Ok(Json(json!({ "data": models, "has_more": false, "first_id": model, "last_id": last })));
    }
    Ok(Json(json!({ "object": "list", "data": models })))
}

pub(super) async fn retrieve(call: Call, headers: HeaderMap, Path(id): Path<String>) -> Result<Json<Value>> {
    let created = call.state_named(&id).await?;
    Ok(Json(entry(&id, created.unwrap_or(0), &headers)))
}

fn entry(id: &str, created: u64, headers: &HeaderMap) -> Value {
    if anthropic::is_its_client(headers) {
        // Anthropic gives this time for a model whose date is not known.
        let created = "1970-01-01T00:00:00Z";
        return json!({ "id": id, "type": "model", "display_name": id, "created_at": created, "lifecycle": "active" });
    }
    json!({ "id": id, "object": "model", "created": created, "owned_by": "skein" })
}

/// What a request's `model` and `state` ask for.
pub(super) struct AskedModel {
    name: Option<String>,
    state: Option<String>,
}

impl AskedModel {
    pub(super) fn take(fields: &mut Fields) -> Result<Self> {
        let name = fields.take::<String>("model")?.filter(|name| !name.is_empty());
        Ok(Self { name, state: fields.take("state")? })
    }
}

impl Call {
    /// Gives the model's name for the response, and sets the state to start from.
    pub(super) async fn resolve(&self, asked: AskedModel, state: &mut String) -> Result<String> {
        let name = asked.name.unwrap_or_else(|| self.api.config.model.name().to_owned());
        if self.state_named(&name).await?.is_some() {
            state.clone_from(&name);
        }
        // A state that was saved in a persona's chat has the persona in it.
        if let Some(own) = asked.state {
            *state = own;
        }
        Ok(name)
    }

    /// When the state was made, or nothing if that is a name of the model itself.
    async fn state_named(&self, id: &str) -> Result<Option<u64>> {
        let name = self.api.config.model.name();
        if id == name || id == self.api.config.model_source {
            return Ok(None);
        }
        match self.api.states.of(self.caller.owner).get(id).await {
            Ok(record) => Ok(Some(record.created)),
            Err(status) if status.code() == Code::NotFound => {
                let message = format!("the model is {name:?}, and {}", status.message());
                Err(Error::not_found("model_not_found", "model", message))
            }
            Err(status) => Err(status.into()),
        }
    }
}
