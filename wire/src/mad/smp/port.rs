//! Attributes of one port.

use crate::mad::{Rate, Timeout};
use crate::{Guid, Lid, Mtu, PKey};

crate::codes! {
    /// The logical state of a link.
    pub struct PortState(u8) {
        NO_CHANGE = 0, "NoChange";
        DOWN = 1, "Down";
        INIT = 2, "Initialize";
        ARMED = 3, "Armed";
        ACTIVE = 4, "Active";
    }

    /// The physical state of a link.
    pub struct PhysicalState(u8) {
        NO_CHANGE = 0, "NoChange";
        SLEEP = 1, "Sleep";
        POLLING = 2, "Polling";
        DISABLED = 3, "Disabled";
        TRAINING = 4, "PortConfigurationTraining";
        LINK_UP = 5, "LinkUp";
        RECOVERING = 6, "LinkErrorRecovery";
        TEST = 7, "PhyTest";
    }
}

crate::flags! {
    /// What a port can do, and which agents it runs.
    pub struct Capabilities: u32 {
        /// A subnet manager runs here.
        const SM = 1 << 1;
        /// Queues notices.
        const NOTICE = 1 << 2;
        /// Sends traps.
        const TRAP = 1 << 3;
        /// Migrates paths by itself.
        const AUTOMATIC_MIGRATION = 1 << 5;
        /// Has an SL to VL table.
        const SL_MAPPING = 1 << 6;
        /// Has an LED.
        const LED_INFO = 1 << 9;
        /// Its subnet manager is switched off.
        const SM_DISABLED = 1 << 10;
        /// Has a system image GUID.
        const SYSTEM_GUID = 1 << 11;
        /// The extended speed fields count.
        const EXTENDED_SPEEDS = 1 << 14;
        /// The second capability mask counts.
        const CAPABILITIES2 = 1 << 15;
        /// Runs a connection manager.
        const CM = 1 << 16;
        /// Runs a device management agent.
        const DEVICE_MANAGEMENT = 1 << 19;
        /// Runs an agent for a vendor class.
        const VENDOR_CLASS = 1 << 20;
        /// Sends trap 144 when these bits change.
        const CAPABILITY_NOTICE = 1 << 22;
        /// Passes on a request to register again with the SA.
        const CLIENT_REREGISTER = 1 << 25;
        /// Sends trap 144 for other changes too.
        const OTHER_CHANGES_NOTICE = 1 << 26;
        /// A switch that heeds the highest multicast LID that it is given.
        const MULTICAST_TOP = 1 << 30;
    }
}

crate::number_value!(Capabilities: |n| Capabilities::from_bits_retain(n as u32), |v| v.bits().into(););

