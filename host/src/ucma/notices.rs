//! What peers do to an ID, as the CM tells it and as the program hears it.

use std::net::SocketAddr;

use ferrib_cm::internal::{Lookup, Notice, QpParams, Route};
use ferrib_cm::{Cause, Error, RejectReason};
use ferrib_wire::internal::cm::{
    CommId, IpHeader, Reply, Request, SidrReply, SidrStatus, Transport,
};
use ferrib_wire::{Gid, ServiceId};
use rustix::io::Errno;

use super::abi::{ConnParam, Event, event, qp_type};
use super::address::Address;
use super::channel;
use super::ids::{Id, Ids, State};
use super::resolution::unresolved;
use crate::uverbs::abi::AhAttributes;

impl Ids {
    pub fn on_notice(&mut self, conn: CommId, notice: Notice) {
        match (notice, self.by_conn.get(&conn).copied()) {
            (Notice::Requested(request, route, qp_params), _) => {
                if let Err(reason) = self.on_request(conn, &request, route, qp_params) {
                    _ = self.cm.reject(conn, reason, &[]);
                }
            }
            (Notice::LookedUp(lookup), _) => self.on_lookup(lookup),
            (_, None) => {}
            (Notice::Routed(route, own), Some(handle)) => self.on_routed(handle, route, own),
            (Notice::Replied(reply, route, qp_params), Some(handle)) => {
                self.on_reply(handle, &reply, route, qp_params);
            }
            (Notice::Located(reply, route), Some(handle)) => self.on_located(handle, &reply, route),
            (Notice::Established, Some(handle)) => {
                let event = Event::new(event::ESTABLISHED, 0);
                self.advance(handle, State::Accepted, State::Established, event);
            }
            (Notice::Ended(error), Some(handle)) => self.on_end(handle, &error),
            (Notice::Closed, Some(handle)) => {
                let event = Event::new(event::DISCONNECTED, 0);
                self.advance(handle, State::Disconnecting, State::Disconnected, event);
            }
            (Notice::Released, Some(handle)) => {
                self.by_conn.remove(&conn);
                self[handle].conn = None;
                let event = Event::new(event::TIMEWAIT_EXIT, 0);
                self.advance(handle, State::Disconnected, State::Ended, event);
            }
        }
    }

    /// Reports `event`, unless the program has moved the ID on while the notice was queued.
    fn advance(&mut self, handle: u32, from: State, to: State, event: Event) {
        if self[handle].state == from {
            self[handle].state = to;
            self.report(handle, event);
        }
    }

    fn on_request(
        &mut self,
        conn: CommId,
        request: &Request,
        route: Route,
        qp_params: QpParams,
    ) -> Result<(), RejectReason> {
        let kind = if request.transport() == Transport::UC { qp_type::UC } else { qp_type::RC };
        let data = request.private_data();
        let (listener, mut id, data) = self.admit(request.service_id(), kind, &data)?;
        if let Address::Ib(_) = id.source {
            let end = |gid| Address::ib(gid, request.pkey(), request.service_id());
            id.source = end(route.path.sgid());
            id.destination = end(route.path.dgid());
        }
        let param = ConnParam {
            qp_num: request.qpn().get(),
            srq: request.srq().into(),
            responder_resources: request.initiator_depth(),
            initiator_depth: request.responder_resources(),
            flow_control: request.flow_control().into(),
            retry_count: request.retry_count(),
            rnr_retry_count: request.rnr_retry_count(),
            ..ConnParam::default()
        };
        let path = route.path.with_service_id(request.service_id()).with_reversible(true);
        id.route = Some(Route { path, ..route });
        id.conn = Some(conn);
        id.qp_params = Some(qp_params);
        let handle = self.insert(id).or(Err(RejectReason::NO_RESOURCES))?;
        self.by_conn.insert(conn, handle);
        let event = Event::new(event::CONNECT_REQUEST, 0).with_connection(param, data);
        self.report_request(listener, handle, event);
        Ok(())
    }

    fn on_lookup(&mut self, lookup: Box<Lookup>) {
        if self.lookups.contains(&lookup.identity()) {
            return;
        }
        let data = lookup.request.private_data();
        let admitted = self.admit(lookup.request.service_id(), qp_type::UD, &data);
        let admitted = admitted.and_then(|(listener, id, data)| {
            Ok((listener, self.insert(id).or(Err(RejectReason::NO_RESOURCES))?, data))
        });
        let status = match admitted {
            Ok((listener, handle, data)) => {
                self.lookups.insert(lookup.identity());
                self[handle].lookup = Some(lookup);
                let event = Event::new(event::CONNECT_REQUEST, 0);
                let event = event.with_datagram(0, 0, AhAttributes::default(), data);
                return self.report_request(listener, handle, event);
            }
            Err(RejectReason::INVALID_SERVICE_ID) => SidrStatus::UNSUPPORTED,
            Err(_) => SidrStatus::REJECTED,
        };
        self.cm.answer(*lookup, SidrReply::new().with_status(status));
    }

