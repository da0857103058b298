//! Names by which an adapter's users learn of each other, in whatever process they are.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use crate::held::Call;
use crate::{Port, Result, lock, services};

/// How many hold each name.
#[derive(Default)]
struct Holders(Mutex<BTreeMap<Vec<u8>, usize>>);

/// A hold on a name, which any number can have at once. It ends when this is dropped.
pub struct Name {
    bytes: Vec<u8>,
    holders: Arc<Holders>,
    port: Port,
}

impl Name {
    /// Also returns how many other holds there are on that name, on any port of the adapter.
    pub fn take(port: &Port, bytes: Vec<u8>) -> Result<(Self, usize)> {
        let ask = |owner: &Arc<ferrib_hca::ipc::Connection>| {
            owner.call(port.number(), &Call::TakeName { name: bytes.clone() })
        };
        let everywhere = port.owner().map(ask).transpose()?;
        let Ok(holders) =
            services::shared(port.device(), 0, || Ok::<_, Infallible>(Holders::default()));
        let here =
            *lock(&holders.0).entry(bytes.clone()).and_modify(|it| *it += 1).or_insert(1) - 1;
        Ok((Self { bytes, holders, port: services::detached(port) }, everywhere.unwrap_or(here)))
    }

    /// The name.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        let mut holders = lock(&self.holders.0);
        if let Some(count @ 2..) = holders.remove(&self.bytes) {
            holders.insert(self.bytes.clone(), count - 1);
        }
        drop(holders);
        if let Some(owner) = self.port.owner() {
            owner.post(self.port.number(), &Call::DropName { name: self.bytes.clone() });
        }
    }
}
