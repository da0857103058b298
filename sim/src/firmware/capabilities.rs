//! What the adapter says that it can do, and the little of it that a driver may change.

use std::collections::BTreeMap;

use ferrib_hca::mlx5::layout::capability_type::{
    ATOMIC, ETHERNET, FLOW_TABLE, GENERAL, GENERAL_2, ROCE,
};
use ferrib_hca::mlx5::layout::{
    AtomicCaps, CmdHcaCap, CmdHcaCap2, Description, EthernetCaps, FlowTableCaps, Layout,
    QueryHcaCapIn, QueryHcaCapOut, RoceCap, SetHcaCapIn, atomic_operation, inline_mode_capability,
    port_type, read_bits, roce_l3_type, roce_version, write_bits,
};
use ferrib_wire::packet::Udp;
use zerocopy::IntoBytes;

use super::call::{Call, Outcome};
use crate::board::Board;
use crate::engine::limits;
use crate::port::ROCE_TABLE_LEN;
use crate::verdict::{Refusal, Status, require};
use crate::{Card, Profile};

/// In `op_mod`, below the type: the values in force rather than the greatest.
const CURRENT: u16 = 1;
/// The value of `cmdif_checksum` at which firmware verifies signatures.
const VERIFY_SIGNATURES: u8 = 3;

/// The greatest general capabilities. Limits are a real ConnectX-4's; features are those modelled.
const COMMON: &[(&str, u64)] = &[
    ("num_ports", 1),
    ("rc", 1),
    ("uc", 1),
    ("ud", 1),
    ("xrc", 1),
    ("atomic", 1),
    ("qkv", 1),
    ("pkv", 1),
    ("block_lb_mc", 1),
    ("set_deth_sqpn", 1),
    ("vport_counters", 1),
    ("fast_teardown", 1),
    ("cqe_version", 1),
    ("sctr_data_cqe", 1),
    ("cq_moderation", 1),
    ("relaxed_ordering_write", 1),
    ("relaxed_ordering_read", 1),
    ("cmdif_checksum", VERIFY_SIGNATURES as u64),
    ("stat_rate_support", 1),
    ("local_ca_ack_delay", 16),
    ("log_max_qp", 18),
    ("log_max_qp_sz", 15),
    ("log_max_cq", 24),
    ("log_max_cq_sz", 22),
    ("log_max_eq", 8),
    ("log_max_eq_sz", 22),
    ("log_max_srq", 23),
    ("log_max_srq_sz", 15),
    ("log_max_rmp", 23),
    ("log_max_wq_sz", 15),
    ("log_max_mkey", 24),
    ("log_max_mrw_sz", 64),
    ("log_max_klm_list_size", 16),
    ("log_max_pd", 24),
    ("log_max_xrcd", 24),
    ("log_max_msg", 30),
    ("log_max_ra_req_qp", 4),
    ("log_max_ra_res_qp", 4),
    ("log_max_mcg", 21),
    ("max_qp_mcg", 48),
    ("max_wqe_sz_sq", 1024),
    ("max_wqe_sz_rq", 512),
    ("log_pg_sz", 12),
    ("uar_sz", 5),
    ("log_uar_page_sz", 4),
    ("log_bf_reg_size", 9),
    ("cq_resize", 1),
    ("imaicl", 1),
    ("max_indirection", limits::INDIRECTION as u64),
];

const INFINIBAND_ONLY: &[(&str, u64)] = &[("apm", 1)];

const ETHERNET_ONLY: &[(&str, u64)] = &[
    ("roce", 1),
    ("eth_net_offloads", 1),
    ("nic_flow_table", 1),
    ("log_max_transport_domain", 16),
    ("log_max_rq", 23),
    ("log_max_sq", 23),
    ("log_max_tir", 23),
    ("log_max_tis", 23),
    ("log_max_rqt", 16),
    ("log_max_rqt_size", limits::LOG_RQT_LEN as u64),
    ("max_qp_cnt", 255),
    ("log_max_current_mc_list", 14),
    ("log_max_current_uc_list", 10),
    ("log_max_vlan_list", 12),
];

