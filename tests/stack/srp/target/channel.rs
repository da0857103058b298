//! One channel that sends only what a test tells it to. Like Linux, it resets nothing by itself.

use std::time::Duration;

use ferrib::cm::{Connector, Destination, Endpoint};
use ferrib::srp::internal::iu::{
    CommandIu, Data, Descriptor, InitiatorIu, LoginFormat, LoginRequest, TargetIu, TaskFunction,
    TaskIu,
};
use ferrib::srp::internal::{parse_lun_list, parse_reject_reason};
use ferrib::srp::scsi::{Lun, Sense};
use ferrib::srp::{InitiatorId, RejectReason};
use ferrib::verbs::{Access, Port, SendRequest, SharedRegion};
use ferrib::wire::{Guid, ServiceId};

use crate::rig::PATIENCE;

pub const TEST_UNIT_READY: u8 = 0x00;
pub const FLUSH: u8 = 0x35;

/// A response's status, and its additional sense code.
pub type Outcome = (u8, Option<(u8, u8)>);
pub const GOOD: Outcome = (0, None);
pub const POWER_ON: Outcome = (2, Some((0x29, 0)));
pub const WAS_RESET: Outcome = (2, Some((0x29, 3)));

pub const CONFLICT: Outcome = (0x18, None);

const DATA_OFFSET: usize = 80;

pub struct Channel(Endpoint);

fn descriptor(region: &SharedRegion, len: usize) -> Descriptor {
    let remote = region.remote();
    Descriptor {
        address: remote.address().into(),
        key: remote.key().into(),
        len: (len as u32).into(),
    }
}

impl Channel {
    /// Logs in under the port GUID `host`.
    pub fn open(client: &Port, server: &Port, host: u64, add: bool) -> Result<Self, RejectReason> {
        let guid = server.device().attributes().node_guid.0;
        let login = LoginRequest {
            tag: 0,
            initiator: InitiatorId::new(0, Guid(host)),
            target: (u128::from(guid) << 64 | u128::from(guid)).to_be_bytes(),
            max_iu_len: 1024,
            add_channel: add,
            immediate_offset: Some(DATA_OFFSET as _),
        };
        let destination = Destination::service(server.gid(0).unwrap(), ServiceId(guid));
        let connector = Connector::new(client, destination);
        let opened = connector.private_data(&login.emit(LoginFormat::IbCm)).open(64, 128);
        opened.map(Self).map_err(|error| {
            parse_reject_reason(error.rejection().unwrap().private_data()).unwrap()
        })
    }

    /// Logs in, and hears what LUN 0 has to tell.
    pub fn ready(client: &Port, server: &Port, host: u64, add: bool) -> Self {
        let mut channel = Self::open(client, server, host, add).unwrap();
        channel.run(0, TEST_UNIT_READY);
        channel
    }

    fn send(&mut self, iu: InitiatorIu) {
        let mut buffer = self.0.pd.buffer(1024).unwrap();
        let len = iu.emit(&mut buffer);
        buffer.truncate(len);
        self.0.qp.post_send(SendRequest::send(buffer)).unwrap();
    }

    /// Sends a command that has no data.
    pub fn start(&mut self, lun: u64, opcode: u8) {
        let mut cdb = [0; 16];
        cdb[0] = opcode;
        self.send(InitiatorIu::Command(CommandIu { tag: 1, lun: Lun(lun), cdb, data: Data::None }));
    }

    pub fn run(&mut self, lun: u64, opcode: u8) -> Outcome {
        self.start(lun, opcode);
        self.response()
    }

    /// Sends a write that fills the first block.
    pub fn start_write(&mut self, lun: u64, byte: u8) {
        let cdb = [0x2a, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0];
        let data = Data::Immediate { offset: DATA_OFFSET, bytes: &[byte; 512] };
        self.send(InitiatorIu::Command(CommandIu { tag: 1, lun: Lun(lun), cdb, data }));
    }

    /// Sends a READ(10) of LUN 0 with these flags, into `room` bytes of zeros.
    pub fn start_read(&mut self, flags: u8, block: u8, count: u8, room: u32) -> SharedRegion {
        let region = self.0.pd.shared_region(room as usize, Access::REMOTE_WRITE).unwrap();
        let (address, key) = (region.remote().address().into(), region.remote().key().into());
        let cdb = [0x28, flags, 0, 0, 0, block, 0, 0, count, 0, 0, 0, 0, 0, 0, 0];
        let data = Data::In(&[Descriptor { address, key, len: room.into() }]);
        self.send(InitiatorIu::Command(CommandIu { tag: 1, lun: Lun(0), cdb, data }));
        region
    }

    /// What REPORT LUNS lists, when it is asked of LUN 0.
    pub fn luns(&mut self) -> Vec<u64> {
        let (outcome, list) = self.run_in(0, &[0xa0, 0, 0, 0, 0, 0, 0, 0, 1], 256);
        assert_eq!(outcome, GOOD);
        parse_lun_list(&list).unwrap().into_iter().map(|lun| lun.0).collect()
    }

    /// Sends any command, whose data the target may fetch while the region lives.
    pub fn start_out(&mut self, lun: u64, cdb: &[u8], bytes: &[u8]) -> SharedRegion {
        let region = self.0.pd.shared_region(bytes.len().max(1), Access::REMOTE_READ).unwrap();
        region.write(0, bytes).unwrap();
        self.start_with(lun, cdb, Data::Out(&[descriptor(&region, bytes.len())]));
        region
    }

    pub fn run_out(&mut self, lun: u64, cdb: &[u8], bytes: &[u8]) -> Outcome {
        let _region = self.start_out(lun, cdb, bytes);
        self.response()
    }

    /// Runs any command, into `room` bytes of zeros.
    pub fn run_in(&mut self, lun: u64, cdb: &[u8], room: usize) -> (Outcome, Vec<u8>) {
        let region = self.0.pd.shared_region(room, Access::REMOTE_WRITE).unwrap();
        self.start_with(lun, cdb, Data::In(&[descriptor(&region, room)]));
        let outcome = self.response();
        let mut bytes = vec![0; room];
        region.read(0, &mut bytes).unwrap();
        (outcome, bytes)
    }

    fn start_with(&mut self, lun: u64, short: &[u8], data: Data) {
        let mut cdb = [0; 16];
        cdb[..short.len()].copy_from_slice(short);
        self.send(InitiatorIu::Command(CommandIu { tag: 1, lun: Lun(lun), cdb, data }));
    }

    /// Acts on LUN 0, and waits for the answer.
    pub fn manage(&mut self, function: TaskFunction) {
        self.send(InitiatorIu::Task(TaskIu { tag: 2, lun: Lun(0), function, task_tag: 1 }));
        assert_eq!(self.response(), GOOD);
    }

    pub fn response(&mut self) -> Outcome {
        self.response_within(PATIENCE).expect("no response came")
    }

    pub fn response_within(&mut self, timeout: Duration) -> Option<Outcome> {
        loop {
            let completion = self.0.cq.wait(timeout).ok()?.into_result().unwrap();
            if completion.is_receive() {
                let buffer = completion.into_buffer().unwrap();
                let Ok(TargetIu::Response(response)) = TargetIu::parse(&buffer) else {
                    panic!("the target sent something other than a response")
                };
                return Some((response.status.0, Sense::parse(response.sense).map(|it| it.code())));
            }
        }
    }
}
