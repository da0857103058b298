//! BTH opcodes, and which extension headers each brings.

use std::fmt;

/// The first byte of a [`Bth`](super::Bth): a transport and an operation. Any byte is an `Opcode`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Opcode(u8);

/// The transport service that an opcode belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Reliable connection.
    Rc = 0x00,
    /// Unreliable connection.
    Uc = 0x20,
    /// Unreliable datagram.
    Ud = 0x60,
    /// Extended reliable connection.
    Xrc = 0xa0,
}

macro_rules! operations {
    ($($variant:ident = $code:literal, $name:literal;)*) => {
        /// What a packet does, and its place in its message.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Operation {
            $(#[doc = concat!("`", $name, "`.")] $variant = $code,)*
        }

        impl Operation {
            #[inline(always)]
            const fn from_code(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }

            const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

operations! {
    SendFirst = 0x00, "SEND_FIRST";
    SendMiddle = 0x01, "SEND_MIDDLE";
    SendLast = 0x02, "SEND_LAST";
    SendLastImmediate = 0x03, "SEND_LAST_WITH_IMMEDIATE";
    SendOnly = 0x04, "SEND_ONLY";
    SendOnlyImmediate = 0x05, "SEND_ONLY_WITH_IMMEDIATE";
    WriteFirst = 0x06, "RDMA_WRITE_FIRST";
    WriteMiddle = 0x07, "RDMA_WRITE_MIDDLE";
    WriteLast = 0x08, "RDMA_WRITE_LAST";
    WriteLastImmediate = 0x09, "RDMA_WRITE_LAST_WITH_IMMEDIATE";
    WriteOnly = 0x0a, "RDMA_WRITE_ONLY";
    WriteOnlyImmediate = 0x0b, "RDMA_WRITE_ONLY_WITH_IMMEDIATE";
    ReadRequest = 0x0c, "RDMA_READ_REQUEST";
    ReadResponseFirst = 0x0d, "RDMA_READ_RESPONSE_FIRST";
    ReadResponseMiddle = 0x0e, "RDMA_READ_RESPONSE_MIDDLE";
    ReadResponseLast = 0x0f, "RDMA_READ_RESPONSE_LAST";
    ReadResponseOnly = 0x10, "RDMA_READ_RESPONSE_ONLY";
    Acknowledge = 0x11, "ACKNOWLEDGE";
    AtomicAcknowledge = 0x12, "ATOMIC_ACKNOWLEDGE";
    CompareSwap = 0x13, "COMPARE_SWAP";
    FetchAdd = 0x14, "FETCH_ADD";
    SendLastInvalidate = 0x16, "SEND_LAST_WITH_INVALIDATE";
    SendOnlyInvalidate = 0x17, "SEND_ONLY_WITH_INVALIDATE";
}

impl Opcode {
    /// A datagram, such as every MAD.
    pub const UD_SEND: Self = Self::new(Transport::Ud, Operation::SendOnly);
    /// RoCE v2's congestion notification.
    pub const CNP: Self = Self(0x81);

    /// The opcode for `operation` on `transport`.
    #[inline(always)]
    pub const fn new(transport: Transport, operation: Operation) -> Self {
        Self(transport as u8 | operation as u8)
    }

    /// The opcode with this number.
    #[inline(always)]
    pub const fn from_raw(raw: u8) -> Self {
        Self(raw)
    }

    /// The number on the wire.
    #[inline(always)]
    pub const fn raw(self) -> u8 {
        self.0
    }

    /// The transport, unless it is one that ferrib does not speak.
    #[inline(always)]
    pub const fn transport(self) -> Option<Transport> {
        match self.0 & 0xe0 {
            0x00 => Some(Transport::Rc),
            0x20 => Some(Transport::Uc),
            0x60 => Some(Transport::Ud),
            0xa0 => Some(Transport::Xrc),
            _ => None,
        }
    }

    /// The operation, if the transport has such a one.
    #[inline(always)]
    pub const fn operation(self) -> Option<Operation> {
        match self.0 {
            0x00..=0x2b | 0x64 | 0x65 | 0xa0..=0xbf => Operation::from_code(self.0 & 0x1f),
            _ => None,
        }
    }
}

impl Operation {
    /// Whether a [`Reth`](super::Reth) follows.
    #[inline(always)]
    pub const fn has_reth(self) -> bool {
        use Operation::*;
        matches!(self, WriteFirst | WriteOnly | WriteOnlyImmediate | ReadRequest)
    }

    /// Whether an [`AtomicEth`](super::AtomicEth) follows.
    #[inline(always)]
    pub const fn has_atomic_eth(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }

    /// Whether an [`Aeth`](super::Aeth) follows.
    #[inline(always)]
    pub const fn has_aeth(self) -> bool {
        self.is_response() && !matches!(self, Self::ReadResponseMiddle)
    }

    /// Whether an [`ImmDt`](super::ImmDt) ends the headers.
    #[inline(always)]
    pub const fn has_immediate(self) -> bool {
        use Operation::*;
        matches!(
            self,
            SendLastImmediate | SendOnlyImmediate | WriteLastImmediate | WriteOnlyImmediate
        )
    }

    /// Whether an [`Ieth`](super::Ieth) follows.
    #[inline(always)]
    pub const fn has_ieth(self) -> bool {
        matches!(self, Self::SendLastInvalidate | Self::SendOnlyInvalidate)
    }

    /// Whether the packet goes from responder to requester.
    #[inline(always)]
    pub const fn is_response(self) -> bool {
        self as u8 >= Self::ReadResponseFirst as u8 && self as u8 <= Self::AtomicAcknowledge as u8
    }

    /// Whether the packet is part of a SEND.
    #[inline(always)]
    pub const fn is_send(self) -> bool {
        self as u8 <= Self::SendOnlyImmediate as u8 || self.has_ieth()
    }

    /// Whether the packet is part of an RDMA WRITE.
    #[inline(always)]
    pub const fn is_write(self) -> bool {
        self as u8 >= Self::WriteFirst as u8 && self as u8 <= Self::WriteOnlyImmediate as u8
    }

    /// Whether no packet of the same message comes before this one.
    #[inline(always)]
    pub const fn starts_message(self) -> bool {
        use Operation::*;
        !self.is_middle()
            && !matches!(self, SendLast | SendLastImmediate | SendLastInvalidate)
            && !matches!(self, WriteLast | WriteLastImmediate | ReadResponseLast)
    }

    /// Whether no packet of the same message comes after this one.
    #[inline(always)]
    pub const fn ends_message(self) -> bool {
        !self.is_middle()
            && !matches!(self, Self::SendFirst | Self::WriteFirst | Self::ReadResponseFirst)
    }

    #[inline(always)]
    const fn is_middle(self) -> bool {
        matches!(self, Self::SendMiddle | Self::WriteMiddle | Self::ReadResponseMiddle)
    }
}

impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.transport(), self.operation()) {
            (Some(Transport::Rc), Some(operation)) => write!(f, "RC {}", operation.name()),
            (Some(Transport::Uc), Some(operation)) => write!(f, "UC {}", operation.name()),
            (Some(Transport::Ud), Some(operation)) => write!(f, "UD {}", operation.name()),
            (Some(Transport::Xrc), Some(operation)) => write!(f, "XRC {}", operation.name()),
            _ if *self == Self::CNP => f.write_str("CNP"),
            _ => write!(f, "opcode {:#04x}", self.0),
        }
    }
}

impl fmt::Debug for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
