//! The directed SMPs that the subnet manager sends.

use std::time::Duration;

use ferrib_wire::mad::{Attribute, Class, Mad, Method};

use crate::engine::Destination;
use crate::internal::Context;
use crate::{Address, Retry};

/// SMPs have no flow control, so the first repeat comes soon; a slow guest gets 3 s in all.
const RETRY: Retry = Retry::doubling(Duration::from_millis(50), 6);

pub(super) fn get<A: Attribute>(modifier: u32) -> Mad {
    Mad::request::<A>(Class::SMP_DIRECTED, Method::GET).with_modifier(modifier)
}

pub(super) fn set<A: Attribute>(modifier: u32, attribute: &A) -> Mad {
    get::<A>(modifier).with_method(Method::SET).with_attribute(attribute)
}

/// The node that an SMP is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Target {
    Ourselves,
    Switch,
    /// Whatever is cabled to this port of the switch.
    Behind(u8),
}

impl Target {
    /// Sends `smp` and returns its transaction ID.
    pub fn send(self, cx: &mut Context<'_>, mut smp: Mad) -> u64 {
        let own = cx.port().number;
        match self {
            Self::Ourselves => smp.set_route(&[]),
            Self::Switch => smp.set_route(&[own]),
            Self::Behind(port) => smp.set_route(&[own, port]),
        };
        cx.request(Destination::Port(Address::DIRECTED), smp, RETRY)
    }
}
