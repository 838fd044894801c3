//! Keys and TLS.

use std::io::Write;
use std::net::TcpStream;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, ExtendedKeyUsagePurpose, IsCa, KeyPair};
use skein_proto::cluster::coordinator_service_client::CoordinatorServiceClient;
use skein_proto::cluster::worker_service_client::WorkerServiceClient;
use skein_proto::cluster::*;
use skein_proto::security::Secret;
use skein_proto::transport::{Keepalive, Link};
use skein_sdk::Code;
use tempfile::NamedTempFile;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::support::models::{file_with, path};
use crate::support::process::{Finished, Server, run, run_with, skein};
use crate::support::{ask, assert_mentions, counting, endless, until};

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
        assert_eq!(server.client_with(key).await.generate(ask("Count to 3.")).await.unwrap().text, counting(3));
    }
    for stranger in [
        server.client().await,
        server.client_with("first-ke").await,
        server.client_with("#team").await,
        server.client_with("token").await,
    ] {
        let errors = [
            stranger.generate(ask("Hi")).await.unwrap_err(),
            stranger.status().await.unwrap_err(),
            stranger.plan().await.unwrap_err(),
        ];
        assert!(errors.iter().all(|error| error.code() == Code::Unauthenticated));
    }
    assert_mentions(
        &server.client_with("first-key").await.drain(&workers[0].address).await.unwrap_err().to_string(),
        &["--admin-key"],
    );
    assert_eq!(server.client_with("admin-key").await.plan().await.unwrap().len(), 1);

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
    let (greedy, modest) = (server.client_with("a").await, server.client_with("b").await);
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
struct Pems {
    ca: NamedTempFile,
    cert: NamedTempFile,
    key: NamedTempFile,
}

impl Pems {
    fn new(change: impl FnOnce(&mut CertificateParams)) -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let mut certificate = CertificateParams::new(["pool.test".to_owned()]).unwrap();
        change(&mut certificate);
        let certificate = certificate.signed_by(&key, &authority).unwrap();
        let [ca, cert, key] =
            [authority.pem(), certificate.pem(), key.serialize_pem()].map(|pem| file_with(pem.as_bytes()));
        Self { ca, cert, key }
    }

    fn trust(&self) -> Vec<&str> {
        vec!["--tls-ca", path(&self.ca), "--tls-name", "pool.test"]
    }

    fn identity(&self) -> Vec<&str> {
        vec!["--tls-cert", path(&self.cert), "--tls-key", path(&self.key)]
    }

    fn both(&self) -> Vec<&str> {
        [self.trust(), self.identity()].concat()
    }
}

fn status(address: &str, flags: &[&str]) -> Finished {
    run(&[&["status", "--server", address], flags].concat())
}

#[test]
fn every_link_works_over_mutual_tls_and_each_caller_without_it_is_told_why() {
    let (ours, theirs) = (Pems::new(|_| {}), Pems::new(|_| {}));
    let server = Server::start(&[vec!["serve", "--stages", "2", "--tls-mutual"], ours.both()].concat());
    let _workers = [(); 2].map(|()| server.worker(&[vec!["--tls-mutual"], ours.both()].concat()));
    let chat = run(&[vec!["chat", "Count to 3.", "--server", &server.address], ours.both()].concat());
    assert_eq!(chat.stdout, counting(3) + "\n");

    let mistakes = [
        (vec![], "pass --tls-ca"),
        (ours.trust(), "pass --tls-cert and --tls-key"),
        ([ours.trust(), theirs.identity()].concat(), "--tls-cert is not from an authority"),
        ([theirs.trust(), ours.identity()].concat(), "pass the one that signed it to --tls-ca"),
        ([vec!["--tls-ca", path(&ours.ca)], ours.identity()].concat(), "--tls-name"),
    ];
    // A refused certificate must not lose its message to a race with the connection's end.
    for (flags, advice) in mistakes.iter().cycle().take(4 * mistakes.len()) {
        assert_mentions(status(&server.address, flags).error(), &["TLS", advice]);
    }

    let mut plain = TcpStream::connect(&server.address).unwrap();
    plain.write_all(b"GET /v1/models HTTP/1.1\r\nhost: test\r\n\r\n").unwrap();
    assert_mentions(&std::io::read_to_string(plain).unwrap(), &["HTTP/1.1 400", "TLS", "https://"]);
}

