//! A model on a fabric in virtual time, and the least of a driver.

use std::sync::Arc;
use std::time::Duration;

use ferrib_hca::HostMemory;
use ferrib_hca::mlx5::layout::*;
use ferrib_runtime::Runtime;

use crate::Profile;
use crate::fabric::{Fabric, LinkLayer};
use crate::iommu::{Access, Iommu};
use crate::model::Model;

const MEMORY: u64 = 0x1_0000_0000;
const MEMORY_LEN: usize = 64 << 20;
const TOKEN: u8 = 0x5a;
pub(crate) const SLOT_ADDRESS: u64 = MEMORY;
pub(crate) const MOMENT: Duration = Duration::from_millis(2);

pub(crate) struct Fixture {
    pub(crate) model: Model,
    pub(crate) fabric: Fabric,
    /// The host's own view of the memory that the model has.
    pub(crate) memory: Iommu,
    free: u64,
}

/// A command as it lies in memory, before its doorbell.
pub(crate) struct Posted {
    pub(crate) slot: u32,
    pub(crate) entry: CmdQueueEntry,
    /// Those of the input, then those of the output.
    pub(crate) blocks: Vec<(u64, CmdIfBox)>,
    input_blocks: usize,
}

pub(crate) struct EventQueue {
    ring: u64,
    consumed: u64,
}

/// `request` with its opcode, and then `trailer`.
pub(crate) fn input(opcode: Opcode, request: &impl Layout, trailer: &[u8]) -> Vec<u8> {
    let mut bytes = [request.as_bytes(), trailer].concat();
    bytes[..2].copy_from_slice(&opcode.0.to_be_bytes());
    bytes
}

impl Fixture {
    /// An adapter that may do DMA, and has not been told of a command queue.
    pub(crate) fn powered(mut profile: Profile, layer: LinkLayer) -> Self {
        // These tests look at the model between its steps, so the seed must not choose.
        profile.late_work.get_or_insert(false);
        let fabric =
            Fabric::builder().layer(layer).runtime(Runtime::virtual_time(1)).build().unwrap();
        let mut model = Model::new(profile, fabric.link("bench").unwrap());
        let (mut memory, pages) = (Iommu::default(), HostMemory::anonymous(MEMORY_LEN).unwrap());
        let pages = Arc::new(pages);
        memory.set_bus_master(true);
        memory.map(MEMORY, pages.clone(), Access::ReadWrite).unwrap();
        model.dma_map(MEMORY, pages, Access::ReadWrite).unwrap();
        model.config_write(4, &[0b110, 0]);
        Self { model, fabric, memory, free: MEMORY + 4096 }
    }

    /// After ENABLE_HCA and SET_ISSI.
    pub(crate) fn enabled(profile: Profile) -> Self {
        let mut fixture = Self::powered(profile, LinkLayer::InfiniBand);
        fixture.enable();
        fixture
    }

    /// After INIT_HCA.
    pub(crate) fn running(profile: Profile) -> Self {
        let mut fixture = Self::enabled(profile);
        fixture.start();
        fixture
    }

    pub(crate) fn point_at_queue(&mut self) {
        self.model.bar_write(0x10, &((SLOT_ADDRESS >> 32) as u32).to_be_bytes());
        self.model.bar_write(0x14, &(SLOT_ADDRESS as u32).to_be_bytes());
    }

    pub(crate) fn enable(&mut self) {
        self.point_at_queue();
        self.run(command::ENABLE_HCA, &EnableHcaIn::new());
        self.run(command::SET_ISSI, SetIssiIn::new().set_current_issi(1));
    }

    pub(crate) fn start(&mut self) {
        for stage in [query_pages::BOOT, query_pages::INIT] {
            let count = self.wanted_pages(stage).max(0);
            self.give_pages(count as usize);
        }
        self.run(command::INIT_HCA, &InitHcaIn::new());
    }

    pub(crate) fn register(&mut self, offset: u64) -> u32 {
        let mut bytes = [0; 4];
        self.model.bar_read(offset, &mut bytes);
        u32::from_be_bytes(bytes)
    }

    pub(crate) fn allocate(&mut self, pages: usize) -> u64 {
        let start = self.free;
        self.free += pages as u64 * 4096;
        start
    }

    /// Lets the model and the switch work for a while.
    pub(crate) fn pass(&mut self, duration: Duration) {
        for _ in 0..4 {
            self.model.link_mut().wake();
            self.model.step(self.fabric.runtime().now());
            self.model.link_mut().sleep();
            self.fabric.runtime().sleep(duration / 3);
        }
    }