/// Those of the function that manages the switch inside an Ethernet adapter.
const ESWITCH_MANAGER: &[(&str, u64)] =
    &[("eswitch_manager", 1), ("uplink_follow", 1), ("log_max_l2_table", 16)];

/// What is in force after a reset, where that is less than the greatest.
const AT_RESET: &[(&str, u64)] =
    &[("log_max_qp", 14), ("cmdif_checksum", 1), ("log_uar_page_sz", 0), ("uar_4k", 0)];

/// The objects that came with ISSI 1, which read as absent until then.
const HIDDEN_AT_ISSI_0: &[(&str, u64)] = &[
    ("log_max_rmp", 0),
    ("log_max_rq", 0),
    ("log_max_sq", 0),
    ("log_max_tir", 0),
    ("log_max_tis", 0),
];

const SETTABLE: &[&str] = &[
    "log_max_qp",
    "pkey_table_size",
    "cmdif_checksum",
    "log_uar_page_sz",
    "uar_4k",
    "cache_line_128byte",
    "log_max_current_uc_list",
    "num_vhca_ports",
    "release_all_pages",
    "mkey_by_name",
    "dct",
    "roce",
    "sw_r_roce_src_udp_port",
    "qp_ooo_transmit_default",
];

/// The replies to QUERY_HCA_CAP, by `op_mod`.
pub(super) struct Capabilities(BTreeMap<u16, Vec<u8>>);

impl Capabilities {
    pub(super) fn new(board: &Board) -> Self {
        let profile = &board.profile;
        let mut pages = Self(BTreeMap::new());
        pages.add_defaults(profile);
        for page in &profile.capability_pages {
            pages.0.insert(page.op_mod, page.bytes.clone());
        }
        for current in [0, CURRENT] {
            let general = pages.0.entry(GENERAL << 1 | current).or_default();
            general.resize(general.len().max(CmdHcaCap::LEN), 0);
            assign(general, &identity(profile));
            if board.other.is_some() {
                assign(general, &[("num_ports", 2)]);
            }
            for (name, value) in &profile.capabilities {
                if !assign(general, &[(name, *value)]) {
                    board.verdicts.unproven(format!("the profile's capability {name} is unknown"));
                }
            }
        }
        pages
    }

