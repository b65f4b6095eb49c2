//! An HTTP server on loopback that plays a store or a catalog, and their faults.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, UNIX_EPOCH};

use itertools::Itertools;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::harness::{fixture, fixtures};

#[derive(Clone, Debug)]
pub struct Request {
    /// How many came before it.
    pub index: usize,
    pub method: String,
    /// The path and query.
    pub target: String,
    pub headers: HashMap<String, String>,
    pub body: String,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    pub fn parameter(&self, name: &str) -> Option<String> {
        let mut pairs = url::form_urlencoded::parse(self.target.split_once('?')?.1.as_bytes());
        pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
    }
}

pub struct Response {
    status: u16,
    headers: String,
    body: Vec<u8>,
    fault: Option<Fault>,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Status 503.
    Fail,
    /// No answer until the client hangs up.
    Stall,
    /// Half the response, and then the connection closes.
    CutShort,
    /// Half the response, and no more until the client hangs up.
    StallHalfway,
    /// The whole response, in pieces over three seconds.
    Trickle,
}

impl Response {
    pub fn new(status: u16, body: impl ToString) -> Self {
        Response { status, headers: String::new(), body: body.to_string().into(), fault: None }
    }

    pub fn with_header(mut self, name: &str, value: &str) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }

    pub fn with_fault(self, fault: Option<Fault>) -> Self {
        match fault {
            Some(Fault::Fail) => Response::new(503, "<Error><Code>SlowDown</Code></Error>"),
            fault => Response { fault, ..self },
        }
    }

    /// A GET or HEAD of `/BUCKET/KEY`, as S3, GCS and Azure all answer it, from the folder `root`.
    pub fn object(root: &Path, request: &Request) -> Self {
        if let Some(prefix) = request.parameter("prefix") {
            return Response::listing(
                root,
                &prefix,
                &request.parameter("start-after").unwrap_or_default(),
            );
        }
        let path = request.target.split('?').next().unwrap().replace('+', "%2B");
        let (path, _) = url::form_urlencoded::parse(path.replace('=', "%3D").as_bytes())
            .into_owned()
            .next()
            .unwrap();
        let key = path.splitn(3, '/').nth(2).unwrap_or_default();
        let Ok(mut body) = std::fs::read(root.join(key)) else { return Response::new(404, "") };
        let written = std::fs::metadata(root.join(key)).and_then(|file| file.modified());
        let e_tag = written.map_or(0, |time| time.duration_since(UNIX_EPOCH).unwrap().as_nanos());
        let mut headers =
            format!("ETag: \"{e_tag}\"\r\nLast-Modified: Mon, 01 Jan 2024 00:00:00 GMT\r\n");
        let Some(range) = request.header("range").strip_prefix("bytes=") else {
            return Response { status: 200, headers, body, fault: None };
        };
        let (first, last) = range.split_once('-').unwrap();
        let (first, last): (usize, usize) = (first.parse().unwrap(), last.parse().unwrap());
        let last = last.min(body.len() - 1);
        headers += &format!("Content-Range: bytes {first}-{last}/{}\r\n", body.len());
        body = body[first..=last].to_vec();
        Response { status: 206, headers, body, fault: None }
    }

    /// S3's listing of the files in one folder.
    fn listing(root: &Path, prefix: &str, after: &str) -> Self {
        let files = std::fs::read_dir(root.join(prefix)).into_iter().flatten().flatten();
        let files = files.filter(|file| file.path().is_file());
        let keys = files.map(|file| format!("{prefix}{}", file.file_name().display()));
        let entries = keys.filter(|key| key.as_str() > after).sorted().map(|key| {
            let time = "<LastModified>2024-01-01T00:00:00Z</LastModified>";
            format!("<Contents><Key>{key}</Key><Size>1</Size>{time}</Contents>")
        });
        Response::new(200, format!("<ListBucketResult>{}</ListBucketResult>", entries.format("")))
    }

    /// An object of the bucket in which the fixtures were written.
    pub fn fixture_object(request: &Request) -> Self {
        Response::object(&fixtures(), request)
    }

    /// A REST catalog's answer, where `shop.orders` is the `appends` fixture with `extra` fields.
    pub fn catalog(request: &Request, extra: Value) -> Self {
        let file = format!("{}/metadata/v4.metadata.json", fixture("appends"));
        let metadata: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        let mut table = json!({ "metadata": metadata });
        table.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        let body = match request.target.split('?').next().unwrap() {
            "/v1/config" => json!({ "defaults": {}, "overrides": { "prefix": "a/b" } }),
            "/v1/a/b/namespaces/shop/tables/orders" => table,
            "/v1/a/b/namespaces/shop/tables" => {
                json!({ "identifiers": [{ "namespace": ["shop"], "name": "orders" }] })
            }
            _ => return Response::new(404, ""),
        };
        Response::new(200, body)
    }
}

