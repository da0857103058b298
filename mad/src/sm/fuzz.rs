//! Fuzzes the subnet manager and its SA, on a switch with three adapters that is played here.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use ferrib_fuzz::{Step, reached, run};
use ferrib_wire::internal::{
    ComponentMask, GuidInfoRecord, InformInfo, InformInfoRecord, LinearForwardingRecord,
    MulticastForwardingRecord, PKeyTableRecord, SmInfo, SmInfoRecord, SwitchInfo, SwitchInfoRecord,
    capabilities_notice, link_state_notice,
};
use ferrib_wire::mad::sa::*;
use ferrib_wire::mad::smp::{NodeInfo, NodeType, PortInfo, PortState};
use ferrib_wire::mad::{Attribute, ClassPortInfo, Mad, Notice, Record, Status, Trap};
use ferrib_wire::{Gid, Lid, Mtu, QKey, ServiceId};

use super::*;
use crate::cached_port::CachedPort;
use crate::dispatch::Dispatcher;
use crate::engine::{Destination, Engine};
use crate::{Address, Received, Retry};

/// Node 0 is the switch. Each other is cabled to the switch port of its number.
const MANAGER: u8 = 1;
const CLIENT: u8 = 2;
/// It shares no partition with the client.
const STRANGER: u8 = 3;

fn guid(node: u8) -> Guid {
    Guid(0x0002_c903_a5a5_a500 | u64::from(node))
}

fn address(node: u8) -> Address {
    Address::from_lid(Lid(u16::from(node) + 1))
}

fn cached(node: u8, state: PortState) -> CachedPort {
    let (lid, sm_lid, gid) = (address(node).lid, address(MANAGER).lid, Gid::link_local(guid(node)));
    CachedPort { number: 1, state, lid, sm_lid, gid, ..CachedPort::default() }
}

fn trap(notice: &Notice) -> Mad {
    Mad::request::<Notice>(Class::SMP_LID, Method::TRAP).with_attribute(notice)
}

/// Every port after a reset, by its node and its number on the switch.
fn fresh_ports() -> BTreeMap<(u8, u8), PortInfo> {
    let mut info = PortInfo::new().with_state(PortState::INIT).with_width_active(2);
    info.set_speed_active(4).set_mtu_capacity(Some(Mtu::Bytes4096));
    let ends = (0..=STRANGER).map(|node| ((node, 0), info.with_lid(address(node).lid)));
    ends.chain((1..=STRANGER).map(|port| ((0, port), info))).collect()
}

struct Fabric {
    now: Instant,
    manager: Dispatcher,
    client: Engine<()>,
    ports: BTreeMap<(u8, u8), PortInfo>,
    /// What is on its way to the manager.
    wire: VecDeque<(Address, Mad)>,
}

impl Fabric {
    fn new() -> Self {
        let limited = |other| [PKey(0x7fff), PKey(other)];
        let partitions =
            Partitions::default().others(limited(0x8001)).port(guid(STRANGER), limited(0x8002));
        let mut manager = Dispatcher::new(cached(MANAGER, PortState::ACTIVE), 0);
        manager.add(1, claims(), Box::new(Manager::new(partitions, crossbeam_channel::never())));
        let client = Engine::new(cached(CLIENT, PortState::ACTIVE), 0);
        Self { now: Instant::now(), manager, client, ports: fresh_ports(), wire: VecDeque::new() }
    }

    fn answer(&mut self, smp: &Mad) -> Option<Mad> {
        let node = [MANAGER, 0, smp.initial_path()[2]][usize::from(smp.hop_count())];
        let response = self.ports.get(&(node, 0)).map(|_| smp.response(Status::OK))?;
        Some(match (smp.method(), smp.attribute_id()) {
            (_, NodeInfo::ID) => {
                let (kind, ports) =
                    if node == 0 { (NodeType::SWITCH, STRANGER) } else { (NodeType::ADAPTER, 1) };
                let mut info = NodeInfo::new().with_node_type(kind).with_port_count(ports);
                info.set_port_guid(guid(node)).set_partition_capacity(32).set_local_port(1);
                response.with_attribute(&info)
            }
            (Method::GET, SwitchInfo::ID) => response.with_attribute(
                &SwitchInfo::new().with_linear_capacity(128).with_multicast_capacity(8),
            ),
            (method, PortInfo::ID) => {
                let number = if node == 0 { smp.modifier() as u8 } else { 0 };
                let (port, asked) = (self.ports.get_mut(&(node, number))?, smp.attribute());
                if method == Method::SET {
                    port.set_lid(PortInfo::lid(&asked)).set_neighbor_mtu(asked.neighbor_mtu());
                    port.set_state(port.state().max(asked.state()));
                }
                response.with_attribute(port)
            }
            _ => response,
        })
    }

