//! The notices that ferrib's agents and subnet manager send.

use crate::mad::smp::Capabilities;
use crate::mad::{Notice, Trap};
use crate::{Gid, Lid};

const URGENT: u8 = 1;
const SUBNET_MANAGEMENT: u8 = 3;
const INFORMATION: u8 = 4;

const ADAPTER: u32 = 1;
const SWITCH: u32 = 2;
const CLASS_MANAGER: u32 = 4;

fn generic(trap: Trap, severity: u8, producer: u32) -> Notice {
    Notice::new().with_generic(true).with_trap(trap).with_severity(severity).with_producer(producer)
}

/// Trap 128: a port of this switch went up or down.
pub fn link_state_notice(switch: Lid) -> Notice {
    generic(Trap::LINK_STATE_CHANGED, URGENT, SWITCH)
        .with_issuer_lid(switch)
        .with_switch_lid(switch)
}

/// Trap 144: the capabilities of this adapter port changed.
pub fn capabilities_notice(lid: Lid, capabilities: Capabilities) -> Notice {
    let notice = generic(Trap::LOCAL_CHANGES, INFORMATION, ADAPTER).with_issuer_lid(lid);
    notice.with_port_lid(lid).with_capabilities(capabilities)
}

/// One of traps 64 to 67, by which the SA says that a port or a group came or went.
pub fn gid_notice(trap: Trap, gid: Gid) -> Notice {
    generic(trap, SUBNET_MANAGEMENT, CLASS_MANAGER).with_gid(gid)
}
