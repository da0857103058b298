//! The command queue: slots in which the firmware finds commands and leaves replies.

use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};
use std::time::Duration;

use super::mailbox::Mailbox;
use crate::dma::DmaMemory;
use crate::mlx5::function::{Function, register};
use crate::mlx5::health;
use crate::mlx5::layout::{
    ADAPTER_PAGE_LEN, ADAPTER_PAGE_SHIFT, COMMAND_ENTRY_TYPE, COMMAND_INLINE_LEN,
    COMMAND_INTERFACE_REVISION, CmdQueueEntry, DefaultTimeout, Delivery, Field, Layout, Opcode,
    init_segment,
};
use crate::{Error, ErrorKind, Result, barrier};

const REVISION: &Field = register("cmd_interface_rev");
const LOG_SLOTS: &Field = register("log_cmdq_size");
const LOG_STRIDE: &Field = register("log_cmdq_stride");
const ADDRESS_HIGH: &Field = register("cmdq_phy_addr_63_32");
const ADDRESS_LOW: &Field = register("cmdq_phy_addr_31_12");
const DOORBELL: &Field = register("command_doorbell_vector");

/// The byte of an entry whose lowest bit is set while the firmware owns it.
const OWNERSHIP: usize = CmdQueueEntry::DESCRIPTION.field("ownership").offset / 8;

/// For a command, unless the firmware states its own.
const TIMEOUT: Duration = Duration::from_secs(60);
const HEALTH_INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct CommandQueue {
    entries: DmaMemory,
    stride: usize,
    /// The last slot. It is kept for page commands, on which any other may be waiting.
    page_slot: u32,
    /// One bit for each other slot that is not in use.
    free: AtomicU32,
    token: AtomicU8,
    timeout: Duration,
}

/// What the firmware allows itself for a command. It states both of its times, or neither.
fn timeout(function: &Function) -> Duration {
    let read = |offset| DefaultTimeout::parse(&function.bus.read32(offset)).duration();
    match [init_segment::START_TIMEOUT, init_segment::COMMAND_TIMEOUT].map(read) {
        [Duration::ZERO, _] | [_, Duration::ZERO] => TIMEOUT,
        [_, stated] => stated,
    }
}

impl CommandQueue {
    /// Tells the firmware where the queue is.
    pub fn new(function: &Function) -> Result<Self> {
        let revision = function.read(REVISION);
        let slots = 1 << function.read(LOG_SLOTS);
        let stride = 1 << function.read(LOG_STRIDE);
        let fits = stride >= CmdQueueEntry::LEN && slots * stride <= ADAPTER_PAGE_LEN;
        if revision != COMMAND_INTERFACE_REVISION.into() || !(2..=32).contains(&slots) || !fits {
            health::check(function, None)?;
            return Err(Error::unsupported(format_args!(
                "its firmware has revision {revision} of the command interface, with {slots} slots \
                 of {stride} bytes; ferrib needs revision {COMMAND_INTERFACE_REVISION}, with 2 to \
                 32 slots in a page"
            )));
        }
        let entries = function.dma.alloc(ADAPTER_PAGE_LEN, ADAPTER_PAGE_LEN)?;
        // The firmware knows this address until it is reset.
        entries.leak();
        function.write(ADDRESS_HIGH, (entries.iova().0 >> 32) as u32);
        function.write(ADDRESS_LOW, entries.iova().0 as u32 >> ADAPTER_PAGE_SHIFT);
        let page_slot = slots as u32 - 1;
        let free = AtomicU32::new((1 << page_slot) - 1);
        Ok(Self {
            entries,
            stride,
            page_slot,
            free,
            token: AtomicU8::new(0),
            timeout: timeout(function),
        })
    }

    /// Runs a command in any free slot. `meanwhile` is called for as long as it has to wait.
    pub fn execute(
        &self,
        function: &Function,
        request: &[u8],
        reply: &mut [u8],
        meanwhile: &dyn Fn(),
    ) -> Result<()> {
        let mut slot = None;
        function.poll(self.timeout, |_| {
            slot = self.take_slot();
            function.ensure_working().map(|()| slot.is_some())
        })?;
        let slot = slot.ok_or_else(|| {
            Error::new(ErrorKind::TimedOut, "other threads keep every command slot busy")
        })?;
        let outcome = self.execute_in(slot, function, request, reply, meanwhile);
        // A command that did not end has failed the function, so its slot is not used again.
        self.free.fetch_or(1 << slot, Ordering::Release);
        outcome
    }

