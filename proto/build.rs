//! Generates the protocol code, and the descriptors that reflection serves. It needs no `protoc`.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=skein");
    let folder = PathBuf::from(env::var("OUT_DIR")?);
    // The cluster's files import the clients', whose code the second round writes anew.
    let cluster = protox::compile(["skein/cluster/v1/cluster.proto", "skein/cluster/v1/peers.proto"], ["."])?;
    fs::write(folder.join("cluster.bin"), cluster.encode_to_vec())?;
    tonic_prost_build::configure().bytes(".").extern_path(".skein.v1", "crate::v1").compile_fds(cluster)?;

    let client = protox::compile(["skein/v1/inference.proto"], ["."])?;
    fs::write(folder.join("client.bin"), client.encode_to_vec())?;
    tonic_prost_build::configure().bytes(".").compile_fds(client)?;
    Ok(())
}
