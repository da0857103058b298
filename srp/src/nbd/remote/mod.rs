//! An initiator's disks, as the server's storage.

mod catalog;
mod census;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use catalog::Questions;
use census::Census;
use ferrib_verbs::runtime::polling::{Polling, leave_crowded_core};
use ferrib_verbs::{Buffer, BufferPool};

use super::accounts::BUFFERS;
use super::protocol::{Failure, Operation};
use super::storage::{BUFFER_LEN, Command, Ended, Export, Refusal, Storage};
use crate::initiator::{Extent, STATUS_LEN};
use crate::scsi::{Lun, Sense, SenseKey};
use crate::status::Counters;
use crate::{Completion, Disk, Error, Initiator, Request};

/// A dead disk fails every request, and the log hears of one in this time.
const LOG_INTERVAL: Duration = Duration::from_secs(1);
/// How long the server spins with nothing pending. A client that woke it would draw it to its core.
const IDLE_SPIN: Duration = Duration::from_micros(64);
/// An answer to GET LBA STATUS with one descriptor.
const SHORTEST_STATUS: usize = 24;

/// A command's tag has the server's tag in its low half, then the export's ID, then these flags.
const EXPORT_SHIFT: u32 = 32;
const IS_MAP: u64 = 1 << 62;
const IS_QUESTION: u64 = 1 << 63;

/// A disk that some client has asked for.
struct Served {
    /// As it was last described.
    disk: Disk,
    pending: usize,
    counters: Counters,
}

pub struct Remote {
    pub read_only: bool,
    initiator: Initiator,
    /// By export ID.
    served: BTreeMap<usize, Served>,
    /// The export that goes by any name that is not a LUN's. It is always the same disk.
    default: Option<usize>,
    /// Whether a number names that LUN. Otherwise there is only the default.
    has_all_luns: bool,
    /// The LUNs, as they were last listed.
    luns: Vec<Lun>,
    questions: Questions,
    census: Census,
    buffers: BufferPool,
    quiet_until: Option<Instant>,
    polling: Polling,
    worked_at: Instant,
}

impl Remote {
    /// `luns` are all that the target has, if all are to be served.
    pub fn new(
        initiator: Initiator,
        default: Option<Disk>,
        luns: Option<Vec<Lun>>,
    ) -> Result<Self, Error> {
        let buffers = initiator.pool(BUFFER_LEN, BUFFERS).map_err(|error| {
            let len = (BUFFER_LEN * BUFFERS) >> 20;
            Error::invalid(format_args!("an NBD server needs {len} MiB for its requests: {error}"))
        })?;
        let mut remote = Self {
            read_only: false,
            served: BTreeMap::new(),
            default: default.as_ref().map(Disk::nexus_index),
            has_all_luns: luns.is_some(),
            luns: luns.unwrap_or_default(),
            questions: Questions::new(&initiator)?,
            census: Census::new(initiator.runtime())?,
            buffers,
            quiet_until: None,
            polling: Polling::default(),
            worked_at: initiator.runtime().now(),
            initiator,
        };
        default.into_iter().for_each(|disk| _ = remote.serve(disk));
        Ok(remote)
    }

    /// Takes a disk that has been opened, for the first time or again.
    fn serve(&mut self, disk: Disk) -> Export {
        let export = self.export(&disk);
        let new = || Served { disk: disk.clone(), pending: 0, counters: Counters::default() };
        self.served.entry(export.id).or_insert_with(new).disk = disk.clone();
        export
    }

    fn export(&self, disk: &Disk) -> Export {
        let block_size = disk.block_size();
        let limit = |bytes: Option<u64>| {
            bytes.unwrap_or(0).min(u32::MAX.into()) as u32 / block_size * block_size
        };
        Export {
            id: disk.nexus_index(),
            size: disk.size(),
            block_size,
            read_only: self.read_only || disk.is_read_only(),
            max_transfer: disk.max_transfer().min(BUFFER_LEN) as u32,
            max_trim: limit(disk.max_unmap()),
            max_zeroes: limit(disk.max_write_same()),
            has_holes: disk.reports_holes(),
        }
    }

