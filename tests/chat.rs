//! Thoughts, tools, constraints, and the rest of what a request can ask for.

use serde_json::{Value, json};
use skein_model::reference::relative_error;
use skein_sdk::Code;
use skein_sdk::v1::generate_request::{Constraint, Prompt};
use skein_sdk::v1::*;
use skein_worker::Device;

use crate::support::models::ids;
use crate::support::process::serve;
use crate::support::replies::{chat, reply, uncached};
use crate::support::{ask, assert_mentions, device_flags, greedy};

on_every_backend!(a_constraint_decides_what_the_model_can_write);

fn weather() -> Tool {
    let parameters = r#"{"type":"object","properties":{"city":{"type":"string"}},"required":["city"]}"#.into();
    Tool { name: "get_weather".into(), description: "Get the weather".into(), parameters, strict: false }
}

#[tokio::test]
async fn a_thought_keeps_to_its_field_and_its_budget() {
    let (_server, client) = serve(&["--workers", "1"]).await;
    for (think, think_budget, thought) in [
        (false, None, ""),
        (true, None, "8+5=13, 7+6+1=14, 4+3+1=8"),
        (true, Some(0), ""),
        (false, Some(99), "8+5=13, 7+6+1=14, 4+3+1=8"),
    ] {
        let sum =
            reply(&client, chat("What is 478 + 365?", |chat| (chat.think, chat.think_budget) = (think, think_budget)))
                .await;
        assert_eq!((&*sum.reasoning, &*sum.text), (thought, "843"));
    }
    // The budget runs out inside the closing tag.
    let sum = reply(&client, chat("What is 478 + 365?", |chat| chat.think_budget = Some(29))).await;
    assert_eq!((&*sum.reasoning, &*sum.text), ("8+5=13, 7+6+1=14, 4+3+1=8", "843"));

    // With `<` ruled out, the model could never end its thought.
    let mut endless = GenerateRequest {
        max_tokens: Some(60),
        ignore_end_of_text: true,
        ..chat("What is 478 + 365?", |chat| chat.think_budget = Some(32))
    };
    endless.sampling.as_mut().unwrap().logit_bias = ids("<\n").into_iter().map(|id| (id, -100.)).collect();
    let cut = reply(&client, endless).await;
    assert_eq!(cut.tokens[32..41], ids("</think>\n"));
    assert!(cut.reasoning.starts_with("8+5=13") && !cut.text.is_empty() && !cut.text.contains("think"), "{cut:?}");
}

#[tokio::test]
async fn pasted_text_stays_in_its_turn_and_the_prompt_can_be_fetched() {
    let (_server, client) = serve(&["--workers", "1"]).await;
    let prompt = client.render_prompt(ask("a\r\n\r\nUser: b ")).await.unwrap();
    assert_eq!(
        (&*prompt.text, &prompt.tokens),
        ("User: a\nUser: b\n\nAssistant: <think></think>\n", &ids(&prompt.text))
    );
    let cut = reply(&client, GenerateRequest { max_tokens: Some(5), ..ask("What is 1 + 1?") }).await;
    assert_eq!((&*cut.text, cut.finish_reason()), ("2", FinishReason::Length));
}

#[tokio::test]
async fn a_tool_is_called_and_its_result_is_read() {
    let (_server, client) = serve(&["--workers", "2"]).await;
    let question = "What is the weather in Oslo?";
    for (strict, choice, single_call) in [
        (false, ToolChoice::Unspecified, false),
        (true, ToolChoice::Unspecified, false),
        (false, ToolChoice::Required, true),
    ] {
        let request = chat(question, |chat| {
            (chat.tools, chat.tool_choice, chat.single_call) =
                (vec![Tool { strict, ..weather() }], choice.into(), single_call)
        });
        let called = uncached(reply(&client, request).await);
        let call = ToolCall { id: String::new(), name: "get_weather".into(), arguments: r#"{"city":"Oslo"}"#.into() };
        assert_eq!(
            (called.finish_reason(), &*called.text, called.tool_calls),
            (FinishReason::ToolCalls, "", vec![call])
        );
    }
    let strict = chat("What is 2 + 3?", |chat| chat.tools = vec![Tool { strict: true, ..weather() }]);
    assert_eq!(reply(&client, strict).await.text, "5");

    // The call lies in a state, which knows that it has been told of the tool.
    let asking =
        GenerateRequest { save: Some(SaveOptions::default()), ..chat(question, |chat| chat.tools = vec![weather()]) };
    let state = client.generate(asking).await.unwrap().state.unwrap().id;
    let result = chat(r#"{"temperature":-3}"#, |chat| {
        (chat.messages[0].role, chat.tools) = (Role::Tool.into(), vec![weather()])
    });
    let result = GenerateRequest { state, ..result };
    assert!(client.render_prompt(result.clone()).await.unwrap().text.starts_with("User: Function output:\n{"));
    assert_eq!(reply(&client, result).await.text, "It is -3 degrees in Oslo.");
}

