//! The stages from reset to a running function and back.

use ferrib_hca::mlx5::layout::{
    EnableHcaIn, Opcode, QueryAdapterOut, QueryIssiOut, SetIssiIn, TeardownHcaIn, teardown_profile,
};

use super::Firmware;
use super::call::{Call, Outcome};
use super::capabilities::Capabilities;
use super::pages::Pages;
use crate::board::Board;
use crate::engine::Engine;
use crate::pci::MELLANOX;
use crate::sma::{self, MELLANOX_OUI};
use crate::verdict::require;

const BOARD_ID: &[u8; 16] = b"FERRIB0000000001";
/// Commands from here on came with ISSI 1.
const FIRST_OF_ISSI_1: Opcode = Opcode::CREATE_TIR;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Disabled,
    /// After ENABLE_HCA, and again after TEARDOWN_HCA.
    Enabled,
    Running,
    /// Prepared for a fast teardown, and waiting for the interface to be turned off.
    Closing,
}

impl Firmware {
    pub(super) fn check_stage(&self, opcode: Opcode) -> Outcome {
        let stages: &[Stage] = match opcode {
            Opcode::ENABLE_HCA => &[Stage::Disabled],
            Opcode::DISABLE_HCA | Opcode::SET_ISSI | Opcode::SET_HCA_CAP | Opcode::INIT_HCA => {
                &[Stage::Enabled]
            }
            Opcode::NOP
            | Opcode::QUERY_ISSI
            | Opcode::QUERY_PAGES
            | Opcode::MANAGE_PAGES
            | Opcode::QUERY_HCA_CAP
            | Opcode::QUERY_ADAPTER
            | Opcode::ACCESS_REG => &[Stage::Enabled, Stage::Running],
            _ => &[Stage::Running],
        };
        require!(stages.contains(&self.stage), BadSystemState, "the function is {:?}", self.stage);
        require!(self.issi > 0 || opcode < FIRST_OF_ISSI_1, BadOperation, "it needs ISSI 1");
        Ok(())
    }

    pub(super) fn enable(&mut self, call: &Call) -> Outcome {
        check_own_function(call)?;
        self.stage = Stage::Enabled;
        Ok(())
    }

    pub(super) fn disable(&mut self, board: &mut Board, call: &Call) -> Outcome {
        check_own_function(call)?;
        if self.pages.held() > 0 {
            board.verdicts.unproven(format!("DISABLE_HCA leaves {} pages", self.pages.held()));
        }
        self.forget_driver(board);
        Ok(())
    }

    /// Returns to the state before ENABLE_HCA.
    pub(super) fn forget_driver(&mut self, board: &mut Board) {
        self.stage = Stage::Disabled;
        self.issi = 0;
        self.capabilities = Capabilities::new(board);
        self.pages = Pages::default();
        board.host_endian_atomics = false;
    }

    pub(super) fn query_issi(&self, call: &mut Call) -> Outcome {
        call.reply(QueryIssiOut::new().set_current_issi(self.issi).set_supported_issi_dw0(1 << 1))
    }

    pub(super) fn set_issi(&mut self, call: &Call) -> Outcome {
        let issi = call.request::<SetIssiIn>().current_issi();
        require!(issi == 1, BadParameter, "ISSI {issi} is not supported");
        self.issi = issi;
        Ok(())
    }

    pub(super) fn init(&mut self, board: &mut Board) -> Outcome {
        self.pages.start(board)?;
        self.stage = Stage::Running;
        board.port.forced_loopback = self.capabilities.roce().fl_rc_qp_when_roce_enabled();
        let profile = &board.profile;
        // A function that does not own the port finds the link as the owner keeps it.
        let is_guest = profile.virtual_function || profile.refuses_optional_commands;
        if is_guest || !(profile.ethernet || profile.port_disabled) {
            board.on_each_port(sma::raise_link);
        }
        Ok(())
    }

    pub(super) fn teardown(
        &mut self,
        board: &mut Board,
        engine: &mut Engine,
        call: &Call,
    ) -> Outcome {
        let profile = call.request::<TeardownHcaIn>().profile();
        let graceful = profile == teardown_profile::GRACEFUL;
        let fast = profile == teardown_profile::PREPARE_FAST
            && self.capabilities.current().fast_teardown();
        require!(graceful || fast, BadParameter, "teardown profile {profile} is not offered");
        let leaked = engine.leaked();
        if graceful && !leaked.is_empty() {
            board.verdicts.unproven(format!("TEARDOWN_HCA finds {}", leaked.join(", ")));
        }
        self.stage = if graceful { Stage::Enabled } else { Stage::Closing };
        self.pages.stop();
        *engine = Engine::new(&board.profile);
        board.reset_ports();
        Ok(())
    }
}

pub(super) fn query_adapter(call: &mut Call) -> Outcome {
    let mut reply = QueryAdapterOut::new();
    let adapter = reply.query_adapter_struct_mut();
    adapter.set_ieee_vendor_id(MELLANOX_OUI).set_vsd_vendor_id(MELLANOX);
    adapter.set_vsd_contd_psid(BOARD_ID);
    call.reply(&reply)
}

/// The commands that enable a function and that move pages all name it in the same place.
pub(super) fn check_own_function(call: &Call) -> Outcome {
    let request: EnableHcaIn = call.request();
    let own = request.function_id() == 0 && !request.embedded_cpu_function();
    require!(own, BadParameter, "it names another function, and there is none");
    Ok(())
}
