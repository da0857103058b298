//! Vendor classes, and the two that `ibping` and `ibsysstat` use.

/// The OUI of the ping and system status classes.
pub const OPENIB_OUI: u32 = 0x00_1405;

crate::codes! {
    /// The attributes of the system status class. Each answer is text.
    pub struct Sysstat(u16) {
        PING = 0x10, "ping";
        HOST = 0x11, "host";
        CPU = 0x12, "cpu";
    }
}
