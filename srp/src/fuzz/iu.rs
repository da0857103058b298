//! Information units and logins, and the initiator's state machine under a target's IUs.

use std::time::{Duration, Instant};

use ferrib_fuzz::{reached, run};
use ferrib_wire::Guid;

use super::assert_printable;
use crate::disk::{Origin, Registrant, Unit};
use crate::iu::*;
use crate::nexus::{
    self, Action, ChannelState, Class, Direction, DiskState, Effect, Nexus, Reset, ScsiCommand,
    Timeouts,
};
use crate::scsi::block::{Blocks, Capacity, emit_unmap_list};
use crate::scsi::cdb::{Command, ModeQuery};
use crate::scsi::{Identifier, Lun, Sense, Status, padded};
use crate::{InitiatorId, RejectReason};

const IMMEDIATE_OFFSET: usize = 68;

pub(crate) const ORIGIN: Origin = Origin {
    nexus: Registrant { initiator: InitiatorId::new(0, Guid(7)), port: Guid(1) },
    ports: &[Guid(1), Guid(2)],
};

/// EXTENDED COPY's parameter list for 8 blocks of a [`unit`], from its block 1 to its block 9.
fn copy_list() -> Vec<u8> {
    let header: [u8; 16] = padded(&[0, 0x18, 0, 32, 0, 0, 0, 0, 0, 0, 0, 28]);
    let device: [u8; 32] = padded(&[0xe4, 0, 0, 0, 1, 3, 0, 8, 0x30, 0, 0, 0, 0, 0, 0, 5]);
    let segment = [2, 0, 0, 24, 0, 0, 0xff, 0xff, 0, 0, 0, 8];
    [&header[..], &device, &segment, &1_u64.to_be_bytes(), &9_u64.to_be_bytes()].concat()
}

pub(crate) fn unit(block_size: u32, read_only: bool) -> Unit {
    let capacity = Capacity { blocks: 1 << 20, block_size, thin: true, reads_zeros: true };
    Unit { capacity, identifier: Identifier::local(5), serial: None, read_only }
}

fn emitted(emit: impl FnOnce(&mut [u8]) -> usize) -> Vec<u8> {
    let mut bytes = vec![0; 1 << 16];
    let len = emit(&mut bytes);
    bytes.truncate(len);
    bytes
}