#[tokio::test]
async fn coordinators_call_each_other_over_tls_and_with_the_token() {
    let (pems, store) = (Pems::new(|_| {}), tempfile::tempdir().unwrap());
    let pool =
        ["serve", "--pool", "p", "--state-store", store.path().to_str().unwrap(), "--tls-mutual", "--cluster-token"];
    let start = |token| Server::start(&[&pool[..], &[token], &pems.both()].concat());
    let until_status = async |server: &Server, text: &str| {
        until(text, async || status(&server.address, &pems.both()).stdout.contains(text)).await;
    };
    let leader = start("token");
    let _worker = leader.worker(&[&["--cluster-token", "token"], &pems.both()[..]].concat());
    until_status(&leader, "is ready").await;
    let (follower, stranger) = (start("token"), start("other"));
    let chat = run(
        &[&["chat", "Count to 3.", "--temperature", "0", "--server", &follower.address], &pems.both()[..]].concat()
    );
    assert_eq!(chat.stdout.trim_end(), counting(3));
    until_status(&stranger, "--cluster-token").await;
}

#[test]
fn a_server_that_lacks_tls_or_a_good_certificate_is_named() {
    let pems = Pems::new(|_| {});
    assert_mentions(status(&Server::start(&["serve"]).address, &pems.trust()).error(), &["speak TLS", "--tls-ca"]);

    type Fault = fn(&mut CertificateParams);
    let faults: [(Fault, &str); 3] = [
        (|certificate| certificate.not_after = rcgen::date_time_ymd(2001, 1, 1), "has expired"),
        (|certificate| certificate.is_ca = IsCa::Ca(BasicConstraints::Unconstrained), "CA:FALSE"),
        (|certificate| certificate.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth], "serverAuth"),
    ];
    for (fault, cause) in faults {
        let pems = Pems::new(fault);
        let server = Server::start(&[vec!["serve"], pems.both()].concat());
        assert_mentions(status(&server.address, &pems.trust()).error(), &["TLS", cause, "--tls-cert"]);
    }
}

#[test]
fn a_wrong_file_is_named_by_its_option_before_a_server_starts() {
    let (pems, other) = (Pems::new(|_| {}), Pems::new(|_| {}));
    let encrypted = std::fs::read_to_string(&pems.key).unwrap().replace("PRIVATE KEY", "ENCRYPTED PRIVATE KEY");
    let (encrypted, der) = (file_with(encrypted.as_bytes()), file_with(b"\x30\x82\x01\xff"));
    let mistakes = [
        ([&pems.key, &pems.cert, &pems.key], "--tls-ca holds no certificate"),
        ([&pems.ca, &pems.key, &pems.cert], "--tls-cert holds no certificate"),
        ([&pems.ca, &pems.cert, &pems.cert], "--tls-key holds no"),
        ([&pems.ca, &pems.cert, &other.key], "--tls-key does not belong"),
        ([&pems.ca, &pems.cert, &encrypted], "--tls-key is encrypted"),
        ([&pems.ca, &der, &pems.key], "--tls-cert"),
    ];
    for ([ca, cert, key], cause) in mistakes {
        for role in ["serve", "worker"] {
            let files = ["--tls-ca", path(ca), "--tls-cert", path(cert), "--tls-key", path(key)];
            assert_mentions(run(&[&[role, "--listen", "127.0.0.1:0"], &files[..]].concat()).error(), &["TLS", cause]);
        }
    }
}

#[test]
fn an_https_address_needs_no_flag_if_the_system_trusts_the_server() {
    let (pems, other) = (Pems::new(|_| {}), Pems::new(|_| {}));
    let server = Server::start(&[vec!["serve"], pems.both()].concat());
    let address = format!("https://{}/", server.address);
    let trusting = |authority: &NamedTempFile| {
        let mut command = skein(&["status", "--json", "--server", &address, "--tls-name", "pool.test"]);
        run_with(command.env("SSL_CERT_FILE", path(authority)).env_remove("SSL_CERT_DIR"), b"")
    };
    assert_eq!(trusting(&pems.ca).json()["model"], "tiny");
    assert_mentions(trusting(&other.ca).error(), &["TLS", "--tls-ca"]);
    assert!(status(&address, &pems.trust()).succeeded);
    assert_mentions(status(&address.replace("https", "http"), &pems.trust()).error(), &["has no TLS", "--tls-ca"]);
}
