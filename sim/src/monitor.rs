//! The window on a running model: its verdicts, commands and WQEs come out, faults go in.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::verdict::{Refusal, Status, Verdict};

/// Only the first verdicts are kept, because the later ones tend to be their consequences.
const MAX_VERDICTS: usize = 256;
/// A log keeps only its latest records. Loading Linux's drivers takes about 7,000 commands.
const MAX_RECORDS: usize = 1 << 16;

/// A handle on one model's logs and faults, usable from any thread.
#[derive(Clone, Debug, Default)]
pub struct Monitor(Arc<Mutex<Shared>>);

#[derive(Debug, Default)]
struct Shared {
    verdicts: Vec<Verdict>,
    commands: Log<CommandRecord>,
    wqes: Log<WqeRecord>,
    command_count: u64,
    faults: Vec<(Fault, When)>,
}

/// `None` until somebody asks for it.
#[derive(Debug)]
struct Log<T>(Option<VecDeque<T>>);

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

/// One send WQE, as it was in the ring when the model learnt of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WqeRecord {
    /// The `st` of its QP's context.
    pub service_type: u8,
    /// As many octwords as its control segment counts.
    pub bytes: Vec<u8>,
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
        self.lock().commands.start();
    }

    /// Removes and returns the logged commands, in the order of their completion.
    pub fn take_commands(&self) -> Vec<CommandRecord> {
        self.lock().commands.take()
    }

    /// Asks for a log of the QPs' send WQEs. Only a model that is made afterwards keeps one.
    pub fn log_wqes(&self) {
        self.lock().wqes.start();
    }

    /// Removes and returns the logged WQEs, in the order of their posting.
    pub fn take_wqes(&self) -> Vec<WqeRecord> {
        self.lock().wqes.take()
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
        self.lock().commands.push(record);
    }

    pub(crate) fn logs_wqes(&self) -> bool {
        self.lock().wqes.0.is_some()
    }

    pub(crate) fn record_wqe(&self, record: WqeRecord) {
        self.lock().wqes.push(record);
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
        ferrib_runtime::lock(&self.0)
    }
}

impl<T> Default for Log<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> Log<T> {
    fn start(&mut self) {
        self.0.get_or_insert_default();
    }

    fn push(&mut self, record: T) {
        let Some(records) = &mut self.0 else { return };
        if records.len() == MAX_RECORDS {
            records.pop_front();
        }
        records.push_back(record);
    }

    fn take(&mut self) -> Vec<T> {
        self.0.iter_mut().flat_map(|records| records.drain(..)).collect()
    }
}

impl Shared {
    fn take_fault(&mut self, is_due: impl Fn(Fault, When) -> bool) -> Option<Fault> {
        let index = self.faults.iter().position(|&(fault, when)| is_due(fault, when))?;
        Some(self.faults.remove(index).0)
    }
}
