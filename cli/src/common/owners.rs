//! Ends a command when the `ferrib up` that holds its adapter stops or dies.

use std::sync::{Arc, Mutex};

use ferrib::verbs::internal::ipc::Connection;
use ferrib::verbs::internal::services::ServiceHandle;
use ferrib::verbs::{Device, internal, lock};
use ferrib_host::Dismissal;

use super::{Result, Stop, temporary};

static ALL: Mutex<Vec<Arc<Connection>>> = Mutex::new(Vec::new());

/// The owners of the held adapters that this process has opened.
pub fn all() -> Vec<Arc<Connection>> {
    lock(&ALL).clone()
}

#[derive(Default)]
pub(super) struct Owners {
    followers: Mutex<Vec<ServiceHandle>>,
    /// For each adapter, whether the command must do without it. One with another path goes on.
    is_gone: Arc<Mutex<Vec<bool>>>,
}

impl Owners {
    /// Call it for each adapter that the command opens, held or not.
    pub fn follow(&self, device: &Device, stop: &Arc<Stop>) -> Result {
        let mut adapters = lock(&self.is_gone);
        let index = adapters.len();
        adapters.push(false);
        drop(adapters);
        let Some(owner) = internal::owner(device) else { return Ok(()) };
        lock(&ALL).push(owner.clone());
        temporary::entrust_to(owner);

        let interruption = format!("interrupted, because {} is stopping", owner.owner());
        let is_gone = self.is_gone.clone();
        let stop = stop.clone();
        let dismiss = move |dismissal| {
            let mut is_gone = lock(&is_gone);
            is_gone[index] = true;
            match dismissal {
                _ if is_gone.contains(&false) => {}
                Dismissal::Stopping => stop.request_because(interruption.clone()),
                Dismissal::Lost(error) => stop.fail(error.to_string()),
            }
        };
        lock(&self.followers).extend(ferrib_host::follow_owner(device, dismiss)?);
        Ok(())
    }
}
