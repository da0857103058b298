//! What the clients together tell the subnet that a port can do.

use std::collections::BTreeMap;
use std::sync::Mutex;

use ferrib_hca::provider::Provider;
use ferrib_verbs::{Result, lock};
use ferrib_wire::mad::smp::Capabilities as Mask;

/// What each has set, by port and client. A port has a bit for as long as any client wants it.
#[derive(Default)]
pub(super) struct Capabilities(Mutex<BTreeMap<(u8, u64), Mask>>);

impl Capabilities {
    pub fn change(
        &self,
        provider: &dyn Provider,
        (port, client): (u8, u64),
        set: Mask,
        clear: Mask,
    ) -> Result<()> {
        let mut all = lock(&self.0);
        let others = all.iter().filter(|(key, _)| key.0 == port && key.1 != client);
        let others = others.fold(Mask::empty(), |union, (_, &mask)| union | mask);
        let old = all.get(&(port, client)).copied().unwrap_or_default();
        let new = (old - clear) | set;
        provider.set_capabilities(port, new - old, old - new - others)?;
        all.insert((port, client), new);
        all.retain(|_, mask| !mask.is_empty());
        Ok(())
    }

    /// Clears all that `client` alone has set.
    pub fn withdraw(&self, provider: &dyn Provider, client: u64) {
        let held = Vec::from_iter(lock(&self.0).clone().into_iter().filter(|it| it.0.1 == client));
        for (key, mask) in held {
            if let Err(error) = self.change(provider, key, Mask::empty(), mask) {
                tracing::debug!("{error}");
                lock(&self.0).remove(&key);
            }
        }
    }
}
