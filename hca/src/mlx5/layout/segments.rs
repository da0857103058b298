//! The datapath's structures: WQE segments, CQEs, doorbells and their records.
//!
//! Linux declares these as plain C structures, and so do we, because whole words are what the
//! datapath stores and loads. Words that pack several values are taken apart here and nowhere else.

use ferrib_wire::Qpn;
use zerocopy::big_endian::{U16, U32, U64};

/// A segment's name in Linux's `qp.h` or `device.h`, its size, and where its fields lie.
#[derive(Debug)]
pub struct SegmentDescription {
    pub name: &'static str,
    pub len: usize,
    /// Linux's name, the offset and the size, in bytes.
    pub fields: &'static [(&'static str, usize, usize)],
}

/// Fields with no Linux name are padding, or fields that we never use.
macro_rules! segments {
    ($(
        $(#[$doc:meta])*
        struct $name:ident($linux:literal) {
            $($(#[$field_doc:meta])* $vis:vis $field:ident $(($theirs:literal))? : $type:ty,)*
        }
    )*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
            #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
            #[repr(C)]
            pub struct $name {
                $($(#[$field_doc])* $vis $field: $type,)*
            }
        )*

        /// Every segment, for comparison with Linux's headers.
        pub const SEGMENTS: &[SegmentDescription] = &[$(SegmentDescription {
            name: $linux,
            len: size_of::<$name>(),
            fields: &[$($(($theirs, std::mem::offset_of!($name, $field), size_of::<$type>()),)?)*],
        }),*];
    };
}

segments! {
    /// The start of every send WQE.
    struct Control("mlx5_wqe_ctrl_seg") {
        index_and_opcode("opmod_idx_opcode"): U32,
        qpn_and_units("qpn_ds"): U32,
        pub signature("signature"): u8,
        pub reserved: [u8; 2],
        /// See [`control`].
        pub flags("fm_ce_se"): u8,
        /// Immediate data, or the key to bind or invalidate.
        pub immediate("imm"): U32,
    }

    /// Where an RDMA or atomic operation goes.
    struct RemoteAddress("mlx5_wqe_raddr_seg") {
        pub address("raddr"): U64,
        pub key("rkey"): U32,
        pub reserved: [u8; 4],
    }

    /// Follows the control segment on an XRC queue pair.
    struct XrcSegment("mlx5_wqe_xrc_seg") {
        pub srq("xrc_srqn"): U32,
        pub reserved: [u8; 12],
    }

    /// The operands of an atomic operation.
    struct Atomic("mlx5_wqe_atomic_seg") {
        pub swap_or_add("swap_add"): U64,
        pub compare("compare"): U64,
    }

    /// One SGE. A length of zero means 2 GiB.
    struct Data("mlx5_wqe_data_seg") {
        pub len("byte_count"): U32,
        pub key("lkey"): U32,
        pub address("addr"): U64,
    }

    /// Where a datagram goes.
    struct AddressVector("mlx5_av") {
        pub qkey("key.qkey.qkey"): U32,
        pub reserved: [u8; 4],
        destination("dqp_dct"): U32,
        rate_and_service_level("stat_rate_sl"): u8,
        loopback_and_path_bits("fl_mlid"): u8,
        /// The destination LID, or on Ethernet the UDP source port.
        pub lid("rlid"): U16,
        pub reserved_after_lid: [u8; 4],
        pub mac("rmac"): [u8; 6],
        pub traffic_class("tclass"): u8,
        pub hop_limit("hop_limit"): u8,
        global("grh_gid_fl"): U32,
        pub gid("rgid"): [u8; 16],
    }

    /// What a UMR changes. A key context follows, then the translation.
    struct UmrControl("mlx5_wqe_umr_ctrl_seg") {
        /// See [`umr`].
        pub flags("flags"): u8,
        pub reserved: [u8; 3],
        /// The translation's size in octwords.
        pub translation_units("xlt_octowords"): U16,
        pub translation_offset("xlt_offset"): U16,
        /// See [`key_mask`].
        pub key_mask("mkey_mask"): U64,
        pub translation_offset_high("xlt_offset_47_16"): U32,
        pub reserved_tail: [u8; 28],
    }

    /// Follows the control segment on a raw send queue. The frame's headers run on past its end.
    struct EthernetSegment("mlx5_wqe_eth_seg") {
        pub parser_offsets: [u8; 4],
        /// See [`checksum`].
        pub checksums("cs_flags"): u8,
        pub parser_flags: u8,
        pub segment_len("mss"): U16,
        pub metadata: [u8; 4],
        /// With [`INSERT_VLAN`] there are no headers, and the next field is the tag.
        pub headers_len("inline_hdr.sz"): U16,
        pub headers_start("inline_hdr.start"): [u8; 2],
    }

    /// The start of every WQE of a shared receive queue.
    struct SrqLink("mlx5_wqe_srq_next_seg") {
        pub reserved: [u8; 2],
        pub next("next_wqe_index"): U16,
        pub signature("signature"): u8,
        pub reserved_tail: [u8; 11],
    }

    /// A completion.
    struct Cqe("mlx5_cqe64") {
        pub offloads: [u8; 12],
        pub hash("rss_hash_result"): U32,
        /// See [`hash_type`].
        pub hash_type("rss_hash_type"): u8,
        /// See [`Cqe::path_bits`].
        pub mark_and_path_bits("ml_path"): u8,
        pub reserved: [u8; 2],
        /// The ones' complement sum of a frame's IP packet.
        pub checksum("check_sum"): [u8; 2],
        pub source_lid("slid"): U16,
        source("flags_rqpn"): U32,
        pub checks("hds_ip_ext"): u8,
        pub header_types("l4_l3_hdr_type"): u8,
        pub vlan("vlan_info"): U16,
        /// The shared receive queue's number, or in version 1 the QP's user index.
        pub srq("srqn"): U32,
        /// Immediate data, the invalidated key, or on QP1 the P_Key.
        pub immediate("immediate"): U32,
        pub reserved_before_len: [u8; 4],
        pub len("byte_cnt"): U32,
        pub timestamp_high("timestamp_h"): U32,
        pub timestamp_low("timestamp_l"): U32,
        send_opcode_and_qpn("sop_drop_qpn"): U32,
        pub wqe_counter("wqe_counter"): U16,
        pub signature("signature"): u8,
        pub ownership("op_own"): Ownership,
    }

    /// A completion of kind [`cqe_kind::SEND_ERROR`] or [`cqe_kind::RECEIVE_ERROR`].
    ///
    /// Its last eight bytes are those of a [`Cqe`].
    struct ErrorCqe("mlx5_err_cqe") {
        pub reserved: [u8; 32],
        pub srq("srqn"): U32,
        pub reserved_before_codes: [u8; 18],
        pub vendor_code("vendor_err_synd"): u8,
        /// See [`syndrome`].
        pub syndrome("syndrome"): u8,
        pub common: [u8; 8],
    }
}

/// Send WQEs are measured in octwords of 16 bytes, and placed in basic blocks (WQEBBs).
pub const OCTWORD: usize = 16;
pub const WQEBB: usize = 64;
pub const OCTWORDS_PER_WQEBB: usize = WQEBB / OCTWORD;
/// The most octwords that a control segment can count.
pub const MAX_OCTWORDS: usize = 0x3f;
/// Set in the length word that precedes inline data.
pub const INLINE: u32 = 1 << 31;
/// The same bit in a frame's receive: the adapter may pad the start of its write to a cache line.
pub const START_PADDING: u32 = 1 << 31;
/// Ends a short scatter list, unless QUERY_SPECIAL_CONTEXTS names another key.
pub const TERMINATOR_KEY: u32 = 0x100;
/// What a datagram's receive buffer keeps free for the network header.
pub const GRH_ROOM: usize = 40;
/// The longest message that a CQE of the format [`cqe_format::INLINE_32`] holds.
pub const INLINE_32_LEN: usize = 32;
/// The bit of [`Cqe::mark_and_path_bits`] that is no path bit.
pub const CONGESTION_MARK: u8 = 1 << 7;

/// What a send WQE does.
pub mod opcode {
    pub const NOP: u8 = 0x00;
    pub const SEND_INVALIDATE: u8 = 0x01;
    pub const WRITE: u8 = 0x08;
    pub const WRITE_IMMEDIATE: u8 = 0x09;
    pub const SEND: u8 = 0x0a;
    pub const SEND_IMMEDIATE: u8 = 0x0b;
    /// A frame that the adapter cuts into segments.
    pub const LSO: u8 = 0x0e;
    pub const READ: u8 = 0x10;
    pub const COMPARE_SWAP: u8 = 0x11;
    pub const FETCH_ADD: u8 = 0x12;
    pub const UMR: u8 = 0x25;
}

/// The bit of [`EthernetSegment::headers_len`] that has the adapter add a VLAN tag.
pub const INSERT_VLAN: u16 = 1 << 15;

/// [`EthernetSegment::checksums`]: those that the adapter is to fill in.
pub mod checksum {
    pub const L3: u8 = 1 << 6;
    pub const L4: u8 = 1 << 7;
}

/// [`Cqe::checks`]: the layers of a frame that are sound.
pub mod frame_check {
    pub const L2: u8 = 1 << 0;
    pub const L3: u8 = 1 << 1;
    pub const L4: u8 = 1 << 2;
}

/// [`Cqe::header_types`].
pub mod header_type {
    pub const VLAN: u8 = 1 << 0;
    pub const IPV6: u8 = 1 << 2;
    pub const IPV4: u8 = 2 << 2;
    pub const TCP: u8 = 1 << 4;
    pub const UDP: u8 = 2 << 4;
}

/// [`Cqe::hash_type`]: what was hashed.
pub mod hash_type {
    pub const IPV4: u8 = 1 << 2;
    pub const IPV6: u8 = 2 << 2;
    pub const TCP: u8 = 1 << 6;
    pub const UDP: u8 = 2 << 6;
}

/// [`Control::flags`].
pub mod control {
    pub const SOLICITED: u8 = 1 << 1;
    pub const SIGNALLED: u8 = 2 << 2;
    /// The bits that hold one of the fences below.
    pub const FENCE_MASK: u8 = 7 << 5;
    pub const SMALL_FENCE: u8 = 1 << 5;
    pub const FENCE: u8 = 2 << 5;
    pub const STRONG_ORDERING: u8 = 3 << 5;
    pub const SMALL_FENCE_AND_FENCE: u8 = 4 << 5;
}

/// [`UmrControl::flags`].
pub mod umr {
    /// Fails the UMR unless the key is tied to this QP.
    pub const CHECK_QPN: u8 = 1 << 3;
    pub const TRANSLATION_OFFSET: u8 = 1 << 4;
    /// Fails the UMR if the key is in use. Linux's kernel calls it `CHECK_NOT_FREE`.
    pub const EXPECT_FREE: u8 = 1 << 5;
    /// Fails the UMR if the key is free. Linux's kernel calls it `CHECK_FREE`.
    pub const EXPECT_BOUND: u8 = 2 << 5;
    pub const INLINE: u8 = 1 << 7;
    /// Translations are padded to a multiple of this many bytes.
    pub const ALIGNMENT: usize = 64;
}

/// [`UmrControl::key_mask`]: the fields of the key context that take effect.
pub mod key_mask {
    pub const LEN: u64 = 1 << 0;
    pub const PAGE_SIZE: u64 = 1 << 1;
    pub const START: u64 = 1 << 6;
    pub const PD: u64 = 1 << 7;
    pub const REMOTE_INVALIDATE: u64 = 1 << 8;
    pub const TAG: u64 = 1 << 13;
    pub const QPN: u64 = 1 << 14;
    pub const LOCAL_READ: u64 = 1 << 17;
    pub const LOCAL_WRITE: u64 = 1 << 18;
    pub const REMOTE_READ: u64 = 1 << 19;
    pub const REMOTE_WRITE: u64 = 1 << 20;
    pub const ATOMIC: u64 = 1 << 21;
    pub const SMALL_FENCE: u64 = 1 << 23;
    pub const FREE: u64 = 1 << 29;
}

/// The low bits of a page's address in a translation.
pub mod translation {
    pub const READ: u64 = 1 << 0;
    pub const WRITE: u64 = 1 << 1;
}

/// [`Ownership::kind`].
pub mod cqe_kind {
    pub const SEND: u8 = 0;
    pub const RECEIVE_WRITE_IMMEDIATE: u8 = 1;
    pub const RECEIVE: u8 = 2;
    pub const RECEIVE_IMMEDIATE: u8 = 3;
    pub const RECEIVE_INVALIDATE: u8 = 4;
    /// The last entry of a ring that has been replaced.
    pub const RESIZE: u8 = 5;
    pub const SEND_ERROR: u8 = 13;
    pub const RECEIVE_ERROR: u8 = 14;
    pub const INVALID: u8 = 15;
}

/// [`Ownership::format`]: how many bytes of payload were scattered into the CQE itself.
pub mod cqe_format {
    /// The message is in the CQE's first 32 bytes, and not in the receive's memory.
    pub const INLINE_32: u8 = 1;
}

/// [`ErrorCqe::syndrome`].
pub mod syndrome {
    pub const LOCAL_LENGTH: u8 = 0x01;
    pub const LOCAL_OPERATION: u8 = 0x02;
    pub const LOCAL_PROTECTION: u8 = 0x04;
    pub const FLUSHED: u8 = 0x05;
    pub const BIND: u8 = 0x06;
    pub const BAD_RESPONSE: u8 = 0x10;
    pub const LOCAL_ACCESS: u8 = 0x11;
    pub const REMOTE_INVALID_REQUEST: u8 = 0x12;
    pub const REMOTE_ACCESS: u8 = 0x13;
    pub const REMOTE_OPERATION: u8 = 0x14;
    pub const RETRIES_EXCEEDED: u8 = 0x15;
    pub const RNR_RETRIES_EXCEEDED: u8 = 0x16;
    pub const REMOTE_ABORTED: u8 = 0x22;
}

/// The network header of a datagram that arrived on Ethernet, in place of the service level.
pub mod roce_header {
    pub const GRH: u8 = 0;
    pub const IPV6: u8 = 1;
    pub const IPV4: u8 = 2;
}

/// The big-endian words of a doorbell record, by index.
pub mod record {
    /// Of a QP or a shared receive queue: a 16-bit count of WQEs.
    pub const RECEIVE: usize = 0;
    /// Of a QP: a 16-bit count of WQEBBs.
    pub const SEND: usize = 1;
    /// Of a CQ: a 24-bit count of CQEs.
    pub const CONSUMED: usize = 0;
    /// Of a CQ: the first half of the latest [`CqArm`](super::CqArm).
    pub const ARM: usize = 1;

    pub const CQ_COUNTER_MASK: u32 = 0xff_ffff;
}

/// Datapath registers, in bytes from the start of a UAR page.
pub mod uar {
    pub const CQ_ARM: usize = 0x20;
    /// The first send doorbell register. Each has two halves, which are used in turn.
    pub const SEND: usize = 0x800;
}

impl Control {
    pub fn new(opcode: u8, index: u16, qpn: Qpn, octwords: u8, flags: u8, immediate: u32) -> Self {
        zerocopy::transmute!(Self::halves(opcode, index, qpn, octwords, flags, immediate))
    }

    /// The same as two words, which take two stores. The first is also the doorbell.
    #[inline(always)]
    pub fn halves(
        opcode: u8,
        index: u16,
        qpn: Qpn,
        octwords: u8,
        flags: u8,
        immediate: u32,
    ) -> [u64; 2] {
        let index = u64::from(index);
        let qpn = u64::from(qpn.get());
        let first = index << 40 | u64::from(opcode) << 32 | qpn << 8 | u64::from(octwords);
        [first.to_be(), (u64::from(flags) << 32 | u64::from(immediate)).to_be()]
    }

    /// The segment of which a send doorbell is the first half.
    #[inline]
    pub fn from_doorbell(doorbell: [u8; 8]) -> Self {
        zerocopy::transmute!([doorbell, [0; 8]])
    }

    #[inline]
    pub fn opcode(&self) -> u8 {
        self.index_and_opcode.get() as u8
    }

    #[inline]
    pub fn modifier(&self) -> u8 {
        (self.index_and_opcode.get() >> 24) as u8
    }

    /// The WQEBB counter at which this WQE starts.
    #[inline]
    pub fn index(&self) -> u16 {
        (self.index_and_opcode.get() >> 8) as u16
    }

    #[inline]
    pub fn qpn(&self) -> Qpn {
        Qpn::new(self.qpn_and_units.get() >> 8)
    }

    /// The size of the whole WQE.
    #[inline]
    pub fn units(&self) -> usize {
        self.qpn_and_units.get() as usize & MAX_OCTWORDS
    }
}

impl AddressVector {
    const EXTENDED: u32 = 1 << 31;
    const HAS_GRH: u32 = 1 << 30;
    const FLOW_LABEL_MASK: u32 = 0xf_ffff;

    /// Names the destination QP, and marks the vector as the 48-byte form.
    #[inline]
    pub fn set_qpn(&mut self, qpn: Qpn) {
        self.destination = U32::new(qpn.get() | Self::EXTENDED);
    }

    pub fn qpn(&self) -> Qpn {
        Qpn::new(self.destination.get())
    }

    pub fn is_extended(&self) -> bool {
        self.destination.get() & Self::EXTENDED != 0
    }

    pub fn set_infiniband(&mut self, rate: u8, service_level: u8, path_bits: u8) {
        self.rate_and_service_level = rate << 4 | service_level & 0xf;
        self.loopback_and_path_bits = path_bits & 0x7f;
    }

    pub fn set_ethernet(&mut self, rate: u8, priority: u8) {
        self.rate_and_service_level = rate << 4 | (priority & 7) << 1;
    }

    pub fn rate(&self) -> u8 {
        self.rate_and_service_level >> 4
    }

    pub fn service_level(&self) -> u8 {
        self.rate_and_service_level & 0xf
    }

    pub fn ethernet_priority(&self) -> u8 {
        self.service_level() >> 1
    }

    pub fn path_bits(&self) -> u8 {
        self.loopback_and_path_bits & 0x7f
    }

    pub fn forces_loopback(&self) -> bool {
        self.loopback_and_path_bits & 0x80 != 0
    }

    /// Asks for a GRH.
    pub fn set_global(&mut self, source_gid_index: u8, flow_label: u32) {
        let index = u32::from(source_gid_index) << 20;
        self.global = U32::new(Self::HAS_GRH | index | flow_label & Self::FLOW_LABEL_MASK);
    }

    pub fn has_grh(&self) -> bool {
        self.global.get() & Self::HAS_GRH != 0
    }

    pub fn source_gid_index(&self) -> u8 {
        (self.global.get() >> 20) as u8
    }

    pub fn flow_label(&self) -> u32 {
        self.global.get() & Self::FLOW_LABEL_MASK
    }
}

/// A CQE's last byte, which the device writes last.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    zerocopy::FromBytes,
    zerocopy::IntoBytes,
    zerocopy::Immutable,
    zerocopy::KnownLayout,
    zerocopy::Unaligned,
)]
#[repr(transparent)]
pub struct Ownership(pub u8);

impl Ownership {
    /// What software fills a new ring with.
    pub const EMPTY: Self = Self::new(cqe_kind::INVALID, true);

    /// `odd_lap` says whether the ring has wrapped an odd number of times.
    #[inline]
    pub const fn new(kind: u8, odd_lap: bool) -> Self {
        Self(kind << 4 | odd_lap as u8)
    }

    #[inline(always)]
    pub const fn with_format(self, format: u8) -> Self {
        Self(self.0 | format << 2)
    }

    pub const fn with_solicited(self, solicited: bool) -> Self {
        Self(self.0 | (solicited as u8) << 1)
    }

    #[inline(always)]
    pub const fn kind(self) -> u8 {
        self.0 >> 4
    }

    #[inline(always)]
    pub const fn format(self) -> u8 {
        self.0 >> 2 & 3
    }

    /// Whether the format is [`cqe_format::INLINE_32`], on a CQ with no compression.
    #[inline(always)]
    pub const fn has_inline_32(self) -> bool {
        self.0 & cqe_format::INLINE_32 << 2 != 0
    }

    #[inline(always)]
    pub const fn odd_lap(self) -> bool {
        self.0 & 1 != 0
    }
}

impl Cqe {
    /// Marks it as holding its message in its first bytes, where the source would be.
    #[inline(always)]
    pub fn mark_inline(&mut self) {
        self.ownership = self.ownership.with_format(cqe_format::INLINE_32);
    }

    /// `send_opcode` is the WQE's on a send queue, and zero on a receive queue.
    #[inline]
    pub fn set_queue(&mut self, qpn: Qpn, send_opcode: u8) {
        self.send_opcode_and_qpn = U32::new(u32::from(send_opcode) << 24 | qpn.get());
    }

    /// A raw receive queue has the flow entry's tag here instead.
    #[inline(always)]
    pub fn qpn(&self) -> Qpn {
        Qpn::new(self.send_opcode_and_qpn.get())
    }

    /// On Ethernet, `service_level` is one of [`roce_header`].
    #[inline]
    pub fn set_source(&mut self, qpn: Qpn, service_level: u8, has_grh: bool) {
        let flags = u32::from(has_grh) << 28 | u32::from(service_level & 0xf) << 24;
        self.source = U32::new(flags | qpn.get());
    }

    #[inline]
    pub fn source_qpn(&self) -> Qpn {
        Qpn::new(self.source.get())
    }

    #[inline]
    pub fn service_level(&self) -> u8 {
        (self.source.get() >> 24 & 0xf) as u8
    }

    /// The low bits of the LID that the packet was sent to.
    #[inline]
    pub fn path_bits(&self) -> u8 {
        self.mark_and_path_bits & !CONGESTION_MARK
    }

    /// One of [`roce_header`].
    #[inline]
    pub fn roce_header(&self) -> u8 {
        self.service_level() & 3
    }

    #[inline]
    pub fn has_grh(&self) -> bool {
        self.source.get() >> 28 & 3 != 0
    }

    /// The adapter's clock when it wrote the entry. An error has its codes there instead.
    pub fn timestamp(&self) -> u64 {
        u64::from(self.timestamp_high.get()) << 32 | u64::from(self.timestamp_low.get())
    }

    #[inline(always)]
    pub fn set_timestamp(&mut self, ticks: u64) {
        self.timestamp_high = U32::new((ticks >> 32) as u32);
        self.timestamp_low = U32::new(ticks as u32);
    }

    /// The same bytes, read as an error.
    pub fn as_error(&self) -> &ErrorCqe {
        zerocopy::transmute_ref!(self)
    }

    pub fn as_error_mut(&mut self) -> &mut ErrorCqe {
        zerocopy::transmute_mut!(self)
    }
}

/// The request for one completion event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CqArm {
    pub cq: u32,
    /// The number of events seen so far, of which two bits count.
    pub sequence: u8,
    pub solicited_only: bool,
    pub consumed: u32,
}

impl CqArm {
    /// The value of [`record::ARM`].
    pub fn record(&self) -> u32 {
        u32::from(self.sequence & 3) << 28
            | u32::from(self.solicited_only) << 24
            | self.consumed & record::CQ_COUNTER_MASK
    }

    /// What is written to [`uar::CQ_ARM`].
    pub fn doorbell(&self) -> [u8; 8] {
        (u64::from(self.record()) << 32 | u64::from(self.cq)).to_be_bytes()
    }

    pub fn from_doorbell(doorbell: [u8; 8]) -> Self {
        let value = u64::from_be_bytes(doorbell);
        let word = (value >> 32) as u32;
        Self {
            cq: value as u32,
            sequence: (word >> 28 & 3) as u8,
            solicited_only: word >> 24 & 1 != 0,
            consumed: word & record::CQ_COUNTER_MASK,
        }
    }
}
