//! Random traffic through a faulty fabric. RC must deliver each message once and in order, and
//! every buffer must come back once.
//!
//! `FERRIB_TRANSPORT_ROUNDS=N` runs more seeds than the usual few.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use fastrand::Rng;
use ferrib::sim::{Fabric, Faults, LinkLayer};
use ferrib::verbs::runtime::Runtime;
use ferrib::verbs::*;
use ferrib::wire::{Mtu, Psn};
use ferrib_sim::internal::FabricExt;

use crate::rig::{End, PATIENCE, Rig, noise};

const DEPTH: usize = 16;
const INLINE: usize = 200;

/// What one run sends.
#[derive(Clone, Copy)]
struct Plan {
    seed: u64,
    /// Empty sends that go first, to move the queues' counters on.
    prelude: usize,
    requests: u64,
    longest: usize,
    mtu: Mtu,
    faults: Faults,
}

/// What a completion must say.
#[derive(Debug, Default, PartialEq)]
struct Expected {
    bytes: Option<Vec<u8>>,
    immediate: Option<u32>,
    fetched: Option<u64>,
}

/// One end, as requester and as responder.
struct Side {
    end: End,
    pool: BufferPool,
    region: SharedRegion,
    /// What the peer's region holds once all that is posted has been carried out.
    shadow: Vec<u8>,
    posted: u64,
    /// By tag, in order.
    sends: VecDeque<(u64, Expected)>,
    /// What the peer has sent.
    arrivals: VecDeque<Expected>,
    /// A read may see later writes unless they are fenced.
    needs_fence: bool,
}

impl Side {
    fn new(end: End, plan: &Plan) -> Self {
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        let len = plan.longest + 4096;
        Self {
            pool: end.pd.pool(plan.longest, 2 * DEPTH).unwrap(),
            region: end.pd.shared_region(len, access).unwrap(),
            shadow: vec![0; len],
            posted: 0,
            sends: VecDeque::new(),
            arrivals: VecDeque::new(),
            needs_fence: false,
            end,
        }
    }

    fn buffer(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.pool.take().expect("buffers come back");
        buffer.set_contents(bytes).unwrap();
        buffer
    }

    /// Posts a random request, and tells both ends what to expect of it.
    fn post(&mut self, peer: &mut Side, plan: &Plan, random: &mut Rng) {
        let len = random_len(plan, random);
        let bytes = noise(len, random.u64(..));
        let at = random.usize(..=self.shadow.len() - len.max(8)) & !(random.usize(..2) * 7);
        let far =
            |at: usize, len: usize| peer.region.remote().slice(at as u64, len as u64).unwrap();
        let (kind, inline) = (random.u8(..6), len <= INLINE && random.bool());
        let immediate = (kind < 4 && random.bool()).then(|| random.u32(..));
        let mut expected = Expected::default();
        let mut request = match kind {
            0 | 1 if inline => SendRequest::send_inline(&bytes),
            0 | 1 => SendRequest::send(self.buffer(&bytes)),
            2 | 3 if inline => SendRequest::write_inline(&bytes, far(at, len)),
            2 | 3 => SendRequest::write(self.buffer(&bytes), far(at, len)),
            4 => {
                expected.bytes = Some(self.shadow[at..][..len].to_vec());
                SendRequest::read(self.buffer(&bytes), far(at, len))
            }
            _ => self.atomic(far(at & !7, 8), at & !7, &mut expected, random),
        };
        if let 2 | 3 = kind {
            self.shadow[at..][..len].copy_from_slice(&bytes);
        }
        if kind < 2 || immediate.is_some() {
            let bytes = (kind < 2).then(|| bytes.clone());
            peer.arrivals.push_back(Expected { bytes, immediate, fetched: None });
        }
        if let Some(immediate) = immediate {
            request = request.immediate(immediate);
        }
        if matches!(kind, 2 | 3 | 5) && std::mem::take(&mut self.needs_fence) {
            request = request.fenced();
        }
        self.needs_fence |= kind == 4;
        self.posted += 1;
        if !(inline && kind < 4) && self.posted < plan.requests && random.u8(..3) == 0 {
            request = request.unsignalled();
        }
        self.end.qp.post_send(request.tag(self.posted)).unwrap();
        self.sends.push_back((self.posted, expected));
    }

    /// Posts a send, and expects its completion.
    fn post_message(&mut self, bytes: &[u8]) {
        self.posted += 1;
        self.end.qp.post_send(SendRequest::send_inline(bytes).tag(self.posted)).unwrap();
        self.sends.push_back((self.posted, Expected::default()));
    }

