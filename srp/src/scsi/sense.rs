//! Sense data: why a command failed.

use std::fmt;

use zerocopy::IntoBytes;
use zerocopy::big_endian::U32;

use super::{clip, padded, wire_structs};

/// The broad class of a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SenseKey(pub u8);

impl SenseKey {
    /// Nothing to report.
    pub const NO_SENSE: Self = Self(0);
    /// The command succeeded, with some effort.
    pub const RECOVERED_ERROR: Self = Self(1);
    /// The unit cannot be used at present.
    pub const NOT_READY: Self = Self(2);
    /// The storage is flawed.
    pub const MEDIUM_ERROR: Self = Self(3);
    /// The device has failed.
    pub const HARDWARE_ERROR: Self = Self(4);
    /// The command is wrong or unsupported.
    pub const ILLEGAL_REQUEST: Self = Self(5);
    /// The unit has news, and did not start the command.
    pub const UNIT_ATTENTION: Self = Self(6);
    /// The blocks may not be written.
    pub const DATA_PROTECT: Self = Self(7);
    const COPY_ABORTED: Self = Self(0xa);
    const MISCOMPARE: Self = Self(0xe);
    /// The target gave up; another try may work.
    pub const ABORTED_COMMAND: Self = Self(0xb);
}

impl fmt::Display for SenseKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            0x0 => "NO SENSE",
            0x1 => "RECOVERED ERROR",
            0x2 => "NOT READY",
            0x3 => "MEDIUM ERROR",
            0x4 => "HARDWARE ERROR",
            0x5 => "ILLEGAL REQUEST",
            0x6 => "UNIT ATTENTION",
            0x7 => "DATA PROTECT",
            0x8 => "BLANK CHECK",
            0xa => "COPY ABORTED",
            0xb => "ABORTED COMMAND",
            0xd => "VOLUME OVERFLOW",
            0xe => "MISCOMPARE",
            other => return write!(f, "sense key {other:#x}"),
        })
    }
}

wire_structs! {
    struct Fixed {
        response_code: u8,
        obsolete: u8,
        key: u8,
        information: U32,
        additional_len: u8,
        command_specific: U32,
        code: [u8; 2],
        unit_and_key_specific: [u8; 4],
    }
}

const FIXED: u8 = 0x70;
const DESCRIPTOR: u8 = 0x72;
const DEFERRED: u8 = 0x01;
const VALID: u8 = 0x80;

/// Decoded sense data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sense {
    key: SenseKey,
    code: u16,
    deferred: bool,
    information: Option<u64>,
    /// The segment of an EXTENDED COPY that failed.
    segment: u16,
}

