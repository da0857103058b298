//! What goes into the initiator's queue, and what comes out.

use std::ops::Range;
use std::{fmt, io};

use ferrib_verbs::Buffer;

use super::channel::MAX_PIECES;
use super::disk::Disk;
use crate::Error;
use crate::nexus::scan::Query;
use crate::nexus::{Class, Direction, Effect, Outcome, ScsiCommand, Unit};
use crate::scsi::block::{Blocks, unmap_list_len};
use crate::scsi::cdb::{Cdb, Command};
use crate::scsi::{Lun, padded};

#[derive(Clone, Copy, Debug)]
enum Kind<'a> {
    Read { disk: &'a Disk, offset: u64 },
    Write { disk: &'a Disk, offset: u64 },
    Flush { disk: &'a Disk },
    Unmap { disk: &'a Disk, offset: u64, len: u64 },
    WriteZeroes { disk: &'a Disk, offset: u64, len: u64, may_unmap: bool },
    LbaStatus { disk: &'a Disk, offset: u64 },
    Reservation { disk: &'a Disk, cdb: &'a Cdb, class: Class, direction: Direction },
    Raw { lun: Lun, cdb: &'a [u8], direction: Direction },
}

/// One command for [`Initiator::submit`](crate::Initiator::submit).
///
/// Offsets and lengths are in bytes, and must be whole blocks. A buffer's contents are what moves;
/// up to 16 buffers may be [chained](Buffer::chain). Requests that are pending together may be
/// carried out in any order.
#[derive(Debug)]
#[must_use = "a request does nothing until it is submitted"]
pub struct Request<'a> {
    kind: Kind<'a>,
    pub(super) buffer: Option<Buffer>,
    pub(super) tag: u64,
    fua: bool,
}

/// A request that has been found valid.
pub(super) struct Checked {
    pub command: ScsiCommand,
    /// What UNMAP's parameter list is to name.
    pub unmap: Option<Blocks>,
    /// Whether a flush must follow, in place of the FUA that the disk lacks.
    pub then_flush: bool,
}

impl<'a> Request<'a> {
    #[inline]
    fn new(kind: Kind<'a>, buffer: Option<Buffer>) -> Self {
        Self { kind, buffer, tag: 0, fua: false }
    }

    /// Fills `buffer` from `offset` on. The target writes straight into it.
    #[inline]
    pub fn read(disk: &'a Disk, offset: u64, buffer: Buffer) -> Self {
        Self::new(Kind::Read { disk, offset }, Some(buffer))
    }

    /// Stores `buffer` from `offset` on. The disk may keep it in a cache until a flush.
    #[inline]
    pub fn write(disk: &'a Disk, offset: u64, buffer: Buffer) -> Self {
        Self::new(Kind::Write { disk, offset }, Some(buffer))
    }

    /// Puts every write that has completed on stable storage, or fails: with
    /// [`Error::WritesLost`] if the target may no longer have them all.
    pub fn flush(disk: &'a Disk) -> Self {
        Self::new(Kind::Flush { disk }, None)
    }

    /// Lets the disk free a range of at most [`Disk::max_unmap`]. What it reads as is then open.
    pub fn unmap(disk: &'a Disk, offset: u64, len: u64) -> Self {
        Self::new(Kind::Unmap { disk, offset, len }, None)
    }

    /// WRITE SAME of zeros, over at most [`Disk::max_write_same`]. `block` has room for one block.
    pub(crate) fn write_zeroes(
        disk: &'a Disk,
        offset: u64,
        len: u64,
        may_unmap: bool,
        mut block: Buffer,
    ) -> Self {
        block.reset();
        block.truncate(disk.block_size() as usize);
        block.fill(0);
        Self::new(Kind::WriteZeroes { disk, offset, len, may_unmap }, Some(block))
    }

    /// GET LBA STATUS from the block that holds `offset` on, for [`Disk::extents`].
    pub(crate) fn lba_status(disk: &'a Disk, offset: u64, mut answer: Buffer) -> Self {
        // Targets that report no residual leave the rest as it is.
        answer.fill(0);
        Self::new(Kind::LbaStatus { disk, offset }, Some(answer))
    }

    /// PERSISTENT RESERVE IN.
    pub(super) fn reserve_in(disk: &'a Disk, cdb: &'a Cdb, answer: Buffer) -> Self {
        let kind = Kind::Reservation { disk, cdb, class: Class::Report, direction: Direction::In };
        Self::new(kind, Some(answer))
    }

    /// PERSISTENT RESERVE OUT.
    pub(super) fn reserve_out(
        disk: &'a Disk,
        cdb: &'a Cdb,
        is_repeatable: bool,
        list: Buffer,
    ) -> Self {
        let class = if is_repeatable { Class::Report } else { Class::Raw };
        Self::new(Kind::Reservation { disk, cdb, class, direction: Direction::Out }, Some(list))
    }

    /// Any SCSI command with a CDB of up to 16 bytes, and no data.
    ///
    /// It is repeated only if the target says that it was not started. If its session ends, it
    /// fails with [`Error::Interrupted`].
    pub fn raw(lun: impl Into<Lun>, cdb: &'a [u8]) -> Self {
        Self::new(Kind::Raw { lun: lun.into(), cdb, direction: Direction::In }, None)
    }

    /// A [raw](Self::raw) command whose answer fills `buffer`, or [part](Completion::transferred).
    pub fn raw_in(lun: impl Into<Lun>, cdb: &'a [u8], buffer: Buffer) -> Self {
        Self { buffer: Some(buffer), ..Self::raw(lun, cdb) }
    }

    /// A [raw](Self::raw) command that takes `buffer` as its data.
    pub fn raw_out(lun: impl Into<Lun>, cdb: &'a [u8], buffer: Buffer) -> Self {
        Self::new(Kind::Raw { lun: lun.into(), cdb, direction: Direction::Out }, Some(buffer))
    }

    /// Sets the number that comes back in the completion. The default is 0.
    #[inline]
    pub fn tag(self, tag: u64) -> Self {
        Self { tag, ..self }
    }

    /// Forces unit access: a write or an unmap completes only once it is on stable storage.
    #[inline]
    pub fn fua(self, fua: bool) -> Self {
        Self { fua, ..self }
    }

    /// The disk and the bytes that it changes, as far as that is known.
    pub(super) fn changes(&self) -> Option<(&'a Disk, Range<u64>)> {
        let (disk, offset, len) = match self.kind {
            Kind::Write { disk, offset } => (disk, offset, self.measure().ok()?.0.into()),
            Kind::Unmap { disk, offset, len } => (disk, offset, len),
            _ => return None,
        };
        Some((disk, offset..offset.saturating_add(len)))
    }

    #[inline]
    pub(super) fn check(&self, disks: &[Disk]) -> Result<Checked, Error> {
        let (len, buffers) = self.measure()?;
        let transfer =
            |disk: &Disk, offset| disk.locate(offset, len.into(), disk.max_transfer() as u64);
        let mut unmap = None;
        let mut then_flush = false;
        let (disk, cdb, class, direction) = match self.kind {
            Kind::Read { disk, offset } => (
                disk,
                Command::Read { blocks: transfer(disk, offset)?, fua: false },
                Class::Read,
                Direction::In,
            ),
            Kind::Write { disk, offset } => {
                let fua = self.fua && disk.description().has_fua;
                then_flush = self.fua && !fua;
                (
                    disk,
                    Command::Write { blocks: transfer(disk, offset)?, fua },
                    Class::Write,
                    Direction::Out,
                )
            }
            Kind::Flush { disk } => (disk, Command::SynchronizeCache, Class::Read, Direction::In),
            Kind::Unmap { disk, offset, len } => {
                let unable =
                    || Error::invalid(format_args!("LUN {} cannot unmap blocks", disk.lun()));
                unmap = Some(disk.locate(offset, len, disk.max_unmap().ok_or_else(unable)?)?);
                then_flush = self.fua;
                (
                    disk,
                    Command::Unmap { list_len: unmap_list_len(1) as u16 },
                    Class::Write,
                    Direction::Out,
                )
            }
            Kind::WriteZeroes { disk, offset, len, may_unmap } => {
                let blocks = disk.locate(offset, len, disk.max_write_same().unwrap_or(0))?;
                then_flush = self.fua;
                // Other disks might unmap all the same, and then return anything.
                let unmap = may_unmap && disk.reports_holes();
                (disk, Command::WriteSame { blocks, unmap }, Class::Write, Direction::Out)
            }
            Kind::LbaStatus { disk, offset } => {
                disk.check_range(offset, 1)?;
                let first = offset / u64::from(disk.block_size());
                (disk, Command::GetLbaStatus { first, len }, Class::Report, Direction::In)
            }
            Kind::Reservation { disk, cdb, class, direction } => {
                (disk, Command::Other(*cdb), class, direction)
            }
            Kind::Raw { lun, cdb, direction } => {
                let open = disks.iter().rfind(|disk| disk.lun() == lun);
                let unit = open.map_or(Unit::Lun(lun), |disk| Unit::Disk(disk.nexus_index()));
                let cdb = raw_cdb(cdb)?;
                let effect = Effect::of_raw(cdb, direction == Direction::In && len > 0);
                let command =
                    ScsiCommand { unit, cdb, class: Class::Raw, effect, direction, len, buffers };
                return Ok(Checked { command, unmap, then_flush });
            }
        };
        let (len, buffers) = unmap.map_or((len, buffers), |_| (unmap_list_len(1) as u32, 1));
        let effect = match cdb {
            Command::Read { .. } | Command::GetLbaStatus { .. } | Command::Other(_) => Effect::None,
            Command::SynchronizeCache => Effect::Flush { is_whole: true },
            Command::Write { fua: true, .. } => Effect::DurableWrite,
            _ => Effect::Write,
        };
        let command = ScsiCommand {
            unit: Unit::Disk(disk.nexus_index_in(disks)?),
            cdb: cdb.emit(),
            class,
            effect,
            direction,
            len,
            buffers,
        };
        Ok(Checked { command, unmap, then_flush })
    }

    /// The bytes and the number of its buffers.
    #[inline]
    fn measure(&self) -> Result<(u32, u8), Error> {
        let pieces = self.buffer.iter().flat_map(Buffer::pieces);
        let add = |(len, count): (u32, u8), piece: &Buffer| {
            let fits = usize::from(count) < MAX_PIECES && !piece.is_empty();
            fits.then_some((len.checked_add(piece.len() as u32)?, count + 1))
        };
        { pieces }.try_fold((0, 0), add).ok_or_else(|| {
            Error::invalid(format_args!(
                "a request takes up to {MAX_PIECES} buffers, none empty and under 4 GiB in all"
            ))
        })
    }
}

fn raw_cdb(cdb: &[u8]) -> Result<Cdb, Error> {
    let wrong = || Error::invalid(format_args!("a CDB has 6 to 16 bytes, not {}", cdb.len()));
    (6..=size_of::<Cdb>()).contains(&cdb.len()).then(|| padded(cdb)).ok_or_else(wrong)
}

/// The command for a scan's query, unless that is a reset. It prepares `buffer`, which must have
/// room for the answer.
pub(super) fn query_command(
    class: Class,
    query: Query,
    buffer: &mut Buffer,
) -> Option<ScsiCommand> {
    buffer.reset();
    let (lun, cdb, direction) = match query {
        Query::Command { lun, cdb, len, .. } => {
            buffer.truncate(len);
            // Targets that report no residual leave the rest as it is.
            buffer.fill(0);
            (lun, cdb, Direction::In)
        }
        Query::Order { lun, cdb, list } => {
            buffer.truncate(list.len());
            buffer.copy_from_slice(&list);
            (lun, cdb, Direction::Out)
        }
        Query::Reset { .. } => return None,
    };
    Some(ScsiCommand {
        unit: Unit::Lun(lun),
        cdb,
        class,
        effect: Effect::None,
        direction,
        len: buffer.len() as u32,
        buffers: u8::from(!buffer.is_empty()),
    })
}

/// A request that has ended, with the buffer that it had taken. The target can no longer reach it.
#[derive(Debug)]
#[must_use = "a completion may report a failure"]
pub struct Completion {
    pub(super) tag: u64,
    pub(super) outcome: Outcome,
    pub(super) buffer: Option<Buffer>,
}

impl Completion {
    /// The number that the request was submitted with.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// Whether it succeeded. A read or a write succeeds only if the target reports all of it done.
    #[inline]
    pub fn status(&self) -> Result<(), &Error> {
        self.outcome.error.as_deref().map_or(Ok(()), Err)
    }

    /// Whether it succeeded, with an error that outlives the completion.
    #[inline]
    pub fn check(&self) -> Result<(), Error> {
        self.status().map_err(Error::clone)
    }

    /// Passes on a success, and turns a failure into its error, dropping the buffer.
    #[inline]
    pub fn into_result(self) -> Result<Self, Error> {
        match self.outcome.error {
            Some(error) => Err(*error),
            None => Ok(self),
        }
    }

    /// How many bytes the target says it moved. In a buffer that was read into, the rest are zero.
    #[inline]
    pub fn transferred(&self) -> usize {
        self.outcome.transferred as usize
    }

    /// The bytes that moved, as far as they lie in the first buffer.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        crate::scsi::clip(self.buffer.as_deref().unwrap_or_default(), self.transferred())
    }

    /// What a scan's query was answered with.
    pub(super) fn to_response(&self) -> Result<Vec<u8>, Error> {
        self.check().map(|()| self.bytes().to_vec())
    }

    /// The buffer, if the request had one.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }
}

/// A request that was not queued, with the buffer that it had taken. From a
/// [`DiskFile`](crate::DiskFile), it may also be one that failed.
#[derive(Debug)]
pub struct Rejected {
    pub(super) error: Error,
    pub(super) buffer: Option<Buffer>,
}

impl Rejected {
    /// Why.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// Whether the same request can succeed once a completion has been collected.
    pub fn is_back_pressure(&self) -> bool {
        matches!(self.error, Error::QueueFull)
    }

    /// The buffer, which is untouched if the request was not queued.
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }
}

impl fmt::Display for Rejected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for Rejected {}

impl From<Rejected> for Error {
    /// Drops the buffer.
    fn from(rejected: Rejected) -> Self {
        rejected.error
    }
}

impl From<Rejected> for io::Error {
    /// Drops the buffer.
    fn from(rejected: Rejected) -> Self {
        rejected.error.into()
    }
}
