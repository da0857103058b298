//! The base transport header and its extensions.

use super::Opcode;
use crate::{PKey, Psn, QKey, Qpn};

crate::number_value!(Opcode: |n| Opcode::from_raw(n as u8), |opcode| opcode.raw().into(););

header! {
    /// The base transport header.
    pub struct Bth(12) {
        /// The transport and the operation.
        opcode: Opcode = 8;
        /// Whether the receiver should raise a solicited event.
        solicited: bool = 1;
        /// The path migration state. Hardware sets it whenever it has no alternate path armed.
        migrated: bool = 1;
        /// How many bytes pad the payload to a multiple of four.
        pad: u8 = 2;
        /// The transport version, always 0.
        version: u8 = 4;
        /// The partition.
        pkey: PKey = 16;
        /// FECN, BECN and six reserved bits, none of which the ICRC covers.
        congestion: u8 = 8;
        /// The destination queue pair.
        dest_qp: Qpn = 24;
        /// Whether the responder must acknowledge this packet.
        ack_request: bool = 1;
        reserved = 7;
        /// The packet sequence number.
        psn: Psn = 24;
    }
}

impl Bth {
    /// The padding that a payload of `len` bytes needs.
    #[inline(always)]
    pub const fn pad_for(len: usize) -> u8 {
        (len.wrapping_neg() % 4) as u8
    }
}

header! {
    /// The datagram extended header.
    pub struct Deth(8) {
        /// The key that the destination queue pair must hold.
        qkey: QKey = 32;
        reserved = 8;
        /// The source queue pair.
        source_qp: Qpn = 24;
    }
}

header! {
    /// The XRC extended header, which every request of that transport has.
    pub struct XrcEth(4) {
        reserved = 8;
        /// The shared receive queue that the request is for.
        srq: u32 = 24;
    }
}

header! {
    /// The RDMA extended header.
    pub struct Reth(16) {
        /// Where the transfer starts.
        address: u64 = 64;
        /// The key to that memory.
        rkey: u32 = 32;
        /// The length of the whole transfer.
        length: u32 = 32;
    }
}

header! {
    /// The atomic extended header.
    pub struct AtomicEth(28) {
        /// The address of the word.
        address: u64 = 64;
        /// The key to that memory.
        rkey: u32 = 32;
        /// The value to store or to add.
        swap_or_add: u64 = 64;
        /// The value to compare with.
        compare: u64 = 64;
    }
}

header! {
    /// The acknowledgement extended header.
    pub struct Aeth(4) {
        /// The byte that [`Self::syndrome`] decodes.
        raw_syndrome: u8 = 8;
        /// How many messages the responder has completed, modulo 2^24.
        msn: u32 = 24;
    }
}

/// What an [`Aeth`] says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// All is well. Holds the code for the number of receives posted.
    Ack(u8),
    /// No receive is posted. Holds the code for the time to wait.
    RnrNak(u8),
    /// The request was refused.
    Nak(Nak),
    /// A value with no meaning, held whole.
    Reserved(u8),
}

/// Why a responder refused a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    /// A packet is missing.
    Sequence = 0,
    /// The request is malformed or not supported.
    InvalidRequest = 1,
    /// The key does not allow the access.
    RemoteAccess = 2,
    /// The responder failed.
    RemoteOperation = 3,
}

impl Syndrome {
    /// An acknowledgement that gives no count of receives.
    pub const ACK_UNLIMITED: Self = Self::Ack(0x1f);
}

impl Aeth {
    /// The header that says `syndrome`.
    #[inline(always)]
    pub fn from_syndrome(syndrome: Syndrome, msn: u32) -> Self {
        let raw = match syndrome {
            Syndrome::Ack(credits) => credits & 0x1f,
            Syndrome::RnrNak(timer) => 0x20 | timer & 0x1f,
            Syndrome::Nak(nak) => 0x60 | nak as u8,
            Syndrome::Reserved(raw) => raw,
        };
        Self::default().with_raw_syndrome(raw).with_msn(msn)
    }

    /// What the header says.
    #[inline(always)]
    pub fn syndrome(&self) -> Syndrome {
        match self.raw_syndrome() {
            raw @ 0x00..0x20 => Syndrome::Ack(raw),
            raw @ 0x20..0x40 => Syndrome::RnrNak(raw & 0x1f),
            0x60 => Syndrome::Nak(Nak::Sequence),
            0x61 => Syndrome::Nak(Nak::InvalidRequest),
            0x62 => Syndrome::Nak(Nak::RemoteAccess),
            0x63 => Syndrome::Nak(Nak::RemoteOperation),
            raw => Syndrome::Reserved(raw),
        }
    }
}

header! {
    /// The result of an atomic operation.
    pub struct AtomicAckEth(8) {
        /// What the word held before.
        original: u64 = 64;
    }
}

header! {
    /// Immediate data.
    pub struct ImmDt(4) {
        /// The four bytes, read as big-endian.
        value: u32 = 32;
    }
}

header! {
    /// The invalidate extended header.
    pub struct Ieth(4) {
        /// The key that the receiver must invalidate.
        rkey: u32 = 32;
    }
}
