//! Plain HTTP calls.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::process::Server;

/// The status and the whole response. HTTP/1.0 has no chunks.
pub(crate) fn http(address: &str, request: &str, headers: &str, body: &str) -> (u16, String) {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "{request} HTTP/1.0\r\n{headers}content-length: {}\r\n\r\n{body}", body.len()).unwrap();
    stream.read_to_string(&mut response).unwrap();
    (response.split(' ').nth(1).unwrap().parse().unwrap(), response)
}

pub(crate) fn get(address: &str, path: &str) -> (u16, String) {
    let (status, response) = http(address, &format!("GET {path}"), "", "");
    (status, response.split_once("\r\n\r\n").unwrap().1.trim_end().to_owned())
}

pub(crate) fn metric(server: &Server, series: &str) -> f64 {
    let (_, page) = get(&server.address, "/metrics");
    let value = page.lines().find_map(|line| line.strip_prefix("skein_")?.strip_prefix(series)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("no {series} in {page}")).parse().unwrap()
}