    /// An export's LUN, or else that of any.
    pub fn lun(&self, export: Option<usize>) -> Lun {
        let served = export.and_then(|id| self.served.get(&id)).or(self.served.values().next());
        served.map(|it| it.disk.lun()).or(self.luns.first().copied()).unwrap_or_default()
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

    /// Lets a client or a target that shares the core go on at once.
    fn give_way(&self) {
        self.initiator.runtime().pause(Duration::ZERO);
        leave_crowded_core(|| true);
    }

    fn end(&mut self, completion: Completion) -> Ended<Buffer> {
        let tag = completion.tag();
        let export = (tag & !IS_MAP) >> EXPORT_SHIFT;
        self.served.entry(export as usize).and_modify(|served| served.pending -= 1);
        // LIO has holes, and cannot say where.
        let is_unable = |error: &Error| {
            tag & IS_MAP != 0
                && error.sense().is_some_and(|it| it.key() == SenseKey::ILLEGAL_REQUEST)
        };
        let result = match completion.status() {
            Ok(()) => Ok(completion.transferred()),
            Err(error) if is_unable(error) => Ok(0),
            Err(error) => Err(self.failure(error)),
        };
        let mut buffer = completion.into_buffer();
        buffer.iter_mut().for_each(Buffer::reset);
        Ended { tag: tag as u32 as usize, result, buffer }
    }
}

fn request(disk: &Disk, command: Command, buffer: Option<Buffer>) -> Option<Request<'_>> {
    let Command { operation, offset, len, .. } = command;
    let sized = |len: usize| {
        let mut buffer = buffer?;
        buffer.truncate(len);
        Some(buffer)
    };
    Some(match operation {
        Operation::Read => Request::read(disk, offset, sized(len as usize)?),
        Operation::Write { fua } => Request::write(disk, offset, sized(len as usize)?).fua(fua),
        Operation::Zero { fua, may_unmap } => {
            Request::write_zeroes(disk, offset, len.into(), may_unmap, sized(BUFFER_LEN)?).fua(fua)
        }
        Operation::Trim { fua } => Request::unmap(disk, offset, len.into()).fua(fua),
        Operation::Flush => Request::flush(disk),
        Operation::BlockStatus { only_one } => {
            let len = if only_one { SHORTEST_STATUS } else { STATUS_LEN };
            Request::lba_status(disk, offset, sized(len)?)
        }
        Operation::Other => return None,
    })
}

impl Storage for Remote {
    type Buffer = Buffer;

    fn take_buffer(&mut self) -> Option<Buffer> {
        self.buffers.take()
    }

    fn start(
        &mut self,
        tag: usize,
        command: Command,
        buffer: &mut Option<Buffer>,
    ) -> Result<(), Refusal> {
        let room = self.initiator.depth() - self.initiator.pending();
        if room == 0 {
            return Err(Refusal::Full);
        }
        let served = self.served.get_mut(&command.export).ok_or(Refusal::Failed(Failure::Io))?;
        // A LUN that stalls must leave room for the others.
        if self.has_all_luns && served.pending >= room {
            return Err(Refusal::Busy);
        }
        let flags =
            if matches!(command.operation, Operation::BlockStatus { .. }) { IS_MAP } else { 0 };
        let tag = flags | (command.export as u64) << EXPORT_SHIFT | tag as u64;
        let request = request(&served.disk, command, buffer.take());
        match self.initiator.enqueue(request.ok_or(Refusal::Failed(Failure::Io))?.tag(tag)) {
            Ok(()) => served.pending += 1,
            Err(rejected) => {
                let failure = self.failure(rejected.error());
                *buffer = rejected.into_buffer();
                return Err(Refusal::Failed(failure));
            }
        }
        Ok(())
    }

    fn pending(&self, export: usize) -> usize {
        self.served.get(&export).map_or(0, |served| served.pending)
    }

    fn hand_over(&mut self) {
        self.initiator.dispatch();
        self.give_way();
    }

    fn reap(&mut self) -> Option<Ended<Buffer>> {
        while let Some(completion) = self.initiator.poll() {
            if completion.tag() & IS_QUESTION == 0 {
                return Some(self.end(completion));
            }
            self.polling = Polling::default();
            self.questions.record(completion);
        }
        self.continue_census();
        None
    }

    fn extents(&self, export: usize, offset: u64, answer: &[u8]) -> impl Iterator<Item = Extent> {
        self.served.get(&export).into_iter().flat_map(move |it| it.disk.extents(offset, answer))
    }

    fn record(&mut self, export: usize, operation: Operation, bytes: Option<u64>, took: Duration) {
        let Some(Served { counters, .. }) = self.served.get_mut(&export) else { return };
        match operation {
            Operation::Read => counters.read.record(bytes, took),
            Operation::Write { .. } => counters.write.record(bytes, took),
            _ => counters.other.record(bytes.map(|_| 0), took),
        }
    }

    fn forget(&mut self, client: usize) {
        self.questions.forget(client);
    }

    fn writable(&self) -> Vec<Export> {
        let all = self.served.values().map(|served| self.export(&served.disk));
        all.filter(|export| !export.read_only).collect()
    }

    fn has_gone_flushed(&self, export: usize) -> bool {
        self.served.get(&export).is_some_and(|it| self.initiator.has_gone_flushed(&it.disk))
    }

    fn has_path(&self) -> bool {
        self.initiator.active_path().is_some()
    }

    fn attend(&mut self) {
        self.take_askers();
    }

    fn wait(&mut self, has_worked: bool, may_spin: bool, other: BorrowedFd<'_>, deadline: Instant) {
        let runtime = self.initiator.runtime();
        let now = runtime.now();
        if has_worked {
            (self.polling, self.worked_at) = (Polling::default(), now);
        }
        let expects_work = self.initiator.pending() > 0 || now < self.worked_at + IDLE_SPIN;
        if may_spin && expects_work && self.polling.spins(runtime, now) {
            return self.give_way();
        }
        if self.initiator.naps(&mut self.polling, &[other], deadline) {
            return;
        }
        let timer = self.initiator.arm();
        let runtime = self.initiator.runtime();
        let own = self.initiator.as_fd();
        let deadline = timer.map_or(deadline, |timer| runtime.deadline(timer).min(deadline));
        runtime.wait(&[own, other], deadline);
    }
}
