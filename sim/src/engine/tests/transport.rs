//! The rules of the connected transports, and shared receive queues.

use std::time::Duration;

use ferrib_hca::mlx5::layout::segments::*;
use ferrib_hca::mlx5::layout::*;
use ferrib_wire::Psn;
use ferrib_wire::packet::{Opcode, Operation, Transport};
use zerocopy::IntoBytes;

use super::host::{Host, Qp, data, headers, inline, remote, transition};
use crate::fabric::Destination;

const RC: u8 = service_type::RC;

impl Host {
    /// Runs timers for about `duration`, in steps that are short beside any of them.
    fn wait(&mut self, duration: Duration) {
        (0..50).for_each(|_| self.pass(duration / 50));
    }
}

fn operands(swap_or_add: u64, compare: u64) -> Vec<u8> {
    Atomic { swap_or_add: swap_or_add.into(), compare: compare.into() }.as_bytes().to_vec()
}

#[test]
fn a_fenced_write_sends_what_earlier_reads_fetched() {
    let mut host = Host::new();
    let (mut qp, _) = host.pair(RC);
    let ((key, far), near, local) = (host.region(), host.allocate(1), host.key);
    let bytes: Vec<u8> = (0..1800_u32).map(|n| (n % 253) as u8).collect();
    host.put(far, &bytes);
    // Three reads, where the QP may have two outstanding.
    for part in [0, 600, 1200] {
        host.post(&mut qp, opcode::READ, &[remote(key, far + part), data(local, near + part, 600)]);
    }
    let copy = [remote(key, far + 2000), data(local, near, 1800)].concat();
    host.post_with(&mut qp, (opcode::WRITE, control::FENCE | control::SIGNALLED, 0), &copy);
    host.wait(Duration::from_millis(5));
    assert_eq!(host.outcomes(), [(qp.number, 0); 4]);
    assert_eq!(host.get(far + 2000, 1800), bytes);
}

#[test]
fn atomic_results_are_big_endian_until_the_driver_asks_otherwise() {
    let mut host = Host::new();
    let (mut qp, _) = host.pair(RC);
    let ((key, word), result) = (host.region(), host.allocate(1));
    let into = data(host.key, result, 8);
    host.put(word, &5_u64.to_ne_bytes());
    let steps = [
        (opcode::FETCH_ADD, 2, 0, 5),
        (opcode::COMPARE_SWAP, 1, 6, 7),
        (opcode::COMPARE_SWAP, 9, 7, 7),
    ];
    for (code, operand, compare, found) in steps {
        host.post(&mut qp, code, &[remote(key, word), operands(operand, compare), into.clone()]);
        assert_eq!(host.outcomes(), [(qp.number, 0)]);
        assert_eq!(host.get(result, 8), u64::to_be_bytes(found));
    }
    assert_eq!(host.get(word, 8), 9_u64.to_ne_bytes());
    host.post(&mut qp, opcode::FETCH_ADD, &[remote(key, word + 4), operands(1, 0), into]);
    assert_eq!(host.outcomes(), [(qp.number, syndrome::REMOTE_INVALID_REQUEST)]);
}

#[test]
fn a_send_waits_for_a_receive_until_its_rnr_retries_run_out() {
    let mut host = Host::new();
    let (mut a, mut b) = host.pair(RC);
    host.post(&mut a, opcode::SEND, &[inline(b"early")]);
    assert_eq!(host.outcomes(), []);
    host.post_receive(&mut b, 8);
    assert_eq!(host.outcomes(), [], "the NAK asked for 10 ms");
    host.wait(Duration::from_millis(10));
    assert_eq!(host.outcomes(), [(b.number, 0), (a.number, 0)]);

    (0..2).for_each(|_| host.post(&mut a, opcode::SEND, &[]));
    host.wait(Duration::from_millis(30));
    assert_eq!(
        host.outcomes(),
        [(a.number, syndrome::RNR_RETRIES_EXCEEDED), (a.number, syndrome::FLUSHED)]
    );
}

