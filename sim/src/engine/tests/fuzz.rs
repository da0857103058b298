//! Seeded bad input from a driver and from a peer.
//!
//! WQEs come from the shared driver. Packets and settings depend on the live state of a QP, so they
//! are generated here, for the same `FERRIB_FUZZ_SEED`.

use fastrand::Rng;
use ferrib_fuzz::{reached, run};
use ferrib_hca::mlx5::layout::segments::*;
use ferrib_hca::mlx5::layout::{self, *};
use ferrib_wire::packet::{self, Reth, Transport};
use ferrib_wire::{Psn, Qpn};
use zerocopy::IntoBytes;

use super::host::{Host, QKEY, Qp, data, headers, inline, pages, remote, transition, vector};
use super::keys::{START, binding, free_key};
use crate::fabric::Destination;
use crate::firmware::tests::fixture::{MOMENT, input};

const RC: u8 = service_type::RC;
const UD: u8 = service_type::UD;

fn with_seed(test: fn(Host, Rng)) {
    test(Host::new(), Rng::with_seed(ferrib_fuzz::seed()));
}

impl Host {
    /// Flushes and destroys two QPs. Returns the QP of each completion, sorted.
    fn finish_off(&mut self, qps: [Qp; 2]) -> Vec<u32> {
        self.pass(MOMENT);
        for command in [command::QP_2ERR, command::DESTROY_QP] {
            qps.iter().for_each(|qp| _ = self.run(command, QpIn::new().set_qpn(qp.number)));
        }
        self.model.monitor().take_verdicts();
        let eq = self.eq.into();
        let produced = self.model.engine().shared.events.queues.get(eq).unwrap().produced;
        self.write_uar(layout::uar::EQ_UPDATE, &(eq << 24 | produced).to_be_bytes());
        let mut ended: Vec<u32> = self.outcomes().iter().map(|outcome| outcome.0).collect();
        ended.sort_unstable();
        ended
    }
}

/// An input ends in a receive WQE of this length, after a send WQE.
const RECEIVE: usize = 2 * OCTWORD;

/// Two connected QPs, and one page that keys open, between two that they do not.
struct Scene {
    host: Host,
    qps: (Qp, Qp),
    key: u32,
    page: u64,
    free_key: u32,
}

impl Scene {
    fn new(kind: u8) -> Self {
        let mut host = Host::new();
        let physical = *DestroyMkeyIn::new().set_mkey_index(host.key >> 8);
        host.run(command::DESTROY_MKEY, &physical);
        let (qps, free_key) = (host.pair(kind), free_key(&mut host));
        let page = host.allocate(3) + 4096;
        let region = host.describe_region(page, 4096, 1);
        let key = host.create_key(&region, &[page, 0]).unwrap();
        host.put(page, &[0xa5; 4096]);
        Self { host, qps, key, page, free_key }
    }

    fn samples(&self) -> Vec<Vec<u8>> {
        let Self { qps: (a, b), key, page, free_key, .. } = self;
        let (far, near) = (remote(*key, page + 3496), data(*key, *page, 600));
        let word = [remote(*key, page + 4088), vec![1; OCTWORD], data(*key, *page, 8)].concat();
        let wqes = match a.kind {
            UD => vec![
                (opcode::SEND, [vector(b.number), data(*key, *page, 256)].concat()),
                (opcode::SEND_IMMEDIATE, [vector(b.number), inline(b"datagram")].concat()),
            ],
            _ => vec![
                (opcode::SEND, [inline(&[1; 60]), near.clone()].concat()),
                (opcode::SEND_INVALIDATE, near.clone()),
                (opcode::WRITE_IMMEDIATE, [far.clone(), near.clone()].concat()),
                (opcode::READ, [far, near].concat()),
                (opcode::COMPARE_SWAP, word),
                (opcode::UMR, binding(*free_key, [*page; 2])),
            ],
        };
        let receive = [data(*key, *page, 100), data(*key, page + 3496, 600)].concat();
        let sample = |(code, body): (u8, Vec<u8>)| {
            let (qpn, octwords) = (Qpn::new(a.number), (1 + body.len() / OCTWORD) as u8);
            let control = Control::new(code, 0, qpn, octwords, control::SIGNALLED, *free_key);
            [control.as_bytes(), &body, &receive].concat()
        };
        wqes.into_iter().map(sample).collect()
    }
}

