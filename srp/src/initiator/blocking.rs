//! The calls that wait for their result, on top of the queue.

use std::ops::Range;
use std::task::Poll;
use std::time::Duration;

use ferrib_verbs::runtime::cancellation_point;
use ferrib_verbs::{Buffer, BufferPool};

use super::Initiator;
use super::disk::{Disk, Extent, STATUS_LEN, copy_overlap};
use super::request::{Completion, Request};
use super::slot::Context;
use super::survey::{Survey, Wanted};
use crate::Error;
use crate::nexus::scan::Scan;
use crate::scsi::{Lun, SenseKey};

/// How many commands one blocking call keeps in flight, and their size.
pub(super) const DEPTH: usize = 4;
const CHUNK: usize = 256 << 10;

fn chunk(disk: &Disk) -> u64 {
    CHUNK.min(disk.max_transfer()) as u64
}

impl Initiator {
    /// The LUNs that the target has for us, in order.
    pub fn luns(&mut self) -> Result<Vec<Lun>, Error> {
        self.finish_survey(Self::poll_luns)
    }

    /// Asks what the disk at `lun` is. From then on, a new session must have the same disk.
    ///
    /// Opening it again shows what has changed, such as its size. It also brings back a disk that
    /// was stopped, and [accepts](Self::accept_lost_writes) a loss that has been reported.
    pub fn open(&mut self, lun: impl Into<Lun>) -> Result<Disk, Error> {
        let wanted = Wanted::At(lun.into());
        let disk = self.finish_survey(|this, survey| this.poll_open(survey, wanted))?;
        self.accept_lost_writes(&disk);
        Ok(disk)
    }

    /// Logs in on each path that stands by, and says for every path whether it leads to `disk`.
    ///
    /// Without this, a path that is wrongly set up is found only when it is needed.
    pub fn check_paths(&mut self, disk: &Disk) -> Vec<Result<(), Error>> {
        let check = |path| {
            if self.active_path() == Some(path) {
                return Ok(());
            }
            self.visit(path, disk).map(drop)
        };
        (0..self.settings.paths.len()).map(check).collect()
    }

    /// A session of its own on one path, and the number that `disk` has there.
    pub(super) fn visit(&self, path: usize, disk: &Disk) -> Result<(Self, Lun), Error> {
        let mut settings =
            self.settings.clone().depth(1).channels(1).reconnect_timeout(Duration::ZERO);
        settings.paths = vec![self.settings.paths[path].clone()];
        let mut visitor = settings.connect()?;
        let find = |_: &Self, scan: &Scan| scan.find(disk.description(), false);
        let lun = visitor.finish_survey(|this, survey| this.poll_scan(survey, find))??;
        Ok((visitor, lun))
    }

    /// Carries out one request. The completions of others wait for [`poll`](Self::poll).
    pub fn execute(&mut self, request: Request<'_>) -> Result<Completion, Error> {
        self.start(request)?;
        self.wait_for_own().into_result()
    }

    /// Fills `bytes` from `offset` on. The range need not be whole blocks.
    pub fn read_at(&mut self, disk: &Disk, offset: u64, bytes: &mut [u8]) -> Result<(), Error> {
        disk.check_range(offset, bytes.len() as u64)?;
        self.stream(
            disk.blocks_around(offset..offset + bytes.len() as u64),
            chunk(disk),
            |range, buffer| Request::read(disk, range.start, buffer),
            |at, chunk| copy_overlap((at, chunk), (offset, bytes)),
        )
    }

    /// Stores `bytes` from `offset` on. The disk may keep them in a cache until a flush.
    ///
    /// A block that is covered only in part is read first, so nobody else may write it meanwhile.
    pub fn write_at(&mut self, disk: &Disk, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        disk.check_range(offset, bytes.len() as u64)?;
        let [(_, head), (start, whole), (end, tail)] = disk.split_at_blocks(offset, bytes);
        self.read_modify_write(disk, offset, head)?;
        let write = |Range { start: at, .. }, mut buffer: Buffer| {
            let len = buffer.len();
            buffer.copy_from_slice(&whole[(at - start) as usize..][..len]);
            Request::write(disk, at, buffer)
        };
        self.stream(start..end, chunk(disk), write, |_, _| {})?;
        self.read_modify_write(disk, end, tail)
    }

    /// Changes a part of one block.
    fn read_modify_write(&mut self, disk: &Disk, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        if bytes.is_empty() {
            return Ok(());
        }
        let mut block = vec![0; disk.block_size() as usize];
        let within = offset % block.len() as u64;
        self.read_at(disk, offset - within, &mut block)?;
        block[within as usize..][..bytes.len()].copy_from_slice(bytes);
        self.write_at(disk, offset - within, &block)
    }

    /// Puts every write that has completed on stable storage, or fails: with
    /// [`Error::WritesLost`] if the target may no longer have them all.
    pub fn flush(&mut self, disk: &Disk) -> Result<(), Error> {
        self.execute(Request::flush(disk)).map(drop)
    }

