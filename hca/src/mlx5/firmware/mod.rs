//! Talking to the firmware.

mod boot;
mod capabilities;
mod mailbox;
mod pages;
mod queue;

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;

pub(super) use capabilities::Capabilities;
use pages::Pages;
use queue::CommandQueue;

use super::function::Function;
use super::layout::{
    AccessRegisterIn, Command, CommandHeader, Layout, Opcode, Register, Status, StatusOut,
    access_register, command, decode,
};
use crate::provider::COMMAND_LOG;
use crate::{Error, ErrorKind, Result};

/// A function whose firmware takes commands. Dropping it undoes as much of bring-up as was done.
pub(super) struct Firmware {
    /// First, so that DMA stops before any memory is released.
    pub function: Function,
    queue: CommandQueue,
    /// Whoever holds it has the queue's slot for pages.
    pages: Mutex<Pages>,
    stage: boot::Stage,
    /// Set once the firmware has refused to destroy something, which then only a reset removes.
    pub has_leftovers: AtomicBool,
}

impl Firmware {
    /// Runs a command.
    pub fn run<In: Layout, Out: Layout>(
        &self,
        command: Command<In, Out>,
        request: &In,
    ) -> Result<Out> {
        Ok(self.run_with(command, request, &[], 0)?.0)
    }

    /// Runs a command whose request is followed by `list`, and whose reply by `reply_list_len` bytes.
    pub fn run_with<In: Layout, Out: Layout>(
        &self,
        command: Command<In, Out>,
        request: &In,
        list: &[u8],
        reply_list_len: usize,
    ) -> Result<(Out, Vec<u8>)> {
        let mut reply =
            self.run_bytes(&encode(command, request, list), Out::LEN + reply_list_len)?;
        let list = reply.split_off(Out::LEN);
        Ok((Out::parse(&reply), list))
    }

    /// Runs what [`encode`] made.
    pub fn run_bytes(&self, request: &[u8], reply_len: usize) -> Result<Vec<u8>> {
        exchange(request, reply_len, |reply| {
            self.queue.execute(&self.function, request, reply, &|| self.try_serve_pages())
        })
    }

    /// Takes the outcome of a command whose failure Linux ignores. Only a failed device is an error.
    pub fn tolerate<T>(&self, operation: &str, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error) if error.kind() != ErrorKind::DeviceFailed => {
                let name = self.function.bus.name();
                tracing::warn!("{name}: {operation}: {error}; going on without that");
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    /// Reads the register of which `index` names the port or the part.
    pub fn read_register<R: Register>(&self, index: &R) -> Result<R> {
        self.access_register(access_register::READ, index)
    }

    pub fn write_register<R: Register>(&self, value: &R) -> Result<()> {
        self.access_register(access_register::WRITE, value).map(drop)
    }

    fn access_register<R: Register>(&self, direction: u16, value: &R) -> Result<R> {
        let mut request = AccessRegisterIn::new();
        request.set_op_mod(direction).set_register_id(R::ID);
        let outcome = self.run_with(command::ACCESS_REG, &request, value.as_bytes(), R::LEN);
        Ok(R::parse(&outcome.map_err(|error| error.during(R::DESCRIPTION.name))?.1))
    }
}

/// The bytes of a command.
pub(super) fn encode<In: Layout, Out>(
    command: Command<In, Out>,
    request: &In,
    list: &[u8],
) -> Vec<u8> {
    let mut bytes = [request.as_bytes(), list].concat();
    let mut header = CommandHeader::parse(&bytes);
    bytes[..CommandHeader::LEN].copy_from_slice(header.set_opcode(command.0.0).bytes());
    bytes
}

/// Has `deliver` fill the reply, logs both halves, and judges the status.
fn exchange(
    request: &[u8],
    reply_len: usize,
    deliver: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<Vec<u8>> {
    let (opcode, mut reply) = (Opcode::of(request), vec![0; reply_len]);
    let outcome = deliver(&mut reply).and_then(|()| judge(&StatusOut::parse(&reply)));
    match &outcome {
        Ok(()) => tracing::trace!(
            target: COMMAND_LOG,
            "{opcode}{} -> ok{}",
            decode::request(request),
            decode::reply(request, &reply)
        ),
        Err(error) => tracing::trace!(
            target: COMMAND_LOG,
            failed = true,
            "{opcode}{} -> {error}",
            decode::request(request)
        ),
    }
    outcome.map(|()| reply).map_err(|error| error.during(opcode))
}

fn judge(reply: &StatusOut) -> Result<()> {
    let status = Status(reply.status());
    let kind = match status {
        Status::OK => return Ok(()),
        Status::LIMIT_EXCEEDED | Status::NO_RESOURCES => ErrorKind::Exhausted,
        _ => ErrorKind::Refused,
    };
    let syndrome = reply.syndrome();
    Err(Error::new(kind, format_args!("refused by the firmware: {status}, syndrome {syndrome:#x}")))
}
