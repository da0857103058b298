//! The device fails while each resource is made, and while each is ended.

use ferrib::sim::Profile;
use ferrib::verbs::*;
use ferrib::wire::{Gid, Lid};
use ferrib_hca::mlx5::layout::Opcode;
use ferrib_sim::internal::{Fault, Monitor, ProfileExt, Status, When};

use crate::rig::{End, PATIENCE, Rig, connect_with};

const REFUSE: Fault = Fault::Refuse(Status::InternalError);

fn reliable(pd: &ProtectionDomain) -> QueuePairBuilder {
    pd.queue_pair(QpKind::Reliable).depth(4, 4)
}

/// A node with a QP that is connected to itself, and has a receive posted and a buffer exposed.
struct Busy {
    end: End,
    pool: BufferPool,
    exposed: Exposed,
    monitor: Monitor,
}

impl Busy {
    fn new(rig: &Rig) -> Self {
        let profile = Profile::default();
        let monitor = profile.monitor();
        let mut end = End::new(rig.port_with("a", profile), reliable);
        let (pool, keys) = (end.pd.pool(8, 3).unwrap(), end.pd.keys(1).unwrap());
        let here = end.port.attributes().unwrap();
        let sending = Sending::new(0.into());
        let peer = Peer::new(Address::new(here.lid), end.qp.number(), sending.psn, here.active_mtu);
        end.qp.control().connect(&peer, &sending).unwrap();
        end.qp.post_receive(pool.take().unwrap(), 0).unwrap();
        let exposed = end.qp.expose(&keys, pool.take().unwrap(), Access::REMOTE_WRITE).unwrap();
        monitor.log_commands();
        Self { end, pool, exposed, monitor }
    }

    /// Sends a message, and checks that it ends as `expected` and that every buffer comes back.
    fn finish(self, expected: Result<(), WorkError>, case: &str) {
        let Self { mut end, pool, exposed, .. } = self;
        end.qp.post_send(SendRequest::send(pool.take().unwrap())).unwrap();
        assert_eq!([(); 2].map(|()| end.next().status()), [expected; 2], "{case}");
        drop(exposed);
        assert_eq!(pool.available(), 3, "{case}");
    }
}

type Made = Result<Box<dyn std::any::Any>>;

fn made(thing: Result<impl std::any::Any>) -> Made {
    Ok(Box::new(thing?))
}