    fn expect_message(&mut self, bytes: &[u8]) {
        self.arrivals.push_back(Expected { bytes: Some(bytes.into()), ..Expected::default() });
    }

    fn atomic(
        &mut self,
        far: RemoteBuffer,
        at: usize,
        expected: &mut Expected,
        random: &mut Rng,
    ) -> SendRequest<'static> {
        let (buffer, operand) = (self.buffer(&[0; 8]), random.u64(..));
        let word = self.shadow[at..].first_chunk_mut().unwrap();
        let old = *expected.fetched.insert(u64::from_ne_bytes(*word));
        let (new, request) = match random.u8(..3) {
            0 => (operand, SendRequest::compare_swap(buffer, far, old, operand)),
            1 => (old, SendRequest::compare_swap(buffer, far, !old, operand)),
            _ => (old.wrapping_add(operand), SendRequest::fetch_add(buffer, far, operand)),
        };
        *word = new.to_ne_bytes();
        request
    }

    /// Checks the completions that have come, and returns whether there were any.
    fn reap(&mut self, seed: u64) -> bool {
        let mut any = false;
        while let Some(completion) = self.end.cq.poll() {
            any = true;
            assert_eq!(completion.status(), Ok(()), "seed {seed}: {completion:?}");
            let expected = if completion.is_receive() {
                self.arrivals.pop_front().expect("a message came twice")
            } else {
                let (tag, expected) = self.sends.pop_front().expect("a request ended twice");
                assert_eq!(completion.tag(), tag, "seed {seed}: the wrong request has ended");
                expected
            };
            let has_data = matches!(completion.operation(), Operation::Receive | Operation::Read);
            let found = Expected {
                bytes: has_data.then(|| completion.bytes().to_vec()),
                immediate: completion.immediate(),
                fetched: completion.fetched(),
            };
            assert!(found == expected, "seed {seed}: {completion:?} has the wrong data");
        }
        any
    }

    /// Receives are posted late and few at a time, so that some sends meet an RNR NAK.
    fn replenish(&mut self, random: &mut Rng) {
        let waiting = DEPTH - self.end.qp.receive_room() as usize;
        for _ in waiting..self.arrivals.len().min(DEPTH).min(waiting + random.usize(..4)) {
            self.end.qp.post_receive(self.pool.take().expect("buffers come back"), 0).unwrap();
        }
    }

    fn is_done(&self, plan: &Plan) -> bool {
        self.posted >= plan.requests && self.sends.is_empty() && self.arrivals.is_empty()
    }
}

fn random_len(plan: &Plan, random: &mut Rng) -> usize {
    let len = match random.u8(..20) {
        0..4 => random.usize(..2),
        4..10 => plan.mtu.bytes() * random.usize(1..4) + random.usize(..3) - 1,
        10 => plan.longest - random.usize(..8),
        _ => random.usize(..600),
    };
    len.min(plan.longest)
}

fn connected(rig: &Rig, kind: QpKind, plan: &Plan) -> (End, End) {
    let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
    let access = if kind == QpKind::Reliable { access } else { Access::REMOTE_WRITE };
    let describe = |pd: &ProtectionDomain| {
        let builder = pd.queue_pair(kind).depth(DEPTH as u32, DEPTH as u32);
        builder.max_inline(INLINE as u32).access(access)
    };
    let is_ethernet = rig.testbed.fabric().layer() == LinkLayer::Ethernet;
    let nodes = match plan.seed % 2 {
        _ if !is_ethernet => ["a", "b"],
        0 => ["a,ip=192.0.2.1/24,mtu=9000", "b,ip=192.0.2.2/24,mtu=9000"],
        _ => ["a,ip=2001:db8::1/64,mtu=9000", "b,ip=2001:db8::2/64,mtu=9000"],
    };
    let [mut a, mut b] = nodes.map(|node| End::new(rig.port(node), describe));
    for (ours, theirs) in [(&a, &b), (&b, &a)] {
        let address = match theirs.port.ip_addresses().first() {
            Some(&ip) => ours.port.resolve(ip, PATIENCE).unwrap(),
            None => Address::new(theirs.port.attributes().unwrap().lid),
        };
        let psn = Psn::new(0) - plan.prelude as u32 - (plan.seed % 100) as u32;
        let mut peer = Peer::new(address, theirs.qp.number(), psn, plan.mtu);
        let mut sending = Sending::new(psn);
        peer.min_rnr_timer = 4;
        // With the longer of the short ones, messages that are not signalled ask for no ACK.
        let short = if plan.seed % 3 == 1 { 14 } else { 8 };
        sending.ack_timeout = if rig.runtime().is_virtual() { short } else { 19 };
        ours.qp.control().connect(&peer, &sending).unwrap();
    }
    let pool = b.pd.pool(1, DEPTH).unwrap();
    for _ in 0..plan.prelude / DEPTH {
        let mut batch = a.qp.batch();
        for _ in 1..DEPTH {
            batch.post_send(SendRequest::send_inline(&[]).unsignalled()).unwrap();
        }
        batch.post_send(SendRequest::send_inline(&[])).unwrap();
        (0..DEPTH).for_each(|_| b.qp.post_receive(pool.take().unwrap(), 0).unwrap());
        drop(batch);
        (0..DEPTH).for_each(|_| drop(b.done()));
        drop(a.done());
    }
    rig.testbed.fabric().set_faults(plan.faults).unwrap();
    (a, b)
}

