//! One whole life of our driver, with the objects and settings that Linux is given in `life.c`.

use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::sync::Arc;

use ferrib_hca::Result;
use ferrib_hca::attributes::{Access, Address, GlobalRoute, Peer, QpKind, Sending};
use ferrib_hca::provider::{self, KeyConfig, Provider, Qp, QpConfig, RawQueue, Transition};
use ferrib_hca::runtime::{Runtime, Signal};
use ferrib_sim::internal::{CommandRecord, FabricExt, ProfileExt};
use ferrib_sim::{Fabric, LinkLayer, Profile};
use ferrib_wire::mad::Rate;
use ferrib_wire::mad::smp::Capabilities;
use ferrib_wire::{Gid, Guid, Lid, Mac, Mtu, Psn, QKey, Qpn};

/// Linux's adapter has this name too, on its own fabric, and so the same addresses.
pub const NODE: &str = "node";
pub const OWN_IPS: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(198, 51, 100, 1)];
/// That of the second address.
pub const VLAN: u16 = 7;
pub const PEER_IP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 7);
pub const PEER_MAC: Mac = Mac([2, 0, 0, 0, 0, 7]);

const GROUP: Gid = Gid::new(0xff12 << 48, Guid(1));
const QKEY: QKey = QKey(0x1234);

/// The commands that a model with this profile gets from us.
pub fn commands(profile: Profile, link: LinkLayer) -> Vec<CommandRecord> {
    // A model that works late has its link up before the driver looks, and then gets no PAOS query.
    let profile = profile.late_work(false);
    let runtime = Runtime::virtual_time(1);
    let monitor = profile.monitor();
    monitor.log_commands();
    let fabric = Fabric::builder().layer(link).runtime(runtime.clone()).build().expect("a fabric");
    let bus = Arc::new(fabric.adapter(NODE, profile).expect("an adapter"));
    provider::open(bus, runtime).and_then(|adapter| live(&adapter)).expect("our driver's life");
    assert_eq!(monitor.verdicts(), []);
    monitor.take_commands()
}

fn live(adapter: &Arc<dyn Provider>) -> Result<()> {
    adapter.gid(1, 0)?;
    adapter.pkeys(1)?;
    adapter.node_description()?;
    for capability in [Capabilities::CM, Capabilities::SM] {
        adapter.set_capabilities(1, capability, Capabilities::empty())?;
    }
    for capability in [Capabilities::SM, Capabilities::CM] {
        adapter.set_capabilities(1, Capabilities::empty(), capability)?;
    }

    let link = adapter.port(1)?.link_layer;
    let _raw_queue = (link == LinkLayer::Ethernet).then(|| set_up_roce(adapter)).transpose()?;
    let ordinary = |qp| ordinary(qp, link);

    let (pd, cq) = (adapter.create_pd()?, adapter.create_cq(63)?);
    cq.moderate(16, 100)?;
    let eventfd = Signal::new().expect("an eventfd");
    adapter.create_cq_with_vector(63, eventfd.as_fd())?.moderate(16, 100)?;
    let relaxed = KeyConfig::whole(Arc::new(adapter.dma().alloc(4096, 4096)?), Access::all());
    let mut relaxed = adapter.create_key(&pd, KeyConfig { is_relaxed: true, ..relaxed })?;
    adapter.disable_key(&mut *relaxed)?;
    let mut key = adapter.create_key(
        &pd,
        KeyConfig::whole(Arc::new(adapter.dma().alloc(4096, 4096)?), Access::all()),
    )?;
    let _free_key = adapter
        .attributes()
        .fast_registration
        .then(|| adapter.create_unbound_key(&pd))
        .transpose()?;
    adapter.disable_key(&mut *key)?;
    // libmlx5 doubles the size that it is asked for.
    let srq = adapter.create_srq(&pd, 16, 1)?;
    srq.set_limit(2).and_then(|()| srq.limit())?;

    let config = |kind| QpConfig {
        kind,
        port: 1,
        send_cq: cq.clone(),
        receive_cq: cq.clone(),
        // Each makes a ring of 16 WQEBBs.
        send_depth: match kind {
            QpKind::Reliable => 5,
            QpKind::Unreliable => 16,
            _ => 8,
        },
        receive_depth: 16,
        max_sges: 1,
        max_inline: 0,
        inline_receives: true,
        srq: None,
        sends_as_qp1: false,
    };
    ordinary(adapter.create_qp(&pd, config(QpKind::Reliable))?)?;
    ordinary(adapter.create_qp(&pd, QpConfig { srq: Some(srq), ..config(QpKind::Reliable) })?)?;
    ordinary(adapter.create_qp(&pd, config(QpKind::Unreliable))?)?;
    ordinary(adapter.create_qp(&pd, config(QpKind::Datagram))?)?;
    let sized =
        |kind, send_depth, receive_depth| QpConfig { send_depth, receive_depth, ..config(kind) };
    if link == LinkLayer::Ethernet {
        return special(adapter.create_qp(&pd, sized(QpKind::Gsi, 128, 512))?, QKey::GSI);
    }
    special(adapter.create_qp(&pd, sized(QpKind::Smi, 128, 512))?, QKey(0))?;
    special(adapter.create_qp(&pd, sized(QpKind::Gsi, 0, 512))?, QKey::GSI)?;
    let sender = QpConfig { sends_as_qp1: true, ..sized(QpKind::Datagram, 128, 0) };
    special(adapter.create_qp(&pd, sender)?, QKey::GSI)
}

