//! What clients get from a running server.

use skein_sdk::Code;
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{FinishReason, GenerateRequest, GenerateResponse, Sampling};
use skein_worker::Device;
use tokio::task::JoinSet;

use crate::support::models::{changed_tiny, file_with, ids, path};
use crate::support::process::serve;
use crate::support::replies::{reply, uncached};
use crate::support::{ask, assert_mentions, counting, device_flags, endless, greedy, until};

on_every_backend!(staggered_requests_equal_their_solo_runs, a_used_slot_equals_a_cold_one);

fn ending(reply: &GenerateResponse) -> (&str, FinishReason) {
    (&reply.text, reply.finish_reason())
}

#[tokio::test]
async fn a_chat_ends_at_the_users_turn_and_not_at_a_blank_line() {
    let (_server, client) = serve(&["--workers", "2"]).await;
    assert_eq!(ending(&reply(&client, ask("Repeat: 世界")).await), ("世界", FinishReason::Stop));
    let story = reply(&client, ask("Tell me a story.")).await;
    assert!(story.text.trim().contains("\n\n") && story.finish_reason() == FinishReason::Stop, "{story:?}");
}

#[tokio::test]
async fn stops_and_budgets_end_a_reply_exactly() {
    let (_server, client) = serve(&["--workers", "1"]).await;
    let with =
        |message, stop: &str, max_tokens| GenerateRequest { stop: vec![stop.into()], max_tokens, ..ask(message) };
    assert_eq!(ending(&reply(&client, with("Repeat: the END is", "END", None)).await), ("the ", FinishReason::Stop));
    assert_eq!(
        ending(&reply(&client, with("Repeat: the END is", "END", Some(6))).await),
        ("the EN", FinishReason::Length)
    );
    assert_eq!(ending(&reply(&client, with("Count to 9.", "1", Some(1))).await), ("", FinishReason::Stop));
    let one = reply(&client, with("Count to 9.", "END", Some(1))).await;
    assert_eq!((ending(&one), one.usage.unwrap().completion_tokens), (("1", FinishReason::Length), 1));

    // A story ends with token 0, although there is a stop of the client's own.
    let opening = "User: Tell me a story.\n\nAssistant: <think></think>\n";
    let tell = |text: String| GenerateRequest { stop: vec!["END".into()], ..greedy(Prompt::Text(text), 2000) };
    let story = reply(&client, tell(opening.into())).await;
    assert_eq!((story.finish_reason(), &story.tokens), (FinishReason::Stop, &ids(&story.text)));
    let nothing = reply(&client, tell(format!("{opening}{}", story.text))).await;
    assert_eq!((ending(&nothing), nothing.tokens.len()), (("", FinishReason::Stop), 0));
}

#[tokio::test]
async fn a_character_of_several_tokens_arrives_whole() {
    let (_server, client) = serve(&["--workers", "1"]).await;
    assert_eq!(reply(&client, ask("Repeat: 世界 🚀 über")).await.text, "世界 🚀 über");
    assert_eq!(reply(&client, GenerateRequest { max_tokens: Some(4), ..ask("Repeat: 世界") }).await.text, "世\u{fffd}");
}

async fn staggered_requests_equal_their_solo_runs(device: Device) {
    for workers in ["1", "3"] {
        let flags = ["--workers", workers, "--slots", "12", "--prefill-chunk", "20"];
        let (_server, client) = serve(&[&device_flags(&device)[..], &flags].concat()).await;
        let mut streams = JoinSet::new();
        for to in (0..16).map(|index| 5 + index * 7 % 31) {
            let mut stream = client.generate_stream(ask(&format!("Count to {to}."))).await.unwrap();
            let mut text = stream.next().await.unwrap().unwrap().text;
            streams.spawn(async move {
                while let Some(piece) = stream.next().await.unwrap() {
                    text += &piece.text;
                }
                assert_eq!(text, counting(to));
            });
        }
        assert_eq!(streams.join_all().await.len(), 16);
    }
}

async fn a_used_slot_equals_a_cold_one(device: Device) {
    let args = [device_flags(&device), ["--workers", "1", "--slots", "1"]].concat();
    let sampled = |text: &str| GenerateRequest {
        sampling: Some(Sampling {
            top_p: Some(0.9),
            frequency_penalty: Some(0.1),
            seed: Some(5),
            ..Default::default()
        }),
        ..greedy(Prompt::Text(text.into()), 40)
    };
    let (long, short) = (sampled("It was a truth that nobody"), sampled("It was a"));
    let (_other, cold) = serve(&args).await;
    let cold_short = uncached(cold.generate(short.clone()).await.unwrap());

    let (_server, client) = serve(&args).await;
    let cold_long = uncached(client.generate(long.clone()).await.unwrap());
    assert_eq!(uncached(client.generate(long.clone()).await.unwrap()), cold_long);
    client.generate_stream(endless()).await.unwrap().next().await.unwrap();
    assert_eq!(uncached(client.generate(long).await.unwrap()), cold_long);
    assert_eq!(uncached(client.generate(short).await.unwrap()), cold_short);
}

#[tokio::test]
async fn a_row_that_is_not_finite_fails_alone() {
    let model = changed_tiny(|name, values| {
        if name == "emb.weight" {
            values[192 * ids("~")[0] as usize] = f32::NAN;
        }
    });
    let vocabulary: String = (0..=255).map(|byte| format!("{} b'\\x{byte:02x}' 1\r\n", byte + 1)).collect();
    let vocabulary = file_with(vocabulary.as_bytes());
    let (_server, client) = serve(&["--workers", "2", "--model", path(&model), "--tokenizer", path(&vocabulary)]).await;
    let (good, bad) = tokio::join!(client.generate(ask("Count to 20.")), client.generate(ask("Count to ~.")));
    assert_eq!(good.unwrap().text, counting(20));
    assert_eq!(bad.as_ref().unwrap_err().code(), Code::Internal);
    assert_mentions(&bad.unwrap_err().to_string(), &["not finite"]);
    assert_eq!(client.generate(ask("Count to 3.")).await.unwrap().text, counting(3));
}

#[tokio::test]
async fn a_short_request_passes_a_long_stream_and_a_long_prompt() {
    let (_server, client) = serve(&["--workers", "2"]).await;
    let stream = client.generate_stream(endless()).await.unwrap();
    let prompt = client.generate_stream(greedy(Prompt::Text("la ".repeat(10_667)), 1)).await.unwrap();
    assert_eq!(client.generate(ask("What is 12 + 30?")).await.unwrap().text, "42");
    until("only the long ones run", async || client.status().await.unwrap().running == 2).await;

    drop((stream, prompt));
    until("both are cancelled", async || client.status().await.unwrap().running == 0).await;
}

#[tokio::test]
async fn a_seed_repeats_and_another_differs() {
    let (_server, client) = serve(&["--workers", "1"]).await;
    let sample = async |seed| {
        let sampling = Some(Sampling { top_p: Some(1.), seed, ..Default::default() });
        client
            .generate(GenerateRequest { sampling, ..greedy(Prompt::Text("She was".into()), 60) })
            .await
            .unwrap()
            .tokens
    };
    assert_eq!(sample(Some(1)).await, sample(Some(1)).await);
    assert_ne!(sample(Some(1)).await, sample(Some(2)).await);
    assert_ne!(sample(None).await, sample(None).await);
}
