//! The way through an Ethernet switch: learn each sender's port, and flood the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use ferrib_wire::packet::Ethernet;
use zerocopy::FromBytes;

use super::{OwnedPacket, Router};
use crate::fabric::naming;
use crate::fabric::region::Region;
use crate::fabric::tables::{SWITCH, Tables};

/// Beyond this, addresses are not learnt, and frames for them are flooded.
const MAX_ADDRESSES: usize = 8192;

pub(super) struct Bridge {
    up: BTreeSet<u8>,
    addresses: BTreeMap<[u8; 6], u8>,
    tables: Arc<Region<Tables>>,
}

impl Bridge {
    pub fn new(tables: Arc<Region<Tables>>) -> Self {
        Self { up: BTreeSet::new(), addresses: BTreeMap::new(), tables }
    }

    fn learn(&mut self, mac: [u8; 6], port: u8) {
        let is_group = mac[0] & 1 != 0;
        let fits = self.addresses.len() < MAX_ADDRESSES || self.addresses.contains_key(&mac);
        if !is_group && fits && self.addresses.insert(mac, port) != Some(port) {
            self.tables.set_mac(mac, port);
        }
    }
}

impl Router for Bridge {
    fn route(&mut self, ingress: u8, packet: &mut OwnedPacket, _: Instant) -> Vec<u8> {
        let Ok((header, _)) = Ethernet::read_from_prefix(&packet.bytes) else { return Vec::new() };
        self.learn(header.source(), ingress);
        match self.addresses.get(&header.destination()) {
            Some(&port) => vec![port],
            None => self.up.iter().copied().filter(|port| *port != ingress).collect(),
        }
    }

    fn link_changed(&mut self, port: u8, node: &str, up: bool) {
        if up {
            self.up.insert(port);
            self.learn(naming::mac(node), port);
        } else {
            self.up.remove(&port);
            for (mac, _) in self.addresses.extract_if(.., |_, at| *at == port) {
                self.tables.set_mac(mac, SWITCH);
            }
        }
    }

    fn is_open(&self, port: u8) -> bool {
        self.up.contains(&port)
    }
}