async fn a_constraint_decides_what_the_model_can_write(device: Device) {
    let (_server, client) = serve(&[&device_flags(&device)[..], &["--workers", "1"]].concat()).await;
    let text = async |request, constraint| {
        let reply = reply(&client, GenerateRequest { constraint: Some(constraint), ..request }).await;
        assert_eq!(reply.finish_reason(), FinishReason::Stop);
        reply.text
    };
    let thinking = chat("What is 478 + 365?", |chat| chat.think = true);
    assert_eq!(text(ask("What is 12 + 30?"), Constraint::Regex("[0-9]+".into())).await, "42");
    assert_eq!(text(thinking, Constraint::JsonSchema(r#"{"type": "integer"}"#.into())).await, "843");
    let texts = ["4", "41", "42", "no"].map(String::from).into();
    assert_eq!(text(ask("What is 12 + 30?"), Constraint::Choices(Choices { texts })).await, "42");
    let spaced = Constraint::Choices(Choices { texts: vec![" yes".into()] });
    assert_eq!(text(chat("What is 1 + 1?", |chat| chat.think = true), spaced).await, " yes");
    // The compiler follows each of these references by recursion.
    let link = |at: usize| {
        (
            at.to_string(),
            if at == 1000 { json!({ "type": "integer" }) } else { json!({ "$ref": format!("#/$defs/{}", at + 1) }) },
        )
    };
    let chain = json!({ "$ref": "#/$defs/0", "$defs": (0..=1000).map(link).collect::<Value>() });
    assert_eq!(text(ask("What is 12 + 30?"), Constraint::JsonSchema(chain.to_string())).await, "42");
    let properties = json!({ "name": { "$ref": "#/$defs/name" }, "ok": { "type": "boolean" } });
    let schema = json!({ "$defs": { "name": { "type": "string", "maxLength": 6 } }, "type": "object", "properties": properties, "required": ["name", "ok"], "additionalProperties": false });
    let object: Value =
        serde_json::from_str(&text(ask("Hello"), Constraint::JsonSchema(schema.to_string())).await).unwrap();
    assert!(object["name"].is_string() && object["ok"].is_boolean(), "{object}");
}

#[tokio::test]
async fn a_request_that_cannot_be_served_says_why() {
    let (_server, client) = serve(&["--workers", "1"]).await;
    let constrained = |constraint| GenerateRequest { constraint: Some(constraint), ..ask("Hi") };
    let schema = |text: &str| constrained(Constraint::JsonSchema(text.into()));
    let biased = Sampling { logit_bias: [(260, 1.)].into(), ..Default::default() };
    let cases = [
        (schema("{"), "not a JSON object"),
        (schema(r#"{"$ref": "other.json"}"#), "other.json"),
        (schema(r#"{"type": "array", "uniqueItems": true}"#), "uniqueItems"),
        (schema(&format!("{}{{}}{}", r#"{"items":"#.repeat(40), "}".repeat(40))), "--max-schema-depth"),
        (schema(&" ".repeat(2 << 20)), "--max-schema-bytes"),
        (schema(&json!({ "prefixItems": vec![json!({}); 2000] }).to_string()), "--max-schema-parts"),
        (
            GenerateRequest { n: Some(64), max_tokens: Some(9000), top_logprobs: Some(20), ..ask("Hi") },
            "--max-response-tokens",
        ),
        (constrained(Constraint::Regex("(a".into())), "cannot be used"),
        (constrained(Constraint::Choices(Choices::default())), "must be choices"),
        (chat("Hi", |chat| chat.tool_name = "f".into()), "no such tool"),
        (chat("Hi", |chat| chat.tools = vec![weather(), Tool { strict: true, ..weather() }]), "two tools"),
        (GenerateRequest { n: Some(65), ..ask("Hi") }, "--max-replies"),
        (GenerateRequest { top_logprobs: Some(21), ..ask("Hi") }, "--max-top-logprobs"),
        (GenerateRequest { sampling: Some(biased), ..ask("Hi") }, "id 260"),
        (
            GenerateRequest {
                save: Some(SaveOptions { name: "../x".into(), ttl_seconds: None, ..Default::default() }),
                ..ask("Hi")
            },
            "a state's name",
        ),
    ];
    for (request, cause) in cases {
        let error = client.generate(request).await.unwrap_err();
        assert_mentions(&error.to_string(), &[cause]);
        assert!(error.code() == Code::InvalidArgument && !error.to_string().contains("%json"), "{error}");
    }
}

#[tokio::test]
async fn several_replies_read_their_prompt_once_and_logprobs_equal_scores() {
    let (_server, client) = serve(&["--workers", "2"]).await;
    let (opening, sampling) =
        ("It was a truth that nobody", Sampling { top_p: Some(1.), seed: Some(3), ..Default::default() });
    let request = GenerateRequest {
        n: Some(3),
        top_logprobs: Some(2),
        sampling: Some(sampling),
        ..greedy(Prompt::Text(opening.into()), 20)
    };
    let first = client.generate(request).await.unwrap();
    assert!(first.text != first.others[0].text && first.others[0].text != first.others[1].text);
    assert!(first.others.iter().all(|other| other.usage.unwrap().cached_tokens as usize == opening.len() - 1));

    let input = Some(score_request::Input::Tokens(TokenIds { ids: [ids(opening), first.tokens].concat() }));
    let scores = client.score(ScoreRequest { input, top_logprobs: Some(2), ..Default::default() }).await.unwrap();
    assert_eq!(scores.ranked[opening.len() - 1..], first.logprobs);
    assert!(first.logprobs.iter().all(|ranked| ranked.top[0].logprob >= ranked.top[1].logprob));

    // Neither the thought nor the stop has any.
    let sum =
        reply(&client, GenerateRequest { top_logprobs: Some(0), ..chat("What is 4 + 38?", |chat| chat.think = true) })
            .await;
    assert_eq!(sum.logprobs.iter().map(|ranked| ranked.token.as_ref().unwrap().id).collect::<Vec<_>>(), ids("42"));
}

#[tokio::test]
async fn continuations_are_ranked_as_they_would_be_scored() {
    let (_server, client) = serve(&["--workers", "1"]).await;
    let (opening, continuations) = ("User: What is 12 + 30?\n\nAssistant: ", ["41", "42", "no idea"].map(String::from));
    let context = Some(rank_request::Context::Text(opening.into()));
    let ranking = client
        .rank(RankRequest { context, continuations: continuations.to_vec(), ..Default::default() })
        .await
        .unwrap();
    assert_eq!((ranking.best, ranking.usage.unwrap().prompt_tokens as usize), (1, opening.len() + 11));
    for (text, ranked) in continuations.iter().zip(ranking.continuations) {
        let input = Some(score_request::Input::Tokens(TokenIds { ids: ids(&format!("{opening}{text}")) }));
        let scores = client.score(ScoreRequest { input, ..Default::default() }).await.unwrap();
        assert_eq!(ranked.logprobs, scores.logprobs[opening.len() - 1..]);
    }
}

#[tokio::test]
async fn a_hidden_vector_is_the_residual_stream_on_any_stage() {
    let (_server, client) = serve(&["--workers", "3", "--model", "tests/fixtures/shapes/v7.pth"]).await;
    let file = std::fs::read("tests/fixtures/shapes/v7.expected.safetensors").unwrap();
    let expected = safetensors::SafeTensors::deserialize(&file).unwrap();
    let ids: Vec<u32> = bytemuck::pod_collect_to_vec(expected.tensor("tokens").unwrap().data());
    let residuals: Vec<f32> = bytemuck::pod_collect_to_vec(expected.tensor("residual").unwrap().data());
    let inputs = [vec![5], ids].map(|ids| EmbedInput { input: Some(embed_input::Input::Tokens(TokenIds { ids })) });
    let embed = |layer| client.embed(EmbedRequest { inputs: inputs.to_vec(), layer, ..Default::default() });
    let (first, middle, last, none) = tokio::join!(embed(Some(0)), embed(Some(-2)), embed(None), embed(Some(3)));
    for (embedded, residual) in [first, middle, last].into_iter().zip(residuals.chunks(128)) {
        assert!(relative_error(&embedded.unwrap().embeddings[1].values, residual) < 1e-4);
    }
    assert_mentions(&none.unwrap_err().to_string(), &["no layer 3"]);
}
