//! The NFS client, against a scripted server.

#[allow(dead_code, reason = "the simulation and the program's tests use the rest")]
mod files;
mod server;

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use ferrib::cm::Listener;
use ferrib::nfs::rpc::{Credentials, Data, Procedure, Transport, results};
use ferrib::nfs::{AsyncClient, Cause, Client, Options, Status};
use ferrib::verbs::runtime::TaskHandle;
use ferrib::verbs::{Buffer, Port, WorkError};
use files::*;
use server::{Server, Shared};

use crate::rig::{PATIENCE, Rig};

const DELAY: u32 = 10008;
const GRACE: u32 = 10013;
const SEQ_MISORDERED: u32 = 10063;
const BAD_HIGH_SLOT: u32 = 10077;
const NOSPC: u32 = 28;
/// Many requests, the last of which ends within a word.
const LEN: usize = 20 * MAX_IO + 3;

struct Scene {
    port: Port,
    address: SocketAddr,
    shared: Arc<Mutex<Shared>>,
    _server: TaskHandle,
    rig: Rig,
}

impl Scene {
    fn new(has_private_data: bool) -> Self {
        Self::on(Rig::new(), has_private_data)
    }

    fn on(rig: Rig, has_private_data: bool) -> Self {
        let address = "192.0.2.1:20049".parse().unwrap();
        let port = rig.port("server");
        let listener = Listener::publish(&port, address).unwrap();
        let shared = Arc::new(Mutex::new(Shared { has_private_data, ..Shared::default() }));
        let server = rig.runtime().spawn("nfs", Server::new(port, listener, shared.clone()));
        Self { port: rig.port("client"), address, shared, _server: server.unwrap(), rig }
    }

    fn client(&self) -> Client {
        Client::connect(&self.port, self.address, Options::default()).unwrap()
    }

    fn server(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap()
    }

    fn script(&self, faults: &[(u32, Fault)]) {
        let script = &mut self.server().files.script;
        assert!(script.is_empty(), "{script:?} never struck");
        script.extend(faults);
    }

    fn runs(&self, op: u32) -> usize {
        self.server().files.runs(op)
    }

    fn buffer(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.port.device().create_pd().unwrap().buffer(bytes.len()).unwrap();
        buffer.copy_from_slice(bytes);
        buffer
    }
}

fn noise(len: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(len as u64);
    std::iter::repeat_with(|| random.u8(..)).take(len).collect()
}

#[test]
fn data_moves_whole_with_any_server_however_little_it_takes_at_once() {
    for (has_private_data, short) in [(true, None), (false, None), (true, Some(3001))] {
        let scene = Scene::new(has_private_data);
        scene.server().files.short = short;
        let mut client = scene.client();
        let file = client.create("/file", 0o644).unwrap();
        let mut buffer = scene.buffer(&noise(LEN + 7));
        buffer.advance(7);
        let buffer = client.write(&file, 0, buffer).unwrap();
        assert!(
            buffer[..] == noise(LEN + 7)[7..] && buffer[..] == *scene.server().files.stable("file")
        );
        assert_eq!(client.attributes(&file).unwrap().size, LEN as u64);

        let pool = scene.port.device().create_pd().unwrap().pool(2 * LEN, 1).unwrap();
        let read = client.read(&file, 5, pool.take().unwrap()).unwrap();
        assert!(read[..] == buffer[5..] && read.capacity() == 2 * LEN);
        drop(read);
        assert!(client.read(&file, LEN as u64, pool.take().unwrap()).unwrap().is_empty());
        assert!(scene.server().most_in_flight > 1);
        drop(client);
        assert_eq!([DESTROY_SESSION, DESTROY_CLIENTID].map(|op| scene.runs(op)), [1, 1]);
    }
}

