//! From the fabric to the host.
//!
//! The UD queue pair and every connection complete on one CQ, sends and receives alike. A receive
//! buffer returns to its pool when its completion is dropped, and `Queues::refill` posts it again.
//!
//! `Running::move_packets` calls `poll_completions`, then `refill`, and last `Host::flush`, since a
//! host may hold packets back to coalesce them. The hosts are in `tun` and `packets`.

use std::time::Instant;

use ferrib_verbs::{Completion, WorkError};

use super::{BATCH, Running};
use crate::address;
use crate::dhcp::Reply;
use crate::ip::Addresses;
use crate::resolution::Message;

impl Running {
    /// Handles a batch of completions. Returns whether there were any.
    pub(super) fn poll_completions(&mut self, now: Instant) -> bool {
        for count in 0..BATCH {
            let Some(completion) = self.queues.cq.poll() else { return count > 0 };
            if !completion.is_receive() {
                self.queues.complete_send(&completion);
            }
            match completion.status() {
                Ok(()) if completion.is_receive() => self.receive(&completion, now),
                Ok(()) => {}
                Err(error) => self.recover(&completion, error),
            }
        }
        true
    }

    /// Gives ARP and neighbour discovery to the link, our DHCP replies to the client, and any other
    /// IP packet to the host.
    fn receive(&mut self, completion: &Completion, now: Instant) {
        let Some(link) = &mut self.link else { return };
        // Only a datagram names its sender.
        let sender = completion.sender();
        if sender.as_ref().is_some_and(|sender| link.is_own_multicast(sender)) {
            return;
        }
        let counters = &self.shared.counters;
        // The bytes start at the IPoIB header: verbs has taken off a datagram's room for a GRH.
        let Some((ether_type, packet)) = address::split_header(completion.bytes()) else {
            return counters.count_receive_error();
        };
        if let Some(message) = Message::parse(ether_type, packet) {
            let claim = link.receive_resolution(message, sender.as_ref(), now);
            if let (Some(client), Some(claim)) = (&mut self.dhcp, claim) {
                client.note_claim(&claim, now);
            }
            return;
        }
        // The IPoIB header must agree with the IP version of the packet.
        if Addresses::of(packet).map(Addresses::ether_type) != Some(ether_type) {
            return counters.count_receive_error();
        }
        if let Some(client) = &mut self.dhcp
            && Reply::parse(packet).is_some_and(|reply| client.receive(&reply, now))
        {
            return;
        }
        let had_room = self.host.deliver(packet);
        if had_room { counters.count_received() } else { counters.count_receive_error() }
    }

    /// A failed send stops a datagram QP until it is resumed, and any failure ends a connection.
    fn recover(&mut self, completion: &Completion, error: WorkError) {
        self.link.iter_mut().for_each(|link| link.close_connection(completion.qp()));
        if error == WorkError::Flushed {
            return;
        }
        tracing::debug!(
            "IPoIB: a {} on QP {} failed: {error}",
            completion.operation(),
            completion.qp()
        );
        let control = self.membership.as_ref().map(|membership| membership.ud_qp.control());
        let ud_qp = control.filter(|qp| qp.number() == completion.qp());
        let Some(ud_qp) = ud_qp else { return };
        let resumed = !completion.is_receive() && ud_qp.resume().is_ok();
        if !resumed {
            // The next step makes a new QP.
            self.drop_membership();
            self.port_changed = true;
        }
    }
}
