//! PCI configuration space: a type 0 header, power management, MSI-X and PCI Express with FLR.

use std::os::fd::OwnedFd;

use crate::Profile;

/// The size of BAR0, the only one: the initialisation segment, the MSI-X table, then UAR pages.
pub const BAR_SIZE: u64 = 32 << 20;
/// The size of configuration space.
pub const CONFIG_SIZE: usize = 4096;
/// How many MSI-X vectors the function has.
pub const MSIX_VECTORS: u16 = 64;
/// Where in BAR0 the MSI-X table and its pending bits lie. Whoever hosts the model emulates them,
/// as the kernel does under VFIO.
pub(crate) const MSIX_AREA: std::ops::Range<u64> = 0x2000..0x4000;

pub(crate) const MELLANOX: u16 = 0x15b3;
const CLASS_ETHERNET: u32 = 0x02_0000;
const CLASS_INFINIBAND: u32 = 0x02_0700;

const COMMAND: usize = 0x04;
const MEMORY_ENABLE: u8 = 1 << 1;
const BUS_MASTER: u8 = 1 << 2;
const POWER: usize = 0x40;
const EXPRESS: usize = 0x60;
const MSIX: usize = 0x9c;
/// The vendor's gateway to internal registers. Its semaphore works, and it offers no address space.
const GATEWAY: usize = 0xc0;
/// The upper byte of Device Control, and its bit that starts a function level reset.
const INITIATE_FLR: (usize, u8) = (EXPRESS + 9, 0x80);

pub(crate) fn device_id(profile: &Profile) -> u16 {
    profile.card.traits().device_ids[usize::from(profile.virtual_function)]
}

#[derive(Debug)]
pub(crate) struct ConfigSpace {
    bytes: [u8; 256],
    writable: [u8; 256],
}

impl ConfigSpace {
    pub(crate) fn new(profile: &Profile) -> Self {
        let vendor = u32::from(MELLANOX);
        let device = u32::from(device_id(profile));
        let class = if profile.ethernet { CLASS_ETHERNET } else { CLASS_INFINIBAND };
        let vectors = u32::from(MSIX_VECTORS - 1);
        // Offset, value, writable bits.
        let registers = [
            (0x00, device << 16 | vendor, 0),
            (COMMAND, 0x0010_0000, 0x0546), // Status: there is a capability list.
            (0x08, class << 8, 0),
            (0x0c, 0, 0xff),
            (0x10, 0xc, !(BAR_SIZE as u32 - 1)), // 64-bit prefetchable memory.
            (0x14, 0, !0),
            (0x2c, 1 << 16 | vendor, 0),
            (0x34, POWER as u32, 0),
            (0x3c, 0, 0xff),
            (POWER, 0x0003_0001 | (EXPRESS as u32) << 8, 0),
            (POWER + 4, 0x8, 0x3), // Leaving D3hot does not reset.
            (EXPRESS, 0x0002_0010 | (MSIX as u32) << 8, 0), // Version 2 endpoint.
            (EXPRESS + 0x04, 0x1000_8022, 0), // FLR, extended tags, 512-byte payloads.
            (EXPRESS + 0x08, 0x2810, 0x7fff),
            (EXPRESS + 0x0c, 0x0103, 0), // 8 GT/s, 16 lanes.
            (EXPRESS + 0x10, 0x0103_0000, 0x00cb),
            (EXPRESS + 0x28, 0, 0x005f),
            (EXPRESS + 0x2c, 0x0e, 0),
            (MSIX, vectors << 16 | (GATEWAY as u32) << 8 | 0x11, 0xc000_0000),
            (MSIX + 4, MSIX_AREA.start as u32, 0),
            (MSIX + 8, MSIX_AREA.start as u32 + 0x1000, 0),
            (GATEWAY, 0x0018_0009, 0),
            (GATEWAY + 0x4, 0, 0xffff),
            (GATEWAY + 0x8, 1, 0), // The ticket for the semaphore that follows.
            (GATEWAY + 0xc, 0, !0),
        ];
        let mut space = Self { bytes: [0; 256], writable: [0; 256] };
        for (offset, value, writable) in registers {
            space.bytes[offset..offset + 4].copy_from_slice(&value.to_le_bytes());
            space.writable[offset..offset + 4].copy_from_slice(&u32::to_le_bytes(writable));
        }
        space
    }

    /// Extended configuration space reads as zeros, which means that it has no capabilities.
    pub(crate) fn read(&self, offset: usize, data: &mut [u8]) {
        for (byte, at) in data.iter_mut().zip(offset..CONFIG_SIZE) {
            *byte = self.bytes.get(at).copied().unwrap_or(0);
        }
    }

    /// Returns whether the write asks for a function level reset.
    pub(crate) fn write(&mut self, offset: usize, data: &[u8]) -> bool {
        let mut reset = false;
        for (&byte, at) in data.iter().zip(offset..self.bytes.len()) {
            self.bytes[at] = self.bytes[at] & !self.writable[at] | byte & self.writable[at];
            reset |= at == INITIATE_FLR.0 && byte & INITIATE_FLR.1 != 0;
        }
        reset
    }

    #[inline]
    pub(crate) fn decodes_memory(&self) -> bool {
        self.bytes[COMMAND] & MEMORY_ENABLE != 0
    }

    pub(crate) fn is_bus_master(&self) -> bool {
        self.bytes[COMMAND] & BUS_MASTER != 0
    }
}

/// The eventfd of each MSI-X vector.
#[derive(Debug)]
pub(crate) struct Interrupts(Vec<Option<OwnedFd>>);

impl Interrupts {
    pub(crate) fn new() -> Self {
        Self((0..MSIX_VECTORS).map(|_| None).collect())
    }

    pub(crate) fn set(&mut self, vector: u16, eventfd: Option<OwnedFd>) {
        if let Some(entry) = self.0.get_mut(usize::from(vector)) {
            *entry = eventfd;
        }
    }

    pub(crate) fn raise(&self, vector: u16) {
        if let Some(Some(eventfd)) = self.0.get(usize::from(vector)) {
            // A full counter already wakes its reader.
            let _ = rustix::io::write(eventfd, &1u64.to_ne_bytes());
            ferrib_runtime::note_activity();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dword(space: &ConfigSpace, offset: usize) -> u32 {
        let mut bytes = [0; 4];
        space.read(offset, &mut bytes);
        u32::from_le_bytes(bytes)
    }

    #[test]
    fn sizing_the_bar_gives_32_mib_of_64_bit_memory() {
        let mut space = ConfigSpace::new(&Profile::default());
        space.write(0x10, &[0xff; 8]);
        assert_eq!((dword(&space, 0x10), dword(&space, 0x14)), (0xfe00_000c, 0xffff_ffff));
    }

    #[test]
    fn capability_list_has_power_express_msix_and_the_gateway() {
        let space = ConfigSpace::new(&Profile::default());
        let next = |&at: &usize| Some(dword(&space, at) as usize >> 8 & 0xff).filter(|&at| at != 0);
        let list = std::iter::successors(Some(dword(&space, 0x34) as usize), next);
        assert_eq!(
            list.map(|at| dword(&space, at) as u8).collect::<Vec<_>>(),
            [0x01, 0x10, 0x11, 0x09]
        );
    }

    #[test]
    fn flr_bit_asks_for_a_reset_and_reads_as_zero() {
        let mut space = ConfigSpace::new(&Profile::default());
        assert!(!space.write(0x68, &0x2810u16.to_le_bytes()));
        assert!(space.write(0x68, &0xa810u16.to_le_bytes()));
        assert_eq!(dword(&space, 0x68), 0x2810);
    }
}
