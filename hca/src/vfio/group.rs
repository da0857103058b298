//! IOMMU groups and their DMA mappings.
//!
//! The kernel lets a group be opened once, and gives all its functions one address space. So this
//! process keeps a table of its groups, and divides each one's addresses among its functions.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::{self, File};
use std::io;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::error::During;
use super::function::group_node;
use super::{Function, PciAddress, VfioError, ioctl};
use crate::bus::Iova;
use crate::{HostMemory, Process, ProcessPages, lock};

/// For kernels before 5.4, which name no ranges: 39 bits, clear of every known reserved window.
const FALLBACK_RANGE: RangeInclusive<u64> = 1 << 32..=(1 << 39) - 1;
/// Shares start on huge-page boundaries.
const SHARE_ALIGNMENT: u64 = 2 << 20;

static GROUPS: Mutex<BTreeMap<u32, Group>> = Mutex::new(BTreeMap::new());

struct Group {
    file: File,
    container: Arc<File>,
    ranges: Vec<RangeInclusive<u64>>,
    /// The function that is using each share of `ranges`.
    shares: Vec<Option<PciAddress>>,
}

impl Group {
    fn open(function: &Function, number: u32) -> Result<Self, VfioError> {
        let address = function.address();
        let open = |path: String| {
            let fd = rustix::fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
            fd.map(File::from).map_err(|errno| function.node_error(path, errno))
        };
        let file = open(group_node(number))?;
        if !ioctl::is_viable(&file).during("query the IOMMU group of", address)? {
            let blockers = function.blockers().join(", ");
            return Err(VfioError::GroupInUse { address, group: number, blockers });
        }
        let container = open("/dev/vfio/vfio".into())?;
        if !ioctl::has_type1(&container).during("query VFIO for", address)? {
            return Err(VfioError::NoType1(address));
        }
        ioctl::set_container(&file, &container).during("claim the IOMMU group of", address)?;
        match ioctl::select_type1(&container) {
            Err(error) if is(&error, Errno::PERM) => Err(VfioError::NoInterruptRemapping(address)),
            result => result.during("set up the IOMMU for", address),
        }?;
        let ranges = ioctl::iova_ranges(&container).during("query the IOMMU of", address)?;
        Ok(Self {
            file,
            container: Arc::new(container),
            ranges: ranges.unwrap_or_else(|| vec![FALLBACK_RANGE]),
            shares: vec![None; function.group_members().len()],
        })
    }

    fn admit(&mut self, group: u32, address: PciAddress) -> Result<(Membership, File), VfioError> {
        if self.shares.contains(&Some(address)) {
            return Err(VfioError::AlreadyOpen(address));
        }
        let index = self.shares.iter().position(Option::is_none);
        let index = index.ok_or_else(|| io::Error::other("its IOMMU group grew while it was open"));
        let index = index.during("open", address)?;
        let device = ioctl::open_device(&self.file, address).during("open", address)?;
        self.shares[index] = Some(address);
        let count = self.shares.len() as u64;
        let ranges = self.ranges.iter().filter_map(|range| share(range, index as u64, count));
        let ranges = ranges.collect();
        let container = self.container.clone();
        Ok((Membership { address, group, container, ranges, mappings: Mutex::default() }, device))
    }

    fn is_used(&self) -> bool {
        self.shares.iter().any(Option::is_some)
    }
}

/// One of `count` equal parts of a range.
fn share(range: &RangeInclusive<u64>, index: u64, count: u64) -> Option<RangeInclusive<u64>> {
    let start = range.start().checked_next_multiple_of(SHARE_ALIGNMENT)?;
    let len = range.end().checked_sub(start)?.saturating_add(1) / count;
    let len = len - len % SHARE_ALIGNMENT;
    (len > 0).then(|| start + index * len..=start + index * len + (len - 1))
}

/// One function's place in its group: its share of the addresses, and what it has mapped there.
pub(super) struct Membership {
    address: PciAddress,
    group: u32,
    container: Arc<File>,
    ranges: Vec<RangeInclusive<u64>>,
    mappings: Mutex<BTreeMap<Iova, Mapping>>,
}

struct Mapping {
    len: u64,
    /// Absent for another process's pages, which the kernel keeps.
    memory: Option<Arc<HostMemory>>,
}

