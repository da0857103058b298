//! A client that says whatever it likes.

use std::os::fd::AsFd;
use std::sync::Arc;

use ferrib_hca::bus::Iova;
use ferrib_hca::ipc::doorbells::Doorbells;
use ferrib_hca::ipc::verbs::{Call, Created, QpRequest, QueuePlace};
use ferrib_hca::ipc::{Codec, Connection};
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

use super::*;

pub const MEMORY_LEN: u64 = 1 << 20;

/// Bytes as they are, for a reply that nobody reads.
pub struct Bytes(pub Vec<u8>);

impl Codec for Bytes {
    fn put(&self, bytes: &mut Vec<u8>) {
        bytes.extend(&self.0);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some(Self(std::mem::take(bytes).to_vec()))
    }
}

/// It has some memory, a PD and a CQ, which have the handles 1 and 2.
pub struct Raw {
    pub owner: Arc<Connection>,
    pub iova: Iova,
    memory: MmapRaw,
    doorbells: MmapRaw,
}

impl Raw {
    pub fn new(rig: &Rig, node: &str) -> Self {
        let owner = rig.holder(node).connect();
        let (Bytes(_), files) = owner.call_with(0, &Call::Open, None).unwrap();
        let file = memfd_create("test", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap();
        ftruncate(&file, MEMORY_LEN).unwrap();
        let map = Call::MapFile { offset: 0, len: MEMORY_LEN };
        assert_says(
            owner.call_with::<Iova>(0, &map, Some(file.as_fd())).unwrap_err(),
            &["can shrink"],
        );
        fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
        let (iova, _) = owner.call_with(0, &map, Some(file.as_fd())).unwrap();
        let [memory, doorbells] =
            [&file, &files[0]].map(|it| MmapOptions::new().map_raw(it).unwrap());
        let raw = Self { owner, iova, memory, doorbells };
        raw.create(&Call::CreatePd).unwrap();
        raw.create(&Call::CreateCq { completions: 63, place: raw.place(1) }).unwrap();
        raw
    }

    pub fn create(&self, call: &Call) -> Result<Created> {
        self.owner.call(0, call)
    }

    /// A ring in this page of its memory, and a record in the first.
    pub fn place(&self, page: usize) -> QueuePlace {
        QueuePlace { ring: self.iova + page * 4096, record: self.iova + page * 64 }
    }

    pub fn create_qp(&self, kind: QpKind, page: usize) -> Call {
        let qp = QpRequest {
            kind,
            port: 1,
            send_cq: 2,
            receive_cq: 2,
            send_depth: 4,
            receive_depth: 4,
            max_sges: 1,
            max_inline: 0,
            inline_receives: false,
            srq: None,
        };
        Call::CreateQp { pd: 1, qp, place: self.place(page) }
    }

    /// Writes in its memory, and rings every doorbell.
    pub fn store(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.memory.len());
        // SAFETY: the range was checked, and the page of doorbells lives as long as `self`.
        let doorbells = unsafe {
            self.memory.as_mut_ptr().add(offset).copy_from(bytes.as_ptr(), bytes.len());
            Doorbells::in_page(self.doorbells.as_ptr())
        };
        (0..16).for_each(|handle| doorbells.ring(handle));
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        self.owner.fail("it leaves");
    }
}
