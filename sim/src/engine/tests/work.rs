//! Doorbells, WQEs and their segments.

use std::time::Duration;

use ferrib_hca::mlx5::layout::segments::*;
use ferrib_hca::mlx5::layout::{self, *};

use super::host::{DEPTH, Host, data, inline, remote, transition, vector};
use crate::Profile;
use crate::profile::ProfileExt;

const RC: u8 = service_type::RC;
const UD: u8 = service_type::UD;
const NOP: (u8, u8, u32) = (opcode::NOP, control::SIGNALLED, 0);

#[test]
fn a_wqe_may_run_before_its_doorbell_or_wait_for_it() {
    for early in [false, true] {
        let mut host = Host::with(Profile::default().early_fetch(early));
        let (mut qp, _) = host.pair(RC);
        let doorbell = host.write_wqe(&mut qp, NOP, &[]);
        assert_eq!(host.completions().len(), usize::from(early));
        host.write_uar(layout::uar::SEND_DOORBELL, &doorbell);
        assert_eq!(host.completions().len(), usize::from(!early));
    }
}

#[test]
fn a_doorbell_is_64_bits_in_one_register_after_the_record() {
    let mut host = Host::new();
    let (mut qp, _) = host.pair(RC);
    for half in [0x800, 0x900] {
        let doorbell = host.write_wqe(&mut qp, NOP, &[]);
        host.write_uar(half, &doorbell);
    }
    assert_eq!(host.completions().len(), 2);
    let doorbell = host.write_wqe(&mut qp, NOP, &[]);
    host.write_uar(0x800, &doorbell[..4]);
    host.expect_verdict("one 64-bit store");
    host.write_uar(0xa00, &doorbell);
    host.expect_verdict("keep to one register");
    host.put(qp.record + 4, &2_u32.to_be_bytes());
    host.write_uar(0x800, &doorbell);
    host.expect_verdict("does not count that WQE yet");
    assert_eq!(host.completions(), []);
}

#[test]
fn work_counters_wrap_at_16_bits_and_sends_count_blocks() {
    let mut host = Host::new();
    let (mut a, mut b) = host.pair(RC);
    let (buffer, message) = (host.allocate(1), [7; 100]);
    let (list, body) = (data(host.key, buffer, 100), inline(&message));
    // One WQEBB first, so that later WQEs of two wrap around the end of the ring.
    host.post_with(&mut a, (opcode::NOP, 0, 0), &[]);
    for _ in 0..(1 << 16) / 16 + 1 {
        for _ in 0..16 {
            host.post_receive_list(&mut b, &list);
            host.post_with(&mut a, (opcode::SEND, control::SIGNALLED, 0), &body);
        }
        let all = host.completions();
        let latest =
            |kind| all.iter().rfind(|cqe| cqe.ownership.kind() == kind).unwrap().wqe_counter;
        assert_eq!(all.len(), 32);
        assert_eq!(latest(cqe_kind::SEND), a.wqebbs.wrapping_sub(2));
        assert_eq!(latest(cqe_kind::RECEIVE), b.receives.wrapping_sub(1));
        assert_eq!(host.get(buffer, 100), message);
    }
    assert_eq!((a.wqebbs, b.receives), (33, 16));
}

#[test]
fn a_cq_counter_wraps_at_24_bits() {
    let mut host = Host::new();
    let (mut qp, _) = host.pair(RC);
    host.cq.consumed = (1 << 24) - 128;
    let (number, start) = (host.cq.number, host.cq.consumed);
    let cq = host.model.engine().shared.cqs.get_mut(number).unwrap();
    cq.produced = start;
    cq.force_slow_path();
    assert_eq!(host.completions(), []);
    for round in 0..6 {
        host.arm(round, false);
        (0..50).for_each(|_| host.post_with(&mut qp, NOP, &[]));
        assert_eq!((host.completions().len(), host.events().len()), (50, 1));
    }
}

