//! The state of the adapter's one port. Firmware and the SMA write it; the engine reads it.

use ferrib_wire::{Gid, Guid, Lid, Mtu, PKey};

use crate::Profile;
use crate::fabric::Link;

/// The port's number in commands, events and SMPs.
pub(crate) const PORT_NUMBER: u8 = 1;
pub(crate) const PKEY_TABLE_LEN: usize = 128;
pub(crate) const GUID_TABLE_LEN: usize = 8;
pub(crate) const ROCE_TABLE_LEN: usize = 256;

/// The logical state, numbered as in PortInfo. An Ethernet port is only ever down or active.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PortState {
    Down = 1,
    /// Only SMPs pass.
    Init = 2,
    /// Data is received but not sent.
    Armed = 3,
    Active = 4,
}

/// A change that the driver hears of, numbered as the subtypes of the port change event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PortEvent {
    Down = 1,
    Active = 4,
    Initialized = 5,
    Lid = 6,
    PKey = 7,
    Guid = 8,
    ClientReregister = 9,
}

#[derive(Debug)]
pub(crate) struct Port {
    pub(crate) ethernet: bool,
    pub(crate) state: PortState,
    pub(crate) lid: Lid,
    pub(crate) lmc: u8,
    /// The neighbour MTU on InfiniBand; on Ethernet, the largest path MTU that fits a frame.
    pub(crate) mtu: Mtu,
    pub(crate) gid_prefix: u64,
    /// Entry 0 is the port GUID. The subnet manager may assign the others.
    pub(crate) guids: [Guid; GUID_TABLE_LEN],
    pub(crate) pkeys: [PKey; PKEY_TABLE_LEN],
    pub(crate) counters: Counters,
    pub(crate) mac: [u8; 6],
    /// The longest Ethernet frame, with its VLAN tag and frame check sequence.
    pub(crate) frame_limit: usize,
    pub(crate) roce_enabled: bool,
    pub(crate) roce_addresses: Vec<Option<RoceAddress>>,
}

/// One entry of the table that SET_ROCE_ADDRESS fills. Only RoCE v2 is modelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RoceAddress {
    /// An IPv4 address is v4-mapped.
    pub(crate) gid: Gid,
    pub(crate) mac: [u8; 6],
    pub(crate) vlan: Option<u16>,
}

/// Running totals beside the link's own. Those who report them narrow and saturate them as their format demands.
#[derive(Clone, Debug, Default)]
pub(crate) struct Counters {
    /// Packets that were malformed.
    pub(crate) receive_errors: u64,
    /// Packets that were not sent, because the port was not active.
    pub(crate) transmit_discards: u64,
    pub(crate) pkey_violations: u64,
    pub(crate) qkey_violations: u64,
    /// SMPs for which QP0 had no buffer.
    pub(crate) vl15_dropped: u64,
}

impl Port {
    /// The port as it is after a reset.
    pub(crate) fn new(profile: &Profile, link: &Link) -> Self {
        let mut guids = [Guid(0); GUID_TABLE_LEN];
        guids[0] = profile.guid.unwrap_or(link.guid());
        let mut pkeys = [PKey(0); PKEY_TABLE_LEN];
        pkeys[0] = PKey::DEFAULT;
        Self {
            ethernet: profile.ethernet,
            state: PortState::Down,
            lid: Lid(0),
            lmc: 0,
            mtu: Mtu::Bytes4096,
            gid_prefix: Gid::DEFAULT_PREFIX,
            guids,
            pkeys,
            counters: Counters::default(),
            mac: link.mac(),
            frame_limit: 1522,
            roce_enabled: false,
            roce_addresses: vec![None; if profile.ethernet { ROCE_TABLE_LEN } else { 0 }],
        }
    }

    pub(crate) fn guid(&self) -> Guid {
        self.guids[0]
    }

    /// Whether a unicast LID is one of the port's 2^LMC.
    #[inline]
    pub(crate) fn has_lid(&self, lid: Lid) -> bool {
        lid.get() >> self.lmc == self.lid.get() >> self.lmc
    }

    /// The GID at `index`, if that entry is populated.
    pub(crate) fn gid(&self, index: usize) -> Option<Gid> {
        if self.ethernet {
            return self.roce_address(index).map(|address| address.gid);
        }
        let guid = self.guids.get(index).filter(|guid| guid.get() != 0)?;
        Some(Gid::new(self.gid_prefix, *guid))
    }

    pub(crate) fn has_gid(&self, gid: Gid) -> bool {
        let len = if self.ethernet { ROCE_TABLE_LEN } else { GUID_TABLE_LEN };
        (0..len).any(|index| self.gid(index) == Some(gid))
    }

    pub(crate) fn roce_address(&self, index: usize) -> Option<&RoceAddress> {
        self.roce_addresses.get(index)?.as_ref()
    }
}
