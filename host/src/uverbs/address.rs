//! Ways to peers, for connections and for address handles.

use std::rc::Rc;
use std::time::Duration;

use ferrib_verbs::{Address, GlobalRoute, LinkLayer};
use ferrib_wire::mad::Rate;
use ferrib_wire::{Gid, Lid};
use rustix::io::Errno;

use super::Context;
use super::abi::{CreateAh, Destination};
use super::command::DriverData;
use crate::Result;
use crate::call::errno;

/// Longer than the port takes to give up on a neighbour.
const RESOLUTION_TIMEOUT: Duration = Duration::from_secs(5);

impl Context {
    /// The library makes an address handle by itself, and asks only for the MAC on Ethernet.
    pub(super) fn create_ah(
        &mut self,
        request: CreateAh,
        data: &mut DriverData<'_>,
    ) -> Result<u32> {
        let pd = Rc::clone(self.objects.pds.get(request.pd_handle)?);
        data.response = self.user.describe_address(&self.resolve(&request.attributes.into())?);
        self.objects.ahs.insert(pd)
    }

    /// As in Linux, bits that the adapter has no room for are dropped.
    pub(super) fn resolve(&self, to: &Destination) -> Result<Address> {
        let port = &self.adapter.port;
        let is_ethernet = port.link_layer() == LinkLayer::Ethernet;
        if to.port_num != port.number() || (is_ethernet && to.is_global == 0) {
            return Err(Errno::INVAL);
        }
        let mut address = Address::new(Lid::new(to.dlid));
        address.service_level = to.sl & if is_ethernet { 0x7 } else { 0xf };
        address.path_bits = to.src_path_bits & 0x7f;
        address.rate = (to.static_rate != 0).then(|| Rate::new(to.static_rate));
        if to.is_global == 0 {
            return Ok(address);
        }

        if u16::from(to.sgid_index) >= port.attributes().map_err(errno)?.gid_table_len {
            return Err(Errno::INVAL);
        }
        let source = port.gid(to.sgid_index).map_err(errno)?;
        if source.guid().get() == 0 {
            return Err(Errno::NODATA);
        }
        let mut route = GlobalRoute::new(Gid(to.dgid));
        route.source_index = to.sgid_index;
        route.hop_limit = to.hop_limit;
        route.traffic_class = to.traffic_class;
        route.flow_label = to.flow_label & 0xf_ffff;
        if is_ethernet {
            let peer = route.gid.to_ip();
            if peer.is_ipv4() != source.to_ip().is_ipv4() || peer.is_unspecified() {
                return Err(Errno::INVAL);
            }
            let found = port.resolve(peer, RESOLUTION_TIMEOUT).map_err(errno)?;
            address.mac = found.mac;
            route.hop_limit = found.global.map_or(to.hop_limit, |found| found.hop_limit);
        }
        Ok(address.with_global(route))
    }
}