/// Every command that the target knows, with every kind of buffer.
pub(crate) fn commands() -> Vec<Vec<u8>> {
    let piece = |len: u32| Descriptor { address: 0x1000.into(), key: 7.into(), len: len.into() };
    let (one, three) = ([piece(1024)], [piece(512), piece(0), piece(256 << 10)]);
    let blocks = |first, count| Blocks { first, count };
    let (list, query) = (emit_unmap_list(blocks(8, 8)), ModeQuery::default());
    let immediate = |bytes| Data::Immediate { offset: IMMEDIATE_OFFSET, bytes };
    let other = |cdb: &[u8]| Command::Other(padded(cdb));
    let copy = copy_list();
    let register: [u8; 24] = padded(&[0, 0, 0, 0, 0, 0, 0, 0, 9]);
    let mode_page: [u8; 16] = padded(&[0, 0, 0, 0, 0x01, 10]);
    let commands = [
        (other(&[0x2f, 2, 0, 0, 0, 1, 0, 0, 2]), Data::Out(&one)),
        (other(&[0x2f, 6, 0, 0, 0, 1, 0, 0, 9]), immediate(&[1; 512])),
        (other(&[0x2e, 0, 0, 0, 0, 1, 0, 0, 2]), Data::Out(&one)),
        (other(&[0x34, 0, 0, 0, 0, 1]), Data::None),
        (other(&[0x89, 8, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1]), Data::Out(&one)),
        (other(&[0x83, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 76]), immediate(&copy)),
        (other(&[0x5f, 0, 0, 0, 0, 0, 0, 0, 24]), immediate(&register)),
        (other(&[0x5e, 3, 0, 0, 0, 0, 0, 1]), Data::In(&one)),
        (other(&[0x15, 0x10, 0, 0, 16]), immediate(&mode_page)),
        (other(&[0xa3, 0x0c, 0x83, 0x9e, 0, 0x10, 0, 0, 1]), Data::In(&one)),
        (other(&[0xa4, 0x0a, 0, 0, 0, 0, 0, 0, 0, 8]), immediate(&[0, 0, 0, 0, 0, 0, 0, 1])),
        (Command::Read { blocks: blocks(1, 2), fua: false }, Data::In(&one)),
        (Command::Read { blocks: blocks(1 << 32, 2), fua: true }, Data::In(&three)),
        (Command::Write { blocks: blocks(0, 513), fua: true }, Data::Out(&three)),
        (Command::Write { blocks: blocks(9, 1), fua: false }, immediate(&[1; 512])),
        (Command::Unmap { list_len: list.len() as u16 }, immediate(&list)),
        (Command::WriteSame { blocks: blocks(8, 99), unmap: true }, immediate(&[0; 512])),
        (Command::GetLbaStatus { first: 7, len: 24 }, Data::In(&one)),
        (Command::Inquiry { page: Some(0x83), len: 252 }, Data::In(&one)),
        (Command::ModeSense { query: ModeQuery { page: 8, ..query }, len: 99 }, Data::In(&one)),
        (Command::ReportLuns { select: 0, len: 64 }, Data::In(&three)),
        (Command::ReadCapacity16 { len: 32 }, Data::In(&one)),
        (Command::RequestSense { len: 18 }, Data::In(&one)),
        (Command::SynchronizeCache, Data::None),
    ];
    let iu = |(command, data): (Command, Data)| {
        emitted(|bytes| CommandIu { tag: 1, lun: Lun(0), cdb: command.emit(), data }.emit(bytes))
    };
    commands.map(iu).into()
}

#[test]
fn an_initiators_ius() {
    fn target(input: &[u8]) {
        let Ok(iu) = InitiatorIu::parse(input, Some(IMMEDIATE_OFFSET)) else { return };
        reached(match iu {
            InitiatorIu::Command(CommandIu { data: Data::Immediate { .. }, .. }) => "immediate",
            InitiatorIu::Command(CommandIu { data: Data::In([_, _, ..]), .. }) => "indirect",
            InitiatorIu::Command(_) => "command",
            InitiatorIu::Task(_) => "task",
            _ => "other",
        });
        assert_printable(iu);
        let again = emitted(|bytes| iu.emit(bytes));
        assert_eq!(InitiatorIu::parse(&again, Some(IMMEDIATE_OFFSET)), Ok(iu));
    }
    let task = TaskIu { tag: 1, lun: Lun(3), function: TaskFunction::ABORT_TASK, task_tag: 5 };
    let others = [InitiatorIu::Task(task), InitiatorIu::Logout { tag: 2 }];
    let samples = [commands(), others.map(|iu| emitted(|bytes| iu.emit(bytes))).into()].concat();
    run(target, &samples, 3000, &["immediate", "indirect", "command", "task", "other"]);
}

/// What a target might say about the first command of a session.
fn responses() -> Vec<Vec<u8>> {
    let (good, sense) = (ResponseIu::good(1 << 16), Sense::WAS_RESET.emit());
    let ius = [
        TargetIu::Response(good),
        TargetIu::Response(ResponseIu { data_in: Residual::Under(8), ..good }),
        TargetIu::Response(ResponseIu { status: Status::CHECK_CONDITION, sense: &sense, ..good }),
        TargetIu::Response(ResponseIu { result: Some(TaskResult::DONE), ..good }),
        TargetIu::CreditRequest { tag: 1, credits: -1 },
        TargetIu::Event { tag: 1, credits: 1, lun: Lun(0), sense: &sense },
        TargetIu::Logout { reason: 1 },
    ];
    ius.map(|iu| emitted(|bytes| iu.emit(bytes))).into()
}

