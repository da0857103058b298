//! The initialisation segment: versions, the command queue's address and doorbell, and health.

use std::time::{Duration, Instant};

use ferrib_hca::mlx5::layout::{
    COMMAND_INTERFACE_REVISION, DefaultTimeout, HealthSyndrome, InitialSeg, init_segment,
    nic_interface,
};
use zerocopy::IntoBytes;

use super::Firmware;
use super::boot::Stage;
use crate::board::Board;
use crate::clock::Clock;
use crate::engine::Engine;

const LOG_SLOTS: u8 = 5;
pub(super) const LOG_SLOT_STRIDE: u8 = 6;
/// What newer firmware allows itself for a command, and for starting. The first is not Linux's default,
/// so that a driver which ignores it shows.
const TIMEOUTS: [(usize, u32); 2] =
    [(init_segment::COMMAND_TIMEOUT, 50), (init_segment::START_TIMEOUT, 120)];
const HEALTH_PERIOD: Duration = Duration::from_millis(10);

// Byte offsets, from Linux's `mlx5_init_seg`.
const QUEUE_HIGH: u64 = 0x10;
const QUEUE_LOW: u64 = 0x14;
const DOORBELL: u64 = 0x18;

pub(super) struct Segment {
    registers: Box<InitialSeg>,
    reset_at: Instant,
    clock: Clock,
}

impl Segment {
    pub(super) fn new(board: &Board, states_timeouts: bool) -> Self {
        let mut registers = Box::new(InitialSeg::new());
        let [major, minor, subminor] = board.profile.card.traits().firmware;
        registers.set_fw_rev_major(major).set_fw_rev_minor(minor).set_fw_rev_subminor(subminor);
        registers.set_cmd_interface_rev(COMMAND_INTERFACE_REVISION);
        registers.set_log_cmdq_size(LOG_SLOTS).set_log_cmdq_stride(LOG_SLOT_STRIDE);
        registers.set_embedded_cpu(board.profile.embedded_cpu);
        if board.profile.stale_syndrome {
            registers.health_buffer_mut().set_synd(HealthSyndrome::EQ_OVERRUN.0).set_valid(true);
        }
        for (at, seconds) in TIMEOUTS.into_iter().filter(|_| states_timeouts) {
            registers.as_mut_bytes()[at..][..4]
                .copy_from_slice(DefaultTimeout::seconds(seconds).bytes());
        }
        Self { registers, reset_at: board.now(), clock: Clock::start(board) }
    }

    /// The two words may be written in either order, as libmlx5 and Linux differ on it.
    pub(super) fn queue_address(&self) -> u64 {
        u64::from(self.registers.cmdq_phy_addr_63_32()) << 32
            | u64::from(self.registers.cmdq_phy_addr_31_12()) << 12
    }

    fn is_initializing(&self, board: &Board) -> bool {
        self.is_within(board, board.profile.start_delay.max(board.profile.silent_after_reset))
    }

    /// Whether less than `time` has passed since the reset.
    fn is_within(&self, board: &Board, time: Duration) -> bool {
        board.now() < self.reset_at + time
    }

    /// Brings the registers that change by themselves up to date. A failure freezes them.
    fn refresh(&mut self, board: &Board) {
        if let Some(syndrome) = board.failure {
            self.registers.set_health_syndrome(syndrome.0);
            self.registers.health_buffer_mut().set_synd(syndrome.0).set_rfr(true).set_valid(true);
            return;
        }
        let age = board.now().saturating_duration_since(self.reset_at).as_nanos();
        let initializing = self.is_initializing(board);
        self.registers.set_initializing(initializing);
        self.registers.set_health_counter((age / HEALTH_PERIOD.as_nanos()) as u32);
        let ticks = self.clock.ticks().to_be_bytes();
        self.registers.as_mut_bytes()[init_segment::TIMER_HIGH..][..8].copy_from_slice(&ticks);
    }
}

impl Firmware {
    pub(crate) fn answers_config_reads(&self, board: &Board) -> bool {
        !self.vanished && !self.segment.is_within(board, board.profile.silent_after_reset / 2)
    }

    /// Reads the BAR into `data`, which a device that does not answer leaves as it is.
    pub(crate) fn read(
        &mut self,
        board: &Board,
        engine: &mut Engine,
        offset: u64,
        data: &mut [u8],
    ) {
        if self.vanished || self.segment.is_within(board, board.profile.silent_after_reset) {
            return;
        }
        self.segment.refresh(board);
        let is_clock =
            [init_segment::TIMER_HIGH, init_segment::TIMER_LOW].contains(&(offset as usize));
        if is_clock || board.profile.always_stamps {
            engine.stamp_completions(&self.segment.clock);
        }
        let rest = self.segment.registers.bytes().get(offset as usize..).unwrap_or_default();
        let len = data.len().min(rest.len());
        data.fill(0);
        data[..len].copy_from_slice(&rest[..len]);
    }

    pub(crate) fn write(&mut self, board: &mut Board, offset: u64, data: &[u8]) {
        if board.failure.is_some() {
            return;
        }
        if self.segment.is_initializing(board) {
            let what = format!("register {offset:#x} is written while firmware is initialising");
            return board.verdicts.refused(what);
        }
        if data.len() != 4 || ![QUEUE_HIGH, QUEUE_LOW, DOORBELL].contains(&offset) {
            let what = format!("a write of {} bytes to register {offset:#x}", data.len());
            return board.verdicts.unproven(what);
        }
        let mut written = InitialSeg::new();
        written.as_mut_bytes()[offset as usize..][..4].copy_from_slice(data);
        match offset {
            QUEUE_HIGH => {
                self.segment.registers.set_cmdq_phy_addr_63_32(written.cmdq_phy_addr_63_32());
            }
            QUEUE_LOW => self.write_low_word(board, &written),
            _ if self.segment.registers.nic_interface() == nic_interface::FULL_DRIVER => {
                self.queue.ring(written.command_doorbell_vector());
                board.firmware_pending = true;
            }
            _ => board.verdicts.refused("a command is rung while the interface is off"),
        }
    }

    /// The low word of the address shares its register with the state of the interface.
    fn write_low_word(&mut self, board: &mut Board, written: &InitialSeg) {
        if written.log_cmdq_size() != 0 || written.log_cmdq_stride() != 0 {
            board.verdicts.unproven("the command queue's address has low bits set");
        }
        let state = written.nic_interface();
        match state {
            nic_interface::FULL_DRIVER => {}
            nic_interface::DISABLED if self.stage == Stage::Closing => self.forget_driver(board),
            nic_interface::SW_RESET => {
                board.verdicts.refused("interface state 7 makes later commands hang");
            }
            _ => board.verdicts.unproven(format!("interface state {state} at {:?}", self.stage)),
        }
        if self.segment.registers.nic_interface() != nic_interface::SW_RESET {
            self.segment.registers.set_nic_interface(state);
        }
        self.segment.registers.set_cmdq_phy_addr_31_12(written.cmdq_phy_addr_31_12());
    }
}
