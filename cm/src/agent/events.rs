//! Carries out what the state machine asks for, and what a finished route allows.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Instant;

use ferrib_mad::Address;
use ferrib_wire::QKey;
use ferrib_wire::cm::RejectReason;
use ferrib_wire::internal::cm::{CommId, IpHeader, Reply, Request, SidrRequest, SidrStatus};

use super::core::{Core, EPHEMERAL_PORTS};
use super::routing::Route;
use super::slot::Slot;
use crate::Peer;
use crate::error::{Cause, Rejection, private_data};
use crate::machine::{Admission, End, Event, Output, Terms};
use crate::progress::Progress;

impl Core {
    pub(super) fn flush(&mut self, now: Instant) {
        while let Some(output) = self.machine.next_output() {
            match output {
                Output::Send(to, mad) => {
                    // This is as good as lost on the way, which the protocol makes up for.
                    if let Err(error) = self.mad.send(&to, mad) {
                        tracing::debug!("{error}");
                    }
                }
                Output::Event(id, event) => {
                    if let Err(cause) = self.apply(now, id, event) {
                        self.fail(now, id, cause);
                    }
                }
            }
        }
    }

    fn apply(&mut self, now: Instant, id: CommId, event: Event<Address>) -> Result<(), Cause> {
        match event {
            Event::Requested(request, from) => self.requested(now, id, request, &from),
            Event::Replied(reply, terms) => self.replied(id, &reply, terms)?,
            Event::Established => self.slots.get(&id).map_or(Ok(()), Slot::complete)?,
            Event::Ended(end) => self.ended(id, end),
            Event::Closed => self.slots.get(&id).iter().for_each(|slot| slot.progress.close()),
            Event::Released if self.slots.get(&id).is_some_and(Slot::is_routing) => {}
            Event::Released => self.release(id),
        }
        Ok(())
    }

    /// Notes a request, which reaches its listener once there is a route back.
    fn requested(&mut self, now: Instant, id: CommId, request: Request, from: &Address) {
        let data = request.private_data();
        let admission = self.backlogs.get(&request.service_id()).map(|it| it.admission);
        let (address, data) = match (admission, IpHeader::parse(&data)) {
            (Some(Admission::Ip(_)), Ok((header, rest))) => (Some(header.source()), rest),
            _ => (None, &data[..]),
        };
        let (gid, guid) = (request.primary().local_gid(), request.ca_guid());
        let peer = Peer { gid, guid, qpn: request.qpn(), pkey: request.pkey(), address };
        let mut slot = Slot::new(Progress::new(format!("cannot accept the request of {peer}")));
        (slot.outcome.peer, slot.outcome.private_data) = (peer, data.into());
        slot.request = Some(Box::new(request));
        self.slots.insert(id, slot);
        if let Err(cause) = self.find_route_back(now, id, &request, from) {
            self.unroutable(now, id, cause);
        }
    }

    pub(super) fn routed(&mut self, now: Instant, id: CommId, route: Route) -> Result<(), Cause> {
        let slot = self.slots.get_mut(&id).ok_or(Cause::Closed)?;
        let Some(request) = &slot.request else { return self.launch(now, id, route) };
        match self.backlogs.get_mut(&request.service_id()) {
            Some(backlog) => {
                slot.route = Some(route);
                backlog.waiting.insert(id);
                backlog.signal.raise();
            }
            None => self.reject(now, id, RejectReason::INVALID_SERVICE_ID, [0; 148]),
        }
        Ok(())
    }

    pub(super) fn unroutable(&mut self, now: Instant, id: CommId, cause: Cause) {
        match self.slots.get(&id) {
            Some(Slot { request: Some(_), progress, .. }) => {
                tracing::info!("{}", progress.error(cause));
                self.reject(now, id, RejectReason::INVALID_GID, [0; 148]);
            }
            _ => self.fail(now, id, cause),
        }
    }

    /// Sends the first message of a plan.
    fn launch(&mut self, now: Instant, id: CommId, route: Route) -> Result<(), Cause> {
        let slot = self.slots.get_mut(&id).ok_or(Cause::Closed)?;
        let search = slot.search.as_mut().ok_or(Cause::Closed)?;
        let (plan, path) = (&search.plan, route.path);
        let to = Address::from(&path).with_queue_pair(search.cm_qpn, QKey::GSI);
        let address = plan.destination.socket_address();
        let header = address.and_then(|address| ip_header(id, search.source, address.ip()));
        let header = header.map(|header| header.emit().to_vec()).unwrap_or_default();
        match plan.offer {
            Some(offer) => {
                let data = private_data("REQ", &header, &plan.private_data)?;
                self.machine.connect(now, id, (to, &path), offer, data);
            }
            None => {
                let mut request = SidrRequest::new().with_request_id(id).with_pkey(path.pkey());
                request.set_private_data(private_data("SIDR_REQ", &header, &plan.private_data)?);
                request.set_service_id(path.service_id());
                self.machine.locate(now, to, request, &plan.options);
            }
        }
        slot.outcome.peer =
            Peer { gid: path.dgid(), pkey: path.pkey(), address, ..Peer::default() };
        search.transaction_id = self.machine.transaction_id(id);
        slot.route = Some(route);
        Ok(())
    }

    fn replied(&mut self, id: CommId, reply: &Reply, terms: Terms) -> Result<(), Cause> {
        let slot = self.slots.get_mut(&id).ok_or(Cause::Closed)?;
        (slot.outcome.peer.guid, slot.outcome.peer.qpn) = (reply.ca_guid(), reply.qpn());
        slot.outcome.private_data = reply.private_data().into();
        slot.search = None;
        slot.connect(terms)?;
        slot.complete()?;
        self.machine.confirm(id);
        Ok(())
    }

    fn ended(&mut self, id: CommId, end: End) {
        self.neighbours.remove(&id);
        let Some(slot) = self.slots.get_mut(&id) else { return };
        let service = slot.request.take().map(|request| request.service_id());
        if let Some(backlog) = service.and_then(|service| self.backlogs.get_mut(&service)) {
            backlog.waiting.remove(&id);
        }
        let cause = match &end {
            End::Local => Cause::Closed,
            End::Disconnected => Cause::Disconnected,
            End::Rejected(reject) => Cause::Rejected(Rejection::new(reject)),
            &End::Unanswered { message, sent, waited } => {
                let path = slot.route.as_ref().map(|route| route.path).unwrap_or_default();
                Cause::Unanswered { message, peer: Address::from(&path), sent, waited }
            }
            End::Undecided => Cause::Expired,
            End::Stale => Cause::Stale,
            End::Located(reply) if reply.status() == SidrStatus::OK => {
                slot.locate(reply);
                Cause::Closed
            }
            End::Located(reply) => Cause::NotOffered { status: reply.status().get() },
        };
        if let Some((cause, slot)) =
            self.try_elsewhere(id, &end, cause).zip(self.slots.get_mut(&id))
        {
            slot.end(cause);
        }
    }
}

/// The source port only tells connections apart. A port with no address of that family sends zeros.
fn ip_header(id: CommId, source: Option<IpAddr>, destination: IpAddr) -> Option<IpHeader> {
    let port = EPHEMERAL_PORTS.start + (id.0 as usize % EPHEMERAL_PORTS.len()) as u16;
    let nobody: [IpAddr; 2] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    let mut sources = source.into_iter().chain(nobody);
    sources.find_map(|source| IpHeader::new(SocketAddr::new(source, port), destination))
}
