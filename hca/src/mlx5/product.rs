//! The PCI functions that this driver drives.

/// A member of the family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Product {
    /// What it is sold as.
    pub name: &'static str,
    /// Its PCI device ID.
    pub device_id: u16,
    /// Whether it is an SR-IOV virtual function.
    pub virtual_function: bool,
}

/// Each product's name, and the device IDs of its physical and virtual functions.
const PRODUCTS: &[(&str, Option<u16>, Option<u16>)] = &[
    ("ConnectX-4", Some(0x1013), Some(0x1014)),
    ("ConnectX-4 Lx", Some(0x1015), Some(0x1016)),
    ("ConnectX-5", Some(0x1017), Some(0x1018)),
    ("ConnectX-5 Ex", Some(0x1019), Some(0x101a)),
    ("ConnectX-6", Some(0x101b), Some(0x101c)),
    ("ConnectX-6 Dx", Some(0x101d), None),
    ("ConnectX-6 Dx or later", None, Some(0x101e)),
    ("ConnectX-6 Lx", Some(0x101f), None),
    ("ConnectX-7", Some(0x1021), None),
    ("ConnectX-8", Some(0x1023), None),
    ("ConnectX-9", Some(0x1025), None),
    ("ConnectX-10", Some(0x1027), None),
    ("ConnectX-10", Some(0x2101), None),
    ("BlueField", Some(0xa2d2), Some(0xa2d3)),
    ("BlueField-2", Some(0xa2d6), None),
    ("BlueField-3", Some(0xa2dc), None),
    ("BlueField-4", Some(0xa2df), None),
];

impl Product {
    /// Mellanox's PCI vendor ID.
    pub const VENDOR_ID: u16 = 0x15b3;

    /// The product with these PCI IDs, if it is one of the family.
    pub fn find(vendor_id: u16, device_id: u16) -> Option<Self> {
        PRODUCTS.iter().find_map(|&(name, physical_id, virtual_id)| {
            let virtual_function = virtual_id == Some(device_id);
            (vendor_id == Self::VENDOR_ID && (physical_id == Some(device_id) || virtual_function))
                .then_some(Self { name, device_id, virtual_function })
        })
    }
}
