//! A real S3 server.

use std::io::Write;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Stdio};

use super::process::{Server, run_with, skein};
use super::until;

/// A command that knows that endpoint, and nothing of this machine's own settings.
pub(crate) fn with_s3(endpoint: &str, args: &[&str]) -> Command {
    let mut command = skein(args);
    let variables =
        [("ENDPOINT", endpoint), ("ALLOW_HTTP", "true"), ("ACCESS_KEY_ID", "id"), ("SECRET_ACCESS_KEY", "secret")];
    command.env_clear().env("SKEIN_BACKEND", "cpu").envs(variables.map(|(name, value)| (format!("AWS_{name}"), value)));
    command
}

/// SeaweedFS on loopback, with the bucket `states`.
pub(crate) async fn seaweed(folder: &Path) -> Option<Server> {
    let free = [(); 8].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let ports = free.map(|listener| listener.local_addr().unwrap().port());
    let parts = ["master", "volume", "filer", "s3"].into_iter().zip(ports.chunks(2));
    let flags = parts
        .flat_map(|(part, ports)| [format!("-{part}.port={}", ports[0]), format!("-{part}.port.grpc={}", ports[1])]);
    let mut command = Command::new("weed");
    command.args([
        "server",
        "-s3",
        "-dir=.",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3.ip.bind=127.0.0.1",
        "-master.telemetry=false",
    ]);
    command
        .args(["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=16", "-volume.max=32", "-volume.minFreeSpace=0"])
        .args(flags);
    command.envs([("AWS_ACCESS_KEY_ID", "id"), ("AWS_SECRET_ACCESS_KEY", "secret")]).current_dir(folder);
    let Ok(child) = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn() else {
        assert!(std::env::var_os("SKEIN_TEST_NO_SKIPS").is_none(), "`weed` is not on the PATH");
        let _ = writeln!(std::io::stderr(), "SKIPPED: the S3 test needs SeaweedFS's `weed` (see CONTRIBUTING.md)");
        return None;
    };
    let server = Server { child, address: format!("127.0.0.1:{}", ports[6]) };
    until("SeaweedFS listens", async || std::net::TcpStream::connect(&server.address).is_ok()).await;
    let mut shell = Command::new("weed");
    let shell = shell.args(["shell", &format!("-master=127.0.0.1:{}.{}", ports[0], ports[1])]).current_dir(folder);
    assert!(run_with(shell, b"s3.bucket.create -name states\n").succeeded);
    Some(server)
}