fn wqes<const KIND: u8>(input: &[u8]) {
    let Some((send, receive)) = input.split_last_chunk::<RECEIVE>() else { return };
    let Some(&[doorbell @ .., _, _, _, flags]) = send.first_chunk::<12>() else { return };
    let Scene { mut host, qps: (a, mut b), page, free_key, .. } = Scene::new(KIND);
    host.post_receive_list(&mut b, &[&receive[..], &data(TERMINATOR_KEY, 0, 0)].concat());
    let wqebbs = send.len().div_ceil(WQEBB);
    host.put(a.buffer + 4096, &send[..send.len().min(4096)]);
    host.put(a.record + 4, &(wqebbs as u32).to_be_bytes());
    host.write_uar(layout::uar::SEND_DOORBELL, &doorbell);
    for cqe in host.peek_completions().iter().filter(|cqe| cqe.qpn().get() == a.number) {
        reached(if cqe.ownership.kind() == cqe_kind::SEND { "succeeded" } else { "failed" });
    }
    host.cq.consumed = 0;

    // A WQE whose size is not what the record counts is no single WQE.
    let is_one = usize::from(doorbell[7] & 0x3f).div_ceil(WQEBB / OCTWORD) == wqebbs;
    let (sender, receiver) = (a.number, b.number);
    let ended = host.finish_off([a, b]);
    let count = |qp| ended.iter().filter(|&&it| it == qp).count();
    assert_eq!(count(receiver), 1, "{ended:?}");
    let least = usize::from(flags & control::SIGNALLED != 0);
    assert!(!is_one || (least..=1).contains(&count(sender)), "{ended:?}");
    assert!([page - 4096, page + 4096].iter().all(|&guard| host.get(guard, 4096) == [0; 4096]));

    // Whatever a UMR has made of the key, using it ends in a completion.
    let (mut c, mut d) = host.pair(RC);
    host.post_receive_list(&mut d, &data(TERMINATOR_KEY, 0, 0));
    host.post(&mut c, opcode::SEND, &[data(free_key, START, 8)]);
    assert_eq!(host.finish_off([c, d]).len(), 2);
}

#[test]
fn mutated_rc_wqes_end_once_and_write_only_where_their_keys_allow() {
    run(wqes::<RC>, &Scene::new(RC).samples(), 150, &["succeeded", "failed"]);
}

#[test]
fn mutated_uc_wqes_end_once_and_write_only_where_their_keys_allow() {
    const UC: u8 = service_type::UC;
    run(wqes::<UC>, &Scene::new(UC).samples(), 50, &["succeeded", "failed"]);
}

#[test]
fn mutated_ud_wqes_end_once_and_write_only_where_their_keys_allow() {
    run(wqes::<UD>, &Scene::new(UD).samples(), 50, &["succeeded", "failed"]);
}

/// A packet that would be good in some state of the QP, near or in the page that `key` opens.
fn forge(
    random: &mut Rng,
    transport: u8,
    qpn: u32,
    (request, response): (Psn, Psn),
    (key, page): (u32, u64),
) -> Vec<u8> {
    let (code, operation) =
        std::iter::repeat_with(|| packet::Opcode::from_raw(transport | random.u8(..0x18)))
            .find_map(|code| Some((code, code.operation()?)))
            .unwrap();
    let psn = if operation.is_response() { response } else { request } + 1
        - [1, 1, 1, 1, 0, 2][random.usize(..6)];
    let len = if operation.ends_message() { [0, 8, 88, 256][random.usize(..4)] } else { 256 };
    let total = if operation.ends_message() { len } else { 344 };
    let address = page + 4200 - 8 * random.u64(..550);
    let reth = Reth::default().with_rkey(key).with_address(address).with_length(total);
    let answer = [0x1f, 0x1f, 0x21, 0x60, random.u8(..)][random.usize(..5)];
    let parts: [(bool, &[u8]); 6] = [
        (true, &headers(code, qpn, psn)),
        (code.transport() == Some(Transport::Ud), &(u64::from(QKEY) << 32).to_be_bytes()),
        (operation.has_reth() || operation.has_atomic_eth(), reth.as_bytes()),
        (operation.has_aeth(), &[answer, 0, 0, 0]),
        (operation.has_immediate() || operation.has_ieth(), &key.to_be_bytes()),
        (true, &[0xa5; 256][..len as usize]),
    ];
    parts.iter().filter(|part| part.0).flat_map(|part| part.1).copied().collect()
}

#[test]
fn random_packets_end_each_wqe_once_and_write_only_where_they_may() {
    with_seed(receive_random_packets);
}

