//! The calls that wait for their result, on top of the queue.

use std::ops::Range;
use std::time::Duration;

use ferrib_verbs::runtime::cancellation_point;
use ferrib_verbs::{Buffer, BufferPool};

use super::Initiator;
use super::disk::{Disk, copy_overlap};
use super::request::{Completion, Request, query_command};
use super::slot::Context;
use crate::Error;
use crate::nexus::Class;
use crate::nexus::identity::Description;
use crate::nexus::scan::{AccessState, Query, Scan, Unfinished};
use crate::scsi::Lun;

/// How many commands one blocking call keeps in flight, and their size.
pub(super) const DEPTH: usize = 4;
const CHUNK: usize = 256 << 10;
/// How many sessions may end under one scan, beside a change to each path.
const SCAN_TRIES: usize = 4;

impl Initiator {
    /// The LUNs that the target has for us, in order.
    pub fn luns(&mut self) -> Result<Vec<Lun>, Error> {
        self.scan(Scan::luns)
    }

    /// Asks what the disk at `lun` is. From then on, a new session must have the same disk.
    ///
    /// Opening it again shows what has changed, such as its size. It also brings back a disk that
    /// was stopped, and [accepts](Self::accept_lost_writes) a loss that has been reported.
    pub fn open(&mut self, lun: impl Into<Lun>) -> Result<Disk, Error> {
        let (description, access) = self.describe_on_any_path(lun.into())?;
        let index = self.multipath.add_disk(&description, &access, &mut self.nexus);
        let is_same =
            |disk: &&Disk| disk.nexus_index() == index && *disk.description() == description;
        if let Some(disk) = self.disks.iter().find(is_same) {
            return Ok(disk.clone());
        }
        let limit =
            self.settings.lowest("max_sect").map_or(u64::MAX, |sectors| sectors as u64 * 512);
        let disk = Disk::new(self.disks.len(), index, description, limit);
        self.disks.push(disk.clone());
        Ok(disk)
    }

    /// Leaves each path that does not serve the LUN. If none does, the last one's answer stands.
    fn describe_on_any_path(&mut self, lun: Lun) -> Result<(Description, AccessState), Error> {
        for _ in 1..self.settings.paths.len() {
            match self.describe(lun) {
                Ok((_, AccessState::Refused(error))) => {
                    self.multipath.leave_path(error, &mut self.nexus)
                }
                Err(error) if error.is_inaccessible() => {
                    self.multipath.leave_path(error, &mut self.nexus)
                }
                answer => return answer,
            }
        }
        self.describe(lun)
    }

    fn describe(&mut self, lun: Lun) -> Result<(Description, AccessState), Error> {
        let known = self.directory.clone();
        let has_choice = self.settings.paths.len() > 1;
        let (mut description, access, directory) = self.scan(|scan| {
            let description = scan.describe(lun)?;
            let access = if has_choice { scan.access(lun)? } else { AccessState::Optimised };
            let is_nameless = description.identity.names.is_empty();
            let is_known = is_nameless || known.agrees_with(&scan.luns()?, &description);
            let directory = if is_known { None } else { Some(scan.directory()?.clone()) };
            Ok((description, access, directory))
        })?;
        self.directory = directory.unwrap_or(known);
        let twin = self.directory.holders(&description.identity.names).find(|&it| it != lun);
        description.twin = twin;
        Ok((description, access))
    }

    /// Logs in on each path that stands by, and says for every path whether it leads to `disk`.
    ///
    /// Without this, a path that is wrongly set up is found only when it is needed.
    pub fn check_paths(&mut self, disk: &Disk) -> Vec<Result<(), Error>> {
        let check = |(index, path)| {
            if self.active_path() == Some(index) {
                return Ok(());
            }
            let mut settings =
                self.settings.clone().depth(1).channels(1).reconnect_timeout(Duration::ZERO);
            settings.paths = vec![path];
            settings.connect()?.scan(|scan| scan.find(disk.description(), false))?.map(drop)
        };
        self.settings.paths.iter().cloned().enumerate().map(check).collect()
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
            disk,
            disk.blocks_around(offset..offset + bytes.len() as u64),
            |at, buffer| Request::read(disk, at, buffer),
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
        let write = |at: u64, mut buffer: Buffer| {
            let len = buffer.len();
            buffer.copy_from_slice(&whole[(at - start) as usize..][..len]);
            Request::write(disk, at, buffer)
        };
        self.stream(disk, start..end, write, |_, _| {})?;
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

    /// Covers a range of whole blocks with requests, a few at a time. After a failure, it starts
    /// no more, and waits for those that it has started.
    fn stream<'a>(
        &mut self,
        disk: &Disk,
        range: Range<u64>,
        mut request: impl FnMut(u64, Buffer) -> Request<'a>,
        mut done: impl FnMut(u64, &[u8]),
    ) -> Result<(), Error> {
        let pool = self.blocking_pool()?;
        let chunk = CHUNK.min(disk.max_transfer()) as u64;
        let mut at = range.start;
        let mut in_flight = 0;
        let mut result = Ok(());
        loop {
            while result.is_ok()
                && at < range.end
                && let Some(mut buffer) = pool.take()
            {
                let len = chunk.min(range.end - at);
                buffer.truncate(len as usize);
                cancellation_point();
                result = self.start(request(at, buffer).tag(at));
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

    /// Sends the queries that `step` needs until it has a result. All responses are one session's.
    fn scan<T>(&mut self, step: impl Fn(&Scan) -> Result<T, Unfinished>) -> Result<T, Error> {
        let pool = self.blocking_pool()?;
        let mut scan = Scan::default();
        let mut generation = self.multipath.generation;
        let mut tries = SCAN_TRIES + self.settings.paths.len();
        loop {
            let has_session_changed = generation != self.multipath.generation;
            match step(&scan) {
                Ok(_)
                | Err(Unfinished::Needs(_) | Unfinished::Failed(Error::Interrupted { .. }))
                    if has_session_changed && tries > 0 =>
                {
                    scan = Scan::default();
                    generation = self.multipath.generation;
                    tries -= 1;
                }
                Ok(_) | Err(Unfinished::Needs(_)) if has_session_changed => {
                    return Err(Error::disconnected("no session lasts until a LUN is described"));
                }
                Ok(result) => return Ok(result),
                Err(Unfinished::Failed(error)) => return Err(error),
                Err(Unfinished::Needs(query @ Query::Command { lun, cdb, len, .. })) => {
                    let mut buffer = pool.take().expect("no other blocking call is running");
                    let command = query_command(Class::Query, lun, cdb, len, &mut buffer);
                    let context = Context { is_blocking: true, ..Context::default() };
                    self.queue_command(command, Some(buffer), context);
                    self.dispatch();
                    scan.record(query, self.wait_for_own().to_response());
                }
                Err(Unfinished::Needs(Query::Reset { .. })) => {
                    unreachable!("only admission resets")
                }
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
