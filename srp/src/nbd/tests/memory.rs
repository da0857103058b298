//! A disk in memory, which checks what it is asked.

use std::os::fd::BorrowedFd;
use std::task::Poll;
use std::time::{Duration, Instant};

use ferrib_verbs::runtime::Runtime;

use crate::initiator::Extent;
use crate::nbd::protocol::{Failure, Operation};
use crate::nbd::storage::{BUFFER_LEN, Catalog, Command, Ended, Export, Refusal, Storage};

/// Takes up to `room` commands, and carries them out one at a time in random order. Its last block
/// fails, and it calls each block of zeros a hole.
pub struct Memory {
    pub bytes: Vec<u8>,
    pub history: Vec<Operation>,
    pub most_pending: usize,
    export: Export,
    pending: Vec<(usize, Command, Option<Vec<u8>>)>,
    room: usize,
    random: fastrand::Rng,
    /// It answers every second question.
    is_asked: bool,
}

impl Memory {
    pub fn new(export: Export, room: usize) -> Self {
        Self {
            bytes: vec![0; export.size as usize],
            history: Vec::new(),
            most_pending: 0,
            export,
            pending: Vec::new(),
            room,
            random: fastrand::Rng::with_seed(1),
            is_asked: false,
        }
    }

    fn run(&mut self, command: Command, buffer: &mut [u8]) -> Result<usize, Failure> {
        let Command { operation, offset, len, .. } = command;
        let len = len as usize;
        self.history.push(operation);
        if len > 0 && offset + len as u64 == self.export.size {
            return Err(Failure::Io);
        }
        let bytes = &mut self.bytes[offset as usize..][..len];
        match operation {
            Operation::Read => buffer[..len].copy_from_slice(bytes),
            Operation::Write { .. } => bytes.copy_from_slice(&buffer[..len]),
            Operation::Zero { .. } | Operation::Trim { .. } => bytes.fill(0),
            Operation::Flush | Operation::BlockStatus { .. } | Operation::Other => {}
        }
        Ok(len)
    }

    fn in_a_while<T>(&mut self, answer: T) -> Poll<T> {
        self.is_asked = !self.is_asked;
        if self.is_asked { Poll::Pending } else { Poll::Ready(answer) }
    }
}

impl Catalog for Memory {
    fn list(&mut self, _: usize) -> Poll<Result<Vec<String>, String>> {
        self.in_a_while(Ok(vec!["7".into()]))
    }

    fn find(&mut self, _: usize, name: &[u8]) -> Poll<Result<Export, String>> {
        self.in_a_while(if name == b"8" { Err("no such".into()) } else { Ok(self.export) })
    }
}

impl Storage for Memory {
    type Buffer = Vec<u8>;

    fn take_buffer(&mut self) -> Option<Vec<u8>> {
        // A real one holds what its last user left.
        Some(vec![0xee; BUFFER_LEN])
    }

    fn start(
        &mut self,
        tag: usize,
        command: Command,
        buffer: &mut Option<Vec<u8>>,
    ) -> Result<(), Refusal> {
        let Command { operation, offset, len, .. } = command;
        let lens = match operation {
            Operation::Read | Operation::Write { .. } => 1..=self.export.max_transfer,
            Operation::Zero { .. } => 1..=self.export.max_zeroes,
            Operation::Trim { .. } => 1..=self.export.max_trim,
            Operation::Flush | Operation::BlockStatus { .. } => 0..=0,
            Operation::Other => panic!("a disk got an unknown command"),
        };
        assert!(lens.contains(&len) && offset + u64::from(len) <= self.export.size, "{command:?}");
        assert!((offset | u64::from(len)).is_multiple_of(self.export.block_size.into()));
        if self.pending.len() == self.room {
            return Err(Refusal::Full);
        }
        self.pending.push((tag, command, buffer.take()));
        Ok(())
    }

    fn pending(&self, _: usize) -> usize {
        self.pending.len()
    }

    fn reap(&mut self) -> Option<Ended<Vec<u8>>> {
        self.most_pending = self.most_pending.max(self.pending.len());
        let index = self.random.choice(0..self.pending.len()).filter(|_| self.random.bool())?;
        let (tag, command, mut buffer) = self.pending.swap_remove(index);
        let result = self.run(command, buffer.as_deref_mut().unwrap_or_default());
        Some(Ended { tag, result, buffer })
    }

    fn extents(&self, _: usize, offset: u64, _: &[u8]) -> impl Iterator<Item = Extent> {
        let len = self.export.block_size as usize;
        let blocks = (1..).zip(self.bytes.chunks(len)).skip(offset as usize / len);
        blocks.map(move |(count, block)| Extent {
            end: count * len as u64,
            is_hole: block.iter().all(|&byte| byte == 0),
        })
    }

    fn record(&mut self, _: usize, _: Operation, _: Option<u64>, _: Duration) {}

    fn forget(&mut self, _: usize) {}

    fn writable(&self) -> Vec<Export> {
        Vec::from_iter(Some(self.export).filter(|export| !export.read_only))
    }

    fn has_gone_flushed(&self, _: usize) -> bool {
        false
    }

    fn has_path(&self) -> bool {
        true
    }

    fn wait(&mut self, _: bool, _: bool, other: BorrowedFd<'_>, deadline: Instant) {
        if self.pending.is_empty() && !self.is_asked {
            Runtime::system().wait(&[other], deadline);
        }
    }
}
