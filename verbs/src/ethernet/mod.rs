//! An Ethernet port's IP addresses and neighbours: the host of `ferrib-inet` on its raw queue.

mod interface;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrib_inet::ethernet::IpConfigExt;
use ferrib_inet::ethernet::{self, IpConfig};
use ferrib_wire::packet::LinkLayer;
use ferrib_wire::{Gid, Lid};
pub(crate) use interface::Interface;

use crate::held::Call;
use crate::ipoib::OwnAddresses;
use crate::{Address, Error, ErrorKind, GlobalRoute, Port, Result, Sender, lock, timed_out};

/// A software link is up sooner than this, and a real one much later.
const LINK_WAIT: Duration = Duration::from_secs(1);
/// Far longer than the probes take.
const PROBE_WAIT: Duration = Duration::from_secs(5);
const PROBE_RECHECK: Duration = Duration::from_millis(10);

fn host_error(error: ethernet::Error) -> Error {
    match error {
        ethernet::Error::Invalid(_) => Error::invalid(error),
        ethernet::Error::Unreachable(_) => Error::new(ErrorKind::TimedOut, error),
        ethernet::Error::Full(_) => Error::new(ErrorKind::Exhausted, error),
    }
}

impl Port {
    /// Gives an Ethernet port its addresses, in place of any that it had.
    ///
    /// The addresses fill the GID table in their order, and a link-local one follows them. From
    /// then on the port answers ARP, neighbour discovery and ping. `ferrib::open` calls this.
    ///
    /// # Errors
    ///
    /// If another host has one of the addresses, which takes 120 ms to find out. When the link
    /// comes up later, it is [`wait_active`](Self::wait_active) that reports so. After an error
    /// from this call the port has its earlier settings again.
    ///
    /// A port that `ferrib up` holds can be changed only if that command has given it no settings,
    /// and has no other client.
    pub fn configure_ip(&self, config: &IpConfig) -> Result<()> {
        if let Some(owner) = self.owner() {
            let usable = self.expect_ethernet().and_then(|()| config.check().map_err(host_error));
            usable.map_err(|error| error.during(format_args!("setting up {self}")))?;
            return self.ask_for_settings(owner, config);
        }
        let earlier = self.ip_config();
        self.start_interface(config).map_err(|error| {
            if let Some(Err(error)) = earlier.map(|earlier| self.restore(&earlier)) {
                tracing::warn!("{self} has lost its earlier IP settings: {error}");
            }
            error.during(format_args!("setting up {self}"))
        })
    }

    fn restore(&self, config: &IpConfig) -> Result<()> {
        match self.interface() {
            Ok(_) => {
                self.device().provider().set_ethernet_mtu(self.number(), config.largest_packet())
            }
            Err(_) => self.start_interface(config),
        }
    }

    fn start_interface(&self, config: &IpConfig) -> Result<()> {
        self.expect_ethernet()?;
        config.check().map_err(host_error)?;
        self.device().provider().set_ethernet_mtu(self.number(), config.largest_packet())?;
        let mut interfaces = lock(self.device().interfaces());
        let earlier = interfaces.remove(&self.number());
        drop(interfaces);
        if let Some(in_use) = earlier.and_then(|earlier| Arc::try_unwrap(earlier).err()) {
            lock(self.device().interfaces()).insert(self.number(), in_use);
            return Err(Error::invalid("another thread is resolving an address on it"));
        }
        let interface = Interface::start(self, config)?;
        let runtime = self.device().runtime();
        let has_link = || Ok(interface.has_link().then_some(()));
        if interface.wait(runtime.deadline(LINK_WAIT), has_link)?.is_some() {
            interface
                .wait(runtime.deadline(PROBE_WAIT), || Ok(interface.is_ready()?.then_some(())))?;
        }
        interfaces = lock(self.device().interfaces());
        interfaces.insert(self.number(), Arc::new(interface));
        Ok(())
    }

    /// The settings that [`configure_ip`](Self::configure_ip) last gave it.
    pub(crate) fn ip_config(&self) -> Option<IpConfig> {
        self.interface().ok().map(|interface| interface.config.clone())
    }

    /// Its IP addresses. On Ethernet they are in the order of its GID table. An InfiniBand port has
    /// those that its name gave it with `ip=`.
    pub fn ip_addresses(&self) -> Vec<IpAddr> {
        if let Some(owner) = self.owner() {
            return owner.call(self.number(), &Call::Addresses).unwrap_or_default();
        }
        if let Some(own) = OwnAddresses::of(self) {
            return own.addresses.clone();
        }
        self.interface().map(|interface| interface.addresses()).unwrap_or_default()
    }

    /// Finds the way from an Ethernet port to a host or a multicast group.
    ///
    /// # Errors
    ///
    /// If there is no link or no route, or the next hop is silent for three seconds or for `timeout`.
    pub fn resolve(&self, peer: IpAddr, timeout: Duration) -> Result<Address> {
        let mut is_anew = true;
        self.wait_for_address(timeout, || self.ask_for(peer, None, std::mem::take(&mut is_anew)))
    }

