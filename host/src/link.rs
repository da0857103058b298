//! A port's link, as Linux describes it to programs.

use std::fmt;

use ferrib_verbs::{LinkLayer, PortAttributes};

/// Lanes and their code, the usual widths first.
const WIDTHS: [(u32, u8); 5] = [(4, 2), (1, 1), (2, 16), (8, 4), (12, 8)];
/// A lane's megabits a second, their code and their name.
const SPEEDS: [(u32, u8, &str); 7] = [
    (2500, 1, "SDR"),
    (5000, 2, "DDR"),
    (10_000, 4, "QDR"),
    (14_000, 16, "FDR"),
    (25_000, 32, "EDR"),
    (50_000, 64, "HDR"),
    (100_000, 128, "NDR"),
];

/// The width and the speed of a link. It prints as in sysfs.
pub struct LinkRate {
    width: (u32, u8),
    speed: (u32, u8, &'static str),
}

impl LinkRate {
    /// A link of the port's rate. As in Linux, an unknown one is 4X QDR.
    pub fn of(port: &PortAttributes) -> Self {
        let mbps = port.rate.and_then(|rate| rate.mbps());
        let mut links =
            WIDTHS.into_iter().flat_map(|width| SPEEDS.map(|speed| Self { width, speed }));
        let link = links.find(|link| Some(link.mbps()) == mbps);
        link.unwrap_or(Self { width: WIDTHS[0], speed: SPEEDS[2] })
    }

    fn mbps(&self) -> u32 {
        self.width.0 * self.speed.0
    }

    pub fn width_code(&self) -> u8 {
        self.width.1
    }

    pub fn speed_code(&self) -> u8 {
        self.speed.1
    }
}

impl fmt::Display for LinkRate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gbps = f64::from(self.mbps()) / 1000.0;
        write!(f, "{gbps} Gb/sec ({}X {})", self.width.0, self.speed.2)
    }
}

/// The port's capability mask. Linux has its own use for one bit.
pub fn capabilities(port: &PortAttributes) -> u32 {
    const IP_BASED_GIDS: u32 = 1 << 26;
    let own = if port.link_layer == LinkLayer::Ethernet { IP_BASED_GIDS } else { 0 };
    port.capabilities.bits() & !IP_BASED_GIDS | own
}
