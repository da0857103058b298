//! Carries one command from its slot and mailboxes, and its reply back.

use ferrib_hca::mlx5::layout::{
    COMMAND_ENTRY_TYPE, COMMAND_INLINE_LEN, CmdIfBox, CmdQueueEntry, Delivery, Layout,
    MAILBOX_ALIGNMENT, MAILBOX_DATA_LEN,
};
use zerocopy::IntoBytes;

use crate::iommu::{Fault, Iommu};

/// From the opcode and its modifier up to a list of two million pages.
const LENGTHS: std::ops::RangeInclusive<usize> = 8..=16 << 20;

/// A slot that firmware owns.
pub(super) struct Slot {
    address: u64,
    entry: CmdQueueEntry,
}

/// A command that passed the checks of delivery.
pub(super) struct Request {
    pub(super) input: Vec<u8>,
    pub(super) output_len: usize,
    output_blocks: Vec<u64>,
}

impl Slot {
    /// The slot at `address`, unless the driver has kept it.
    pub(super) fn claim(iommu: &Iommu, address: u64) -> Result<Option<Self>, Fault> {
        let entry: CmdQueueEntry = read(iommu, address)?;
        Ok(entry.ownership().then_some(Self { address, entry }))
    }

    /// Follows both chains. Signatures count only if `verify` is set.
    pub(super) fn open(&self, iommu: &Iommu, verify: bool) -> Result<Request, Delivery> {
        let entry = &self.entry;
        let input_len = entry.input_length() as _;
        let output_len = entry.output_length() as _;
        check(entry.kind() == COMMAND_ENTRY_TYPE, Delivery::ENTRY_TYPE)?;
        check(!verify || is_signed(entry.bytes()), Delivery::SIGNATURE)?;
        check(is_clean(entry), Delivery::RESERVED_FIELD)?;
        check(LENGTHS.contains(&input_len), Delivery::INPUT_LENGTH)?;
        check(LENGTHS.contains(&output_len), Delivery::OUTPUT_LENGTH)?;
        let chain = Chain { iommu, token: entry.token(), verify };

        let mut input = entry.command_input_inline_data().to_vec();
        let first =
            join(entry.input_mailbox_pointer_63_32(), entry.input_mailbox_pointer_31_9(), 9);
        chain.walk(first, input_len, Delivery::INPUT_ALIGNMENT, |_, block| {
            input.extend_from_slice(block.mailbox_data());
        })?;
        input.truncate(input_len);

        let mut output_blocks = Vec::new();
        let (high, low) =
            (entry.output_mailbox_pointer_63_32(), entry.output_mailbox_pointer_31_9());
        chain.walk(join(high, low, 9), output_len, Delivery::OUTPUT_ALIGNMENT, |address, _| {
            output_blocks.push(address);
        })?;
        Ok(Request { input, output_len, output_blocks })
    }

    /// Writes the reply and gives the slot back. As on a real card, nothing is signed anew.
    pub(super) fn answer(
        mut self,
        iommu: &Iommu,
        to: &Request,
        output: &[u8],
    ) -> Result<(), Fault> {
        let (inline, rest) = output.split_at(output.len().min(COMMAND_INLINE_LEN));
        for (&block, data) in to.output_blocks.iter().zip(rest.chunks(MAILBOX_DATA_LEN)) {
            iommu.write(block, data)?;
        }
        self.entry.command_output_inline_data_mut()[..inline.len()].copy_from_slice(inline);
        self.release(iommu, Delivery::OK)
    }

    /// Gives the slot back. The byte that holds its ownership goes last.
    pub(super) fn release(mut self, iommu: &Iommu, delivery: Delivery) -> Result<(), Fault> {
        self.entry.set_status(delivery.0).set_ownership(false);
        let (body, last) = self.entry.bytes().split_at(CmdQueueEntry::LEN - 1);
        iommu.write(self.address, body)?;
        iommu.write(self.address + body.len() as u64, last)
    }
}

struct Chain<'a> {
    iommu: &'a Iommu,
    token: u8,
    verify: bool,
}

impl Chain<'_> {
    /// Visits the blocks that a message of `len` bytes needs.
    fn walk(
        &self,
        mut address: u64,
        len: usize,
        misaligned: Delivery,
        mut visit: impl FnMut(u64, &CmdIfBox),
    ) -> Result<(), Delivery> {
        for number in 0..len.saturating_sub(COMMAND_INLINE_LEN).div_ceil(MAILBOX_DATA_LEN) {
            check(address.is_multiple_of(MAILBOX_ALIGNMENT as u64), misaligned)?;
            let block: CmdIfBox =
                read(self.iommu, address).map_err(|_| Delivery::FIRMWARE_ERROR)?;
            let control = &block.bytes()[MAILBOX_DATA_LEN..CmdIfBox::LEN - 1];
            let signed = || is_signed(control) && is_signed(block.bytes());
            check(!self.verify || signed(), Delivery::SIGNATURE)?;
            check(block.token() == self.token, Delivery::TOKEN)?;
            check(block.block_number() as usize == number, Delivery::BLOCK_NUMBER)?;
            check(is_clean({ block }.set_mailbox_data(&[0; _])), Delivery::RESERVED_FIELD)?;
            visit(address, &block);
            address = join(block.next_pointer_63_32(), block.next_pointer_31_10(), 10);
        }
        Ok(())
    }
}

fn read<T: Layout>(iommu: &Iommu, address: u64) -> Result<T, Fault> {
    let mut value = T::new_zeroed();
    iommu.read(address, IntoBytes::as_mut_bytes(&mut value))?;
    Ok(value)
}

fn join(high: u32, low: u32, shift: u8) -> u64 {
    u64::from(high) << 32 | u64::from(low) << shift
}

fn is_signed(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |sum, byte| sum ^ byte) == 0xff
}

fn is_clean<T: Layout>(value: &T) -> bool {
    T::DESCRIPTION.first_undeclared_bit(value.as_bytes()).is_none()
}

fn check(holds: bool, otherwise: Delivery) -> Result<(), Delivery> {
    if holds { Ok(()) } else { Err(otherwise) }
}
