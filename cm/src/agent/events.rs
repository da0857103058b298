//! Carries out what the state machine asks for, and what a finished route allows.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Instant;

use ferrib_mad::Address;
use ferrib_mad::internal::AddressExt;
use ferrib_wire::QKey;
use ferrib_wire::cm::RejectReason;
use ferrib_wire::internal::cm::{CommId, IpHeader, Reply, Request, SidrRequest, SidrStatus};

use super::context::ConnContext;
use super::external::Notice;
use super::routing::Route;
use super::state::{CmState, EPHEMERAL_PORTS};
use crate::error::{Cause, Rejection, private_data};
use crate::machine::{End, Event, Output, QpParams};

impl CmState {
    pub(super) fn flush(&mut self, now: Instant) {
        while let Some(output) = self.machine.next_output() {
            match output {
                Output::Send(to, mad) => {
                    // A failure counts as a loss on the way, which resending makes up for.
                    if let Err(error) = self.mad.send(&to, mad) {
                        tracing::debug!("{error}");
                    }
                }
                Output::Lookup(origin, request) => self.pass_on_lookup(origin, request),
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
            Event::Replied(reply, qp_params) => self.replied(id, &reply, qp_params)?,
            Event::Established => match self.conns.get(&id) {
                Some(conn) if !conn.notify(id, || Notice::Established) => conn.complete()?,
                _ => {}
            },
            Event::Ended(end) => self.ended(id, end),
            Event::Closed => self.conns.get(&id).iter().for_each(|conn| {
                conn.progress.close();
                conn.notify(id, || Notice::Closed);
            }),
            Event::Released if self.conns.get(&id).is_some_and(ConnContext::is_routing) => {}
            Event::Released => self.release(id),
        }
        Ok(())
    }

    /// Notes a request, which reaches its listener once there is a route back.
    fn requested(&mut self, now: Instant, id: CommId, request: Request, from: &Address) {
        let admission = self.backlogs.get(&request.service_id()).map(|it| it.admission);
        self.conns.insert(id, ConnContext::requested(request, admission));
        if let Err(cause) = self.find_route_back(now, id, &request, from) {
            self.unroutable(now, id, cause);
        }
    }

    pub(super) fn routed(&mut self, now: Instant, id: CommId, route: Route) -> Result<(), Cause> {
        let conn = self.conns.get_mut(&id).ok_or(Cause::Closed)?;
        if let Some(resolution) = conn.resolution.as_ref().filter(|it| it.is_held) {
            conn.notify(id, || Notice::Routed(route, resolution.source));
            conn.route = Some(route);
            return Ok(());
        }
        let Some(request) = &conn.request else { return self.send_request(now, id, route) };
        if self.observed.contains_key(&request.service_id()) {
            return self.pass_on_request(id, route);
        }
        match self.backlogs.get_mut(&request.service_id()) {
            Some(backlog) => {
                conn.route = Some(route);
                backlog.waiting.insert(id);
                backlog.signal.raise();
            }
            None => self.reject(now, id, RejectReason::INVALID_SERVICE_ID, [0; 148]),
        }
        Ok(())
    }

    pub(super) fn unroutable(&mut self, now: Instant, id: CommId, cause: Cause) {
        match self.conns.get(&id) {
            Some(ConnContext { request: Some(_), progress, .. }) => {
                tracing::info!("{}", progress.error(cause));
                self.reject(now, id, RejectReason::INVALID_GID, [0; 148]);
            }
            _ => self.fail(now, id, cause),
        }
    }

    /// Sends the REQ or the SIDR_REQ.
    pub(super) fn send_request(
        &mut self,
        now: Instant,
        id: CommId,
        route: Route,
    ) -> Result<(), Cause> {
        let conn = self.conns.get_mut(&id).ok_or(Cause::Closed)?;
        let resolution = conn.resolution.as_mut().ok_or(Cause::Closed)?;
        let params = &resolution.params;
        let path = route.path;
        let to = Address::from(&path).with_queue_pair(resolution.cm_qpn, QKey::GSI);
        let address = params.destination.socket_address();
        let port = params.source.map_or_else(|| source_port(id), |source| source.port());
        let header = address.and_then(|address| ip_header(resolution.source, port, address.ip()));
        let header = header.map(|header| header.emit().to_vec()).unwrap_or_default();
        match params.offer {
            Some(offer) => {
                let data = private_data("REQ", &header, &params.private_data)?;
                self.machine.connect(now, id, (to, &path), offer, data);
            }
            None => {
                let mut request = SidrRequest::new().with_request_id(id).with_pkey(path.pkey());
                request.set_private_data(private_data("SIDR_REQ", &header, &params.private_data)?);
                request.set_service_id(path.service_id());
                self.machine.locate(now, to, request, &params.options);
            }
        }
        resolution.transaction_id = self.machine.transaction_id(id);
        conn.take_route(route, address);
        Ok(())
    }

    fn replied(&mut self, id: CommId, reply: &Reply, qp_params: QpParams) -> Result<(), Cause> {
        let conn = self.conns.get_mut(&id).ok_or(Cause::Closed)?;
        conn.take_reply(reply);
        let route = conn.route.ok_or(Cause::Closed)?;
        if conn.notify(id, || Notice::Replied(Box::new(*reply), route, qp_params)) {
            return Ok(());
        }
        conn.connect(qp_params)?;
        conn.complete()?;
        self.machine.confirm(id);
        Ok(())
    }

    fn ended(&mut self, id: CommId, end: End) {
        self.neighbours.remove(&id);
        let Some(conn) = self.conns.get_mut(&id) else { return };
        let service = conn.request.take().map(|request| request.service_id());
        if let Some(backlog) = service.and_then(|service| self.backlogs.get_mut(&service)) {
            backlog.waiting.remove(&id);
        }
        let cause = match &end {
            End::Local => Cause::Closed,
            End::Disconnected => Cause::Disconnected,
            End::Rejected(reject) => Cause::Rejected(Rejection::new(reject)),
            &End::Unanswered { message, sent, waited } => {
                let path = conn.route.as_ref().map(|route| route.path).unwrap_or_default();
                Cause::Unanswered { message, peer: Address::from(&path), sent, waited }
            }
            End::Undecided => Cause::Expired,
            End::Stale => Cause::Stale,
            End::Located(reply) if reply.status() == SidrStatus::OK => {
                conn.locate(reply);
                Cause::Closed
            }
            End::Located(reply) => Cause::NotOffered { status: reply.status().get() },
        };
        let Some(cause) = self.try_elsewhere(id, &end, cause) else { return };
        if let Some(conn) = self.conns.get_mut(&id) {
            if let (End::Located(reply), Some(route)) = (end, conn.route) {
                conn.notify(id, || Notice::Located(reply, route));
            }
            conn.end(id, cause);
        }
    }
}

/// It only tells connections apart.
fn source_port(id: CommId) -> u16 {
    EPHEMERAL_PORTS.start + (id.0 as usize % EPHEMERAL_PORTS.len()) as u16
}

/// A port with no address of that family sends zeros.
fn ip_header(source: Option<IpAddr>, port: u16, destination: IpAddr) -> Option<IpHeader> {
    let nobody: [IpAddr; 2] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    let mut sources = source.into_iter().chain(nobody);
    sources.find_map(|source| IpHeader::new(SocketAddr::new(source, port), destination))
}