#[test]
fn long_calls_and_long_replies_go_in_chunks() {
    let scene = Scene::new(false);
    (0..250).for_each(|index| _ = scene.server().files.add(format!("{index:03}").as_bytes(), b"x"));
    let mut client = scene.client();
    let long = "n".repeat(1000);
    client.rename("000", &long).unwrap();
    let root = client.lookup("/").unwrap();
    let names = client.list(&root).unwrap().into_iter().map(|it| it.name.into_string().unwrap());
    assert!(names.eq((1..250).map(|index| format!("{index:03}")).chain([long])));
}

#[test]
fn a_request_whose_reply_is_lost_takes_effect_once() {
    for fault in [Fault::Disconnect, Fault::Silence] {
        let scene = Scene::new(true);
        let mut client = scene.client();
        let ops = [OPEN, WRITE, READ, RENAME, REMOVE];
        scene.script(&ops.map(|op| (op, fault)));
        let file = client.create("old", 0o644).unwrap();
        client.write(&file, 0, scene.buffer(&noise(LEN))).unwrap();
        assert!(client.read(&file, 0, scene.buffer(&[0; LEN])).unwrap()[..] == noise(LEN));
        client.rename("old", "new").unwrap();
        client.remove("new").unwrap();
        let runs = [CREATE_SESSION, OPEN, WRITE, RENAME, REMOVE].map(|op| scene.runs(op));
        assert_eq!(runs, [1, 1, LEN.div_ceil(MAX_IO), 1, 1]);
        assert_eq!(scene.server().connections, 1 + ops.len());
    }
}

/// RFC 8881, section 2.10.6.2, allows both answers while the first copy is still running.
#[test]
fn a_repeated_request_that_is_put_off_keeps_its_session() {
    for status in [DELAY, SEQ_MISORDERED] {
        let scene = Scene::new(true);
        let mut client = scene.client();
        scene.script(&[(OPEN, Fault::Disconnect), (SEQUENCE, Fault::Status(status))]);
        client.create("file", 0o644).unwrap();
        assert_eq!([CREATE_SESSION, OPEN].map(|op| scene.runs(op)), [1, 1]);
        for status in [SEQ_MISORDERED, BAD_HIGH_SLOT] {
            scene.script(&[(SEQUENCE, Fault::Status(status))]);
            client.lookup("file").unwrap();
        }
        assert_eq!(scene.runs(CREATE_SESSION), 3, "a new request that is refused needs a new one");
    }
}

/// With the session would go the outcome of every change whose reply is yet to be repeated.
#[tokio::test(start_paused = true)]
async fn a_request_that_is_put_off_for_too_long_keeps_its_session() {
    let scene = Scene::new(true);
    let options = Options::default().timeout(Duration::from_secs(20));
    let client = AsyncClient::connect(&scene.port, scene.address, options).await.unwrap();
    let file = client.create("file", 0o644).await.unwrap();
    scene.script(&[(READ, Fault::Status(DELAY)); 1000]);
    // Others are served meanwhile, so it is not the server that has fallen silent.
    let others = async {
        for _ in 0..30 {
            tokio::time::sleep(Duration::from_secs(1)).await;
            client.lookup("file").await.unwrap();
        }
    };
    let (read, ()) = tokio::join!(client.read(&file, 0, scene.buffer(b"x")), others);
    assert!(matches!(read.unwrap_err().cause(), Cause::TimedOut { .. }));
    // A session that had been given up would be replaced for this.
    client.lookup("file").await.unwrap();
    assert_eq!(scene.runs(CREATE_SESSION), 1);
}

#[test]
fn a_write_is_repeated_if_the_server_reboots_before_it_is_stable() {
    let scene = Scene::new(true);
    let mut client = scene.client();
    let file = client.create("file", 0o644).unwrap();
    let delay = (WRITE, Fault::Status(DELAY));
    let grace = (WRITE, Fault::Status(GRACE));
    scene.script(&[delay, delay, delay, (WRITE, Fault::Reboot), grace, grace]);
    client.write(&file, 0, scene.buffer(&noise(LEN))).unwrap();
    assert!(scene.server().files.stable("file") == noise(LEN));

    // Here every WRITE has been answered before the reboot.
    let pending = client.start_write(&file, 0, scene.buffer(&noise(2 * MAX_IO)));
    scene.rig.runtime().sleep(Duration::from_secs(1));
    scene.server().files.reboot();
    pending.wait().unwrap();
    assert!(scene.server().files.stable("file")[..2 * MAX_IO] == noise(2 * MAX_IO));
}

