//! The records that describe nodes, ports, links and the switch.

use ferrib_wire::internal::{
    ComponentMask, GuidInfo, GuidInfoRecord, LinearForwardingRecord, MulticastForwardingRecord,
    PKeyTable, PKeyTableRecord, SmInfo, SmInfoRecord, SwitchInfoRecord,
};
use ferrib_wire::mad::sa::{LinkRecord, NodeRecord, PortInfoRecord, Query};
use ferrib_wire::mad::smp::PortInfo;
use ferrib_wire::mad::{Attribute, Mad, Status};
use ferrib_wire::{Guid, Lid};

use super::{Answer, found, matching};
use crate::sa::MATCH_CAPABILITY_BITS;
use crate::sm::routes;
use crate::sm::subnet::{Endpoint, SWITCH, Subnet};

/// The subnet as one port may see it.
struct Sight<'a> {
    subnet: &'a Subnet,
    requester: &'a Endpoint,
}

pub(super) fn find(
    subnet: &Subnet,
    requester: &Endpoint,
    request: &Mad,
    sm: (Lid, SmInfo),
) -> Answer {
    let sight = Sight { subnet, requester };
    let endpoints = sight.endpoints().map(|(_, endpoint)| endpoint);
    match request.attribute_id() {
        NodeRecord::ID => matching(request, endpoints.map(node)),
        GuidInfoRecord::ID => matching(request, endpoints.map(guids)),
        PKeyTableRecord::ID => matching(request, sight.endpoints().flat_map(pkeys)),
        PortInfoRecord::ID => sight.ports(request),
        LinkRecord::ID => matching(request, sight.links()),
        SmInfoRecord::ID => matching(request, [SmInfoRecord::new().with_lid(sm.0).with_info(sm.1)]),
        _ => sight.switch_records(request),
    }
}

fn port_number(link: u8, endpoint: &Endpoint) -> u8 {
    if link == SWITCH { 0 } else { endpoint.node.local_port() }
}

fn node(endpoint: &Endpoint) -> NodeRecord {
    let record = NodeRecord::new().with_lid(endpoint.lid()).with_info(endpoint.node);
    record.with_description(endpoint.description)
}

fn guids(endpoint: &Endpoint) -> GuidInfoRecord {
    let guids = std::array::from_fn(|n| if n == 0 { endpoint.guid() } else { Guid(0) });
    GuidInfoRecord::new().with_lid(endpoint.lid()).with_table(GuidInfo::new().with_guids(guids))
}

fn pkeys((link, endpoint): (u8, &Endpoint)) -> impl Iterator<Item = PKeyTableRecord> {
    let record = PKeyTableRecord::new().with_lid(endpoint.lid());
    let record = record.with_port(port_number(link, endpoint));
    endpoint.pkeys.chunks(32).zip(0..).map(move |(pkeys, block)| {
        let pkeys = std::array::from_fn(|n| pkeys.get(n).copied().unwrap_or_default());
        record.with_block(block).with_table(PKeyTable::new().with_pkeys(pkeys))
    })
}

impl Sight<'_> {
    fn endpoints(&self) -> impl Iterator<Item = (u8, &Endpoint)> {
        let all = self.subnet.endpoints.iter().map(|(&link, endpoint)| (link, endpoint));
        all.filter(|(_, endpoint)| self.requester.sees(endpoint))
    }

    fn switch_lid(&self) -> Lid {
        self.subnet.endpoints.get(&SWITCH).map(Endpoint::lid).unwrap_or_default()
    }

    fn ports(&self, request: &Mad) -> Answer {
        let record = |lid, port, info: PortInfo| {
            PortInfoRecord::new().with_lid(lid).with_port(port).with_info(info.with_m_key(0))
        };
        let ends =
            self.endpoints().map(|(link, end)| record(end.lid(), port_number(link, end), end.port));
        let links = self.subnet.links.iter().map(|(&n, &info)| record(self.switch_lid(), n, info));

        let field = PortInfoRecord::INFO.then(PortInfo::CAPABILITIES);
        let query = Query::from_mad(request).without(PortInfoRecord::OPTIONS.mask());
        let bits = query.get(field).filter(|_| request.modifier() & MATCH_CAPABILITY_BITS != 0);
        let query = if bits.is_some() { query.without(field.mask()) } else { query };
        let records = ends.chain(links).filter(query.matcher());
        found(
            request,
            records.filter(|port| port.info().capabilities().contains(bits.unwrap_or_default())),
        )
    }

    fn links(&self) -> impl Iterator<Item = LinkRecord> {
        let link = |from: (Lid, u8), to: (Lid, u8)| {
            let record = LinkRecord::new().with_from_lid(from.0).with_from_port(from.1);
            record.with_to_lid(to.0).with_to_port(to.1)
        };
        self.endpoints().filter(|&(port, _)| port != SWITCH).flat_map(move |(port, endpoint)| {
            let near = (self.switch_lid(), port);
            let far = (endpoint.lid(), endpoint.node.local_port());
            [link(near, far), link(far, near)]
        })
    }

    fn switch_records(&self, request: &Mad) -> Answer {
        let subnet = self.subnet;
        let lid = self.switch_lid();
        match request.attribute_id() {
            SwitchInfoRecord::ID => matching(
                request,
                [SwitchInfoRecord::new().with_lid(lid).with_info(routes::settings(subnet))],
            ),
            LinearForwardingRecord::ID => {
                let record = LinearForwardingRecord::new().with_lid(lid);
                let blocks = routes::unicast(subnet).into_iter();
                matching(
                    request,
                    blocks.map(|(block, table)| record.with_block(block).with_table(table)),
                )
            }
            MulticastForwardingRecord::ID => {
                let records =
                    routes::multicast(subnet).into_iter().map(|((block, position), table)| {
                        let record =
                            MulticastForwardingRecord::new().with_lid(lid).with_block(block);
                        record.with_position(position).with_table(table)
                    });
                matching(request, records)
            }
            _ => Err(Status::UNSUPPORTED),
        }
    }
}
