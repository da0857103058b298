//! What differs between the generations of adapter that the model can be.

use std::fmt;
use std::str::FromStr;

/// A generation of ConnectX.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Card {
    /// It wants fences after key changes, and a frame's headers in its work request.
    #[default]
    ConnectX4,
    /// It wants neither. It states its own timeouts, and takes larger pages and faster links.
    ConnectX7,
}

pub(crate) struct Traits {
    name: &'static str,
    /// Those of a physical function and of a virtual one.
    pub(crate) device_ids: [u16; 2],
    /// Major, minor and subminor.
    pub(crate) firmware: [u16; 3],
    pub(crate) timer_khz: u32,
    /// The InfiniBand speeds that it could run at, as bits of PTYS.
    pub(crate) infiniband_speeds: u16,
    /// Its Ethernet mode, as a bit of PTYS: of the extended field, or else of the first one.
    pub(crate) ethernet_mode: (bool, u32),
    pub(crate) needs_inline_headers: bool,
    /// The largest page of a key, as a logarithm.
    pub(crate) max_log_page: u8,
    /// The general capabilities that it has beside those of every card.
    pub(crate) capabilities: &'static [(&'static str, u64)],
}

const CONNECTX4: Traits = Traits {
    name: "connectx-4",
    device_ids: [0x1013, 0x1014],
    firmware: [12, 28, 2006],
    timer_khz: 125_000,
    // EDR.
    infiniband_speeds: 1 << 5,
    // 100GBASE-CR4.
    ethernet_mode: (false, 1 << 20),
    needs_inline_headers: true,
    max_log_page: 31,
    capabilities: &[],
};

const CONNECTX7: Traits = Traits {
    name: "connectx-7",
    device_ids: [0x1021, 0x101e],
    firmware: [28, 39, 1002],
    timer_khz: 1_000_000,
    // EDR, HDR and NDR.
    infiniband_speeds: 0b111 << 5,
    // 400GAUI-4.
    ethernet_mode: (true, 1 << 16),
    needs_inline_headers: false,
    max_log_page: 63,
    capabilities: &[
        // None is needed.
        ("umr_fence", 2),
        ("hca_cap_2", 1),
        ("dtor", 1),
        ("terminate_scatter_list_mkey", 1),
        ("sw_owner_id", 1),
        ("driver_version", 1),
        ("uar_4k", 1),
        ("umem_uid_0", 1),
        ("log_max_umem", 24),
        // Either clock.
        ("sq_ts_format", 2),
        ("rq_ts_format", 2),
    ],
};

impl Card {
    /// Every generation, oldest first.
    pub const ALL: &[Self] = &[Self::ConnectX4, Self::ConnectX7];

    pub(crate) fn traits(self) -> &'static Traits {
        match self {
            Self::ConnectX4 => &CONNECTX4,
            Self::ConnectX7 => &CONNECTX7,
        }
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.traits().name)
    }
}

/// A name that is no [`Card`]'s.
#[derive(Debug, thiserror::Error)]
#[error("the model is a {} or a {}", Card::ConnectX4, Card::ConnectX7)]
#[non_exhaustive]
pub struct UnknownCard;

/// Takes `connectx-7`, `ConnectX7` or `cx7`.
impl FromStr for Card {
    type Err = UnknownCard;

    fn from_str(text: &str) -> Result<Self, UnknownCard> {
        let short = |name: &str| {
            name.trim().to_lowercase().replace(['-', '_', ' '], "").replace("connectx", "cx")
        };
        let mut all = Self::ALL.iter().copied();
        all.find(|card| short(card.traits().name) == short(text)).ok_or(UnknownCard)
    }
}

#[cfg(test)]
mod tests {
    use super::Card;

    #[test]
    fn a_card_is_named_as_people_write_it() {
        for name in ["connectx-7", "ConnectX-7", " ConnectX 7\r\n", "CX7"] {
            assert_eq!(name.parse().ok(), Some(Card::ConnectX7), "{name}");
        }
        let error = "connectx-3".parse::<Card>().unwrap_err();
        assert_eq!(error.to_string(), "the model is a connectx-4 or a connectx-7");
    }
}
