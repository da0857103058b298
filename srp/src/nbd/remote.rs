//! An initiator's disk, as the server's storage.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use ferrib_verbs::BufferPool;
use ferrib_verbs::runtime::polling::Polling;

use super::disk::{self, Geometry, Operation, Piece};
use super::protocol::Failure;
use crate::scsi::{Sense, SenseKey};
use crate::{Disk, Error, Initiator, Request};

/// Longer requests are cut up, so that the buffers of a full queue stay small.
const LONGEST_PIECE: usize = 128 << 10;
/// A dead disk fails every request, and the log hears of one in this time.
const LOG_INTERVAL: Duration = Duration::from_secs(1);

pub fn geometry(disk: &Disk) -> Geometry {
    let block_size = disk.block_size();
    let max_trim = disk.max_unmap().unwrap_or(0).min(u32::MAX.into()) as u32;
    Geometry {
        size: disk.size(),
        block_size,
        read_only: disk.is_read_only(),
        max_transfer: (disk.max_transfer().min(LONGEST_PIECE) as u32).max(block_size),
        max_trim: max_trim - max_trim % block_size,
    }
}

pub struct Remote {
    initiator: Initiator,
    pub disk: Disk,
    buffers: BufferPool,
    /// A piece that the initiator would not take.
    refused: Option<(u64, Error)>,
    quiet_until: Option<Instant>,
    polling: Polling,
}

impl Remote {
    pub fn new(initiator: Initiator, disk: Disk, geometry: &Geometry) -> Result<Self, Error> {
        let buffers = initiator.pool(geometry.max_transfer as usize, initiator.depth())?;
        Ok(Self {
            initiator,
            disk,
            buffers,
            refused: None,
            quiet_until: None,
            polling: Polling::default(),
        })
    }

    fn submit(&mut self, piece: Piece, data: &[u8]) -> Result<(), Error> {
        let Piece { tag, operation, offset, len } = piece;
        let buffer = || self.buffers.take().ok_or(Error::QueueFull);
        let request = match operation {
            Operation::Read => {
                let mut buffer = buffer()?;
                buffer.set_len(len as usize)?;
                Request::read(&self.disk, offset, buffer)
            }
            Operation::Write { fua } => {
                let mut buffer = buffer()?;
                buffer.set_contents(data)?;
                Request::write(&self.disk, offset, buffer).fua(fua)
            }
            Operation::Flush => Request::flush(&self.disk),
            Operation::Trim { fua } => Request::unmap(&self.disk, offset, len.into()).fua(fua),
        };
        Ok(self.initiator.submit(request.tag(tag))?)
    }

    /// Logs the cause, for which a reply has no room.
    fn failure(&mut self, error: &Error) -> Failure {
        let now = self.initiator.runtime().now();
        if self.quiet_until.is_none_or(|until| now >= until) {
            tracing::error!("an NBD request failed: {error}");
            self.quiet_until = Some(now + LOG_INTERVAL);
        }
        match error.sense() {
            Some(sense) if sense.code() == Sense::NO_SPACE.code() => Failure::NoSpace,
            Some(sense) if sense.key() == SenseKey::DATA_PROTECT => Failure::ReadOnly,
            _ => Failure::Io,
        }
    }
}

impl disk::Disk for Remote {
    fn start(&mut self, piece: Piece, data: &[u8]) -> bool {
        if self.refused.is_some() {
            return false;
        }
        match self.submit(piece, data) {
            Ok(()) => self.polling = Polling::default(),
            Err(Error::QueueFull) => return false,
            Err(error) => self.refused = Some((piece.tag, error)),
        }
        true
    }

    fn reap(&mut self, mut ended: impl FnMut(u64, Result<&[u8], Failure>)) {
        if let Some((tag, error)) = self.refused.take() {
            ended(tag, Err(self.failure(&error)));
        }
        while let Some(completion) = self.initiator.poll() {
            self.polling = Polling::default();
            let status = completion.status().map_err(|error| self.failure(error));
            ended(completion.tag(), status.map(|()| completion.bytes()));
        }
    }

    fn has_path(&self) -> bool {
        self.initiator.active_path().is_some()
    }

    fn wait(&mut self, other: BorrowedFd<'_>, deadline: Instant) {
        let runtime = self.initiator.runtime();
        let spins = self.initiator.pending() > 0 && self.polling.spins(runtime, runtime.now());
        if spins || self.initiator.naps(&mut self.polling, &[other], deadline) {
            return;
        }
        let timer = self.initiator.arm();
        let runtime = self.initiator.runtime();
        let own = self.initiator.as_fd();
        let deadline = timer.map_or(deadline, |timer| runtime.deadline(timer).min(deadline));
        runtime.wait(&[own, other], deadline);
    }
}
