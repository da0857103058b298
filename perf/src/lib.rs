//! The measurements behind `ferrib perf` and `cargo bench`. They are no part of the public API.
//!
//! They use only what any program can use. A client names its test in the private data of its
//! connection request, and the server plays the other side until the client disconnects.

#![forbid(unsafe_code)]

mod client;
mod endpoint;
mod server;
pub mod srp;

use std::time::Duration;

pub use client::{Client, Totals};
use ferrib_cm::Destination;
use ferrib_wire::{Gid, ServiceId};
pub use server::Server;

/// Any failure, with its text.
pub type Error = Box<dyn std::error::Error + Send + Sync>;
/// The outcome of a measurement.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// In the range for locally administered services, whose first byte is 2. Bit 16 is clear, or
/// Wireshark takes the connection for SDP.
const SERVICE: ServiceId = ServiceId(0x0200_7065_7266_0000);
/// The largest message, which bounds what a client can make a server allocate.
pub const MAX_SIZE: usize = 64 << 20;
/// Messages up to this size go inline, as in perftest.
const INLINE: usize = 64;
/// How long a peer may stay silent.
const PEER_TIMEOUT: Duration = Duration::from_secs(10);

/// What is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    /// Half the round trip of a send and its echo.
    SendLatency = 1,
    /// Half the round trip of a write and its echo, each seen by polling memory.
    WriteLatency,
    /// One read at a time, from post to completion.
    ReadLatency,
    /// Sends in a stream.
    SendRate,
    /// Writes in a stream.
    WriteBandwidth,
    /// Reads in a stream.
    ReadBandwidth,
}

impl Test {
    const ALL: [Self; 6] = [
        Self::SendLatency,
        Self::WriteLatency,
        Self::ReadLatency,
        Self::SendRate,
        Self::WriteBandwidth,
        Self::ReadBandwidth,
    ];
}

/// Where the server on `gid` listens.
fn destination(gid: Gid) -> Destination {
    Destination::service(gid, SERVICE)
}
