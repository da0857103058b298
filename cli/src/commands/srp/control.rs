//! The socket at which a target or an NBD server answers `srp status` and `srp reload`.
//!
//! A client sends one line. The server words the answer, and sends it as one JSON object with
//! `output` or `error`. So any two releases understand each other.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use ferrib::srp::internal::status::Status;
use ferrib::verbs::runtime::Signal;
use serde_json::{Value, json};

use super::status;
use crate::common::{Result, SocketFile, resources, socket};

/// How long a client has to ask, and to take its answer. Others wait meanwhile.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_REQUEST: u64 = 64;
const LONGEST_ANSWER: u64 = 64 << 20;
const MOST_WAITING_RELOADS: usize = 16;
/// How long to do without a new client, as when descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub const TABLE: &str = "status table";
pub const JSON: &str = "status json";
pub const PROMETHEUS: &str = "status prometheus";
pub const RELOAD: &str = "reload";

/// Sends a request, and returns the output.
pub fn ask(path: &Path, request: &str, timeout: Duration) -> Result<String> {
    let explain = |error: io::Error| {
        let cause = match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                "nobody listens there; start `srp target` or `srp nbd` with that --control".into()
            }
            ErrorKind::PermissionDenied => "only the user who runs the server may".into(),
            ErrorKind::WouldBlock => format!("it has not answered within {timeout:?}"),
            _ => error.to_string(),
        };
        format!("cannot ask {}: {cause}", path.display())
    };
    let stream = socket::connect(path, timeout).map_err(explain)?;
    stream.set_read_timeout(Some(timeout))?;
    (&stream).write_all(format!("{request}\n").as_bytes()).map_err(explain)?;
    let answer: Value = match serde_json::from_reader(BufReader::new(stream.take(LONGEST_ANSWER))) {
        Ok(answer) => answer,
        Err(error) if error.is_io() => return Err(explain(error.into()).into()),
        Err(error) if error.is_eof() => {
            return Err(explain(io::Error::other("it has stopped")).into());
        }
        Err(_) => Value::Null,
    };
    match (answer["output"].as_str(), answer["error"].as_str()) {
        (Some(output), _) => Ok(output.into()),
        (_, Some(error)) => Err(error.into()),
        _ => Err(explain(io::Error::other("it is no control socket; name the server's --control"))
            .into()),
    }
}

/// A client that waits for its answer.
pub struct Client(UnixStream);

impl Client {
    pub fn answer(self, outcome: &Result<String>) {
        let answer = match outcome {
            Ok(output) => json!({ "output": output }),
            Err(error) => json!({ "error": error.to_string() }),
        };
        // It may have left.
        _ = (&self.0).write_all(answer.to_string().as_bytes());
    }

    fn request(&self) -> io::Result<String> {
        self.0.set_read_timeout(Some(CLIENT_TIMEOUT))?;
        self.0.set_write_timeout(Some(CLIENT_TIMEOUT))?;
        let mut line = String::new();
        BufReader::new((&self.0).take(LONGEST_REQUEST)).read_line(&mut line)?;
        Ok(line)
    }
}

/// The socket is removed when this is dropped.
pub struct ControlSocket {
    _file: SocketFile,
    listener: UnixListener,
    path: PathBuf,
}

impl ControlSocket {
    /// Clients wait until it [serves](Self::serve).
    pub fn listen(path: &Path) -> Result<Self> {
        let (_file, listener) = SocketFile::listen(path)?;
        Ok(Self { _file, listener, path: std::path::absolute(path)? })
    }

    /// Answers from a thread of its own. Clients that ask for a reload are passed on, and raise `reload`.
    pub fn serve(
        &self,
        status: impl Fn() -> Result<Status> + Send + 'static,
        reload: Option<Arc<Signal>>,
    ) -> Result<Receiver<Client>> {
        let (waiting, reloaders) = sync_channel(MOST_WAITING_RELOADS);
        let server = Server { status, reload, waiting, name: self.path.display().to_string() };
        let listener = self.listener.try_clone()?;
        resources::spawn("control", move || {
            for stream in listener.incoming() {
                stream.map_or_else(
                    |_| std::thread::sleep(ACCEPT_PAUSE),
                    |it| server.attend(Client(it)),
                );
            }
        })?;
        Ok(reloaders)
    }
}

struct Server<F> {
    status: F,
    reload: Option<Arc<Signal>>,
    waiting: SyncSender<Client>,
    name: String,
}

impl<F: Fn() -> Result<Status>> Server<F> {
    fn attend(&self, client: Client) {
        use std::sync::mpsc::TrySendError::{Disconnected, Full};
        let Ok(request) = client.request() else { return };
        let outcome = match (request.trim(), &self.reload) {
            (TABLE, _) => (self.status)().map(|it| status::table(&it)),
            (JSON, _) => (self.status)().map(|it| status::json(&it).to_string()),
            (PROMETHEUS, _) => (self.status)().map(|it| status::prometheus(&it, &self.name)),
            (RELOAD, None) => Err("only a target that was started with --config can reload".into()),
            (RELOAD, Some(reload)) => {
                return match self.waiting.try_send(client) {
                    Ok(()) => reload.raise(),
                    Err(Full(client) | Disconnected(client)) => {
                        client
                            .answer(&Err("the target is busy with other reloads, or stops".into()));
                    }
                };
            }
            (other, _) => Err(format!("the server does not know the request {other:?}").into()),
        };
        client.answer(&outcome);
    }
}