/// What an error must call each step, and the step.
type Step = (&'static str, fn(&End) -> Made);

const STEPS: [Step; 9] = [
    ("creating a protection domain", |end| made(end.port.device().create_pd())),
    ("creating a completion queue", |end| made(end.port.device().create_cq(8))),
    ("registering 9000 bytes", |end| made(end.pd.buffer(9000))),
    ("registering 640 bytes", |end| made(end.pd.pool(64, 10))),
    ("registering 16 bytes", |end| made(end.pd.shared_region(16, Access::REMOTE_WRITE))),
    ("creating a key", |end| made(end.pd.keys(2))),
    ("shared receive queue", |end| {
        let queue = end.pd.shared_receive_queue(4, 1)?;
        made(queue.set_limit(1).and_then(|()| queue.limit()).map(|_| queue))
    }),
    ("queue pair", |end| {
        let (qp, sending) = (reliable(&end.pd).build(&end.port, &end.cq)?, Sending::new(0.into()));
        let peer =
            Peer::new(Address::new(Lid(9)), 9.into(), sending.psn, ferrib::wire::Mtu::Bytes256);
        made(qp.control().connect(&peer, &sending).map(|()| qp))
    }),
    ("queue pair", |end| {
        let qp = end.pd.queue_pair(QpKind::Datagram).build(&end.port, &end.cq)?;
        made(qp.control().attach_multicast(Gid([0xff; 16])).map(|()| qp))
    }),
];

/// The commands that `work` runs on a healthy device.
fn commands_of<T>(monitor: &Monitor, work: impl FnOnce() -> T) -> Vec<Opcode> {
    monitor.log_commands();
    monitor.take_commands();
    let _result = work();
    monitor.take_commands().iter().map(|command| Opcode(command.opcode)).collect()
}

fn fail_every_creation(fault: Fault, kind: ErrorKind, afterwards: Result<(), WorkError>) {
    let healthy_rig = Rig::new();
    let healthy = Busy::new(&healthy_rig);
    for (name, step) in STEPS {
        let opcodes = commands_of(&healthy.monitor, || step(&healthy.end).unwrap());
        assert!(!opcodes.is_empty(), "{name}");
        for (ahead, opcode) in (0..).zip(opcodes) {
            let rig = Rig::new();
            let busy = Busy::new(&rig);
            let room = busy.end.cq.handle().room();
            busy.monitor.inject(fault, When::Command(busy.monitor.command_count() + ahead));
            let error = step(&busy.end).unwrap_err();
            let text = error.to_string();
            assert!(text.contains(name) && text.contains(&format!(": {opcode}: ")), "{text}");
            assert_eq!((error.kind(), busy.end.cq.handle().room()), (kind, room), "{text}");
            assert_eq!(step(&busy.end).is_ok(), afterwards.is_ok(), "again, after {text}");
            busy.finish(afterwards, &text);
        }
    }
}

#[test]
fn a_refused_creation_harms_nothing_else() {
    fail_every_creation(REFUSE, ErrorKind::Refused, Ok(()));
}

#[test]
fn a_creation_that_never_ends_gives_the_device_up() {
    fail_every_creation(Fault::Hang, ErrorKind::DeviceFailed, Err(WorkError::DeviceFailed));
}

#[test]
fn firmware_may_die_in_any_creation() {
    fail_every_creation(Fault::Fatal, ErrorKind::DeviceFailed, Err(WorkError::DeviceFailed));
}

#[test]
fn the_device_may_vanish_in_any_creation() {
    fail_every_creation(Fault::Vanish, ErrorKind::DeviceFailed, Err(WorkError::DeviceFailed));
}

#[test]
fn after_a_completion_that_makes_no_sense_every_creation_names_it() {
    let rig = Rig::new();
    let mut busy = Busy::new(&rig);
    busy.monitor.inject(Fault::GarbledCompletion, When::Now);
    rig.runtime().sleep(std::time::Duration::from_millis(1));
    let ended = busy.end.run(SendRequest::send_inline(b"x"));
    assert_eq!(ended.status(), Err(WorkError::DeviceFailed));
    // An address handle takes no command, so this is the one way in which the device can fail it.
    let handle: Step = ("creating an address handle", |end| {
        made(end.pd.address_handle(&end.port, &Address::new(Lid(9))))
    });
    for (name, step) in STEPS.into_iter().chain([handle]) {
        let error = step(&busy.end).unwrap_err();
        let text = error.to_string();
        assert!(text.contains(name) && text.contains("has a completion for"), "{text}");
        assert_eq!(error.kind(), ErrorKind::DeviceFailed);
    }
}

/// Memory that a peer can write in each of four ways, and a QP of that peer for each.
struct Open {
    handles: Box<dyn std::any::Any>,
    pool: BufferPool,
    attempts: Vec<(QueuePair, Option<RemoteBuffer>)>,
    /// They keep the domain's keys within the peer's reach.
    _bystanders: Vec<QueuePair>,
}

fn open_to(peer: &End, end: &End) -> Open {
    let pair = |builder: QueuePairBuilder| {
        let ours = builder.build(&end.port, &end.cq).unwrap();
        let theirs = reliable(&peer.pd).build(&peer.port, &peer.cq).unwrap();
        connect_with(&ours, &theirs, |_, sending| sending.rnr_retries = 0);
        (ours, theirs)
    };
    let (pool, keys) = (end.pd.pool(64, 3).unwrap(), end.pd.keys(1).unwrap());
    let region = end.pd.shared_region(64, Access::REMOTE_WRITE).unwrap();
    let mut shared = end.pd.shared_receive_queue(1, 1).unwrap();
    let [(mut own, to_own), (first, to_first), (second, to_second)] =
        [(); 3].map(|()| pair(reliable(&end.pd)));
    let (drawing, to_drawing) = pair(reliable(&end.pd).shared_receives(&shared));
    own.post_receive(pool.take().unwrap(), 0).unwrap();
    shared.post_receive(pool.take().unwrap(), 0).unwrap();
    let exposed = own.expose(&keys, pool.take().unwrap(), Access::REMOTE_WRITE).unwrap();
    let attempts = vec![
        (to_own, None),
        (to_drawing, None),
        (to_first, Some(exposed.remote())),
        (to_second, Some(region.remote())),
    ];
    let handles = Box::new((exposed, keys, region, own, drawing, shared));
    Open { handles, pool, attempts, _bystanders: vec![first, second] }
}

/// Lets the peer try each way, and says in how many it could write.
fn attempt(peer: &mut End, attempts: &mut [(QueuePair, Option<RemoteBuffer>)]) -> usize {
    let outcomes = attempts.iter_mut().map(|(qp, remote)| {
        let bytes = &[0xee; 64];
        let write = remote.map(|remote| SendRequest::write_inline(bytes, remote));
        qp.post_send(write.unwrap_or(SendRequest::send_inline(bytes))).unwrap();
        peer.cq.wait(PATIENCE).unwrap().status()
    });
    outcomes.filter(Result::is_ok).count()
}

#[test]
fn whichever_teardown_fails_no_peer_writes_memory_that_has_come_back() {
    let nodes = || {
        let (rig, profile) = (Rig::new(), Profile::default());
        let monitor = profile.monitor();
        // The rig goes before this adapter, whose own teardown earns verdicts after a refused one.
        let end = End::new(rig.testbed.port_with("a", profile).unwrap(), reliable);
        (End::new(rig.port("b"), reliable), end, monitor, rig)
    };
    let (mut peer, end, monitor, _rig) = nodes();
    let mut open = open_to(&peer, &end);
    assert_eq!(attempt(&mut peer, &mut open.attempts), 4);
    let opcodes = commands_of(&monitor, || drop(open.handles));
    assert!([Opcode::DESTROY_MKEY, Opcode::QP_2RST].iter().all(|it| opcodes.contains(it)));

    for ((ahead, opcode), fault) in (0..)
        .zip(opcodes)
        .flat_map(|step| [REFUSE, Fault::Hang, Fault::Fatal, Fault::Vanish].map(|it| (step, it)))
    {
        let (mut peer, mut end, monitor, _rig) = nodes();
        let mut open = open_to(&peer, &end);
        monitor.inject(fault, When::Command(monitor.command_count() + ahead));
        drop(open.handles);
        while end.cq.poll().is_some() {}
        let mut ours = Vec::from_iter(std::iter::from_fn(|| open.pool.take()));
        assert_eq!(ours.len(), 3, "{fault:?} at {opcode}");
        // These would take the region's place, if that were free.
        ours.extend((0..8).filter_map(|_| end.pd.buffer(64).ok()));
        attempt(&mut peer, &mut open.attempts);
        assert!(ours.iter().all(|buffer| buffer[..] == [0; 64]), "{fault:?} at {opcode}");
    }
}

#[test]
fn a_panic_on_the_control_thread_fails_the_device() {
    struct Broken;
    impl internal::services::Service for Broken {
        fn step(&mut self, _: std::time::Instant) -> Option<std::time::Instant> {
            panic!("a broken service")
        }
    }
    let rig = Rig::threaded();
    let (mut a, _b) = rig.pair();
    let device = a.port.device().clone();
    a.qp.post_receive(a.buffer(b"x"), 0).unwrap();
    let _service = internal::services::start(&device, Broken);
    assert_eq!(a.next().status(), Err(WorkError::DeviceFailed));
    let error = device.check().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DeviceFailed);
    assert!(error.to_string().contains("panicked (a broken service)"), "{error}");
}