    fn add_defaults(&mut self, profile: &Profile) {
        let mut greatest = CmdHcaCap::new();
        assign(greatest.as_mut_bytes(), COMMON);
        assign(
            greatest.as_mut_bytes(),
            if profile.ethernet { ETHERNET_ONLY } else { INFINIBAND_ONLY },
        );
        let card = profile.card.traits();
        assign(greatest.as_mut_bytes(), card.capabilities);
        greatest
            .set_device_frequency_khz(card.timer_khz)
            .set_device_frequency_mhz(card.timer_khz / 1000);
        if profile.ethernet && (profile.uplink_down || profile.refuses_optional_commands) {
            assign(greatest.as_mut_bytes(), ESWITCH_MANAGER);
        }
        greatest.set_driver_version(greatest.driver_version() || profile.refuses_optional_commands);
        let mut current = greatest;
        assign(current.as_mut_bytes(), AT_RESET);
        self.add(GENERAL, greatest, current);
        if greatest.hca_cap_2() {
            let more = *CmdHcaCap2::new().set_umr_log_entity_size_5(card.max_log_page >= 32);
            self.add(GENERAL_2, more, more);
        }

        let mut atomic = AtomicCaps::new();
        atomic.set_atomic_operations(atomic_operation::COMPARE_SWAP | atomic_operation::FETCH_ADD);
        // Bit n stands for operands of 2^n bytes.
        atomic.set_atomic_size_qp(1 << 3).set_supports_host_endianness(true);
        self.add(ATOMIC, *{ atomic }.set_req_endianness_mode(1), atomic);
        if profile.ethernet {
            let mut roce = RoceCap::new();
            roce.set_l3_type(roce_l3_type::BOTH_CAPABILITIES);
            roce.set_roce_version(1 << roce_version::V2)
                .set_r_roce_dest_udp_port(Udp::ROCE_V2_PORT);
            roce.set_r_roce_min_src_udp_port(0xc000).set_r_roce_max_src_udp_port(0xffff);
            roce.set_roce_address_table_size(ROCE_TABLE_LEN as u16);
            roce.set_fl_rc_qp_when_roce_enabled(true).set_qp_ts_format(greatest.sq_ts_format());
            self.add(ROCE, *{ roce }.set_sw_r_roce_src_udp_port(true), roce);
            let mut offloads = EthernetCaps::new();
            offloads.set_csum_cap(true).set_vlan_cap(true).set_self_lb_en_modifiable(true);
            offloads.set_max_lso_cap(limits::LOG_LSO_LEN).set_rss_ind_tbl_cap(limits::LOG_RQT_LEN);
            if !card.needs_inline_headers {
                offloads
                    .set_wqe_inline_mode(inline_mode_capability::NOT_REQUIRED)
                    .set_wqe_vlan_insert(true);
            }
            self.add(ETHERNET, offloads, offloads);

            let mut steering = FlowTableCaps::new();
            (steering.receive_mut())
                .set_ft_support(true)
                .set_flow_modify_en(true)
                .set_modify_root(true)
                .set_identified_miss_table_mode(true)
                .set_flow_table_modify(true)
                .set_log_max_ft_size(limits::LOG_FLOW_TABLE_LEN)
                .set_log_max_ft_num(limits::LOG_FLOW_TABLES)
                .set_max_ft_level(u8::MAX);
            self.add(FLOW_TABLE, steering, steering);
        }
    }

    fn add<T: Layout>(&mut self, kind: u16, greatest: T, current: T) {
        self.0.insert(kind << 1, greatest.as_bytes().to_vec());
        self.0.insert(kind << 1 | CURRENT, current.as_bytes().to_vec());
    }

    fn page(&self, op_mod: u16) -> &[u8] {
        self.0.get(&op_mod).map_or(&[], Vec::as_slice)
    }

    pub(super) fn current(&self) -> CmdHcaCap {
        CmdHcaCap::parse(self.page(GENERAL << 1 | CURRENT))
    }

    pub(super) fn roce(&self) -> RoceCap {
        RoceCap::parse(self.page(ROCE << 1 | CURRENT))
    }

    pub(super) fn verifies_signatures(&self) -> bool {
        self.current().cmdif_checksum() == VERIFY_SIGNATURES
    }

    pub(super) fn has_host_endian_atomics(&self) -> bool {
        AtomicCaps::parse(self.page(ATOMIC << 1 | CURRENT)).req_endianness_mode() != 0
    }

    pub(super) fn query(&self, issi: u16, call: &mut Call) -> Outcome {
        let request: QueryHcaCapIn = call.request();
        require!(!request.other_function(), BadParameter, "there is no other function");
        let kind = request.op_mod() >> 1;
        let page = self.page(request.op_mod());
        require!(!page.is_empty(), BadOperation, "there are no capabilities of type {kind}");
        let mut reply = QueryHcaCapOut::new();
        reply.capability_mut().iter_mut().zip(page).for_each(|(to, from)| *to = *from);
        if kind == GENERAL && issi == 0 {
            assign(reply.capability_mut(), HIDDEN_AT_ISSI_0);
        }
        call.output.iter_mut().zip(reply.as_bytes()).for_each(|(to, from)| *to = *from);
        Ok(())
    }