    /// The listener that takes a request, an ID for it, and the program's part of its `data`.
    fn admit<'a>(
        &self,
        service: ServiceId,
        kind: u8,
        data: &'a [u8],
    ) -> Result<(u32, Id, &'a [u8]), RejectReason> {
        let ip = IpHeader::parse(data).ok();
        let ip = ip.filter(|(header, _)| self.cm.has_address(header.destination().to_canonical()));
        let takes = |id: &Id| match (id.source, ip) {
            (Address::Ip(own), Some((header, _))) if id.source.is_wildcard() => {
                !id.is_family_only() || own.is_ipv4() == header.destination().is_ipv4()
            }
            (Address::Ip(own), Some((header, _))) => {
                own.ip().to_canonical() == header.destination()
            }
            (source, _) => matches!(source, Address::Ib(_)),
        };
        let handle = self.listeners(service).find(|&handle| takes(&self[handle]));
        let handle = handle.ok_or(RejectReason::INVALID_SERVICE_ID)?;
        let listener = &self[handle];
        if ![kind, qp_type::ANY].contains(&listener.qp_type) || listener.backlog == 0 {
            return Err(RejectReason::CONSUMER);
        }
        let (source, destination, data) = match (listener.source, ip) {
            (Address::Ip(own), Some((header, rest))) => {
                let source = SocketAddr::new(header.destination(), own.port());
                (Address::Ip(source), Address::Ip(header.source()), rest)
            }
            (source, _) => (source, Address::ib(Gid::default(), listener.pkey(), service), data),
        };
        let id = Id {
            channel: listener.channel,
            space: listener.space,
            qp_type: kind,
            state: State::Requested,
            source,
            destination,
            has_device: true,
            qkey: listener.qkey,
            ..Id::default()
        };
        Ok((handle, id, data))
    }

    fn report_request(&mut self, listener: u32, handle: u32, event: Event) {
        let Id { uid, channel, .. } = self[listener];
        self[listener].backlog -= 1;
        let record = Event { uid, id: handle, ..event };
        self.channels[channel].push(channel::Event { owner: listener, record });
    }

    fn on_reply(&mut self, handle: u32, reply: &Reply, route: Route, qp_params: QpParams) {
        let param = ConnParam {
            qp_num: reply.qpn().get(),
            srq: reply.srq().into(),
            responder_resources: reply.initiator_depth(),
            initiator_depth: reply.responder_resources(),
            flow_control: reply.flow_control().into(),
            rnr_retry_count: reply.rnr_retry_count(),
            ..ConnParam::default()
        };
        self[handle].route = Some(route);
        self[handle].qp_params = Some(qp_params);
        let event = Event::new(event::CONNECT_RESPONSE, 0);
        let event = event.with_connection(param, &reply.private_data());
        self.advance(handle, State::Connecting, State::Replied, event);
    }

    fn on_located(&mut self, handle: u32, reply: &SidrReply, route: Route) {
        let address = AhAttributes::of(&route.address, self.port.number());
        let event = if reply.status() != SidrStatus::OK {
            Event::new(event::UNREACHABLE, reply.status().get().into())
        } else if *self[handle].qkey.get_or_insert(reply.qkey()) != reply.qkey() {
            Event::failure(event::ADDR_ERROR, Errno::INVAL)
        } else {
            Event::new(event::ESTABLISHED, 0)
        };
        let data = reply.private_data();
        let event = event.with_datagram(reply.qpn().get(), reply.qkey().get(), address, &data);
        self.advance(handle, State::Connecting, State::Ended, event);
    }

    fn on_end(&mut self, handle: u32, error: &Error) {
        let state = self[handle].state;
        let rejected = |reason: RejectReason| Event::new(event::REJECTED, reason.get().into());
        let (to, event) = match (state, error.cause()) {
            (State::Resolving, _) => return self.fail_resolution(handle, unresolved(error)),
            (State::Disconnecting | State::Disconnected | State::Ended, _) => return,
            (_, Cause::Rejected(it)) => {
                let event = rejected(it.reason());
                (State::Ended, event.with_connection(ConnParam::default(), it.private_data()))
            }
            (State::Established, _) | (_, Cause::Disconnected) => {
                (State::Disconnected, Event::new(event::DISCONNECTED, 0))
            }
            (_, Cause::Stale) => (State::Ended, rejected(RejectReason::STALE_CONNECTION)),
            (_, Cause::Unanswered { .. }) => {
                tracing::warn!("{error}");
                let event = Event::failure(event::UNREACHABLE, Errno::TIMEDOUT);
                return self.advance(handle, state, State::Ended, event);
            }
            _ => (State::Ended, Event::failure(event::CONNECT_ERROR, Errno::IO)),
        };
        tracing::info!("{error}");
        self.advance(handle, state, to, event);
    }
}
