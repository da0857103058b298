//! NFS: tasks share a session, and each checks every outcome against what the server then has.

#[path = "../stack/nfs/files.rs"]
#[allow(dead_code, reason = "the stack's tests use the rest")]
mod files;
#[path = "../stack/nfs/server.rs"]
mod server;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fastrand::Rng;
use ferrib::cm::Listener;
use ferrib::nfs::{self, AsyncClient, Cause, File, Options, PORT};
use ferrib::verbs::runtime::TaskHandle;
use ferrib::verbs::{Buffer, BufferPool, Port, lock};
pub use files::{COMMIT, Fault, MAX_IO, OPEN, READ, REMOVE, RENAME, WRITE};
use server::{Server, Shared};
use tokio::runtime::Handle;

use super::directory::SERVER_ADDRESS;
use super::tasks::Tasks;
use super::{Outcome, SERVER, Workload, network};
use crate::rig::noise;

/// Each worker has a file of its own. The first needs no COMMIT.
const LENS: [usize; 3] = [1001, MAX_IO + 1, 3 * MAX_IO];
/// The worker after those changes names.
const NAMER: usize = LENS.len();
const DELAY: Fault = Fault::Status(10008);
const GRACE: Fault = Fault::Status(10013);

/// What outlasts both programs.
#[derive(Clone, Default)]
pub struct Ledger {
    server: Arc<Mutex<Shared>>,
    /// The last write to each file, unless its outcome is unknown.
    versions: Arc<Mutex<[Option<u64>; LENS.len()]>>,
}

impl Ledger {
    pub fn server(&self) -> MutexGuard<'_, Shared> {
        lock(&self.server)
    }

    fn check_stable(&self, index: usize) {
        let Some(version) = lock(&self.versions)[index] else { return };
        let is_there =
            self.server().files.stable(&index.to_string()) == noise(LENS[index], version);
        assert!(is_there, "write {version} to file {index} is lost or overtaken");
    }

    fn sessions(&self) -> usize {
        self.server().files.runs(files::CREATE_SESSION)
    }

    fn boots(&self) -> u32 {
        self.server().files.boots
    }

    async fn write(&self, it: &Session, index: usize, version: u64) -> nfs::Result<()> {
        let file = it.client.lookup(index.to_string()).await?;
        self.check_stable(index);
        let written = || self.server().files.named(&index.to_string()).bytes_written;
        let (sessions, boots, before) = (self.sessions(), self.boots(), written());
        lock(&self.versions)[index] = None;
        let outcome = it.store(&file, noise(LENS[index], version), version.is_multiple_of(2)).await;
        if outcome.as_ref().is_err_and(|error| matches!(error.cause(), Cause::WritesLost)) {
            assert!(self.boots() > boots, "no write was lost");
        }
        outcome?;
        let is_once = written() - before == LENS[index];
        assert!(is_once || self.sessions() > sessions, "a write took effect twice in one session");
        lock(&self.versions)[index] = Some(version);
        self.check_stable(index);
        Ok(())
    }

    async fn read(&self, it: &Session, index: usize) -> nfs::Result<()> {
        let file = it.client.lookup(index.to_string()).await?;
        let buffer = it.client.read(&file, 0, it.buffer(&vec![0; LENS[index]])).await?;
        let version = lock(&self.versions)[index];
        let is_right = version.is_none_or(|version| buffer[..] == noise(LENS[index], version));
        assert!(is_right, "file {index} does not read as its last write, {version:?}");
        Ok(())
    }

    /// Takes the next step of create, rename and remove. The server refuses any that runs twice.
    async fn change_name(&self, it: &Session) -> nfs::Result<()> {
        // After this, no request that has failed can still run.
        it.client.lookup("/").await?;
        let stage = || {
            let names = &self.server().files.names;
            ["made", "moved"].map(|name| names.contains_key(name.as_bytes()))
        };
        let (before, boots) = (stage(), self.boots());
        let (outcome, after) = match before {
            [false, false] => (it.client.create("made", 0o600).await.map(drop), [true, false]),
            [true, _] => (it.client.rename("made", "moved").await, [false, true]),
            [false, true] => (it.client.remove("moved").await, [false, false]),
        };
        match outcome.as_ref().map_err(nfs::Error::cause) {
            Ok(()) => assert_eq!(stage(), after, "a change of names is lost"),
            Err(Cause::OutcomeUnknown) => assert!(self.boots() > boots, "no session was lost"),
            Err(Cause::TimedOut { .. }) => {}
            Err(cause) => assert_eq!(stage(), before, "a change was made, and failed: {cause}"),
        }
        outcome
    }
}

#[derive(Clone)]
struct Session {
    client: AsyncClient,
    buffers: BufferPool,
}

impl Session {
    fn buffer(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.buffers.take().expect("a buffer has not come back");
        buffer.set_contents(bytes).unwrap();
        buffer
    }

    async fn store(&self, file: &File, bytes: Vec<u8>, in_one_call: bool) -> nfs::Result<()> {
        if in_one_call {
            return self.client.write(file, 0, self.buffer(&bytes)).await.map(drop);
        }
        self.client.write_uncommitted(file, 0, self.buffer(&bytes)).await?;
        self.client.commit(file).await
    }
}

enum Ended {
    Connecting(Option<Session>),
    Work { worker: usize, outcome: nfs::Result<()> },
}

