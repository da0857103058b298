//! Protection domains, memory regions and memory windows.

use std::rc::Rc;
use std::sync::Arc;

use ferrib_hca::attributes::Access;
use ferrib_hca::dma::{DmaMemory, Rights};
use ferrib_hca::provider::KeyConfig;
use ferrib_hca::{ErrorKind, page_size};
use rustix::io::Errno;

use super::Context;
use super::abi::{AllocMw, AllocMwResponse, RegMr, RegMrResponse, ReregMr, ReregMrResponse};
use super::command::DriverData;
use super::objects::{Pd, Region, Window};
use crate::Result;
use crate::call::{Call, errno};

// The lowest four bits of `enum ibv_access_flags` are those of `Access`.
const MW_BIND: u32 = 1 << 4;
const RELAXED_ORDERING: u32 = 1 << 20;
/// On-demand paging, and the two kinds of flush.
const UNOFFERED: u32 = 1 << 6 | 1 << 8 | 1 << 9;
/// The ten that have a meaning, and those that an adapter may ignore.
const KNOWN: u32 = 0x3ff | 0x3ff << 20;
// `enum ibv_rereg_mr_flags`.
const CHANGE_TRANSLATION: u32 = 1 << 0;
const CHANGE_PD: u32 = 1 << 1;
const CHANGE_ACCESS: u32 = 1 << 2;

/// What the access `flags` allow, and whether they need writable pages.
fn rights(flags: u32) -> Result<(Access, bool)> {
    let access = Access::from_bits_retain(flags) & Access::all();
    let is_written_remotely = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
    if (is_written_remotely && !access.contains(Access::LOCAL_WRITE)) || flags & !KNOWN != 0 {
        return Err(Errno::INVAL);
    }
    if flags & UNOFFERED != 0 {
        return Err(Errno::OPNOTSUPP);
    }
    Ok((access, access.contains(Access::LOCAL_WRITE) || flags & MW_BIND != 0))
}

impl Context {
    pub(super) fn create_pd(&mut self, data: &mut DriverData<'_>) -> Result<u32> {
        let pd = self.adapter.provider().create_pd().map_err(errno)?;
        data.response = self.user.describe_pd(&*pd);
        self.objects.pds.insert(Rc::new(Pd(pd)))
    }

    pub(super) fn register(&mut self, call: &Call<'_>, request: RegMr) -> Result<RegMrResponse> {
        let region = self.create_region(call, request, None)?;
        let value = region.key.value();
        Ok(RegMrResponse {
            mr_handle: self.objects.regions.insert(region)?,
            lkey: value,
            rkey: value,
        })
    }

    /// As on Linux, the region keeps its key if only its rights or its domain change. After an error
    /// it is as it was.
    pub(super) fn reregister(
        &mut self,
        call: &Call<'_>,
        request: ReregMr,
    ) -> Result<ReregMrResponse> {
        let ReregMr { mr_handle, flags, region: given } = request;
        if flags == 0 {
            return Err(Errno::INVAL);
        }
        if flags & !(CHANGE_TRANSLATION | CHANGE_PD | CHANGE_ACCESS) != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let old = self.objects.regions.get(mr_handle)?;
        let source = |flag| if flags & flag == 0 { old.request } else { given };
        let request = RegMr {
            pd_handle: source(CHANGE_PD).pd_handle,
            access_flags: source(CHANGE_ACCESS).access_flags,
            ..source(CHANGE_TRANSLATION)
        };
        let mut pinned = None;
        if flags & CHANGE_TRANSLATION == 0 {
            let (access, is_writable) = rights(request.access_flags)?;
            if is_writable && old.memory.rights() == Rights::Read {
                return Err(Errno::ACCESS);
            }
            pinned = Some(Arc::clone(&old.memory));
            if (request.access_flags ^ old.request.access_flags) & RELAXED_ORDERING == 0
                && let Some(value) = self.change_in_place(mr_handle, request, access)?
            {
                return Ok(ReregMrResponse { lkey: value, rkey: value });
            }
        }
        let region = self.create_region(call, request, pinned)?;
        let value = region.key.value();
        let old = std::mem::replace(self.objects.regions.get_mut(mr_handle)?, region);
        old.key.destroy().map_err(errno)?;
        Ok(ReregMrResponse { lkey: value, rkey: value })
    }

    /// Returns the region's key, unless the adapter cannot do that.
    fn change_in_place(
        &mut self,
        handle: u32,
        request: RegMr,
        access: Access,
    ) -> Result<Option<u32>> {
        let pd = Rc::clone(self.objects.pds.get(request.pd_handle)?);
        let region = self.objects.regions.get_mut(handle)?;
        match self.adapter.provider().change_key(&mut *region.key, &pd.0, access) {
            Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(None),
            outcome => outcome.map_err(errno)?,
        }
        region.request = request;
        region._pd = pd;
        Ok(Some(region.key.value()))
    }

    /// `pinned` are the region's pages, if the adapter has them already.
    fn create_region(
        &mut self,
        call: &Call<'_>,
        request: RegMr,
        pinned: Option<Arc<DmaMemory>>,
    ) -> Result<Region> {
        let RegMr { start, length, hca_va, access_flags: flags, .. } = request;
        let offset = start as usize % page_size();
        if hca_va as usize % page_size() != offset {
            return Err(Errno::INVAL);
        }
        let (access, is_writable) = rights(flags)?;
        let pd = Rc::clone(self.objects.pds.get(request.pd_handle)?);
        let memory = pinned.map_or_else(|| self.pages.pin(call, start, length, is_writable), Ok)?;
        let range = offset..offset + length as usize;
        let is_relaxed = flags & RELAXED_ORDERING != 0;
        let config =
            KeyConfig { memory: Arc::clone(&memory), range, start: hca_va, access, is_relaxed };
        let key = self.adapter.provider().create_key(&pd.0, config).map_err(errno)?;
        Ok(Region { key, request, memory, _pd: pd })
    }

    pub(super) fn create_window(&mut self, request: AllocMw) -> Result<AllocMwResponse> {
        let pd = Rc::clone(self.objects.pds.get(request.pd_handle)?);
        let mw_type @ (1 | 2) = request.mw_type else { return Err(Errno::INVAL) };
        let key = self.user.create_window(&pd.0, mw_type == 2).map_err(errno)?;
        let rkey = key.value();
        Ok(AllocMwResponse {
            mw_handle: self.objects.windows.insert(Window { key, _pd: pd })?,
            rkey,
        })
    }

    pub(super) fn destroy_window(&mut self, handle: u32) -> Result<()> {
        self.objects.windows.remove(handle)?.key.destroy().map_err(errno)
    }

    pub(super) fn deregister(&mut self, handle: u32) -> Result<()> {
        self.objects.regions.remove(handle)?.key.destroy().map_err(errno)
    }
}
