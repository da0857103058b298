//! Seeded nonsense from a driver and from a peer. `FERRIB_SEEDS=N` runs N seeds.

use fastrand::Rng;
use ferrib_hca::mlx5::layout::segments::*;
use ferrib_hca::mlx5::layout::{self, *};
use ferrib_wire::packet::{self, Bth, Lrh, Reth, Transport};
use ferrib_wire::{PKey, Psn, Qpn};
use zerocopy::IntoBytes;

use super::host::{Host, QKEY, Qp, data, inline, pages, remote, transition, vector};
use crate::fabric::Destination;
use crate::firmware::tests::bench::{MOMENT, input};

const RC: u8 = service_type::RC;
const UD: u8 = service_type::UD;

fn for_each_seed(test: fn(Host, Rng)) {
    for seed in 0..std::env::var("FERRIB_SEEDS").map_or(1, |count| count.parse().unwrap()) {
        println!("seed {seed}");
        test(Host::new(), Rng::with_seed(seed));
    }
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

#[test]
fn random_wqes_end_in_completions() {
    for_each_seed(post_nonsense);
}

fn post_nonsense(mut host: Host, mut random: Rng) {
    let (key, page) = host.region();
    let opcodes = [0x00, 0x01, 0x08, 0x09, 0x0a, 0x0b, 0x10, 0x11, 0x12, 0x25, 0xff];
    for _ in 0..200 {
        let (mut a, mut b) = host.pair([RC, RC, service_type::UC, UD][random.usize(..4)]);
        host.post_receive(&mut b, 600);
        let segment = |_| match random.u8(..6) {
            0 => std::iter::repeat_with(|| random.u8(..)).take(16).collect(),
            1 => remote(key, page + random.u64(..4200)),
            2 => inline(&vec![1; random.usize(..40)]),
            3 => vector(b.number),
            _ => data(key, page + random.u64(..4200), random.u32(..600)),
        };
        let mut body: Vec<u8> = (0..8).flat_map(segment).collect();
        body.truncate(16 * random.usize(..12));
        let flags = random.u8(..) | control::SIGNALLED;
        host.post_with(&mut a, (opcodes[random.usize(..opcodes.len())], flags, key), &body);
        let mut expected = [a.number, b.number];
        expected.sort_unstable();
        assert_eq!(host.finish_off([a, b]), expected);
    }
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
    let bth = Bth::default().with_opcode(code).with_pkey(PKey::DEFAULT).with_dest_qp(Qpn::new(qpn));
    let len = if operation.ends_message() { [0, 8, 88, 256][random.usize(..4)] } else { 256 };
    let total = if operation.ends_message() { len } else { 344 };
    let address = page + 4200 - 8 * random.u64(..550);
    let reth = Reth::default().with_rkey(key).with_address(address).with_length(total);
    let answer = [0x1f, 0x1f, 0x21, 0x60, random.u8(..)][random.usize(..5)];
    let (lrh, bth) = (Lrh::default().with_next_header(Lrh::NEXT_BTH), bth.with_psn(psn));
    let parts: [(bool, &[u8]); 7] = [
        (true, lrh.as_bytes()),
        (true, bth.as_bytes()),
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
    for_each_seed(receive_nonsense);
}

fn receive_nonsense(mut host: Host, mut random: Rng) {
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
fn spoiled_commands_are_refused_or_carried_out_and_leave_the_adapter_working() {
    for_each_seed(command_nonsense);
}

fn command_nonsense(mut host: Host, mut random: Rng) {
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