    fn step(&mut self) -> Option<Instant> {
        let next = self.manager.step(self.now);
        while let Some((to, mad)) = self.manager.engine.next_transmit() {
            if to == Address::DIRECTED && !mad.method().is_response() {
                let answer = self.answer(&mad);
                self.wire.extend(answer.map(|answer| (to, answer)));
            } else if to == address(CLIENT) {
                let report = self.client.receive(self.now, address(MANAGER), mad);
                report.iter().for_each(|_| reached("report"));
            }
        }
        while let Some((_, mad)) = self.client.next_transmit() {
            self.wire.push_back((address(CLIENT), mad));
        }
        next
    }

    fn turn(&mut self) -> Option<Mad> {
        while self.step() == Some(self.now) && self.wire.is_empty() {}
        let (source, mad) = self.wire.pop_front()?;
        self.manager.receive(self.now, source, mad);
        Some(mad)
    }

    fn run(&mut self, duration: Duration) {
        let end = self.now + duration;
        for _ in 0..50_000 {
            if self.turn().is_none() {
                let Some(next) = self.step().filter(|&next| next <= end) else {
                    return self.now = end;
                };
                self.now = next;
            }
        }
        panic!("the subnet manager never falls silent");
    }

    fn ask(&mut self, request: Mad) -> Option<Received> {
        let id =
            self.client.request(self.now, Destination::Sa, request.into(), Retry::default(), ());
        self.run(Duration::ZERO);
        let mut outcomes = std::iter::from_fn(|| self.client.next_outcome());
        outcomes.find(|outcome| outcome.1 == id).map(|outcome| outcome.2.unwrap())
    }
}

/// Whatever the nodes have said, the manager brings them all up once they have been reset.
fn smp_target(input: &[u8]) {
    let mut fabric = Fabric::new();
    for Step { turns, pause, party, mad } in Step::all(input) {
        (0..turns).for_each(|_| _ = fabric.turn());
        if !pause.is_zero() {
            fabric.run(pause);
        }
        fabric.manager.receive(fabric.now, address(party), mad);
    }
    fabric.run(Duration::from_secs(12));
    let is_up =
        |(key, port): (&(u8, u8), &PortInfo)| *key == (0, 0) || port.state() == PortState::ACTIVE;
    reached(if fabric.ports.iter().all(is_up) { "up" } else { "misled" });
    for state in [PortState::DOWN, PortState::ACTIVE] {
        fabric.ports = fresh_ports();
        fabric.manager.port_changed(fabric.now, cached(MANAGER, state), false);
        fabric.run(Duration::ZERO);
    }
    assert!(fabric.ports.iter().all(is_up));
    let lids: BTreeSet<_> = (0..=STRANGER).map(|node| fabric.ports[&(node, 0)].lid()).collect();
    assert!(lids.len() == 4 && lids.iter().all(|lid| lid.is_unicast()), "{lids:?}");
}

#[test]
fn fuzz_what_nodes_tell_the_manager() {
    let mut fabric = Fabric::new();
    let answers = (0..).zip(std::iter::from_fn(|| fabric.turn()));
    let mut samples: Vec<_> = answers.map(|(turns, mad)| Step::sample(turns, 0, &mad)).collect();
    let lid = address(CLIENT).lid;
    for notice in [link_state_notice(lid), capabilities_notice(lid, Default::default())] {
        samples.extend([3, 30, 255].map(|turns| Step::sample(turns, CLIENT, &trap(&notice))));
    }
    samples.push(Step::sample(255, CLIENT, &Mad::request::<SmInfo>(Class::SMP_LID, Method::GET)));
    run(smp_target, &samples, 300, &["up"]);
}

