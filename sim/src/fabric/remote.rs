//! What another process can do to a named fabric without being one of its nodes.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use ferrib_runtime::Runtime;

use super::control::{Message, Socket, TIMEOUT};
use super::error::{Cause, FabricError};
use super::{Captured, LinkLayer, named_socket, naming};

/// Advice is not worth a longer wait.
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) fn cable_operation(node: &str, plugged: bool) -> String {
    format!("{} the cable of node {node:?}", if plugged { "plug in" } else { "pull" })
}

fn ask(fabric: &str, request: &Message, timeout: Duration) -> Result<(Socket, LinkLayer), Cause> {
    let socket = named_socket::connect(fabric)?;
    match socket.ask(&Runtime::system(), request, timeout)? {
        (Message::Done(layer), _) => Ok((socket, layer)),
        _ => Err(Cause::Garbled),
    }
}

/// Pulls or plugs in a node's cable on the running fabric called `fabric`.
pub fn set_cable(fabric: &str, node: &str, plugged: bool) -> Result<(), FabricError> {
    let operation = cable_operation(node, plugged);
    FabricError::during(format_args!("{operation} on fabric {fabric:?}"), || {
        naming::check(node)?;
        ask(fabric, &Message::Cable { node: node.to_owned(), plugged }, TIMEOUT).map(drop)
    })
}

/// What keeps the port of a node of this `layer` from being active, if its fabric can tell.
pub fn obstacle(fabric: &str, node: &str, layer: LinkLayer) -> Option<String> {
    let cause = match ask(fabric, &Message::Diagnose(node.to_owned()), DIAGNOSIS_TIMEOUT) {
        Ok((_, carried)) if carried == layer => return None,
        Ok((_, carried)) => Cause::OtherLayer { fabric: carried, node: layer },
        Err(cause @ (Cause::Refused(_) | Cause::Silent)) => return Some(cause.to_string()),
        Err(Cause::System(_)) => return None,
        Err(cause) => cause,
    };
    Some(format!("its link is down, since {cause}"))
}

/// A copy of a running fabric's traffic. Its descriptor is readable when a packet has come.
#[derive(Debug)]
pub struct Tap {
    socket: Socket,
    layer: LinkLayer,
    skipped: u64,
    ended: bool,
}

impl Tap {
    /// Starts listening to the fabric called `fabric`.
    pub fn open(fabric: &str) -> Result<Self, FabricError> {
        FabricError::during(format_args!("listen to fabric {fabric:?}"), || {
            let (socket, layer) = ask(fabric, &Message::Listen, TIMEOUT)?;
            Ok(Self { socket, layer, skipped: 0, ended: false })
        })
    }

    /// What the fabric carries.
    pub fn layer(&self) -> LinkLayer {
        self.layer
    }

    /// The next packet, if one has come. Fails if the fabric has gone and may have had more.
    pub fn receive(&mut self) -> Result<Option<Captured>, FabricError> {
        FabricError::during("listen to the fabric", || match self.socket.receive() {
            Ok(Some((Message::Packet { time, skipped, bytes }, _))) => {
                self.skipped += u64::from(skipped);
                Ok(Some(Captured::new(time, bytes)))
            }
            Ok(Some((Message::End { skipped }, _))) => {
                self.skipped += u64::from(skipped);
                self.ended = true;
                Ok(None)
            }
            Ok(Some(_)) => Err(Cause::Garbled),
            Ok(None) => Ok(None),
            Err(Cause::Closed) if self.ended => Ok(None),
            Err(Cause::Closed) => Err(Cause::Unfinished),
            Err(cause) => Err(cause),
        })
    }

    /// Whether the fabric has stopped and its last packet has been received.
    pub fn has_ended(&self) -> bool {
        self.ended
    }

    /// How many packets were left out so far because this listener fell behind.
    pub fn skipped(&self) -> u64 {
        self.skipped
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
