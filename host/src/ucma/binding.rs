//! An ID's own address: binding, listening, and the options that bear on them.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ferrib_cm::internal::EPHEMERAL_PORTS;
use ferrib_wire::ServiceId;
use ferrib_wire::internal::cm::PortSpace;
use rustix::io::Errno;

use super::abi::{qp_type, space};
use super::address::Address;
use super::ids::{Id, Ids, State};
use crate::Result;
use crate::call::errno;

const MAX_BACKLOG: u32 = 1024;

impl Id {
    /// Whether requests of the other IP version pass it by.
    pub fn is_family_only(&self) -> bool {
        self.is_family_only.unwrap_or(matches!(self.source, Address::Ip(SocketAddr::V4(_))))
    }

    /// Sets an option of level `RDMA_OPTION_ID`.
    pub fn set_option(&mut self, name: u32, value: &[u8]) -> Result<()> {
        const TOS: u32 = 0;
        const REUSEADDR: u32 = 1;
        const AFONLY: u32 = 2;
        const ACK_TIMEOUT: u32 = 3;
        let is_on = value != [0; 4];
        match (name, value, self.state) {
            (TOS, &[tos], _) => self.type_of_service = Some(tos),
            (REUSEADDR, [_, _, _, _], state)
                if state == State::Idle || (is_on && state != State::Listening) =>
            {
                self.reuses_address = is_on;
            }
            (AFONLY, [_, _, _, _], State::Idle | State::Bound) => self.is_family_only = Some(is_on),
            (ACK_TIMEOUT, &[timeout], _) if self.qp_type == qp_type::RC => {
                self.ack_timeout = Some(timeout);
            }
            (..=ACK_TIMEOUT, ..) => return Err(Errno::INVAL),
            _ => return Err(Errno::NOSYS),
        }
        Ok(())
    }

    /// The space of its port number. An address of InfiniBand's own may name that.
    fn bound_space(&self) -> Result<PortSpace> {
        let Address::Ib(address) = self.source else { return Ok(self.space) };
        let mask = address.mask() & !0xffff;
        let mut spaces = [space::IB, space::TCP, space::UDP].into_iter();
        let is_named = |it: &PortSpace| (it.service_id(0).0 ^ address.service().0) & mask == 0;
        spaces
            .find(|it| [space::IB, *it].contains(&self.space) && is_named(it))
            .ok_or(Errno::PROTONOSUPPORT)
    }
}

impl Ids {
    pub fn bind(&mut self, handle: u32, mut address: Address) -> Result<()> {
        self[handle].expect(State::Idle)?;
        if !address.is_wildcard() {
            self.check_own(address)?;
        }
        self[handle].source = address;
        let service = self.choose_service(handle)?;
        match &mut address {
            Address::None => return Err(Errno::INVAL),
            Address::Ip(address) => address.set_port(service.0 as u16),
            Address::Ib(address) => {
                address.service = service.0.to_be_bytes();
                address.service_mask = [0xff; 8];
            }
        }
        self.by_service.entry(service).or_default().push(handle);
        let id = &mut self[handle];
        id.source = address;
        id.destination = address.wildcard();
        id.has_device = !address.is_wildcard();
        id.service = Some(service);
        id.state = State::Bound;
        Ok(())
    }

    fn check_own(&self, address: Address) -> Result<()> {
        let ip = address.host().to_canonical();
        match address {
            Address::Ib(_) if self.port.ip_addresses().contains(&ip) => Ok(()),
            Address::Ib(named) if named.gid == self.port.gid(0).map_err(errno)?.0 => Ok(()),
            Address::Ib(_) => Err(Errno::NODEV),
            _ if self.cm.has_address(ip) => Ok(()),
            _ => {
                // Some libraries try each address of the machine.
                tracing::info!("a program cannot bind to {ip}, which no `ip=` has given the port");
                Err(Errno::ADDRNOTAVAIL)
            }
        }
    }

    fn choose_service(&self, handle: u32) -> Result<ServiceId> {
        let id = &self[handle];
        let space = id.bound_space()?;
        if id.source.port() != 0 {
            let service = space.service_id(id.source.port());
            return self.check_sharing(handle, service, id.reuses_address).map(|()| service);
        }
        let first = self.port.device().runtime().random() as usize % EPHEMERAL_PORTS.len();
        let ports = EPHEMERAL_PORTS.skip(first).chain(EPHEMERAL_PORTS.take(first));
        let mut services = ports.map(|port| space.service_id(port));
        services.find(|service| !self.by_service.contains_key(service)).ok_or(Errno::ADDRNOTAVAIL)
    }

    /// Refuses a port number that another ID holds for the same address.
    fn check_sharing(&self, handle: u32, service: ServiceId, reuses: bool) -> Result<()> {
        let id = &self[handle];
        for other in self.holders(service).filter(|&other| other != handle).map(|it| &self[it]) {
            let is_same_family = id.source.family() == other.source.family();
            let are_apart = id.is_family_only() && other.is_family_only() && !is_same_family;
            if are_apart || (reuses && other.reuses_address) {
                continue;
            }
            if id.source.is_wildcard() || other.source.is_wildcard() {
                return Err(Errno::ADDRNOTAVAIL);
            }
            if is_same_family && id.source.host() == other.source.host() {
                return Err(Errno::ADDRINUSE);
            }
        }
        Ok(())
    }

    fn holders(&self, service: ServiceId) -> impl Iterator<Item = u32> {
        self.by_service.get(&service).into_iter().flatten().copied()
    }

    pub fn listeners(&self, service: ServiceId) -> impl Iterator<Item = u32> {
        self.holders(service).filter(|&handle| self[handle].state == State::Listening)
    }

    pub fn listen(&mut self, handle: u32, backlog: u32) -> Result<()> {
        if self[handle].state != State::Bound {
            self.bind(handle, Address::Ip((Ipv4Addr::UNSPECIFIED, 0).into()))?;
        }
        let service = self[handle].service.ok_or(Errno::INVAL)?;
        if self[handle].reuses_address {
            self.check_sharing(handle, service, false)?;
        }
        if self.listeners(service).next().is_none() {
            self.cm.listen(service).or(Err(Errno::ADDRINUSE))?;
        }
        if self[handle].source.ip().is_some() && self.port.ip_addresses().is_empty() {
            tracing::warn!("a program listens, but peers cannot name the port; {GIVE_ADDRESS}");
        }
        tracing::info!("a program listens on service {service}");
        let id = &mut self[handle];
        id.reuses_address = false;
        id.backlog = if backlog == 0 { MAX_BACKLOG } else { backlog.min(MAX_BACKLOG) };
        id.state = State::Listening;
        Ok(())
    }

    pub fn unbind(&mut self, handle: u32) {
        let Some(service) = self[handle].service.take() else { return };
        let holders = self.by_service.entry(service).or_default();
        holders.retain(|&holder| holder != handle);
        if holders.is_empty() {
            self.by_service.remove(&service);
        }
        if self[handle].state == State::Listening && self.listeners(service).next().is_none() {
            self.cm.withdraw(service);
        }
    }

    /// The port's first address of the same version as `peer`.
    pub fn own_address(&self, peer: IpAddr) -> Option<IpAddr> {
        self.port.ip_addresses().into_iter().find(|ours| ours.is_ipv4() == peer.is_ipv4())
    }
}

pub const GIVE_ADDRESS: &str = "give it an address, with ip=ADDRESS/PREFIX in the device's name";
