//! `/v1/models`: the models, and then each of the caller's states that has a name. Such a state serves as a persona.

use axum::Json;
use axum::extract::Path;
use axum::http::HeaderMap;
use serde_json::{Value, json};
use tonic::Code;

use super::{Call, Error, Fields, Result, anthropic};
use crate::api::ModelApi;
use crate::states::{PAGE, UNNAMED};

/// If there are more states than fit, `has_more` says so, and `after` with the `last_id` gives the next page.
pub(super) async fn list(call: Call, headers: HeaderMap) -> Result<Json<Value>> {
    let catalog = &call.api.config.catalog;
    let is_anthropic = anthropic::is_its_client(&headers);
    let mut after = call.parameter(if is_anthropic { "after_id" } else { "after" });
    let mut ids: Vec<_> = catalog.served().iter().map(|model| (model.name().to_owned(), 0)).collect();
    if let Some(place) = ids.iter().position(|(name, _)| *name == after) {
        ids.drain(..=place);
        after.clear();
    } else if !after.is_empty() {
        ids.clear();
    }

    let is_persona = |name: &str| *name > *after && !name.starts_with(UNNAMED) && !catalog.knows(name);
    // A store that is down must not hide the models.
    let (states, end) = call.api.states.view(call.caller.identity).list(is_persona, PAGE).await.unwrap_or_default();
    ids.extend(states.into_iter().map(|state| (state.name, state.created)));
    let data: Value = ids.iter().map(|(id, created)| entry(id, *created, &headers)).collect();
    let last_id = end.as_ref().or(ids.last().map(|(id, _)| id));
    Ok(Json(match end {
        _ if is_anthropic => {
            json!({ "data": data, "has_more": end.is_some(), "first_id": ids.first().map(|(id, _)| id), "last_id": last_id })
        }
        Some(_) => json!({ "object": "list", "data": data, "has_more": true, "last_id": last_id }),
        None => json!({ "object": "list", "data": data }),
    }))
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
    /// Gives the model, and its name for the response. It sets the state to start from.
    pub(super) async fn resolve(&self, asked: AskedModel, state: &mut String) -> Result<(ModelApi, String)> {
        let mut model = asked.name.clone().unwrap_or_default();
        if !model.is_empty() && self.state_named(&model).await?.is_some() {
            *state = std::mem::take(&mut model);
        }
        // A state that was saved in a persona's chat has the persona in it.
        if let Some(own) = asked.state {
            *state = own;
        }
        let api = self.api.choose(self.caller, &model, state).await?;
        let name = asked.name.unwrap_or_else(|| api.model.name().to_owned());
        Ok((api, name))
    }

    /// When the state was made, or nothing if that is the name of a model.
    async fn state_named(&self, id: &str) -> Result<Option<u64>> {
        let catalog = &self.api.config.catalog;
        if catalog.knows(id) {
            return Ok(None);
        }
        match self.api.states.view(self.caller.identity).find(id).await {
            Ok((_, record)) => Ok(Some(record.created)),
            Err(status) if status.code() == Code::NotFound => {
                let names: Vec<_> = catalog.served().iter().map(|model| format!("{:?}", model.name())).collect();
                let models = if names.len() == 1 { "the model is" } else { "the models are" };
                let message = format!("{models} {}, and {}", names.join(", "), status.message());
                Err(Error::not_found("model_not_found", "model", message))
            }
            Err(status) => Err(status.into()),
        }
    }
}
