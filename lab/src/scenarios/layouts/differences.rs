//! Every way in which our commands may differ from Linux's.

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
];

/// How the commands' names start; the fields, with our values; and why. "sent" is a whole command.
pub const ALLOWED: &[(&str, &[&str], &str)] = &[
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
        "one queue takes all completion events, where Linux has one for each processor",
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
