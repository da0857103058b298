//! PCI addresses.

use std::fmt;
use std::str::FromStr;

use ferrib_wire::internal::escape;

/// A PCI function's address, written `0000:03:00.0` or `03:00.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    domain: u32,
    bus: u32,
    device: u32,
    function: u32,
}

/// Text that is no [`PciAddress`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("\"{}\" is not a PCI address such as 0000:03:00.0 or 03:00.0", escape(.0.as_bytes()))]
pub struct InvalidPciAddress(String);

impl PciAddress {
    fn parse(text: &str) -> Option<Self> {
        let field = |text: &str, max| {
            let value = u32::from_str_radix(text, 16).ok()?;
            (value <= max && !text.starts_with('+')).then_some(value)
        };
        let (rest, function) = text.rsplit_once('.')?;
        let (rest, device) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
        Some(Self {
            domain: field(domain, u32::MAX)?,
            bus: field(bus, 0xff)?,
            device: field(device, 0x1f)?,
            function: field(function, 7)?,
        })
    }
}

impl FromStr for PciAddress {
    type Err = InvalidPciAddress;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::parse(text).ok_or_else(|| InvalidPciAddress(text.into()))
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{}", self.domain, self.bus, self.device, self.function)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_print_as_sysfs_names_them() {
        let shown = |text: &str| text.parse::<PciAddress>().unwrap().to_string();
        assert_eq!(shown("3:0.1"), "0000:03:00.1");
        assert_eq!(shown("10002:AF:1f.7"), "10002:af:1f.7");
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", "mlx5_0", "03:00", "03:20.0", "03:00.8", "100:00.0", "0:0:3:0.0", "+3:0.0"]
        {
            assert!(text.parse::<PciAddress>().is_err(), "{text}");
        }
    }
}
