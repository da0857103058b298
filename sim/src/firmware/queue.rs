//! The command queue: which commands wait, in which order they run, and how they end.

use std::time::{Duration, Instant};

use ferrib_hca::mlx5::layout::{
    CmdInterCompEvent, CreateEqIn, Layout, Opcode, StatusOut, event_type,
};

use super::Firmware;
use super::call::{Call, Outcome};
use super::mailbox::{Request, Slot};
use super::pages::Supply;
use super::segment::LOG_SLOT_STRIDE;
use crate::board::Board;
use crate::engine::Engine;
use crate::monitor::{CommandRecord, Fault};
use crate::verdict::{Refusal, Status};

/// How long firmware that works out of order waits for further commands to overtake the first.
const GATHERING: Duration = Duration::from_micros(500);

#[derive(Default)]
pub(super) struct Queue {
    /// Slots whose doorbell has rung, and that have not been read yet.
    rung: u32,
    /// Slots that firmware has read and not given back.
    owned: u32,
    waiting: Vec<Command>,
    gathering_until: Option<Instant>,
}

struct Command {
    index: u32,
    slot: Slot,
    request: Request,
    /// Only a command that arrives after the command EQ exists is announced there.
    announce: bool,
    injected: Option<Status>,
}

impl Command {
    fn opcode(&self) -> Opcode {
        Opcode::of(&self.request.input)
    }
}

impl Queue {
    pub(super) fn ring(&mut self, slots: u32) {
        self.rung |= slots;
    }

    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.gathering_until
    }
}

impl Firmware {
    pub(super) fn run_commands(&mut self, board: &mut Board, engine: &mut Engine) {
        let rung = std::mem::take(&mut self.queue.rung);
        for index in (0..u32::BITS).filter(|index| rung & 1 << index != 0) {
            self.fetch(board, engine, index);
        }
        if rung != 0 && board.profile.out_of_order {
            self.queue.gathering_until.get_or_insert(board.now() + GATHERING);
        }
        self.queue.gathering_until.take_if(|until| *until <= board.now());
        while self.queue.gathering_until.is_none() && board.failure.is_none() {
            let Some(command) = self.next_command(board) else { break };
            self.carry_out(board, engine, command);
        }
        self.pages.negotiate(board, engine);
    }

    fn fetch(&mut self, board: &mut Board, engine: &mut Engine, index: u32) {
        if self.queue.owned & 1 << index != 0 {
            return board.verdicts.refused(format!("slot {index} is rung while firmware has it"));
        }
        let offset = u64::from(index) << LOG_SLOT_STRIDE;
        let slot = match Slot::claim(&board.iommu, self.segment.queue_address() + offset) {
            Ok(Some(slot)) => slot,
            Ok(None) => {
                return board.verdicts.refused(format!("slot {index} is rung but not handed over"));
            }
            Err(fault) => return board.verdicts.refused(format!("command slot {index}: {fault}")),
        };
        let announce = engine.subscribed(event_type::COMMAND);
        match slot.open(&board.iommu, self.capabilities.verifies_signatures()) {
            Ok(request) => {
                self.admit(board, Command { index, slot, request, announce, injected: None })
            }
            Err(delivery) => {
                board.verdicts.refused(format!("slot {index} is not delivered: {delivery}"));
                if slot.release(&board.iommu, delivery).is_ok() && announce {
                    announce_end(board, engine, index);
                }
            }
        }
    }

    fn admit(&mut self, board: &mut Board, mut command: Command) {
        self.queue.owned |= 1 << command.index;
        match board.profile.monitor.admit_command(command.opcode().0) {
            Some(Fault::Hang) => return,
            Some(Fault::Refuse(status)) => command.injected = Some(status),
            Some(fault) => self.apply_fault(board, fault),
            None => {}
        }
        self.queue.waiting.push(command);
    }

    /// Takes a command that is not stalled for want of pages.
    fn next_command(&mut self, board: &Board) -> Option<Command> {
        let waiting = &mut self.queue.waiting;
        let is_ready = |command: &Command| {
            self.pages.supply(&board.profile, command.opcode()) != Supply::Awaited
        };
        let position = match board.profile.out_of_order {
            true => waiting.iter().rposition(is_ready),
            false => waiting.iter().position(is_ready),
        };
        self.pages.set_stalled(&board.profile, position.is_none() && !waiting.is_empty());
        Some(waiting.remove(position?))
    }

    fn carry_out(&mut self, board: &mut Board, engine: &mut Engine, command: Command) {
        let opcode = command.opcode();
        let mut output = vec![0; command.request.output_len];
        let mut call = Call { opcode, input: &command.request.input, output: &mut output };
        let outcome = match command.injected {
            Some(status) => Err(Refusal::new(status, "an injected fault").blameless()),
            None => self.execute_with_pages(board, engine, &mut call),
        };
        if let Err(refusal) = &outcome {
            write_refusal(&mut output, refusal);
            if refusal.blames_driver() {
                board.verdicts.refused(format!("{opcode}: {refusal}"));
            }
        }
        // A driver must cope with a second request for pages before it has finished answering the first.
        self.pages.negotiate(board, engine);
        let Command { index, slot, request, announce, .. } = command;
        let input = request.input.clone();
        let refusal = outcome.err();
        let record = CommandRecord { opcode: opcode.0, input, output: output.clone(), refusal };
        tracing::trace!("{record}");
        board.profile.monitor.record_command(record);
        self.queue.owned &= !(1 << index);
        if slot.answer(&board.iommu, &request, &output).is_ok() && announce {
            announce_end(board, engine, index);
        }
    }

    fn execute_with_pages(
        &mut self,
        board: &mut Board,
        engine: &mut Engine,
        call: &mut Call,
    ) -> Outcome {
        if self.pages.supply(&board.profile, call.opcode) == Supply::Denied {
            self.pages.forget_denial();
            return Err(Refusal::new(Status::NoResources, "the driver has no pages").blameless());
        }
        let makes_command_eq = call.opcode == Opcode::CREATE_EQ
            && call.request::<CreateEqIn>().events() & 1 << event_type::COMMAND != 0;
        if makes_command_eq && self.queue.owned.count_ones() > 1 {
            board.verdicts.unproven("the command EQ is created while other commands are running");
        }
        self.execute(board, engine, call)?;
        self.pages.account(board, call.opcode);
        Ok(())
    }
}

fn write_refusal(output: &mut [u8], refusal: &Refusal) {
    let mut reply = StatusOut::new();
    reply.set_status(refusal.status() as u8).set_syndrome(refusal.syndrome());
    let len = output.len().min(StatusOut::LEN);
    output.fill(0);
    output[..len].copy_from_slice(&reply.bytes()[..len]);
}

fn announce_end(board: &mut Board, engine: &mut Engine, index: u32) {
    let mut event = CmdInterCompEvent::new();
    event.set_command_completion_vector(1 << index);
    engine.post_event(board, event_type::COMMAND, 0, event.bytes());
}
