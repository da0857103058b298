//! Records that repeat what the subnet manager has learnt, each beside the LID that it is about.

use crate::internal::{
    GuidInfo, InformInfo, LinearForwardingTable, MulticastForwardingTable, PKeyTable, SmInfo,
    SwitchInfo,
};
use crate::mad::smp::{NodeDescription, NodeInfo, PortInfo};
use crate::{Gid, Lid};

crate::record! {
    /// A node, as one of its ports with a LID sees it.
    pub struct NodeRecord(108) = 0x0011 {
        /// The port's LID.
        lid: Lid = 16;
        reserved = 16;
        /// The node's identity.
        info: NodeInfo = 320;
        /// Its name.
        description: NodeDescription = 512;
    }

    /// A port.
    pub struct PortInfoRecord(68) = 0x0012 {
        /// The LID of the port, or of its switch.
        lid: Lid = 16;
        /// The port's number.
        port: u8 = 8;
        /// Options of the query.
        options: u8 = 8;
        /// Its state.
        info: PortInfo = 512;
    }

    /// A switch.
    pub struct SwitchInfoRecord(24) = 0x0014 {
        /// The switch's LID.
        lid: Lid = 16;
        reserved = 16;
        /// Its settings.
        info: SwitchInfo = 160;
    }

    /// A block of a switch's unicast routes.
    pub struct LinearForwardingRecord(72) = 0x0015 {
        /// The switch's LID.
        lid: Lid = 16;
        /// The block.
        block: u16 = 16;
        reserved = 32;
        /// The routes.
        table: LinearForwardingTable = 512;
    }

    /// A block of a switch's multicast routes.
    pub struct MulticastForwardingRecord(72) = 0x0017 {
        /// The switch's LID.
        lid: Lid = 16;
        /// Which 16 ports.
        position: u8 = 4;
        reserved = 3;
        /// The block.
        block: u16 = 9;
        reserved = 32;
        /// The routes.
        table: MulticastForwardingTable = 512;
    }

    /// A subnet manager.
    pub struct SmInfoRecord(25) = 0x0018 {
        /// Its port's LID.
        lid: Lid = 16;
        reserved = 16;
        /// Its state.
        info: SmInfo = 168;
    }

    /// One direction of a cable.
    pub struct LinkRecord(6) = 0x0020 {
        /// The LID at this end.
        from_lid: Lid = 16;
        /// The port at this end.
        from_port: u8 = 8;
        /// The port at the other end.
        to_port: u8 = 8;
        /// The LID at the other end.
        to_lid: Lid = 16;
    }

    /// A block of a port's GUIDs.
    pub struct GuidInfoRecord(72) = 0x0030 {
        /// The port's LID.
        lid: Lid = 16;
        /// The block.
        block: u8 = 8;
        reserved = 8;
        reserved = 32;
        /// The GUIDs.
        table: GuidInfo = 512;
    }

    /// A block of a port's P_Keys.
    pub struct PKeyTableRecord(72) = 0x0033 {
        /// The LID of the port, or of its switch.
        lid: Lid = 16;
        /// The block.
        block: u16 = 16;
        /// The port's number.
        port: u8 = 8;
        reserved = 24;
        /// The P_Keys.
        table: PKeyTable = 512;
    }

    /// A subscription.
    pub struct InformInfoRecord(60) = 0x00F3 {
        /// Who subscribed.
        subscriber: Gid = 128;
        /// Tells its subscriptions apart.
        index: u16 = 16;
        reserved = 48;
        /// To what.
        info: InformInfo = 288;
    }
}
