//! The commands of `rdma/rdma_user_cm.h`, and its numbers.

#![allow(dead_code, reason = "the structures have the header's fields, read or not")]

use crate::uverbs::abi::{AhAttributes, QpCapacity};

pub mod command {
    pub const CREATE_ID: u32 = 0;
    pub const DESTROY_ID: u32 = 1;
    pub const BIND_IP: u32 = 2;
    pub const RESOLVE_IP: u32 = 3;
    pub const RESOLVE_ROUTE: u32 = 4;
    pub const QUERY_ROUTE: u32 = 5;
    pub const CONNECT: u32 = 6;
    pub const LISTEN: u32 = 7;
    pub const ACCEPT: u32 = 8;
    pub const REJECT: u32 = 9;
    pub const DISCONNECT: u32 = 10;
    pub const INIT_QP_ATTR: u32 = 11;
    pub const GET_EVENT: u32 = 12;
    pub const GET_OPTION: u32 = 13;
    pub const SET_OPTION: u32 = 14;
    pub const NOTIFY: u32 = 15;
    pub const JOIN_IP_MCAST: u32 = 16;
    pub const LEAVE_MCAST: u32 = 17;
    pub const MIGRATE_ID: u32 = 18;
    pub const QUERY: u32 = 19;
    pub const BIND: u32 = 20;
    pub const RESOLVE_ADDR: u32 = 21;
    pub const JOIN_MCAST: u32 = 22;
}

/// `enum rdma_cm_event_type`.
pub mod event {
    pub const ADDR_RESOLVED: u32 = 0;
    pub const ADDR_ERROR: u32 = 1;
    pub const ROUTE_RESOLVED: u32 = 2;
    pub const ROUTE_ERROR: u32 = 3;
    pub const CONNECT_REQUEST: u32 = 4;
    pub const CONNECT_RESPONSE: u32 = 5;
    pub const CONNECT_ERROR: u32 = 6;
    pub const UNREACHABLE: u32 = 7;
    pub const REJECTED: u32 = 8;
    pub const ESTABLISHED: u32 = 9;
    pub const DISCONNECTED: u32 = 10;
    pub const DEVICE_REMOVAL: u32 = 11;
    pub const MULTICAST_JOIN: u32 = 12;
    pub const MULTICAST_ERROR: u32 = 13;
    pub const TIMEWAIT_EXIT: u32 = 15;
}

/// `enum rdma_ucm_port_space`.
pub mod space {
    use ferrib_wire::internal::cm::PortSpace;

    pub const IPOIB: PortSpace = PortSpace::new(0x0002);
    pub const IB: PortSpace = PortSpace::new(0x013f);
    pub const TCP: PortSpace = PortSpace::TCP;
    pub const UDP: PortSpace = PortSpace::UDP;
}

/// `enum ibv_qp_type`.
pub mod qp_type {
    /// A listener of this type takes requests of every type.
    pub const ANY: u8 = 0;
    pub const RC: u8 = 2;
    pub const UC: u8 = 3;
    pub const UD: u8 = 4;
}

/// The flags of a primary path that serves both directions and the CM's own messages.
pub const PRIMARY_PATH: u32 = 1 | 1 << 1 | 1 << 3 | 1 << 5;

/// `struct sockaddr_in6`, which may hold a `sockaddr_in`.
pub type ShortAddress = [u8; 28];
/// `struct sockaddr_storage`.
pub type LongAddress = [u8; 128];

structures! {
    Header { command: u32, in_len: u16, out_len: u16 }
    /// What most commands with a response have: `destroy_id`, `query`, `init_qp_attr`, `migrate_id`.
    Query { response: u64, id: u32, argument: u32 }
    /// And most without: `resolve_route`, `listen`, `disconnect`, `notify`.
    Order { id: u32, argument: u32 }

    CreateId { uid: u64, response: u64, space: u16, qp_type: u8, reserved: [u8; 5] }
    BindIp { response: u64, address: ShortAddress, id: u32 }
    Bind { id: u32, size: u16, reserved: u16, address: LongAddress }
    ResolveIp { source: ShortAddress, destination: ShortAddress, id: u32, timeout_ms: u32 }
    ResolveAddress {
        id: u32, timeout_ms: u32, source_size: u16, destination_size: u16, reserved: u32,
        source: LongAddress, destination: LongAddress,
    }
    SetOption { value: u64, id: u32, level: u32, name: u32, len: u32 }

    /// `ib_user_path_rec`.
    UserPath {
        dgid: [u8; 16], sgid: [u8; 16], dlid: [u8; 2], slid: [u8; 2], raw_traffic: u32,
        flow_label: [u8; 4], reversible: u32, mtu: u32, pkey: [u8; 2], hop_limit: u8,
        traffic_class: u8, numb_path: u8, sl: u8, mtu_selector: u8, rate_selector: u8, rate: u8,
        packet_life_time_selector: u8, packet_life_time: u8, preference: u8,
    }
    RouteResponse {
        node_guid: [u8; 8], paths: [UserPath; 2], source: ShortAddress, destination: ShortAddress,
        num_paths: u32, port_num: u8, reserved: [u8; 3], device_index: [u32; 2],
    }
    AddressResponse {
        node_guid: [u8; 8], port_num: u8, reserved: u8, pkey: [u8; 2], source_size: u16,
        destination_size: u16, source: LongAddress, destination: LongAddress,
        device_index: [u32; 2],
    }
    /// `ib_path_rec_data`.
    PathData { flags: u32, reserved: u32, record: [u8; 64] }

    ConnParam {
        qp_num: u32, qkey: u32, private_data: [u8; 256], private_data_len: u8, srq: u8,
        responder_resources: u8, initiator_depth: u8, flow_control: u8, retry_count: u8,
        rnr_retry_count: u8, valid: u8,
    }
    UdParam {
        qp_num: u32, qkey: u32, address: AhAttributes, private_data: [u8; 256],
        private_data_len: u8, reserved: [u8; 7],
    }
    Connect { param: ConnParam, id: u32, reserved: u32 }
    Accept { uid: u64, param: ConnParam, id: u32, reserved: u32 }
    Reject { id: u32, private_data_len: u8, reason: u8, reserved: [u8; 2], private_data: [u8; 256] }
    JoinIp { response: u64, uid: u64, address: ShortAddress, id: u32 }
    Join { response: u64, uid: u64, id: u32, size: u16, flags: u16, address: LongAddress }
    /// Its parameters are a `UdParam`, or a `ConnParam` in that one's room.
    Event { uid: u64, id: u32, event: u32, status: i32, param: UdParam, reserved_and_ece: [u32; 3] }

    /// `ib_uverbs_qp_attr`.
    QpAttributes {
        mask: u32, qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32,
        rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, address: AhAttributes,
        alt_address: AhAttributes, capacity: QpCapacity, pkey_index: u16, alt_pkey_index: u16,
        en_sqd_async_notify: u8, sq_draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, reserved: [u8; 5],
    }

    /// `struct sockaddr_ib`.
    IbAddress {
        family: u16, pkey: [u8; 2], flow_info: [u8; 4], gid: [u8; 16], service: [u8; 8],
        service_mask: [u8; 8], scope: u64,
    }
    /// `struct sockaddr_in`.
    Ipv4Address { family: u16, port: [u8; 2], ip: [u8; 4], zero: [u8; 8] }
    /// `struct sockaddr_in6`.
    Ipv6Address { family: u16, port: [u8; 2], flow_info: u32, ip: [u8; 16], scope: u32 }
}
