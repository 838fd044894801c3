//! Generates the protocol code, and the descriptors that reflection serves. It needs no `protoc`.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=skein");
    let folder = PathBuf::from(env::var("OUT_DIR")?);
    for (name, file) in [("client", "skein/v1/inference.proto"), ("cluster", "skein/cluster/v1/cluster.proto")] {
        let descriptors = protox::compile([file], ["."])?;
        fs::write(folder.join(format!("{name}.bin")), descriptors.encode_to_vec())?;
        tonic_prost_build::configure().bytes(".").compile_fds(descriptors)?;
    }
    Ok(())
}
