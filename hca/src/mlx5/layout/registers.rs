//! The registers behind ACCESS_REG.

use std::time::Duration;

use super::{Description, Layout};
use crate::layout;

layout! {
    /// ACCESS_REG. The register follows.
    pub struct AccessRegisterIn("access_register_in", 0x10) {
        opcode: u16 = 0x0, 16;
        op_mod: u16 = 0x30, 16;
        register_id: u16 = 0x50, 16;
        argument: u32 = 0x60, 32;
    }

    /// The reply to ACCESS_REG. The register follows.
    pub struct AccessRegisterOut("access_register_out", 0x10) {
        status: u8 = 0x0, 8;
        syndrome: u32 = 0x20, 32;
    }

    /// PTYS: the width and speed of a link.
    pub struct PtysReg("ptys_reg", 0x40) {
        an_disable_admin: bool = 0x1, 1;
        an_disable_cap: bool = 0x2, 1;
        local_port: u8 = 0x8, 8;
        plane_ind: u8 = 0x18, 4;
        proto_mask: u8 = 0x1d, 3;
        an_status: u8 = 0x20, 4;
        data_rate_oper: u16 = 0x30, 16;
        ext_eth_proto_capability: u32 = 0x40, 32;
        eth_proto_capability: u32 = 0x60, 32;
        ib_link_width_capability: u16 = 0x80, 16;
        ib_proto_capability: u16 = 0x90, 16;
        ext_eth_proto_admin: u32 = 0xa0, 32;
        eth_proto_admin: u32 = 0xc0, 32;
        ib_link_width_admin: u16 = 0xe0, 16;
        ib_proto_admin: u16 = 0xf0, 16;
        ext_eth_proto_oper: u32 = 0x100, 32;
        eth_proto_oper: u32 = 0x120, 32;
        ib_link_width_oper: u16 = 0x140, 16;
        ib_proto_oper: u16 = 0x150, 16;
        connector_type: u8 = 0x17c, 4;
        eth_proto_lp_advertise: u32 = 0x180, 32;
    }

    /// PMTU: the MTU of a port.
    pub struct PmtuReg("pmtu_reg", 0x10) {
        local_port: u8 = 0x8, 8;
        max_mtu: u16 = 0x20, 16;
        admin_mtu: u16 = 0x40, 16;
        oper_mtu: u16 = 0x60, 16;
    }

    /// PAOS: whether a port is to be up, and whether it is.
    pub struct PaosReg("paos_reg", 0x10) {
        swid: u8 = 0x0, 8;
        local_port: u8 = 0x8, 8;
        admin_status: u8 = 0x14, 4;
        oper_status: u8 = 0x1c, 4;
        ase: bool = 0x20, 1;
        ee: bool = 0x21, 1;
        e: u8 = 0x3e, 2;
    }

    /// PFCC: whether an Ethernet port sends and obeys pause frames.
    pub struct PfccReg("pfcc_reg", 0x20) {
        local_port: u8 = 0x8, 8;
        pptx: bool = 0x40, 1;
        pprx: bool = 0x60, 1;
    }

    /// PVLC: the virtual lanes of a port.
    pub struct PvlcReg("pvlc_reg", 0x10) {
        local_port: u8 = 0x8, 8;
        vl_hw_cap: u8 = 0x3c, 4;
        vl_admin: u8 = 0x5c, 4;
        vl_operational: u8 = 0x7c, 4;
    }

    /// PCAP: the capability mask of a port, in the first four bytes.
    pub struct PcapReg("pcap_reg", 0x14) {
        local_port: u8 = 0x8, 8;
        port_capability_mask: [u8; 16] = 0x20;
    }

    /// PPCNT: a group of counters.
    pub struct PpcntReg("ppcnt_reg", 0x100) {
        swid: u8 = 0x0, 8;
        local_port: u8 = 0x8, 8;
        pnat: u8 = 0x10, 2;
        grp: u8 = 0x1a, 6;
        clr: bool = 0x20, 1;
        plane_ind: u8 = 0x34, 4;
        prio_tc: u8 = 0x3b, 5;
        counter_set: [u8; 248] = 0x40;
    }

    /// The InfiniBand group of PPCNT.
    pub struct IbPortCounters("ib_port_cntrs_grp_data_layout", 0x28) {
        symbol_error_counter: u16 = 0x0, 16;
        link_error_recovery_counter: u8 = 0x10, 8;
        link_downed_counter: u8 = 0x18, 8;
        port_rcv_errors: u16 = 0x20, 16;
        port_rcv_remote_physical_errors: u16 = 0x30, 16;
        port_rcv_switch_relay_errors: u16 = 0x40, 16;
        port_xmit_discards: u16 = 0x50, 16;
        port_xmit_constraint_errors: u8 = 0x60, 8;
        port_rcv_constraint_errors: u8 = 0x68, 8;
        link_overrun_errors: u8 = 0x78, 8;
        vl_15_dropped: u16 = 0x90, 16;
        port_xmit_wait: u32 = 0x120, 32;
    }

    /// The IEEE 802.3 group of PPCNT. Each counter has two words.
    pub struct EthernetCounters("eth_802_3_cntrs_grp_data_layout", 0xf8) {
        a_frames_transmitted_ok_high: u32 = 0x0, 32;
        a_frames_transmitted_ok_low: u32 = 0x20, 32;
        a_frames_received_ok_high: u32 = 0x40, 32;
        a_frames_received_ok_low: u32 = 0x60, 32;
        a_octets_transmitted_ok_high: u32 = 0x100, 32;
        a_octets_transmitted_ok_low: u32 = 0x120, 32;
        a_octets_received_ok_high: u32 = 0x140, 32;
        a_octets_received_ok_low: u32 = 0x160, 32;
    }

    /// A time, in milliseconds, seconds, minutes or hours.
    pub struct DefaultTimeout("default_timeout", 0x4) {
        to_multiplier: u8 = 0x0, 3;
        to_value: u32 = 0xc, 20;
    }

    /// DTOR: how long the firmware may take over this and that.
    pub struct DtorReg("dtor_reg", 0x40) {
        pcie_toggle_to: DefaultTimeout = 0x20;
        health_poll_to: DefaultTimeout = 0xa0;
        full_crdump_to: DefaultTimeout = 0xc0;
        fw_reset_to: DefaultTimeout = 0xe0;
        flush_on_err_to: DefaultTimeout = 0x100;
        pci_sync_update_to: DefaultTimeout = 0x120;
        tear_down_to: DefaultTimeout = 0x140;
        fsm_reactivate_to: DefaultTimeout = 0x160;
        reclaim_pages_to: DefaultTimeout = 0x180;
        reclaim_vfs_pages_to: DefaultTimeout = 0x1a0;
        reset_unload_to: DefaultTimeout = 0x1c0;
    }

    /// HOST_ENDIANNESS: 0 on a little-endian host, 0x80 on a big-endian one.
    pub struct HostEndiannessReg("mlx5_reg_host_endianness", 0x10) {
        he: u8 = 0x0, 8;
    }

    /// NODE_DESC: the text of the NodeDescription attribute.
    pub struct NodeDescReg("mlx5_reg_node_desc", 0x40) {
        desc: [u8; 64] = 0x0;
    }
}

