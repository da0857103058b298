//! The header field of the vendor classes.

use super::Mad;

crate::fields!(Mad {
    reserved = 296;
    /// In classes 0x30 to 0x4F: the vendor that defines the MAD.
    oui: u32 = 24;
});
