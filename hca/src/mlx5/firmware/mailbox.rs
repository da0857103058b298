//! The chain of blocks that holds what does not fit in a command's queue entry.

use crate::Result;
use crate::dma::{Dma, DmaMemory};
use crate::mlx5::layout::{CmdIfBox, MAILBOX_ALIGNMENT, MAILBOX_DATA_LEN};

/// No memory for no bytes.
pub(super) struct Mailbox(Option<DmaMemory>);

impl Mailbox {
    /// A chain that holds `data`, for the command with this token.
    pub fn new(dma: &Dma, token: u8, data: &[u8]) -> Result<Self> {
        if data.is_empty() {
            return Ok(Self(None));
        }
        let count = data.len().div_ceil(MAILBOX_DATA_LEN);
        let memory = dma.alloc(count * MAILBOX_ALIGNMENT, MAILBOX_ALIGNMENT)?;
        for (number, piece) in data.chunks(MAILBOX_DATA_LEN).enumerate() {
            let mut block = CmdIfBox::new();
            block.set_block_number(number as u32).set_token(token);
            block.mailbox_data_mut()[..piece.len()].copy_from_slice(piece);
            if number + 1 < count {
                let next = (memory.iova() + (number + 1) * MAILBOX_ALIGNMENT).0;
                block.set_next_pointer_63_32((next >> 32) as u32);
                block.set_next_pointer_31_10(next as u32 >> 10);
            }
            memory.write(number * MAILBOX_ALIGNMENT, block.bytes());
        }
        Ok(Self(Some(memory)))
    }

    /// Bits 63 to 32 and 31 to 9 of the first block's address.
    pub fn pointer(&self) -> (u32, u32) {
        let address = self.0.as_ref().map_or(0, |memory| memory.iova().0);
        ((address >> 32) as u32, address as u32 >> 9)
    }

    /// Copies out as many bytes as the chain was made for.
    pub fn read(&self, data: &mut [u8]) {
        let Some(memory) = &self.0 else { return };
        for (number, piece) in data.chunks_mut(MAILBOX_DATA_LEN).enumerate() {
            memory.read(number * MAILBOX_ALIGNMENT, piece);
        }
    }

    /// Keeps the blocks from reuse, because the firmware has not given them back.
    pub fn leak(&self) {
        self.0.iter().for_each(DmaMemory::leak);
    }
}