/// A structure that ACCESS_REG reads or writes.
pub trait Register: Layout {
    /// The value of [`AccessRegisterIn::register_id`].
    const ID: u16;
}

macro_rules! registers {
    ($($layout:ident = $id:literal,)*) => {
        $(impl Register for $layout {
            const ID: u16 = $id;
        })*

        /// Every register, with its number.
        pub const REGISTERS: &[(u16, &Description)] = &[$(($id, $layout::DESCRIPTION)),*];
    };
}

registers! {
    PcapReg = 0x5001,
    PmtuReg = 0x5003,
    PtysReg = 0x5004,
    PaosReg = 0x5006,
    PfccReg = 0x5007,
    PpcntReg = 0x5008,
    PvlcReg = 0x500f,
    NodeDescReg = 0x6001,
    HostEndiannessReg = 0x7004,
    DtorReg = 0xc00e,
}

/// Values of [`PpcntReg::grp`].
pub mod counter_group {
    pub const IEEE_802_3: u8 = 0x0;
    pub const RFC_2863: u8 = 0x1;
    pub const RFC_2819: u8 = 0x2;
    pub const PER_PRIORITY: u8 = 0x10;
    pub const PHYSICAL_LAYER: u8 = 0x12;
    pub const INFINIBAND: u8 = 0x20;
}

impl DefaultTimeout {
    pub fn seconds(seconds: u32) -> Self {
        *Self::new().set_to_multiplier(1).set_to_value(seconds)
    }

    pub fn duration(&self) -> Duration {
        let unit = [1, 1000, 60_000, 3_600_000][usize::from(self.to_multiplier() & 3)];
        Duration::from_millis(unit * u64::from(self.to_value()))
    }
}

/// Values of [`AccessRegisterIn::op_mod`].
pub mod access_register {
    pub const WRITE: u16 = 0;
    pub const READ: u16 = 1;
}

/// Bits of [`PtysReg::proto_mask`].
pub mod protocol_mask {
    pub const INFINIBAND: u8 = 1 << 0;
    pub const ETHERNET: u8 = 1 << 2;
}

/// Values of [`PaosReg::admin_status`] and [`PaosReg::oper_status`].
pub mod port_status {
    pub const UP: u8 = 1;
    pub const DOWN: u8 = 2;
}
