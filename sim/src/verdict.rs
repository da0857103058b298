//! What the model thinks of a driver's behaviour.

use std::fmt;

/// The status byte of a failed command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// Firmware failed for a reason of its own.
    InternalError = 0x01,
    /// The opcode or its modifier is not supported.
    BadOperation = 0x02,
    /// A field is out of range, or a reserved one is set.
    BadParameter = 0x03,
    /// The function is not at the stage of bring-up that the command needs.
    BadSystemState = 0x04,
    /// The command names an object that does not exist.
    BadResource = 0x05,
    /// The object is in use.
    ResourceBusy = 0x06,
    /// A capability's limit would be exceeded.
    ExceedsLimit = 0x08,
    /// The object is in the wrong state.
    BadResourceState = 0x09,
    /// An index is beyond its table.
    BadIndex = 0x0a,
    /// Firmware lacks the memory.
    NoResources = 0x0f,
    /// The queue pair is in the wrong state for the transition.
    BadQpState = 0x10,
    /// A management datagram was discarded.
    BadPacket = 0x30,
    /// A completion queue holds more than the size that it is to have.
    TooManyCompletions = 0x40,
    /// The input has the wrong length.
    BadInputLength = 0x50,
    /// The output has the wrong length.
    BadOutputLength = 0x51,
}

/// Why a command failed. The driver sees the status and the syndrome; the log keeps the reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    status: Status,
    syndrome: u32,
    reason: String,
    blames_driver: bool,
}

impl Refusal {
    /// Refuses a driver's mistake. Like firmware's, the syndrome identifies the check that failed.
    #[track_caller]
    pub(crate) fn new(status: Status, reason: impl Into<String>) -> Self {
        let place = std::panic::Location::caller();
        let hash = place
            .file()
            .bytes()
            .fold(place.line(), |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
        Self { status, syndrome: hash >> 8, reason: reason.into(), blames_driver: true }
    }

    /// Marks a failure that a correct driver can meet, which is therefore no verdict.
    pub(crate) fn blameless(self) -> Self {
        Self { blames_driver: false, ..self }
    }

    /// Uses the syndrome that real firmware is known to give.
    pub(crate) fn with_syndrome(self, syndrome: u32) -> Self {
        Self { syndrome, ..self }
    }

    pub(crate) fn blames_driver(&self) -> bool {
        self.blames_driver
    }

    /// The status that the driver reads.
    pub fn status(&self) -> Status {
        self.status
    }

    /// The syndrome that the driver reads.
    pub fn syndrome(&self) -> u32 {
        self.syndrome
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:?}, syndrome {:#x})", self.reason, self.status, self.syndrome)
    }
}

/// Returns a [`Refusal`] with the named status and a formatted reason unless the condition holds.
macro_rules! require {
    ($condition:expr, $status:ident, $($reason:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            let status = $crate::verdict::Status::$status;
            return Err($crate::verdict::Refusal::new(status, format!($($reason)+)));
        }
    };
}
pub(crate) use require;

/// Something that a driver should not have done.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Hardware is known to reject or punish this.
    Refused(String),
    /// No driver that is proven on hardware does this, so nobody knows what a card would do.
    Unproven(String),
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(what) => write!(f, "refused: {what}"),
            Self::Unproven(what) => write!(f, "unproven: {what}"),
        }
    }
}
