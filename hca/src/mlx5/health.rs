//! Noticing that the adapter has stopped working.

use std::time::{Duration, Instant};

use super::function::{Function, register};
use super::layout::{Field, HealthBuffer, HealthSyndrome, Layout, Opcode, nic_interface};
use crate::{Error, Result};

const INTERFACE: &Field = register("nic_interface");
const BUFFER: &Field = register("health_buffer");
const COUNTER: &Field = register("health_counter");

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Linux reports a counter that has not moved in three polls, two seconds apart, and goes on.
const SUSPECT_MISSES: u8 = 6;
/// As long as a command may take, which is how Linux learns that the firmware is dead.
const FATAL_MISSES: u8 = 60;

/// A state from which only a reset leads out.
#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("it reads as all ones, so it was removed, lost power or left the PCI bus")]
    Vanished,
    #[error("something else has disabled or reset it")]
    Disabled,
    #[error(
        "its firmware reports: {} (extended syndrome {:#x}, assertion at {:#x})",
        HealthSyndrome(.0.synd()), .0.ext_synd(), .0.assert_existptr()
    )]
    Reported(HealthBuffer),
    #[error("its firmware's heartbeat has stopped")]
    Stalled,
}

fn read_buffer(function: &Function) -> HealthBuffer {
    let offsets = (BUFFER.offset / 8..).step_by(4).take(HealthBuffer::LEN / 4);
    HealthBuffer::parse(&offsets.flat_map(|offset| function.bus.read32(offset)).collect::<Vec<_>>())
}

/// Whether reads have stopped reaching the device.
fn has_vanished(function: &Function) -> bool {
    read_buffer(function).fw_version() == u32::MAX
}

/// Gives the function up if it reads as all ones.
pub(super) fn ensure_present(function: &Function) -> Result<()> {
    if has_vanished(function) { Err(function.fail(Fault::Vanished)) } else { Ok(()) }
}

/// The health buffer can outlive a reset. What it holds at the start says nothing about this run.
pub(super) fn note_stale_syndrome(function: &mut Function) {
    let syndrome = HealthSyndrome(read_buffer(function).synd());
    if syndrome != HealthSyndrome::NONE {
        tracing::info!("the firmware of {} reported earlier: {syndrome}", function.bus.name());
    }
    function.stale_syndrome = syndrome;
}

/// Gives the function up. It may have vanished halfway through the reads that showed `fault`.
fn give_up(function: &Function, fault: Fault, command: Option<Opcode>) -> Error {
    let fault = if has_vanished(function) { Fault::Vanished } else { fault };
    match command {
        // The command may be the control task's, whose own error no program sees.
        Some(command) => function.fail(format_args!("during {command}, {fault}")),
        None => function.fail(fault),
    }
}

/// Gives the function up if a fault shows at a glance, perhaps while `command` is waited for.
///
/// Returns what the firmware reports short of a fault.
pub(super) fn check(function: &Function, command: Option<Opcode>) -> Result<HealthSyndrome> {
    glance(function).map_err(|fault| give_up(function, fault, command))
}

fn glance(function: &Function) -> Result<HealthSyndrome, Fault> {
    let buffer = read_buffer(function);
    let syndrome = match HealthSyndrome(buffer.synd()) {
        stale if stale == function.stale_syndrome && !buffer.rfr() => HealthSyndrome::NONE,
        syndrome => syndrome,
    };
    let lost_events = matches!(syndrome, HealthSyndrome::EQ_OVERRUN | HealthSyndrome::EQ_ERROR);
    if buffer.fw_version() == u32::MAX {
        return Err(Fault::Vanished);
    }
    if lost_events || (buffer.rfr() && syndrome != HealthSyndrome::NONE) {
        return Err(Fault::Reported(buffer));
    }
    match function.read(INTERFACE) as u8 {
        nic_interface::DISABLED | nic_interface::SW_RESET => Err(Fault::Disabled),
        _ => Ok(syndrome),
    }
}

/// The regular poll of a running adapter.
pub(super) struct Monitor {
    due: Instant,
    counter: u32,
    misses: u8,
    syndrome: HealthSyndrome,
}

impl Monitor {
    pub fn new(now: Instant) -> Self {
        Self { due: now + POLL_INTERVAL, counter: 0, misses: 0, syndrome: HealthSyndrome::NONE }
    }

    /// Polls if it is time to, and says when it next is. An error has given the function up.
    pub fn step(&mut self, function: &Function, now: Instant) -> Result<Instant> {
        if now < self.due {
            return Ok(self.due);
        }
        let syndrome = check(function, None)?;
        if syndrome != self.syndrome && syndrome != HealthSyndrome::NONE {
            tracing::warn!("the firmware of {} reports: {syndrome}", function.bus.name());
        }
        let counter = function.read(COUNTER);
        let misses = if counter == self.counter { self.misses.saturating_add(1) } else { 0 };
        *self = Self { due: now + POLL_INTERVAL, counter, misses, syndrome };
        match syndrome {
            _ if misses < SUSPECT_MISSES => Ok(self.due),
            HealthSyndrome::NONE if misses < FATAL_MISSES => {
                if misses == SUSPECT_MISSES {
                    tracing::warn!("{}: {}", function.bus.name(), Fault::Stalled);
                }
                Ok(self.due)
            }
            HealthSyndrome::NONE => Err(give_up(function, Fault::Stalled, None)),
            _ => Err(give_up(function, Fault::Reported(read_buffer(function)), None)),
        }
    }
}