impl Sense {
    pub(crate) const NONE: Self = Self::new(SenseKey::NO_SENSE, 0);
    pub(crate) const IN_TRANSITION: Self = Self::new(SenseKey::NOT_READY, 0x040a);
    pub(crate) const ON_STANDBY: Self = Self::new(SenseKey::NOT_READY, 0x040b);
    pub(crate) const UNAVAILABLE: Self = Self::new(SenseKey::NOT_READY, 0x040c);
    pub(crate) const OFFLINE: Self = Self::new(SenseKey::NOT_READY, 0x0412);
    pub(crate) const WRITE_ERROR: Self = Self::new(SenseKey::MEDIUM_ERROR, 0x0c00);
    pub(crate) const READ_ERROR: Self = Self::new(SenseKey::MEDIUM_ERROR, 0x1100);
    pub(crate) const BAD_IU: Self = Self::new(SenseKey::ILLEGAL_REQUEST, 0x0e03);
    pub(crate) const BAD_LIST_LENGTH: Self = Self::new(SenseKey::ILLEGAL_REQUEST, 0x1a00);
    pub(crate) const BAD_OPCODE: Self = Self::new(SenseKey::ILLEGAL_REQUEST, 0x2000);
    pub(crate) const OUT_OF_RANGE: Self = Self::new(SenseKey::ILLEGAL_REQUEST, 0x2100);
    pub(crate) const BAD_CDB_FIELD: Self = Self::new(SenseKey::ILLEGAL_REQUEST, 0x2400);
    pub(crate) const NO_SUCH_LUN: Self = Self::new(SenseKey::ILLEGAL_REQUEST, 0x2500);
    pub(crate) const BAD_LIST_FIELD: Self = Self::new(SenseKey::ILLEGAL_REQUEST, 0x2600);
    pub(crate) const BAD_RELEASE: Self = Self::new(SenseKey::ILLEGAL_REQUEST, 0x2604);
    pub(crate) const TOO_MANY_CSCDS: Self = Self::new(SenseKey::ILLEGAL_REQUEST, 0x2606);
    pub(crate) const BAD_CSCD_TYPE: Self = Self::new(SenseKey::ILLEGAL_REQUEST, 0x2607);
    pub(crate) const TOO_MANY_SEGMENTS: Self = Self::new(SenseKey::ILLEGAL_REQUEST, 0x2608);
    pub(crate) const BAD_SEGMENT_TYPE: Self = Self::new(SenseKey::ILLEGAL_REQUEST, 0x2609);
    pub(crate) const TOO_MUCH_INLINE_DATA: Self = Self::new(SenseKey::ILLEGAL_REQUEST, 0x260b);
    pub(crate) const CANNOT_REGISTER: Self = Self::new(SenseKey::ILLEGAL_REQUEST, 0x5504);
    pub(crate) const NO_SUCH_CSCD: Self = Self::new(SenseKey::COPY_ABORTED, 0x0804);
    pub(crate) const COPY_UNREACHABLE: Self = Self::new(SenseKey::COPY_ABORTED, 0x0d02);
    pub(crate) const WRONG_COPY_DEVICE: Self = Self::new(SenseKey::COPY_ABORTED, 0x0d03);
    pub(crate) const INEXACT_SEGMENT: Self = Self::new(SenseKey::COPY_ABORTED, 0x260a);
    pub(crate) const CANNOT_SAVE: Self = Self::new(SenseKey::ILLEGAL_REQUEST, 0x3900);
    pub(crate) const WRITE_PROTECTED: Self = Self::new(SenseKey::DATA_PROTECT, 0x2700);
    pub(crate) const NO_SPACE: Self = Self::new(SenseKey::DATA_PROTECT, 0x2707);
    pub(crate) const POWER_ON: Self = Self::new(SenseKey::UNIT_ATTENTION, 0x2900);
    pub(crate) const WAS_RESET: Self = Self::new(SenseKey::UNIT_ATTENTION, 0x2903);
    pub(crate) const RESERVATIONS_PREEMPTED: Self = Self::new(SenseKey::UNIT_ATTENTION, 0x2a03);
    pub(crate) const RESERVATIONS_RELEASED: Self = Self::new(SenseKey::UNIT_ATTENTION, 0x2a04);
    pub(crate) const REGISTRATIONS_PREEMPTED: Self = Self::new(SenseKey::UNIT_ATTENTION, 0x2a05);
    pub(crate) const CAPACITY_CHANGED: Self = Self::new(SenseKey::UNIT_ATTENTION, 0x2a09);
    pub(crate) const LUNS_CHANGED: Self = Self::new(SenseKey::UNIT_ATTENTION, 0x3f0e);

    const fn new(key: SenseKey, code: u16) -> Self {
        Self { key, code, deferred: false, information: None, segment: 0 }
    }

    /// The initiator's data differ from the disk at this offset of theirs.
    pub(crate) fn miscompare(at: u32) -> Self {
        Self { information: Some(at.into()), ..Self::new(SenseKey::MISCOMPARE, 0x1d00) }
    }

    /// The same cause, as the end of an EXTENDED COPY.
    pub(crate) fn aborting_copy(self) -> Self {
        Self::new(SenseKey::COPY_ABORTED, self.code)
    }

