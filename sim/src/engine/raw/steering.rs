//! A flow table: groups that each have a mask, and entries that each drop or forward.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use etherparse::IpNumber;
use ferrib_hca::mlx5::layout::{CreateFlowGroupIn, MATCH_OUTER_HEADERS, MatchHeaders};
use ferrib_wire::packet::Frame;

use super::offload::Packet;
use crate::engine::table::Table;
use crate::verdict::{Refusal, Status, require};

// The syndromes by which real firmware reports these two mistakes.
const EMPTY_MASK: u32 = 0x7e_1580;
const OUTSIDE_MASK: u32 = 0x3a_d328;

pub(in crate::engine) struct FlowTable {
    len: u32,
    pub(in crate::engine) level: u8,
    /// Where a frame goes that no entry matches.
    pub(in crate::engine) miss: Destination,
    pub(in crate::engine) groups: Table<Group>,
    entries: BTreeMap<u32, Entry>,
}

pub(in crate::engine) struct Group {
    indices: RangeInclusive<u32>,
    mask: MatchHeaders,
}

struct Entry {
    group: u32,
    value: MatchHeaders,
    target: Target,
}

/// What an entry does with a frame.
#[derive(Clone, Copy)]
pub(in crate::engine) struct Target {
    pub(in crate::engine) to: Destination,
    pub(in crate::engine) flow_tag: u32,
}

#[derive(Clone, Copy)]
pub(in crate::engine) enum Destination {
    Drop,
    Tir(u32),
    Table(u32),
}

impl FlowTable {
    pub(in crate::engine) fn new(log_len: u8, level: u8, miss: Destination) -> Self {
        Self {
            len: 1 << log_len,
            level,
            miss,
            groups: Table::new("flow group", 1),
            entries: BTreeMap::new(),
        }
    }

    pub(in crate::engine) fn add_group(
        &mut self,
        request: &CreateFlowGroupIn,
    ) -> Result<u32, Refusal> {
        let (first, last) = (request.start_flow_index(), request.end_flow_index());
        let overlaps =
            |other: &Group| first <= *other.indices.end() && *other.indices.start() <= last;
        let free = first <= last && last < self.len && !self.groups.iter().any(overlaps);
        require!(free, BadParameter, "entries {first} to {last} are taken, or beyond the table");
        let mask = *request.match_criteria().outer_headers();
        let enable = request.match_criteria_enable();
        let empty = mask == MatchHeaders::new();
        if enable == MATCH_OUTER_HEADERS && empty {
            let reason = "the group enables headers whose mask is zero";
            return Err(Refusal::new(Status::BadParameter, reason).with_syndrome(EMPTY_MASK));
        }
        let expected = if empty { 0 } else { MATCH_OUTER_HEADERS };
        require!(enable == expected, BadParameter, "match_criteria_enable does not suit the mask");
        self.groups.insert(self.len, |_| Group { indices: first..=last, mask })
    }

    pub(in crate::engine) fn add_entry(
        &mut self,
        index: u32,
        group: u32,
        value: MatchHeaders,
        target: Target,
    ) -> Result<(), Refusal> {
        let Group { indices, mask } = self.groups.find(group)?;
        require!(indices.contains(&index), BadIndex, "entry {index} is not in its group");
        require!(!self.entries.contains_key(&index), ResourceBusy, "entry {index} is in use");
        if !matches(&value, mask, &value) {
            let reason = "the entry has bits outside its group's mask";
            return Err(Refusal::new(Status::BadParameter, reason).with_syndrome(OUTSIDE_MASK));
        }
        self.groups.hold(group);
        self.entries.insert(index, Entry { group, value, target });
        Ok(())
    }

    pub(in crate::engine) fn target(&mut self, index: u32) -> Result<&mut Target, Refusal> {
        self.entries.get_mut(&index).map(|entry| &mut entry.target).ok_or_else(|| missing(index))
    }

    /// Returns where the entry led.
    pub(in crate::engine) fn remove_entry(&mut self, index: u32) -> Result<Destination, Refusal> {
        let entry = self.entries.remove(&index).ok_or_else(|| missing(index))?;
        self.groups.release(entry.group);
        Ok(entry.target.to)
    }

    /// The target of the first entry that matches, or else that of a miss.
    pub(super) fn steer(&self, headers: &MatchHeaders) -> Target {
        let is_match = |entry: &&Entry| {
            self.groups
                .get(entry.group)
                .is_some_and(|group| matches(headers, &group.mask, &entry.value))
        };
        let found = self.entries.values().find(is_match);
        found.map_or(Target { to: self.miss, flow_tag: 0 }, |entry| entry.target)
    }
}

fn missing(index: u32) -> Refusal {
    Refusal::new(Status::BadIndex, format!("there is no entry {index}"))
}

fn matches(headers: &MatchHeaders, mask: &MatchHeaders, value: &MatchHeaders) -> bool {
    let masked = headers.bytes().iter().zip(mask.bytes()).map(|(byte, mask)| byte & mask);
    masked.eq(value.bytes().iter().copied())
}

pub(super) fn headers_of(frame: &Frame, packet: Option<&Packet>, bytes: &[u8]) -> MatchHeaders {
    let split = |[high @ .., e, f]: [u8; 6]| (u32::from_be_bytes(high), u16::from_be_bytes([e, f]));
    let (source, destination) =
        (split(frame.ethernet.source()), split(frame.ethernet.destination()));
    let mut headers = *MatchHeaders::new()
        .set_smac_47_16(source.0)
        .set_smac_15_0(source.1)
        .set_dmac_47_16(destination.0)
        .set_dmac_15_0(destination.1)
        .set_ethertype(frame.ether_type())
        .set_cvlan_tag(frame.vlan.is_some())
        .set_first_vid(frame.vlan.map_or(0, |tag| tag.id()));
    let Some(packet) = packet else { return headers };
    let octets = |address| match address {
        IpAddr::V4(address) => address.to_ipv6_compatible().octets(),
        IpAddr::V6(address) => address.octets(),
    };
    headers.set_ip_version(if packet.source.is_ipv4() { 4 } else { 6 });
    headers.set_ip_protocol(packet.protocol.0).set_frag(packet.is_fragment);
    headers.set_source_ip(&octets(packet.source)).set_destination_ip(&octets(packet.destination));
    match (packet.protocol, packet.ports(bytes)) {
        (IpNumber::TCP, Some([from, to])) => *headers.set_tcp_sport(from).set_tcp_dport(to),
        (_, Some([from, to])) => *headers.set_udp_sport(from).set_udp_dport(to),
        (_, None) => headers,
    }
}
