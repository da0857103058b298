//! VFIO's system calls, one small function each. The interface is `linux/vfio.h`.

use std::ffi::{CString, c_int, c_void};
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd};
use std::ptr;

use vfio_bindings::bindings::vfio::*;
use zerocopy::FromBytes;

use super::PciAddress;
use crate::HostMemory;
use crate::bus::Iova;

/// Each request's distance from `VFIO_BASE`.
#[derive(Clone, Copy)]
enum Request {
    GetApiVersion = 0,
    CheckExtension = 1,
    SetIommu = 2,
    GroupGetStatus = 3,
    GroupSetContainer = 4,
    GroupGetDeviceFd = 6,
    DeviceGetRegionInfo = 8,
    DeviceGetIrqInfo = 9,
    DeviceSetIrqs = 10,
    DeviceReset = 11,
    IommuGetInfo = 12,
    IommuMapDma = 13,
    IommuUnmapDma = 14,
}

/// # Safety
///
/// `argument` must be what the kernel takes with this request, valid for its `argsz` bytes.
unsafe fn ioctl<T>(file: &File, request: Request, argument: *const T) -> io::Result<c_int> {
    let code = rustix::ioctl::opcode::none(VFIO_TYPE, VFIO_BASE as u8 + request as u8);
    // SAFETY: the descriptor is open, and the caller answers for the argument.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), code as _, argument) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

fn number(value: u32) -> *const c_void {
    ptr::without_provenance(value as usize)
}

const fn argsz<T>() -> u32 {
    size_of::<T>() as u32
}

pub fn has_type1(container: &File) -> io::Result<bool> {
    // SAFETY: the request takes no argument.
    let version = unsafe { ioctl(container, Request::GetApiVersion, number(0)) }?;
    // SAFETY: the request takes a number.
    let type1 = unsafe { ioctl(container, Request::CheckExtension, number(VFIO_TYPE1v2_IOMMU)) }?;
    Ok(version == VFIO_API_VERSION as c_int && type1 > 0)
}

pub fn select_type1(container: &File) -> io::Result<()> {
    // SAFETY: the request takes a number.
    unsafe { ioctl(container, Request::SetIommu, number(VFIO_TYPE1v2_IOMMU)) }.map(drop)
}

pub fn is_viable(group: &File) -> io::Result<bool> {
    let mut status = vfio_group_status { argsz: argsz::<vfio_group_status>(), flags: 0 };
    // SAFETY: this is the request's structure, writable for its `argsz`.
    unsafe { ioctl(group, Request::GroupGetStatus, &raw mut status) }?;
    Ok(status.flags & VFIO_GROUP_FLAGS_VIABLE != 0)
}

pub fn set_container(group: &File, container: &File) -> io::Result<()> {
    // SAFETY: the request reads one descriptor number.
    unsafe { ioctl(group, Request::GroupSetContainer, &container.as_raw_fd()) }.map(drop)
}

pub fn open_device(group: &File, address: PciAddress) -> io::Result<File> {
    let name = CString::new(address.to_string())?;
    // SAFETY: the request reads a C string, and returns a new descriptor that nobody else owns.
    unsafe {
        ioctl(group, Request::GroupGetDeviceFd, name.as_ptr()).map(|fd| File::from_raw_fd(fd))
    }
}

pub fn region(device: &File, index: u32) -> io::Result<vfio_region_info> {
    let mut info =
        vfio_region_info { argsz: argsz::<vfio_region_info>(), index, ..Default::default() };
    // SAFETY: this is the request's structure, writable for its `argsz`.
    unsafe { ioctl(device, Request::DeviceGetRegionInfo, &raw mut info) }?;
    Ok(info)
}

/// How many MSI-X vectors the function has.
pub fn msix_vectors(device: &File) -> io::Result<u16> {
    let index = VFIO_PCI_MSIX_IRQ_INDEX;
    let mut info = vfio_irq_info { argsz: argsz::<vfio_irq_info>(), index, ..Default::default() };
    // SAFETY: this is the request's structure, writable for its `argsz`.
    unsafe { ioctl(device, Request::DeviceGetIrqInfo, &raw mut info) }?;
    Ok(info.count.try_into().unwrap_or(u16::MAX))
}

/// Gives the vectors from `first` on these eventfds, or disables MSI-X if there are none.
///
/// The first call enables so many. If the system has fewer free, it returns how many, and else 0.
pub fn set_msix(device: &File, first: u16, eventfds: &[Option<BorrowedFd<'_>>]) -> io::Result<u16> {
    let data = if eventfds.is_empty() { VFIO_IRQ_SET_DATA_NONE } else { VFIO_IRQ_SET_DATA_EVENTFD };
    let count = eventfds.len() as u32;
    let size = argsz::<vfio_irq_set>() + count * argsz::<c_int>();
    let flags = data | VFIO_IRQ_SET_ACTION_TRIGGER;
    let mut set = vec![size, flags, VFIO_PCI_MSIX_IRQ_INDEX, first.into(), count];
    set.extend(eventfds.iter().map(|fd| fd.map_or(-1, |fd| fd.as_raw_fd()) as u32));
    // SAFETY: these words are a `vfio_irq_set` and its `count` descriptors, `size` bytes in all.
    unsafe { ioctl(device, Request::DeviceSetIrqs, set.as_ptr()) }.map(|free| free as u16)
}

pub fn reset(device: &File) -> io::Result<()> {
    // SAFETY: the request takes no argument.
    unsafe { ioctl(device, Request::DeviceReset, number(0)) }.map(drop)
}

/// The addresses that may be mapped, if the kernel tells.
pub fn iova_ranges(container: &File) -> io::Result<Option<Vec<RangeInclusive<u64>>>> {
    let query = |size: u32| {
        let mut info = vec![0; size as usize];
        info[..4].copy_from_slice(&size.to_ne_bytes());
        // SAFETY: the buffer starts with its own size, which is all that the kernel may write.
        unsafe { ioctl(container, Request::IommuGetInfo, info.as_mut_ptr()) }.map(|_| info)
    };
    // The first answer gives the room that the capabilities need.
    let least = argsz::<vfio_iommu_type1_info>();
    let needed = field(&query(least)?, offset_of!(vfio_iommu_type1_info, argsz)).unwrap_or(least);
    Ok(parse_iova_ranges(&query(needed.max(least))?))
}

fn field<T: FromBytes>(bytes: &[u8], offset: usize) -> Option<T> {
    T::read_from_prefix(bytes.get(offset..)?).ok().map(|(value, _)| value)
}

fn parse_iova_ranges(info: &[u8]) -> Option<Vec<RangeInclusive<u64>>> {
    type Capability = vfio_iommu_type1_info_cap_iova_range;
    let link = |offset| field::<u32>(info, offset).map(|next| next as usize);
    let first = link(offset_of!(vfio_iommu_type1_info, cap_offset)).filter(|&at| at != 0);
    let next = |&at: &usize| link(at + offset_of!(Capability, header.next)).filter(|&to| to > at);
    let wanted = Some(VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE as u16);
    let at = std::iter::successors(first, next).find(|&at| field(info, at) == wanted)?;
    let count: u32 = field(info, at + offset_of!(Capability, nr_iovas))?;
    let range = |index| {
        let offset = offset_of!(Capability, iova_ranges) + index * size_of::<vfio_iova_range>();
        field(info, at + offset).map(|[start, end]: [u64; 2]| start..=end)
    };
    (0..count as usize).map(range).collect()
}

/// # Safety
///
/// The device may write `memory` at any time until it is unmapped.
pub unsafe fn map(container: &File, iova: Iova, memory: &HostMemory) -> io::Result<()> {
    let write = if memory.is_writable() { VFIO_DMA_MAP_FLAG_WRITE } else { 0 };
    let map = vfio_iommu_type1_dma_map {
        argsz: argsz::<vfio_iommu_type1_dma_map>(),
        flags: VFIO_DMA_MAP_FLAG_READ | write,
        vaddr: memory.start().as_ptr().expose_provenance() as u64,
        iova: iova.0,
        size: memory.size() as u64,
    };
    // SAFETY: this is the request's structure, and the caller answers for the memory it names.
    unsafe { ioctl(container, Request::IommuMapDma, &map) }.map(drop)
}

/// Returns how many bytes were mapped there.
pub fn unmap(container: &File, iova: Iova, size: u64) -> io::Result<u64> {
    let argsz = argsz::<vfio_iommu_type1_dma_unmap>();
    let mut unmap = vfio_iommu_type1_dma_unmap { argsz, iova: iova.0, size, ..Default::default() };
    // SAFETY: this is the request's structure, writable for its `argsz`.
    unsafe { ioctl(container, Request::IommuUnmapDma, &raw mut unmap) }?;
    Ok(unmap.size)
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn iova_ranges_are_found_behind_another_capability() {
        let header = [0x54, 3, 0x1000, 0, 24, 0];
        let mappings_available = [0x1_0003, 36, 65535];
        let ranges = [0x1_0001, 0, 2, 0, 0, 0, 0xfedf_ffff, 0, 0xfef0_0000, 0, u32::MAX, 0x7f];
        let info: Vec<u32> = [&header[..], &mappings_available, &ranges].concat();
        let expected = vec![0..=0xfedf_ffff, 0xfef0_0000..=0x7f_ffff_ffff];
        assert_eq!(parse_iova_ranges(info.as_bytes()), Some(expected));
        assert_eq!(parse_iova_ranges(&info.as_bytes()[..60]), None);
        assert_eq!(parse_iova_ranges(&[0; 24]), None);
    }
}
