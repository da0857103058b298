//! What ferrib's own program, measurements and tests need beyond the public API.
//!
//! None of it is promised: it may change in any release.

use std::fs::File;
use std::io;
use std::path::Path;

use ferrib_verbs::Buffer;
use ferrib_verbs::runtime::Runtime;

pub use crate::error::Detail;
pub use crate::initiator::Extent;
pub use crate::scsi::block::BlockLimits;
use crate::scsi::{Identifier, Lun};
pub use crate::target::{Acl, Control, LunConfig};
use crate::{Disk, Error, FileBackend, Initiator, RejectReason, Request, Target, TargetBuilder};

/// What a target or an NBD server shows of itself.
pub mod status {
    pub use crate::status::*;
}

/// SRP's information units, for `ferrib dump` and for tests that play a peer.
pub mod iu {
    pub use crate::iu::*;
}

/// A SCSI command in words, for `ferrib dump`.
pub fn describe_cdb(cdb: [u8; 16]) -> String {
    crate::scsi::cdb::Command::parse(cdb).to_string()
}

/// The clock and the waiting that an initiator goes by.
pub fn runtime(initiator: &Initiator) -> &Runtime {
    initiator.runtime()
}

/// Checks that a range of bytes lies within a disk.
pub fn check_range(disk: &Disk, offset: u64, len: u64) -> Result<(), Error> {
    disk.check_range(offset, len)
}

/// What any thread can ask for an NBD server's status.
pub fn nbd_control(server: &mut crate::NbdServer) -> Control {
    server.control()
}

/// Whether [`Initiator::write_zeroes`] frees a disk's blocks.
pub fn frees_zeroes(disk: &Disk) -> bool {
    disk.max_write_same().is_some() && disk.reports_holes()
}

/// One WRITE SAME of zeros. `block` has room for a block.
pub fn write_same(disk: &Disk, offset: u64, len: u64, block: Buffer) -> Request<'_> {
    Request::write_zeroes(disk, offset, len, true, block)
}

/// The next few runs of data and of holes, from `offset` on. There is at least one.
pub fn extents(initiator: &mut Initiator, disk: &Disk, offset: u64) -> Result<Vec<Extent>, Error> {
    initiator.extents(disk, offset)
}

/// Takes a writer's locks on a file that is open for reading, until that is closed.
///
/// It fails with `ResourceBusy` if a target or QEMU uses the file.
pub fn lock_for_writing(file: &File) -> io::Result<()> {
    crate::disk::lock(file, false)
}

/// Whether initiators will know the disk again after a restart.
pub fn has_lasting_identity(backend: &FileBackend) -> bool {
    backend.has_lasting_identity()
}

/// Opens a file only to learn how it would be served, whoever may be serving it now.
pub fn inspect(path: &Path, read_only: bool) -> Result<FileBackend, Error> {
    FileBackend::inspect(path, read_only)
}

/// What tells a backend's file or device from all others that are open, under whatever names.
pub fn file_id(backend: &FileBackend) -> io::Result<(u64, u64)> {
    backend.file_id()
}

/// Has a backend take in what has been added to its file's end, up to `size`.
pub fn grow(backend: &FileBackend, size: u64) {
    backend.grow(size);
}

/// Starts a target with these LUNs, in place of the builder's own LUNs, block size and ACL.
pub fn start_target(builder: TargetBuilder, luns: Vec<LunConfig>) -> Result<Target, Error> {
    builder.start_with(luns)
}

/// Has a target serve exactly `luns`, unless one is refused. A number that stays keeps its backend.
///
/// Once it returns, no write lands that a LUN no longer admits, and those taken out are flushed.
pub fn reconfigure(target: &mut Target, luns: Vec<LunConfig>) -> Result<(), Error> {
    target.reconfigure(luns)
}

/// What any thread can ask for a target's status.
pub fn control(target: &Target) -> Control {
    target.control().clone()
}

/// Finds the reason in the private data of a consumer's REJ, if that is an SRP_LOGIN_REJ.
pub fn parse_reject_reason(private_data: &[u8]) -> Option<RejectReason> {
    RejectReason::parse(private_data)
}

/// The private data of a REJ that refuses the login with this tag.
pub fn emit_login_reject(reason: RejectReason, tag: u64) -> Vec<u8> {
    reason.emit(tag)
}

/// A unit's own names in its device identification page, the best first.
pub fn parse_identifiers(page: &[u8]) -> Vec<Identifier> {
    Identifier::parse_all(page)
}

/// Reads the answer to REPORT LUNS.
pub fn parse_lun_list(data: &[u8]) -> Option<Vec<Lun>> {
    Lun::parse_list(data)
}

/// A LUN in SCSI's eight-byte form.
pub fn lun_bytes(lun: Lun) -> [u8; 8] {
    lun.to_bytes()
}
