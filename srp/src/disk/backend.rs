//! What a target needs of its storage.

use std::io;
use std::ops::Range;
use std::sync::Arc;

/// The storage behind one LUN.
///
/// Reads, writes, flushes and discards may block. They are made on the target's storage threads,
/// several at once, and always within the size.
///
/// An error of kind `StorageFull` or `QuotaExceeded` tells the initiator that space has run out,
/// `ReadOnlyFilesystem` that the disk is write protected, and any other, or a panic, that the
/// medium has failed.
pub trait Backend: Send + Sync + 'static {
    /// The size in bytes. It is asked once.
    fn size(&self) -> u64;

    /// A number that differs between disks and stays the same over restarts.
    ///
    /// Its low 60 bits become the LUN's [`Identifier`](crate::scsi::Identifier), by which
    /// initiators know the disk again after a reconnect and on other paths. No two LUNs of a target
    /// may have the same.
    fn identity(&self) -> u64;

    /// The serial number that initiators are shown, in printable ASCII. It is asked once.
    ///
    /// By default they see the digits of the identifier.
    fn serial(&self) -> Option<&str> {
        None
    }

    /// Fills `buffer` from `offset` on.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;

    /// Stores `data` from `offset` on. A crash may undo it until the next flush.
    fn write_at(&self, data: &[u8], offset: u64) -> io::Result<()>;

    /// Puts every write that has returned on stable storage.
    fn flush(&self) -> io::Result<()>;

    /// A number that changes whenever a write which has returned may have been lost, as NFS's
    /// write verifier does. It never goes back to an earlier value.
    ///
    /// An initiator that finds it unchanged after a reconnect need not send unflushed writes again.
    /// With `None`, the default, the target uses a random number that lasts until it stops.
    ///
    /// It is called on the same thread as [`try_read_at`](Self::try_read_at), and must not block.
    fn write_verifier(&self) -> Option<u128> {
        None
    }

    /// Frees a range, whose contents then do not matter. By default it does nothing.
    fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        _ = (offset, len);
        Ok(())
    }

    /// Whether what [`discard`](Self::discard) has freed, and every [hole](Self::next_hole), reads
    /// as zeros. It is asked once.
    fn holes_are_zeros(&self) -> bool {
        false
    }

    /// Frees a range so that all of it reads as zeros, and says whether it did.
    ///
    /// After `false`, the default, zeros are written.
    fn punch_hole(&self, offset: u64, len: u64) -> io::Result<bool> {
        _ = (offset, len);
        Ok(false)
    }

    /// The first range from `offset` on that takes no space. By default there is none.
    fn next_hole(&self, offset: u64) -> io::Result<Option<Range<u64>>> {
        _ = offset;
        Ok(None)
    }

    /// A hint that an initiator will soon read a range. It should not wait for the storage.
    fn read_ahead(&self, offset: u64, len: u64) {
        _ = (offset, len);
    }

    /// What [`save_reservations`](Self::save_reservations) was last given, or no bytes if nothing.
    ///
    /// With `None`, the default, initiators are told that reservations cannot outlast the target.
    /// After an error, the disk is not served.
    fn saved_reservations(&self) -> io::Result<Option<Vec<u8>>> {
        Ok(None)
    }

    /// Puts a record of persistent reservations on stable storage, in place of the one before.
    ///
    /// A crash must leave one of the two whole. An empty record means that there are none to keep.
    fn save_reservations(&self, record: &[u8]) -> io::Result<()> {
        _ = record;
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Whether writes are to be refused. It is asked once.
    fn is_read_only(&self) -> bool {
        false
    }

    /// Fills `buffer` if that takes no waiting, and says whether it did.
    ///
    /// This is the fast path, on the thread that serves all initiators, so a panic here ends the
    /// target. After `false`, [`read_at`](Self::read_at) is called.
    fn try_read_at(&self, buffer: &mut [u8], offset: u64) -> bool {
        _ = (buffer, offset);
        false
    }

    /// Stores `data` if that takes no waiting, and says whether it did.
    ///
    /// It is called on the same thread as `try_read_at`. After `false`, [`write_at`](Self::write_at)
    /// is called for all of it.
    fn try_write_at(&self, data: &[u8], offset: u64) -> bool {
        _ = (data, offset);
        false
    }

    /// A hint that a range is about to be read, on the same thread as `try_read_at`.
    fn prefetch(&self, offset: u64, len: u64) {
        _ = (offset, len);
    }
}

impl<B: Backend + ?Sized> Backend for Arc<B> {
    fn size(&self) -> u64 {
        B::size(self)
    }

    fn identity(&self) -> u64 {
        B::identity(self)
    }

    fn serial(&self) -> Option<&str> {
        B::serial(self)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        B::read_at(self, buffer, offset)
    }

    fn write_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        B::write_at(self, data, offset)
    }

    fn flush(&self) -> io::Result<()> {
        B::flush(self)
    }

    fn write_verifier(&self) -> Option<u128> {
        B::write_verifier(self)
    }

    fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        B::discard(self, offset, len)
    }

    fn holes_are_zeros(&self) -> bool {
        B::holes_are_zeros(self)
    }

    fn punch_hole(&self, offset: u64, len: u64) -> io::Result<bool> {
        B::punch_hole(self, offset, len)
    }

    fn next_hole(&self, offset: u64) -> io::Result<Option<Range<u64>>> {
        B::next_hole(self, offset)
    }

    fn read_ahead(&self, offset: u64, len: u64) {
        B::read_ahead(self, offset, len);
    }

    fn saved_reservations(&self) -> io::Result<Option<Vec<u8>>> {
        B::saved_reservations(self)
    }

    fn save_reservations(&self, record: &[u8]) -> io::Result<()> {
        B::save_reservations(self, record)
    }

    fn is_read_only(&self) -> bool {
        B::is_read_only(self)
    }

    fn try_read_at(&self, buffer: &mut [u8], offset: u64) -> bool {
        B::try_read_at(self, buffer, offset)
    }

    fn try_write_at(&self, data: &[u8], offset: u64) -> bool {
        B::try_write_at(self, data, offset)
    }

    fn prefetch(&self, offset: u64, len: u64) {
        B::prefetch(self, offset, len);
    }
}
