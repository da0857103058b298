//! What can be asked of a send queue.

use ferrib_hca::provider::{RemoteAddress, SendFlags, SendOpcode};
use ferrib_wire::{QKey, Qpn};

use super::control::SendCaps;
use super::payload::{Gather, Payload, Scatter};
use crate::{AddressHandle, Operation, RemoteBuffer};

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
    pub(super) parameters: Parameters<'a>,
}

/// All of a request but its payload. It has no destructor, so the compiler can keep it in registers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Parameters<'a> {
    pub operation: Operation,
    extra: Extra,
    pub remote: RemoteBuffer,
    swap_or_add: u64,
    compare: u64,
    pub destination: Option<(&'a AddressHandle, Qpn, QKey)>,
    pub tag: u64,
    pub flags: SendFlags,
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
        let flags = SendFlags { signalled: true, solicited: false, fence: false };
        let parameters = Parameters {
            operation,
            extra: Extra::None,
            remote,
            swap_or_add: 0,
            compare: 0,
            destination: None,
            tag: 0,
            flags,
        };
        Self { payload, parameters }
    }

    /// Sends the buffer's contents to the peer's next receive.
    #[inline(always)]
    pub fn send(buffer: impl Gather) -> Self {
        Self::new(Operation::Send, buffer.into_payload(), RemoteBuffer::default())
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
    pub fn write(buffer: impl Gather, to: RemoteBuffer) -> Self {
        Self::new(Operation::Write, buffer.into_payload(), to)
    }

    /// Writes bytes that are copied into the request, as by [`send_inline`](Self::send_inline).
    #[inline(always)]
    pub fn write_inline(bytes: &'a [u8], to: RemoteBuffer) -> Self {
        Self::new(Operation::Write, Payload::Inline(bytes), to)
    }

    /// Fills the buffer's contents from the start of `from`.
    #[inline(always)]
    pub fn read(buffer: impl Scatter, from: RemoteBuffer) -> Self {
        Self::new(Operation::Read, buffer.into_payload(), from)
    }

    /// Sets the aligned word at the start of `word` to `new`, if it is `expected`.
    ///
    /// The buffer's contents must be 8 bytes, and get the word's
    /// [earlier value](crate::Completion::fetched).
    #[inline(always)]
    pub fn compare_swap(buffer: impl Scatter, word: RemoteBuffer, expected: u64, new: u64) -> Self {
        let mut request = Self::new(Operation::CompareSwap, buffer.into_payload(), word);
        request.parameters.swap_or_add = new;
        request.parameters.compare = expected;
        request
    }

    /// Adds to the aligned word at the start of `word`. The buffer is used as by
    /// [`compare_swap`](Self::compare_swap).
    #[inline(always)]
    pub fn fetch_add(buffer: impl Scatter, word: RemoteBuffer, addend: u64) -> Self {
        let mut request = Self::new(Operation::FetchAdd, buffer.into_payload(), word);
        request.parameters.swap_or_add = addend;
        request
    }

    /// Sets the number that comes back in the completion. The default is 0.
    #[inline(always)]
    pub fn tag(mut self, tag: u64) -> Self {
        self.parameters.tag = tag;
        self
    }

    /// Names a datagram's destination. Datagrams need one, and connected QPs take none.
    #[inline(always)]
    pub fn to(mut self, address: &'a AddressHandle, qpn: Qpn, qkey: QKey) -> Self {
        self.parameters.destination = Some((address, qpn, qkey));
        self
    }

    /// Adds a word to a send or a write, which the peer finds in a receive completion.
    #[inline(always)]
    pub fn immediate(mut self, data: u32) -> Self {
        self.parameters.extra = match self.parameters.extra {
            Extra::None | Extra::Immediate(_) => Extra::Immediate(data),
            Extra::Invalidate(_) | Extra::Both => Extra::Both,
        };
        self
    }

    /// Makes an RC send invalidate one of the peer's keys as it arrives.
    #[inline(always)]
    pub fn invalidate(mut self, key: u32) -> Self {
        self.parameters.extra = match self.parameters.extra {
            Extra::None | Extra::Invalidate(_) => Extra::Invalidate(key),
            Extra::Immediate(_) | Extra::Both => Extra::Both,
        };
        self
    }

    /// Spares the device a completion entry for this request, unless it fails.
    ///
    /// Its buffer still comes back, in a completion just before that of the next signalled
    /// request. A shared buffer or a span gets such a completion too, and inline bytes none. The
    /// driver signals a request by itself whenever half the queue has gone unsignalled, so the
    /// queue cannot clog.
    #[inline(always)]
    pub fn unsignalled(mut self) -> Self {
        self.parameters.flags.signalled = false;
        self
    }

    /// Wakes a peer that has [armed](crate::CompletionQueue::arm_solicited) for such messages.
    #[inline(always)]
    pub fn solicited(mut self) -> Self {
        self.parameters.flags.solicited = true;
        self
    }

    /// Holds the request back until earlier reads and atomics on this QP have completed.
    #[inline(always)]
    pub fn fenced(mut self) -> Self {
        self.parameters.flags.fence = true;
        self
    }
}

impl Parameters<'_> {
    /// What the QP must be able to do.
    #[inline(always)]
    pub(super) fn needs(&self) -> SendCaps {
        let transport = match self.destination {
            Some(_) => SendCaps::DATAGRAM,
            None => SendCaps::CONNECTED,
        };
        transport
            | match (self.operation, self.extra) {
                (Operation::Write, _) => SendCaps::WRITE,
                (Operation::Read, _) | (_, Extra::Invalidate(_)) => SendCaps::RELIABLE,
                (Operation::CompareSwap | Operation::FetchAdd, _) => SendCaps::ATOMIC,
                _ => SendCaps::empty(),
            }
    }

    /// What the device is to do, unless the parts of the request do not go together.
    #[inline(always)]
    pub(super) fn opcode(&self) -> Option<SendOpcode> {
        let remote = RemoteAddress { address: self.remote.address(), key: self.remote.key() };
        Some(match (self.operation, self.extra) {
            (Operation::Send, Extra::None) => SendOpcode::Send,
            (Operation::Send, Extra::Immediate(immediate)) => {
                SendOpcode::SendImmediate { immediate }
            }
            (Operation::Send, Extra::Invalidate(key)) => SendOpcode::SendInvalidate { key },
            (Operation::Write, Extra::None) => SendOpcode::Write { remote },
            (Operation::Write, Extra::Immediate(immediate)) => {
                SendOpcode::WriteImmediate { remote, immediate }
            }
            (Operation::Read, Extra::None) => SendOpcode::Read { remote },
            (Operation::CompareSwap, Extra::None) => {
                SendOpcode::CompareSwap { remote, compare: self.compare, swap: self.swap_or_add }
            }
            (Operation::FetchAdd, Extra::None) => {
                SendOpcode::FetchAdd { remote, add: self.swap_or_add }
            }
            _ => return None,
        })
    }
}