/// What a port with IP addresses needs. Linux's first address is its link-local one.
fn set_up_roce(adapter: &Arc<dyn Provider>) -> Result<Box<dyn RawQueue>> {
    adapter.set_ethernet_mtu(1, 1500)?;
    adapter.set_roce_address(1, 1, Some(OWN_IPS[0].into()), None)?;
    adapter.set_roce_address(1, 2, Some(OWN_IPS[1].into()), Some(VLAN))?;
    adapter.set_roce_address(1, 2, None, None)?;
    adapter.create_raw_queue(1, &[])
}

fn ordinary(qp: Box<dyn Qp>, link: LinkLayer) -> Result<()> {
    let mut route = GlobalRoute::new(Gid::link_local(Guid(7)));
    (route.traffic_class, route.flow_label) = (8, 5);
    let (address, mtu, pkey_index) = if link == LinkLayer::Ethernet {
        route.gid = Gid(PEER_IP.to_ipv6_mapped().octets());
        route.source_index = 1;
        (Address::ethernet(route, PEER_MAC), Mtu::Bytes1024, 0)
    } else {
        (Address::new(Lid(9)).with_global(route), Mtu::Bytes2048, 1)
    };
    let mut address = address.with_service_level(2);
    address.rate = Some(Rate::at_most(40_000));
    let mut peer = Peer::new(address, Qpn::new(0x4321), Psn::new(0x56_789a), mtu);
    (peer.responder_resources, peer.min_rnr_timer) = (4, 12);
    let mut sending = Sending::new(Psn::new(77));
    (sending.ack_timeout, sending.retries, sending.rnr_retries, sending.initiator_depth) =
        (14, 6, 7, 2);

    let (init, kind) =
        (Transition::Init { pkey_index, qkey: QKEY, access: Access::all() }, qp.kind());
    qp.transition(&init)?;
    qp.transition(&init)?;
    qp.transition(&Transition::ReadyToReceive(kind.is_connected().then_some(peer)))?;
    qp.transition(&Transition::ReadyToSend(sending))?;
    qp.transition(&Transition::Update {
        qkey: Some(QKEY),
        access: Some(Access::all()),
        min_rnr_timer: Some(12),
    })?;
    qp.query()?;
    if kind == QpKind::Datagram {
        qp.attach(GROUP)?;
    }
    qp.transition(&Transition::Error)
}

/// As Linux's MAD layer starts its queue pairs.
fn special(qp: Box<dyn Qp>, qkey: QKey) -> Result<()> {
    qp.transition(&Transition::Init { pkey_index: 0, qkey, access: Access::empty() })?;
    qp.transition(&Transition::ReadyToReceive(None))?;
    qp.transition(&Transition::ReadyToSend(Sending::new(Psn::new(0))))
}
