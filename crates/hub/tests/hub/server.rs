//! A Hub on loopback that misbehaves on request. It serves the repository `o/m`, and `o/old-name` as a redirect to it.
//! Like the real one, it redirects `.bin` files to storage on another origin and other files to a path of its own.

use std::collections::{HashMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

/// What goes wrong with one GET of a file's bytes.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    CutAfter(usize),
    StallAfter(usize),
    IgnoreRange,
    WrongRange,
    FlipByte,
    ExtraBytes,
    Status(u16),
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub offset: usize,
    pub authorization: Option<String>,
    pub to_storage: bool,
}

#[derive(Default)]
pub struct State {
    pub main: String,
    pub commits: HashMap<String, HashMap<String, Vec<u8>>>,
    pub faults: VecDeque<Fault>,
    /// A status and headers that replace every answer.
    pub canned: Option<(u16, String)>,
    /// Answers 404 without the headers that say what is missing, as mirrors do.
    pub bare_404: bool,
    pub log: Vec<Request>,
    storage_url: String,
}

pub struct Server {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Server {
    pub fn start() -> Server {
        let state = Arc::new(Mutex::new(State::default()));
        let storage_url = listen(state.clone(), true);
        state.lock().unwrap().storage_url = storage_url;
        Server { url: listen(state.clone(), false), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn push(&self, commit: &str, files: &[(&str, &[u8])]) {
        let mut state = self.state();
        state.main = commit.into();
        state.commits.insert(commit.into(), files.iter().map(|&(name, bytes)| (name.into(), bytes.into())).collect());
    }

    /// The offset of each GET that reached storage since the last call.
    pub fn take_downloads(&self) -> Vec<usize> {
        self.state().log.drain(..).filter(|r| r.to_storage && r.method == "GET").map(|r| r.offset).collect()
    }
}

pub fn etag(file: &str, bytes: &[u8]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
    let hex: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    if file.ends_with(".bin") { hex } else { hex[..40].into() }
}

fn listen(state: Arc<Mutex<State>>, is_storage: bool) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let state = state.clone();
            thread::spawn(move || serve(stream, &state, is_storage));
        }
    });
    url
}

fn serve(mut stream: TcpStream, state: &Mutex<State>, to_storage: bool) -> Option<()> {
    let lines: Vec<_> = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|l| !l.is_empty()).collect();
    let header = |prefix| lines.iter().find_map(|line| line.strip_prefix(prefix));
    let mut words = lines.first()?.split(' ');
    let request = Request {
        method: words.next()?.into(),
        path: words.next()?.into(),
        offset: header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
        authorization: header("authorization: ").map(Into::into),
        to_storage,
    };
    let Reply { status, headers, body, fault } = state.lock().unwrap().answer(&request);

    let head = format!("HTTP/1.1 {status} -\r\n{headers}content-length: {}\r\nconnection: close\r\n\r\n", body.len());
    let sent = match fault {
        _ if request.method == "HEAD" => 0,
        Some(Fault::CutAfter(count) | Fault::StallAfter(count)) => count,
        _ => body.len(),
    };
    stream.write_all(&[head.as_bytes(), &body[..sent]].concat()).ok()?;
    if let Some(Fault::StallAfter(_)) = fault {
        stream.read_to_end(&mut Vec::new()).ok()?;
    }
    Some(())
}

struct Reply {
    status: u16,
    headers: String,
    body: Vec<u8>,
    fault: Option<Fault>,
}

fn empty(status: u16, headers: String) -> Reply {
    Reply { status, headers, body: Vec::new(), fault: None }
}

impl State {
    fn answer(&mut self, request: &Request) -> Reply {
        self.log.push(request.clone());
        if let Some((status, headers)) = self.canned.clone() {
            return empty(status, headers);
        }
        if let Some(files) = request.path.strip_prefix("/api/models/o/m/revision/").and_then(|at| self.commits.get(at))
        {
            let siblings: Vec<_> = files.keys().map(|name| serde_json::json!({"rfilename": name})).collect();
            return contents(
                serde_json::json!({"siblings": siblings}).to_string().as_bytes(),
                0,
                self.faults.pop_front(),
            );
        }
        let parts: Vec<_> = request.path.splitn(6, '/').collect();
        let ["", "o", name, route, revision, escaped_file] = parts[..] else { return empty(400, String::new()) };
        let file = percent_encoding::percent_decode_str(escaped_file).decode_utf8_lossy();
        let commit = if ["main", "refs%2Fpr%2F1"].contains(&revision) { &self.main } else { revision };
        let missing = |headers: String| empty(404, if self.bare_404 { String::new() } else { headers });

        match name {
            "m" => {}
            "old-name" => return empty(307, format!("location: /o/m/resolve/{revision}/{escaped_file}\r\n")),
            _ => return missing("x-error-code: RepoNotFound\r\n".into()),
        }
        let Some(files) = self.commits.get(commit) else { return missing("x-error-code: RevisionNotFound\r\n".into()) };
        let Some(bytes) = files.get(&*file) else {
            return missing(format!("x-error-code: EntryNotFound\r\nx-repo-commit: {commit}\r\n"));
        };
        if route == "bytes" {
            let fault = if request.method == "GET" { self.faults.pop_front() } else { None };
            return contents(bytes, request.offset, fault);
        }

        let mut headers = format!("x-repo-commit: {commit}\r\nx-linked-etag: \"{}\"\r\n", etag(&file, bytes));
        let mut origin = "";
        if file.ends_with(".bin") {
            headers += &format!("x-linked-size: {}\r\n", bytes.len());
            origin = &self.storage_url;
        }
        empty(302, format!("{headers}location: {origin}/o/m/bytes/{commit}/{escaped_file}\r\n"))
    }
}

fn contents(bytes: &[u8], offset: usize, fault: Option<Fault>) -> Reply {
    let start = match fault {
        Some(Fault::Status(status)) => return empty(status, String::new()),
        Some(Fault::IgnoreRange) => 0,
        Some(Fault::WrongRange) => offset + 1,
        _ => offset,
    };
    let mut body = bytes[start..].to_vec();
    match fault {
        Some(Fault::FlipByte) => body[0] ^= 1,
        Some(Fault::ExtraBytes) => body.extend([0; 100]),
        _ => {}
    }
    let mut headers = String::from("etag: \"storage-etag\"\r\n");
    if start > 0 {
        headers += &format!("content-range: bytes {start}-{}/{}\r\n", bytes.len() - 1, bytes.len());
    }
    Reply { status: if start > 0 { 206 } else { 200 }, headers, body, fault }
}
