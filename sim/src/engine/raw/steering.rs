//! A flow table: groups that each have a mask, and entries that each forward to a TIR.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use ferrib_hca::mlx5::layout::{CreateFlowGroupIn, MATCH_OUTER_HEADERS, MatchHeaders};
use ferrib_wire::packet::{Ethernet, Frame, Grh, Ipv4};
use zerocopy::FromBytes;

use crate::engine::table::Table;
use crate::verdict::{Refusal, Status, require};

// The syndromes by which real firmware reports these two mistakes.
const EMPTY_MASK: u32 = 0x7e_1580;
const OUTSIDE_MASK: u32 = 0x3a_d328;

pub(in crate::engine) struct FlowTable {
    len: u32,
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
    pub(in crate::engine) tir: u32,
    pub(in crate::engine) flow_tag: u32,
}

impl FlowTable {
    pub(in crate::engine) fn new(log_len: u8) -> Self {
        Self { len: 1 << log_len, groups: Table::new("flow group", 1), entries: BTreeMap::new() }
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

    /// Returns whether the entry matches every frame.
    pub(in crate::engine) fn add_entry(
        &mut self,
        index: u32,
        group: u32,
        value: MatchHeaders,
        target: Target,
    ) -> Result<bool, Refusal> {
        let Group { indices, mask } = self.groups.find(group)?;
        require!(indices.contains(&index), BadIndex, "entry {index} is not in its group");
        require!(!self.entries.contains_key(&index), ResourceBusy, "entry {index} is in use");
        if !matches(&value, mask, &value) {
            let reason = "the entry has bits outside its group's mask";
            return Err(Refusal::new(Status::BadParameter, reason).with_syndrome(OUTSIDE_MASK));
        }
        let catches_all = *mask == MatchHeaders::new();
        self.groups.hold(group);
        self.entries.insert(index, Entry { group, value, target });
        Ok(catches_all)
    }

    /// Returns the entry's TIR.
    pub(in crate::engine) fn remove_entry(&mut self, index: u32) -> Result<u32, Refusal> {
        let missing = || Refusal::new(Status::BadIndex, format!("there is no entry {index}"));
        let entry = self.entries.remove(&index).ok_or_else(missing)?;
        self.groups.release(entry.group);
        Ok(entry.target.tir)
    }

    /// The target of the first entry that matches.
    pub(super) fn steer(&self, frame: &Frame, payload: &[u8]) -> Option<Target> {
        let headers = headers_of(frame, payload);
        let is_match = |entry: &&Entry| {
            self.groups
                .get(entry.group)
                .is_some_and(|group| matches(&headers, &group.mask, &entry.value))
        };
        self.entries.values().find(is_match).map(|entry| entry.target)
    }
}

fn matches(headers: &MatchHeaders, mask: &MatchHeaders, value: &MatchHeaders) -> bool {
    let masked = headers.bytes().iter().zip(mask.bytes()).map(|(byte, mask)| byte & mask);
    masked.eq(value.bytes().iter().copied())
}

fn headers_of(frame: &Frame, payload: &[u8]) -> MatchHeaders {
    let [high @ .., e, f] = frame.ethernet.destination();
    let ip = match frame.ether_type() {
        Ethernet::IPV4 => Ipv4::read_from_prefix(payload).ok().map(|(ip, _)| (4, ip.protocol())),
        Ethernet::IPV6 => Grh::read_from_prefix(payload).ok().map(|(ip, _)| (6, ip.next_header())),
        _ => None,
    };
    let (version, protocol) = ip.unwrap_or_default();
    *MatchHeaders::new()
        .set_dmac_47_16(u32::from_be_bytes(high))
        .set_dmac_15_0(u16::from_be_bytes([e, f]))
        .set_ethertype(frame.ether_type())
        .set_cvlan_tag(frame.vlan.is_some())
        .set_first_vid(frame.vlan.map_or(0, |tag| tag.id()))
        .set_ip_version(version)
        .set_ip_protocol(protocol)
}
