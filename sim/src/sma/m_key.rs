//! The M_Key, which protects an adapter's port or the switch from other subnet managers.

use std::time::{Duration, Instant};

use ferrib_wire::mad::smp::PortInfo;
use ferrib_wire::mad::{Mad, Method};

#[derive(Default)]
pub(crate) struct Guard {
    /// When protection lapses, unless the right M_Key is shown first.
    lease_end: Option<Instant>,
}

impl Guard {
    /// Whether `smp` is to be answered. If not, `port` counts a violation.
    pub(crate) fn admits(&mut self, port: &mut PortInfo, smp: &Mad, now: Instant) -> bool {
        if self.lease_end.take_if(|end| *end <= now).is_some() {
            port.set_m_key_protection(0);
        }
        if is_shown(port, smp) {
            self.lease_end = None;
        } else if smp.method() != Method::GET || port.m_key_protection() > 1 {
            port.set_m_key_violations(port.m_key_violations().saturating_add(1));
            if port.m_key_lease() != 0 {
                self.lease_end.get_or_insert(now + Duration::from_secs(port.m_key_lease().into()));
            }
            return false;
        }
        true
    }
}

fn is_shown(port: &PortInfo, smp: &Mad) -> bool {
    [0, smp.m_key()].contains(&port.m_key())
}

/// Whether the sender of an admitted `smp` may read the key. A Set has shown the key that it
/// replaces, and a manager learns the new one from the answer.
pub(crate) fn is_readable(port: &PortInfo, smp: &Mad) -> bool {
    smp.method() == Method::SET || is_shown(port, smp) || port.m_key_protection() == 0
}

/// Takes the key's fields from a Set. Violations can only be cleared.
pub(crate) fn set(port: &mut PortInfo, wanted: &PortInfo) {
    port.set_m_key(wanted.m_key()).set_m_key_lease(wanted.m_key_lease());
    port.set_m_key_protection(wanted.m_key_protection());
    if wanted.m_key_violations() == 0 {
        port.set_m_key_violations(0);
    }
}
