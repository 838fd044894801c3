//! Open files: clients cannot take them all, and stalled ones give theirs back.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use skein_sdk::{Client, Code, Options};
use tempfile::NamedTempFile;

use crate::support::process::{Server, skein};
use crate::support::states::create;
use crate::support::{assert_mentions, until};

const MODELS: &str = "GET /v1/models HTTP/1.1\r\nhost: test\r\n\r\n";

/// A coordinator that starts after the shell's `ulimit` with these options, and its log.
fn serve_with_limit(limit: &str, args: &[&str]) -> (Server, NamedTempFile) {
    let log = NamedTempFile::new().unwrap();
    let mut shell = Command::new("sh");
    shell.arg("-c").arg(format!(r#"ulimit {limit}; exec "$0" serve "$@""#)).arg(skein(&[]).get_program()).args(args);
    (Server::spawn_with_log(&mut shell, File::create(&log).unwrap().into()), log)
}

/// The time limits only turn a hang into a failure.
fn connect(server: &Server, first_words: &str) -> TcpStream {
    let mut socket = TcpStream::connect(&server.address).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(25))).unwrap();
    socket.set_write_timeout(Some(Duration::from_secs(25))).unwrap();
    socket.write_all(first_words.as_bytes()).unwrap();
    socket
}

fn status_of(socket: &mut TcpStream) -> u16 {
    let mut start = [0; "HTTP/1.1 200".len()];
    socket.read_exact(&mut start).unwrap();
    str::from_utf8(&start[9..]).unwrap().parse().unwrap()
}

fn read_until_closed(mut socket: TcpStream) -> String {
    let mut bytes = Vec::new();
    if let Err(error) = socket.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

#[test]
fn a_low_soft_limit_is_raised() {
    let (server, _) = serve_with_limit("-Sn 48", &[]);
    let mut sockets: Vec<_> = (0..100).map(|_| connect(&server, MODELS)).collect();
    assert!(sockets.iter_mut().all(|socket| status_of(socket) == 200));
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_at_the_limit_leave_room_for_workers_probes_and_the_store() {
    let store = tempfile::tempdir().unwrap();
    let (server, log) = serve_with_limit("-n 128", &["--state-store", store.path().to_str().unwrap()]);
    let early = server.client().await;
    early.status().await.unwrap();

    // Five eighths of the limit are 80 connections. The early client has one, and the process may call itself.
    let mut admitted = Vec::new();
    for _ in 0..80 {
        let mut socket = connect(&server, MODELS);
        if status_of(&mut socket) == 200 {
            admitted.push(socket);
        }
    }
    assert!((78..=79).contains(&admitted.len()), "{}", admitted.len());
    assert_mentions(&read_until_closed(connect(&server, MODELS)), &["HTTP/1.1 429", "open files"]);
    let late = Client::connect_with(&server.address, Options::default().retries(0)).await.unwrap();
    let refusal = late.status().await.unwrap_err();
    assert!(refusal.code() == Code::ResourceExhausted && refusal.is_retryable(), "{refusal}");
    assert_mentions(&std::fs::read_to_string(&log).unwrap(), &["128 open files"]);

    // These are more than the room that is left, and never say a word.
    let _silent: Vec<_> = (0..30).map(|_| connect(&server, "")).collect();
    assert_eq!(status_of(&mut connect(&server, "GET /livez HTTP/1.1\r\nhost: test\r\n\r\n")), 200);
    let _worker = server.worker(&[]);
    create(&early, "", "Once").await;

    drop(admitted);
    until("a late client gets in", async || late.status().await.is_ok()).await;
}

#[test]
fn a_client_that_stalls_is_disconnected() {
    let server = Server::start(&["serve", "--reader-timeout", "0.2"]);
    let half_a_body = "POST /v1/completions HTTP/1.1\r\nhost: test\r\ncontent-type: application/json\r\n\
                       content-length: 99\r\n\r\n{";
    let stalled = ["", "PRI * HTTP/2", "GET /v1/mod", half_a_body].map(|first_words| connect(&server, first_words));
    for socket in stalled {
        assert!(!read_until_closed(socket).contains("200 OK"));
    }

    // This one asks for more than the system's buffers hold, and reads none of it.
    let mut deaf = connect(&server, "");
    let error = loop {
        if let Err(error) = deaf.write_all(b"GET /view/style.css HTTP/1.1\r\nhost: test\r\n\r\n") {
            break error;
        }
    };
    assert!(matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe), "{error}");
}
