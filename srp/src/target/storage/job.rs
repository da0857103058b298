//! What a channel hands to the storage threads, and how it comes back.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam_channel::{Receiver, Sender};
use ferrib_verbs::Buffer;
use ferrib_verbs::runtime::Signal;

use crate::disk::{Change, Operation};
use crate::profile::CREDITS;
use crate::scsi::Sense;
use crate::target::exchange::Segment;

/// A channel, as its jobs know it. It lives until the last of them has ended.
#[derive(Debug)]
pub(in crate::target) struct Client {
    is_gone: AtomicBool,
    /// For each slot, whether its command has been aborted.
    aborted: [AtomicBool; CREDITS],
}

impl Default for Client {
    fn default() -> Self {
        Self { is_gone: false.into(), aborted: [const { AtomicBool::new(false) }; CREDITS] }
    }
}

impl Client {
    /// The jobs of an aborted command that have not started are skipped.
    #[inline]
    pub fn set_aborted(&self, slot: usize, is_aborted: bool) {
        self.aborted[slot].store(is_aborted, Ordering::Relaxed);
    }

    pub(super) fn wants(&self, slot: usize) -> bool {
        !self.is_gone.load(Ordering::Relaxed) && !self.aborted[slot].load(Ordering::Relaxed)
    }
}

/// Once a channel drops this, its jobs that have not started are skipped.
#[derive(Debug, Default)]
pub(in crate::target) struct ClientGuard(pub Arc<Client>);

impl Drop for ClientGuard {
    fn drop(&mut self) {
        self.0.is_gone.store(true, Ordering::Relaxed);
    }
}

#[derive(Debug)]
pub(in crate::target) enum Work {
    Read {
        buffer: Buffer,
        offset: u64,
        segment: Segment,
    },
    Write {
        buffer: Buffer,
        offset: u64,
    },
    /// `at` is the buffer's offset in the command's data.
    Compare {
        buffer: Buffer,
        offset: u64,
        at: u32,
        write_first: bool,
    },
    /// Saves what a PERSISTENT RESERVE OUT has prepared. That takes effect as the job comes back.
    Reserve(Box<Change>),
    Other {
        operation: Box<Operation>,
        answer: Vec<u8>,
    },
    Flush,
}

impl Work {
    /// Whether it may change a block, or who may.
    pub fn writes(&self) -> bool {
        match self {
            Self::Read { .. } | Self::Flush => false,
            Self::Write { .. } | Self::Reserve(_) => true,
            Self::Compare { write_first, .. } => *write_first,
            Self::Other { operation, .. } => operation.writes(),
        }
    }

    /// Whether nothing else may read or write its LUN meanwhile.
    pub fn is_atomic(&self) -> bool {
        match self {
            Self::Other { operation, .. } => {
                matches!(**operation, Operation::CompareAndWrite { .. })
            }
            _ => matches!(self, Self::Compare { write_first: true, .. }),
        }
    }
}

impl From<Operation> for Work {
    fn from(operation: Operation) -> Self {
        Self::Other { operation: Box::new(operation), answer: Vec::new() }
    }
}

#[derive(Debug)]
pub(in crate::target) struct Job {
    pub client: Arc<Client>,
    pub slot: usize,
    pub work: Work,
    pub result: Result<(), Sense>,
    pub unit: usize,
    /// For a copy, its source and the unit that its command was sent to.
    pub(super) other_units: Option<[usize; 2]>,
    pub(super) number: u64,
}

impl Job {
    /// Its place under each unit that must wait for it.
    pub(super) fn ids(&self) -> impl Iterator<Item = (usize, u64)> {
        let units = self.other_units.into_iter().flatten().chain([self.unit]);
        units.map(|unit| (unit, self.number))
    }
}

/// Jobs on their way back.
pub(super) struct Done {
    pub sender: Sender<Job>,
    pub receiver: Receiver<Job>,
    pub signal: Signal,
}

impl Done {
    pub fn push(&self, job: Job) {
        // It cannot be closed while this holds a receiver.
        _ = self.sender.send(job);
        self.signal.raise();
    }
}
