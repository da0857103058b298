//! What a channel hands to the storage threads, and how it comes back.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam_channel::{Receiver, Sender};
use ferrib_verbs::Buffer;
use ferrib_verbs::runtime::Signal;

use crate::disk::{Change, Operation};
use crate::scsi::Sense;
use crate::target::exchange::Segment;

/// A channel, as its jobs know it. It lives until the last of them has ended.
#[derive(Debug, Default)]
pub(in crate::target) struct Client {
    pub(super) is_gone: AtomicBool,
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
    pub(super) number: u64,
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