    pub(super) fn set(&mut self, call: &Call) -> Outcome {
        let request: SetHcaCapIn = call.request();
        require!(!request.other_function(), BadParameter, "there is no other function");
        let op_mod = request.op_mod();
        let wanted = request.capability();
        let known = op_mod & CURRENT == 0 && self.0.contains_key(&op_mod);
        let changed = match op_mod >> 1 {
            GENERAL if known => self.edited(op_mod, CmdHcaCap::DESCRIPTION, wanted)?,
            ROCE if known => self.edited(op_mod, RoceCap::DESCRIPTION, wanted)?,
            ATOMIC if known => self.with_atomic_mode(AtomicCaps::parse(wanted))?,
            _ => return Err(Refusal::new(Status::BadOperation, format!("op_mod is {op_mod}"))),
        };
        self.0.insert(op_mod | CURRENT, changed);
        Ok(())
    }

    /// The current page with `wanted`'s changes, which must be settable and within the greatest.
    fn edited(&self, op_mod: u16, layout: &Description, wanted: &[u8]) -> Result<Vec<u8>, Refusal> {
        let mut page = self.page(op_mod | CURRENT).to_vec();
        for leaf in layout.leaves() {
            let read = |bytes| read_bits(bytes, leaf.offset, leaf.width);
            let name = &leaf.path;
            let value = read(wanted);
            let limit = read(self.page(op_mod));
            let hidden = value == 0 && HIDDEN_AT_ISSI_0.iter().any(|entry| entry.0 == name);
            if hidden || value == read(self.page(op_mod | CURRENT)) {
                continue;
            }
            require!(SETTABLE.contains(&name.as_str()), BadParameter, "{name} cannot be changed");
            require!(value <= limit, ExceedsLimit, "{name} is {value}, and at most {limit}");
            write_bits(&mut page, leaf.offset, leaf.width, value);
        }
        Ok(page)
    }

    /// Linux sends this one field and zeros for the rest.
    fn with_atomic_mode(&self, wanted: AtomicCaps) -> Result<Vec<u8>, Refusal> {
        let mut atomic = AtomicCaps::parse(self.page(ATOMIC << 1 | CURRENT));
        let mode = wanted.req_endianness_mode();
        let offered = mode <= u8::from(atomic.supports_host_endianness());
        require!(offered, BadParameter, "atomic byte order {mode} is not offered");
        Ok(atomic.set_req_endianness_mode(mode).bytes().to_vec())
    }
}

/// The capabilities that follow from what the function is, whichever card the rest came from.
fn identity(profile: &Profile) -> [(&'static str, u64); 3] {
    let kind = if profile.ethernet { port_type::ETHERNET } else { port_type::INFINIBAND };
    let ib_virt = !profile.ethernet
        && (profile.ib_virt || profile.virtual_function || profile.card != Card::ConnectX4);
    [
        ("port_type", kind.into()),
        ("ib_virt", ib_virt.into()),
        ("page_request_disable", profile.virtual_function.into()),
    ]
}

/// Sets general capabilities by name, and returns whether every name is known.
fn assign(page: &mut [u8], values: &[(&str, u64)]) -> bool {
    let fields = CmdHcaCap::DESCRIPTION.fields;
    values.iter().all(|&(name, value)| {
        let field = fields.iter().find(|field| field.name == name);
        field.inspect(|field| write_bits(page, field.offset, field.width, value)).is_some()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_default_names_a_capability() {
        let identity = identity(&Profile::default());
        let newer = Card::ConnectX7.traits().capabilities;
        for table in [
            COMMON,
            newer,
            INFINIBAND_ONLY,
            ETHERNET_ONLY,
            ESWITCH_MANAGER,
            AT_RESET,
            HIDDEN_AT_ISSI_0,
            &identity,
        ] {
            assert!(assign(&mut [0; CmdHcaCap::LEN], table), "{table:?}");
        }
    }
}