pub struct Server {
    address: SocketAddr,
    requests: Arc<Mutex<Vec<Request>>>,
    stopped: Arc<AtomicBool>,
}

impl Server {
    pub fn start(answer: impl Fn(&Request) -> Response + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let server = Server { address, requests: Arc::default(), stopped: Arc::default() };
        let (requests, stopped) = (server.requests.clone(), server.stopped.clone());
        let answer = Arc::new(answer);
        thread::spawn(move || {
            for socket in listener.incoming().take_while(|_| !stopped.load(Ordering::SeqCst)) {
                let (answer, requests) = (answer.clone(), requests.clone());
                thread::spawn(move || serve(socket?, &requests, &*answer));
            }
        });
        server
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().clone()
    }

    /// The properties that make this server the S3 store, with dummy keys.
    pub fn s3_properties(&self) -> [(&'static str, String); 3] {
        [
            ("s3.endpoint", self.url()),
            ("s3.access-key-id", "dummy-id".to_owned()),
            ("s3.secret-access-key", "dummy-secret".to_owned()),
        ]
    }

    /// The same as flags.
    pub fn s3_flags(&self) -> [String; 3] {
        self.s3_properties().map(|(key, value)| format!("--property={key}={value}"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::SeqCst);
        TcpStream::connect(self.address).ok();
    }
}

/// Answers one request, and closes the connection.
fn serve(
    socket: TcpStream,
    requests: &Mutex<Vec<Request>>,
    answer: &dyn Fn(&Request) -> Response,
) -> io::Result<()> {
    let mut reader = BufReader::new(&socket);
    let lines = reader.by_ref().lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let Some([method, target, _]) = head
        .first()
        .and_then(|line| <[&str; 3]>::try_from(line.split(' ').collect::<Vec<_>>()).ok())
    else {
        return Ok(());
    };
    let headers = head[1..].iter().filter_map(|line| line.split_once(": "));
    let headers = headers.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect();
    let (method, target) = (method.to_owned(), target.to_owned());
    let mut request = Request { index: 0, method, target, headers, body: String::new() };
    let length = request.header("content-length").parse().unwrap_or(0);
    reader.by_ref().take(length).read_to_string(&mut request.body)?;
    {
        let mut requests = requests.lock();
        request.index = requests.len();
        requests.push(request.clone());
    }

    let Response { status, headers, mut body, fault } = answer(&request);
    let length = body.len();
    let head = format!(
        "HTTP/1.1 {status} X\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n"
    );
    if request.method == "HEAD" {
        body.clear();
    }
    let mut bytes = [head.as_bytes(), &body].concat();
    match fault {
        Some(Fault::Stall) => return io::copy(&mut reader, &mut io::sink()).map(drop),
        Some(Fault::StallHalfway) => {
            (&socket).write_all(&bytes[..head.len() + body.len() / 2])?;
            return io::copy(&mut reader, &mut io::sink()).map(drop);
        }
        Some(Fault::Trickle) => {
            return bytes.chunks(bytes.len().div_ceil(30)).try_for_each(|piece| {
                thread::sleep(Duration::from_millis(100));
                (&socket).write_all(piece)
            });
        }
        Some(_) if body.is_empty() => bytes.truncate(head.len() / 2),
        Some(_) => bytes.truncate(head.len() + body.len() / 2),
        None => {}
    }
    (&socket).write_all(&bytes)
}