impl Membership {
    /// Opens a function, and its group unless this process has that open.
    pub fn open(function: &Function) -> Result<(Self, File), VfioError> {
        function.check_model()?;
        let number = function.group()?;
        function.check_bound()?;
        let mut groups = lock(&GROUPS);
        let group = match groups.entry(number) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Group::open(function, number)?),
        };
        let admitted = group.admit(number, function.address());
        groups.retain(|_, group| group.is_used());
        admitted
    }

    pub fn iova_ranges(&self) -> &[RangeInclusive<u64>] {
        &self.ranges
    }

    pub fn container(&self) -> BorrowedFd<'_> {
        self.container.as_fd()
    }

    pub fn map(&self, iova: Iova, memory: Arc<HostMemory>) -> Result<(), VfioError> {
        // SAFETY: `memory` is kept until it is unmapped.
        unsafe { map_in(&self.container, self.address, iova, &memory) }?;
        let len = memory.size() as u64;
        lock(&self.mappings).insert(iova, Mapping { len, memory: Some(memory) });
        Ok(())
    }

    /// The kernel pins only its caller's pages, and counts them against that caller's limit.
    pub fn map_process(
        &self,
        iova: Iova,
        pages: &ProcessPages,
        process: &dyn Process,
    ) -> Result<(), VfioError> {
        let len = pages.size();
        if let Err(cause) = process.map_dma(pages, self.container.as_fd(), iova) {
            // It may have died between mapping them and saying so.
            _ = ioctl::unmap(&self.container, iova, len);
            return Err(cause).during("map a program's memory for", self.address);
        }
        lock(&self.mappings).insert(iova, Mapping { len, memory: None });
        Ok(())
    }

    pub fn unmap(&self, iova: Iova) -> Result<(), VfioError> {
        let mut mappings = lock(&self.mappings);
        let result = match mappings.get(&iova) {
            Some(mapping) => self.remove(iova, mapping),
            None => Err(io::Error::other(format!("nothing is mapped at {iova}"))),
        };
        result.during("unmap memory of", self.address)?;
        mappings.remove(&iova);
        Ok(())
    }

    fn remove(&self, iova: Iova, mapping: &Mapping) -> io::Result<()> {
        match ioctl::unmap(&self.container, iova, mapping.len)? {
            // Another process may have died before it mapped its pages.
            len if len == mapping.len || mapping.memory.is_none() => Ok(()),
            len => {
                Err(io::Error::other(format!("the kernel unmapped {len} of {} bytes", mapping.len)))
            }
        }
    }
}

/// Pins `memory`, and maps it in the container of the function at `address`.
///
/// # Safety
///
/// `memory` must be kept until it is unmapped, or the function's DMA is stopped.
pub(crate) unsafe fn map_in(
    container: &File,
    address: PciAddress,
    iova: Iova,
    memory: &HostMemory,
) -> Result<(), VfioError> {
    // SAFETY: `memory` is reached only through raw pointers, and the caller keeps it.
    let Err(cause) = (unsafe { ioctl::map(container, iova, memory) }) else { return Ok(()) };
    let needed = locked_bytes().saturating_add(memory.size() as u64);
    Err(match getrlimit(Resource::Memlock).current {
        Some(limit) if is(&cause, Errno::NOMEM) && needed > limit => {
            VfioError::MemoryLock { address, needed, limit }
        }
        _ if is(&cause, Errno::NOSPC) => VfioError::TooManyMappings(address),
        _ => VfioError::System { operation: "map memory for", address, cause },
    })
}

impl Drop for Membership {
    fn drop(&mut self) {
        for (iova, mapping) in std::mem::take(&mut *lock(&self.mappings)) {
            if let Err(error) = self.remove(iova, &mapping) {
                tracing::warn!("leaking memory that {} can still reach: {error}", self.address);
                std::mem::forget(mapping);
            }
        }
        // Under the lock, so that a new opening finds the group either in the table or closed.
        let mut groups = lock(&GROUPS);
        for share in groups.get_mut(&self.group).into_iter().flat_map(|group| &mut group.shares) {
            share.take_if(|user| *user == self.address);
        }
        groups.retain(|_, group| group.is_used());
    }
}

fn is(error: &io::Error, errno: Errno) -> bool {
    Errno::from_io_error(error) == Some(errno)
}

/// What this process has locked so far, which includes the pages that VFIO has pinned.
fn locked_bytes() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = status.lines().find_map(|line| line.strip_prefix("VmLck:")?.strip_suffix("kB"));
    field.and_then(|kibibytes| kibibytes.trim().parse().ok()).unwrap_or(0u64).saturating_mul(1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_are_disjoint_and_inside_their_range() {
        for range in
            [0..=0xfedf_ffff, 0xfef0_0000..=(1 << 39) - 1, 0..=u64::MAX, 1 << 40..=u64::MAX]
        {
            for count in [1, 2, 3, 130] {
                let shares = Vec::from_iter((0..count).map(|n| share(&range, n, count).unwrap()));
                assert!(
                    shares.iter().all(|s| range.contains(s.start()) && range.contains(s.end()))
                );
                assert!(shares.windows(2).all(|pair| pair[0].end() < pair[1].start()));
            }
        }
        assert_eq!(share(&(0x1000..=0xf_ffff), 0, 1), None);
    }
}
