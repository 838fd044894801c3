//! Streams that are carried on from what their client has, and the samples that training needs.

use skein_proto::transport::{Keepalive, Link};
use skein_proto::v1::inference_service_client::InferenceServiceClient;
use skein_proto::v1::{GenerateStreamRequest, ReplySoFar, Resume};
use skein_sdk::v1::generate_request::{Constraint, Prompt};
use skein_sdk::v1::score_request::Input;
use skein_sdk::v1::{GenerateRequest, GenerateResponse, GenerateStreamResponse, ScoreRequest, TokenIds, Tool};
use tonic::{Code, Status};

use crate::support::ask;
use crate::support::models::ids;
use crate::support::pool::seeded;
use crate::support::process::{Server, serve};
use crate::support::replies::{append, chat, reply, uncached};

async fn pieces(
    server: &Server,
    request: &GenerateRequest,
    resume: Option<Resume>,
) -> Result<Vec<GenerateStreamResponse>, Status> {
    let mut client = InferenceServiceClient::new(Link::default().connect_lazy(&server.address, Keepalive::PATIENT)?);
    let mut stream =
        client.generate_stream(GenerateStreamRequest { request: Some(request.clone()), resume }).await?.into_inner();
    let mut pieces = Vec::new();
    while let Some(piece) = stream.message().await? {
        pieces.push(piece);
    }
    Ok(pieces)
}

fn resume_after(pieces: &[GenerateStreamResponse]) -> Resume {
    let mut replies = vec![ReplySoFar::default(); pieces.iter().map(|piece| piece.index as usize + 1).max().unwrap()];
    for piece in pieces {
        replies[piece.index as usize].tokens.extend(&piece.tokens);
        replies[piece.index as usize].has_ended = piece.usage.is_some();
    }
    Resume { ticket: pieces[0].ticket.clone(), replies }
}

fn joined(pieces: &[GenerateStreamResponse]) -> Vec<GenerateResponse> {
    let mut replies = vec![GenerateResponse::default(); 2];
    for piece in pieces {
        append(&mut replies[piece.index as usize], piece.clone());
    }
    replies.into_iter().map(uncached).collect()
}

#[tokio::test]
async fn a_stream_goes_on_exactly_from_any_piece() {
    let (server, _) = serve(&["--workers", "1"]).await;
    let parameters = r#"{"type":"object","properties":{"city":{"type":"string"}},"required":["city"]}"#.into();
    let tool = Tool { name: "get_weather".into(), description: "Get the weather".into(), parameters, strict: true };
    let mut unseeded = GenerateRequest { n: Some(2), return_token_ids: true, ..seeded(1, 12) };
    unseeded.sampling.as_mut().unwrap().seed = None;
    let requests = [
        unseeded,
        GenerateRequest { stop: vec![", 3, 9".into(), "5, 6".into()], top_logprobs: Some(2), ..ask("Count to 9.") },
        GenerateRequest { return_token_ids: true, ..chat("What is 48 + 14?", |chat| chat.think_budget = Some(5)) },
        GenerateRequest { constraint: Some(Constraint::Regex("[a-c]{3}-[0-9]{4}".into())), ..ask("Count to 9.") },
        GenerateRequest { min_tokens: 9, max_tokens: Some(12), ..ask("What is 1 + 2?") },
        chat("What is the weather in Oslo?", |chat| chat.tools = vec![tool]),
        ask("Repeat after me: 世界"),
    ];
    for request in requests {
        let whole = pieces(&server, &request, None).await.unwrap();
        for cut in (1..whole.len()).step_by(whole.len().div_ceil(16)) {
            let rest = pieces(&server, &request, Some(resume_after(&whole[..cut]))).await.unwrap();
            assert_eq!(joined(&[&whole[..cut], &rest].concat()), joined(&whole), "after {cut} pieces");
        }
    }
}

#[tokio::test]
async fn a_stream_is_not_carried_on_with_another_prompt_or_with_tokens_that_it_cannot_have_had() {
    let (server, _) = serve(&["--workers", "1"]).await;
    let request = GenerateRequest { constraint: Some(Constraint::Regex("[a-c]{9}".into())), ..ask("Count to 9.") };
    let ticket = pieces(&server, &request, None).await.unwrap()[0].ticket.clone();
    let resume =
        |tokens| Some(Resume { ticket: ticket.clone(), replies: vec![ReplySoFar { tokens, has_ended: false }] });
    assert_eq!(pieces(&server, &ask("Other"), resume(ids("a"))).await.unwrap_err().code(), Code::FailedPrecondition);
    for tokens in [ids("ax"), ids("abcabcabc"), vec![9999], vec![0], vec![98; 2001]] {
        assert_eq!(pieces(&server, &request, resume(tokens)).await.unwrap_err().code(), Code::InvalidArgument);
    }
    assert_eq!(pieces(&server, &request, Some(Resume::default())).await.unwrap_err().code(), Code::InvalidArgument);
}

#[tokio::test]
async fn a_rollout_has_every_sampled_token_with_the_logprob_that_scoring_gives() {
    let (_server, client) = serve(&["--workers", "1"]).await;
    let plain =
        GenerateRequest { top_logprobs: Some(0), ..chat("What is 48 + 14?", |chat| chat.think_budget = Some(5)) };
    let rollout = reply(&client, GenerateRequest { return_token_ids: true, ..plain.clone() }).await;
    assert_eq!(rollout.prompt_token_ids, client.render_prompt(plain.clone()).await.unwrap().tokens);
    assert_eq!(rollout.logprobs, reply(&client, plain).await.logprobs);

    let sampled: Vec<_> = rollout.samples.iter().map(|sample| sample.id).collect();
    let forced: Vec<_> = rollout.samples.iter().filter(|sample| sample.forced).map(|sample| sample.id).collect();
    assert_eq!((&sampled, forced), (&rollout.tokens, ids("</think>\n")));
    let input = Some(Input::Tokens(TokenIds { ids: [&rollout.prompt_token_ids[..], &sampled].concat() }));
    let scores = client.score(ScoreRequest { input, ..Default::default() }).await.unwrap().logprobs;
    assert!(scores.ends_with(&rollout.samples.iter().map(|sample| sample.logprob).collect::<Vec<_>>()));

    // The token that ends a reply is a sample too, though it is no part of the reply.
    let prompt = Some(Prompt::Text("1, 2, 3".into()));
    let ended =
        reply(&client, GenerateRequest { prompt, stop_token_ids: ids(","), return_token_ids: true, ..ask("") }).await;
    assert_eq!((ended.samples.len(), ended.samples.last().unwrap().id), (ended.tokens.len() + 1, ids(",")[0]));
    assert_eq!(ended.logprobs, []);
}
