//! The messages of the raw verbs.
//!
//! A client keeps its rings and buffers in its own memory, which it names by IOVAs that the owner
//! allots. It names objects by handles that the owner never gives it twice.

use ferrib_wire::Gid;
use ferrib_wire::mad::Mad;
use ferrib_wire::mad::smp::Capabilities;

use crate::attributes::{
    Access, Address, DeviceAttributes, Event, GlobalRoute, PortAttributes, PortChange,
    QpAttributes, QpEvent, QpKind, QpState, SrqEvent,
};
use crate::bus::Iova;
use crate::provider::{MadOutcome, QpChange, QpMask};
use crate::{Error, ErrorKind, WorkError, codec, messages};

/// A client's name for one of its objects.
pub type Handle = u64;

/// Where a queue lies.
#[derive(Clone, Copy, Debug)]
pub struct QueuePlace {
    /// Its entries.
    pub ring: Iova,
    /// Its doorbell record.
    pub record: Iova,
}
codec!(struct QueuePlace { ring, record });

/// A [`QpConfig`](crate::provider::QpConfig), by handles.
#[allow(missing_docs, reason = "the fields are those of `QpConfig`")]
#[derive(Clone, Copy, Debug)]
pub struct QpRequest {
    pub kind: QpKind,
    pub port: u8,
    pub send_cq: Handle,
    pub receive_cq: Handle,
    pub send_depth: u32,
    pub receive_depth: u32,
    pub max_sges: u32,
    pub max_inline: u32,
    pub inline_receives: bool,
    pub srq: Option<Handle>,
}
codec!(struct QpRequest {
    kind, port, send_cq, receive_cq, send_depth, receive_depth, max_sges, max_inline, inline_receives,
    srq
});

/// The reply to a request that creates something.
#[derive(Clone, Copy, Debug)]
pub struct Created {
    /// The client's name for it.
    pub handle: Handle,
    /// The adapter's number for it, or a key's value.
    pub number: u32,
}
codec!(struct Created { handle, number });

messages! {
    /// What a client asks. Those with no comment are the methods of the same name.
    pub enum Call in Verbs {
        /// The first. The reply is what the family's datapath must know. On a card the device and
        /// its container come with it, and otherwise the page of the [doorbells](super::doorbells).
        Open,
        NodeDescription,
        Ticks,
        Port,
        Gid { index: u16 },
        PKeys,
        SetCapabilities { set: Capabilities, clear: Capabilities },
        ProcessMad { mad: Mad, check_keys: bool },
        /// Maps a part of the sealed file that comes with this. The reply is the IOVA.
        MapFile { offset: u64, len: u64 },
        /// The reply is an IOVA for these pages. On a card the client then maps them. Otherwise
        /// the file of its memory comes with this.
        MapPages { address: u64, len: u64, is_writable: bool },
        /// The client has mapped the latest of those. It asks for no other before.
        Pinned,
        /// Undoes `MapFile` or `MapPages`.
        Unmap { iova: Iova },
        CreatePd,
        CreateKey { pd: Handle, iova: Iova, len: usize, start: u64, access: Access, is_relaxed: bool },
        CreateUnboundKey { pd: Handle },
        DisableKey { key: Handle },
        CreateCq { completions: u32, place: QueuePlace },
        ModerateCq { cq: Handle, count: u16, microseconds: u16 },
        CreateSrq { pd: Handle, receives: u32, max_sges: u32, place: QueuePlace },
        SetSrqLimit { srq: Handle, limit: u32 },
        SrqLimit { srq: Handle },
        CreateQp { pd: Handle, qp: QpRequest, place: QueuePlace },
        QueryQp { qp: Handle },
        /// The reply is its new state.
        ModifyQp { qp: Handle, change: QpChange },
        Attach { qp: Handle, group: Gid },
        Detach { qp: Handle, group: Gid },
        /// Destroys an object that no other names.
        Destroy { object: Handle },
    }
}

messages! {
    /// What a client is told.
    pub enum Notice in Verbs {
        /// An armed CQ has a completion.
        Completion { cq: Handle },
        /// Something has befallen this queue, or else a port or the device.
        Event { queue: Option<Handle>, event: Event },
    }
}

codec! {
    Access as u32: |it| it.bits(), |raw| Some(Access::from_bits_retain(raw) & Access::all());
    Error as (ErrorKind, String): |it| (it.kind(), it.to_string()), |it| Some(Error::new(it.0, it.1));
    Iova as u64: |it| it.0, |raw| Some(Iova(raw));
    QpMask as u32: |it| it.bits(), QpMask::from_bits;
}
codec!(
    enum ErrorKind {
        InvalidInput,
        Unsupported,
        Exhausted,
        Refused,
        TimedOut,
        DeviceFailed,
        Work(error),
        System,
    }
);
codec!(
    enum WorkError {
        Flushed,
        LocalLength,
        LocalOperation,
        LocalProtection,
        Key,
        BadResponse,
        LocalAccess,
        RemoteInvalidRequest,
        RemoteAccess,
        RemoteOperation,
        RetriesExceeded,
        RnrRetriesExceeded,
        RemoteAborted,
        DeviceFailed,
        Unknown(syndrome),
    }
);
codec!(enum Event {
    Port { port, change }, QueuePair { qpn, event }, CompletionQueueError { cq },
    SharedReceiveQueue { srq, event }, Fatal(error)
});
codec!(
    enum PortChange {
        Down,
        Initialized,
        Active,
        Lid,
        PKeyTable,
        GidTable,
        ClientReregister,
    }
);
codec!(
    enum QpEvent {
        Established,
        LastReceive,
        InvalidRequest,
        AccessViolation,
        Failed,
        Migrated,
        MigrationFailed,
    }
);
codec!(
    enum SrqEvent {
        LimitReached,
        Failed,
    }
);
codec!(
    enum MadOutcome {
        Reply(mad),
        Consumed,
        Unhandled,
    }
);
codec!(
    enum QpKind {
        Reliable,
        Unreliable,
        Datagram,
        Smi,
        Gsi,
        XrcInitiator,
        XrcTarget,
    }
);
codec!(
    enum QpState {
        Reset,
        Init,
        ReadyToReceive,
        ReadyToSend,
        SendError,
        Error,
    }
);
codec!(struct Address { lid, service_level, path_bits, rate, global, mac });
codec!(struct GlobalRoute { gid, source_index, hop_limit, traffic_class, flow_label });
codec!(struct QpChange { attributes, mask, current, forced_loopback });
codec!(struct QpAttributes {
    state, pkey_index, qkey, access, address, peer_qpn, mtu, send_psn, receive_psn, ack_timeout,
    retries, rnr_retries, min_rnr_timer, initiator_depth, responder_resources
});
codec!(struct PortAttributes {
    number, link_layer, guid, state, physical_state, rate, max_mtu, active_mtu, max_vls, lid, lmc,
    sm_lid, sm_sl, subnet_timeout, capabilities, gid_table_len, pkey_table_len, pkey_violations,
    qkey_violations, has_smi, grh_required, mac
});
codec!(struct DeviceAttributes {
    model, vendor_id, device_id, virtual_function, firmware_version, board_id, node_guid,
    system_guid, ports, max_pds, max_keys, max_cqs, max_cq_entries, max_qps, max_queue_entries,
    max_receive_segments, max_srqs, max_srq_entries, max_multicast_groups, max_message_len,
    max_initiator_depth, max_responder_resources, ack_delay, unreliable_connections, atomics,
    fast_registration, cq_moderation, clock_khz, sends_as_qp1, forced_loopback
});
