//! What the owner of an adapter and its clients, which are other processes, have between them.
//!
//! A client connects to the owner's stream socket. It gets a greeting, and with that two packet
//! sockets: one for its requests and their replies, and one for notices. When the owner has
//! destroyed all that the client made, it says so on the stream. So a stream that ends in silence
//! means that the owner has died, and that a card may still be running.
//!
//! Each layer of the stack has a [`Topic`], and declares its own messages.
//!
//! | Module | Job |
//! |---|---|
//! | `codec` | Values as bytes |
//! | [`descriptors`] | Bytes on a Unix socket, with descriptors beside them |
//! | `packet`, `peer` | Packets, and who has connected |
//! | `connection` | The client's end |
//! | `endpoint` | The owner's end |
//! | [`verbs`] | The messages of the raw verbs |
//! | [`doorbells`] | Doorbells, for an adapter that has no registers to map |

mod codec;
mod connection;
pub mod descriptors;
pub mod doorbells;
mod endpoint;
mod packet;
mod peer;
pub mod verbs;

pub use codec::{Codec, decode, encode};
pub use connection::Connection;
pub(crate) use connection::Parting;
pub use endpoint::{Endpoint, Notifier, Request, reply};
pub use peer::peer_credentials;

use crate::{Error, ErrorKind};

/// The owner's first line, unless it sends one that says why it cannot serve. Every release must
/// start so. Raise the last number when any message or shared structure changes.
pub const GREETING: &str = concat!("ferrib ", env!("CARGO_PKG_VERSION"), " protocol 6");

/// A client's last request, by which the owner knows that its process lives on.
const GOODBYE: &[u8] = b"goodbye";

/// The layer that a message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    /// The raw verbs.
    Verbs,
    /// A port's addresses.
    Port,
    /// Management datagrams.
    Mad,
    /// The connection manager.
    Cm,
    /// The owner itself.
    Owner,
}
crate::codec!(
    enum Topic {
        Verbs,
        Port,
        Mad,
        Cm,
        Owner,
    }
);

/// A request or a notice of some layer.
pub trait Message: Codec {
    /// That layer.
    const TOPIC: Topic;
}

/// A notice, as it has come.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    topic: Topic,
    port: u8,
    body: Vec<u8>,
}
crate::codec!(struct Notice { topic, port, body });

impl Notice {
    /// What it says, if it is an `M` about `port`. Port 0 is the device.
    pub fn read<M: Message>(&self, port: u8) -> Option<M> {
        (self.topic == M::TOPIC && self.port == port).then(|| decode(&self.body))?
    }
}

/// Refuses a client that has `count` of something and wants one more than `limit`.
pub fn check_limit(count: usize, limit: usize, what: &str) -> Result<(), Error> {
    if count < limit {
        return Ok(());
    }
    let text = format_args!("a client of a held adapter can have {limit} {what}; release some");
    Err(Error::new(ErrorKind::Exhausted, text))
}