/// Every request is answered at once, in whole records that tell nothing of other partitions.
fn sa_target(input: &[u8]) {
    let mut fabric = Fabric::new();
    fabric.run(Duration::ZERO);
    for Step { pause, mad, .. } in Step::all(input) {
        fabric.run(pause);
        let request = mad.with_base_version(1).with_class(Class::SA);
        if !claims().iter().any(|claim| claim.covers(&request)) {
            continue;
        }
        let answer = fabric.ask(request).expect("the SA is silent");
        let (mad, data) = (answer.mad(), answer.message().data());
        if mad.status() != Status::OK {
            reached("refused");
            continue;
        }
        reached(if request.method() == Method::SET { "stored" } else { "found" });
        let stride = usize::from(mad.attribute_offset()) * 8;
        assert!(!answer.message().is_long() || data.len() % stride == 0);
        if [NodeRecord::ID, PathRecord::ID, GuidInfoRecord::ID].contains(&mad.attribute_id()) {
            assert!(!data.windows(8).any(|bytes| bytes == guid(STRANGER).get().to_be_bytes()));
        }
    }
    let nodes = fabric.ask(table::<NodeRecord>()).unwrap();
    assert_eq!(nodes.message().data().len(), 3 * NodeRecord::SIZE.next_multiple_of(8));
}

fn table<R: Attribute>() -> Mad {
    Query::<R>::new().to_mad(Method::GET_TABLE)
}

#[test]
fn fuzz_what_ports_ask_the_administrator() {
    type Member = McMemberRecord;
    let (gid, pkey) = (Gid::link_local(guid(CLIENT)), PKey(0x8001));
    let service = Query::new().with(ServiceRecord::ID, ServiceId(7)).with(ServiceRecord::GID, gid);
    let service = service.with(ServiceRecord::LEASE, 2);
    let group = Query::new().with(Member::MGID, Gid::new(0xff12 << 48, Guid(1)));
    let group = group.with(Member::PORT_GID, gid).with(Member::JOIN_STATE, JoinState::FULL);
    let group = group.with(Member::QKEY, QKey(1)).with(Member::PKEY, pkey).with(Member::SL, 0);
    let group = group.with(Member::FLOW_LABEL, 0).with(Member::TRAFFIC_CLASS, 0);
    let path = Query::new().with(PathRecord::DGID, gid).with(PathRecord::MTU, Some(Mtu::Bytes512));
    let path = path.with(PathRecord::MTU_SELECTOR, Selector::GREATER);
    let mut info = InformInfo::new().with_generic(1).with_subscribe(1).with_trap(Trap::ANY);
    info.set_first_lid(Lid::PERMISSIVE).set_severity(u16::MAX).set_producer(u32::MAX);
    let subscribe = Mad::request::<InformInfo>(Class::SA, Method::SET).with_attribute(&info);
    let life = [Method::SET, Method::GET, Method::GET_TABLE, Method::DELETE];
    let scripts: [&[Mad]; _] = [
        &life.map(|method| service.to_mad(method)),
        &life.map(|method| group.to_mad(method)),
        &[
            group.to_mad(Method::SET),
            group.to_mad(Method::SET),
            table::<MulticastForwardingRecord>(),
        ],
        &[subscribe, group.to_mad(Method::SET), table::<InformInfoRecord>()],
        &[path.to_mad(Method::GET), table::<PathRecord>()],
        &[table::<NodeRecord>(), table::<GuidInfoRecord>(), table::<PKeyTableRecord>()],
        &[table::<PortInfoRecord>(), table::<LinkRecord>(), table::<SmInfoRecord>()],
        &[table::<LinearForwardingRecord>(), table::<SwitchInfoRecord>()],
        &[Query::<ClassPortInfo>::new().to_mad(Method::GET)],
    ];
    let input = |mads: &[Mad]| mads.iter().flat_map(|mad| Step::sample(0, 0, mad)).collect();
    let samples: [Vec<u8>; _] = scripts.map(input);
    run(sa_target, &samples, 400, &["found", "stored", "refused", "report"]);
}

#[test]
fn a_node_that_restarts_during_its_bring_up_is_not_activated_before_its_link() {
    let (mut fabric, ends) = (Fabric::new(), [(CLIENT, 0), (0, CLIENT)]);
    fabric.run(Duration::ZERO);
    let notice = capabilities_notice(address(CLIENT).lid, Default::default());
    fabric.manager.receive(fabric.now, address(CLIENT), trap(&notice));
    fabric.turn();
    fabric.ports.extend(ends.map(|end| (end, fresh_ports()[&end])));
    let states = |fabric: &Fabric| ends.map(|end| fabric.ports[&end].state());
    fabric.run(Duration::ZERO);
    assert_eq!(states(&fabric), [PortState::INIT; 2]);
    fabric.manager.receive(fabric.now, address(0), trap(&link_state_notice(Lid(1))));
    fabric.run(Duration::ZERO);
    assert_eq!(states(&fabric), [PortState::ACTIVE; 2]);
}
