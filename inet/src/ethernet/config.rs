//! What an Ethernet port is told about its network.

use std::net::IpAddr;

use super::{Error, Result};
use crate::Network;

/// Each IPv6 address costs a multicast group, of which a port may have few.
const MAX_ADDRESSES: usize = 8;

/// The IP settings of an Ethernet port, for `Port::configure_ip`.
///
/// ```
/// # use ferrib_inet::ethernet::IpConfig;
/// let config = IpConfig::new().address("192.0.2.2".parse()?, 24).gateway("192.0.2.1".parse()?).tos(104);
/// # Ok::<(), std::net::AddrParseError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct IpConfig {
    pub(super) networks: Vec<Network>,
    pub(super) gateways: Vec<IpAddr>,
    pub(super) mtu: u16,
    pub(super) vlan: Option<u16>,
    pub(super) tos: u8,
}

impl Default for IpConfig {
    fn default() -> Self {
        Self { networks: Vec::new(), gateways: Vec::new(), mtu: 1500, vlan: None, tos: 0 }
    }
}

impl IpConfig {
    /// Only the link-local IPv6 address that every port has, an MTU of 1,500, and no VLAN.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an address, and the length of its network's prefix. There can be eight.
    pub fn address(mut self, address: IpAddr, prefix_len: u8) -> Self {
        self.networks.push(Network { address: address.to_canonical(), prefix_len });
        self
    }

    /// Names the router to all other networks. IPv4 and IPv6 can each have one.
    pub fn gateway(mut self, gateway: IpAddr) -> Self {
        self.gateways.push(gateway.to_canonical());
        self
    }

    /// Sets the length of the largest IP packet. RoCE's largest MTU needs 4,192.
    pub fn mtu(self, mtu: u16) -> Self {
        Self { mtu, ..self }
    }

    /// Tags every frame with a VLAN, from 1 to 4,094, and ignores the frames of others.
    pub fn vlan(self, vlan: u16) -> Self {
        Self { vlan: Some(vlan), ..self }
    }

    /// Sets the type of service, or traffic class, of the addresses that the port resolves.
    pub fn tos(self, tos: u8) -> Self {
        Self { tos, ..self }
    }
}
/// What a port reads from an [`IpConfig`]. Programs see only the setters.
pub trait IpConfigExt {
    /// The addresses, with their prefixes.
    fn networks(&self) -> &[Network];

    /// What [`mtu`](IpConfig::mtu) has set.
    fn largest_packet(&self) -> u16;

    /// What [`vlan`](IpConfig::vlan) has set.
    fn vlan_id(&self) -> Option<u16>;

    /// All of it, as the options of a device's name.
    fn options(&self) -> String;

    /// Refuses settings that cannot work on any port.
    fn check(&self) -> Result<()>;
}

impl IpConfigExt for IpConfig {
    fn networks(&self) -> &[Network] {
        &self.networks
    }

    fn options(&self) -> String {
        let networks =
            self.networks.iter().map(|it| format!("ip={}/{}", it.address, it.prefix_len));
        let mut options = Vec::from_iter(networks);
        options.extend(self.gateways.iter().map(|gateway| format!("gateway={gateway}")));
        options.push(format!("mtu={}", self.mtu));
        options.extend(self.vlan.map(|vlan| format!("vlan={vlan}")));
        options.push(format!("tos={}", self.tos));
        options.join(",")
    }

    fn largest_packet(&self) -> u16 {
        self.mtu
    }

    fn vlan_id(&self) -> Option<u16> {
        self.vlan
    }

    fn check(&self) -> Result<()> {
        if self.networks.len() > MAX_ADDRESSES {
            return Err(Error::invalid(format_args!("a port can have {MAX_ADDRESSES} addresses")));
        }
        let problem = crate::problem(&self.networks, &self.gateways).or_else(|| {
            let vlan = self.vlan.filter(|vlan| !(1..=4094).contains(vlan))?;
            Some(format!("a VLAN is from 1 to 4094, not {vlan}"))
        });
        problem.map_or(Ok(()), |problem| Err(Error::invalid(problem)))
    }
}
