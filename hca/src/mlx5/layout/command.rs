//! The table of commands: each one's opcode, request and reply.

use std::fmt;
use std::marker::PhantomData;

use super::*;

/// The number of a command.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Opcode(pub u16);

impl Opcode {
    /// The opcode of the command that starts with `request`.
    pub fn of(request: &[u8]) -> Self {
        Self(CommandHeader::parse(request).opcode())
    }

    /// What is known of this command.
    pub fn info(self) -> Option<&'static CommandInfo> {
        COMMANDS.iter().find(|command| command.opcode == self)
    }
}

impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.info() {
            Some(info) => f.write_str(info.name),
            None => write!(f, "command {:#x}", self.0),
        }
    }
}

impl fmt::Debug for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An opcode that knows the types of its request and reply.
#[derive(Clone, Copy)]
pub struct Command<Request, Reply>(pub Opcode, PhantomData<(Request, Reply)>);

/// A row of [`COMMANDS`].
#[derive(Debug)]
pub struct CommandInfo {
    pub opcode: Opcode,
    /// The name in the adapter's manual.
    pub name: &'static str,
    /// What precedes `_in` and `_out` in the names of Linux's structures.
    pub stem: &'static str,
    pub request: &'static Description,
    pub reply: &'static Description,
}

macro_rules! commands {
    ($($name:ident = $code:literal, $stem:literal, $request:ident => $reply:ident;)*) => {
        impl Opcode {
            $(pub const $name: Self = Self($code);)*
        }

        $(pub const $name: Command<$request, $reply> = Command(Opcode::$name, PhantomData);)*

        /// Every command that is declared.
        pub static COMMANDS: &[CommandInfo] = &[$(CommandInfo {
            opcode: Opcode::$name,
            name: stringify!($name),
            stem: $stem,
            request: $request::DESCRIPTION,
            reply: $reply::DESCRIPTION,
        }),*];
    };
}

