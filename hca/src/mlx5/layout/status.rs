//! The codes by which the firmware reports failure, and what they mean.

use std::fmt;

macro_rules! codes {
    ($(
        $(#[$doc:meta])*
        $name:ident { $($code:ident = $value:literal, $text:literal;)* }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name(pub u8);

        impl $name {
            $(pub const $code: Self = Self($value);)*
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let text = match self.0 {
                    $($value => $text,)*
                    _ => "unknown code",
                };
                write!(f, "{text} ({:#x})", self.0)
            }
        }
    )*};
}

codes! {
    /// How a command ended: the first byte of its reply.
    Status {
        OK = 0x0, "success";
        INTERNAL_ERROR = 0x1, "internal error";
        BAD_OPERATION = 0x2, "operation not supported";
        BAD_PARAMETER = 0x3, "bad parameter";
        BAD_SYSTEM_STATE = 0x4, "not allowed in the adapter's present state";
        BAD_RESOURCE = 0x5, "no such resource";
        RESOURCE_BUSY = 0x6, "resource in use";
        NOT_READY = 0x7, "firmware not ready";
        LIMIT_EXCEEDED = 0x8, "limit exceeded";
        BAD_RESOURCE_STATE = 0x9, "not allowed in the resource's present state";
        BAD_INDEX = 0xa, "index out of range";
        NO_RESOURCES = 0xf, "out of resources";
        BAD_QP_STATE = 0x10, "not allowed in the queue pair's present state";
        BAD_PACKET = 0x30, "bad packet";
        TOO_MANY_CQES = 0x40, "more completions outstanding than the new size holds";
        BAD_INPUT_LENGTH = 0x50, "wrong input length";
        BAD_OUTPUT_LENGTH = 0x51, "wrong output length";
    }

    /// Whether a command reached the firmware at all: the status of its queue entry.
    Delivery {
        OK = 0x0, "delivered";
        SIGNATURE = 0x1, "wrong signature";
        TOKEN = 0x2, "wrong token";
        BLOCK_NUMBER = 0x3, "wrong block number";
        OUTPUT_ALIGNMENT = 0x4, "misaligned output mailbox";
        INPUT_ALIGNMENT = 0x5, "misaligned input mailbox";
        FIRMWARE_ERROR = 0x6, "internal error";
        INPUT_LENGTH = 0x7, "wrong input length";
        OUTPUT_LENGTH = 0x8, "wrong output length";
        RESERVED_FIELD = 0x9, "a reserved field is not zero";
        ENTRY_TYPE = 0x10, "wrong type of queue entry";
    }

    /// What is wrong with the firmware, by its health buffer.
    HealthSyndrome {
        NONE = 0x0, "no error reported";
        INTERNAL_ERROR = 0x1, "internal error";
        DEAD_PROCESSOR = 0x7, "an embedded processor does not respond";
        HARDWARE_ERROR = 0x8, "unrecoverable hardware error";
        FIRMWARE_CRC = 0x9, "damaged firmware image";
        PAGE_FETCH = 0xa, "PCI error on reading a firmware page";
        PAGE_ERROR = 0xb, "error in a firmware page";
        EQ_OVERRUN = 0xc, "event queue overrun";
        EQ_ERROR = 0xd, "event queue in error";
        INVALID_EQ = 0xe, "no such event queue";
        FFSER = 0xf, "FFSER error";
        HIGH_TEMPERATURE = 0x10, "too hot";
        PAGE_POISONED = 0x12, "poisoned PCI data in a firmware page";
    }
}
