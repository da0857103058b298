//! The raw verbs of the mlx5 driver on the model, below verbs.

mod bring_up;
mod dma;
mod ethernet;
mod failure;
mod host;
mod keys;
mod nonsense;
mod objects;
mod protocols;
mod traffic;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ferrib_hca::Result;
use ferrib_hca::attributes::{Access, Address, Event, GlobalRoute, Peer, QpKind, Sending};
use ferrib_hca::bus::Bus;
use ferrib_hca::dma::DmaMemory;
use ferrib_hca::mlx5::layout::Opcode;
use ferrib_hca::provider::{
    self, Cq, KeyConfig, Notification, Pd, Provider, Qp, QpConfig, Transition,
};
use ferrib_hca::runtime::Runtime;
use ferrib_sim::internal::{FabricExt, Monitor, ProfileExt};
use ferrib_sim::{Fabric, Profile};
use ferrib_wire::{Gid, Lid, Mtu, Psn, QKey, Qpn};

/// One model on a fabric with no subnet manager.
struct Bench {
    bus: Arc<ferrib_sim::internal::Adapter>,
    monitor: Monitor,
    fabric: Fabric,
}

impl Bench {
    fn new(profile: Profile) -> Self {
        Self::on(Fabric::builder().runtime(Runtime::virtual_time(1)).build().unwrap(), profile)
    }

    fn ethernet(profile: Profile) -> Self {
        let fabric = Fabric::builder().layer(ferrib_wire::LinkLayer::Ethernet);
        Self::on(fabric.runtime(Runtime::virtual_time(1)).build().unwrap(), profile)
    }

    fn on(fabric: Fabric, profile: Profile) -> Self {
        let profile = crate::rig::on_chosen_card(profile);
        let monitor = profile.monitor();
        monitor.log_commands();
        Self { bus: Arc::new(fabric.adapter("node", profile).unwrap()), monitor, fabric }
    }

    fn runtime(&self) -> &Runtime {
        self.fabric.runtime()
    }

    fn open(&self) -> Result<Arc<dyn Provider>> {
        provider::open(self.bus.clone(), self.runtime().clone())
    }

    /// Serves the adapter for a while, as its control task would.
    fn events(&self, adapter: &Arc<dyn Provider>, duration: Duration) -> Vec<Event> {
        let (mut events, end) = (Vec::new(), self.runtime().deadline(duration));
        while self.runtime().now() < end {
            let due = adapter.service(self.runtime().now(), &mut events);
            self.runtime().wait(&adapter.interrupts(), due.map_or(end, |due| due.min(end)));
        }
        let events = events.into_iter().filter_map(|notification| match notification {
            Notification::Event(event) => Some(event),
            Notification::Completion(_) | Notification::Notice(_) => None,
        });
        events.collect()
    }

    fn opcodes(&self) -> Vec<Opcode> {
        self.monitor.take_commands().iter().map(|command| Opcode(command.opcode)).collect()
    }

    fn is_bus_master(&self) -> bool {
        let mut command = [0; 2];
        self.bus.read_config(4, &mut command).unwrap();
        command != [0xff; 2] && command[0] & 4 != 0
    }

    #[track_caller]
    fn assert_blameless(&self) {
        assert_eq!(self.monitor.verdicts(), []);
    }
}

const GROUP: Gid = Gid([0xff, 0x12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1]);
const INIT: Transition = Transition::Init { pkey_index: 0, qkey: QKey::GSI, access: Access::all() };

fn config(kind: QpKind, cq: &Arc<dyn Cq>) -> QpConfig {
    QpConfig {
        kind,
        port: 1,
        send_cq: cq.clone(),
        receive_cq: cq.clone(),
        send_depth: 16,
        receive_depth: 16,
        max_sges: 1,
        max_inline: 0,
        inline_receives: false,
        srq: None,
        sends_as_qp1: false,
    }
}

/// A key to some of `memory`, whose addresses are its IOVAs.
fn part(memory: Arc<DmaMemory>, range: Range<usize>, access: Access) -> KeyConfig {
    KeyConfig { start: (memory.iova() + range.start).0, range, ..KeyConfig::whole(memory, access) }
}

fn peer() -> Peer {
    let route = GlobalRoute::new(Gid::link_local(7.into()));
    let address = Address::new(Lid::new(9)).with_service_level(2).with_global(route);
    let mut peer = Peer::new(address, Qpn::new(0x1234), Psn::new(0x56_789a), Mtu::Bytes2048);
    peer.responder_resources = 3;
    peer
}

fn sending() -> Sending {
    let mut sending = Sending::new(Psn::new(77));
    (sending.ack_timeout, sending.retries, sending.rnr_retries) = (14, 6, 7);
    sending.initiator_depth = 2;
    sending
}

fn ready_qp(
    adapter: &Arc<dyn Provider>,
    pd: &Arc<dyn Pd>,
    config: QpConfig,
) -> Result<Box<dyn Qp>> {
    let peer = config.kind.is_connected().then(peer);
    let qp = adapter.create_qp(pd, config)?;
    qp.transition(&INIT)?;
    qp.transition(&Transition::ReadyToReceive(peer))?;
    qp.transition(&Transition::ReadyToSend(sending()))?;
    Ok(qp)
}

/// One object of every kind, in use.
fn make_everything(adapter: &Arc<dyn Provider>) -> Result<impl Sized + use<>> {
    let (pd, cq) = (adapter.create_pd()?, adapter.create_cq(64)?);
    let memory = Arc::new(adapter.dma().alloc(10_000, 64)?);
    let keys = [
        adapter.create_key(&pd, part(memory, 100..9000, Access::REMOTE_WRITE))?,
        adapter.create_unbound_key(&pd)?,
    ];
    let srq = Some(adapter.create_srq(&pd, 8, 1)?);
    let mut qps = vec![
        ready_qp(adapter, &pd, config(QpKind::Datagram, &cq))?,
        ready_qp(adapter, &pd, config(QpKind::Unreliable, &cq))?,
        ready_qp(adapter, &pd, config(QpKind::Gsi, &cq))?,
        ready_qp(adapter, &pd, QpConfig { srq, ..config(QpKind::Reliable, &cq) })?,
    ];
    qps[0].attach(GROUP)?;
    if adapter.port(1)?.has_smi {
        qps.push(ready_qp(adapter, &pd, config(QpKind::Smi, &cq))?);
    }
    Ok((keys, qps))
}
