//! A program without rdma-core. Its address space is a file, and a thread answers its orders.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ferrib_hca::mlx5::layout::segments::{Control, Cqe, control, cqe_kind, record};
use ferrib_hca::{ProcessMemory, page_size};
use ferrib_verbs::lock;
use ferrib_wire::Qpn;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::net::{
    AddressFamily, RecvFlags, Shutdown, SocketFlags, SocketType, shutdown, socketpair,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::super::abi::{self, command::*, qp_mask};
use super::super::{Adapter, File, Relay};
use crate::Result;
use crate::call::{self, Call, Caller};
use crate::protocol::{self, Message};
use crate::server::DeviceFile;

const PAGES: u64 = 64;
const PATIENCE: Duration = Duration::from_secs(60);

/// The address of a page. Page 1 takes responses, page 2 has the records, and rings follow.
pub fn page(number: u64) -> u64 {
    number * page_size() as u64
}

#[derive(Default)]
pub struct Files {
    /// What has been mapped over each address.
    pub mapped: BTreeMap<u64, fs::File>,
    /// By descriptor.
    pub kept: Vec<fs::File>,
}

pub struct Program {
    pub file: File,
    pub files: Arc<Mutex<Files>>,
    memory: Arc<ProcessMemory>,
    space: fs::File,
    socket: OwnedFd,
    thread: Option<JoinHandle<()>>,
}

/// A queue's handle, and the number of its ring's page.
#[derive(Clone, Copy)]
pub struct Queue {
    pub handle: u32,
    pub number: u32,
    pub page: u64,
}

impl Queue {
    pub fn record(&self, word: usize) -> u64 {
        record_of(self.page) + 4 * word as u64
    }
}

fn record_of(ring_page: u64) -> u64 {
    page(2) + 64 * ring_page
}

/// A command that is not extended, with room for any response.
pub fn command(code: u32, parts: &[&[u8]]) -> Vec<u8> {
    let silent =
        [DEALLOC_PD, DEREG_MR, DESTROY_AH, MODIFY_QP, MODIFY_SRQ, ATTACH_MCAST, DETACH_MCAST];
    let response = page(1);
    let response = if silent.contains(&code) { &[] } else { response.as_bytes() };
    let body = [response, &parts.concat()].concat();
    let header = abi::Header { command: code, in_words: 2 + body.len() as u16 / 4, out_words: 64 };
    [header.as_bytes(), &body].concat()
}

pub fn register(pd_handle: u32, start: u64, length: u64, access_flags: u32) -> Vec<u8> {
    command(
        REG_MR,
        &[abi::RegMr { start, length, hca_va: start, pd_handle, access_flags }.as_bytes()],
    )
}

/// A CQ of four entries, whose name is its page.
pub fn create_cq(ring_page: u64, comp_channel: i32) -> Vec<u8> {
    let request =
        abi::CreateCq { user_handle: ring_page, cqe: 3, comp_channel, ..Default::default() };
    let driver = [page(ring_page), record_of(ring_page), 64];
    command(CREATE_CQ, &[request.as_bytes(), driver.as_bytes()])
}

/// A QP with no receive queue, and a send queue of 16 blocks.
pub fn create_qp(ring_page: u64, qp_type: u8, cq: u32) -> Vec<u8> {
    let request = abi::CreateQp {
        user_handle: ring_page,
        send_cq_handle: cq,
        recv_cq_handle: cq,
        qp_type,
        ..Default::default()
    };
    let addresses = [page(ring_page), record_of(ring_page)];
    command(
        CREATE_QP,
        &[request.as_bytes(), addresses.as_bytes(), [16_u32, 0, 0, 0, 7, 0].as_bytes()],
    )
}

/// The three changes that connect an RC QP.
pub fn connect(qp_handle: u32, dlid: u16, dest_qp_num: u32) -> [abi::ModifyQp; 3] {
    use qp_mask::*;
    let masks = [
        PKEY_INDEX | PORT | ACCESS_FLAGS,
        AV | PATH_MTU | DEST_QPN | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER,
        TIMEOUT | RETRY_CNT | RNR_RETRY | SQ_PSN | MAX_QP_RD_ATOMIC,
    ];
    let dest = abi::Destination { dlid, port_num: 1, ..Default::default() };
    let fields = abi::QpFields {
        dest_qp_num,
        qp_access_flags: 0xe,
        path_mtu: 3,
        port_num: 1,
        max_rd_atomic: 1,
        max_dest_rd_atomic: 1,
        ..Default::default()
    };
    std::array::from_fn(|step| abi::ModifyQp {
        dest,
        qp_handle,
        attr_mask: STATE | masks[step],
        fields: abi::QpFields { qp_state: step as u8 + 1, ..fields },
        ..Default::default()
    })
}

impl Program {
    /// It has a context, whose event pipe is descriptor 0, and protection domain 0.
    pub fn start(adapter: &Arc<Adapter>) -> Self {
        let space = fs::File::from(
            memfd_create("program", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap(),
        );
        space.set_len(page(PAGES)).unwrap();
        let (socket, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .unwrap();
        let files = Arc::<Mutex<Files>>::default();
        let shared = Arc::clone(&files);
        let thread = Some(std::thread::spawn(move || answer_orders(&theirs, &shared)));
        let memory = Arc::new(ProcessMemory::new(space.try_clone().unwrap()));
        let mut program = Self { file: File::new(adapter), files, memory, space, socket, thread };
        program.give(&command(GET_CONTEXT, &[[16_u32, 0, 0, 0, 1, 0].as_bytes()])).unwrap();
        program.give(&command(ALLOC_PD, &[])).unwrap();
        program
    }

    /// Its memory goes, as that of a dying process does before its files are closed.
    pub fn lose_memory(&self) {
        self.space.set_len(0).unwrap();
        fcntl_add_seals(&self.space, SealFlags::GROW).unwrap();
    }

    pub fn give(&mut self, command: &[u8]) -> Result<()> {
        let caller =
            Caller { socket: self.socket.try_clone().unwrap(), connection: self.socket.as_fd() };
        self.file.write(&Call { caller: &caller, memory: &self.memory, descriptor: 0 }, command)
    }

    pub fn ask<Response: FromBytes + IntoBytes>(&mut self, command: &[u8]) -> Result<Response> {
        self.give(command).map(|()| self.load(page(1)))
    }

    pub fn load<T: FromBytes + IntoBytes>(&self, address: u64) -> T {
        let mut value = T::new_zeroed();
        let offset = address % page(1);
        match lock(&self.files).mapped.get(&(address - offset)) {
            Some(file) => file.read_exact_at(value.as_mut_bytes(), offset).unwrap(),
            None => self.memory.read(address, value.as_mut_bytes()).unwrap(),
        }
        value
    }

    pub fn store<T: IntoBytes + Immutable + ?Sized>(&self, address: u64, value: &T) {
        let offset = address % page(1);
        match lock(&self.files).mapped.get(&(address - offset)) {
            Some(file) => file.write_all_at(value.as_bytes(), offset).unwrap(),
            None => self.memory.write(address, value.as_bytes()).unwrap(),
        }
    }

    /// The key of a region with every right.
    pub fn register(&mut self, start: u64, len: u64) -> u32 {
        self.ask::<abi::RegMrResponse>(&register(0, start, len, 0xf)).unwrap().lkey
    }

    pub fn create_cq(&mut self, ring_page: u64, channel: i32) -> Queue {
        self.store(page(ring_page), &[cqe_kind::INVALID << 4; 4 * 64]);
        let [handle, _, number] = self.ask(&create_cq(ring_page, channel)).unwrap();
        Queue { handle, number, page: ring_page }
    }

    /// An RC QP that is connected to itself.
    pub fn create_looped_qp(&mut self, ring_page: u64, cq: Queue, lid: u16) -> Queue {
        let [handle, number] = self.ask(&create_qp(ring_page, 2, cq.handle)).unwrap();
        for change in connect(handle, lid, number) {
            self.give(&command(MODIFY_QP, &[change.as_bytes()])).unwrap();
        }
        Queue { handle, number, page: ring_page }
    }

    /// Posts a signalled request of one block, whose `segments` follow its control segment.
    pub fn post(&self, qp: Queue, index: u16, opcode: u8, segments: &[[u8; 16]]) {
        self.write_wqe(qp, index, opcode, segments);
        self.relay().ring_all();
    }

    /// The same without a doorbell.
    pub fn write_wqe(&self, qp: Queue, index: u16, opcode: u8, segments: &[[u8; 16]]) {
        let octwords = 1 + segments.len() as u8;
        let control =
            Control::new(opcode, index, Qpn::new(qp.number), octwords, control::SIGNALLED, 0);
        let wqe = [control.as_bytes(), segments.as_bytes()].concat();
        self.store(page(qp.page) + 64 * u64::from(index), &wqe[..]);
        self.store(qp.record(record::SEND), &u32::from(index + 1).to_be());
    }

    pub fn relay(&self) -> &Relay {
        self.file.context.as_ref().unwrap().relay.as_ref().unwrap()
    }

    /// Waits for entry `index` of the first lap, and returns its syndrome if it is an error.
    pub fn completion(&self, cq: Queue, index: u64) -> Option<u8> {
        let at = page(cq.page) + 64 * index;
        until(|| self.load::<Cqe>(at).ownership.kind() != cqe_kind::INVALID);
        let mut cqe = self.load::<Cqe>(at);
        (cqe.ownership.kind() == cqe_kind::SEND_ERROR).then(|| cqe.as_error_mut().syndrome)
    }

    /// How many bytes wait in the pipe that the program knows as `descriptor`.
    pub fn unread(&self, descriptor: i32) -> u64 {
        rustix::io::ioctl_fionread(&lock(&self.files).kept[descriptor as usize]).unwrap()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        shutdown(&self.socket, Shutdown::Both).unwrap();
        self.thread.take().unwrap().join().unwrap();
    }
}

pub fn until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "it has not happened");
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn answer_orders(socket: &OwnedFd, files: &Mutex<Files>) {
    while let Ok(order) = call::receive(socket.as_fd(), RecvFlags::empty()) {
        let files = &mut *lock(files);
        let [first, second, ..] = order.message.arguments;
        let (mut error, mut value, mut sent) = (0, 0, None);
        match (order.message.kind, order.file) {
            (protocol::KEEP_FILE, Some(file)) => {
                value = files.kept.len() as u64;
                files.kept.push(file.into());
            }
            (protocol::SEND_FILE, _) => match files.kept.get(first as usize) {
                None => error = libc::EBADF,
                file => sent = file.map(AsFd::as_fd),
            },
            (protocol::MAP, Some(file)) => _ = files.mapped.insert(first, file.into()),
            (protocol::MAP, None) => _ = files.mapped.remove(&first),
            (protocol::FAULT_IN, _) if first.saturating_add(second) > page(PAGES) => {
                error = libc::ENOMEM
            }
            _ => {}
        }
        _ = call::send(socket.as_fd(), Message::new(order.message.kind, error, [value]), sent);
    }
}
