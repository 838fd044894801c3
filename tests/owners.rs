//! Owners and their keys, the admin's view of the store, and published states.

use serde_json::Value;
use skein_sdk::v1::{CreateStateRequest, SaveOptions};
use skein_sdk::{Client, Code};

use crate::support::http::{http, metric};
use crate::support::models::{file_with, path};
use crate::support::process::{Server, run};
use crate::support::states::{creation, named, probe};
use crate::support::{assert_mentions, until};

async fn save(client: &Client, options: SaveOptions, text: &str) -> Result<(), skein_sdk::Error> {
    client.create_state(CreateStateRequest { save: Some(options), ..creation("", text) }).await.map(drop)
}

async fn listed(client: &Client) -> Vec<(String, u64)> {
    client.states().await.unwrap().into_iter().map(|state| (state.id, state.tokens)).collect()
}

#[tokio::test]
async fn a_key_keeps_its_states_when_it_gets_an_owner_and_they_outlast_it() {
    let keys = file_with(b"first\nsecond\nstranger\n");
    let server = Server::start(&["serve", "--workers", "1", "--api-key", &format!("@{}", path(&keys))]);
    let (first, second) = (server.client_with("first").await, server.client_with("second").await);
    let (third, stranger) = (server.client_with("third").await, server.client_with("stranger").await);
    save(&first, named("mine"), "Mine").await.unwrap();
    save(&first, named("same"), "One").await.unwrap();
    save(&second, named("same"), "Another").await.unwrap();

    std::fs::write(&keys, "first team\r\nsecond\tteam\r\nthird  team\r\nstranger\r\n").unwrap();
    server.signal("HUP");
    until("the team shares the state", async || third.state("mine").await.is_ok()).await;
    // Of two states of one name, each key still has its own.
    assert_eq!(listed(&first).await, [("mine".into(), 4), ("same".into(), 3)]);
    assert_eq!(listed(&second).await, [("mine".into(), 4), ("same".into(), 7)]);
    assert_eq!(listed(&stranger).await, []);

    // No signal is needed, and a file that is wrong changes nothing.
    std::fs::write(&keys, "third team\nstranger\n").unwrap();
    until("the old key is refused", async || first.status().await.is_err()).await;
    std::fs::write(&keys, "third not/a/name\n").unwrap();
    server.signal("HUP");
    third.generate(probe("mine", "")).await.unwrap();
    assert_mentions(
        run(&["serve", "--listen", "127.0.0.1:0", "--api-key", &format!("@{}", path(&keys))]).error(),
        &["owner's name"],
    );
}

#[tokio::test]
async fn the_admin_sees_every_owners_states_and_publishes_personas() {
    let keys = file_with(b"first team\nsecond\n");
    let server =
        Server::start(&["serve", "--workers", "1", "--admin-key", "admin", "--api-key", &format!("@{}", path(&keys))]);
    let (admin, member) = (server.client_with("admin").await, server.client_with("first").await);
    let other = server.client_with("second").await;
    let publish = || SaveOptions { publish: true, ..named("pirate") };
    save(&member, named("notes"), "Notes").await.unwrap();
    save(&admin, publish(), "Arr").await.unwrap();

    other.generate(probe("pirate", "")).await.unwrap();
    assert_eq!(listed(&member).await, [("notes".into(), 5), ("pirate".into(), 3)]);
    let refusals = [
        save(&member, publish(), "Arr").await.unwrap_err(),
        member.delete_state("pirate").await.unwrap_err(),
        member.expire_state("pirate", Some(0)).await.unwrap_err(),
        other.with_owner("team").states().await.unwrap_err(),
    ];
    assert!(refusals.iter().all(|error| error.code() == Code::PermissionDenied), "{refusals:?}");
    // A key's own state hides a published one from that key alone.
    save(&other, SaveOptions { replace: true, ..named("pirate") }, "No pirate").await.unwrap();
    assert_eq!((listed(&other).await, member.state("pirate").await.unwrap().tokens), (vec![("pirate".into(), 9)], 3));

    let owners = admin.owners().await.unwrap();
    assert_eq!(owners.iter().map(|owner| owner.states).collect::<Vec<_>>(), [1, 1, 1]);
    assert_eq!(metric(&server, "stored_state_bytes"), owners.iter().map(|owner| owner.bytes as f64).sum::<f64>());
    assert_eq!(member.owners().await.unwrap_err().code(), Code::Unauthenticated);
    let call = |request: &str, key: &str| {
        let (status, response) = http(&server.address, request, &format!("authorization: Bearer {key}\r\n"), "");
        (status, serde_json::from_str::<Value>(response.split_once("\r\n\r\n").unwrap().1).unwrap())
    };
    assert_eq!(call("GET /v1/states?owner=team&prefix=no", "admin").1["data"][0]["id"], "notes");
    assert_eq!(call("DELETE /v1/states/notes?owner=team", "second").0, 403);
    assert_eq!(call("DELETE /v1/states/notes?owner=team", "admin").1["deleted"], true);
    admin.delete_state("pirate").await.unwrap();
    assert_eq!(listed(&member).await, []);
}
