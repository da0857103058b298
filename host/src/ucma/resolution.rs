//! The way to a peer: finding it, and telling the program.
//!
//! The CM finds the peer's port and the path there in one go, so the second step only reports.

use std::net::IpAddr;

use ferrib_cm::internal::Route;
use ferrib_cm::{Cause, Destination, Error};
use ferrib_verbs::{ErrorKind, LinkLayer};
use ferrib_wire::internal::padded;
use ferrib_wire::mad::Record;
use ferrib_wire::mad::sa::PathRecord;
use ferrib_wire::{Gid, PKey};
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use super::abi::{AddressResponse, Event, PRIMARY_PATH, PathData, RouteResponse, UserPath, event};
use super::address::Address;
use super::binding::GIVE_ADDRESS;
use super::ids::{Id, Ids, State};
use crate::Result;
use crate::call::errno;

impl Id {
    pub fn pkey(&self) -> PKey {
        match (self.route, self.source) {
            (Some(route), _) => route.path.pkey(),
            (None, Address::Ib(address)) if address.pkey().partition() != 0 => address.pkey(),
            (None, _) => PKey::DEFAULT,
        }
    }
}

impl Ids {
    pub fn resolve_address(&mut self, handle: u32, source: Address, to: Address) -> Result<()> {
        self.channels[self[handle].channel].check_room()?;
        if self[handle].state != State::Bound {
            self.bind(handle, if let Address::None = source { to.wildcard() } else { source })?;
        }
        if self[handle].source.family() != to.family() {
            return Err(Errno::INVAL);
        }
        self[handle].destination = to;
        self[handle].state = State::Resolving;
        if let Err(error) = self.find_peer(handle) {
            self.fail_resolution(handle, error);
        }
        Ok(())
    }

    fn find_peer(&mut self, handle: u32) -> Result<()> {
        let Id { source, destination: to, space, .. } = self[handle];
        let mut from = source.ip();
        let (destination, service) = match to {
            Address::None => return Err(Errno::INVAL),
            Address::Ib(address) => {
                let own = self.port.gid(0).map_err(errno)?;
                let gid = if to.is_wildcard() { own } else { Gid(address.gid) };
                let destination = Destination::service(gid, address.service());
                (destination.pkey(self[handle].pkey()), address.service())
            }
            Address::Ip(mut address) => {
                let own = self.own_address(address.ip().to_canonical());
                let own = if source.is_wildcard() { own } else { Some(source.host()) };
                if to.is_wildcard() || address.ip().is_multicast() {
                    let own = own.ok_or(Errno::NODEV).inspect_err(|_| {
                        tracing::warn!("a program cannot reach {}; {GIVE_ADDRESS}", address.ip());
                    })?;
                    if address.ip().is_multicast() {
                        self.finish_resolution(handle, Some(own));
                        return Ok(());
                    }
                    address.set_ip(own);
                }
                if let Some(from) = from.as_mut().filter(|from| from.ip().is_loopback()) {
                    from.set_ip(source.wildcard().host());
                }
                (address.into(), space.service_id(address.port()))
            }
        };
        let conn = self.cm.resolve(destination, service, from).map_err(|it| unresolved(&it))?;
        self.by_conn.insert(conn, handle);
        self[handle].conn = Some(conn);
        Ok(())
    }

    pub fn fail_resolution(&mut self, handle: u32, error: Errno) {
        self.close_connection(handle);
        self[handle].state = State::Bound;
        self.report(handle, Event::failure(event::ADDR_ERROR, error));
    }

    pub fn on_routed(&mut self, handle: u32, route: Route, own: Option<IpAddr>) {
        match self[handle].state {
            State::Resolving => {
                self[handle].route = Some(route);
                self.finish_resolution(handle, own);
            }
            State::RouteResolved => {
                self[handle].route = Some(route);
                self.report(handle, Event::new(event::ROUTE_RESOLVED, 0));
            }
            _ => {}
        }
    }

    fn finish_resolution(&mut self, handle: u32, own: Option<IpAddr>) {
        let id = &mut self[handle];
        match (&mut id.source, own, id.route) {
            (Address::Ip(source), Some(IpAddr::V4(own)), _) if source.is_ipv6() => {
                source.set_ip(own.to_ipv6_mapped().into());
            }
            (Address::Ip(source), Some(own), _) => source.set_ip(own),
            (Address::Ib(source), _, Some(route)) => source.gid = route.path.sgid().0,
            _ => {}
        }
        id.has_device = true;
        id.state = State::AddressResolved;
        self.report(handle, Event::new(event::ADDR_RESOLVED, 0));
    }

    pub fn resolve_route(&mut self, handle: u32, timeout_ms: u32) -> Result<()> {
        self.channels[self[handle].channel].check_room()?;
        let is_ethernet = self.port.link_layer() == LinkLayer::Ethernet;
        let id = &mut self[handle];
        id.expect(State::AddressResolved)?;
        if timeout_ms == 0 {
            return Err(Errno::INVAL);
        }
        let Some(route) = &mut id.route else {
            self.report(handle, Event::failure(event::ROUTE_ERROR, Errno::INVAL));
            return Ok(());
        };
        if is_ethernet && let Some(class) = id.type_of_service {
            route.path.set_traffic_class(class);
            route.address.global.iter_mut().for_each(|global| global.traffic_class = class);
        }
        id.state = State::RouteResolved;
        self.report(handle, Event::new(event::ROUTE_RESOLVED, 0));
        Ok(())
    }