    /// Runs a command in the slot for pages, which the caller must have to itself.
    pub fn execute_for_pages(
        &self,
        function: &Function,
        request: &[u8],
        reply: &mut [u8],
    ) -> Result<()> {
        self.execute_in(self.page_slot, function, request, reply, &|| {})
    }

    fn take_slot(&self) -> Option<u32> {
        let without_lowest = |free: u32| Some(free & free.checked_sub(1)?);
        let free = self.free.fetch_update(Ordering::Acquire, Ordering::Relaxed, without_lowest);
        free.ok().map(u32::trailing_zeros)
    }

    fn execute_in(
        &self,
        slot: u32,
        function: &Function,
        request: &[u8],
        reply: &mut [u8],
        meanwhile: &dyn Fn(),
    ) -> Result<()> {
        function.ensure_working()?;
        let token = self.token.fetch_add(1, Ordering::Relaxed) % u8::MAX + 1;
        let (request_head, request_tail) = request.split_at(request.len().min(COMMAND_INLINE_LEN));
        let input = Mailbox::new(&function.dma, token, request_tail)?;
        let output = Mailbox::new(
            &function.dma,
            token,
            reply.get(COMMAND_INLINE_LEN..).unwrap_or_default(),
        )?;

        let mut entry = CmdQueueEntry::new();
        entry.set_kind(COMMAND_ENTRY_TYPE).set_token(token).set_ownership(true);
        entry.set_input_length(request.len() as u32).set_output_length(reply.len() as u32);
        entry.command_input_inline_data_mut()[..request_head.len()].copy_from_slice(request_head);
        let (high, low) = input.pointer();
        entry.set_input_mailbox_pointer_63_32(high).set_input_mailbox_pointer_31_9(low);
        let (high, low) = output.pointer();
        entry.set_output_mailbox_pointer_63_32(high).set_output_mailbox_pointer_31_9(low);
        self.post(slot, function, entry);

        let entry =
            self.wait(slot, function, Opcode::of(request), meanwhile).inspect_err(|_| {
                input.leak();
                output.leak();
            })?;
        if let delivery @ Delivery(1..) = Delivery(entry.status()) {
            let text = format_args!("it did not reach the firmware: {delivery}");
            return Err(Error::new(ErrorKind::Refused, text));
        }
        let (reply_head, reply_tail) = reply.split_at_mut(reply.len().min(COMMAND_INLINE_LEN));
        reply_head.copy_from_slice(&entry.command_output_inline_data()[..reply_head.len()]);
        output.read(reply_tail);
        Ok(())
    }

    fn post(&self, slot: u32, function: &Function, mut entry: CmdQueueEntry) {
        entry.set_signature(!entry.bytes().iter().fold(0, |sum, byte| sum ^ byte));
        let offset = slot as usize * self.stride;
        self.entries.write(offset, &entry.bytes()[..OWNERSHIP]);
        barrier::dma_write();
        self.entries.store(offset + OWNERSHIP, entry.bytes()[OWNERSHIP]);
        function.write(DOORBELL, 1 << slot);
    }

    /// Returns the entry as the firmware left it, or fails the function.
    fn wait(
        &self,
        slot: u32,
        function: &Function,
        opcode: Opcode,
        meanwhile: &dyn Fn(),
    ) -> Result<CmdQueueEntry> {
        let offset = slot as usize * self.stride;
        let mut next_check = HEALTH_INTERVAL;
        let ended = function.poll(self.timeout, |waited| {
            if self.entries.load(offset + OWNERSHIP) & 1 == 0 {
                return Ok(true);
            }
            if waited >= next_check {
                next_check = waited + HEALTH_INTERVAL;
                health::check(function, Some(opcode))?;
            }
            meanwhile();
            function.ensure_working().map(|()| false)
        })?;
        if !ended {
            let cause = format_args!("its firmware did not finish {opcode} in {:?}", self.timeout);
            return Err(function.fail(cause));
        }
        barrier::dma_read();
        let mut bytes = [0; CmdQueueEntry::LEN];
        self.entries.read(offset, &mut bytes);
        Ok(CmdQueueEntry::parse(&bytes))
    }
}
