//! The attributes of the device management class, by which a port lists its SRP targets.

use ferrib_wire::mad::Text;
use ferrib_wire::{Guid, ServiceId};

/// How the name of an SRP service starts. Its `id_ext` follows.
pub(super) const SERVICE_PREFIX: &str = "SRP.T10:";

ferrib_wire::record! {
    /// Which slots of a port's I/O unit hold a controller.
    pub(super) struct IoUnitInfo(132) = 0x0010 {
        /// Changes whenever the list does.
        change_id: u16 = 16;
        /// How many slots there are.
        slot_count: u8 = 8;
        reserved = 8;
        /// A nibble for each slot, the high one first.
        slots: [u8; 128] = 1024;
    }

    /// What one controller is.
    pub(super) struct ControllerProfile(128) = 0x0011 {
        /// The `ioc_guid` of its targets.
        guid: Guid = 64;
        reserved = 160;
        /// Which edition of SRP it follows.
        io_class: u16 = 16;
        /// Its kind.
        io_subclass: u16 = 16;
        /// Its protocol.
        protocol: u16 = 16;
        /// The protocol's version.
        protocol_version: u16 = 16;
        reserved = 32;
        /// How many requests it takes at once.
        send_queue_depth: u16 = 16;
        reserved = 8;
        /// How many RDMA reads it has outstanding.
        rdma_read_depth: u8 = 8;
        /// The longest message that it takes.
        send_size: u32 = 32;
        /// Its longest RDMA transfer.
        rdma_size: u32 = 32;
        /// The operations that it uses, in each direction.
        operations: u8 = 8;
        reserved = 8;
        /// How many services it has.
        service_count: u8 = 8;
        reserved = 72;
        /// What it is called.
        name: Text<64> = 512;
    }

    /// One service of a controller. A MAD holds up to four.
    pub(super) struct ServiceEntry(48) = 0x0012 {
        /// For SRP, the prefix and an `id_ext`.
        name: Text<40> = 320;
        /// What to connect to.
        service: ServiceId = 64;
    }
}

impl IoUnitInfo {
    pub(super) const PRESENT: u8 = 1;

    /// The slots that hold a controller, counted from 1.
    pub(super) fn controllers(&self) -> impl Iterator<Item = u16> {
        let nibbles = self.slots().into_iter().flat_map(|pair| [pair >> 4, pair & 0xf]);
        let slots = (1..=self.slot_count().into()).zip(nibbles);
        slots.filter(|(_, nibble)| *nibble == Self::PRESENT).map(|(slot, _)| slot)
    }
}

impl ServiceEntry {
    pub(super) const PER_MAD: u8 = 4;

    /// The attribute modifier that asks a controller for the entries from `first` to `last`.
    pub(super) fn modifier(slot: u16, first: u8, last: u8) -> u32 {
        u32::from(slot) << 16 | u32::from(last) << 8 | u32::from(first)
    }

    /// The `id_ext`, if this is an SRP service.
    pub(super) fn id_ext(&self) -> Option<u64> {
        let name = self.name().to_string();
        let digits = name.strip_prefix(SERVICE_PREFIX)?;
        digits.get(..16).unwrap_or(digits).parse().ok().map(Guid::get)
    }
}