#[test]
fn a_started_write_is_committed_before_later_ones_are_sent_whichever_is_awaited() {
    let scene = Scene::new(true);
    let mut client = scene.client();
    let files = ["a", "b", "c"].map(|name| client.create(name, 0o644).unwrap());
    let mut start =
        || files.each_ref().map(|file| client.start_write(file, 0, scene.buffer(&noise(LEN))));

    let [a, b, c] = start();
    c.wait().unwrap();
    assert!(["a", "b"].iter().all(|name| scene.server().files.stable(name) == noise(LEN)));
    assert_eq!([a, b].map(|write| write.wait().unwrap().len()), [LEN; 2]);
    assert_eq!(scene.runs(COMMIT), 3);

    let [a, _b, _c] = start();
    a.wait().unwrap();
    assert_eq!(scene.server().files.named("c").bytes_written, LEN);
}

#[test]
fn threads_that_each_wait_for_a_transfer_all_see_its_end() {
    let scene = Scene::on(Rig::threaded(), true);
    let mut client = scene.client();
    let files = ["a", "b", "c", "d"].map(|name| client.create(name, 0o644).unwrap());
    let (client, data) = (Arc::new(Mutex::new(client)), noise(2 * MAX_IO));
    let (done, ends) = std::sync::mpsc::channel();
    let round = Arc::new(std::sync::Barrier::new(files.len()));
    let threads = files.map(|file| {
        let (client, round, done) = (client.clone(), round.clone(), done.clone());
        let mut buffer = scene.buffer(&data);
        std::thread::spawn(move || {
            for _ in 0..100 {
                // The last reply of a round is followed by none that would wake a thread by chance.
                round.wait();
                let write = client.lock().unwrap().start_write(&file, 0, buffer);
                buffer = write.wait().unwrap();
            }
            done.send(()).unwrap();
        })
    });
    for _ in &threads {
        ends.recv_timeout(PATIENCE).expect("a thread waits for a reply that has come");
    }
    threads.into_iter().for_each(|thread| thread.join().unwrap());
    assert_eq!(scene.runs(COMMIT), 4 * 100);
}

#[test]
fn a_dropped_write_frees_its_buffer_and_sends_no_more() {
    let scene = Scene::new(true);
    let mut client = scene.client();
    let file = client.create("file", 0o644).unwrap();
    let pool = scene.port.device().create_pd().unwrap().pool(LEN, 1).unwrap();
    drop(client.start_write(&file, 0, pool.take().unwrap()));
    assert!((1..LEN as u64).contains(&client.attributes(&file).unwrap().size));
    assert_eq!((scene.runs(COMMIT), pool.available()), (0, 1));
}

#[test]
fn a_commit_fails_once_a_reboot_has_lost_writes() {
    let scene = Scene::new(true);
    let mut client = scene.client();
    let file = client.create("file", 0o644).unwrap();
    client.write_uncommitted(&file, 0, scene.buffer(b"one")).unwrap();
    client.commit(&file).unwrap();
    scene.server().files.reboot();
    client.write_uncommitted(&file, 3, scene.buffer(b"two")).unwrap();
    client.commit(&file).unwrap();
    client.write_uncommitted(&file, 6, scene.buffer(b"lost")).unwrap();
    scene.server().files.reboot();
    for _ in 0..2 {
        assert!(matches!(client.commit(&file).unwrap_err().cause(), Cause::WritesLost));
    }
    assert_eq!(scene.server().files.stable("file"), b"onetwo");
}

