//! The state of one of the adapter's ports. Firmware and the SMA write it; the engine reads it.

use std::collections::BTreeMap;

use ferrib_hca::mlx5::layout::segments::CONGESTION_MARK;
use ferrib_wire::{Gid, Guid, Lid, Mtu, PKey};

use crate::Profile;
use crate::fabric::Link;

pub(crate) const PKEY_TABLE_LEN: usize = 128;
pub(crate) const GUID_TABLE_LEN: usize = 8;
pub(crate) const ROCE_TABLE_LEN: usize = 256;
/// The longest Ethernet frame that the port can be set to.
pub(crate) const MAX_FRAME: u16 = 10_000;
const DEFAULT_FRAME: u16 = 1522;
/// What a frame holds beside a RoCE packet's payload, at most.
const ROCE_OVERHEAD: usize = 22 + 96;
/// The GUID by which a port that needs a GRH reaches the subnet administrator.
const SA_WELL_KNOWN_GUID: Guid = Guid(0x0200_0000_0000_0002);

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
    /// Its number in commands, events and SMPs.
    pub(crate) number: u8,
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
    pub(crate) runs_sm: bool,
    pub(crate) counters: Counters,
    pub(crate) mac: [u8; 6],
    /// The longest Ethernet frame, with its VLAN tag and frame check sequence.
    pub(crate) frame_limit: usize,
    /// The two settings of which `frame_limit` is the lesser.
    pub(crate) physical_mtu: u16,
    pub(crate) vport_mtu: u16,
    pub(crate) filter: MacFilter,
    /// Whether a frame is dropped unless its WQE holds its Ethernet header.
    pub(crate) needs_inline_headers: bool,
    /// Whether the uplink's vport is down, and whether that alone keeps the link down.
    pub(crate) uplink_down: bool,
    pub(crate) awaits_uplink: bool,
    /// What CQEs have beside the path bits.
    pub(crate) congestion_mark: u8,
    /// Whether RoCE connections may force loopback.
    pub(crate) forced_loopback: bool,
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

/// The destinations that an Ethernet vport lets in, beside its own address.
#[derive(Debug, Default)]
pub(crate) struct MacFilter {
    pub(crate) all_unicast: bool,
    pub(crate) all_multicast: bool,
    pub(crate) unicast: Vec<[u8; 6]>,
    /// The broadcast address counts as one of these.
    pub(crate) multicast: Vec<[u8; 6]>,
    pub(crate) all_vlans: bool,
    pub(crate) vlans: Vec<u16>,
    /// What an e-switch manager has registered with the port's own switch, by index.
    pub(crate) l2_table: BTreeMap<u32, [u8; 6]>,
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
    /// Frames that are not RoCE: unicast, multicast and broadcast.
    pub(crate) frames_sent: [Traffic; 3],
    pub(crate) frames_received: [Traffic; 3],
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    pub(crate) packets: u64,
    pub(crate) bytes: u64,
}

impl Traffic {
    /// Counts a frame by the kind of its destination.
    pub(crate) fn count(kinds: &mut [Self; 3], frame: &[u8]) {
        let is_group = frame.first().is_some_and(|first| first & 1 != 0);
        let kind = &mut kinds[usize::from(is_group) + usize::from(frame.starts_with(&[0xff; 6]))];
        kind.packets += 1;
        kind.bytes += frame.len() as u64;
    }
}

impl Port {
    /// The port as it is after a reset.
    pub(crate) fn new(number: u8, profile: &Profile, link: &Link) -> Self {
        let mut guids = [Guid(0); GUID_TABLE_LEN];
        guids[0] = profile.guid.filter(|_| number == 1).unwrap_or(link.guid());
        let mut pkeys = [PKey(0); PKEY_TABLE_LEN];
        pkeys[0] = PKey::DEFAULT;
        Self {
            number,
            ethernet: profile.ethernet,
            state: PortState::Down,
            lid: Lid(0),
            lmc: 0,
            mtu: if profile.ethernet { path_mtu(DEFAULT_FRAME.into()) } else { Mtu::Bytes4096 },
            gid_prefix: Gid::DEFAULT_PREFIX,
            guids,
            pkeys,
            runs_sm: false,
            counters: Counters::default(),
            mac: link.mac(),
            frame_limit: DEFAULT_FRAME.into(),
            physical_mtu: DEFAULT_FRAME,
            vport_mtu: DEFAULT_FRAME,
            filter: MacFilter {
                all_multicast: profile.refuses_optional_commands,
                all_vlans: profile.refuses_optional_commands,
                ..MacFilter::default()
            },
            needs_inline_headers: profile.card.traits().needs_inline_headers,
            uplink_down: profile.ethernet && profile.uplink_down,
            awaits_uplink: false,
            congestion_mark: if profile.congestion_marks { CONGESTION_MARK } else { 0 },
            forced_loopback: false,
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
            || self.runs_sm && gid == Gid::new(self.gid_prefix, SA_WELL_KNOWN_GUID)
    }

    /// Whether the vport lets in a frame for `destination`.
    pub(crate) fn admits(&self, destination: [u8; 6]) -> bool {
        let MacFilter { all_unicast, all_multicast, unicast, multicast, l2_table, .. } =
            &self.filter;
        match destination[0] & 1 {
            0 if *all_unicast || destination == self.mac => true,
            0 => unicast.iter().chain(l2_table.values()).any(|mac| *mac == destination),
            _ => *all_multicast || multicast.contains(&destination),
        }
    }

    /// Linux lists each VLAN that it uses, so nothing shows that a vport admits others.
    pub(crate) fn admits_vlan(&self, id: u16) -> bool {
        id == 0 || self.filter.all_vlans || self.filter.vlans.contains(&id)
    }

    pub(crate) fn set_frame_limits(&mut self, physical_mtu: u16, vport_mtu: u16) {
        self.physical_mtu = physical_mtu;
        self.vport_mtu = vport_mtu;
        self.frame_limit = physical_mtu.min(vport_mtu).into();
        self.mtu = path_mtu(self.frame_limit);
    }

    pub(crate) fn roce_address(&self, index: usize) -> Option<&RoceAddress> {
        self.roce_addresses.get(index)?.as_ref()
    }
}

fn path_mtu(frame_limit: usize) -> Mtu {
    Mtu::within(frame_limit.saturating_sub(ROCE_OVERHEAD)).unwrap_or(Mtu::Bytes256)
}
