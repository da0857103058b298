//! Posting to a send queue.

use std::sync::Arc;

use ferrib_hca::bus::Iova;
use ferrib_hca::provider::{
    Binding, Destination, SendFlags, SendIndex, SendOpcode, SendRing, WorkRequest,
};

use super::control::SendCaps;
use super::payload::Payload;
use super::request::Parameters;
use super::{QpCore, Rejected, SendRequest};
use crate::pd::PdId;
use crate::slots::{Producer, SendInfo, SendSlot};
use crate::{Access, Buffer, Exposed, KeyPool, Operation, PostError, Span};

const ATOMIC_LEN: u64 = 8;

type Posted = Result<(), Rejected<Option<Buffer>>>;

pub(super) struct SendQueue {
    pub ring: SendRing,
    pub slots: Producer<SendSlot>,
    pub pd: PdId,
    pub max_pieces: u32,
    pub max_inline: u32,
    /// Requests since the last signalled one.
    pub unsignalled: u32,
    /// How many of those there may be.
    pub max_unsignalled: u32,
    pub core: Arc<QpCore>,
}

impl SendQueue {
    /// Checks a request, writes it to the ring, and keeps its buffer in a slot.
    ///
    /// The device sees it at the next doorbell.
    #[inline(always)]
    pub(super) fn post(&mut self, request: SendRequest<'_>) -> Posted {
        let SendRequest { payload, parameters } = request;
        match payload {
            Payload::Inline(bytes) => self.post_inline(bytes, parameters),
            // The usual case has its own path, where the compiler knows the number of SGEs.
            Payload::Buffer(buffer) if buffer.is_lone(self.pd) && !buffer.is_empty() => {
                self.post_one(buffer, parameters)
            }
            // A copy, so that the other paths need not keep the parameters in memory.
            Payload::Buffer(list) => self.post_list(list, std::hint::black_box(parameters)),
            Payload::Span(span) => self.post_span(span, parameters),
        }
    }

    #[inline(always)]
    fn post_one(&mut self, buffer: Buffer, parameters: Parameters<'_>) -> Posted {
        let sge = buffer.contents_sge();
        let opcode = match self.check(parameters, sge.len.into()) {
            Ok(opcode) => opcode,
            Err(error) => return Err(self.reject(error, Some(buffer))),
        };
        let request = self.work_request(parameters, opcode);
        // SAFETY: `check` has seen room and that the request suits the QP. The slot keeps the buffer.
        unsafe {
            let index = self.ring.write(request, std::iter::once(sge));
            self.fill_slot(Some(buffer), true, parameters, request, index);
        }
        Ok(())
    }

    #[inline(always)]
    fn post_inline(&mut self, bytes: &[u8], parameters: Parameters<'_>) -> Posted {
        let opcode =
            self.check(parameters, bytes.len() as u64).map_err(|error| self.reject(error, None))?;
        if bytes.len() > self.max_inline as usize {
            return Err(self.reject(PostError::InlineTooLong, None));
        }
        let request = self.work_request(parameters, opcode);
        // SAFETY: `check` has seen room and that the request suits the QP. The bytes fit.
        unsafe {
            let index = self.ring.write_inline(request, bytes);
            self.fill_slot(None, true, parameters, request, index);
        }
        Ok(())
    }

    #[inline(never)]
    fn post_list(&mut self, list: Buffer, parameters: Parameters<'_>) -> Posted {
        let most = if parameters.needs().contains(SendCaps::ATOMIC) { 1 } else { self.max_pieces };
        let len = list.pieces().map(|piece| piece.len() as u64).sum();
        let opcode = match list.check_list(self.pd, most).and_then(|()| self.check(parameters, len))
        {
            Ok(opcode) => opcode,
            Err(error) => return Err(self.reject(error, Some(list))),
        };
        let request = self.work_request(parameters, opcode);
        let sges = list.pieces().map(Buffer::contents_sge).filter(|sge| sge.len != 0);
        // SAFETY: as in `post_one`, and `check_list` has counted the SGEs.
        unsafe {
            let index = self.ring.write(request, sges);
            self.fill_slot(Some(list), true, parameters, request, index);
        }
        Ok(())
    }

