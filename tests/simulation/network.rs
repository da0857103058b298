//! IPoIB: the server echoes packets, which may be lost or repeated but never changed or uncounted.
//! Now and then a rival on the client asks for the server's address.

use std::net::Ipv4Addr;
use std::time::Duration;

use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use fastrand::Rng;
use ferrib::ipoib::{Interface, InterfaceBuilder, Mode, Packets, Status};
use ferrib::verbs::Port;
use tokio::runtime::Handle;

use super::{CLIENT, Outcome, SERVER, Sabotage, Workload};
use crate::rig::noise;

pub const ADDRESSES: [Ipv4Addr; 2] =
    [Ipv4Addr::new(198, 51, 100, 1), Ipv4Addr::new(198, 51, 100, 2)];

struct Host {
    interface: Interface,
    packets: Packets,
    sent: u64,
}

impl Host {
    fn send(&mut self, packet: &[u8]) {
        self.sent += u64::from(self.packets.send(packet).is_ok());
    }

    /// The number and the size of the next packet from the side `from`.
    fn receive(&self, from: usize) -> Option<(u16, usize)> {
        // Those that are not UDP are the interface's own reports of packets that were too big.
        std::iter::from_fn(|| self.packets.receive(Duration::ZERO).ok()?).find_map(|bytes| {
            let TransportSlice::Udp(udp) = SlicedPacket::from_ip(&bytes).unwrap().transport? else {
                return None;
            };
            let (number, len) = (udp.source_port(), udp.payload().len());
            assert!(bytes == packet(from, number, len), "packet {number} is damaged");
            Some((number, len))
        })
    }
}

pub struct Network {
    modes: [Mode; 2],
    hosts: [Option<Host>; 2],
    echoes: u64,
    client: Option<Port>,
    rival: Option<Interface>,
    /// Whether there has been a rival since one was last refused in a calm.
    is_contested: bool,
    /// What happens to the end of one packet, in the counters.
    pub sabotage: Option<Sabotage>,
}

impl Network {
    pub fn new(seed: u64) -> Self {
        let mode = |bit: u64| if seed & bit == 0 { Mode::Connected } else { Mode::Datagram };
        Self {
            modes: [mode(4), mode(8)],
            hosts: [None, None],
            echoes: 0,
            client: None,
            rival: None,
            is_contested: false,
            sabotage: None,
        }
    }

    /// In a storm its probes may be lost, or the server be down. In a calm it must be refused.
    fn step_rival(&mut self, random: Option<&mut Rng>) {
        let is_calm = random.is_none();
        let is_due = random.map_or(self.is_contested, |random| random.u8(..64) == 0);
        match self.rival.as_ref().map(Interface::status) {
            None if is_due => {
                let started = self.client.as_ref().map(|port| describe(port, SERVER).start());
                self.rival = started.and_then(Result::ok).map(|(interface, _)| interface);
                self.is_contested = true;
            }
            Some(status @ (Status::Up { .. } | Status::Failed(_))) => {
                self.is_contested &= !(is_calm && is_refusal(&status));
                self.rival = None;
            }
            _ => {}
        }
    }
}

fn describe(port: &Port, side: usize) -> InterfaceBuilder {
    Interface::builder(port).address(format!("{}/24", ADDRESSES[side]).parse().unwrap())
}

fn is_refusal(status: &Status) -> bool {
    matches!(status, Status::Failed(why) if why.contains("already in use"))
}

/// A UDP packet whose data follow from its port number.
fn packet(from: usize, number: u16, len: usize) -> Vec<u8> {
    let (source, destination) = (ADDRESSES[from].octets(), ADDRESSES[1 - from].octets());
    let mut bytes = Vec::new();
    let headers = PacketBuilder::ipv4(source, destination, 64).udp(number, 9);
    headers.write(&mut bytes, &noise(len, number.into())).unwrap();
    bytes
}

impl Workload for Network {
    fn start(&mut self, side: usize, port: &Port, _: &Handle) -> Outcome {
        if self.hosts[side].as_ref().is_some_and(|host| is_refusal(&host.interface.status())) {
            assert!(side == SERVER && self.is_contested, "an address that nobody has is refused");
            self.stop(side);
        }
        if side == CLIENT {
            self.client = Some(port.clone());
        }
        if self.hosts[side].is_none() {
            let (interface, packets) = describe(port, side).mode(self.modes[side]).start()?;
            self.hosts[side] = Some(Host { interface, packets, sent: 0 });
        }
        Ok(())
    }

    fn stop(&mut self, side: usize) {
        if side == CLIENT {
            self.rival = None;
            self.client = None;
        }
        if let Some(Host { interface, sent, .. }) = self.hosts[side].take() {
            let mut counters = interface.stop();
            match self.sabotage.take_if(|_| counters.completed > 0) {
                Some(Sabotage::Duplicate) => counters.completed += 1,
                Some(Sabotage::Lose) => counters.completed -= 1,
                // IP promises no order.
                Some(Sabotage::Reorder) | None => {}
            }
            let ended = counters.completed + counters.failed + counters.dropped();
            assert!(counters.accepted >= sent, "a packet was never counted: {counters}");
            assert!(ended == counters.accepted, "a packet did not end exactly once: {counters}");
        }
    }

    fn step(&mut self, mut random: Option<&mut Rng>) {
        self.step_rival(random.as_deref_mut());
        if let Some(server) = &mut self.hosts[SERVER] {
            while let Some((number, len)) = server.receive(CLIENT) {
                server.send(&packet(SERVER, number, len));
            }
        }
        let Some(client) = &mut self.hosts[CLIENT] else { return };
        self.echoes += std::iter::from_fn(|| client.receive(SERVER)).count() as u64;
        if let Some(random) = random {
            let largest = if random.u8(..8) == 0 { 9000 } else { 500 };
            client.send(&packet(CLIENT, random.u16(..), random.usize(..largest)));
        }
    }

    fn successes(&self) -> u64 {
        self.echoes
    }

    fn unsettled(&self) -> Option<String> {
        if self.is_contested {
            return Some("lets a rival have the server's address".into());
        }
        let mut counters = self.hosts.iter().flatten().map(|host| host.interface.counters());
        counters.find(|it| it.pending() > 0).map(|it| format!("has packets pending: {it}"))
    }
}
