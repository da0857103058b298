//! Where a MAD goes, or came from.

use std::fmt;

use ferrib_wire::mad::Rate;
use ferrib_wire::mad::sa::PathRecord;
use ferrib_wire::{Gid, Lid, PKey, QKey, Qpn};

/// The other end of an exchange. An SMP uses only its LID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub(crate) lid: Lid,
    pub(crate) sl: u8,
    pub(crate) path_bits: u8,
    pub(crate) pkey: PKey,
    pub(crate) qpn: Qpn,
    pub(crate) qkey: QKey,
    pub(crate) global: Option<Global>,
    /// The static rate of the path that it was made from.
    pub(crate) rate: Option<Rate>,
}

/// What a global route header adds to an [`Address`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Global {
    /// The peer.
    pub dgid: Gid,
    /// Ours. Zero leaves the choice to the port.
    pub sgid: Gid,
    /// How many routers the packet may cross.
    pub hop_limit: u8,
    /// The traffic class.
    pub traffic_class: u8,
    /// The flow label.
    pub flow_label: u32,
}

impl Global {
    /// The route to `dgid` from whichever of our GIDs suits it.
    pub fn to(dgid: Gid) -> Self {
        Self { dgid, sgid: Gid::default(), hop_limit: 64, traffic_class: 0, flow_label: 0 }
    }
}

impl Address {
    /// Where directed SMPs are sent; their route is in the MAD.
    pub const DIRECTED: Self = Self::from_lid(Lid::PERMISSIVE);

    /// QP1 of the InfiniBand port with this LID, in the default partition.
    pub const fn from_lid(lid: Lid) -> Self {
        let pkey = PKey::DEFAULT;
        let qpn = Qpn::GSI;
        let qkey = QKey::GSI;
        Self { lid, sl: 0, path_bits: 0, pkey, qpn, qkey, global: None, rate: None }
    }

    /// QP1 of the RoCE port with this GID.
    pub fn from_gid(gid: Gid) -> Self {
        Self::from_lid(Lid(0)).with_global(Global::to(gid))
    }

    /// The peer's LID; zero on Ethernet.
    pub const fn lid(&self) -> Lid {
        self.lid
    }

    /// The peer's GID, if packets name it, as they always do on Ethernet.
    pub fn gid(&self) -> Option<Gid> {
        self.global.map(|global| global.dgid)
    }

    /// The service level.
    pub const fn sl(&self) -> u8 {
        self.sl
    }

    /// The partition. We send with the best membership that our port has in it.
    pub const fn pkey(&self) -> PKey {
        self.pkey
    }

    /// The same with another service level.
    #[must_use]
    pub const fn with_sl(self, sl: u8) -> Self {
        Self { sl, ..self }
    }

    /// The same in another partition.
    #[must_use]
    pub const fn with_pkey(self, pkey: PKey) -> Self {
        Self { pkey, ..self }
    }

    /// What stays the same between a packet to this port and one from it.
    pub(crate) fn peer(&self) -> Peer {
        match self.global {
            Some(global) if self.lid == Lid(0) => Peer::Gid(global.dgid),
            _ => Peer::Lid(self.lid),
        }
    }
}

/// The parts of an [`Address`] that only the CM and `ferrib run` need.
pub trait AddressExt {
    /// Which of our port's LIDs is used, if it has several.
    fn path_bits(&self) -> u8;

    /// The peer's queue pair.
    fn qpn(&self) -> Qpn;

    /// The global route, if packets have one.
    fn global(&self) -> Option<Global>;

    /// The same from another of our LIDs.
    #[must_use]
    fn with_path_bits(self, path_bits: u8) -> Self;

    /// The same port's queue pair `qpn`, which has the Q_Key `qkey`.
    #[must_use]
    fn with_queue_pair(self, qpn: Qpn, qkey: QKey) -> Self;

    /// The same with a global route header.
    #[must_use]
    fn with_global(self, global: Global) -> Self;
}

impl AddressExt for Address {
    fn path_bits(&self) -> u8 {
        self.path_bits
    }

    fn qpn(&self) -> Qpn {
        self.qpn
    }

    fn global(&self) -> Option<Global> {
        self.global
    }

    fn with_path_bits(self, path_bits: u8) -> Self {
        Self { path_bits, ..self }
    }

    fn with_queue_pair(self, qpn: Qpn, qkey: QKey) -> Self {
        Self { qpn, qkey, ..self }
    }

    fn with_global(self, global: Global) -> Self {
        Self { global: Some(global), ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Peer {
    Lid(Lid),
    Gid(Gid),
}

impl From<&PathRecord> for Address {
    fn from(path: &PathRecord) -> Self {
        let address = Self::from_lid(path.dlid()).with_sl(path.sl()).with_pkey(path.pkey());
        // The low bits of the source LID count only as far as the port's LMC reaches.
        let address = address.with_path_bits(path.slid().get() as u8 & 0x7f);
        let address = Self { rate: Some(path.rate()), ..address };
        if path.hop_limit() == 0 && path.dlid() != Lid(0) {
            return address;
        }
        address.with_global(Global {
            dgid: path.dgid(),
            sgid: path.sgid(),
            hop_limit: path.hop_limit(),
            traffic_class: path.traffic_class(),
            flow_label: path.flow_label(),
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.peer() {
            Peer::Lid(Lid::PERMISSIVE) => f.write_str("the end of the directed route"),
            Peer::Lid(lid) => write!(f, "LID {lid}"),
            Peer::Gid(gid) => gid.to_ip().fmt(f),
        }
    }
}
