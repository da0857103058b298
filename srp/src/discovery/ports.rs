//! What the SA knows of the ports that manage devices.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrib_mad::{MadPort, Sa};
use ferrib_verbs::PortState;
use ferrib_verbs::runtime::Signal;
use ferrib_wire::Lid;
use ferrib_wire::mad::ClassPortInfo;
use ferrib_wire::mad::sa::{NodeRecord, PortInfoRecord, Query};
use ferrib_wire::mad::smp::Capabilities;

use crate::Error;

/// In the SA's `ClassPortInfo::capabilities`: it can match single bits of a port's capabilities.
const MATCHES_CAPABILITY_BITS: u16 = 1 << 13;
/// How many ports are asked about at once.
const QUERIES_AT_ONCE: usize = 16;
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// The LIDs of the ports that manage devices, in order.
pub(super) fn device_managers(sa: &Sa) -> Result<Vec<Lid>, Error> {
    let class = sa.get(Query::<ClassPortInfo>::new()).wait()?;
    let mut ports = Vec::new();
    if class.capabilities() & MATCHES_CAPABILITY_BITS != 0 {
        ports = sa.ports_with(Capabilities::DEVICE_MANAGEMENT).wait()?;
    } else {
        // As srp_daemon does: every end port, one by one.
        for nodes in sa.table(Query::<NodeRecord>::new()).wait()?.chunks(QUERIES_AT_ONCE) {
            let answers: Vec<_> = nodes.iter().map(|node| sa.table(by_lid(node.lid()))).collect();
            for answer in answers {
                ports.extend(answer.wait()?);
            }
        }
    }
    let mut lids: Vec<_> = ports.iter().filter(|it| manages(it)).map(PortInfoRecord::lid).collect();
    lids.sort_unstable();
    lids.dedup();
    Ok(lids)
}

/// Waits until the SA lists `port` among them, or until it does not if `is_listed` is false. Says
/// whether that was before `deadline`.
///
/// The subnet manager learns of it by a trap. A port that is not active is not waited for.
pub(crate) fn wait_for_listing(
    mad: &MadPort,
    is_listed: bool,
    deadline: Instant,
) -> Result<bool, Error> {
    let port = mad.port();
    let sa = mad.sa()?;
    let runtime = port.device().runtime();
    let answered = Arc::new(Signal::new().map_err(Error::system)?);
    let mut pause = FIRST_PAUSE;
    while runtime.now() < deadline {
        let attributes = port.attributes()?;
        if attributes.state != PortState::ACTIVE {
            return Ok(true);
        }
        // Until our own port says so, the SA can only be remembering an earlier state.
        if attributes.capabilities.contains(Capabilities::DEVICE_MANAGEMENT) == is_listed {
            let mut answer = sa.table(by_lid(attributes.lid));
            answered.clear();
            answer.notify(&answered);
            runtime.wait(&[answered.as_fd()], deadline);
            let ports = answer.poll().and_then(Result::ok);
            if ports.is_some_and(|ports| ports.iter().any(manages) == is_listed) {
                return Ok(true);
            }
        }
        runtime.sleep(pause);
        pause = LONGEST_PAUSE.min(2 * pause);
    }
    Ok(false)
}

fn by_lid(lid: Lid) -> Query<PortInfoRecord> {
    Query::new().with(PortInfoRecord::LID, lid)
}

fn manages(port: &PortInfoRecord) -> bool {
    port.info().capabilities().contains(Capabilities::DEVICE_MANAGEMENT)
}
