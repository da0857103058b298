//! The further ways in which our commands may differ from Linux's on Ethernet.

use super::differences::Allowance;
use super::sequences::Substitution;

pub const ALLOWED: &[Allowance] = &[
    ("RST2INIT_QP", &["qpc.counter_set_id=0"], "Linux does the same where it has no counter sets"),
    (
        "CREATE_CQ",
        &["cq_context.log_cq_size=0x7", "list_bytes=16"],
        "the raw queue's CQ has room for both of its rings",
    ),
    (
        "CREATE_MKEY",
        &[
            "memory_key_mkey_entry.a=0",
            "memory_key_mkey_entry.rr=0",
            "memory_key_mkey_entry.rw=0",
            "memory_key_mkey_entry.len=0x180000",
            "memory_key_mkey_entry.log_page_size=0x15",
        ],
        "the raw queue has a local key to its own frames, where mlx5e has one to all memory",
    ),
    ("CREATE_RQ", &["ctx.flush_in_error_en=0"], "mlx5e's leave it off too"),
    ("CREATE_SQ", &["ctx.wq.log_wq_sz=0x6"], "its size"),
    (
        "CREATE_FLOW_TABLE",
        &["flow_table_context.level=0", "flow_table_context.log_size=0x7"],
        "we have one table, where Linux keeps levels for each of its users",
    ),
    (
        "CREATE_FLOW_GROUP",
        &["start_flow_index=0x1", "end_flow_index=0", "end_flow_index=0x2"],
        "our groups hold just their entries",
    ),
    (
        "SET_FLOW_TABLE_ENTRY",
        &[
            "flow_index=0x1",
            "flow_context.match_value.outer_headers.ethertype=0x86dd",
            "flow_context.match_value.outer_headers.ip_protocol=0x1",
            "flow_context.match_value.outer_headers.ip_protocol=0x3a",
        ],
        "ours are for ICMP and ICMPv6, where mlx5e has the same for TCP and UDP",
    ),
];

const PAOS: &str = "ACCESS_REG register_id=0x5006";
const PMTU: &str = "ACCESS_REG register_id=0x5003";
const VPORT_MTU: &str = "MODIFY_NIC_VPORT_CONTEXT field_select.mtu=0x1";
const ENABLE_ROCE: &str = "MODIFY_NIC_VPORT_CONTEXT field_select.roce_en=0x1";
const PROMISCUITY: &str = "MODIFY_NIC_VPORT_CONTEXT field_select.promisc=0x1";
const UNICAST_LIST: &str = "MODIFY_NIC_VPORT_CONTEXT field_select.addresses_list=0x1";
const MULTICAST_LIST: &str = "MODIFY_NIC_VPORT_CONTEXT field_select.addresses_list=0x1 nic_vport_context.allowed_list_type=0x1";
const VLAN_LIST: &str = "MODIFY_NIC_VPORT_CONTEXT field_select.addresses_list=0x1 nic_vport_context.allowed_list_type=0x2";

const fn running(
    linux: &'static [&'static str],
    ours: &'static [&'static str],
    reason: &'static str,
) -> Substitution {
    Substitution { sequence: "running", linux, ours, reason }
}

/// They apply in this order.
pub const ORDER: &[Substitution] = &[
    Substitution {
        sequence: "boot",
        linux: &["QUERY_HCA_CAP op_mod=0x3"],
        ours: &[],
        reason: "we ask for the offloads only when we need the raw queue",
    },
    Substitution {
        sequence: "boot",
        linux: &["QUERY_HCA_CAP op_mod=0xf"],
        ours: &[],
        reason: "and never for the limits of flow tables, since any card has room for ours",
    },
    running(&["ALLOC_Q_COUNTER"], &[], "we have no counter sets"),
    running(&["CREATE_RQT"], &[], "nor more than one receive queue"),
    running(&["MODIFY_TIR", "MODIFY_RQT"], &[], "the same"),
    running(&["DEALLOC_Q_COUNTER", "DESTROY_RQT"], &[], "the same"),
    running(
        &[
            "CREATE_FLOW_TABLE",
            "SET_FLOW_TABLE_ROOT",
            "ALLOC_TRANSPORT_DOMAIN",
            "CREATE_TIS",
            "CREATE_RQ",
            "MODIFY_RQ",
            "CREATE_TIR",
            "CREATE_FLOW_GROUP",
            "SET_FLOW_TABLE_ENTRY",
        ],
        &[],
        "Linux makes its tables when it loads, and we ours with the raw queue",
    ),
    running(
        &["CREATE_SQ", "MODIFY_SQ"],
        &[
            "ALLOC_TRANSPORT_DOMAIN",
            "CREATE_TIS",
            "CREATE_SQ",
            "MODIFY_SQ",
            "CREATE_RQ",
            "MODIFY_RQ",
            "CREATE_TIR",
            "CREATE_FLOW_TABLE",
            "CREATE_FLOW_GROUP",
            "SET_FLOW_TABLE_ENTRY",
            "SET_FLOW_TABLE_ROOT",
        ],
        "here, and full before it is the root; Linux too makes full tables the root, as it unloads",
    ),
    running(
        &[PAOS, PMTU, VPORT_MTU, ENABLE_ROCE],
        &[UNICAST_LIST, PMTU, VPORT_MTU, ENABLE_ROCE, PAOS],
        "we raise the link last; Linux raises it again when its interface comes up",
    ),
    running(
        &["SET_ROCE_ADDRESS"],
        &["SET_ROCE_ADDRESS", VLAN_LIST],
        "a VLAN comes with its address",
    ),
    running(
        &[UNICAST_LIST, MULTICAST_LIST, PROMISCUITY, VLAN_LIST],
        &[MULTICAST_LIST],
        "those two lists are set above, and we are never promiscuous",
    ),
];
