//! Creating queues, and the rules of EQs and CQs.

use std::os::fd::AsFd;

use ferrib_hca::mlx5::layout::segments::{control, opcode, syndrome};
use ferrib_hca::mlx5::layout::*;
use ferrib_runtime::Signal;

use super::host::{Host, inline, transition};
use crate::Profile;
use crate::profile::ProfileExt;

const RC: u8 = service_type::RC;

#[test]
fn an_eq_overrun_is_a_health_error() {
    let mut host = Host::new();
    let (mut qp, _) = host.pair(RC);
    for round in 0..65 {
        assert_eq!(host.register(0x23c) >> 16 & 0xff, 0, "healthy with {round} events");
        host.arm(round, false);
        host.post(&mut qp, opcode::NOP, &[]);
        host.completions();
    }
    assert_eq!(HealthSyndrome((host.register(0x23c) >> 16) as u8), HealthSyndrome::EQ_OVERRUN);
}

#[test]
fn an_eq_interrupts_once_for_each_arming() {
    let (mut host, signal) = (Host::new(), Signal::new().unwrap());
    host.model.set_interrupt(0, Some(signal.as_fd().try_clone_to_owned().unwrap()));
    let (mut qp, _) = host.pair(RC);
    let mut interrupts_after = |host: &mut Host, sequence| {
        host.arm(sequence, false);
        host.post(&mut qp, opcode::NOP, &[]);
        host.completions();
        signal.clear()
    };
    assert!(!interrupts_after(&mut host, 0), "an EQ starts unarmed");
    let number = u32::from(host.eq) << 24;
    host.write_uar(uar::EQ_ARM, &number.to_be_bytes());
    assert!(signal.clear(), "arming behind an unseen entry interrupts at once");
    host.write_uar(uar::EQ_ARM, &(number | 1).to_be_bytes());
    assert!(!signal.clear());
    assert!(interrupts_after(&mut host, 1));
    assert!(!interrupts_after(&mut host, 2));
}

#[test]
fn a_queues_page_size_is_relative_to_4_kib() {
    let mut host = Host::new();
    let (mut request, cq) = host.describe_cq(6);
    request.cqc_mut().set_log_page_size(12);
    let outcome = host.create(command::CREATE_CQ, &request, &[cq.ring]);
    host.was_refused(outcome, Status::BAD_PARAMETER, "not aligned to their size");
    request.cqc_mut().set_log_page_size(0).set_log_cq_size(7);
    let outcome = host.create(command::CREATE_CQ, &request, &[cq.ring]);
    host.was_refused(outcome, Status::BAD_INPUT_LENGTH, "needs 2 pages");
}

#[test]
fn a_cq_names_a_live_eq_and_uar_and_keeps_them() {
    let mut host = Host::new();
    let (request, cq) = host.describe_cq(6);
    let (mut no_eq, mut no_uar) = (request, request);
    no_eq.cqc_mut().set_c_eqn(0);
    no_uar.cqc_mut().set_uar_page(0);
    for (request, words) in [(no_eq, "no EQ 0x0"), (no_uar, "no UAR 0x0")] {
        let outcome = host.create(command::CREATE_CQ, &request, &[cq.ring]);
        host.was_refused(outcome, Status::BAD_RESOURCE, words);
    }
    let destroy = *DestroyEqIn::new().set_eq_number(host.eq);
    host.refuses(command::DESTROY_EQ, &destroy, (Status::RESOURCE_BUSY, "still has 1 users"));
}

#[test]
fn the_adapter_initialises_neither_entries_nor_records() {
    let mut host = Host::new();
    let (request, cq) = host.describe_cq(6);
    host.put(cq.ring, &[0; 4096]);
    host.create(command::CREATE_CQ, &request, &[cq.ring]).unwrap();
    host.expect_verdict("already looks like a completion");
    assert_eq!(host.get(cq.ring, 4096), [0; 4096]);

    let (request, cq) = host.describe_cq(6);
    host.put(cq.record, &[0, 0, 0, 1]);
    host.create(command::CREATE_CQ, &request, &[cq.ring]).unwrap();
    host.expect_verdict("does not start at zero");

    let (mut qp, peer) = host.pair(RC);
    host.post(&mut qp, opcode::NOP, &[]);
    host.run(command::QP_2RST, QpIn::new().set_qpn(qp.number));
    host.run(command::RST2INIT_QP, &transition(&qp, peer.number));
    host.expect_verdict("does not start at zero");
}

#[test]
fn a_cq_overrun_puts_the_cq_and_its_qp_in_error() {
    let mut host = Host::new();
    host.cq = host.create_cq(2);
    let (mut qp, _) = host.pair(RC);
    (0..4).for_each(|_| host.post(&mut qp, opcode::NOP, &[]));
    assert_eq!(host.completions().len(), 4);
    (0..4).for_each(|_| host.post(&mut qp, opcode::NOP, &[]));
    assert_eq!(host.peek_completions().len(), 4);

    host.post(&mut qp, opcode::NOP, &[]);
    let errors =
        [(event_type::CQ_ERROR, host.cq.number), (event_type::WQ_CATASTROPHIC_ERROR, qp.number)];
    assert_eq!(host.events(), errors);
    assert_eq!((host.completions().len(), host.state(&qp)), (0, qp_state::ERR));
    host.expect_verdict("was overrun");
}

