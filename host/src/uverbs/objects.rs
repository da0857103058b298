//! The objects of one context, by the handles that the program knows them by.

use std::any::Any;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use ferrib_hca::attributes::QpState;
use ferrib_hca::dma::DmaMemory;
use ferrib_hca::provider::{self, UserCq, UserQp};
use ferrib_wire::Gid;
use rustix::io::Errno;
use slab::Slab;

use super::abi::{CreateQp, RegMr};
use super::events::Route;
use super::xrc::Domain;
use crate::Result;

/// How many objects of a kind a context can have. Each ring and region takes a mapping, of which
/// both Linux and VFIO allow 65,535.
pub const MAX_OBJECTS: u32 = 1 << 14;
/// Address handles take nothing but a few bytes.
pub const MAX_AHS: u32 = 1 << 20;

/// In the order in which they are destroyed. One that names another keeps an `Rc` of it.
#[derive(Default)]
pub struct Objects {
    pub qps: Table<Qp>,
    pub srqs: Table<Rc<Srq>>,
    pub cqs: Table<Rc<Cq>>,
    pub xrc_domains: Table<Rc<DomainHandle>>,
    pub windows: Table<Window>,
    pub regions: Table<Region>,
    pub ahs: Table<Rc<Pd>, MAX_AHS>,
    pub pds: Table<Rc<Pd>>,
}

pub struct Pd(pub Arc<dyn provider::Pd>);

pub struct Region {
    pub key: Box<dyn provider::Key>,
    pub request: RegMr,
    pub memory: Arc<DmaMemory>,
    pub _pd: Rc<Pd>,
}

pub struct Window {
    pub key: Box<dyn provider::Key>,
    pub _pd: Rc<Pd>,
}

// Each queue's route comes first, since another queue may get its number once it is destroyed.

pub struct Cq {
    pub route: Route,
    pub queue: Arc<UserCq>,
    /// The address of the program's `ibv_cq`.
    pub user_handle: u64,
}

pub struct Srq {
    pub route: Route,
    pub queue: Arc<dyn provider::Srq>,
    pub max_receives: u32,
    pub max_sges: u32,
    pub xrc: Option<XrcMembership>,
    pub _pd: Rc<Pd>,
}

pub type XrcMembership = (Rc<DomainHandle>, Rc<Cq>);

/// One opening of an XRC domain, which other contexts may have opened too.
pub struct DomainHandle(pub Arc<Domain>);

pub struct Qp {
    pub route: Route,
    pub queue: Arc<UserQp>,
    pub request: CreateQp,
    /// As the program last set it or saw it.
    pub state: QpState,
    /// The groups that it is attached to, each with the LIDs that the program gave for it.
    pub groups: BTreeSet<(Gid, u16)>,
    pub _uses: Vec<Rc<dyn Any>>,
}

/// The objects of one kind.
pub struct Table<T, const LIMIT: u32 = MAX_OBJECTS>(Slab<T>);

impl<T, const LIMIT: u32> Default for Table<T, LIMIT> {
    fn default() -> Self {
        Self(Slab::new())
    }
}

impl<T, const LIMIT: u32> Table<T, LIMIT> {
    /// Returns the new handle.
    pub fn insert(&mut self, object: T) -> Result<u32> {
        if self.0.len() >= LIMIT as usize {
            tracing::warn!("a program wants more than {LIMIT} objects of one kind");
            return Err(Errno::NOMEM);
        }
        Ok(self.0.insert(object) as u32)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn get(&self, handle: u32) -> Result<&T> {
        self.0.get(handle as usize).ok_or(Errno::NOENT)
    }

    pub fn get_mut(&mut self, handle: u32) -> Result<&mut T> {
        self.0.get_mut(handle as usize).ok_or(Errno::NOENT)
    }

    pub fn remove(&mut self, handle: u32) -> Result<T> {
        self.0.try_remove(handle as usize).ok_or(Errno::NOENT)
    }
}

impl<T> Table<Rc<T>> {
    /// An object that no other names.
    pub fn get_unused(&self, handle: u32) -> Result<&T> {
        let object = self.get(handle)?;
        if Rc::strong_count(object) > 1 { Err(Errno::BUSY) } else { Ok(object) }
    }

    pub fn remove_unused(&mut self, handle: u32) -> Result<Rc<T>> {
        self.get_unused(handle)?;
        self.remove(handle)
    }
}
