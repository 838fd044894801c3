//! Keys and TLS.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use skein_proto::cluster::coordinator_service_client::CoordinatorServiceClient;
use skein_proto::cluster::worker_service_client::WorkerServiceClient;
use skein_proto::cluster::*;
use skein_proto::security::Secret;
use skein_proto::transport::{Keepalive, Link};
use skein_sdk::{Client, Code, Options};
use tempfile::NamedTempFile;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::support::models::{file_with, path};
use crate::support::process::{Server, run};
use crate::support::{ask, assert_mentions, counting, endless};

async fn client(server: &Server, key: &str) -> Client {
    Client::connect_with(&server.address, Options::default().key(key).unwrap()).await.unwrap()
}

#[tokio::test]
async fn each_key_opens_only_its_own_calls_and_health_needs_none() {
    let keys = file_with("\u{feff}first-key\r\n\r\n#team\r\nsecond-key\r\n".as_bytes());
    let keys = format!("@{}", path(&keys));
    let server = Server::start(&[
        "serve",
        "--stages",
        "2",
        "--api-key",
        &keys,
        "--admin-key",
        "admin-key",
        "--cluster-token",
        "token",
    ]);
    let workers = [(); 2].map(|()| server.worker(&["--cluster-token", "token"]));
    for key in ["first-key", "second-key", "admin-key"] {
        assert_eq!(client(&server, key).await.generate(ask("Count to 3.")).await.unwrap().text, counting(3));
    }
    for stranger in [
        server.client().await,
        client(&server, "first-ke").await,
        client(&server, "#team").await,
        client(&server, "token").await,
    ] {
        let errors = [
            stranger.generate(ask("Hi")).await.unwrap_err(),
            stranger.status().await.unwrap_err(),
            stranger.plan().await.unwrap_err(),
        ];
        assert!(errors.iter().all(|error| error.code() == Code::Unauthenticated));
    }
    assert_mentions(
        &client(&server, "first-key").await.drain(&workers[0].address).await.unwrap_err().to_string(),
        &["--admin-key"],
    );
    assert_eq!(client(&server, "admin-key").await.plan().await.unwrap().len(), 1);

    for key in [None, Secret::new("first-key"), Secret::new("admin-key")] {
        let link = Link { tls: None, key };
        let [to_server, to_worker] =
            [&server, &workers[1]].map(|peer| link.connect_lazy(&peer.address, Keepalive::BRISK).unwrap());
        let (mut coordinator, mut worker) =
            (CoordinatorServiceClient::new(to_server.clone()), WorkerServiceClient::new(to_worker.clone()));
        let refusals = [
            coordinator.register(RegisterRequest::default()).await.unwrap_err(),
            coordinator.fetch_weights(FetchWeightsRequest::default()).await.unwrap_err(),
            worker.assign(AssignRequest::default()).await.unwrap_err(),
            worker.run_steps(tokio_stream::empty()).await.unwrap_err(),
            worker.read_state(ReadStateRequest::default()).await.unwrap_err(),
            worker.read_parked(ReadParkedRequest::default()).await.unwrap_err(),
        ];
        assert!(refusals.iter().all(|status| status.code() == Code::Unauthenticated), "{refusals:?}");
        for connection in [to_server, to_worker] {
            HealthClient::new(connection).check(HealthCheckRequest::default()).await.unwrap();
        }
    }
    let impostor = run(&["worker", "--coordinator", &server.address, "--cluster-token", "first-key", "--log", "debug"]);
    assert!(
        !impostor.succeeded && impostor.stderr.contains("--cluster-token") && !impostor.stderr.contains("first-key")
    );
}

#[tokio::test]
async fn one_key_cannot_fill_the_queue_of_another() {
    let server = Server::start(&[
        "serve",
        "--workers",
        "1",
        "--slots",
        "1",
        "--max-queued-requests",
        "2",
        "--api-key",
        "a",
        "--api-key",
        "b",
    ]);
    let (greedy, modest) = (client(&server, "a").await, client(&server, "b").await);
    let mut running = greedy.generate_stream(endless()).await.unwrap();
    running.next().await.unwrap();
    let _waiting = greedy.generate_stream(endless()).await.unwrap();
    assert_eq!(greedy.generate(ask("Hi")).await.unwrap_err().code(), Code::ResourceExhausted);
    assert!(modest.generate_stream(ask("Hi")).await.is_ok());
}

#[test]
fn a_server_is_not_left_open_by_accident() {
    let cases: [(&[&str], &[&str]); 6] = [
        (&["serve", "--listen", "0.0.0.0:0"], &["--api-key", "--insecure"]),
        (&["worker", "--listen", "0.0.0.0:0"], &["--cluster-token", "--insecure"]),
        (&["serve", "--listen", "127.0.0.1:0", "--api-key", "a"], &["--cluster-token"]),
        (&["serve", "--listen", "127.0.0.1:0", "--api-key", "a", "--cluster-token", "a"], &["is also"]),
        (&["serve", "--listen", "127.0.0.1:0", "--api-key", " "], &["printable"]),
        (&["serve", "--listen", "127.0.0.1:0", "--tls-mutual"], &["--tls-ca"]),
    ];
    for (args, parts) in cases {
        assert_mentions(run(args).error(), parts);
    }
}

/// An authority's certificate, and a certificate for `pool.test` from it with its key.
fn certificates() -> [NamedTempFile; 3] {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let (authority, key) =
        (CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap(), KeyPair::generate().unwrap());
    let certificate = CertificateParams::new(["pool.test".to_owned()]).unwrap().signed_by(&key, &authority).unwrap();
    [authority.pem(), certificate.pem(), key.serialize_pem()].map(|pem| file_with(pem.as_bytes()))
}

#[test]
fn every_link_works_over_mutual_tls_and_none_without_it() {
    let (ours, theirs) = (certificates(), certificates());
    let trust = ["--tls-ca", path(&ours[0]), "--tls-name", "pool.test"];
    let with = |files: &'_ [NamedTempFile; 3]| {
        ["--tls-cert".to_owned(), path(&files[1]).into(), "--tls-key".into(), path(&files[2]).into()]
    };
    let (own, foreign) = (with(&ours), with(&theirs));
    let [own, foreign] =
        [&own, &foreign].map(|identity| [&trust[..], &identity.each_ref().map(String::as_str)].concat());

    let server = Server::start(&[&["serve", "--stages", "2", "--tls-mutual"], &own[..]].concat());
    let _workers = [(); 2].map(|()| server.worker(&[&["--tls-mutual"], &own[..]].concat()));
    let chat = |flags: &[&str]| run(&[&["chat", "Count to 3.", "--server", &server.address], flags].concat());
    assert_eq!(chat(&own).stdout, counting(3) + "\n");
    for flags in [&[][..], &trust, &foreign, &[&["--tls-ca", path(&theirs[0])], &own[2..]].concat()] {
        assert_mentions(chat(flags).error(), &["coordinator"]);
    }
}