    /// Says which segment a copy was aborted at.
    pub(crate) fn in_segment(self, index: usize) -> Self {
        Self { segment: if self.key == SenseKey::COPY_ABORTED { index as u16 } else { 0 }, ..self }
    }

    /// Reads sense data in the fixed or the descriptor format.
    pub fn parse(data: &[u8]) -> Option<Self> {
        let &[response_code, ..] = data.first_chunk::<3>()?;
        let data = clip(data, 8 + usize::from(data.get(7).copied().unwrap_or(0)));
        let (key, code, information) = match response_code & !(VALID | DEFERRED) {
            FIXED => {
                let fixed: Fixed = padded(data);
                let valid = response_code & VALID != 0;
                (fixed.key, fixed.code, valid.then(|| fixed.information.get().into()))
            }
            DESCRIPTOR => {
                let [_, key, asc, ascq] = padded(data);
                (key, [asc, ascq], data.get(8..).and_then(information_descriptor))
            }
            _ => return None,
        };
        let key = SenseKey(key & 0xf);
        let code = u16::from_be_bytes(code);
        Some(Self { key, code, deferred: response_code & DEFERRED != 0, information, segment: 0 })
    }

    /// The fixed format.
    pub(crate) fn emit(self) -> [u8; size_of::<Fixed>()] {
        let information = self.information.and_then(|value| u32::try_from(value).ok());
        let fixed = Fixed {
            response_code: if information.is_some() { FIXED | VALID } else { FIXED },
            key: self.key.0,
            information: information.unwrap_or(0).into(),
            additional_len: size_of::<Fixed>() as u8 - 8,
            command_specific: u32::from(self.segment).into(),
            code: self.code.to_be_bytes(),
            ..Fixed::default()
        };
        padded(fixed.as_bytes())
    }

    /// Whether the two have the same key and code.
    pub(crate) fn is(self, other: Self) -> bool {
        (self.key, self.code) == (other.key, other.code)
    }

    /// Whether this target port does not serve the unit, though another may.
    pub(crate) fn is_inaccessible(self) -> bool {
        [Self::ON_STANDBY, Self::UNAVAILABLE, Self::OFFLINE].into_iter().any(|it| self.is(it))
    }

    /// Whether the unit is busy with something that ends by itself. The list is Linux's.
    pub(crate) fn is_temporary(self) -> bool {
        self.key == SenseKey::NOT_READY
            && matches!(self.code(), (0x04, 0x01 | 0x04..=0x0a | 0x11 | 0x14 | 0x1a | 0x1b | 0x1d))
    }

    /// Whether the storage itself has failed. LIO calls that a failure to communicate with it.
    pub(crate) fn is_storage_failure(self) -> bool {
        matches!(self.key, SenseKey::MEDIUM_ERROR | SenseKey::HARDWARE_ERROR)
            || matches!(self.code(), (0x08, _))
    }

    /// Whether it says that the unit was reset, or that its commands were cleared.
    pub(crate) fn is_reset(self) -> bool {
        self.key == SenseKey::UNIT_ATTENTION && matches!(self.code(), (0x29 | 0x2f, _))
    }

    /// The ASC and ASCQ, if it is a unit attention.
    pub(crate) fn unit_attention(self) -> Option<(u8, u8)> {
        (self.key() == SenseKey::UNIT_ATTENTION).then(|| self.code())
    }

    /// The class of the failure.
    pub fn key(self) -> SenseKey {
        self.key
    }

    /// The additional sense code and its qualifier.
    pub fn code(self) -> (u8, u8) {
        self.code.to_be_bytes().into()
    }

    /// The information field: for a medium error, the first bad block.
    pub fn information(self) -> Option<u64> {
        self.information
    }

    /// Whether this is about an earlier command, which had been reported as a success.
    pub fn is_deferred(self) -> bool {
        self.deferred
    }

