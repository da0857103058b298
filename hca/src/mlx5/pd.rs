//! Protection domains.

use std::sync::Arc;

use super::Adapter;
use super::layout::{CommandHeader, DeallocPdIn, command};
use super::object::Object;
use crate::{Result, provider};

/// The keys and queue pairs that may be used together.
pub struct Pd {
    pub number: u32,
    _object: Object,
    adapter: Arc<Adapter>,
}

impl Pd {
    /// Allocates one.
    pub fn new(adapter: &Arc<Adapter>) -> Result<Arc<Self>> {
        let reply = adapter.firmware.run(command::ALLOC_PD, &CommandHeader::new());
        let number = reply.map_err(|error| error.during("creating a protection domain"))?.pd();
        let _object =
            Object::new(&adapter.firmware, command::DEALLOC_PD, DeallocPdIn::new().set_pd(number));
        Ok(Arc::new(Self { number, _object, adapter: adapter.clone() }))
    }

    /// The adapter that it belongs to.
    pub fn adapter(&self) -> &Arc<Adapter> {
        &self.adapter
    }
}

impl provider::Pd for Pd {
    fn number(&self) -> u32 {
        self.number
    }
}