#[test]
fn the_last_of_several_packets_must_not_be_empty() {
    for (last_len, state) in [(4, qp_state::RTS), (0, qp_state::ERR)] {
        let mut host = Host::new();
        let (mut qp, silent) = (host.qp(RC), host.qp(RC));
        host.connect(&qp, silent.number);
        host.post_receive(&mut qp, 4096);
        let packets = [(Operation::SendFirst, 256), (Operation::SendLast, last_len)];
        for (psn, (operation, len)) in (0xff_fffe..).zip(packets) {
            let headers = headers(Opcode::new(Transport::Rc, operation), qp.number, Psn::new(psn));
            let packet = [headers, vec![7; len]].concat();
            assert!(host.model.link_mut().send(Destination::Loopback, &packet));
        }
        assert_eq!(host.outcomes() == [(qp.number, 0)], last_len > 0);
        assert_eq!(host.state(&qp), state);
    }
}

#[test]
fn a_silent_peer_uses_up_the_retries() {
    let mut host = Host::new();
    let mut qp = host.qp(RC);
    host.connect(&qp, 0x999);
    host.post(&mut qp, opcode::SEND, &[]);
    // Four tries, each of one to four times 67 ms.
    host.wait(Duration::from_millis(190));
    assert_eq!(host.outcomes(), []);
    host.wait(Duration::from_millis(700));
    assert_eq!(host.outcomes(), [(qp.number, syndrome::RETRIES_EXCEEDED)]);
    assert_eq!(host.model.link().counters().xmit_packets, 4);
}

/// Gives a QP an alternate path to a port where nobody is.
fn arm_for_migration(host: &mut Host, qp: &Qp) {
    let mut request = transition(qp, 0);
    request.set_opt_param_mask(optional::ALT_ADDR_PATH | optional::PM_STATE);
    let context = request.qpc_mut().set_pm_state(migration_state::ARMED);
    context.secondary_address_path_mut().set_rlid(77).set_vhca_port_num(1).set_ack_timeout(14);
    host.run(command::RTS2RTS_QP, &request);
}

#[test]
fn an_armed_qp_migrates_when_its_retries_run_out_and_then_tries_as_often_again() {
    let mut host = Host::new();
    let mut qp = host.qp(RC);
    host.connect(&qp, 0x999);
    arm_for_migration(&mut host, &qp);
    host.post(&mut qp, opcode::SEND, &[]);
    host.wait(Duration::from_millis(600));
    assert_eq!(
        (host.events(), host.outcomes()),
        (vec![(event_type::PATH_MIGRATED, qp.number)], vec![])
    );
    host.wait(Duration::from_millis(600));
    assert_eq!(host.outcomes(), [(qp.number, syndrome::RETRIES_EXCEEDED)]);
}

#[test]
fn requests_to_migrate_from_the_wrong_path_are_dropped_and_reported_once() {
    let mut host = Host::new();
    let (mut a, b) = host.pair(RC);
    arm_for_migration(&mut host, &b);
    host.post(&mut a, opcode::WRITE, &[remote(0, 0)]);
    host.wait(Duration::from_millis(890));
    assert_eq!(host.events(), [(event_type::PATH_MIGRATION_FAILED, b.number)]);
    assert_eq!(host.outcomes(), [(a.number, syndrome::RETRIES_EXCEEDED)]);
}

#[test]
fn a_read_that_passes_for_a_duplicate_still_needs_the_qps_right() {
    for (may_read, outcome) in [(true, 0), (false, syndrome::RETRIES_EXCEEDED)] {
        let mut host = Host::new();
        let (mut a, b) = (host.qp(RC), host.qp(RC));
        host.connect(&a, b.number);
        let mut request = transition(&b, a.number);
        request.qpc_mut().set_rre(may_read).set_next_rcv_psn(5);
        for step in [command::RST2INIT_QP, command::INIT2RTR_QP, command::RTR2RTS_QP] {
            host.run(step, &request);
        }
        let (key, address) = host.region();
        host.post(&mut a, opcode::READ, &[remote(key, address), data(key, address + 8, 8)]);
        host.wait(Duration::from_millis(890));
        assert_eq!(host.outcomes(), [(a.number, outcome)]);
    }
}

#[test]
fn a_local_error_waits_for_the_work_before_it() {
    let mut host = Host::new();
    let (mut qp, _) = host.pair(RC);
    host.post(&mut qp, opcode::WRITE, &[remote(0, 0)]);
    host.post(&mut qp, opcode::SEND, &[data(0xbad, 0, 8)]);
    host.post(&mut qp, opcode::WRITE, &[remote(0, 0)]);
    let expected = [0, syndrome::LOCAL_PROTECTION, syndrome::FLUSHED];
    assert_eq!(host.outcomes(), expected.map(|syndrome| (qp.number, syndrome)));
}

