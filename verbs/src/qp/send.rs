//! Posting to a send queue.

use std::sync::Arc;

use ferrib_hca::mlx5::queue::{Binding, SendOpcode, SendRing, Wqe};

use super::control::Abilities;
use super::request::{Order, Payload};
use super::{QpCore, Rejected, SendRequest};
use crate::pd::PdId;
use crate::slots::{Held, Label, Producer, Slot};
use crate::{Access, Buffer, Exposed, KeyPool, Operation, PostError};

const ATOMIC_LEN: u64 = 8;

type Posted = Result<(), Rejected<Option<Buffer>>>;

pub(super) struct SendQueue {
    pub ring: SendRing,
    pub slots: Producer<Slot>,
    pub pd: PdId,
    pub max_pieces: u32,
    pub max_inline: u32,
    /// Requests since the last signalled one, and how many there may be.
    pub unsignalled: u32,
    pub max_unsignalled: u32,
    pub core: Arc<QpCore>,
}

impl SendQueue {
    /// Writes a request, which the device sees at the next doorbell.
    #[inline(always)]
    pub(super) fn send(&mut self, request: SendRequest<'_>) -> Posted {
        let SendRequest { payload, order } = request;
        match payload {
            Payload::Inline(bytes) => self.send_inline(bytes, order),
            // On its own, so that the size of its WQE is known when it is compiled.
            Payload::Buffer(buffer) if buffer.is_lone(self.pd) && !buffer.is_empty() => {
                let piece = buffer.contents();
                match self.check(order, piece.len.into()) {
                    Ok(opcode) => {
                        let label = self.write(order, opcode, |wqe| wqe.piece(piece));
                        self.keep(Slot { held: Held::Buffer(buffer), label })
                    }
                    Err(error) => Err(self.reject(error, Some(buffer))),
                }
            }
            Payload::Buffer(list) => self.send_list(list, order),
        }
    }

    #[inline(always)]
    fn send_inline(&mut self, bytes: &[u8], order: Order<'_>) -> Posted {
        let fits = bytes.len() <= self.max_inline as usize;
        let opcode = self.check(order, bytes.len() as u64);
        let opcode =
            opcode.and_then(|opcode| fits.then_some(opcode).ok_or(PostError::InlineTooLong));
        let opcode = opcode.map_err(|error| self.reject(error, None))?;
        let label = self.write(order, opcode, |wqe| wqe.inline(bytes));
        self.keep(Slot { held: Held::Nothing, label })
    }

    #[inline(always)]
    fn send_list(&mut self, list: Buffer, order: Order<'_>) -> Posted {
        let most = if order.needs().contains(Abilities::ATOMIC) { 1 } else { self.max_pieces };
        let len = list.pieces().map(|piece| piece.len() as u64).sum();
        let opcode = match list.check_list(self.pd, most).and_then(|()| self.check(order, len)) {
            Ok(opcode) => opcode,
            Err(error) => return Err(self.reject(error, Some(list))),
        };
        let pieces = list.pieces().map(Buffer::contents).filter(|piece| piece.len != 0);
        let label = self.write(order, opcode, |wqe| pieces.for_each(|piece| wqe.piece(piece)));
        self.keep(Slot { held: Held::Buffer(list), label })
    }

    /// Writes the WQE of a request that has passed `check`, and returns the label for its slot.
    #[inline(always)]
    fn write(
        &mut self,
        order: Order<'_>,
        opcode: SendOpcode,
        payload: impl FnOnce(&mut Wqe<'_>),
    ) -> Label {
        let Order { operation, remote, operands, destination, tag, mut flags, .. } = order;
        let (index, reported) = (self.ring.next_index(), flags.signalled);
        flags.signalled = self.signal(reported);

        // SAFETY: `check` has seen room, and the slot keeps the buffer until it completes.
        let mut wqe = unsafe { self.ring.begin() };
        if let Some((address, qpn, qkey)) = destination {
            wqe.destination(&address.vector(qpn, qkey));
        }
        if operation != Operation::Send {
            wqe.remote(remote.address(), remote.key());
        }
        if matches!(operation, Operation::CompareSwap | Operation::FetchAdd) {
            wqe.operands(operands.0, operands.1);
        }
        payload(&mut wqe);
        wqe.finish(opcode, flags);
        Label { tag, index, operation, signalled: flags.signalled, reported }
    }

    #[inline(always)]
    fn keep(&mut self, slot: Slot) -> Posted {
        // SAFETY: only `write` makes labels for this, after `check` has seen room.
        unsafe { self.slots.push(slot) };
        Ok(())
    }

    /// Whether a request with `len` bytes of payload can be posted now, and as what.
    #[inline(always)]
    fn check(&self, order: Order<'_>, len: u64) -> Result<SendOpcode, PostError> {
        let opcode = order.opcode().ok_or(PostError::Unsupported)?;
        self.admit(order.needs())?;
        if order.destination.is_some_and(|(address, ..)| address.pd_id() != self.pd) {
            return Err(PostError::WrongDomain);
        }
        match order.operation {
            Operation::Send => Ok(opcode),
            _ if len > order.remote.len() => Err(PostError::BeyondRemote),
            Operation::CompareSwap | Operation::FetchAdd
                if len != ATOMIC_LEN || !order.remote.address().is_multiple_of(ATOMIC_LEN) =>
            {
                Err(PostError::AtomicShape)
            }
            _ => Ok(opcode),
        }
    }

    /// Whether the QP can take one more request of this sort now.
    #[inline(always)]
    fn admit(&self, needs: Abilities) -> Result<(), PostError> {
        self.core.allows(needs)?;
        if self.slots.room() == 0 { Err(PostError::Full) } else { Ok(()) }
    }

    /// Whether the next request is signalled: if `wanted`, or before the queue could clog.
    #[inline(always)]
    fn signal(&mut self, wanted: bool) -> bool {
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
        let checked = self.admit(Abilities::KEYS).and_then(|()| {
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
        let contents = buffer.contents();
        let leased = keys.lease(buffer, &self.core, self.slots.position());
        let exposed = leased.map_err(|buffer| self.reject(PostError::NoKey, buffer))?;
        let binding = Binding {
            key: exposed.remote().key(),
            address: contents.address,
            len: contents.len,
            remote_read: access.contains(Access::REMOTE_READ),
            remote_write: access.contains(Access::REMOTE_WRITE),
        };
        let (index, signalled) = (self.ring.next_index(), self.signal(false));
        let (held, operation) = (Held::Nothing, Operation::Expose);
        // SAFETY: `admit` has seen room, and `exposed` keeps the buffer until the key is dead.
        unsafe {
            self.ring.begin().bind(&binding, signalled);
            self.slots.push(Slot {
                held,
                label: Label { tag: 0, index, operation, signalled, reported: false },
            });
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
        if let Err(error) = self.admit(Abilities::KEYS) {
            return Err(self.reject(error, exposed));
        }
        let (index, signalled) = (self.ring.next_index(), self.signal(true));
        let (key, operation) = (exposed.remote().key(), Operation::Invalidate);
        let held = Held::Exposed(exposed);
        // SAFETY: `admit` has seen room, and the request names no memory.
        unsafe {
            self.ring.begin().invalidate(key, signalled);
            self.slots.push(Slot {
                held,
                label: Label { tag, index, operation, signalled, reported: true },
            });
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
        self.queue.send(request)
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
