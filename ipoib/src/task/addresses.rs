//! Follows the addresses that come and go while the interface runs: the host's, and a lease.

use std::net::IpAddr;
use std::time::Instant;

use ferrib_inet::Network;

use super::Running;
use crate::builder::MAX_ADDRESSES;
use crate::dhcp::{Action, Lease};
use crate::link::Link;
use crate::network::Routes;

/// What an interface's [`Routes`] are made of.
pub(super) struct Sources {
    /// What the interface was started with.
    given: Routes,
    link_local: IpAddr,
    /// Those that were given, until the host reports its own.
    host: Vec<Network>,
    pub(super) lease: Option<Lease>,
}

impl Sources {
    pub(super) fn new(given: Routes, link_local: IpAddr) -> Self {
        Self { host: given.networks.clone(), given, link_local, lease: None }
    }

    /// Takes the host's addresses, and warns once of each that the interface cannot have.
    fn set_host(&mut self, networks: Vec<Network>) {
        let before = std::mem::replace(&mut self.host, networks);
        let kept = self.routes().networks;
        for network in self.host.iter().filter(|it| !kept.contains(it) && !before.contains(it)) {
            let too_many = || format!("an interface can have {MAX_ADDRESSES} addresses");
            let problem = network.problem().unwrap_or_else(too_many);
            tracing::warn!("not answering for {}: {problem}", network.address);
        }
    }

    /// The link-local and the leased address stay, whatever the host does with them.
    fn routes(&self) -> Routes {
        let link_local = self.given.networks.iter().filter(|it| it.address == self.link_local);
        let leased = self.lease.map(|lease| lease.network().0);
        let fixed = Vec::from_iter(link_local.copied().chain(leased));
        let others = self.host.iter().filter(|it| !fixed.contains(it) && it.problem().is_none());
        let networks = others.take(MAX_ADDRESSES).chain(&fixed).copied().collect();
        // The first gateway of each IP version counts.
        let router = self.lease.and_then(|lease| lease.router()).map(IpAddr::from);
        Routes { networks, gateways: self.given.gateways.iter().copied().chain(router).collect() }
    }
}

impl Running {
    pub(super) fn follow_host_addresses(&mut self, now: Instant) {
        if let Some(networks) = self.host.networks(now) {
            self.sources.set_host(networks);
            self.update_routes(now);
        }
    }

    /// Does what the DHCP client has due. Returns whether there was anything.
    pub(super) fn run_dhcp(&mut self, now: Instant) -> bool {
        let mut any = false;
        while let Some(action) = self.dhcp.as_mut().and_then(|client| client.poll(now)) {
            match action {
                Action::Send(packet) => self.send_own(packet, now),
                Action::Probe(address) => {
                    let resolution = self.link.as_mut().and_then(Link::resolution);
                    resolution.into_iter().for_each(|it| it.probe(address.into()));
                }
                Action::Configure(lease) => self.set_lease(lease, now),
            }
            any = true;
        }
        any
    }

    fn set_lease(&mut self, lease: Option<Lease>, now: Instant) {
        self.sources.lease = lease;
        // An address that was also given must outlast its lease.
        let network = lease.map(|lease| lease.network().0);
        self.host.set_leased(network.filter(|it| !self.sources.given.has(it.address)));
        self.follow_host_addresses(now);
        self.update_routes(now);
        self.shared.set_lease(lease);
    }

    /// Passes a change of the addresses to all that uses them.
    fn update_routes(&mut self, now: Instant) {
        let routes = self.sources.routes();
        if routes == self.routes {
            return;
        }
        self.routes = routes;
        self.cm_resolver.set_routes(self.routes.clone());
        if let Err(error) = self.resolver_handle.update() {
            tracing::warn!("{error}");
        }
        if let Some(membership) = &mut self.membership {
            membership.ats_records.set_addresses(&self.routes, now);
        }
        if let Some(link) = &mut self.link {
            link.listen(&mut self.resources, &self.routes, &self.host_groups, now);
            link.resolution().into_iter().for_each(|it| it.set_routes(self.routes.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn network(address: &str, prefix_len: u8) -> Network {
        Network { address: address.parse().unwrap(), prefix_len }
    }

    #[test]
    fn the_hosts_addresses_are_followed_up_to_the_limit_and_the_link_local_one_stays() {
        let link_local = network("fe80::1", 64);
        let given =
            Routes { networks: vec![network("192.0.2.1", 24), link_local], gateways: vec![] };
        let mut sources = Sources::new(given.clone(), link_local.address);
        assert_eq!(sources.routes(), given);

        sources.set_host(vec![network("192.0.2.255", 24), network("192.0.2.7", 24)]);
        assert_eq!(sources.routes().networks, [network("192.0.2.7", 24), link_local]);

        let many = Vec::from_iter((1..100).map(|it| network(&format!("192.0.2.{it}"), 24)));
        sources.set_host(many.clone());
        assert_eq!(sources.routes().networks, [&many[..64], &[link_local]].concat());
    }
}