#[test]
fn a_change_that_may_have_been_made_is_not_sent_again() {
    let scene = Scene::new(true);
    let mut client = scene.client();
    scene.script(&[(OPEN, Fault::Status(GRACE)), (CLOSE, Fault::Status(DELAY))]);
    client.create("file", 0o644).unwrap();
    scene.script(&[(REMOVE, Fault::Reboot)]);
    assert!(matches!(client.remove("file").unwrap_err().cause(), Cause::OutcomeUnknown));
    assert_eq!([OPEN, REMOVE].map(|op| scene.runs(op)), [1, 1]);
    assert_eq!(client.lookup("file").unwrap_err().status(), Some(Status::NOENT));
}

#[test]
fn a_server_cannot_reach_the_buffer_of_a_call_that_has_ended() {
    for invalidates in [true, false] {
        let scene = Scene::new(invalidates);
        scene.server().files.add(b"file", b"data");
        let mut client = scene.client();
        let file = client.lookup("file").unwrap();
        let buffer = client.read(&file, 0, scene.buffer(&[0; 4])).unwrap();
        scene.server().reuses_key = true;
        client.attributes(&file).unwrap();
        assert_eq!(&buffer[..], b"data");
        assert_eq!(scene.server().failures.first(), Some(&WorkError::RemoteAccess));

        scene.server().failures.clear();
        let _kept = client.write_uncommitted(&file, 0, scene.buffer(&noise(MAX_IO))).unwrap();
        scene.server().reuses_key = true;
        client.attributes(&file).unwrap();
        assert_eq!(scene.server().failures.first(), Some(&WorkError::RemoteAccess));
    }
}

#[test]
fn the_transport_carries_another_programs_calls() {
    let scene = Scene::new(false);
    let mut transport = Transport::open(&scene.port, scene.address).unwrap();
    let deadline = scene.rig.runtime().deadline(PATIENCE);
    let turn = |transport: &mut Transport| {
        assert!(scene.rig.runtime().now() < deadline);
        transport.wait(Duration::from_millis(10)).unwrap();
        transport.poll().unwrap()
    };
    // Inline both ways, and then in a read chunk and a reply chunk.
    for len in [8, 8000] {
        while !transport.has_room() {
            assert!(turn(&mut transport).is_none());
        }
        let mut call = Procedure::new(ECHO, 1, 1).call(len as u32, &Credentials::new(0, 0, &[]));
        call.extend(noise(len));
        let result = Data::Result(scene.buffer(&[0; MAX_IO]));
        transport.call(&call, len + 24, Some(result)).unwrap();
        let reply = std::iter::repeat_with(|| turn(&mut transport)).flatten().next().unwrap();
        assert_eq!((reply.xid, reply.written), (len as u32, len));
        assert!(results(&reply.message.unwrap()).unwrap() == noise(len));
        assert!(reply.data.unwrap()[..len] == noise(len));
    }
}

#[test]
fn a_pulled_cable_is_outlasted_until_the_timeout() {
    let scene = Scene::new(true);
    scene.server().files.add(b"file", &noise(LEN));
    let mut client = scene.client();
    let file = client.lookup("file").unwrap();
    let pool = scene.port.device().create_pd().unwrap().pool(LEN, 1).unwrap();
    scene.rig.testbed.fabric().set_cable("server", false).unwrap();
    let error = client.read(&file, 0, pool.take().unwrap()).unwrap_err();
    assert!(matches!(error.cause(), Cause::TimedOut { .. }), "{error}");
    scene.rig.testbed.fabric().set_cable("server", true).unwrap();
    assert!(client.read(&file, 0, pool.take().unwrap()).unwrap()[..] == noise(LEN));
}

/// The QP's own retries would last for 26 s.
#[test]
fn a_silent_adapter_is_left_within_ten_seconds_and_a_slow_server_is_not() {
    let scene = Scene::new(true);
    let options = Options::default().timeout(Duration::from_secs(60));
    let mut client = Client::connect(&scene.port, scene.address, options).unwrap();
    let runtime = scene.rig.runtime();
    let mut seconds_for_lookup = |faults: &[(u32, Fault)]| {
        let start = runtime.now();
        scene.script(faults);
        client.lookup("missing").unwrap_err();
        (runtime.now() - start).as_secs()
    };
    assert!(seconds_for_lookup(&[(LOOKUP, Fault::Silence)]) >= 20);

    // Every packet is lost that goes to the first QP seen, and the CM's go to QP 1.
    let mut dead = None;
    scene.rig.testbed.fabric().drop_packets(move |packet| {
        let qp = u32::from_be_bytes([0, packet[13], packet[14], packet[15]]);
        qp > 1 && *dead.get_or_insert(qp) == qp
    });
    assert!((6..10).contains(&seconds_for_lookup(&[])));
    assert_eq!(scene.server().connections, 3);
    assert_eq!(scene.runs(CREATE_SESSION), 1);
}

