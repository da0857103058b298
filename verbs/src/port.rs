//! One port of a device.

use std::fmt;
use std::time::Duration;

use ferrib_wire::mad::smp::{PhysicalState, PortState};
use ferrib_wire::packet::LinkLayer;
use ferrib_wire::{Gid, PKey};

use crate::services::Agents;
use crate::{Device, Error, ErrorKind, PortAttributes, Result};

/// Not every step of a link's training raises an event, so a wait also looks this often.
const RECHECK: Duration = Duration::from_millis(250);

/// One port of a [`Device`]. Clones name the same port, and compare equal.
///
/// The agents that answer peers on its behalf run until its last clone is dropped.
#[derive(Clone)]
pub struct Port {
    pub(crate) agents: Agents,
    device: Device,
    number: u8,
    link_layer: LinkLayer,
}

impl Port {
    pub(crate) fn new(device: Device, number: u8) -> Result<Self> {
        let link_layer = device.provider().port(number)?.link_layer;
        Ok(Self { agents: Agents::default(), device, number, link_layer })
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Its number, from 1.
    pub fn number(&self) -> u8 {
        self.number
    }

    /// What its cable carries.
    pub fn link_layer(&self) -> LinkLayer {
        self.link_layer
    }

    /// Asks the device for its state.
    pub fn attributes(&self) -> Result<PortAttributes> {
        self.device.provider().port(self.number)
    }

    /// An entry of its GID table. On InfiniBand, entry 0 holds the port's own GUID.
    pub fn gid(&self, index: u8) -> Result<Gid> {
        self.device.provider().gid(self.number, index.into())
    }

    /// Its partition table, unused entries included.
    pub fn pkeys(&self) -> Result<Vec<PKey>> {
        self.device.provider().pkeys(self.number)
    }

    /// The entry of its partition table for `pkey`'s partition, with full membership if it has that.
    pub fn find_pkey(&self, pkey: PKey) -> Result<(u16, PKey)> {
        let entries = (0..).zip(self.pkeys()?);
        let members = entries.filter(|(_, entry)| entry.matches(pkey.full()));
        members.min_by_key(|(_, entry)| !entry.is_full()).ok_or_else(|| {
            Error::invalid(format_args!(
                "{self} is no member of partition {pkey}; add it to that partition in the subnet manager"
            ))
        })
    }

    /// Waits until the port carries data.
    ///
    /// # Errors
    ///
    /// After `timeout`, with what the port is still waiting for.
    pub fn wait_active(&self, timeout: Duration) -> Result<PortAttributes> {
        let runtime = self.device.runtime();
        let events = self.device.events()?;
        let deadline = runtime.deadline(timeout);
        loop {
            let attributes = self.attributes()?;
            let Some(obstacle) = obstacle(&attributes) else {
                return self.wait_for_own_addresses(deadline).map(|()| attributes);
            };
            let Some(left) = deadline.checked_duration_since(runtime.now()) else {
                let text = format_args!("{self} is not active after {timeout:?}: {obstacle}");
                return Err(Error::new(ErrorKind::TimedOut, text));
            };
            events.wait(left.min(RECHECK));
        }
    }

    /// Refuses a port of another device than `device`.
    pub(crate) fn expect_on(&self, device: &Device) -> Result<()> {
        if self.device != *device {
            return Err(Error::invalid(format_args!("{self} is no port of {}", device.name())));
        }
        Ok(())
    }
}

/// What keeps a port with these attributes from carrying data, and the cure.
pub(crate) fn obstacle(attributes: &PortAttributes) -> Option<String> {
    let down = |advice| format!("its link is down ({}); {advice}", attributes.physical_state);
    Some(match (attributes.state, attributes.physical_state) {
        (PortState::ACTIVE, _) => return None,
        // A port cannot tell a manager that is busy from none.
        (PortState::INIT, _) => "it has a link, but no subnet manager has set it up yet. A busy \
             one takes a while; if the fabric has none, start one, such as \
             opensm"
            .to_owned(),
        (PortState::ARMED, _) => "a subnet manager has armed it, but not activated it yet; \
             if that lasts, see that manager's log"
            .to_owned(),
        (_, PhysicalState::DISABLED) => {
            down("the port is disabled, whatever its cable. Opening the adapter again enables it")
        }
        (_, PhysicalState::TRAINING | PhysicalState::RECOVERING) => down(
            "it has found the other end and is training. If that lasts, check that the cable \
             and both ports support the same speeds",
        ),
        _ => down("check the cable and the port at its other end"),
    })
}

impl PartialEq for Port {
    fn eq(&self, other: &Self) -> bool {
        (&self.device, self.number) == (&other.device, other.number)
    }
}

impl Eq for Port {}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "port {} of {}", self.number, self.device.name())
    }
}
