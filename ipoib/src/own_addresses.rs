//! An interface with no IP stack above it, which answers for the addresses in a port's name.

use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use ferrib_verbs::internal::{OwnAddresses, services};
use ferrib_verbs::{Error, ErrorKind, IpConfig, Port, Result};

use crate::counters::CountGuard;
use crate::host::{Host, HostPacket};
use crate::{Interface, Network, Packets, Status};

/// Starts to answer ARP, neighbour discovery and ping for `networks`, and puts them in ATS.
pub fn answer_for(
    port: &Port,
    config: IpConfig,
    networks: &[(IpAddr, u8)],
    gateways: &[IpAddr],
) -> Result<OwnAddresses> {
    let addresses = Vec::from_iter(networks.iter().map(|(address, _)| address.to_canonical()));
    let start = || {
        let mut builder = Interface::builder(&services::detached(port));
        for &(address, prefix_len) in networks {
            builder = builder.address(Network::new(address, prefix_len)?);
        }
        gateways.iter().fold(builder, |builder, &it| builder.gateway(it)).start_answering()
    };
    let interface = start().map_err(|error| match error {
        crate::Error::Verbs(error) => error,
        error => Error::system(error),
    })?;
    let obstacle = move || match interface.status() {
        Status::Up { .. } if interface.has_tried_ats() => Ok(None),
        Status::Up { .. } => Ok(Some("the subnet administrator has not answered".to_owned())),
        Status::Failed(why) => Err(Error::new(ErrorKind::InvalidInput, why)),
        status => Ok(Some(format!("IPoIB is {status}"))),
    };
    Ok(OwnAddresses { config, addresses, obstacle: Box::new(obstacle) })
}

/// A host that answers ping, and ignores every other packet.
pub(crate) struct PingResponder<H> {
    pub addresses: Vec<IpAddr>,
    /// The two ends of the queue that replies wait in.
    pub replies: Packets,
    pub queue: H,
}

impl<H: Host> Host for PingResponder<H> {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.queue.descriptor()
    }

    fn next_packet(&mut self, buffer: &mut [u8]) -> io::Result<Option<(HostPacket, CountGuard)>> {
        self.queue.next_packet(buffer)
    }

    fn deliver(&mut self, packet: &[u8]) -> bool {
        let reply = ferrib_inet::echo_reply(packet, |to| self.addresses.contains(&to));
        reply.is_none_or(|reply| self.replies.send(&reply).is_ok())
    }

    fn groups(&mut self, _now: Instant) -> Option<Vec<IpAddr>> {
        None
    }
}
