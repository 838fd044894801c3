//! `/v1/models`: the model, and each of the caller's states that has a name. Such a state serves as a persona.

use axum::Json;
use axum::extract::Path;
use serde_json::{Value, json};
use tonic::Code;

use super::{Call, Error, Fields, Result};
use crate::states::UNNAMED;

const MAX_LISTED: usize = 1000;

pub(super) async fn list(call: Call) -> Result<Json<Value>> {
    let is_persona = |name: &str| !name.starts_with(UNNAMED) && name != call.api.config.model.name();
    // A store that is down must not hide the model.
    let states = call.api.states.of(call.caller.owner).list(is_persona, MAX_LISTED).await;
    let states = states.unwrap_or_default().0.into_iter().map(|state| entry(&state.name, state.created));
    let models: Value = [entry(call.api.config.model.name(), 0)].into_iter().chain(states).collect();
    Ok(Json(json!({ "object": "list", "data": models })))
}

pub(super) async fn retrieve(call: Call, Path(id): Path<String>) -> Result<Json<Value>> {
    Ok(Json(entry(&id, call.state_named(&id).await?.unwrap_or(0))))
}

impl Call {
    /// Takes `model` and `state`. Gives the model's name for the response, and the state to start from.
    pub(super) async fn model(&self, fields: &mut Fields) -> Result<(String, String)> {
        let model = fields.take("model")?.unwrap_or_else(|| self.api.config.model.name().to_owned());
        let is_state = self.state_named(&model).await?.is_some();
        // A state that was saved in a persona's chat has the persona in it.
        let state = fields.take("state")?.unwrap_or_else(|| if is_state { model.clone() } else { String::new() });
        Ok((model, state))
    }

    /// When the state was made, or nothing if that is the model's own name.
    async fn state_named(&self, id: &str) -> Result<Option<u64>> {
        let name = self.api.config.model.name();
        if id == name {
            return Ok(None);
        }
        match self.api.states.of(self.caller.owner).get(id).await {
            Err(status) if status.code() == Code::NotFound => {
                Err(Error::no_model(format!("the model is {name:?}, and {}", status.message())))
            }
            record => Ok(Some(record?.created)),
        }
    }
}

fn entry(id: &str, created: u64) -> Value {
    json!({ "id": id, "object": "model", "created": created, "owned_by": "skein" })
}