commands! {
    QUERY_HCA_CAP = 0x100, "query_hca_cap", QueryHcaCapIn => QueryHcaCapOut;
    QUERY_ADAPTER = 0x101, "query_adapter", PlainIn => QueryAdapterOut;
    INIT_HCA = 0x102, "init_hca", InitHcaIn => StatusOut;
    TEARDOWN_HCA = 0x103, "teardown_hca", TeardownHcaIn => TeardownHcaOut;
    ENABLE_HCA = 0x104, "enable_hca", EnableHcaIn => EnableHcaOut;
    DISABLE_HCA = 0x105, "disable_hca", EnableHcaIn => EnableHcaOut;
    QUERY_PAGES = 0x107, "query_pages", QueryPagesIn => QueryPagesOut;
    MANAGE_PAGES = 0x108, "manage_pages", ManagePagesIn => ManagePagesOut;
    SET_HCA_CAP = 0x109, "set_hca_cap", SetHcaCapIn => StatusOut;
    QUERY_ISSI = 0x10a, "query_issi", PlainIn => QueryIssiOut;
    SET_ISSI = 0x10b, "set_issi", SetIssiIn => StatusOut;
    SET_DRIVER_VERSION = 0x10d, "set_driver_version", SetDriverVersionIn => StatusOut;
    CREATE_MKEY = 0x200, "create_mkey", CreateMkeyIn => CreateMkeyOut;
    DESTROY_MKEY = 0x202, "destroy_mkey", DestroyMkeyIn => StatusOut;
    QUERY_SPECIAL_CONTEXTS = 0x203, "query_special_contexts", PlainIn => QuerySpecialContextsOut;
    CREATE_EQ = 0x301, "create_eq", CreateEqIn => CreateEqOut;
    DESTROY_EQ = 0x302, "destroy_eq", DestroyEqIn => StatusOut;
    CREATE_CQ = 0x400, "create_cq", CreateCqIn => CreateCqOut;
    DESTROY_CQ = 0x401, "destroy_cq", DestroyCqIn => StatusOut;
    QUERY_CQ = 0x402, "query_cq", QueryCqIn => QueryCqOut;
    MODIFY_CQ = 0x403, "modify_cq", ModifyCqIn => StatusOut;
    CREATE_QP = 0x500, "create_qp", CreateQpIn => CreateQpOut;
    DESTROY_QP = 0x501, "destroy_qp", QpIn => StatusOut;
    RST2INIT_QP = 0x502, "rst2init_qp", ModifyQpIn => StatusOut;
    INIT2RTR_QP = 0x503, "init2rtr_qp", ModifyQpIn => StatusOut;
    RTR2RTS_QP = 0x504, "rtr2rts_qp", ModifyQpIn => StatusOut;
    RTS2RTS_QP = 0x505, "rts2rts_qp", ModifyQpIn => StatusOut;
    SQERR2RTS_QP = 0x506, "sqerr2rts_qp", ModifyQpIn => StatusOut;
    QP_2ERR = 0x507, "qp_2err", QpIn => StatusOut;
    QP_2RST = 0x50a, "qp_2rst", QpIn => StatusOut;
    QUERY_QP = 0x50b, "query_qp", QueryQpIn => QueryQpOut;
    MAD_IFC = 0x50d, "mad_ifc", MadIfcIn => MadIfcOut;
    INIT2INIT_QP = 0x50e, "init2init_qp", ModifyQpIn => StatusOut;
    CREATE_XRC_SRQ = 0x705, "create_xrc_srq", CreateXrcSrqIn => CreateXrcSrqOut;
    DESTROY_XRC_SRQ = 0x706, "destroy_xrc_srq", DestroyXrcSrqIn => StatusOut;
    QUERY_XRC_SRQ = 0x707, "query_xrc_srq", QueryXrcSrqIn => QueryXrcSrqOut;
    ARM_XRC_SRQ = 0x708, "arm_xrc_srq", ArmXrcSrqIn => StatusOut;
    QUERY_VPORT_STATE = 0x750, "query_vport_state", QueryVportStateIn => QueryVportStateOut;
    MODIFY_VPORT_STATE = 0x751, "modify_vport_state", ModifyVportStateIn => StatusOut;
    QUERY_NIC_VPORT_CONTEXT = 0x754, "query_nic_vport_context", QueryNicVportContextIn => QueryNicVportContextOut;
    MODIFY_NIC_VPORT_CONTEXT = 0x755, "modify_nic_vport_context", ModifyNicVportContextIn => StatusOut;
    SET_ROCE_ADDRESS = 0x761, "set_roce_address", SetRoceAddressIn => StatusOut;
    QUERY_HCA_VPORT_CONTEXT = 0x762, "query_hca_vport_context", QueryHcaVportContextIn => QueryHcaVportContextOut;
    MODIFY_HCA_VPORT_CONTEXT = 0x763, "modify_hca_vport_context", ModifyHcaVportContextIn => StatusOut;
    QUERY_HCA_VPORT_GID = 0x764, "query_hca_vport_gid", QueryHcaVportGidIn => QueryHcaVportGidOut;
    QUERY_HCA_VPORT_PKEY = 0x765, "query_hca_vport_pkey", QueryHcaVportPkeyIn => QueryHcaVportPkeyOut;
    QUERY_VPORT_COUNTER = 0x770, "query_vport_counter", QueryVportCounterIn => QueryVportCounterOut;
    ALLOC_Q_COUNTER = 0x771, "alloc_q_counter", CommandHeader => AllocQCounterOut;
    DEALLOC_Q_COUNTER = 0x772, "dealloc_q_counter", DeallocQCounterIn => StatusOut;
    QUERY_Q_COUNTER = 0x773, "query_q_counter", QueryQCounterIn => QueryQCounterOut;
    ALLOC_PD = 0x800, "alloc_pd", CommandHeader => AllocPdOut;
    DEALLOC_PD = 0x801, "dealloc_pd", DeallocPdIn => StatusOut;
    ALLOC_UAR = 0x802, "alloc_uar", CommandHeader => AllocUarOut;
    DEALLOC_UAR = 0x803, "dealloc_uar", DeallocUarIn => StatusOut;
    ACCESS_REG = 0x805, "access_register", AccessRegisterIn => AccessRegisterOut;
    ATTACH_TO_MCG = 0x806, "attach_to_mcg", McgIn => StatusOut;
    DETACH_FROM_MCG = 0x807, "detach_from_mcg", McgIn => StatusOut;
    NOP = 0x80d, "nop", PlainIn => StatusOut;
    ALLOC_XRCD = 0x80e, "alloc_xrcd", CommandHeader => AllocXrcdOut;
    DEALLOC_XRCD = 0x80f, "dealloc_xrcd", DeallocXrcdIn => StatusOut;
    ALLOC_TRANSPORT_DOMAIN = 0x816, "alloc_transport_domain", CommandHeader => AllocTransportDomainOut;
    DEALLOC_TRANSPORT_DOMAIN = 0x817, "dealloc_transport_domain", DeallocTransportDomainIn => StatusOut;
    SET_L2_TABLE_ENTRY = 0x829, "set_l2_table_entry", SetL2TableEntryIn => StatusOut;
    DELETE_L2_TABLE_ENTRY = 0x82b, "delete_l2_table_entry", DeleteL2TableEntryIn => StatusOut;
    CREATE_TIR = 0x900, "create_tir", CreateTirIn => CreateTirOut;
    MODIFY_TIR = 0x901, "modify_tir", ModifyTirIn => StatusOut;
    DESTROY_TIR = 0x902, "destroy_tir", DestroyTirIn => StatusOut;
    CREATE_SQ = 0x904, "create_sq", CreateSqIn => CreateSqOut;
    MODIFY_SQ = 0x905, "modify_sq", ModifySqIn => StatusOut;
    DESTROY_SQ = 0x906, "destroy_sq", DestroySqIn => StatusOut;
    QUERY_SQ = 0x907, "query_sq", QuerySqIn => QuerySqOut;
    CREATE_RQ = 0x908, "create_rq", CreateRqIn => CreateRqOut;
    MODIFY_RQ = 0x909, "modify_rq", ModifyRqIn => StatusOut;
    DESTROY_RQ = 0x90a, "destroy_rq", DestroyRqIn => StatusOut;
    QUERY_RQ = 0x90b, "query_rq", QueryRqIn => QueryRqOut;
    CREATE_RMP = 0x90c, "create_rmp", CreateRmpIn => CreateRmpOut;
    MODIFY_RMP = 0x90d, "modify_rmp", ModifyRmpIn => StatusOut;
    DESTROY_RMP = 0x90e, "destroy_rmp", DestroyRmpIn => StatusOut;
    QUERY_RMP = 0x90f, "query_rmp", QueryRmpIn => QueryRmpOut;
    CREATE_TIS = 0x912, "create_tis", CreateTisIn => CreateTisOut;
    DESTROY_TIS = 0x914, "destroy_tis", DestroyTisIn => StatusOut;
    CREATE_RQT = 0x916, "create_rqt", CreateRqtIn => CreateRqtOut;
    MODIFY_RQT = 0x917, "modify_rqt", ModifyRqtIn => StatusOut;
    DESTROY_RQT = 0x918, "destroy_rqt", DestroyRqtIn => StatusOut;
    SET_FLOW_TABLE_ROOT = 0x92f, "set_flow_table_root", SetFlowTableRootIn => StatusOut;
    CREATE_FLOW_TABLE = 0x930, "create_flow_table", CreateFlowTableIn => CreateFlowTableOut;
    DESTROY_FLOW_TABLE = 0x931, "destroy_flow_table", DestroyFlowTableIn => StatusOut;
    CREATE_FLOW_GROUP = 0x933, "create_flow_group", CreateFlowGroupIn => CreateFlowGroupOut;
    DESTROY_FLOW_GROUP = 0x934, "destroy_flow_group", DestroyFlowGroupIn => StatusOut;
    SET_FLOW_TABLE_ENTRY = 0x936, "set_fte", SetFteIn => StatusOut;
    DELETE_FLOW_TABLE_ENTRY = 0x938, "delete_fte", DeleteFteIn => StatusOut;
    MODIFY_FLOW_TABLE = 0x93c, "modify_flow_table", ModifyFlowTableIn => StatusOut;
    CREATE_UMEM = 0xa08, "create_umem", CreateUmemIn => CreateUmemOut;
    DESTROY_UMEM = 0xa0a, "destroy_umem", DestroyUmemIn => StatusOut;
}