#[test]
fn the_first_packet_establishes_a_qp_that_is_not_yet_ready_to_send() {
    let mut host = Host::new();
    let (mut a, b) = (host.qp(RC), host.qp(RC));
    host.connect(&a, b.number);
    for step in [command::RST2INIT_QP, command::INIT2RTR_QP] {
        host.run(step, &transition(&b, a.number));
    }
    (0..2).for_each(|_| host.post(&mut a, opcode::WRITE, &[remote(0, 0)]));
    assert_eq!(host.events(), [(event_type::COMMUNICATION_ESTABLISHED, b.number)]);
    assert_eq!(host.outcomes(), [(a.number, 0); 2]);
}

#[test]
fn uc_drops_a_message_that_finds_no_receive_and_carries_on() {
    let mut host = Host::new();
    let (mut a, mut b) = host.pair(service_type::UC);
    let lost = data(host.key, a.buffer, 700);
    host.post(&mut a, opcode::SEND, &[lost]);
    assert_eq!(host.outcomes(), [(a.number, 0)]);
    host.post_receive(&mut b, 4096);
    host.post_with(&mut a, (opcode::SEND_IMMEDIATE, 0, 42), &inline(b"next"));
    let received: Vec<_> =
        host.completions().iter().map(|cqe| (cqe.len.get(), cqe.immediate.get())).collect();
    assert_eq!(received, [(4, 42)]);
}

#[test]
fn a_shared_queue_follows_its_links_and_reports_its_limit_and_last_wqe() {
    let mut host = Host::new();
    let (ring, record, buffer) = (host.allocate(1), host.allocate(1), host.allocate(1));
    let mut request = CreateRmpIn::new();
    let wq = request.ctx_mut().set_state(queue_state::READY).wq_mut();
    wq.set_pd(host.pd).set_dbr_addr(record).set_log_wq_stride(5).set_log_wq_sz(2).set_lwm(2);
    let srq = host.create(command::CREATE_RMP, &request, &[ring]).unwrap().rmpn();
    for (slot, next) in [(0, 3), (3, 1), (1, 2)] {
        let link = SrqLink { next: next.into(), ..SrqLink::default() };
        host.put(ring + slot * 32, &[link.as_bytes(), &data(host.key, buffer + slot, 1)].concat());
    }
    host.put(record, &3_u32.to_be_bytes());

    let shared = |context: &mut Qpc| _ = context.set_rq_type(rq_type::SRQ).set_srqn_rmpn_xrqn(srq);
    let mut qp = host.try_qp(RC, shared).unwrap();
    host.connect(&qp, qp.number);
    for (byte, slot, events) in [(b"a", 0, 0), (b"b", 3, 1), (b"c", 1, 0)] {
        host.post_with(&mut qp, (opcode::SEND, 0, 0), &inline(byte));
        let received = host.completions()[0];
        assert_eq!((received.wqe_counter.get(), received.srq.get()), (slot, srq));
        assert_eq!(host.events(), vec![(event_type::SRQ_LIMIT, srq); events]);
    }
    assert_eq!(host.get(buffer, 4), b"ac\0b");
    host.run(command::QP_2ERR, QpIn::new().set_qpn(qp.number));
    assert_eq!(host.events(), [(event_type::SRQ_LAST_WQE, qp.number)]);
}

#[test]
fn messages_that_are_not_signalled_share_an_ack_that_comes_unasked() {
    let mut host = Host::new();
    let (mut qp, _) = host.pair(RC);
    let packets = |host: &mut Host| {
        (0..8).for_each(|_| _ = host.model.poll());
        host.model.link().counters().xmit_packets
    };
    // The third has PSN 0, and every 64th packet asks.
    for (sent, expected) in [(1, 1), (2, 2), (3, 4), (4, 5)] {
        host.post_with(&mut qp, (opcode::WRITE, 0, 0), &remote(0, 0));
        assert_eq!(packets(&mut host), expected, "after {sent} messages");
    }
    assert!(host.model.needs_step());
    host.wait(Duration::from_secs(1));
    assert_eq!((packets(&mut host), host.state(&qp)), (6, qp_state::RTS));
}
