//! A hub with one repository, whose large files are redirected to a second server, as the real one's are.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};

const LARGE: usize = 100_000;
const PAGE: usize = 2;

#[derive(Clone)]
pub(super) struct Mock {
    pub(super) hub: String,
    store: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub(super) struct State {
    repository: String,
    pub(super) files: BTreeMap<String, Vec<u8>>,
    pub(super) model_type: Option<&'static str>,
    /// The first is used up by the next request whose target contains its text.
    pub(super) faults: VecDeque<(&'static str, Fault)>,
    pub(super) requests: Vec<Request>,
}

#[derive(Clone, Copy)]
pub(super) enum Fault {
    /// With further header lines.
    Status(u16, &'static str),
    CutAfter(usize),
    /// Sends that many bytes, and then waits for the client to leave.
    StallAfter(usize),
    FlipAByte,
    IgnoreRange,
    Body(&'static str),
}

#[derive(Clone)]
pub(super) struct Request {
    pub(super) target: String,
    pub(super) from: usize,
    pub(super) authorization: Option<String>,
}

impl Mock {
    pub(super) fn start(repository: &str, files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [hub, store] = listeners.each_ref().map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        let state = State { repository: repository.into(), files: files.into_iter().collect(), ..State::default() };
        let mock = Self { hub, store, state: Arc::new(Mutex::new(state)) };
        for (listener, mock) in listeners.into_iter().map(|listener| (listener, mock.clone())) {
            std::thread::spawn(move || {
                for (stream, mock) in listener.incoming().map(|stream| (stream.unwrap(), mock.clone())) {
                    std::thread::spawn(move || mock.serve(stream));
                }
            });
        }
        mock
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Takes the requests so far, and gives those whose target contains the text.
    pub(super) fn take(&self, text: &str) -> Vec<Request> {
        self.state().requests.drain(..).filter(|request| request.target.contains(text)).collect()
    }

    fn serve(&self, mut stream: TcpStream) {
        let lines: Vec<_> =
            BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let header = |prefix| lines.iter().find_map(|line| line.strip_prefix(prefix));
        let Some(target) = header("GET ").and_then(|line| line.split(' ').next()) else { return };
        let mut request = Request {
            target: target.replace("%20", " "),
            from: header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
            authorization: header("authorization: ").map(Into::into),
        };
        let mut state = self.state();
        state.requests.push(request.clone());
        let fault = state.faults.pop_front_if(|(text, _)| target.contains(*text)).map(|(_, fault)| fault);
        if let Some(Fault::IgnoreRange) = fault {
            request.from = 0;
        }
        let (mut status, mut headers, mut body) = self.answer(&state, &request).unwrap_or((404, "".into(), vec![]));
        drop(state);

        match fault {
            Some(Fault::Status(code, lines)) => (status, headers) = (code, lines.into()),
            Some(Fault::FlipAByte) => body[0] ^= 1,
            Some(Fault::Body(text)) => body = text.into(),
            _ => {}
        }
        let head =
            format!("HTTP/1.1 {status} \r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
        if let Some(Fault::CutAfter(length) | Fault::StallAfter(length)) = fault {
            body.truncate(length);
        }
        let _ = stream.write_all(&[head.as_bytes(), &body].concat());
        if let Some(Fault::StallAfter(_)) = fault {
            let _ = stream.read(&mut [0]);
        }
    }

    fn answer(&self, state: &State, Request { target, from, .. }: &Request) -> Option<(u16, String, Vec<u8>)> {
        let (repository, commit) = (&state.repository, state.commit());
        let tree = format!("/api/models/{repository}/tree/{commit}?recursive=true");
        if *target == format!("/api/models/{repository}/revision/main") {
            let revision = json!({ "sha": commit, "config": { "model_type": state.model_type } });
            return Some((200, "".into(), revision.to_string().into()));
        }
        if let Some(rest) = target.strip_prefix(&tree) {
            let first = rest.strip_prefix("&cursor=").map_or(0, |cursor| cursor.parse().unwrap());
            let page: Value = state.files.iter().skip(first).take(PAGE).map(describe).collect();
            let next = format!("link: <{}{tree}&cursor={}>; rel=\"next\"\r\n", self.hub, first + PAGE);
            return Some((
                200,
                if first + PAGE < state.files.len() { next } else { "".into() },
                page.to_string().into(),
            ));
        }
        let asked = target.strip_prefix(&format!("/{repository}/resolve/{commit}/"));
        let name = asked.or(target.strip_prefix("/store/"))?;
        let file = state.files.get(name)?;
        Some(if asked.is_some() && file.len() >= LARGE {
            (302, format!("location: {}/store/{}\r\n", self.store, name.replace(' ', "%20")), Vec::new())
        } else if *from > 0 {
            (206, format!("content-range: bytes {from}-{}/{}\r\n", file.len() - 1, file.len()), file[*from..].into())
        } else {
            (200, "".into(), file.clone())
        })
    }
}

impl State {
    /// Adding a file makes a new commit.
    pub(super) fn commit(&self) -> String {
        format!("{:040x}", self.files.len())
    }
}

fn describe((path, bytes): (&String, &Vec<u8>)) -> Value {
    let mut file = json!({ "type": "file", "path": path, "size": bytes.len(), "oid": hash(bytes) });
    if bytes.len() >= LARGE {
        (file["oid"], file["lfs"]) = (hash(b"a pointer").into(), json!({ "oid": hash(bytes) }));
    }
    file
}

/// The name of a file's blob.
pub(super) fn hash(bytes: &[u8]) -> String {
    let hash = match bytes.len() {
        LARGE.. => digest(&SHA256, bytes),
        length => digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {length}\0").as_bytes(), bytes].concat()),
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
