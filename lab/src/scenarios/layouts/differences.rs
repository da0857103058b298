//! Every way in which our commands and WQEs may differ from Linux's. One that is listed in vain fails.

use super::sequences::Substitution;
use super::wqes::FieldDifference;

/// Numbers that the firmware hands out, addresses and tags. They must be set, or not, alike.
pub const CHOSEN: &[&str] = &[
    "uar",
    "uar_page",
    "eq_number",
    "c_eqn_or_apu_element",
    "pd",
    "cqn",
    "cqn_snd",
    "cqn_rcv",
    "qpn",
    "rmpn",
    "srqn_rmpn_xrqn",
    "mkey_index",
    "mkey_7_0",
    "dbr_addr",
    "start_addr",
    "transport_domain",
    "tisn",
    "tis_num_0",
    "tirn",
    "rqn",
    "inline_rqn",
    "sqn",
    "table_id",
    "group_id",
    "counter_set_id",
];

/// How the commands' names start; the fields, with our values; and why. "sent" is a whole command.
pub type Allowance = (&'static str, &'static [&'static str], &'static str);

pub const ALLOWED: &[Allowance] = &[
    (
        "SET_HCA_CAP",
        &["log_max_qp=0x12"],
        "that is Linux's default too, but the guest uses a small profile to skip 6,000 cached keys",
    ),
    (
        "ACCESS_REG op_mod=0x1 register_id=0x5006",
        &["sent"],
        "a port that is down may be switched off; rdma-core's test of its VFIO driver uses PAOS too",
    ),
    (
        "CREATE_EQ",
        &["eq_context_entry.log_eq_size=0xd", "list_bytes=1024"],
        "the CQs that have no vector share one queue, where Linux has one for each processor",
    ),
    (
        "CREATE_EQ",
        &["eq_context_entry.intr=0x2", "eq_context_entry.log_eq_size=0x8", "list_bytes=32"],
        "a CQ's own queue has the next vector, and holds the events of no other",
    ),
    (
        "CREATE_MKEY memory_key_mkey_entry.free=0x1",
        &["memory_key_mkey_entry.translations_octword_size=0x4"],
        "a few large pages cover any buffer of ours, where ib_srp lists hundreds of small ones",
    ),
    (
        "CREATE_QP",
        &["qpc.xrcd=0", "qpc.srqn_rmpn_xrqn=0"],
        "mlx5_ib names a placeholder XRC domain and SRQ; mlx5_core's own queue pairs name none",
    ),
    (
        "CREATE_QP",
        &["qpc.fre=0x1", "qpc.rlky=0x1", "qpc.user_index=0xffffff"],
        "ours are like the kernel's own, such as QP0 and QP1 here, and unlike those of libmlx5",
    ),
    ("RST2INIT_QP", &["qpc.rlky=0x1"], "the same"),
    (
        "CREATE_QP qpc.st=0xc",
        &["qpc.log_sq_size=0x2", "list_bytes=8", "qpc.latency_sensitive=0"],
        "our UMR queue has one request at a time, and rings the same register as our other queues",
    ),
];

const CREATE_COMMAND_EQ: &str = "CREATE_EQ event_bitmask=00000000000004";
const CREATE_PAGE_EQ: &str = "CREATE_EQ event_bitmask=00000000000008";
const CREATE_ASYNC_EQ: &str = "CREATE_EQ event_bitmask=00000000001f02be";
const DESTROY_COMMAND_EQ: &str = "DESTROY_EQ event_bitmask=00000000000004";
const DESTROY_PAGE_EQ: &str = "DESTROY_EQ event_bitmask=00000000000008";
const DESTROY_ASYNC_EQ: &str = "DESTROY_EQ event_bitmask=00000000001f02be";

/// Where our sequences of commands differ. The rows of one sequence apply in this order.
pub const SEQUENCES: &[Substitution] = &[
    Substitution {
        sequence: "boot",
        linux: &["QUERY_HCA_CAP op_mod=0x6", "SET_HCA_CAP op_mod=0x6"],
        ours: &["SET_HCA_CAP op_mod=0x6"],
        reason: "Linux also fetches the maximum atomic capabilities, but decides by the current ones",
    },
    Substitution {
        sequence: CREATE_COMMAND_EQ,
        linux: &["CREATE_EQ", "DESTROY_EQ"],
        ours: &[],
        reason: "we poll for the end of each command, as Linux does until it has this queue",
    },
    Substitution {
        sequence: "event queues",
        linux: &[CREATE_COMMAND_EQ, CREATE_ASYNC_EQ, CREATE_PAGE_EQ],
        ours: &[CREATE_PAGE_EQ, CREATE_ASYNC_EQ],
        reason: "the queue for page requests is our first, since any later command may need pages",
    },
    Substitution {
        sequence: "event queues",
        linux: &[DESTROY_PAGE_EQ, DESTROY_ASYNC_EQ, DESTROY_COMMAND_EQ],
        ours: &[DESTROY_ASYNC_EQ, DESTROY_PAGE_EQ],
        reason: "and our last, likewise",
    },
    Substitution {
        sequence: "event queues",
        linux: &["CREATE_EQ", "DESTROY_EQ"],
        ours: &["CREATE_EQ", "CREATE_EQ", "DESTROY_EQ", "DESTROY_EQ"],
        reason: "a CQ has its own, where Linux gives this guest's one processor one for all",
    },
    Substitution {
        sequence: "CREATE_QP qpc.st=0x2",
        linux: &["QUERY_QP", "ATTACH_TO_MCG", "QP_2ERR", "QUERY_QP", "DETACH_FROM_MCG"],
        ours: &["ATTACH_TO_MCG", "QP_2ERR", "DETACH_FROM_MCG"],
        reason: "Linux's is_valid_mcast_lid asks for the queue pair's port, which we remember",
    },
    Substitution {
        sequence: "CREATE_QP qpc.st=0xc qpc.rq_type=0x3",
        linux: &["QP_2RST", "DESTROY_QP"],
        ours: &["DESTROY_QP"],
        reason: "mlx5_core, too, destroys a queue pair that is ready to send, in dr_destroy_qp",
    },
    Substitution {
        sequence: "ALLOC_XRCD",
        linux: &["ALLOC_XRCD", "DEALLOC_XRCD"],
        ours: &[],
        reason: "mlx5_ib names a placeholder XRC domain in its queue pairs, and we name none",
    },
    Substitution {
        sequence: "CREATE_XRC_SRQ",
        linux: &["CREATE_XRC_SRQ", "DESTROY_XRC_SRQ"],
        ours: &[],
        reason: "nor its placeholder SRQ",
    },
];

/// Where our WQEs differ.
pub const WQE_FIELDS: &[FieldDifference] = &[
    FieldDifference {
        request: "local invalidate",
        field: "ctrl.fm_ce_se",
        linux: "0",
        ours: "0x8",
        reason: "ours is signalled, since only its completion gives the buffer back",
    },
    FieldDifference {
        request: "fenced send",
        field: "ctrl.fm_ce_se",
        linux: "0x88",
        ours: "0x48",
        reason: "ours is the kernel's MLX5_FENCE_MODE_FENCE; libmlx5 always adds the small fence",
    },
];
