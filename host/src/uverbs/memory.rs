//! Protection domains and memory regions.

use std::rc::Rc;

use ferrib_hca::attributes::Access;
use ferrib_hca::page_size;
use ferrib_hca::provider::KeyConfig;
use rustix::io::Errno;

use super::Context;
use super::abi::{RegMr, RegMrResponse};
use super::command::DriverData;
use super::objects::{Pd, Region};
use crate::Result;
use crate::call::{Call, errno};

// The lowest four bits of `enum ibv_access_flags` are those of `Access`.
const MW_BIND: u32 = 1 << 4;
const RELAXED_ORDERING: u32 = 1 << 20;
/// On-demand paging, and the two kinds of flush.
const UNOFFERED: u32 = 1 << 6 | 1 << 8 | 1 << 9;
/// The ten that have a meaning, and those that an adapter may ignore.
const KNOWN: u32 = 0x3ff | 0x3ff << 20;

impl Context {
    pub(super) fn create_pd(&mut self, data: &mut DriverData<'_>) -> Result<u32> {
        let pd = self.adapter.provider().create_pd().map_err(errno)?;
        data.response = self.user.describe_pd(&*pd);
        self.objects.pds.insert(Rc::new(Pd(pd)))
    }

    pub(super) fn register(&mut self, call: &Call<'_>, request: RegMr) -> Result<RegMrResponse> {
        let RegMr { start, length, hca_va, access_flags: flags, .. } = request;
        let access = Access::from_bits_retain(flags) & Access::all();
        let offset = start as usize % page_size();
        let is_written_remotely = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        if hca_va as usize % page_size() != offset
            || (is_written_remotely && !access.contains(Access::LOCAL_WRITE))
            || flags & !KNOWN != 0
        {
            return Err(Errno::INVAL);
        }
        if flags & UNOFFERED != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let pd = Rc::clone(self.objects.pds.get(request.pd_handle)?);
        let is_writable = access.contains(Access::LOCAL_WRITE) || flags & MW_BIND != 0;
        let memory = self.pages.pin(call, start, length, is_writable)?;
        let range = offset..offset + length as usize;
        let is_relaxed = flags & RELAXED_ORDERING != 0;
        let config = KeyConfig { memory, range, start: hca_va, access, is_relaxed };
        let key = self.adapter.provider().create_key(&pd.0, config).map_err(errno)?;
        let value = key.value();
        let mr_handle = self.objects.regions.insert(Region { key, _pd: pd })?;
        Ok(RegMrResponse { mr_handle, lkey: value, rkey: value })
    }

    pub(super) fn deregister(&mut self, handle: u32) -> Result<()> {
        self.objects.regions.remove(handle)?.key.destroy().map_err(errno)
    }
}
