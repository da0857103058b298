//! What the state machines know about their port.

use ferrib_wire::mad::smp::PortState;
use ferrib_wire::{Gid, Guid, Lid, PKey};

use crate::internal::{AddressExt, Global};
use crate::{Address, Error, Summary};

/// The GUID by which ports that must use a GRH reach the SA.
const SA_GUID: Guid = Guid(0x0200_0000_0000_0002);

/// The port's attributes, as they were when it last changed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct CachedPort {
    pub number: u8,
    pub ethernet: bool,
    pub state: PortState,
    pub lid: Lid,
    pub lmc: u8,
    pub sm_lid: Lid,
    pub sm_sl: u8,
    pub grh_required: bool,
    pub gid: Gid,
    pub pkeys: Vec<PKey>,
}

impl CachedPort {
    pub fn is_active(&self) -> bool {
        self.state == PortState::ACTIVE
    }

    /// The index and value of our best P_Key for the partition of `pkey`.
    pub fn membership(&self, pkey: PKey) -> Result<(u16, PKey), Error> {
        let entries = (0..=u16::MAX).zip(self.pkeys.iter().copied());
        entries
            .filter(|(_, ours)| ours.partition() == pkey.partition() && pkey.partition() != 0)
            .min_by_key(|(_, ours)| !ours.is_full())
            .ok_or(Error::NoPartition { pkey, port: self.number })
    }

    /// Our best P_Key for each partition that we are in.
    pub fn memberships(&self) -> Vec<PKey> {
        let is_best = |&(index, pkey): &(u16, PKey)| {
            self.membership(pkey).is_ok_and(|(best, _)| best == index)
        };
        (0..=u16::MAX).zip(self.pkeys.iter().copied()).filter(is_best).map(|it| it.1).collect()
    }

    pub fn sa_address(&self) -> Address {
        let address = Address::from_lid(self.sm_lid).with_sl(self.sm_sl);
        match self.grh_required {
            true => address.with_global(Global::to(Gid::new(self.gid.prefix(), SA_GUID))),
            false => address,
        }
    }

    pub fn require_infiniband(&self, operation: &'static str) -> Result<(), Error> {
        if self.ethernet { Err(Error::Ethernet { operation, port: self.number }) } else { Ok(()) }
    }

    /// Whether QP1 can carry `request` now.
    pub fn require_active(&self, request: Summary) -> Result<(), Error> {
        let port = self.number;
        match self.state {
            PortState::ACTIVE => Ok(()),
            PortState::INIT | PortState::ARMED => Err(Error::NoSubnetManager { request, port }),
            _ => Err(Error::PortDown { request, port }),
        }
    }
}