    pub(crate) fn prepare(&mut self, slot: u32, input: &[u8], output_len: usize) -> Posted {
        let mut entry = CmdQueueEntry::new();
        entry.set_kind(7).set_token(TOKEN).set_ownership(true);
        entry.set_input_length(input.len() as u32).set_output_length(output_len as u32);
        entry.command_input_inline_data_mut().iter_mut().zip(input).for_each(|(a, b)| *a = *b);
        let mut blocks = self.chain(input);
        let (input_blocks, output) = (blocks.len(), self.chain(&vec![0; output_len]));
        if let Some(&(first, _)) = blocks.first() {
            entry.set_input_mailbox_pointer_63_32((first >> 32) as u32);
            entry.set_input_mailbox_pointer_31_9(first as u32 >> 9);
        }
        if let Some(&(first, _)) = output.first() {
            entry.set_output_mailbox_pointer_63_32((first >> 32) as u32);
            entry.set_output_mailbox_pointer_31_9(first as u32 >> 9);
        }
        blocks.extend(output);
        Posted { slot, entry, blocks, input_blocks }
    }

    fn chain(&mut self, message: &[u8]) -> Vec<(u64, CmdIfBox)> {
        let chunks = message.get(16..).unwrap_or_default().chunks(512);
        let first = self.allocate(chunks.len().div_ceil(4));
        let link = |(number, data): (u32, &[u8])| {
            let (mut block, next) = (CmdIfBox::new(), first + u64::from(number + 1) * 1024);
            block.mailbox_data_mut()[..data.len()].copy_from_slice(data);
            block.set_block_number(number).set_token(TOKEN);
            block.set_next_pointer_63_32((next >> 32) as u32);
            (next - 1024, *block.set_next_pointer_31_10(next as u32 >> 10))
        };
        (0..).zip(chunks).map(link).collect()
    }

    pub(crate) fn ring(&mut self, posted: &Posted) {
        for (address, block) in &posted.blocks {
            self.memory.write(*address, block.bytes()).unwrap();
        }
        self.memory
            .write(SLOT_ADDRESS + u64::from(posted.slot) * 64, posted.entry.bytes())
            .unwrap();
        self.model.bar_write(0x18, &(1u32 << posted.slot).to_be_bytes());
    }

    pub(crate) fn post(&mut self, slot: u32, input: &[u8], output_len: usize) -> Posted {
        let posted = self.prepare(slot, input, output_len);
        self.ring(&posted);
        posted
    }

    pub(crate) fn read<T: Layout>(&self, address: u64) -> T {
        let mut value = T::new_zeroed();
        self.memory.read(address, value.as_mut_bytes()).unwrap();
        value
    }

    pub(crate) fn slot(&self, posted: &Posted) -> CmdQueueEntry {
        self.read(SLOT_ADDRESS + u64::from(posted.slot) * 64)
    }

    /// The reply, or nothing while firmware keeps the slot.
    pub(crate) fn outcome(&mut self, posted: &Posted) -> Option<Result<Vec<u8>, Status>> {
        self.pass(MOMENT);
        let entry = Some(self.slot(posted)).filter(|entry| !entry.ownership())?;
        assert_eq!(Delivery(entry.status()), Delivery::OK);
        let mut output = entry.command_output_inline_data().to_vec();
        for &(address, _) in &posted.blocks[posted.input_blocks..] {
            output.extend(self.read::<CmdIfBox>(address).mailbox_data());
        }
        output.truncate(entry.output_length() as usize);
        Some(if output[0] == 0 { Ok(output) } else { Err(Status(output[0])) })
    }

    pub(crate) fn execute(&mut self, input: &[u8], output_len: usize) -> Result<Vec<u8>, Status> {
        let posted = self.post(31, input, output_len);
        self.outcome(&posted).expect("the command ends")
    }

    pub(crate) fn attempt<I: Layout, O: Layout>(
        &mut self,
        command: Command<I, O>,
        request: &I,
    ) -> Result<O, Status> {
        self.execute(&input(command.0, request, &[]), O::LEN).map(|output| O::parse(&output))
    }

    #[track_caller]
    pub(crate) fn run<I: Layout, O: Layout>(&mut self, command: Command<I, O>, request: &I) -> O {
        let reply = self.attempt(command, request);
        reply.unwrap_or_else(|_| panic!("{:?}", self.model.monitor().verdicts()))
    }

