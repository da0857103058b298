//! Describing an interface, and starting it.

use std::net::IpAddr;
use std::sync::Arc;

use ferrib_inet as inet;
use ferrib_verbs::Port;
use ferrib_wire::PKey;
use ferrib_wire::packet::LinkLayer;

use crate::host::Host;
use crate::interface::Shared;
use crate::network::Routes;
use crate::own_addresses::PingResponder;
use crate::task::InterfaceTask;
use crate::tun::Tun;
use crate::{Error, Interface, Mode, Network, Packets, Result, address};

pub(crate) const MAX_ADDRESSES: usize = 64;

/// The description of an [`Interface`]. Each interface also gets its port's link-local address.
#[derive(Clone, Debug)]
#[must_use]
pub struct InterfaceBuilder {
    port: Port,
    mode: Mode,
    pkey: Option<PKey>,
    routes: Routes,
    dhcp: bool,
}

impl Interface {
    /// Describes an interface in datagram mode, in the first partition of `port`.
    pub fn builder(port: &Port) -> InterfaceBuilder {
        let port = port.clone();
        let routes = Routes::default();
        InterfaceBuilder { port, mode: Mode::Datagram, pkey: None, routes, dhcp: false }
    }
}

impl InterfaceBuilder {
    /// Adds an address. There can be 64.
    pub fn address(mut self, network: Network) -> Self {
        self.routes.networks.push(network.0);
        self
    }

    /// Has it lease an IPv4 address from a DHCP server, beside any others, and keep it renewed.
    ///
    /// The server's router is the IPv4 gateway, unless one is named. See [`Interface::lease`].
    pub fn dhcp(self) -> Self {
        Self { dhcp: true, ..self }
    }

    /// Names the router to all other networks. IPv4 and IPv6 can each have one.
    pub fn gateway(mut self, gateway: IpAddr) -> Self {
        self.routes.gateways.push(gateway.to_canonical());
        self
    }

    /// Sets the mode.
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// Sets the partition. The interface waits until the port is a member.
    pub fn pkey(self, pkey: PKey) -> Self {
        Self { pkey: Some(pkey), ..self }
    }

    /// Starts an interface whose packets the program sends and receives. It needs no privilege.
    ///
    /// This does not wait for the port; see [`Interface::wait_up`], which also reports an address
    /// that another host has.
    pub fn start(mut self) -> Result<(Interface, Packets)> {
        self.check_partition_is_free()?;
        let shared = self.prepare()?;
        let (packets, host) = Packets::new(Arc::clone(&shared))?;
        Ok((self.spawn(shared, host)?, packets))
    }

    /// Starts an interface that the kernel sees as the TUN device `name`, with the addresses set.
    ///
    /// That needs `CAP_NET_ADMIN`. The interface follows the addresses that the device is given
    /// or loses later. The device goes away when the interface stops.
    pub fn start_tun(mut self, name: &str) -> Result<Interface> {
        self.check_partition_is_free()?;
        let shared = self.prepare()?;
        let host = Tun::new(name, self.mode, &self.routes.networks, shared.counters.clone())?;
        self.spawn(shared, host)
    }

    /// Starts an interface that only answers for its addresses.
    pub(crate) fn start_answering(mut self) -> Result<Interface> {
        let shared = self.prepare()?;
        let (replies, queue) = Packets::new(Arc::clone(&shared))?;
        let addresses = self.routes.addresses().collect();
        self.spawn(shared, PingResponder { addresses, replies, queue })
    }

    /// Peers could learn the interface that `ip=` has started in place of this one, and it takes
    /// none of their packets.
    fn check_partition_is_free(&self) -> Result<()> {
        if self.port.link_layer() != LinkLayer::InfiniBand || self.port.ip_addresses().is_empty() {
            return Ok(());
        }
        let first = self.port.pkeys()?.into_iter().find(|pkey| pkey.partition() != 0);
        if self.pkey.is_some_and(|ours| first.is_some_and(|it| it.partition() != ours.partition()))
        {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "{} has an IPoIB interface in that partition already; leave ip= out of its name, and \
             give this interface the addresses",
            self.port
        )))
    }

    fn prepare(&mut self) -> Result<Arc<Shared>> {
        if self.port.link_layer() != LinkLayer::InfiniBand {
            return Err(Error::Ethernet(self.port.to_string()));
        }
        let link_local = address::link_local(self.port.attributes()?.guid);
        if self.routes.addresses().all(|address| address != link_local) {
            self.routes.networks.push(Network::new(link_local.into(), 64)?.0);
        }
        if let Some(problem) = self.problem() {
            return Err(Error::Invalid(problem));
        }
        Shared::new(self.port.device().runtime())
    }

    fn problem(&self) -> Option<String> {
        let Routes { networks, gateways } = &self.routes;
        if let Some(pkey) = self.pkey.filter(|pkey| pkey.partition() == 0) {
            Some(format!("{pkey} names no partition"))
        } else if networks.len() > MAX_ADDRESSES + 1 {
            Some(format!("an interface can have {MAX_ADDRESSES} addresses"))
        } else if self.dhcp {
            // An IPv4 gateway may be on the network that will be leased.
            let (v4, v6): (Vec<_>, Vec<_>) = gateways.iter().partition(|it| it.is_ipv4());
            inet::problem(networks, &v6).or_else(|| match v4[..] {
                [_, second, ..] => {
                    Some(format!("{second} is the second gateway of its IP version"))
                }
                [gateway] if !inet::is_unicast(gateway) || self.routes.has(gateway) => {
                    inet::problem(networks, &v4)
                }
                _ => None,
            })
        } else {
            inet::problem(networks, gateways)
        }
    }

    fn spawn(self, shared: Arc<Shared>, host: impl Host) -> Result<Interface> {
        let Self { port, mode, pkey, routes, dhcp } = self;
        let task = InterfaceTask::new(
            port,
            mode,
            pkey,
            routes,
            dhcp,
            Arc::clone(&shared),
            Box::new(host),
        )?;
        let task = shared.runtime.spawn("ferrib-ipoib", task).map_err(Error::System)?;
        Ok(Interface::new(shared, task))
    }
}