crate::record! {
    /// Eight of a port's GUIDs. The modifier is the block.
    pub struct GuidInfo(64) = 0x0014 {
        /// Zero where none is assigned.
        guids: [Guid; 8] = 512 / 8;
    }

    /// A port's address, state and limits. The modifier is the port.
    pub struct PortInfo(64) = 0x0015 {
        /// The key that protects the port's management.
        m_key: u64 = 64;
        /// The high half of its GIDs.
        gid_prefix: u64 = 64;
        /// Its first LID.
        lid: Lid = 16;
        /// Where the master subnet manager is.
        sm_lid: Lid = 16;
        /// What it can do.
        capabilities: Capabilities = 32;
        /// The result of its self-test.
        diagnostic_code: u16 = 16;
        /// Seconds from a bad M_Key until protection lapses.
        m_key_lease: u16 = 16;
        /// The port that the request came in by.
        local_port: u8 = 8;
        /// Widths allowed: 1 is 1x, 2 is 4x, 4 is 8x, 8 is 12x and 16 is 2x. Zero changes nothing.
        width_enabled: u8 = 8;
        /// Widths possible.
        width_supported: u8 = 8;
        /// The width in use.
        width_active: u8 = 8;
        /// Speeds possible: 1 is SDR, 2 is DDR and 4 is QDR.
        speed_supported: u8 = 4;
        /// The logical state.
        state: PortState = 4;
        /// The physical state.
        physical_state: PhysicalState = 4;
        /// The physical state that it takes when the link goes down.
        link_down_default: PhysicalState = 4;
        /// How strictly the M_Key protects reads.
        m_key_protection: u8 = 2;
        reserved = 3;
        /// The port has 2^LMC LIDs.
        lmc: u8 = 3;
        /// The speed in use.
        speed_active: u8 = 4;
        /// Speeds allowed. Zero changes nothing.
        speed_enabled: u8 = 4;
        /// The MTU in use.
        neighbor_mtu: Option<Mtu> = 4;
        /// The service level that reaches the subnet manager.
        sm_sl: u8 = 4;
        /// Data VLs possible: codes 1 to 5 mean 1, 2, 4, 8 and 15.
        vl_capacity: u8 = 4;
        /// What kind of initialisation the port asks for.
        init_type: u8 = 4;
        /// How much high-priority traffic may pass before low.
        vl_high_limit: u8 = 8;
        /// Entries in the high-priority arbitration table.
        vl_arbitration_high_capacity: u8 = 8;
        /// Entries in the low-priority arbitration table.
        vl_arbitration_low_capacity: u8 = 8;
        /// What kind of initialisation the manager did.
        init_type_reply: u8 = 4;
        /// The largest MTU possible.
        mtu_capacity: Option<Mtu> = 4;
        /// Drops in a row that stall a VL.
        vl_stall_count: u8 = 3;
        /// How long a packet may stay at the head of a queue.
        head_of_queue_life: Timeout = 5;
        /// Data VLs in use, coded as the capacity is. Zero changes nothing.
        operational_vls: u8 = 4;
        /// Checks P_Keys on the way in.
        enforce_inbound: bool = 1;
        /// Checks P_Keys on the way out.
        enforce_outbound: bool = 1;
        /// Drops raw packets on the way in.
        filter_raw_inbound: bool = 1;
        /// Drops raw packets on the way out.
        filter_raw_outbound: bool = 1;
        /// SMPs with a wrong M_Key.
        m_key_violations: u16 = 16;
        /// Packets with a wrong P_Key.
        pkey_violations: u16 = 16;
        /// Packets with a wrong Q_Key.
        qkey_violations: u16 = 16;
        /// The size of the GUID table.
        guid_capacity: u8 = 8;
        /// Asks the port's SA clients to register again.
        client_reregister: bool = 1;
        /// Suppresses P_Key traps for multicast.
        multicast_pkey_trap_suppression: u8 = 2;
        /// How long a packet may take to cross the subnet.
        subnet_timeout: Timeout = 5;
        reserved = 3;
        /// How long the port's agent may take to answer.
        response_time: Timeout = 5;
        /// Physical errors that make a link integrity error.
        local_physical_errors: u8 = 4;
        /// Overruns that make an excessive overrun error.
        overrun_errors: u8 = 4;
        /// The most credits that the port can offer.
        max_credit_hint: u16 = 16;
        reserved = 8;
        /// The link's round trip, in units of 4 ns.
        round_trip_latency: u32 = 24;
        /// More capability bits.
        capabilities2: u16 = 16;
        /// The extended speed in use: 1 is FDR, 2 is EDR, 4 is HDR and 8 is NDR.
        extended_speed_active: u8 = 4;
        /// Extended speeds possible.
        extended_speed_supported: u8 = 4;
        reserved = 3;
        /// Extended speeds allowed. Zero changes nothing.
        extended_speed_enabled: u8 = 5;
    }

    /// 32 of a port's P_Keys. The modifier is the block, and on a switch also the port << 16.
    pub struct PKeyTable(64) = 0x0016 {
        /// Zero where there is none.
        pkeys: [PKey; 32] = 512;
    }

    /// The VL for each service level. On a switch the modifier is input port << 8 | output port.
    pub struct SlToVlTable(8) = 0x0017 {
        /// Indexed by service level.
        vls: [u8; 16] = 64;
    }

    /// 32 arbitration entries. The modifier is block << 16 | port; blocks 1 and 2 are low priority.
    pub struct VlArbitrationTable(64) = 0x0018 {
        /// Each entry is a VL and its weight.
        entries: [[u8; 2]; 32] = 512;
    }
}

impl PortInfo {
    /// The numbers of data VLs that the codes from 0 stand for.
    const VLS: [u8; 6] = [0, 1, 2, 4, 8, 15];

    /// How many data VLs are possible.
    pub fn max_vls(&self) -> u8 {
        Self::VLS.get(usize::from(self.vl_capacity())).copied().unwrap_or(0)
    }

    /// The code for as many data VLs as fit in `count`.
    pub fn vl_code(count: u8) -> u8 {
        Self::VLS.iter().rposition(|&vls| vls <= count).unwrap_or(0) as u8
    }

    /// The speed of the link as a whole.
    pub fn rate(&self) -> Rate {
        let lanes = match self.width_active() {
            2 => 4,
            4 => 8,
            8 => 12,
            16 => 2,
            _ => 1,
        };
        let extended = self.capabilities().contains(Capabilities::EXTENDED_SPEEDS);
        let lane_mbps = match (extended, self.extended_speed_active(), self.speed_active()) {
            (true, 1, _) => 14_000,
            (true, 2, _) => 25_000,
            (true, 4, _) => 50_000,
            (true, 8, _) => 100_000,
            (_, _, 4) => 10_000,
            (_, _, 2) => 5_000,
            _ => 2_500,
        };
        Rate::at_most(lanes * lane_mbps)
    }
}