    /// Finds the way to the port that has `lid` and `gid`, from a port of either kind. It is for
    /// peers that trade those two themselves, in place of using the CM.
    ///
    /// # Errors
    ///
    /// On Ethernet, where the LID means nothing, as for [`resolve`](Self::resolve).
    pub fn address_to(&self, lid: Lid, gid: Gid, timeout: Duration) -> Result<Address> {
        let address = Address::new(lid);
        match self.link_layer() {
            LinkLayer::Ethernet => self.resolve(gid.to_ip(), timeout),
            _ if self.attributes()?.grh_required => Ok(address.with_global(GlobalRoute::new(gid))),
            LinkLayer::InfiniBand => Ok(address),
        }
    }

    /// Finds the way back to where a datagram came from, on a port of either kind.
    pub fn address_of(&self, sender: &Sender, timeout: Duration) -> Result<Address> {
        self.try_address_of(sender)?
            .map_or_else(|| self.wait_for_address(timeout, || self.try_address_of(sender)), Ok)
    }

    /// [`resolve`](Self::resolve) without waiting. Services are stepped once `None` may have changed.
    pub(crate) fn try_resolve(
        &self,
        peer: IpAddr,
        source: Option<IpAddr>,
    ) -> Result<Option<Address>> {
        self.ask_for(peer, source, false)
    }

    /// With `is_anew`, the peer is asked even if it was silent a moment ago.
    pub(crate) fn ask_for(
        &self,
        peer: IpAddr,
        source: Option<IpAddr>,
        is_anew: bool,
    ) -> Result<Option<Address>> {
        if let Some(owner) = self.owner() {
            return owner.call(self.number(), &Call::Resolve { peer, source, is_anew });
        }
        if is_anew {
            self.interface().iter().for_each(|it| it.forget_silence(peer.to_canonical()));
        }
        let peer = peer.to_canonical();
        let source = source.map(|source| source.to_canonical());
        let address = self.interface().and_then(|interface| interface.try_resolve(peer, source));
        address.map_err(|error| error.during(format_args!("finding {peer} from {self}")))
    }

    /// [`address_of`](Self::address_of) without waiting.
    fn try_address_of(&self, sender: &Sender) -> Result<Option<Address>> {
        let (LinkLayer::Ethernet, Some(route)) = (self.link_layer(), sender.address.global) else {
            return Ok(Some(sender.address));
        };
        let source = sender.sent_to.map(|gid| gid.to_ip()).filter(|ours| !ours.is_multicast());
        self.try_resolve(route.gid.to_ip(), source)
    }

    /// Why peers cannot find its addresses yet, if that is so. An error is final.
    pub(crate) fn address_obstacle(&self) -> Result<Option<String>> {
        if let Some(owner) = self.owner() {
            return owner.call(self.number(), &Call::Obstacle);
        }
        if let Some(own) = OwnAddresses::of(self) {
            return (own.obstacle)();
        }
        let is_ready = self.interface().map_or(Ok(true), |interface| interface.is_ready())?;
        Ok((!is_ready).then(|| "its link has not stayed up for their probes".to_owned()))
    }

    /// Waits until no other host has claimed the port's addresses, if it has any.
    pub(crate) fn wait_for_own_addresses(&self, deadline: Instant) -> Result<()> {
        let runtime = self.device().runtime();
        let deadline = deadline.max(runtime.deadline(PROBE_WAIT));
        let explain = |error: Error| error.during(format_args!("setting up {self}"));
        while let Some(obstacle) = self.address_obstacle().map_err(explain)? {
            if runtime.now() >= deadline {
                let text = format_args!("its IP addresses are not ready: {obstacle}");
                return Err(explain(Error::new(ErrorKind::TimedOut, text)));
            }
            runtime.sleep(PROBE_RECHECK);
        }
        Ok(())
    }

    fn wait_for_address(
        &self,
        timeout: Duration,
        attempt: impl FnMut() -> Result<Option<Address>>,
    ) -> Result<Address> {
        let explain = |error: Error| error.during(format_args!("resolving on {self}"));
        let deadline = self.device().runtime().deadline(timeout);
        let address = match self.owner() {
            Some(_) => self
                .expect_ethernet()
                .map_err(explain)
                .and_then(|()| self.poll_owner(deadline, attempt))?,
            None => self.interface().map_err(explain)?.wait(deadline, attempt)?,
        };
        address.ok_or_else(|| timed_out(format_args!("a neighbour of {self} to answer"), timeout))
    }

    fn interface(&self) -> Result<Arc<Interface>> {
        self.expect_ethernet()?;
        let interface = lock(self.device().interfaces()).get(&self.number()).cloned();
        interface
            .ok_or_else(|| Error::invalid("the port has no addresses; call Port::configure_ip"))
    }

    fn expect_ethernet(&self) -> Result<()> {
        match self.link_layer() {
            LinkLayer::Ethernet => Ok(()),
            LinkLayer::InfiniBand => Err(Error::unsupported(
                "its link layer is InfiniBand, and this call is for Ethernet; give it addresses with ip= in its name",
            )),
        }
    }
}