#[test]
fn an_error_that_passes_over_signalled_requests_flushes_them_and_spares_the_device() {
    let rig = Rig::new();
    let profile = Profile::default().errors_skip_signalled(true);
    let mut a = End::new(rig.port_with("a", profile), reliable);
    let mut b = End::new(rig.port("b"), reliable);
    // The peer has no receive, so nothing is delivered.
    for rnr_retries in [7, 0] {
        connect_with(&a.qp, &b.qp, |_, sending| sending.rnr_retries = rnr_retries);
        for tag in 0..4 {
            let request = SendRequest::send(a.buffer(b"x")).tag(tag);
            let signalled = tag == 3 || tag == 1 && rnr_retries == 7;
            a.qp.post_send(if signalled { request } else { request.unsignalled() }).unwrap();
        }
        let mut expected = [0, 1, 2, 3].map(|tag| (tag, Err(WorkError::Flushed)));
        match rnr_retries {
            0 => expected[0].1 = Err(WorkError::RnrRetriesExceeded),
            _ => a.qp.control().to_error().unwrap(),
        }
        let ended = [(); 4].map(|()| a.next());
        assert_eq!(ended.each_ref().map(|it| (it.tag(), it.status())), expected);
        assert!(ended.iter().all(|it| it.bytes() == b"x"));
        a.port.device().check().unwrap();
        [&mut a, &mut b].into_iter().for_each(|end| end.qp.reset().unwrap());
    }
}
