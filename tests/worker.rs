//! A worker, given messages that no healthy peer would send.

use skein_model::Tensor;
use skein_proto::cluster::assign_response::Event;
use skein_proto::cluster::run_steps_request::Part;
use skein_proto::cluster::{ReadStateRequest, RunStepsRequest, Step, TensorChunk, chunks};
use skein_worker::BackendChoice;
use tonic::{Code, Status};

use crate::support::models::{ids, tiny};
use crate::support::pipeline::{ASSIGNMENT, Pipeline};
use crate::support::{assert_mentions, device};

async fn pipeline(cuts: &[usize]) -> Pipeline {
    Pipeline::start(&device(BackendChoice::Cpu), &tiny(), cuts, None).await
}

async fn send(pipeline: &mut Pipeline, stage: usize, parts: Vec<Part>) -> Status {
    let parts = parts.into_iter().map(|part| RunStepsRequest { part: Some(part) });
    pipeline.stages[stage].client.run_steps(tokio_stream::iter(parts)).await.unwrap_err()
}

#[tokio::test]
async fn malformed_states_and_stray_streams_change_nothing() {
    let mut pipeline = pipeline(&[]).await;
    let undisturbed = pipeline.logits(1, &ids("Hello, world"), 6).await;
    let mut logits = pipeline.logits(0, &ids("Hello,"), 6).await;

    let other: Vec<TensorChunk> = pipeline.read_state(1).await.iter().flat_map(chunks).collect();
    let mut refused = async |slot, change: fn(&mut Vec<TensorChunk>), parts: &[&str]| {
        let mut chunks = other.clone();
        change(&mut chunks);
        let status = pipeline.stages[0].write_state(slot, chunks).await.unwrap_err();
        assert_eq!(status.code(), Code::InvalidArgument);
        assert_mentions(status.message(), parts);
    };
    refused(0, |chunks| chunks[17].data.truncate(10), &["state.5.ffn_shift", "ends after 10 bytes"]).await;
    refused(0, |chunks| chunks[16].header.as_mut().unwrap().shape = vec![64, 3, 64], &["[64, 3, 64]", "[3, 64, 64]"])
        .await;
    refused(0, |chunks| chunks[9].header.as_mut().unwrap().shape = vec![1 << 40], &["larger than"]).await;
    refused(0, |chunks| chunks[9].header.as_mut().unwrap().dtype = 0, &["no known type"]).await;
    refused(0, |chunks| chunks.truncate(17), &["no tensor", "state.5.ffn_shift"]).await;
    refused(8, |_| {}, &["no slot 8"]).await;

    let elsewhere = ReadStateRequest { assignment: ASSIGNMENT + 1, slot: 0 };
    assert_eq!(pipeline.stages[0].client.read_state(elsewhere).await.unwrap_err().code(), Code::FailedPrecondition);
    for assignment in [ASSIGNMENT, ASSIGNMENT + 1] {
        let status = send(&mut pipeline, 0, vec![Part::Step(Step { assignment, ..Default::default() })]).await;
        assert_eq!(status.code(), Code::FailedPrecondition);
    }

    logits.extend(pipeline.logits(0, &ids(" world"), 6).await);
    assert!(logits == undisturbed);
}

/// Going on after any of these could corrupt state in silence.
#[tokio::test]
async fn a_bad_step_ends_the_assignment_and_says_why() {
    let activations = |name, width| {
        chunks(&Tensor::from_f32(name, &[1, width], vec![0.; width]).unwrap()).map(Part::Activations).next().unwrap()
    };
    let whole = || vec![activations("residual", 192), activations("v_first", 192)];
    type Change = fn(&mut Step);
    let cases: [(Change, Vec<Part>, &str); 6] = [
        (|step| step.tokens[0] = 260, whole(), "id 260"),
        (|step| step.number = 1, whole(), "expected step 0"),
        (|step| step.lengths.clear(), whole(), "differ in number"),
        (|_| {}, vec![activations("residual", 192), activations("v_first", 64)], "[1, 192]"),
        (|_| {}, vec![activations("v_first", 192), activations("residual", 192)], "takes the tensors"),
        (|_| {}, vec![activations("residual", 192), Part::Step(Step::default())], "lacks its activations"),
    ];
    for (change, rest, cause) in cases {
        let mut pipeline = pipeline(&[5]).await;
        let mut step = pipeline.step(0, &[1]);
        change(&mut step);
        let parts = [Part::Step(step)].into_iter().chain(rest).map(|part| RunStepsRequest { part: Some(part) });
        let open = tokio_stream::StreamExt::chain(tokio_stream::iter(parts), tokio_stream::pending());
        let last = &mut pipeline.stages[1];
        let ending = async {
            while last.events.message().await?.is_some() {}
            Ok::<_, Status>(())
        };
        let (sent, ended) = tokio::join!(last.client.run_steps(open), ending);
        assert!(sent.is_err());
        assert_mentions(ended.unwrap_err().message(), &[cause]);
    }
}

#[tokio::test]
async fn a_stage_whose_neighbour_ends_reports_no_broken_link() {
    for ending in [0, 1] {
        let mut pipeline = pipeline(&[3]).await;
        pipeline.logits(0, &ids("Hello"), 6).await;
        drop(pipeline.stages.remove(ending).events);
        let mut reports = 0;
        while reports < 8 {
            let answer = pipeline.stages[0].events.message().await.unwrap().unwrap();
            reports += usize::from(matches!(answer.event, Some(Event::Progress(_))));
        }
    }
}
