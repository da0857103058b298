//! The adapter's control plane: everything behind the initialisation segment.
//!
//! | Module | Job |
//! |---|---|
//! | `segment` | the registers at the start of the BAR, and health |
//! | `mailbox` | reads one command from host memory, and writes its reply |
//! | `queue` | which commands run when |
//! | `call` | the checks that every command gets |
//! | `boot`, `pages`, `capabilities` | bring-up and teardown |
//! | `registers`, `vport`, `nic_vport` | the port |

mod boot;
mod call;
mod capabilities;
mod mailbox;
mod nic_vport;
mod pages;
mod queue;
mod registers;
mod segment;
#[cfg(test)]
pub(crate) mod tests;
mod vport;

use std::time::Instant;

use ferrib_hca::mlx5::layout::segments::TERMINATOR_KEY;
use ferrib_hca::mlx5::layout::{
    HealthSyndrome, Opcode, PortStateChangeEvent, QuerySpecialContextsOut, event_type,
};

use self::boot::Stage;
use self::call::{Call, Outcome};
use self::capabilities::Capabilities;
use self::pages::Pages;
use self::queue::Queue;
use self::segment::Segment;
use crate::board::Board;
use crate::engine::Engine;
use crate::monitor::Fault;
use crate::sma;
use crate::verdict::{Refusal, Status, require};

pub(crate) struct Firmware {
    segment: Segment,
    queue: Queue,
    stage: Stage,
    /// The version of the command set that the driver has chosen.
    issi: u16,
    capabilities: Capabilities,
    pages: Pages,
    vanished: bool,
}

impl Firmware {
    pub(crate) fn new(board: &Board) -> Self {
        let capabilities = Capabilities::new(board);
        Self {
            segment: Segment::new(board, capabilities.current().dtor()),
            queue: Queue::default(),
            stage: Stage::Disabled,
            issi: 0,
            capabilities,
            pages: Pages::default(),
            vanished: false,
        }
    }

    /// Runs the commands and timers that are due, and tells the driver what has happened.
    pub(crate) fn run(&mut self, board: &mut Board, engine: &mut Engine) {
        self.run_commands(board, engine);
        board.on_each_port(sma::run);
        for (port, event) in std::mem::take(&mut board.events) {
            let mut data = PortStateChangeEvent::new();
            data.set_port_num(port);
            engine.post_event(board, event_type::PORT_CHANGE, event as u8, data.bytes());
        }
    }

    /// When [`run`](Self::run) is next due.
    #[inline]
    pub(crate) fn deadline(&self, board: &Board) -> Option<Instant> {
        let other = board.other.as_ref().and_then(|other| other.2.deadline());
        [self.queue.deadline(), board.sma.deadline(), other].into_iter().flatten().min()
    }

    pub(crate) fn has_vanished(&self) -> bool {
        self.vanished
    }

    /// Applies an injected fault of the whole device. `queue` applies those of one command.
    pub(crate) fn apply_fault(&mut self, board: &mut Board, fault: Fault) {
        match fault {
            Fault::Fatal | Fault::Vanish => {
                self.vanished |= fault == Fault::Vanish;
                board.fatal(HealthSyndrome::INTERNAL_ERROR);
            }
            Fault::GarbledCompletion => {
                board.garble_completion = true;
                // The engine learns of it at the next step, which this asks for.
                board.firmware_pending = true;
            }
            Fault::Refuse(_) | Fault::Hang => {}
        }
    }

    /// Notes a range that is about to be unmapped.
    pub(crate) fn check_unmap(&self, board: &Board, iova: u64, len: u64) {
        if let Some(page) = self.pages.first_within(iova, len).filter(|_| board.failure.is_none()) {
            board.verdicts.refused(format!("page {page:#x} is unmapped while firmware has it"));
        }
    }

    fn execute(&mut self, board: &mut Board, engine: &mut Engine, call: &mut Call) -> Outcome {
        call.check_format()?;
        self.check_stage(call.opcode)?;
        if board.profile.refuses_optional_commands && call.is_optional() {
            return Err(Refusal::new(Status::BadOperation, "this function may not").blameless());
        }
        let port = call.port().or_else(|| engine.port_of(call.opcode, call.input));
        board.on_port(port.unwrap_or(1), |board| self.dispatch(board, engine, call))
    }

    fn dispatch(&mut self, board: &mut Board, engine: &mut Engine, call: &mut Call) -> Outcome {
        match call.opcode {
            Opcode::NOP => Ok(()),
            Opcode::SET_DRIVER_VERSION if self.capabilities.current().driver_version() => Ok(()),
            Opcode::ENABLE_HCA => self.enable(call),
            Opcode::DISABLE_HCA => self.disable(board, call),
            Opcode::QUERY_ISSI => self.query_issi(call),
            Opcode::SET_ISSI => self.set_issi(call),
            Opcode::INIT_HCA => self.init(board),
            Opcode::TEARDOWN_HCA => self.teardown(board, engine, call),
            Opcode::QUERY_ADAPTER => boot::query_adapter(call),
            Opcode::QUERY_HCA_CAP => self.capabilities.query(self.issi, call),
            Opcode::SET_HCA_CAP => self.set_capabilities(board, call),
            Opcode::QUERY_PAGES => self.pages.query(&board.profile, call),
            Opcode::MANAGE_PAGES => self.pages.manage(board, call),
            Opcode::ACCESS_REG => registers::access(board, &self.capabilities.current(), call),
            Opcode::QUERY_SPECIAL_CONTEXTS
                if self.capabilities.current().terminate_scatter_list_mkey() =>
            {
                call.reply(
                    QuerySpecialContextsOut::new().set_terminate_scatter_list_mkey(TERMINATOR_KEY),
                )
            }
            Opcode::QUERY_VPORT_COUNTER => vport::query_counters(board, call),
            _ => self.execute_on_port(board, call).unwrap_or_else(|| {
                let capabilities = self.capabilities.current();
                engine
                    .command(board, capabilities.bytes(), call.opcode.0, call.input, call.output)
                    .unwrap_or_else(|| Err(Refusal::new(Status::BadOperation, "not supported")))
            }),
        }
    }

    fn execute_on_port(&self, board: &mut Board, call: &mut Call) -> Option<Outcome> {
        let capabilities = self.capabilities.current();
        // Linux asks an Ethernet port for its one P_Key too.
        if board.port.ethernet && call.opcode != Opcode::QUERY_HCA_VPORT_PKEY {
            nic_vport::execute(board, &capabilities, call)
        } else {
            vport::execute(board, &capabilities, call)
        }
    }

    fn set_capabilities(&mut self, board: &mut Board, call: &Call) -> Outcome {
        require!(self.pages.can_boot(&board.profile), NoResources, "boot pages are missing");
        self.capabilities.set(call)?;
        board.host_endian_atomics = self.capabilities.has_host_endian_atomics();
        Ok(())
    }
}