fn receive_random_packets(mut host: Host, mut random: Rng) {
    let (before, (key, page)) = (host.allocate(1), host.region());
    let (buffer, after) = (host.allocate(1), host.allocate(1));
    let local = data(host.key, buffer, 600);
    for _ in 0..200 {
        let (kind, transport) =
            [(RC, 0), (RC, 0), (service_type::UC, 0x20), (UD, 0x60)][random.usize(..4)];
        // Its peer stays in reset, so every answer that it gets is forged.
        let (mut qp, silent) = (host.qp(kind), host.qp(kind));
        host.connect(&qp, silent.number);
        host.post_receive_list(&mut qp, &[local.clone(), data(TERMINATOR_KEY, 0, 0)].concat());
        let code = [opcode::READ, opcode::WRITE][random.usize(..2)];
        host.post(&mut qp, code, &[remote(key, page), local.clone()]);
        for _ in 0..8 {
            let live = host.model.engine().queues.qps.get(qp.number).unwrap();
            let psns = (live.responder.expected, Psn::new(live.requester.oldest));
            let mut bytes = forge(&mut random, transport, qp.number, psns, (key, page));
            match random.u8(..8) {
                0 => bytes.truncate(random.usize(1..=bytes.len())),
                1 => {
                    *bytes.iter_mut().take(48).nth_back(random.usize(..20)).unwrap() ^=
                        1 << random.u8(..8)
                }
                _ => {}
            }
            assert!(host.model.link_mut().send(Destination::Loopback, &bytes));
            host.model.poll();
        }
        let number = qp.number;
        assert_eq!(host.finish_off([qp, silent]), [number; 2]);
    }
    assert!(
        [page, buffer].iter().all(|&at| host.get(at, 4096).contains(&0xa5)),
        "no packet was good"
    );
    for (start, len) in [(before, 4096), (buffer + 600, 3496), (after, 4096)] {
        assert!(host.get(start, len) == vec![0; len], "a stray write near {start:#x}");
    }
}

#[test]
fn mutated_commands_are_refused_or_carried_out_and_leave_the_adapter_working() {
    with_seed(run_mutated_commands);
}

fn run_mutated_commands(mut host: Host, mut random: Rng) {
    let ((cq, queue), (qp, buffers)) = (host.describe_cq(6), host.describe_qp(RC));
    let mut rmp = CreateRmpIn::new();
    let wq = rmp.ctx_mut().set_state(queue_state::READY).wq_mut();
    wq.set_pd(host.pd).set_dbr_addr(queue.record).set_log_wq_stride(5);
    let list = pages(&[buffers.buffer, buffers.buffer + 4096]);
    let creations = [
        input(Opcode::CREATE_CQ, &cq, &pages(&[queue.ring])),
        input(Opcode::CREATE_QP, &qp, &list),
        input(Opcode::CREATE_RMP, &rmp, &list),
        input(Opcode::CREATE_MKEY, &host.describe_region(0, 8192, 2), &list),
        host.describe_events(event_type::PATH_MIGRATED).0,
    ];
    let mut accepted = [0; 2];
    for _ in 0..40 {
        let (mut target, steps) =
            (host.qp(RC), [Opcode::RST2INIT_QP, Opcode::INIT2RTR_QP, Opcode::RTR2RTS_QP]);
        let steps = steps.map(|step| input(step, &transition(&target, target.number), &[]));
        for mut request in creations.iter().chain(&steps).cloned() {
            // Only declared fields after the header, since firmware refuses any reserved bit.
            let fields = Opcode::of(&request).info().unwrap().request.leaves();
            for _ in 0..3 {
                let field = &fields[random.usize(4..fields.len())];
                let bit = field.offset + random.usize(..field.width);
                request[bit / 8] ^= 0x80 >> (bit % 8);
            }
            accepted[usize::from(host.execute(&request, 16).is_ok())] += 1;
        }
        host.post_with(&mut target, (opcode::WRITE, 0, 0), &remote(0, 0));
        host.run(command::DESTROY_QP, QpIn::new().set_qpn(target.number));
        host.completions();
        host.model.monitor().take_verdicts();
    }
    assert!(accepted.iter().all(|&count| count > 40), "refused and accepted: {accepted:?}");
    let (mut qp, _) = host.pair(RC);
    host.post(&mut qp, opcode::WRITE, &[remote(0, 0)]);
    assert_eq!(host.outcomes(), [(qp.number, 0)]);
}
