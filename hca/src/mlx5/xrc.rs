//! Domains of extended reliable connections (XRC).

use std::sync::Arc;

use super::layout::{CommandHeader, DeallocXrcdIn, NO_USER_INDEX, command};
use super::object::Object;
use super::qp::Queues;
use super::queue_memory::QueueMemory;
use super::srq::XrcMembership;
use super::{Adapter, Cq, Pd, Srq};
use crate::error::during;
use crate::{Error, Result, lock};

/// The shared receive queues that the peers of some XRC targets may name.
pub struct XrcDomain {
    pub(super) number: u32,
    _object: Object,
    _adapter: Arc<Adapter>,
}

impl XrcDomain {
    pub(super) fn new(adapter: &Arc<Adapter>) -> Result<Arc<Self>> {
        during("creating an XRC domain", || {
            if !adapter.capabilities.general.xrc() {
                return Err(Error::unsupported("the device has no XRC"));
            }
            let number = adapter.firmware.run(command::ALLOC_XRCD, &CommandHeader::new())?.xrcd();
            let destroy = *DeallocXrcdIn::new().set_xrcd(number);
            let _object = Object::new(&adapter.firmware, command::DEALLOC_XRCD, &destroy);
            Ok(Arc::new(Self { number, _object, _adapter: adapter.clone() }))
        })
    }
}

/// What an XRC QP's context must name though it never uses them. Linux has the same.
pub(super) struct Placeholders {
    /// It is in a domain of its own, so no peer can name it.
    srq: Arc<Srq>,
    /// For initiators. It has no SRQ, so they refuse every request.
    empty_domain: Arc<XrcDomain>,
    pub cq: Arc<Cq>,
    pub pd: Arc<Pd>,
}

impl Placeholders {
    /// The adapter's, which last as long as any XRC QP.
    pub fn of(adapter: &Arc<Adapter>) -> Result<Arc<Self>> {
        let mut known = lock(&adapter.xrc_placeholders);
        if let Some(placeholders) = known.upgrade() {
            return Ok(placeholders);
        }
        let pd = Pd::new(adapter)?;
        let cq = Cq::new(adapter, 1, None)?;
        let domain = XrcDomain::new(adapter)?;
        let membership = XrcMembership { domain, cq: cq.clone(), index: NO_USER_INDEX };
        let allocate = |len| QueueMemory::new(adapter.dma(), len);
        let srq = Srq::with_memory(&pd, 1, 1, Some(membership), allocate)?;
        let placeholders = Arc::new(Self { srq, empty_domain: XrcDomain::new(adapter)?, cq, pd });
        *known = Arc::downgrade(&placeholders);
        Ok(placeholders)
    }

    pub fn for_initiator(self: &Arc<Self>, send_cq: Arc<Cq>) -> Queues {
        Queues { send_cq, ..self.for_target(&self.empty_domain) }
    }

    pub fn for_target(self: &Arc<Self>, domain: &Arc<XrcDomain>) -> Queues {
        Queues {
            send_cq: self.cq.clone(),
            receive_cq: self.cq.clone(),
            srq: Some(self.srq.clone()),
            xrc: Some((domain.clone(), self.clone())),
        }
    }
}