    /// Asserts that the command fails with `status`, and earns a verdict that has `words`.
    #[track_caller]
    pub(crate) fn refuses<I: Layout, O: Layout>(
        &mut self,
        command: Command<I, O>,
        request: &I,
        (status, words): (Status, &str),
    ) {
        assert_eq!(self.attempt(command, request).err(), Some(status));
        self.expect_verdict(words);
    }

    #[track_caller]
    pub(crate) fn expect_verdict(&self, words: &str) {
        let verdicts = self.model.monitor().take_verdicts();
        assert!(verdicts.iter().any(|verdict| verdict.to_string().contains(words)), "{verdicts:?}");
    }

    pub(crate) fn access<R: Register>(&mut self, op_mod: u16, register: &R) -> Result<R, Status> {
        let request = *AccessRegisterIn::new().set_op_mod(op_mod).set_register_id(R::ID);
        let input = input(Opcode::ACCESS_REG, &request, register.as_bytes());
        self.execute(&input, input.len()).map(|output| R::parse(&output[16..]))
    }

    pub(crate) fn capabilities(&mut self, op_mod: u16) -> CmdHcaCap {
        let reply = self.run(command::QUERY_HCA_CAP, QueryHcaCapIn::new().set_op_mod(op_mod));
        CmdHcaCap::parse(reply.capability())
    }

    /// SET_HCA_CAP for the current general capabilities, after `edit`.
    pub(crate) fn edited(&mut self, edit: impl FnOnce(&mut CmdHcaCap)) -> SetHcaCapIn {
        let (mut request, mut capabilities) = (SetHcaCapIn::new(), self.capabilities(1));
        edit(&mut capabilities);
        request.capability_mut()[..CmdHcaCap::LEN].copy_from_slice(capabilities.bytes());
        request
    }

    pub(crate) fn wanted_pages(&mut self, stage: u16) -> i32 {
        self.run(command::QUERY_PAGES, QueryPagesIn::new().set_op_mod(stage)).num_pages() as i32
    }

    pub(crate) fn give(&mut self, pages: &[u64]) -> Result<(), Status> {
        let mut request = ManagePagesIn::new();
        request.set_op_mod(manage_pages::GIVE).set_input_num_entries(pages.len() as u32);
        let list: Vec<u8> = pages.iter().flat_map(|page| page.to_be_bytes()).collect();
        self.execute(&input(Opcode::MANAGE_PAGES, &request, &list), 16).map(drop)
    }

    pub(crate) fn give_pages(&mut self, count: usize) -> Vec<u64> {
        let pages: Vec<u64> = (0..count).map(|_| self.allocate(1)).collect();
        self.give(&pages).unwrap();
        pages
    }

    /// Asks for `count` pages back, and returns how many came.
    pub(crate) fn take_pages(&mut self, count: u32) -> u32 {
        let request = *ManagePagesIn::new().set_op_mod(2).set_input_num_entries(count);
        let input = input(Opcode::MANAGE_PAGES, &request, &[]);
        let output = self.execute(&input, 16 + 8 * count as usize).unwrap();
        ManagePagesOut::parse(&output).output_num_entries()
    }

    /// The input of CREATE_EQ for 64 entries of one type, and the queue that it will make.
    pub(crate) fn describe_events(&mut self, kind: u8) -> (Vec<u8>, EventQueue) {
        let ring = self.allocate(1);
        self.memory.write(ring, &Eqe::new().set_owner(true).bytes().repeat(64)).unwrap();
        let uar = self.run(command::ALLOC_UAR, &CommandHeader::new()).uar();
        let mut request = CreateEqIn::new();
        request.set_events(1 << kind).eqc_mut().set_log_eq_size(6).set_uar_page(uar);
        (input(Opcode::CREATE_EQ, &request, &ring.to_be_bytes()), EventQueue { ring, consumed: 0 })
    }

    pub(crate) fn subscribe(&mut self, kind: u8) -> EventQueue {
        let (input, queue) = self.describe_events(kind);
        self.execute(&input, 16).unwrap();
        queue
    }

    pub(crate) fn events(&mut self, queue: &mut EventQueue) -> Vec<Eqe> {
        self.pass(MOMENT);
        let entries = (queue.consumed..64).map(|index| self.read::<Eqe>(queue.ring + index * 64));
        let new: Vec<Eqe> = entries.take_while(|entry| !entry.owner()).collect();
        queue.consumed += new.len() as u64;
        new
    }
}

/// Every verdict is one that its test expects.
impl Drop for Fixture {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.model.monitor().verdicts(), []);
        }
    }
}