    #[inline]
    fn post_span(&mut self, span: Span, parameters: Parameters<'_>) -> Posted {
        let opcode = span
            .check(self.pd, self.max_pieces)
            .and_then(|()| self.check(parameters, span.sges().map(|sge| u64::from(sge.len)).sum()));
        let request =
            self.work_request(parameters, opcode.map_err(|error| self.reject(error, None))?);
        // SAFETY: as in `post_list`. The stand-in keeps the span's backing, and is not plain.
        unsafe {
            let index = self.ring.write(request, span.sges());
            let stand_in = Buffer::stand_in_for(&span, false);
            self.fill_slot(Some(stand_in), false, parameters, request, index);
        }
        Ok(())
    }

    /// What the ring is given for a request that has passed `check`. It counts the request towards
    /// `max_unsignalled`, so the request must then be written.
    #[inline(always)]
    fn work_request<'a>(
        &mut self,
        parameters: Parameters<'a>,
        opcode: SendOpcode,
    ) -> WorkRequest<'a> {
        let flags = SendFlags {
            signalled: self.next_signalled(parameters.flags.signalled),
            ..parameters.flags
        };
        let destination = parameters.destination.map(|(address, qpn, qkey)| Destination {
            ah: address.ah(),
            qpn,
            qkey,
        });
        WorkRequest { opcode, flags, destination }
    }

    /// Fills the slot of a request that has been written.
    ///
    /// # Safety
    ///
    /// There must be room.
    #[inline(always)]
    unsafe fn fill_slot(
        &mut self,
        buffer: Option<Buffer>,
        is_plain: bool,
        parameters: Parameters<'_>,
        request: WorkRequest<'_>,
        index: SendIndex,
    ) {
        let info = SendInfo {
            tag: parameters.tag,
            index,
            operation: parameters.operation,
            signalled: request.flags.signalled,
            reported: parameters.flags.signalled,
            is_plain: is_plain && parameters.flags.signalled,
        };
        // SAFETY: the caller has seen room.
        unsafe { self.slots.push(SendSlot { buffer, exposed: None, info }) };
    }

    /// Whether a request with `len` bytes of payload can be posted now, and as what.
    #[inline(always)]
    fn check(&mut self, parameters: Parameters<'_>, len: u64) -> Result<SendOpcode, PostError> {
        let opcode = parameters.opcode().ok_or(PostError::Unsupported)?;
        self.check_ready(parameters.needs())?;
        if parameters.destination.is_some_and(|(address, ..)| address.pd_id() != self.pd) {
            return Err(PostError::WrongDomain);
        }
        match parameters.operation {
            Operation::Send => Ok(opcode),
            _ if len > parameters.remote.len() => Err(PostError::BeyondRemote),
            Operation::CompareSwap | Operation::FetchAdd
                if len != ATOMIC_LEN || !parameters.remote.address().is_multiple_of(ATOMIC_LEN) =>
            {
                Err(PostError::AtomicShape)
            }
            _ => Ok(opcode),
        }
    }

    /// Whether the QP can take one more request of this sort now.
    #[inline(always)]
    fn check_ready(&mut self, needs: SendCaps) -> Result<(), PostError> {
        self.core.allows(needs)?;
        if self.slots.has_room() { Ok(()) } else { Err(PostError::Full) }
    }

    /// Counts a request, and says whether it is signalled: if `wanted`, or after `max_unsignalled`
    /// that were not. Only a CQE frees slots, so a queue of unsignalled requests would stay full.
    #[inline(always)]
    fn next_signalled(&mut self, wanted: bool) -> bool {
        let signalled = wanted || self.unsignalled == self.max_unsignalled;
        self.unsignalled = if signalled { 0 } else { self.unsignalled + 1 };
        signalled
    }

    #[inline(always)]
    fn reject<T>(&self, error: PostError, returned: T) -> Rejected<T> {
        Rejected::new(error, Some(self.core.number()), returned)
    }

    #[inline]
    pub(super) fn expose(
        &mut self,
        keys: &KeyPool,
        buffer: Buffer,
        access: Access,
    ) -> Result<Exposed, Rejected<Buffer>> {
        let checked = self.check_ready(SendCaps::KEYS).and_then(|()| {
            if keys.pd().id() != self.pd || buffer.pd().device() != keys.pd().device() {
                Err(PostError::WrongDomain)
            } else if buffer.is_chained() {
                Err(PostError::TooManyPieces)
            } else if access.contains(Access::REMOTE_ATOMIC) {
                Err(PostError::Unsupported)
            } else {
                Ok(())
            }
        });
        if let Err(error) = checked {
            return Err(self.reject(error, buffer));
        }
        let contents = buffer.contents_sge();
        let assigned = keys.assign(buffer, &self.core, self.slots.position());
        let exposed = assigned.map_err(|buffer| self.reject(PostError::NoKey, buffer))?;
        let binding = Binding {
            key: exposed.remote().key(),
            address: Iova(contents.address),
            len: contents.len,
            remote_read: access.contains(Access::REMOTE_READ),
            remote_write: access.contains(Access::REMOTE_WRITE),
        };
        let signalled = self.next_signalled(false);
        // SAFETY: `check_ready` has seen room on an RC QP. `exposed` keeps the buffer until the key
        // is dead.
        unsafe {
            let index = self.ring.bind(&binding, signalled);
            let info = SendInfo {
                tag: 0,
                index,
                operation: Operation::Expose,
                signalled,
                reported: false,
                is_plain: false,
            };
            self.slots.push(SendSlot { buffer: None, exposed: None, info });
        }
        Ok(exposed)
    }

    #[inline]
    pub(super) fn invalidate(
        &mut self,
        exposed: Exposed,
        tag: u64,
    ) -> Result<(), Rejected<Exposed>> {
        // On another QP it could overtake the binding, and prove nothing.
        if !exposed.is_exposed_by(&self.core) {
            return Err(self.reject(PostError::WrongQueuePair, exposed));
        }
        if let Err(error) = self.check_ready(SendCaps::KEYS) {
            return Err(self.reject(error, exposed));
        }
        let signalled = self.next_signalled(true);
        // SAFETY: `check_ready` has seen room on an RC QP.
        unsafe {
            let index = self.ring.invalidate(exposed.remote().key(), signalled);
            let info = SendInfo {
                tag,
                index,
                operation: Operation::Invalidate,
                signalled,
                reported: true,
                is_plain: false,
            };
            self.slots.push(SendSlot { buffer: None, exposed: Some(exposed), info });
        }
        Ok(())
    }
}