    fn meaning(self) -> Option<&'static str> {
        Some(match self.code {
            0x0401 => "the unit is becoming ready",
            0x0402 => "the unit must be started",
            0x040a => "the target port is changing state",
            0x040b => "the target port is on standby",
            0x040c => "the target port is unavailable",
            0x0412 => "the target port is offline",
            0x0400..=0x04ff => "the unit is not ready",
            0x0800 => "the target cannot reach its storage",
            0x0c00 => "write error",
            0x0e03 => "the command's buffer does not fit it",
            0x1100 => "unrecovered read error",
            0x1a00 => "wrong parameter list length",
            0x1d00 => "the data differ",
            0x2000 => "unsupported command",
            0x2100 => "block address out of range",
            0x2400 => "invalid field in the CDB",
            0x2500 => "no such logical unit",
            0x2600 => "invalid field in the parameter list",
            0x2604 => "the reservation has another type",
            0x2707 => "the target's storage is full",
            0x2700..=0x27ff => "write protected",
            0x2800 => "the medium may have changed",
            0x2900..=0x29ff => "the unit was started or reset",
            0x2a03 | 0x2a05 => "another initiator has removed this one's key",
            0x2a04 => "the reservation was released",
            0x2a09 => "the capacity has changed",
            0x2a00..=0x2aff => "the unit's parameters have changed",
            0x2f00..=0x2fff => "commands were cleared",
            0x3900 => "parameters cannot be saved",
            0x3a00..=0x3aff => "no medium",
            0x3f0e => "the list of LUNs has changed",
            0x4400 => "internal target failure",
            0x5503 => "the target lacks resources",
            0x5504 => "the target cannot keep the registration",
            _ => return None,
        })
    }
}

fn information_descriptor(mut descriptors: &[u8]) -> Option<u64> {
    loop {
        let (&[kind, len], rest) = descriptors.split_first_chunk()?;
        let (body, rest) = rest.split_at_checked(len.into())?;
        if let (0, [flags, _, value @ ..]) = (kind, body) {
            let value = u64::from_be_bytes(*value.first_chunk()?);
            return (flags & VALID != 0).then_some(value);
        }
        descriptors = rest;
    }
}

impl fmt::Display for Sense {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (asc, ascq) = self.code();
        if let Some(meaning) = self.meaning() {
            write!(f, "{meaning} ")?;
        }
        write!(f, "({}, ASC/ASCQ {asc:02x}/{ascq:02x}", self.key)?;
        if let Some(information) = self.information {
            write!(f, ", information {information:#x}")?;
        }
        f.write_str(if self.deferred { ", from an earlier command)" } else { ")" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixed_format_puts_each_field_where_spc_does() {
        let bytes = [0x70, 0, 7, 0, 0, 0, 0, 10, 0, 0, 0, 0, 0x27, 0x07, 0, 0, 0, 0];
        assert_eq!(Sense::NO_SPACE.emit(), bytes);
        assert_eq!(
            Sense::parse(&bytes).unwrap().to_string(),
            "the target's storage is full (DATA PROTECT, ASC/ASCQ 27/07)"
        );
    }

    #[test]
    fn a_deferred_descriptor_yields_its_block() {
        let bytes = [0x73, 3, 0x0c, 0, 0, 0, 0, 12, 0, 10, 0x80, 0, 0, 0, 0, 1, 0, 0, 0, 2];
        let sense = Sense::parse(&bytes).unwrap();
        assert!(sense.is(Sense::WRITE_ERROR) && sense.is_deferred());
        assert_eq!(sense.information(), Some(0x1_0000_0002));
        assert_eq!(Sense::parse(&bytes[..19]).unwrap().information(), None);
    }

    #[test]
    fn bytes_past_the_stated_length_are_not_a_code() {
        let bytes = [0x70, 0, 6, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x29, 0x03];
        assert_eq!(Sense::parse(&bytes).unwrap().code(), (0, 0));
    }
}
