//! What we ask of our own port's firmware.

use ferrib_verbs::Port;
use ferrib_verbs::internal::{self, MadOutcome};
use ferrib_wire::mad::{Class, Mad};
use ferrib_wire::packet::LinkLayer;
use ferrib_wire::{Gid, PKey};

use crate::Result;
use crate::cached_port::CachedPort;

pub(crate) fn read_port(port: &Port) -> Result<CachedPort> {
    let attributes = port.attributes()?;
    let ethernet = attributes.link_layer == LinkLayer::Ethernet;
    Ok(CachedPort {
        number: attributes.number,
        ethernet,
        state: attributes.state,
        lid: attributes.lid,
        lmc: attributes.lmc,
        sm_lid: attributes.sm_lid,
        sm_sl: attributes.sm_sl,
        grh_required: attributes.grh_required,
        gid: port.gid(0).or_else(|error| if ethernet { Ok(Gid::default()) } else { Err(error) })?,
        pkeys: if ethernet { vec![PKey::DEFAULT] } else { port.pkeys()? },
    })
}

/// The firmware's answer to `request`, if it has an agent for it.
pub(crate) fn try_answer(port: &Port, request: &Mad, from_wire: bool) -> Result<Option<Mad>> {
    // Sparing the driver the classes that are always ours keeps connection set-up quick.
    if matches!(request.class(), Class::CM | Class::SA) {
        return Ok(None);
    }
    match internal::process_mad(port, request, from_wire)? {
        MadOutcome::Reply(response) => Ok(Some(response)),
        MadOutcome::Consumed | MadOutcome::Unhandled => Ok(None),
    }
}