    /// Takes the primary one of the program's own `paths`.
    pub fn set_path(&mut self, handle: u32, paths: &[u8]) -> Result<()> {
        let records = paths.chunks(size_of::<PathData>()).map(PathData::read_from_bytes);
        let records = records.collect::<Result<Vec<_>, _>>().or(Err(Errno::INVAL))?;
        let path = records.iter().find(|path| path.flags == PRIMARY_PATH).ok_or(Errno::INVAL)?;
        let id = &self[handle];
        id.expect(State::AddressResolved)?;
        let conn = id.conn.filter(|_| self.port.link_layer() == LinkLayer::InfiniBand);
        let path = PathRecord::from_prefix(&path.record);
        self.cm.use_path(conn.ok_or(Errno::INVAL)?, path).or(Err(Errno::INVAL))?;
        self[handle].state = State::RouteResolved;
        Ok(())
    }

    /// The ID's path, and whether the program has resolved it. If not, only its ends count.
    fn path(&self, handle: u32) -> Result<(PathRecord, bool)> {
        let id = &self[handle];
        match id.route {
            Some(route) => Ok((route.path, id.state != State::AddressResolved)),
            None if !id.has_device => Ok((PathRecord::new(), false)),
            None => {
                let path = PathRecord::new().with_pkey(id.pkey());
                let path = match self.port.link_layer() {
                    LinkLayer::InfiniBand => path.with_sgid(self.port.gid(0).map_err(errno)?),
                    LinkLayer::Ethernet => path
                        .with_sgid(id.source.host().into())
                        .with_dgid(id.destination.host().into()),
                };
                Ok((path, false))
            }
        }
    }

    pub fn query_route(&self, handle: u32) -> Result<RouteResponse> {
        let id = &self[handle];
        let (path, is_resolved) = self.path(handle)?;
        let device = self.describe(handle, id.source, id.destination);
        Ok(RouteResponse {
            node_guid: device.node_guid,
            paths: [UserPath::of(&path), UserPath::default()],
            source: padded(&device.source),
            destination: padded(&device.destination),
            num_paths: is_resolved.into(),
            port_num: device.port_num,
            ..RouteResponse::default()
        })
    }

    pub fn query_address(&self, handle: u32) -> AddressResponse {
        self.describe(handle, self[handle].source, self[handle].destination)
    }

    /// The addresses as InfiniBand has them.
    pub fn query_gids(&self, handle: u32) -> Result<AddressResponse> {
        let id = &self[handle];
        let (path, _) = self.path(handle)?;
        let convert = |address: Address, gid| match address {
            Address::Ib(_) => address,
            _ => Address::ib(gid, path.pkey(), id.space.service_id(address.port())),
        };
        let source = convert(id.source, path.sgid());
        Ok(self.describe(handle, source, convert(id.destination, path.dgid())))
    }

    /// The count of paths, and as many as there is `room` for.
    pub fn query_paths(&self, handle: u32, room: usize) -> Result<Vec<u8>> {
        let (path, is_resolved) = self.path(handle)?;
        let mut response = [u32::from(is_resolved), 0].as_bytes().to_vec();
        if is_resolved && room >= response.len() + size_of::<PathData>() {
            let data = PathData { flags: PRIMARY_PATH, reserved: 0, record: path.emit() };
            response.extend(data.as_bytes());
        }
        Ok(response)
    }

    fn describe(&self, handle: u32, source: Address, destination: Address) -> AddressResponse {
        let [source, destination] = [source.emit(), destination.emit()];
        let mut response = AddressResponse {
            source_size: source.len() as u16,
            destination_size: destination.len() as u16,
            source: padded(&source),
            destination: padded(&destination),
            ..AddressResponse::default()
        };
        if self[handle].has_device {
            response.node_guid = self.port.device().attributes().node_guid.get().to_be_bytes();
            response.port_num = self.port.number();
            response.pkey = self[handle].pkey().get().to_be_bytes();
        }
        response
    }
}

/// The status of an `ADDR_ERROR`. A number is all that the program gets, so the text is logged.
pub fn unresolved(error: &Error) -> Errno {
    tracing::warn!("{error}");
    match error.cause() {
        Cause::Unresolved { .. } => Errno::TIMEDOUT,
        Cause::Verbs(error) if error.kind() == ErrorKind::TimedOut => Errno::TIMEDOUT,
        Cause::Mad(ferrib_mad::Error::NoPath { .. }) => Errno::HOSTUNREACH,
        Cause::Limit { .. } => Errno::NOMEM,
        _ => Errno::NETUNREACH,
    }
}

impl UserPath {
    fn of(path: &PathRecord) -> Self {
        Self {
            dgid: path.dgid().0,
            sgid: path.sgid().0,
            dlid: path.dlid().get().to_be_bytes(),
            slid: path.slid().get().to_be_bytes(),
            raw_traffic: path.raw_traffic().into(),
            flow_label: path.flow_label().to_be_bytes(),
            reversible: path.reversible().into(),
            mtu: path.mtu().map_or(0, |mtu| mtu.code().into()),
            pkey: path.pkey().get().to_be_bytes(),
            hop_limit: path.hop_limit(),
            traffic_class: path.traffic_class(),
            numb_path: path.path_count(),
            sl: path.sl(),
            mtu_selector: path.mtu_selector().get(),
            rate_selector: path.rate_selector().get(),
            rate: path.rate().get(),
            packet_life_time_selector: path.packet_life_selector().get(),
            packet_life_time: path.packet_life().get(),
            preference: path.preference(),
        }
    }
}