#[test]
fn a_message_sequence_number_wraps_at_24_bits() {
    let mut host = Host::new();
    let (mut a, mut b) = host.pair(RC);
    host.model.engine().queues.qps.get_mut(b.number).unwrap().responder.messages = (1 << 24) - 2;
    for (byte, msn) in [(1, 0xff_ffff), (2, 0), (3, 1)] {
        let buffer = host.post_receive(&mut b, 8);
        host.post(&mut a, opcode::SEND, &[inline(&[byte; 8])]);
        assert_eq!(host.outcomes(), [(b.number, 0), (a.number, 0)]);
        assert_eq!(host.get(buffer, 8), [byte; 8]);
        let reply = host.run(command::QUERY_QP, QueryQpIn::new().set_qpn(b.number));
        assert_eq!(reply.qpc().rmsn(), msn);
    }
}

#[test]
fn an_event_counter_wraps_at_24_bits() {
    let mut host = Host::new();
    let (mut qp, _) = host.pair(RC);
    // The driver's index has 24 bits, so it is back at zero when the model's has gone on.
    let number = host.eq.into();
    let eq = host.model.engine().shared.events.queues.get_mut(number).unwrap();
    (eq.produced, eq.consumed) = (1 << 24, 0);
    for round in 0..6 {
        host.arm(round, false);
        host.post_with(&mut qp, NOP, &[]);
        assert_eq!((host.completions().len(), host.events().len()), (1, 1));
    }
}

#[test]
fn a_record_that_overfills_the_send_queue_is_catastrophic() {
    let mut host = Host::new();
    let (mut qp, _) = host.pair(RC);
    let doorbells: Vec<_> = (0..=DEPTH).map(|_| host.write_wqe(&mut qp, NOP, &[])).collect();
    host.write_uar(layout::uar::SEND_DOORBELL, &doorbells[64]);
    assert_eq!(host.events(), [(event_type::WQ_CATASTROPHIC_ERROR, qp.number)]);
    host.expect_verdict("more than the queue holds");
}

#[test]
fn a_segment_of_length_zero_means_2_gib() {
    let mut host = Host::new();
    let (mut qp, _) = host.pair(RC);
    let empty = data(host.key, qp.buffer, 0);
    host.post(&mut qp, opcode::SEND, &[empty]);
    assert_eq!(host.outcomes(), [(qp.number, syndrome::LOCAL_LENGTH)]);
}

#[test]
fn a_short_receive_list_needs_its_terminator() {
    let mut host = Host::new();
    let (page, key) = (host.allocate(1), host.key);
    let stale = data(key, page + 100, 50);
    for (tail, outcome) in [(data(TERMINATOR_KEY, 0, 0), syndrome::LOCAL_LENGTH), (stale, 0)] {
        let (mut a, mut b) = host.pair(RC);
        host.post_receive_list(&mut b, &[data(key, page, 4), tail].concat());
        host.post(&mut a, opcode::SEND, &[inline(b"too long")]);
        assert_eq!(host.outcomes()[0], (b.number, outcome));
    }
    assert_eq!(host.get(page + 100, 4), b"long", "the adapter took the stale segment for real");
}

#[test]
fn lists_are_gathered_and_scattered_across_packets() {
    let mut host = Host::new();
    let (mut a, mut b) = host.pair(RC);
    let (from, to, key) = (host.allocate(1), host.allocate(1), host.key);
    let bytes: Vec<u8> = (0..1000_u32).map(|n| (n % 251) as u8).collect();
    host.put(from, &bytes);
    host.post_receive_list(&mut b, &[data(key, to + 700, 300), data(key, to, 700)].concat());
    host.post(
        &mut a,
        opcode::SEND,
        &[inline(&bytes[..3]), data(key, from + 3, 600), data(key, from + 603, 397)],
    );
    assert_eq!(host.completions()[0].len, 1000);
    assert_eq!([host.get(to + 700, 300), host.get(to, 700)].concat(), bytes);
}

