//! Serving a program that has its own driver for the datapath: rdma-core's library for the adapter.
//!
//! That library lays out its rings in the program's memory, and describes them in a part of each
//! command that only the adapter's family understands. Linux calls that part `udata`.

use std::sync::Arc;

use crate::Result;
use crate::bus::Iova;
use crate::dma::DmaMemory;

/// The memory of a program that is giving a command.
pub trait UserMemory {
    /// Whole pages that hold nothing but rings or doorbell records, mapped in this process too.
    fn share(&mut self, address: u64, len: usize) -> Result<Arc<DmaMemory>>;

    /// The pages around any bytes, which only the adapter can then read and write.
    fn pin(&mut self, address: u64, len: usize) -> Result<Arc<DmaMemory>>;
}

/// The memory that a client has mapped.
pub trait ClientMemory {
    /// The mapping that holds all `len` bytes at `iova`, and where in it they start.
    fn find(&self, iova: Iova, len: usize) -> Result<(&Arc<DmaMemory>, usize)>;
}

/// The family's own part of a command and of its response.
pub struct UserData<'a> {
    /// What the library has sent.
    pub request: &'a [u8],
    /// What it gets back, as far as it has room.
    pub response: &'a mut Vec<u8>,
    /// What the request's addresses mean.
    pub memory: &'a mut dyn UserMemory,
}

/// What programs are told of an adapter, beyond its [attributes](crate::attributes).
#[derive(Clone, Copy, Debug)]
pub struct UserAttributes {
    /// The maker's IEEE identifier.
    pub vendor_oui: u32,
    /// The PCI revision.
    pub revision: u8,
    /// The most requests that any kind of QP can hold, if each has one SGE.
    pub max_requests: u32,
    /// The most SGEs in a send.
    pub max_send_sges: u32,
    /// How many QPs one multicast group can have attached.
    pub max_group_members: u32,
    /// Whether it has extended reliable connections.
    pub has_xrc: bool,
    /// Whether it has memory windows, of types 1 and 2B.
    pub has_windows: bool,
    /// Whether connections can have alternate paths.
    pub has_migration: bool,
}
