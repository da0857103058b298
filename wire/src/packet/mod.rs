//! InfiniBand and RoCE packets: their headers, opcodes and checksums.
//!
//! Each header is a plain array of bytes with named accessors, so it can be copied into or out of
//! a ring at no cost. [`Packet`] parses and emits a whole packet, and [`seal`] and [`verify`] add
//! and check the CRCs that end it.
//!
//! ```
//! use ferrib_wire::packet::{Bth, Lrh, Opcode, Operation, Packet, Route, Transport};
//! use ferrib_wire::{Lid, LinkLayer, Qpn, packet};
//!
//! let lrh = Lrh::default().with_dlid(Lid::new(2)).with_slid(Lid::new(1));
//! let opcode = Opcode::new(Transport::Rc, Operation::SendOnly);
//! let bth = Bth::default().with_opcode(opcode).with_dest_qp(Qpn::new(0x48));
//!
//! let mut bytes = Packet::new(Route::InfiniBand { lrh, grh: None }, bth, b"hello").to_vec();
//! packet::seal(LinkLayer::InfiniBand, &mut bytes)?;
//!
//! let body = packet::verify(LinkLayer::InfiniBand, &bytes)?;
//! assert_eq!(Packet::parse(LinkLayer::InfiniBand, body)?.payload, b"hello");
//! # Ok::<(), packet::PacketError>(())
//! ```

/// Declares a [`record!`](crate::record) that can be cast to and from the bytes of a ring.
macro_rules! header {
    ($(#[$doc:meta])* pub struct $name:ident($len:literal) $fields:tt) => {
        crate::record! {
            $(#[$doc])*
            #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
            #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
            #[repr(transparent)]
            pub struct $name($len) $fields
        }

        impl $name {
            /// The header's length in bytes.
            pub const LEN: usize = $len;
        }
    };
}

mod crc;
mod network;
mod opcode;
mod route;
#[cfg(test)]
pub(crate) mod tests;
mod transport;
mod whole;

pub use crc::{ICRC_LEN, VCRC_LEN, seal, verify};
pub use network::{Ethernet, Grh, Ipv4, Lrh, Udp, VlanTag};
pub use opcode::{Opcode, Operation, Transport};
pub use route::{Frame, Ip, Route};
pub use transport::{
    Aeth, AtomicAckEth, AtomicEth, Bth, Deth, Ieth, ImmDt, Nak, Reth, Syndrome, XrcEth,
};
pub use whole::{Extensions, Packet};

pub use crate::LinkLayer;

/// Why some bytes are not a sound InfiniBand or RoCE packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PacketError {
    /// The bytes end inside the named part.
    #[error("the packet is cut off in its {0}")]
    Truncated(&'static str),
    /// The named header gives a length too short for the headers that follow it.
    #[error("the length in the {0} leaves no room for the packet's headers")]
    Length(&'static str),
    /// The packet belongs to another protocol, as the named field shows.
    #[error("not an RDMA packet ({field} {value:#x})")]
    Foreign {
        /// The field that says so.
        field: &'static str,
        /// What it holds.
        value: u16,
    },
    /// The invariant CRC does not match the packet.
    #[error("the ICRC is {found:#010x}, but the packet's bytes give {expected:#010x}")]
    Icrc {
        /// The CRC in the packet.
        found: u32,
        /// The CRC of its bytes.
        expected: u32,
    },
    /// The variant CRC does not match the packet.
    #[error("the VCRC is {found:#06x}, but the packet's bytes give {expected:#06x}")]
    Vcrc {
        /// The CRC in the packet.
        found: u16,
        /// The CRC of its bytes.
        expected: u16,
    },
}

/// Takes the header called `name` from the front of `bytes`.
fn take<T: zerocopy::FromBytes>(bytes: &mut &[u8], name: &'static str) -> Result<T, PacketError> {
    let (header, rest) = T::read_from_prefix(bytes).map_err(|_| PacketError::Truncated(name))?;
    *bytes = rest;
    Ok(header)
}
