//! SRP: our initiator against our target, and against a scripted one that misbehaves.

mod alua;
mod batches;
mod changes;
mod durability;
mod file;
mod file_futures;
mod identity;
mod login;
mod lying;
mod memory;
mod over_ethernet;
mod puppet;
mod recovery;
mod reservations;
mod scripted;
mod sharing;
mod storage;
mod target;
mod transfers;

use std::sync::Arc;

use ferrib::srp::{Backend, Disk, Initiator, InitiatorBuilder, Target};
use ferrib::verbs::Port;
use memory::Memory;

use crate::rig::{Rig, assert_says};

const SIZE: usize = 1 << 20;

/// An initiator that has opened the only disk of a target.
struct Setup {
    initiator: Initiator,
    disk: Disk,
    target: Target,
    memory: Arc<Memory>,
    client: Port,
    server: Port,
}

impl Setup {
    fn new(rig: &Rig) -> Self {
        Self::with(rig, |builder| builder)
    }

    fn with(rig: &Rig, adjust: impl FnOnce(InitiatorBuilder) -> InitiatorBuilder) -> Self {
        let (client, server, memory) =
            (rig.port("client"), rig.port("server"), Memory::new(SIZE, 1));
        let target = serve(&server, memory.clone());
        let builder = Initiator::builder().path(&client, target.address()).depth(8);
        let mut initiator = adjust(builder).connect().unwrap();
        Self { disk: initiator.open(0).unwrap(), initiator, target, memory, client, server }
    }
}

fn serve(port: &Port, backend: impl Backend) -> Target {
    Target::builder().port(port).lun(backend).allow_any().start().unwrap()
}

fn read(initiator: &mut Initiator, disk: &Disk, offset: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    initiator.read_at(disk, offset, &mut bytes).unwrap();
    bytes
}

fn filled(initiator: &Initiator, len: usize, byte: u8) -> ferrib::verbs::Buffer {
    let mut buffer = initiator.buffer(len).unwrap();
    buffer.fill(byte);
    buffer
}