/// Posts what is left of the plan, until all that is expected has come.
fn exchange(rig: &Rig, sides: &mut [Side; 2], plan: &Plan, random: &mut Rng) {
    let runtime = rig.runtime();
    let mut progressed = runtime.now();
    while !sides.iter().all(|side| side.is_done(plan)) {
        sides.swap(0, 1);
        let [side, peer] = &mut *sides;
        for _ in 0..random.usize(..DEPTH) {
            if side.posted < plan.requests
                && side.sends.len() < DEPTH
                && side.end.qp.send_room() > 0
            {
                side.post(peer, plan, random);
            }
        }
        side.replenish(random);
        if side.reap(plan.seed) {
            progressed = runtime.now();
        } else {
            let idle = runtime.now() - progressed;
            assert!(idle < PATIENCE, "seed {}: the traffic has stopped", plan.seed);
            runtime.sleep((idle / 4).clamp(Duration::from_micros(50), Duration::from_millis(20)));
        }
    }
}

fn run(rig: &Rig, plan: Plan) {
    run_with_last(rig, plan, |_, _| {});
}

/// `last` may post more, once the random traffic has ended.
fn run_with_last(rig: &Rig, plan: Plan, last: impl FnOnce(&mut Side, &mut Side)) {
    let (a, b) = connected(rig, QpKind::Reliable, &plan);
    let mut sides = [Side::new(a, &plan), Side::new(b, &plan)];
    let mut random = Rng::with_seed(plan.seed);
    exchange(rig, &mut sides, &plan, &mut random);
    let [side, peer] = &mut sides;
    last(side, peer);
    // A copy of the last message would find no receive, and go unseen, unless one more follows.
    for _ in 0..2 {
        sides.swap(0, 1);
        let [side, peer] = &mut sides;
        side.post_message(b"end");
        peer.expect_message(b"end");
    }
    exchange(rig, &mut sides, &plan, &mut random);
    for (side, peer) in [(&sides[0], &sides[1]), (&sides[1], &sides[0])] {
        let mut bytes = vec![0; side.shadow.len()];
        peer.region.read(0, &mut bytes).unwrap();
        assert!(bytes == side.shadow, "seed {}: the region differs", plan.seed);
        assert_eq!(side.pool.available(), side.pool.capacity(), "seed {}", plan.seed);
    }
}

fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("FERRIB_TRANSPORT_ROUNDS").map_or(usual, |count| count.parse().unwrap())
}

fn faulty(seed: u64) -> Plan {
    let mtu = Mtu::from_code(1 + (seed % 5) as u8).unwrap();
    let faults = Faults::default().loss(0.02).duplicate(0.02).reorder(0.02).corrupt(0.01);
    Plan { seed, prelude: 0, requests: 150, longest: 20_000, mtu, faults }
}

#[test]
fn random_operations_survive_a_faulty_fabric() {
    seeds(8).for_each(|seed| run(&Rig::seeded(seed), faulty(seed)));
}

/// What the checks say of a run that ends with `sabotage`.
fn complaint(sabotage: impl FnOnce(&mut Side, &mut Side)) -> String {
    let plan = Plan { requests: 10, faults: Faults::default(), ..faulty(0) };
    let run = AssertUnwindSafe(|| run_with_last(&Rig::new(), plan, sabotage));
    *catch_unwind(run).expect_err("no check has failed").downcast().unwrap()
}