/// Requests that share one doorbell, which rings when the batch is dropped.
///
/// Its methods are those of [`QueuePair`](crate::QueuePair).
pub struct Batch<'a> {
    queue: &'a mut SendQueue,
    start: u32,
}

impl<'a> Batch<'a> {
    #[inline(always)]
    pub(super) fn new(queue: &'a mut SendQueue) -> Self {
        Self { start: queue.slots.position(), queue }
    }

    /// See [`QueuePair::post_send`](crate::QueuePair::post_send).
    #[inline(always)]
    pub fn post_send(&mut self, request: SendRequest<'_>) -> Result<(), Rejected<Option<Buffer>>> {
        self.queue.post(request)
    }

    /// See [`QueuePair::expose`](crate::QueuePair::expose).
    #[inline]
    pub fn expose(
        &mut self,
        keys: &KeyPool,
        buffer: Buffer,
        access: Access,
    ) -> Result<Exposed, Rejected<Buffer>> {
        self.queue.expose(keys, buffer, access)
    }

    /// See [`QueuePair::post_invalidate`](crate::QueuePair::post_invalidate).
    #[inline]
    pub fn post_invalidate(&mut self, exposed: Exposed, tag: u64) -> Result<(), Rejected<Exposed>> {
        self.queue.invalidate(exposed, tag)
    }

    /// See [`QueuePair::send_room`](crate::QueuePair::send_room).
    #[inline]
    pub fn send_room(&self) -> u32 {
        self.queue.slots.room()
    }
}

impl Drop for Batch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.queue.slots.position() != self.start {
            self.queue.ring.ring_doorbell();
        }
    }
}

impl std::fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Batch({} requests)", self.queue.slots.position().wrapping_sub(self.start))
    }
}