#[test]
fn arming_a_cq_asks_for_one_event_and_loses_none() {
    let mut host = Host::new();
    let (mut qp, _) = host.pair(RC);
    let event = [(event_type::COMPLETION, host.cq.number)];
    host.arm(0, false);
    assert_eq!(host.events(), []);
    (0..2).for_each(|_| host.post(&mut qp, opcode::NOP, &[]));
    assert_eq!(host.events(), event);
    host.arm(0, false);
    assert_eq!(host.events(), [], "that sequence number has had its event");
    host.arm(1, false);
    assert_eq!(host.events(), event, "completions came before the request");
}

#[test]
fn a_cq_armed_for_solicited_completions_sleeps_through_others() {
    let mut host = Host::new();
    let (mut a, mut b) = host.pair(RC);
    host.arm(0, true);
    for (flags, events) in [(control::SIGNALLED, 0), (control::SOLICITED, 1)] {
        host.post_receive(&mut b, 8);
        host.post_with(&mut a, (opcode::SEND, flags, 0), &inline(b"x"));
        assert_eq!(host.events().len(), events);
    }
}

#[test]
fn each_transition_permits_only_its_own_optional_fields() {
    let mut host = Host::new();
    let qp = host.qp(RC);
    let mut request = transition(&qp, 0);
    host.refuses(command::INIT2RTR_QP, &request, (Status::BAD_QP_STATE, "in Reset"));
    host.run(command::RST2INIT_QP, &request);
    request.set_opt_param_mask(optional::Q_KEY);
    host.refuses(command::INIT2RTR_QP, &request, (Status::BAD_PARAMETER, "optional fields 0x20"));
    request.set_opt_param_mask(optional::RWE).qpc_mut().set_rwe(false).set_rre(false);
    host.run(command::INIT2RTR_QP, &request);
    let reply = host.run(command::QUERY_QP, QueryQpIn::new().set_qpn(qp.number));
    assert_eq!((reply.qpc().rwe(), reply.qpc().rre()), (false, true), "only what the mask names");

    request.set_opt_param_mask(0).qpc_mut().set_log_sra_max(7);
    host.refuses(command::RTR2RTS_QP, &request, (Status::BAD_PARAMETER, "log_sra_max"));
    request.qpc_mut().set_log_sra_max(4).set_pm_state(0);
    host.run(command::RTR2RTS_QP, &request);
    host.expect_verdict("unproven: a QP's pm_state");
}

#[test]
fn a_timestamp_format_must_suit_the_capability() {
    for (capability, format) in
        [(0, timestamp_format::DEFAULT), (1, timestamp_format::FREE_RUNNING)]
    {
        let mut host = Host::with(Profile::default().capability("sq_ts_format", capability));
        host.try_qp(RC, |context| _ = context.set_ts_format(format)).unwrap();
        host.expect_verdict("ts_format");
    }
}

#[test]
fn a_qp_that_lacks_a_queue_must_say_so() {
    let mut host = Host::new();
    let outcome = host.try_qp(RC, |context| _ = context.set_log_rq_size(0).set_log_rq_stride(0));
    host.was_refused(outcome, Status::BAD_PARAMETER, "needs rq_type 3");
    host.try_qp(RC, |context| _ = context.set_rq_type(rq_type::ZERO_LENGTH)).unwrap();

    let (mut request, qp) = host.describe_qp(RC);
    request.qpc_mut().set_log_sq_size(0);
    let outcome = host.create(command::CREATE_QP, &request, &[qp.buffer]);
    host.was_refused(outcome, Status::BAD_INPUT_LENGTH, "needs 2 pages");
    request.qpc_mut().set_no_sq(true);
    host.create(command::CREATE_QP, &request, &[qp.buffer]).unwrap();
}

#[test]
fn completions_outlive_the_reset_and_the_destruction_of_their_qp() {
    let mut host = Host::new();
    let (mut qp, _) = host.pair(RC);
    host.post_receive(&mut qp, 8);
    for command in [command::QP_2ERR, command::QP_2RST, command::DESTROY_QP] {
        host.run(command, QpIn::new().set_qpn(qp.number));
    }
    assert_eq!(host.outcomes(), [(qp.number, syndrome::FLUSHED)]);
}

#[test]
fn a_virtual_functions_path_needs_a_grh() {
    let mut host = Host::with(Profile::default().virtual_function(true));
    let qp = host.qp(RC);
    let mut request = transition(&qp, 0);
    request.qpc_mut().primary_address_path_mut().set_fl(false).set_rlid(7);
    host.run(command::RST2INIT_QP, &request);
    host.run(command::INIT2RTR_QP, &request);
    host.expect_verdict("has no GRH");
}
