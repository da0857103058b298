//! Finding targets: the SA says which ports manage devices, and each of those lists its services.

mod agent;
#[cfg(test)]
mod fuzz;
mod ports;
mod records;

pub(crate) use agent::Controller;
use ferrib_mad::{Address, MadPort};
use ferrib_verbs::Port;
use ferrib_wire::mad::sa::{PathRecord, Query};
use ferrib_wire::mad::{Attribute, Class, Mad, Method, Record};
use ferrib_wire::{Gid, PKey};
pub(crate) use ports::wait_for_listing;
use records::{ControllerProfile, IoUnitInfo, ServiceEntry};

use crate::address::{IO_CLASSES, Route};
use crate::{Error, TargetAddress};

/// Lists the SRP targets that an InfiniBand port can reach, once for each partition that it shares
/// with them, as `ibsrpdm -c` does.
///
/// A port that does not answer is logged and left out. On Ethernet, which has no SA, this fails.
pub fn discover(port: &Port) -> Result<Vec<TargetAddress>, Error> {
    let mad = MadPort::open(port)?;
    let lids = ports::device_managers(&mad.sa()?)?;
    let mut pkeys: Vec<PKey> =
        port.pkeys()?.into_iter().filter(|pkey| pkey.partition() != 0).collect();
    pkeys.sort_unstable_by_key(|pkey| (pkey.partition(), !pkey.is_full()));
    pkeys.dedup_by_key(|pkey| pkey.partition());
    let mut targets = Vec::new();
    for (lid, pkey) in lids.into_iter().flat_map(|lid| pkeys.iter().map(move |pkey| (lid, *pkey))) {
        let query = Query::new().with(PathRecord::SGID, port.gid(0)?).with(PathRecord::DLID, lid);
        let paths = mad
            .sa()?
            .table(query.with(PathRecord::PKEY, pkey).with(PathRecord::PATH_COUNT, 1))
            .wait()?;
        let Some(path) = paths.first() else { continue };
        let ask = |request| Ok(*mad.request(&Address::from(path), request).wait()?.mad());
        if let Err(error) = list(ask, path.dgid(), path.pkey(), &mut targets) {
            tracing::warn!("the port with LID {lid} does not list its SRP targets: {error}");
        }
    }
    Ok(targets)
}

/// Adds the targets of the port that `ask` reaches.
fn list(
    mut ask: impl FnMut(Mad) -> Result<Mad, Error>,
    gid: Gid,
    pkey: PKey,
    targets: &mut Vec<TargetAddress>,
) -> Result<(), Error> {
    let mut get = |id: u16, modifier: u32| {
        ask(Mad::with_header(Class::DEVICE, Method::GET, id).with_modifier(modifier))
    };
    for slot in get(IoUnitInfo::ID, 0)?.attribute::<IoUnitInfo>().controllers() {
        let profile: ControllerProfile = get(ControllerProfile::ID, slot.into())?.attribute();
        if !IO_CLASSES.contains(&profile.io_class()) {
            tracing::debug!("controller {} is not of an SRP class", profile.guid());
            continue;
        }
        for first in (0..profile.service_count()).step_by(ServiceEntry::PER_MAD.into()) {
            let count = ServiceEntry::PER_MAD.min(profile.service_count() - first);
            let response =
                get(ServiceEntry::ID, ServiceEntry::modifier(slot, first, first + (count - 1)))?;
            let entries = response.data().chunks(ServiceEntry::SIZE).take(count.into());
            targets.extend(entries.filter_map(|bytes| {
                let entry = ServiceEntry::parse(bytes).ok()?;
                let route = Route::Ib { gid, pkey, service: entry.service() };
                let mut target = TargetAddress::new(entry.id_ext()?, profile.guid(), route);
                target.io_class = profile.io_class();
                Some(target)
            }));
        }
    }
    Ok(())
}
