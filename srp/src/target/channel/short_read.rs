//! The usual command in one pass: a read that one buffer holds, and that the page cache has.
//!
//! It reports no errors of SCSI's. At the first thing that is unusual it has changed nothing, and
//! leaves the command to an [`Exchange`](crate::target::exchange::Exchange).

use std::num::NonZero;

use ferrib_verbs::{Buffer, RemoteBuffer, SendRequest};

use super::{Channel, unit};
use crate::Error;
use crate::iu::{CommandIu, Data, ResponseIu, TargetIu};
use crate::profile::{LONGEST_RESPONSE, LONGEST_SEGMENT};
use crate::target::storage::Storage;

#[derive(Clone, Copy)]
pub(super) struct ShortRead {
    tag: u64,
    unit: usize,
    offset: u64,
    len: NonZero<u32>,
    /// The initiator's memory.
    address: u64,
    key: u32,
}

impl ShortRead {
    /// Starts to bring up to `most` of its bytes from memory.
    #[inline]
    pub fn prefetch(&self, most: u32, storage: &Storage) {
        storage.prefetch(self.unit, self.offset, self.len.get().min(most));
    }
}

impl Channel {
    /// What `command` asks for, if it is a valid read that exactly fills one descriptor.
    #[inline]
    pub(super) fn short_read(&self, command: &CommandIu, storage: &Storage) -> Option<ShortRead> {
        let Data::In([to]) = command.data else { return None };
        let unit = unit(command.lun);
        let (offset, len) = storage.unit(unit)?.locate_read(command.cdb)?;
        if len != to.len.get() || len > LONGEST_SEGMENT || !self.luns.is_quiet(unit) {
            return None;
        }
        let (address, key) = (to.address.get(), to.key.get());
        Some(ShortRead { tag: command.tag, unit, offset, len: NonZero::new(len)?, address, key })
    }

    /// Its data, unless it would have to wait for anything.
    #[inline]
    pub(super) fn fetch(&mut self, read: &ShortRead, storage: &mut Storage) -> Option<Buffer> {
        if !self.waiting.is_empty()
            || !self.has_room()
            || !storage.allows_short_read(read.unit, &self.registrant)
        {
            return None;
        }
        let mut buffer = self.buffers.take(read.len.get())?;
        if !storage.serve_short_read(read.unit, &mut buffer, read.offset) {
            self.buffers.put(buffer);
            return None;
        }
        Some(buffer)
    }

    /// Sends the data and the response, with one doorbell.
    #[inline]
    pub(super) fn answer(&mut self, read: &ShortRead, data: Buffer) -> Result<(), Error> {
        let credits = 1 + std::mem::take(&mut self.owed_credits);
        let mut bytes = [0; LONGEST_RESPONSE];
        let response = ResponseIu { credits, ..ResponseIu::good(read.tag) };
        let len = TargetIu::Response(response).emit(&mut bytes);
        let to = RemoteBuffer::new(read.address, read.key, read.len.get().into());
        let mut batch = self.qp.batch();
        batch.post_send(SendRequest::write(data, to)).map_err(Error::posting)?;
        batch
            .post_send(SendRequest::send_inline(&bytes[..len]).unsignalled())
            .map_err(Error::posting)
    }
}
