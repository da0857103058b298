//! User memory objects: pages that a queue names by number, where it would otherwise list them.

use ferrib_hca::mlx5::layout::segments::translation;
use ferrib_hca::mlx5::layout::{CreateUmemIn, CreateUmemOut, DestroyUmemIn, Layout};

use super::{Call, Outcome};
use crate::engine::ring::Buffer;
use crate::verdict::{Refusal, require};

impl Call<'_> {
    pub(super) fn create_umem(&mut self) -> Outcome {
        require!(self.caps.umem_uid_0(), BadOperation, "user memory objects are not offered");
        let (request, list) = self.request::<CreateUmemIn>();
        let umem = request.umem();
        let given = list.as_chunks().0.iter().map(|&page| u64::from_be_bytes(page));
        let flags = translation::READ | translation::WRITE;
        let count = umem.num_of_mtt();
        require!(count <= given.len() as u64, BadInputLength, "it lacks some of {count} pages");
        let pages: Vec<_> =
            given.take(count as usize).flat_map(|page| (page & !flags).to_be_bytes()).collect();
        let len = count << (12 + umem.log_page_size());
        let whole = Buffer::new(&pages, umem.log_page_size(), 0, len)?;
        let buffer = whole.part(umem.page_offset().into(), 0)?;
        let number = self.cx.shared.umems.insert(1 << self.caps.log_max_umem(), |_| buffer)?;
        self.reply(CreateUmemOut::new().set_umem_id(number))
    }

    pub(super) fn destroy_umem(&mut self) -> Outcome {
        self.cx.shared.umems.remove(DestroyUmemIn::parse(self.input).umem_id()).map(drop)
    }

    /// The memory of a queue that lies at `offset` in an object.
    pub(super) fn umem_queue(&mut self, id: u32, offset: u64, len: u64) -> Result<Buffer, Refusal> {
        let part = self.cx.shared.umems.find(id)?.part(offset, len)?;
        let is_aligned = part.start().is_some_and(|iova| iova.is_multiple_of(64));
        require!(is_aligned, BadParameter, "a queue starts at a multiple of 64 bytes");
        Ok(part)
    }

    /// The address of a doorbell record that lies at `offset` in an object.
    pub(super) fn umem_record(&mut self, id: u32, offset: u64) -> Result<u64, Refusal> {
        Ok(self.cx.shared.umems.find(id)?.part(offset, 8)?.start().unwrap_or_default())
    }
}
