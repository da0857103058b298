//! Reads and writes of any range, as requests. They are written once, for both ways to wait.

use std::collections::VecDeque;
use std::io;

use super::DiskFile;
use super::poller::{Mode, Ticket};
use super::queue::{CHUNK, Extent, Outcome, Patch, Queue};
use crate::initiator::disk::copy_overlap;
use crate::{Error, Rejected, Request};

/// How many requests one call keeps in flight.
const WINDOW: usize = 4;

impl DiskFile {
    pub(super) async fn request(&self, mode: Mode, request: Request<'_>) -> Outcome {
        let changes = request.changes().map(|(disk, bytes)| Extent { disk: disk.clone(), bytes });
        let mut request = Some(request);
        let submit = |queue: &mut Queue, key| {
            request.take().into_iter().for_each(|request| queue.submit(key, request, None));
            Ok(())
        };
        match self.poller.start(mode, changes, submit).await {
            Ok(ticket) => ticket.outcome().await,
            Err(error) => Err(Rejected { error, buffer: request.and_then(|it| it.buffer) }),
        }
    }

    /// Fills as much of `bytes` as the disk has from `offset` on, and says how much that is.
    pub(super) async fn read_range(
        &self,
        mode: Mode,
        bytes: &mut [u8],
        offset: u64,
    ) -> io::Result<usize> {
        let len = self.fitting(bytes.len(), offset);
        let blocks = self.disk.blocks_around(offset..offset + len as u64);
        let mut starts = blocks.clone().step_by(self.chunk());
        let mut window = VecDeque::new();
        loop {
            // While a caller waits in line, the buffers of its window would be out of use.
            if (window.is_empty() || window.len() < WINDOW && self.poller.queue().has_room())
                && let Some(at) = starts.next()
            {
                let len = (blocks.end - at).min(self.chunk() as u64) as usize;
                window.push_back((at, self.start_read(mode, at, len).await?));
            } else if let Some((at, ticket)) = window.pop_front() {
                copy_overlap((at, ticket.outcome().await?.bytes()), (offset, &mut bytes[..len]));
            } else {
                return Ok(len);
            }
        }
    }

    async fn start_read(&self, mode: Mode, offset: u64, len: usize) -> Result<Ticket<'_>, Error> {
        let submit = |queue: &mut Queue, key| {
            let buffer = queue.buffer(len)?;
            queue.submit(key, Request::read(&self.disk, offset, buffer), None);
            Ok(())
        };
        self.poller.start(mode, None, submit).await
    }

    /// Stores as much of `bytes` as fits from `offset` on, and says how much that is.
    pub(super) async fn write_range(
        &self,
        mode: Mode,
        bytes: &[u8],
        offset: u64,
    ) -> io::Result<usize> {
        let len = self.fitting(bytes.len(), offset);
        if len == 0 {
            let (lun, size) = (self.disk.lun(), self.disk.size());
            let error = Error::OutOfRange { lun, offset, len: bytes.len() as u64, size };
            let full = io::Error::new(io::ErrorKind::StorageFull, error);
            return if bytes.is_empty() { Ok(0) } else { Err(full) };
        }
        let parts = self.disk.split_at_blocks(offset, &bytes[..len]).into_iter();
        let mut chunks = parts.flat_map(|(start, part)| {
            (start..).step_by(self.chunk()).zip(part.chunks(self.chunk()))
        });
        let mut window = VecDeque::new();
        let mut result = Ok(len);
        // After a failure it starts no more, and waits for those that it has started.
        loop {
            if result.is_ok()
                && window.len() < WINDOW
                && let Some((at, chunk)) = chunks.next()
            {
                let started = self.start_write(mode, at, chunk).await;
                result = started.map(|ticket| window.push_back(ticket)).and(result);
            } else if let Some(ticket) = window.pop_front() {
                result = result.and(ticket.outcome().await.map(|_| len).map_err(Error::from));
            } else {
                return Ok(result?);
            }
        }
    }

    /// `bytes` are whole blocks, or a part of one.
    async fn start_write(
        &self,
        mode: Mode,
        offset: u64,
        bytes: &[u8],
    ) -> Result<Ticket<'_>, Error> {
        let blocks = self.disk.blocks_around(offset..offset + bytes.len() as u64);
        let extent = Extent { disk: self.disk.clone(), bytes: blocks.clone() };
        let submit = |queue: &mut Queue, key| {
            let mut buffer = queue.buffer((blocks.end - blocks.start) as usize)?;
            if buffer.len() == bytes.len() {
                buffer.copy_from_slice(bytes);
                queue.submit_copy(key, Request::write(&self.disk, offset, buffer), None);
            } else {
                let patch =
                    Patch { within: (offset - blocks.start) as usize, bytes: bytes.to_vec() };
                queue.submit_copy(
                    key,
                    Request::read(&self.disk, blocks.start, buffer),
                    Some(patch),
                );
            }
            Ok(())
        };
        self.poller.start(mode, Some(extent), submit).await
    }

    /// How many of `len` bytes at `offset` lie within the disk.
    fn fitting(&self, len: usize, offset: u64) -> usize {
        self.disk.size().saturating_sub(offset).min(len as u64) as usize
    }

    fn chunk(&self) -> usize {
        CHUNK.min(self.disk.max_transfer()).max(self.disk.block_size() as usize)
    }
}
