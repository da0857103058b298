//! What can be asked of a send queue.

use ferrib_hca::mlx5::queue::{Flags, SendOpcode};
use ferrib_wire::{QKey, Qpn};

use super::control::Abilities;
use crate::{AddressHandle, Buffer, Operation, RemoteBuffer};

/// One request for [`QueuePair::post_send`](crate::QueuePair::post_send).
///
/// ```
/// # use ferrib_verbs::*;
/// fn publish(qp: &mut QueuePair, record: Buffer, slot: RemoteBuffer) -> Result<()> {
///     let mut batch = qp.batch();
///     batch.post_send(SendRequest::write(record, slot).unsignalled())?;
///     batch.post_send(SendRequest::send_inline(b"done").tag(7))?;
///     Ok(())
/// }
/// ```
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct SendRequest<'a> {
    pub(super) payload: Payload<'a>,
    pub(super) order: Order<'a>,
}

/// All of a request but its payload. Having nothing to drop, it folds into the caller's code.
#[derive(Clone, Copy, Debug)]
pub(super) struct Order<'a> {
    pub operation: Operation,
    extra: Extra,
    pub remote: RemoteBuffer,
    /// What is swapped in or added, and what is compared.
    pub operands: (u64, u64),
    pub destination: Option<(&'a AddressHandle, Qpn, QKey)>,
    pub tag: u64,
    pub flags: Flags,
}

#[derive(Debug)]
pub(super) enum Payload<'a> {
    Buffer(Buffer),
    Inline(&'a [u8]),
}

/// What travels beside the payload.
#[derive(Clone, Copy, Debug)]
enum Extra {
    None,
    Immediate(u32),
    Invalidate(u32),
    /// Both were asked for, and a packet has room for one.
    Both,
}

impl<'a> SendRequest<'a> {
    #[inline(always)]
    fn new(operation: Operation, payload: Payload<'a>, remote: RemoteBuffer) -> Self {
        let flags = Flags { signalled: true, solicited: false, fence: false };
        let (extra, operands) = (Extra::None, (0, 0));
        let order = Order { operation, extra, remote, operands, destination: None, tag: 0, flags };
        Self { payload, order }
    }

    /// Sends the buffer's contents to the peer's next receive.
    #[inline(always)]
    pub fn send(buffer: Buffer) -> Self {
        Self::new(Operation::Send, Payload::Buffer(buffer), RemoteBuffer::default())
    }

    /// Sends bytes that are copied into the request when it is posted.
    ///
    /// This needs no buffer and spares the device a fetch. The QP's
    /// [`max_inline`](crate::QueuePairBuilder::max_inline) limits the size.
    #[inline(always)]
    pub fn send_inline(bytes: &'a [u8]) -> Self {
        Self::new(Operation::Send, Payload::Inline(bytes), RemoteBuffer::default())
    }

    /// Writes the buffer's contents to the start of `to`.
    #[inline(always)]
    pub fn write(buffer: Buffer, to: RemoteBuffer) -> Self {
        Self::new(Operation::Write, Payload::Buffer(buffer), to)
    }

    /// Writes bytes that are copied into the request, as by [`send_inline`](Self::send_inline).
    #[inline(always)]
    pub fn write_inline(bytes: &'a [u8], to: RemoteBuffer) -> Self {
        Self::new(Operation::Write, Payload::Inline(bytes), to)
    }

    /// Fills the buffer's contents from the start of `from`.
    #[inline(always)]
    pub fn read(buffer: Buffer, from: RemoteBuffer) -> Self {
        Self::new(Operation::Read, Payload::Buffer(buffer), from)
    }

    /// Sets the aligned word at the start of `word` to `new`, if it is `expected`.
    ///
    /// The buffer's contents must be 8 bytes, and get the word's
    /// [earlier value](crate::Completion::fetched).
    #[inline(always)]
    pub fn compare_swap(buffer: Buffer, word: RemoteBuffer, expected: u64, new: u64) -> Self {
        let mut request = Self::new(Operation::CompareSwap, Payload::Buffer(buffer), word);
        request.order.operands = (new, expected);
        request
    }