    /// Lets the disk free the whole blocks within a range of any length.
    pub fn unmap(&mut self, disk: &Disk, offset: u64, len: u64) -> Result<(), Error> {
        disk.check_range(offset, len)?;
        let block = u64::from(disk.block_size());
        let mut at = offset.next_multiple_of(block);
        let end = (offset + len) / block * block;
        while at < end {
            let len = (end - at).min(disk.max_unmap().unwrap_or(u64::MAX));
            self.execute(Request::unmap(disk, at, len)).map(drop)?;
            at += len;
        }
        Ok(())
    }

    /// Makes a range of any length read as zeros. A thin disk frees the blocks, if it can.
    ///
    /// As with [`write_at`](Self::write_at), a block that is covered only in part is read first.
    pub fn write_zeroes(&mut self, disk: &Disk, offset: u64, len: u64) -> Result<(), Error> {
        disk.check_range(offset, len)?;
        let block = u64::from(disk.block_size());
        let start = offset.next_multiple_of(block).min(offset + len);
        let end = ((offset + len) / block * block).max(start);
        self.read_modify_write(disk, offset, &vec![0; (start - offset) as usize])?;
        let zeroes = |range: Range<u64>, mut buffer: Buffer| {
            let len = range.end - range.start;
            if disk.max_write_same().is_none() {
                buffer.fill(0);
                return Request::write(disk, range.start, buffer);
            }
            Request::write_zeroes(disk, range.start, len, true, buffer)
        };
        let step = disk.max_write_same().unwrap_or(chunk(disk));
        self.stream(start..end, step, zeroes, |_, _| {})?;
        self.read_modify_write(disk, end, &vec![0; (offset + len - end) as usize])
    }

    /// The next few runs of data and of holes, from `offset` on. There is at least one.
    pub(crate) fn extents(&mut self, disk: &Disk, offset: u64) -> Result<Vec<Extent>, Error> {
        disk.check_range(offset, 1)?;
        if !disk.reports_holes() {
            return Ok(disk.extents(offset, &[]).collect());
        }
        let mut buffer = self.blocking_buffer()?;
        buffer.truncate(STATUS_LEN);
        match self.execute(Request::lba_status(disk, offset, buffer)) {
            Ok(answer) => Ok(disk.extents(offset, answer.bytes()).collect()),
            Err(error) if error.sense().is_some_and(|it| it.key() == SenseKey::ILLEGAL_REQUEST) => {
                Ok(disk.extents(offset, &[]).collect())
            }
            Err(error) => Err(error),
        }
    }

    /// Covers a range of whole blocks with requests of `step` bytes, a few at a time. After a
    /// failure, it starts no more, and waits for those that it has started.
    fn stream<'a>(
        &mut self,
        range: Range<u64>,
        step: u64,
        mut request: impl FnMut(Range<u64>, Buffer) -> Request<'a>,
        mut done: impl FnMut(u64, &[u8]),
    ) -> Result<(), Error> {
        let pool = self.blocking_pool()?;
        let mut at = range.start;
        let mut in_flight = 0;
        let mut result = Ok(());
        loop {
            while result.is_ok()
                && at < range.end
                && let Some(mut buffer) = pool.take()
            {
                let len = step.min(range.end - at);
                buffer.truncate(len as usize);
                cancellation_point();
                result = self.start(request(at..at + len, buffer).tag(at));
                in_flight += usize::from(result.is_ok());
                at += len;
            }
            if in_flight == 0 {
                return result;
            }
            in_flight -= 1;
            let completion = self.wait_for_own().into_result();
            result = result.and(completion.map(|it| done(it.tag(), it.bytes())));
        }
    }

    fn blocking_pool(&mut self) -> Result<BufferPool, Error> {
        let pool = self.blocking_pool.take().map_or_else(|| self.pool(CHUNK, DEPTH), Ok)?;
        Ok(self.blocking_pool.insert(pool).clone())
    }

    pub(super) fn blocking_buffer(&mut self) -> Result<Buffer, Error> {
        Ok(self.blocking_pool()?.take().expect("no other blocking call is running"))
    }

    /// Waits for each query that `poll` sends, until it has a result.
    pub(super) fn finish_survey<T>(
        &mut self,
        mut poll: impl FnMut(&mut Self, &mut Survey) -> Poll<Result<T, Error>>,
    ) -> Result<T, Error> {
        let context = Context { is_blocking: true, ..Context::default() };
        let buffer = self.blocking_buffer()?;
        let mut survey = self.survey_in(context, buffer);
        loop {
            match poll(self, &mut survey) {
                Poll::Ready(result) => return result,
                Poll::Pending => survey.record(self.wait_for_own()),
            }
        }
    }

    fn start(&mut self, request: Request<'_>) -> Result<(), Error> {
        self.queue_request(request, true)?;
        self.dispatch_if_due();
        Ok(())
    }

    /// The nexus ends every command within its timeouts, so this needs no deadline of its own.
    fn wait_for_own(&mut self) -> Completion {
        let own = |this: &mut Self| loop {
            match this.next_completion()? {
                (completion, true) => return Some(completion),
                (completion, false) => this.deferred.push_back(completion),
            }
        };
        loop {
            if let Some(completion) = self.wait_for(Duration::MAX, own) {
                return completion;
            }
        }
    }
}