#[test]
fn the_checks_notice_a_message_that_is_repeated_lost_or_overtaken() {
    for delivered in [&["one", "two", "two"][..], &["one"], &["two", "one"]] {
        let complaint = complaint(|side, peer| {
            delivered.iter().for_each(|it| side.post_message(it.as_bytes()));
            peer.expect_message(b"one");
            peer.expect_message(b"two");
        });
        assert!(complaint.contains("has the wrong data"), "{delivered:?}: {complaint}");
    }
}

#[test]
fn the_checks_notice_a_request_that_ends_twice_never_or_out_of_turn() {
    for ended in [&[101, 102, 102][..], &[101], &[102, 101]] {
        let complaint = complaint(|side, peer| {
            let nowhere = peer.region.remote().slice(0, 0).unwrap();
            for &tag in ended {
                side.end.qp.post_send(SendRequest::write_inline(&[], nowhere).tag(tag)).unwrap();
            }
            side.sends.extend([101, 102].map(|tag| (tag, Expected::default())));
        });
        assert!(complaint.contains("the wrong request has ended"), "{ended:?}: {complaint}");
    }
}

fn ethernet(seed: u64) -> Rig {
    let fabric = Fabric::builder().layer(LinkLayer::Ethernet).seed(seed);
    Rig::on(fabric.runtime(Runtime::virtual_time(seed)))
}

#[test]
fn random_operations_survive_a_faulty_ethernet() {
    seeds(4).for_each(|seed| run(&ethernet(seed), faulty(seed)));
}

#[test]
fn megabyte_messages_survive_a_faulty_fabric() {
    for seed in seeds(1) {
        let faults = Faults::default().loss(0.002).duplicate(0.002).reorder(0.002);
        let plan = Plan { requests: 60, longest: 3 << 20, faults, ..faulty(5 * seed + 4) };
        run(&Rig::seeded(seed), plan);
    }
}

#[test]
fn random_operations_cross_the_wrap_of_the_queue_counters() {
    run(&Rig::new(), Plan { prelude: (1 << 16) - 32, ..faulty(1) });
}

#[test]
fn random_operations_run_on_real_threads() {
    let plan = Plan { faults: Faults::default(), requests: 500, ..faulty(3) };
    run(&Rig::threaded(), plan);
    run(&Rig::threaded().late(), plan);
}

#[test]
fn uc_delivers_whole_messages_or_nothing() {
    let (rig, plan) = (Rig::new(), faulty(0));
    let (mut a, mut b) = connected(&rig, QpKind::Unreliable, &plan);
    let message = |number: u32| noise(1 + number as usize * 37 % 1000, number.into());
    let mut delivered = 0;
    for number in 0..300 {
        while b.qp.receive_room() > 0 {
            b.qp.post_receive(b.pd.buffer(1000).unwrap(), 0).unwrap();
        }
        let request = SendRequest::send(a.buffer(&message(number))).immediate(number);
        a.run(request).status().unwrap();
        rig.runtime().sleep(Duration::from_millis(1));
        while let Some(received) = b.cq.poll() {
            assert_eq!(received.bytes(), message(received.immediate().unwrap()));
            delivered += 1;
        }
    }
    assert!((200..300).contains(&delivered), "{delivered} of 300 messages came");
}

#[test]
fn a_peer_that_takes_no_packets_holds_back_no_other() {
    let (rig, plan) = (ethernet(0), Plan { faults: Faults::default(), ..faulty(4) });
    let (mut a, mut b) = connected(&rig, QpKind::Reliable, &plan);
    let mut deaf = rig.testbed.fabric().link("deaf").unwrap();
    deaf.set_enabled(true);
    rig.runtime().sleep(Duration::from_millis(10));

    let mut stuck = End::new(a.port.clone(), |pd| pd.queue_pair(QpKind::Unreliable));
    let address =
        Address::ethernet(GlobalRoute::new(b.port.gid(0).unwrap()), ferrib::wire::Mac(deaf.mac()));
    let peer = Peer::new(address, b.qp.number(), Psn::new(0), plan.mtu);
    stuck.qp.control().connect(&peer, &Sending::new(peer.psn)).unwrap();
    stuck.qp.post_send(SendRequest::send(stuck.pd.buffer(16 << 20).unwrap())).unwrap();
    for _ in 0..3 {
        b.qp.post_receive(b.pd.buffer(1 << 20).unwrap(), 0).unwrap();
        a.run(SendRequest::send(a.pd.buffer(1 << 20).unwrap())).status().unwrap();
        assert_eq!(b.done().received_len(), 1 << 20);
    }
    assert!(stuck.cq.poll().is_none(), "its packets wait for room");
    // Once they have waited out their lifetime, they are dropped.
    stuck.next().status().unwrap();
}