struct Client {
    tasks: Tasks<Ended>,
    session: Option<Session>,
    is_busy: [bool; NAMER + 1],
}

pub struct Nfs {
    pub ledger: Ledger,
    server: Option<TaskHandle>,
    client: Option<Client>,
    /// On the system's clock each of the server's faults would cost seconds.
    has_faults: bool,
    seed: u64,
    successes: u64,
}

impl Nfs {
    pub fn new(seed: u64) -> Self {
        let ledger = Ledger::default();
        ledger.server().has_private_data = !seed.is_multiple_of(5);
        ledger.server().files.short = (seed % 7 == 6).then_some(5000);
        (0..NAMER).for_each(|it| _ = ledger.server().files.add(it.to_string().as_bytes(), &[]));
        Self { ledger, server: None, client: None, has_faults: false, seed, successes: 0 }
    }

    fn connect(&self, port: &Port, executor: &Handle) -> Outcome<Client> {
        let buffers = port.device().create_pd()?.pool(3 * MAX_IO, LENS.len())?;
        let address = [SERVER_ADDRESS, network::ADDRESSES[SERVER].into()][self.seed as usize % 2];
        let timeout = Duration::from_secs([30, 10, 60][self.seed as usize % 3]);
        let (port, options) = (port.clone(), Options::default().timeout(timeout));
        let mut tasks = Tasks::on(executor);
        tasks.spawn(async move {
            let client = AsyncClient::connect(&port, SocketAddr::new(address, PORT), options).await;
            let client = client.inspect_err(note_failure).ok();
            Ended::Connecting(client.map(|client| Session { client, buffers }))
        });
        Ok(Client { tasks, session: None, is_busy: Default::default() })
    }

    fn act(&mut self, random: &mut Rng) {
        if self.has_faults && random.u8(..16) == 0 {
            let op = random.choice([OPEN, RENAME, REMOVE, READ, WRITE, WRITE, COMMIT]).unwrap();
            let endings = [Fault::Disconnect, Fault::Reboot, Fault::RebootFirst, Fault::Silence];
            let fault = random.choice([&endings[..], &[Fault::Disconnect, DELAY, GRACE]].concat());
            self.ledger.server().files.script = [(op, fault.unwrap())].into();
        }
        let Some(Client { tasks, session: Some(session), is_busy }) = &mut self.client else {
            return;
        };
        let worker = random.usize(..=NAMER);
        if std::mem::replace(&mut is_busy[worker], true) {
            return;
        }
        let (ledger, session) = (self.ledger.clone(), session.clone());
        let version = (random.u8(..3) > 0).then(|| random.u64(..));
        tasks.spawn(async move {
            let outcome = match (worker, version) {
                (NAMER, _) => ledger.change_name(&session).await,
                (_, Some(version)) => ledger.write(&session, worker, version).await,
                (_, None) => ledger.read(&session, worker).await,
            };
            Ended::Work { worker, outcome }
        });
    }
}

/// The server refuses nothing that is asked of it once, and makes no mistake.
fn note_failure(error: &nfs::Error) {
    tracing::info!("{error}");
    let is_wrong =
        matches!(error.cause(), Cause::Status(_) | Cause::Malformed(_) | Cause::Invalid(_));
    assert!(!is_wrong, "a request went wrong or took effect twice: {error}");
}

impl Workload for Nfs {
    fn start(&mut self, side: usize, port: &Port, executor: &Handle) -> Outcome {
        match side {
            SERVER if self.server.is_none() => {
                let listener = Listener::bind_ip(port, ([0, 0, 0, 0], PORT).into())?;
                let server = Server::new(port.clone(), listener, Arc::clone(&self.ledger.server));
                let runtime = port.device().runtime();
                self.server = Some(runtime.spawn("nfs", server)?);
                self.has_faults = runtime.is_virtual();
            }
            SERVER => {}
            _ if self.client.is_none() => self.client = Some(self.connect(port, executor)?),
            _ => {}
        }
        Ok(())
    }

    fn stop(&mut self, side: usize) {
        match side {
            SERVER => {
                self.server = None;
                self.ledger.server().files.reboot();
            }
            _ => self.client = None,
        }
    }

    fn step(&mut self, random: Option<&mut Rng>) {
        self.server.iter().for_each(|server| server.check().unwrap());
        self.ledger.server().failures.clear();
        while let Some(client) = &mut self.client
            && let Some(ended) = client.tasks.next_ended()
        {
            match ended {
                Ended::Connecting(None) => self.client = None,
                Ended::Connecting(session) => client.session = session,
                Ended::Work { worker, outcome } => {
                    client.is_busy[worker] = false;
                    self.successes += u64::from(outcome.inspect_err(note_failure).is_ok());
                }
            }
        }
        random.into_iter().for_each(|random| self.act(random));
    }

    fn successes(&self) -> u64 {
        self.successes
    }

    fn unsettled(&self) -> Option<String> {
        (0..NAMER).for_each(|index| self.ledger.check_stable(index));
        let Some(Client { session: Some(session), is_busy, .. }) = &self.client else {
            return Some("has no session".into());
        };
        (is_busy.contains(&true) || session.buffers.available() < LENS.len())
            .then(|| format!("has busy workers, {is_busy:?}, or lacks a buffer"))
    }
}
