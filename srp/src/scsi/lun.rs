//! Logical unit numbers and their list.

use std::fmt;

use super::clip;

/// A logical unit's number, as Linux counts them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lun(pub u64);

impl Lun {
    /// Reads SCSI's eight-byte form, whose first two bytes are the number's lowest.
    #[inline]
    pub(crate) fn from_bytes(bytes: [u8; 8]) -> Self {
        Self(swap_pairs(u64::from_le_bytes(bytes)))
    }

    /// SCSI's eight-byte form.
    #[inline]
    pub(crate) fn to_bytes(self) -> [u8; 8] {
        swap_pairs(self.0).to_le_bytes()
    }

    /// Reads the answer to REPORT LUNS, as far as it is there.
    pub(crate) fn parse_list(data: &[u8]) -> Option<Vec<Self>> {
        let (&[a, b, c, d, ..], list) = data.split_first_chunk::<8>()?;
        let list = clip(list, u32::from_be_bytes([a, b, c, d]) as usize);
        Some(list.as_chunks().0.iter().copied().map(Self::from_bytes).collect())
    }

    /// The answer to REPORT LUNS.
    pub(crate) fn emit_list(luns: &[Self]) -> Vec<u8> {
        let header = (luns.len() as u32 * 8).to_be_bytes().into_iter().chain([0; 4]);
        header.chain(luns.iter().flat_map(|lun| lun.to_bytes())).collect()
    }
}

const fn swap_pairs(value: u64) -> u64 {
    const LOW: u64 = 0x00ff_00ff_00ff_00ff;
    (value & LOW) << 8 | value >> 8 & LOW
}

impl From<u64> for Lun {
    fn from(number: u64) -> Self {
        Self(number)
    }
}

impl fmt::Display for Lun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_match_those_of_linux() {
        // The example in the description of Linux's scsilun_to_int.
        let bytes = [0xd2, 0x04, 0x0b, 0x03, 0, 0, 0, 0];
        assert_eq!(Lun::from_bytes(bytes), Lun(0x0b03_d204));
        assert_eq!(Lun(0x0b03_d204).to_bytes(), bytes);
    }

    #[test]
    fn a_list_cut_short_yields_its_whole_entries() {
        let list = Lun::emit_list(&[0, 1, 2].map(Lun));
        assert_eq!(Lun::parse_list(&list[..28]), Some(vec![Lun(0), Lun(1)]));
        assert_eq!(Lun::parse_list(&list[..7]), None);
    }
}
