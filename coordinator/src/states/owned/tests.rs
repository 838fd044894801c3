use std::time::Duration;

use super::*;

const FILE: &[u8] = b"ten bytes.";

fn in_memory(quota: u64) -> Arc<OwnedStates> {
    let store = Store::open(None, Duration::from_secs(60)).unwrap();
    Arc::new(OwnedStates::new(Arc::new(store), "owner".into(), quota))
}

async fn save(states: &Arc<OwnedStates>, name: &str) -> Result<Record, Status> {
    let record = Record {
        name: name.into(),
        file: format!("{name}.safetensors"),
        bytes: FILE.len() as u64,
        hash: blake3::hash(FILE).to_string(),
        source: name.into(),
        model: "model".into(),
        tokens: 1,
        created: now(),
        ..Record::default()
    };
    states.add(record, vec![FILE.into()], IfTaken::Refuse).await
}

#[tokio::test]
async fn a_save_among_many_states_neither_lists_nor_reads_the_others() {
    let states = in_memory(10 * 300);
    for number in 0..299 {
        save(&states, &number.to_string()).await.unwrap();
    }
    // Any listing would find this file, and the quota would then be full.
    states.store.put(&states.file_path("unseen"), FILE.into()).await.unwrap();
    states.ledger().begin_count();
    save(&states, "last").await.unwrap();
    assert_eq!(save(&states, "more").await.unwrap_err().code(), Code::ResourceExhausted);

    states.delete("0").await.unwrap();
    save(&states, "after-a-deletion").await.unwrap();
    states.set_expiry("1", Some(0)).await.unwrap();
    save(&states, "after-an-expiry").await.unwrap();

    // A sweep counts anew.
    states.delete("2").await.unwrap();
    states.sweep().await.unwrap();
    assert_eq!(save(&states, "more").await.unwrap_err().code(), Code::ResourceExhausted);
}

#[tokio::test]
async fn coordinators_that_share_a_few_states_share_their_quota_exactly() {
    let first = in_memory(20);
    let second = Arc::new(OwnedStates::new(first.store.clone(), "owner".into(), 20));
    save(&first, "a").await.unwrap();
    save(&second, "b").await.unwrap();
    assert_eq!(save(&first, "c").await.unwrap_err().code(), Code::ResourceExhausted);
    second.set_expiry("b", Some(0)).await.unwrap();
    save(&first, "c").await.unwrap();
}

#[tokio::test]
async fn a_save_that_ends_after_its_keys_states_have_moved_follows_them() {
    let key = in_memory(100);
    let team = Arc::new(OwnedStates::new(key.store.clone(), "team".into(), 100));
    let first = save(&key, "chat").await.unwrap();
    team.adopt(&key).await.unwrap();
    let late = Record { file: "late.safetensors".into(), ..first };
    key.add(late.clone(), vec![FILE.into()], IfTaken::Replace).await.unwrap();
    team.adopt(&key).await.unwrap();
    assert_eq!((team.get("chat").await.unwrap().file, key.has("chat").await.unwrap()), (late.file.clone(), false));

    // What the team has saved since is never replaced.
    team.add(Record { file: "own.safetensors".into(), ..late.clone() }, vec![FILE.into()], IfTaken::Replace)
        .await
        .unwrap();
    key.add(late, vec![FILE.into()], IfTaken::Replace).await.unwrap();
    team.adopt(&key).await.unwrap();
    assert_eq!((&*team.get("chat").await.unwrap().file, key.has("chat").await.unwrap()), ("own.safetensors", true));
}
