//! `/v1/states`: lists, gets and deletes. A state is saved by the request that makes it.

use axum::Router;
use axum::extract::Path;
use axum::response::Response;
use axum::routing::get;
use serde_json::json;

use super::json::{self, List, Object};
use super::{Call, Result, Server};
use crate::report;
use crate::states::{PAGE, Record, View};

pub(super) fn routes() -> Router<Server> {
    Router::new().route("/v1/states", get(list)).route("/v1/states/{id}", get(retrieve).delete(delete))
}

async fn list(call: Call) -> Result<Response> {
    let (prefix, after) = (call.parameter("prefix"), call.parameter("after"));
    let (records, end) = view(&call)?.list(|name| *name > *after && name.starts_with(&prefix), PAGE).await?;
    let data: List = records.into_iter().map(entry).collect();
    let page =
        Object::new().with("object", "list").with("data", data).with("has_more", end.is_some()).with("last_id", end);
    json::respond(call.api.lease(), page)
}

async fn retrieve(call: Call, Path(id): Path<String>) -> Result<Response> {
    let (_, record) = view(&call)?.find(&id).await?;
    json::respond(call.api.lease(), entry(record))
}

async fn delete(call: Call, Path(id): Path<String>) -> Result<Response> {
    view(&call)?.holder(&id).await?.delete(&id).await?;
    json::respond(call.api.lease(), json!({ "id": id, "object": "state", "deleted": true }))
}

fn view(call: &Call) -> Result<View> {
    Ok(call.api.states.view_of(call.caller.identity, &call.parameter("owner"))?)
}

fn entry(record: Record) -> serde_json::Value {
    let mut state = report::state(&record.into());
    state["object"] = "state".into();
    state
}
