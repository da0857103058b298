//! An [`Address`] in the adapter's two forms: a connection's path and a datagram's vector.

use ferrib_wire::mad::Rate;
use ferrib_wire::packet::LinkLayer;
use ferrib_wire::{Gid, Lid, Mac, Qpn};

use super::firmware::Capabilities;
use super::layout::Ads;
use super::layout::segments::AddressVector;
use super::port::Port;
use crate::attributes::{Address, GlobalRoute};
use crate::error::at_most;
use crate::{Error, Result};

const FLOW_LABEL_MASK: u32 = 0xf_ffff;
/// The bit of the traffic class that lets switches mark a packet instead of dropping it.
const ECN_CAPABLE: u8 = 1 << 1;
const LOWEST_UDP_PORT: u16 = 0xc000;

impl Capabilities {
    /// The vector that takes datagrams to `address`, without its QPN and Q_Key.
    pub fn address_vector(&self, grh_required: bool, address: &Address) -> Result<AddressVector> {
        self.check_address(grh_required, address)?;
        let mut vector = AddressVector::default();
        let rate = self.static_rate(address.rate);
        if let Some(route) = &address.global {
            vector.set_global(route.source_index, route.flow_label);
            vector.gid = route.gid.0;
            vector.hop_limit = route.hop_limit;
            vector.traffic_class = route.traffic_class;
        }
        if let (Some(Mac(mac)), Some(route)) = (address.mac, &address.global) {
            vector.set_ethernet(rate, address.service_level);
            vector.mac = mac;
            vector.traffic_class |= ECN_CAPABLE;
            vector.lid = match route.flow_label {
                0 => self.roce.r_roce_min_src_udp_port().into(),
                label => udp_source_port(label).into(),
            };
        } else {
            vector.set_infiniband(rate, address.service_level, address.path_bits);
            vector.lid = address.lid.get().into();
        }
        Ok(vector)
    }

    /// Fills in the path of a connection between the queue pairs `ends`.
    pub(super) fn write_path(
        &self,
        path: &mut Ads,
        port: &Port,
        address: &Address,
        ends: [Qpn; 2],
    ) -> Result<()> {
        self.check_address(port.grh_required, address)?;
        path.set_vhca_port_num(port.number).set_stat_rate(self.static_rate(address.rate));
        if let Some(route) = &address.global {
            path.set_rgid_rip(&route.gid.0).set_src_addr_index(route.source_index);
            path.set_hop_limit(route.hop_limit).set_tclass(route.traffic_class);
            path.set_flow_label(route.flow_label);
        }
        if let (Some(Mac([a, b, low @ ..])), Some(route)) = (address.mac, &address.global) {
            let label = if route.flow_label == 0 { flow_label(ends) } else { route.flow_label };
            path.set_rmac_47_32(u16::from_be_bytes([a, b])).set_rmac_31_0(u32::from_be_bytes(low));
            path.set_udp_sport(udp_source_port(label)).set_eth_prio(address.service_level);
            path.set_dscp(route.traffic_class >> 2);
        } else {
            path.set_rlid(address.lid.get()).set_mlid(address.path_bits);
            path.set_grh(address.global.is_some()).set_sl(address.service_level);
        }
        Ok(())
    }

    /// What [`write_path`](Self::write_path) was given, but for the rate.
    pub(super) fn read_path(&self, path: &Ads) -> Address {
        let route = GlobalRoute {
            gid: Gid(*path.rgid_rip()),
            source_index: path.src_addr_index(),
            hop_limit: path.hop_limit(),
            traffic_class: path.tclass(),
            flow_label: path.flow_label(),
        };
        if self.link_layer() == LinkLayer::Ethernet {
            let ([a, b], [c, d, e, f]) =
                (path.rmac_47_32().to_be_bytes(), path.rmac_31_0().to_be_bytes());
            return Address::ethernet(route, Mac([a, b, c, d, e, f]))
                .with_service_level(path.eth_prio());
        }
        let local = Address::new(Lid::new(path.rlid())).with_service_level(path.sl());
        Address { path_bits: path.mlid(), global: path.grh().then_some(route), ..local }
    }

    fn check_address(&self, grh_required: bool, address: &Address) -> Result<()> {
        if let Some(route) = &address.global {
            let last_gid = self.gid_table_len().saturating_sub(1);
            at_most("the source GID's index", route.source_index, last_gid)?;
            at_most("the flow label", route.flow_label, FLOW_LABEL_MASK)?;
        } else if grh_required {
            return Err(Error::invalid("this port needs a global route in every address"));
        }
        match (self.link_layer(), address.mac) {
            (LinkLayer::Ethernet, None) => Err(Error::invalid("an Ethernet address needs a MAC")),
            (LinkLayer::Ethernet, Some(_)) => at_most("the priority", address.service_level, 7_u8),
            (LinkLayer::InfiniBand, Some(_)) => {
                Err(Error::invalid("the address is for Ethernet, but the port is InfiniBand"))
            }
            (LinkLayer::InfiniBand, None) if address.lid.get() == 0 => {
                Err(Error::invalid("LID 0 is no destination; has a subnet manager seen the peer?"))
            }
            (LinkLayer::InfiniBand, None) => {
                at_most("the service level", address.service_level, 15_u8)?;
                at_most("the value of the path bits", address.path_bits, 127_u8)
            }
        }
    }

    fn static_rate(&self, rate: Option<Rate>) -> u8 {
        static_rate(rate, self.general.stat_rate_support())
    }
}

/// The code of the fastest supported rate that is no faster than `rate`; 0 is the link's own.
fn static_rate(rate: Option<Rate>, supported: u16) -> u8 {
    /// Gigabits a second, by code.
    const RATES: [u32; 16] = [0, 56, 25, 100, 200, 50, 400, 2, 10, 30, 5, 20, 40, 60, 80, 120];

    let Some(wanted) = rate.and_then(Rate::mbps) else { return 0 };
    let usable = |&(code, gbps): &(u8, u32)| supported & 1 << code != 0 && gbps * 1000 <= wanted;
    // The codes end at 400 Gb/s, so they must not hold back a faster path.
    let codes = (0..).zip(RATES).filter(|_| wanted <= 400_000);
    codes.filter(usable).max_by_key(|&(_, gbps)| gbps).map_or(0, |(code, _)| code)
}

/// The flow label that both ends of a connection derive if none is given.
fn flow_label(ends: [Qpn; 2]) -> u32 {
    let product = u64::from(ends[0].get()) * u64::from(ends[1].get());
    let folded = product ^ product >> 20;
    (folded ^ folded >> 40) as u32 & FLOW_LABEL_MASK
}

fn udp_source_port(flow_label: u32) -> u16 {
    (flow_label & 0x3fff ^ flow_label >> 14) as u16 | LOWEST_UDP_PORT
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn static_rates_have_the_codes_that_linux_gives_them() {
        // InfiniBand's code, and `ib_to_mlx5_rate_map` of it.
        for (code, expected) in
            [(2, 7), (3, 8), (7, 12), (12, 1), (15, 2), (16, 3), (21, 6), (23, 0)]
        {
            assert_eq!(static_rate(Some(Rate::new(code)), u16::MAX), expected);
        }
    }

    #[test]
    fn an_unsupported_rate_falls_back_to_a_slower_one_or_the_link() {
        assert_eq!(static_rate(Some(Rate::at_most(100_000)), 1 << 12 | 1 << 4), 12);
        assert_eq!(static_rate(Some(Rate::at_most(10_000)), 1 << 12), 0);
    }
}