#[test]
fn a_datagram_error_stops_sends_alone_until_sqerr2rts() {
    let mut host = Host::new();
    let (mut a, mut b) = host.pair(UD);
    let too_long = data(host.key, a.buffer, 257);
    host.post(&mut a, opcode::SEND, &[vector(b.number), too_long]);
    host.post_with(&mut a, (opcode::SEND, 0, 0), &vector(b.number));
    assert_eq!(
        host.outcomes(),
        [(a.number, syndrome::LOCAL_LENGTH), (a.number, syndrome::FLUSHED)]
    );
    assert_eq!(host.state(&a), qp_state::SQER);

    let buffer = host.post_receive(&mut a, 48);
    host.post_with(&mut b, (opcode::SEND, 0, 0), &[vector(a.number), inline(b"still on")].concat());
    let received = host.completions()[0];
    assert_eq!((received.len.get(), received.source_qpn().get()), (48, b.number));
    assert_eq!(host.get(buffer + 40, 8), b"still on");

    host.run(command::SQERR2RTS_QP, &transition(&a, 0));
    host.post(&mut a, opcode::SEND, &[vector(b.number)]);
    assert_eq!(host.outcomes(), [(a.number, 0)]);
}

#[test]
fn a_datagram_needs_the_long_vector_and_the_right_qkey() {
    let mut host = Host::new();
    let (mut a, mut b) = host.pair(UD);
    host.post_receive(&mut b, 40);
    let (mut wrong_key, mut short) = (vector(b.number), vector(b.number));
    wrong_key[3] ^= 1;
    short[8] &= 0x7f;
    host.post(&mut a, opcode::SEND, &[wrong_key]);
    host.post(&mut a, opcode::SEND, &[short]);
    assert_eq!(host.outcomes(), [(a.number, 0), (a.number, syndrome::LOCAL_OPERATION)]);
    host.expect_verdict("bit 31");
}

#[test]
fn a_qp_in_error_flushes_what_is_posted_later() {
    let mut host = Host::new();
    let (mut qp, _) = host.pair(RC);
    host.run(command::QP_2ERR, QpIn::new().set_qpn(qp.number));
    host.pass(Duration::from_secs(5));
    host.post_with(&mut qp, (opcode::WRITE, 0, 0), &remote(0, 0));
    host.post_receive(&mut qp, 8);
    host.pass(Duration::from_millis(200));
    assert_eq!(host.outcomes(), [(qp.number, syndrome::FLUSHED); 2]);
}

#[test]
fn an_error_cqe_may_stand_for_the_signalled_sends_before_it() {
    let mut host = Host::with(Profile::default().errors_skip_signalled(true));
    let errors = |host: &mut Host| {
        let describe = |cqe: &Cqe| (cqe.wqe_counter.get(), cqe.as_error().syndrome);
        Vec::from_iter(host.completions().iter().map(describe))
    };
    let [mut broken, mut flushed] = [(); 2].map(|()| host.qp(service_type::RC));
    for qp in [&mut broken, &mut flushed] {
        // There is no such peer, so nothing is acknowledged.
        host.connect(qp, 0xdead);
        (0..3).for_each(|_| host.post(qp, opcode::SEND, &[inline(b"lost")]));
    }
    host.post(&mut broken, opcode::SEND, &[data(0xbad, 0, 8)]);
    assert_eq!(errors(&mut host), [(3, syndrome::LOCAL_PROTECTION)]);
    host.run(command::QP_2ERR, QpIn::new().set_qpn(flushed.number));
    assert_eq!(errors(&mut host), [(2, syndrome::FLUSHED)]);
}

#[test]
fn qp1_sends_only_where_no_other_qp_can_in_its_name() {
    for offered in [false, true] {
        let mut host = Host::with(Profile::default().capability("set_deth_sqpn", offered.into()));
        let mut qp1 = host.qp(service_type::QP1);
        host.connect(&qp1, 0);
        host.post(&mut qp1, opcode::SEND, &[vector(1), inline(b"MAD")]);
        assert_eq!(host.outcomes(), [(qp1.number, 0)]);
        assert_eq!(host.model.monitor().take_verdicts().len(), usize::from(offered));
    }
}
