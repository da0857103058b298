//! XRC's domains and targets, which the processes on an adapter share.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;
use std::sync::{Arc, Mutex, Weak};

use ferrib_hca::provider::{UserQp, XrcDomain};
use ferrib_verbs::{QpKind, lock};
use rustix::fs::{Mode, OFlags, fstat, open};
use rustix::io::Errno;

use super::abi::{CreateQp, CreateQpResponse, OpenQp, OpenXrcd};
use super::objects::DomainHandle;
use super::{Context, qp};
use crate::Result;
use crate::call::{Call, errno};

/// The domains that are named by files, by those files' devices and inodes.
#[derive(Default)]
pub struct Domains(Mutex<HashMap<(u64, u64), Weak<Domain>>>);

/// It lasts as long as any handle to it or to one of its queues.
pub struct Domain {
    pub hardware: Arc<XrcDomain>,
    /// By number.
    targets: Mutex<HashMap<u32, Weak<UserQp>>>,
    /// Keeps the inode's number from going to another file.
    _file: Option<OwnedFd>,
}

impl Context {
    pub(super) fn open_xrc_domain(&mut self, call: &Call<'_>, request: OpenXrcd) -> Result<u32> {
        let domain = match request.fd {
            -1 => self.create_xrc_domain(None)?,
            fd => {
                let file = call.borrow_file(fd)?;
                self.find_xrc_domain(&file, OFlags::from_bits_retain(request.oflags))?
            }
        };
        self.objects.xrc_domains.insert(Rc::new(DomainHandle(domain)))
    }

    fn create_xrc_domain(&self, file: Option<OwnedFd>) -> Result<Arc<Domain>> {
        let hardware = self.user.create_xrc_domain().map_err(errno)?;
        Ok(Arc::new(Domain { hardware, targets: Mutex::default(), _file: file }))
    }

    fn find_xrc_domain(&self, file: &OwnedFd, flags: OFlags) -> Result<Arc<Domain>> {
        let status = fstat(file)?;
        let mut domains = lock(&self.adapter.xrc_domains.0);
        domains.retain(|_, domain| domain.strong_count() > 0);
        let entry = domains.entry((status.st_dev, status.st_ino));
        if let Entry::Occupied(known) = &entry
            && let Some(domain) = known.get().upgrade()
        {
            return if flags.contains(OFlags::EXCL) { Err(Errno::INVAL) } else { Ok(domain) };
        }
        if !flags.contains(OFlags::CREATE) {
            return Err(Errno::AGAIN);
        }
        // The program's own descriptor would keep its locks too.
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let domain = self.create_xrc_domain(Some(open(
            path,
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
        )?))?;
        entry.insert_entry(Arc::downgrade(&domain));
        Ok(domain)
    }

    /// Its request has the domain's handle in place of a PD's.
    pub(super) fn create_xrc_target(&mut self, request: CreateQp) -> Result<CreateQpResponse> {
        let domain = Rc::clone(self.objects.xrc_domains.get(request.pd_handle)?);
        let queue = self.user.create_xrc_target(&domain.0.hardware, self.adapter.port.number());
        let queue = Arc::new(queue.map_err(errno)?);
        let mut targets = lock(&domain.0.targets);
        if targets.len() == targets.capacity() {
            targets.retain(|_, target| target.strong_count() > 0);
        }
        targets.insert(queue.qp().number().get(), Arc::downgrade(&queue));
        drop(targets);
        self.add_qp(queue, request, vec![domain])
    }

    /// A target lasts until every process that has opened it has destroyed it.
    pub(super) fn open_xrc_target(&mut self, request: OpenQp) -> Result<CreateQpResponse> {
        let OpenQp { user_handle, qp_type, .. } = request;
        let domain = Rc::clone(self.objects.xrc_domains.get(request.xrcd_handle)?);
        let queue = lock(&domain.0.targets).get(&request.qpn).and_then(Weak::upgrade);
        let queue = queue.filter(|_| qp::kind(qp_type) == Ok(QpKind::XrcTarget));
        let request = CreateQp { user_handle, qp_type, ..CreateQp::default() };
        self.add_qp(queue.ok_or(Errno::INVAL)?, request, vec![domain])
    }
}