#[test]
fn refusals_and_malformed_replies_are_errors_that_explain() {
    let scene = Scene::new(true);
    let explains = |error: ferrib::nfs::Error, kind, text: &str| {
        assert!(error.to_string().contains(text), "{error}");
        assert_eq!(std::io::Error::from(error).kind(), kind);
    };
    let connect = |address| Client::connect(&scene.port, address, Options::default()).unwrap_err();
    explains(connect("192.0.2.1:2049".parse().unwrap()), ErrorKind::ConnectionRefused, "rdma=y");
    scene.script(&[(EXCHANGE_ID, Fault::Deny(5))]);
    explains(connect(scene.address), ErrorKind::PermissionDenied, "privileged source port");

    let mut client = scene.client();
    let file = client.create("file", 0o644).unwrap();
    scene.script(&[
        (LOOKUP, Fault::Status(1)),
        (WRITE, Fault::Status(NOSPC)),
        (READ, Fault::Truncate),
    ]);
    explains(client.lookup("file").unwrap_err(), ErrorKind::PermissionDenied, "`insecure`");
    let full = client.write(&file, 0, scene.buffer(&noise(LEN))).unwrap_err();
    explains(full, ErrorKind::StorageFull, "disk is full");
    explains(
        client.read(&file, 0, scene.buffer(b"x")).unwrap_err(),
        ErrorKind::InvalidData,
        "malformed",
    );
    scene.server().files.add(b"../escape", b"");
    let root = client.lookup("/").unwrap();
    explains(client.list(&root).unwrap_err(), ErrorKind::InvalidData, "no name");
    scene.script(&[(READDIR, Fault::Status(DELAY)); 1000]);
    explains(client.list(&root).unwrap_err(), ErrorKind::TimedOut, "busy");
}

#[tokio::test(start_paused = true)]
async fn tasks_share_a_session_through_faults_and_dropped_futures() {
    let scene = Scene::new(true);
    let client =
        AsyncClient::connect(&scene.port, scene.address, Options::default()).await.unwrap();
    let mut files = Vec::new();
    for len in (1..5).map(|index| index * 10_001) {
        files.push((len, client.create(len.to_string(), 0o644).await.unwrap()));
    }
    scene.script(&[(WRITE, Fault::Disconnect), (WRITE, Fault::Reboot), (READ, Fault::Disconnect)]);
    let mut tasks = tokio::task::JoinSet::new();
    for (len, file) in files {
        let (client, from, to) =
            (client.clone(), scene.buffer(&noise(len)), scene.buffer(&vec![0; len]));
        tasks.spawn(async move {
            client.write(&file, 0, from).await.unwrap();
            assert!(client.read(&file, 0, to).await.unwrap()[..] == noise(len));
        });
    }
    tasks.join_all().await;

    let file = client.lookup("40004").await.unwrap();
    let pool = scene.port.device().create_pd().unwrap().pool(LEN, 1).unwrap();
    scene.script(&[(READ, Fault::Silence)]);
    let read = client.read(&file, 0, pool.take().unwrap());
    assert!(tokio::time::timeout(Duration::from_secs(1), read).await.is_err());
    assert_eq!(pool.available(), 0);
    tokio::time::sleep(Duration::from_secs(120)).await;
    assert_eq!(pool.available(), 1);

    client.clone().close().await;
    assert_eq!(scene.runs(DESTROY_CLIENTID), 1);
    assert!(client.lookup("/").await.is_err());
}