    /// Adds to the aligned word at the start of `word`. The buffer is used as by
    /// [`compare_swap`](Self::compare_swap).
    #[inline(always)]
    pub fn fetch_add(buffer: Buffer, word: RemoteBuffer, addend: u64) -> Self {
        let mut request = Self::new(Operation::FetchAdd, Payload::Buffer(buffer), word);
        request.order.operands = (addend, 0);
        request
    }

    /// Sets the number that comes back in the completion. The default is 0.
    #[inline(always)]
    pub fn tag(mut self, tag: u64) -> Self {
        self.order.tag = tag;
        self
    }

    /// Names a datagram's destination. Datagrams need one, and connected QPs take none.
    #[inline(always)]
    pub fn to(mut self, address: &'a AddressHandle, qpn: Qpn, qkey: QKey) -> Self {
        self.order.destination = Some((address, qpn, qkey));
        self
    }

    /// Adds a word to a send or a write, which the peer finds in a receive completion.
    #[inline(always)]
    pub fn immediate(mut self, data: u32) -> Self {
        self.order.extra = match self.order.extra {
            Extra::None | Extra::Immediate(_) => Extra::Immediate(data),
            Extra::Invalidate(_) | Extra::Both => Extra::Both,
        };
        self
    }

    /// Makes an RC send invalidate one of the peer's keys as it arrives.
    #[inline(always)]
    pub fn invalidate(mut self, key: u32) -> Self {
        self.order.extra = match self.order.extra {
            Extra::None | Extra::Invalidate(_) => Extra::Invalidate(key),
            Extra::Immediate(_) | Extra::Both => Extra::Both,
        };
        self
    }

    /// Spares the device a completion entry for this request, unless it fails.
    ///
    /// Its buffer still comes back, in a completion just before that of the next signalled
    /// request. With no buffer, it yields no completion. The driver signals a request by itself
    /// whenever half the queue has gone unsignalled, so the queue cannot clog.
    #[inline(always)]
    pub fn unsignalled(mut self) -> Self {
        self.order.flags.signalled = false;
        self
    }

    /// Wakes a peer that has [armed](crate::CompletionQueue::arm_solicited) for such messages.
    #[inline(always)]
    pub fn solicited(mut self) -> Self {
        self.order.flags.solicited = true;
        self
    }

    /// Holds the request back until earlier reads and atomics on this QP have completed.
    #[inline(always)]
    pub fn fenced(mut self) -> Self {
        self.order.flags.fence = true;
        self
    }
}

impl Order<'_> {
    /// What the QP must be able to do.
    #[inline(always)]
    pub(super) fn needs(&self) -> Abilities {
        let transport = match self.destination {
            Some(_) => Abilities::DATAGRAM,
            None => Abilities::CONNECTED,
        };
        transport
            | match (self.operation, self.extra) {
                (Operation::Write, _) => Abilities::WRITE,
                (Operation::Read, _) | (_, Extra::Invalidate(_)) => Abilities::RELIABLE,
                (Operation::CompareSwap | Operation::FetchAdd, _) => Abilities::ATOMIC,
                _ => Abilities::empty(),
            }
    }

    /// What the device is to do, unless the parts of the request do not go together.
    #[inline(always)]
    pub(super) fn opcode(&self) -> Option<SendOpcode> {
        Some(match (self.operation, self.extra) {
            (Operation::Send, Extra::None) => SendOpcode::Send,
            (Operation::Send, Extra::Immediate(data)) => SendOpcode::SendImmediate(data),
            (Operation::Send, Extra::Invalidate(key)) => SendOpcode::SendInvalidate(key),
            (Operation::Write, Extra::None) => SendOpcode::Write,
            (Operation::Write, Extra::Immediate(data)) => SendOpcode::WriteImmediate(data),
            (Operation::Read, Extra::None) => SendOpcode::Read,
            (Operation::CompareSwap, Extra::None) => SendOpcode::CompareSwap,
            (Operation::FetchAdd, Extra::None) => SendOpcode::FetchAdd,
            _ => return None,
        })
    }
}