#[test]
fn a_targets_ius() {
    fn target(input: &[u8]) {
        let Ok(iu) = TargetIu::parse(input) else { return };
        reached(if matches!(iu, TargetIu::Response(_)) { "response" } else { "request" });
        assert_printable(iu);
        assert_eq!(TargetIu::parse(&emitted(|bytes| iu.emit(bytes))), Ok(iu));
    }
    run(target, &responses(), 3000, &["response", "request"]);
}

#[test]
fn a_command_ends_once_whatever_the_target_answers() {
    fn run_actions(nexus: &mut Nexus) {
        while let Some(action) = nexus.next_action() {
            if let Action::Invalidate { slot, .. } = action {
                nexus.invalidated(slot);
            }
        }
        // A session that lives passes every admission.
        if nexus.channels() > 0 {
            nexus.disks[0].is_checked = true;
            nexus.admit();
        }
        while nexus.next_ready_command().is_some() {}
    }
    fn target(input: &[u8]) {
        let Ok(iu) = TargetIu::parse(input) else { return };
        for class in [Class::Read, Class::Write, Class::Raw] {
            let (mut now, second) = (Instant::now(), Duration::from_secs(1));
            let mut nexus = Nexus::new(2, Timeouts { command: second, reconnect: second });
            nexus.disks.push(DiskState { reset: Reset::Done, ..DiskState::default() });
            nexus.attach(vec![ChannelState::new(4, 4).unwrap()]);
            let (unit, direction) = (nexus::Unit::Disk(0), Direction::In);
            let effect = if class == Class::Read { Effect::None } else { Effect::Write };
            nexus.submit(ScsiCommand {
                unit,
                cdb: [0; 16],
                class,
                effect,
                direction,
                len: 512,
                buffers: 1,
            });
            run_actions(&mut nexus);
            // The target says it twice, and then nothing.
            let mut outcome =
                (0..2).try_for_each(|_| nexus.receive(0, iu).map(|()| run_actions(&mut nexus)));
            for _ in 0..20 {
                outcome.unwrap_or_else(|error| nexus.lose_session(error, now));
                now += second;
                outcome = nexus.tick(now);
                run_actions(&mut nexus);
            }
            let (_, outcome) = nexus.take_finished().expect("the command never ends");
            assert!(nexus.take_finished().is_none() && nexus.is_idle());
            assert!(outcome.transferred <= 512);
            assert!(outcome.error.is_some() || outcome.transferred == 512 || class == Class::Raw);
            reached(if outcome.error.is_some() { "failure" } else { "success" });
        }
    }
    run(target, &responses(), 2000, &["failure", "success"]);
}

#[test]
fn logins() {
    fn target(input: &[u8]) {
        for format in [LoginFormat::IbCm, LoginFormat::RdmaCm] {
            if let Ok(request) = LoginRequest::parse(input, format) {
                reached("request");
                assert_printable(request);
                assert_eq!(LoginRequest::parse(&request.emit(format), format), Ok(request));
            }
        }
        if let Ok(accept) = LoginAccept::parse(input) {
            reached("accept");
            assert_printable(accept);
            assert_eq!(LoginAccept::parse(&accept.emit()), Ok(accept));
        }
        if let Some(reason) = RejectReason::parse(input) {
            reached("reject");
            assert_printable(reason);
            assert_eq!(RejectReason::parse(&reason.emit(0)), Some(reason));
        }
    }
    let request = LoginRequest {
        tag: 1,
        initiator: InitiatorId::from_bytes([0x11; 16]),
        target: [0x22; 16],
        max_iu_len: 8260,
        add_channel: true,
        immediate_offset: Some(68),
    };
    let accept = LoginAccept {
        tag: 1,
        credits: 128,
        max_initiator_iu_len: 8276,
        max_target_iu_len: 64,
        older_channels: 1,
        immediate_data: true,
    };
    let samples = [
        request.emit(LoginFormat::IbCm),
        request.emit(LoginFormat::RdmaCm),
        accept.emit(),
        RejectReason::CHANNEL_LIMIT.emit(1),
    ];
    run(target, &samples, 3000, &["request", "accept", "reject"]);
}
