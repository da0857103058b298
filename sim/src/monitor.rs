//! The window on a running model: its verdicts and command log come out, faults go in.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::verdict::{Refusal, Status, Verdict};

/// Only the first verdicts are kept, because the later ones tend to be their consequences.
const MAX_VERDICTS: usize = 256;
/// Only the latest commands are kept. Loading Linux's drivers takes about 7,000.
const MAX_COMMANDS: usize = 1 << 16;

/// A handle on one model's logs and faults, usable from any thread.
#[derive(Clone, Debug, Default)]
pub struct Monitor(Arc<Mutex<Shared>>);

#[derive(Debug, Default)]
struct Shared {
    verdicts: Vec<Verdict>,
    /// `None` until somebody asks for a log.
    commands: Option<VecDeque<CommandRecord>>,
    command_count: u64,
    faults: Vec<(Fault, When)>,
}

/// One firmware command, as the model received and answered it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CommandRecord {
    /// The opcode.
    pub opcode: u16,
    /// The whole input.
    pub input: Vec<u8>,
    /// The whole output.
    pub output: Vec<u8>,
    /// Why it failed, if it did.
    pub refusal: Option<Refusal>,
}

/// A way for the adapter to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// One command is not carried out, and fails with this status.
    Refuse(Status),
    /// One command never ends, and its slot stays with firmware.
    Hang,
    /// Firmware reports a fatal error in its health buffer and stops, until a reset.
    Fatal,
    /// The device leaves the bus for good: reads return all ones and writes go nowhere.
    Vanish,
    /// The next completion entry makes no sense.
    GarbledCompletion,
}

/// When a [`Fault`] strikes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum When {
    /// At the model's next step, or for the faults of a command at the next command.
    Now,
    /// At the command that arrives when [`Monitor::command_count`] has this value.
    Command(u64),
    /// At the next command with this opcode.
    Opcode(u16),
}

impl Monitor {
    /// Everything that the driver has done wrong. Tests fail unless this is empty.
    pub fn verdicts(&self) -> Vec<Verdict> {
        self.lock().verdicts.clone()
    }

    /// Whether its model is gone, and left no verdict.
    pub fn has_ended_blameless(&self) -> bool {
        Arc::strong_count(&self.0) == 1 && self.lock().verdicts.is_empty()
    }

    /// Removes and returns the verdicts.
    pub fn take_verdicts(&self) -> Vec<Verdict> {
        std::mem::take(&mut self.lock().verdicts)
    }

    /// Starts to keep a log of commands.
    pub fn log_commands(&self) {
        self.lock().commands.get_or_insert_default();
    }

    /// Removes and returns the logged commands, in the order of their completion.
    pub fn take_commands(&self) -> Vec<CommandRecord> {
        self.lock().commands.as_mut().map(|log| log.drain(..).collect()).unwrap_or_default()
    }

    /// How many commands have arrived, logged or not.
    pub fn command_count(&self) -> u64 {
        self.lock().command_count
    }

    /// Arranges for one fault.
    pub fn inject(&self, fault: Fault, when: When) {
        self.lock().faults.push((fault, when));
    }

    pub(crate) fn record_verdict(&self, verdict: Verdict) {
        let mut shared = self.lock();
        if shared.verdicts.len() < MAX_VERDICTS {
            tracing::warn!("software adapter: {verdict}");
            shared.verdicts.push(verdict);
        }
    }

    pub(crate) fn record_command(&self, record: CommandRecord) {
        if let Some(log) = &mut self.lock().commands {
            if log.len() == MAX_COMMANDS {
                log.pop_front();
            }
            log.push_back(record);
        }
    }

    /// Counts a command that has arrived, and returns the fault that awaited it.
    pub(crate) fn admit_command(&self, opcode: u16) -> Option<Fault> {
        let mut shared = self.lock();
        let number = shared.command_count;
        shared.command_count += 1;
        shared.take_fault(|_, when| {
            [When::Now, When::Command(number), When::Opcode(opcode)].contains(&when)
        })
    }

    /// A fault that is due and needs no command.
    pub(crate) fn take_device_fault(&self) -> Option<Fault> {
        self.lock().take_fault(|fault, when| {
            when == When::Now && !matches!(fault, Fault::Refuse(_) | Fault::Hang)
        })
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Shared {
    fn take_fault(&mut self, is_due: impl Fn(Fault, When) -> bool) -> Option<Fault> {
        let index = self.faults.iter().position(|&(fault, when)| is_due(fault, when))?;
        Some(self.faults.remove(index).0)
    }
}
