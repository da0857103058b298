//! Another maker's target, whose names, cache and port state a test sets.

use std::sync::{Arc, Mutex, MutexGuard};

use ferrib::srp::internal::iu::{CommandIu, ResponseIu, TaskResult};
use ferrib::srp::scsi::Status;
use ferrib::srp::{Initiator, InitiatorBuilder};
use ferrib::verbs::Port;

use super::puppet::{Line, Puppet};

pub const OPTIMISED: u8 = 0;
pub const NON_OPTIMISED: u8 = 1;
pub const STANDBY: u8 = 2;
pub const UNAVAILABLE: u8 = 3;

#[derive(Clone)]
pub struct Settings {
    pub vendor: &'static [u8; 8],
    /// Each LUN's own designators.
    pub luns: Vec<Vec<u8>>,
    pub has_write_cache: bool,
    pub port_state: u8,
    /// The ASC and ASCQ of a unit attention that waits.
    pub attention: Option<[u8; 2]>,
    pub is_reserved: bool,
    pub can_reset: bool,
    /// The sense data that the next command with this opcode fails with.
    pub failure: Option<(u8, [u8; 8])>,
    /// After a command with this opcode, the LUNs come in the opposite order.
    pub reverses_after: Option<u8>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            vendor: b"LIO-ORG ",
            luns: vec![designator(3, b"\x60unique!")],
            has_write_cache: true,
            port_state: OPTIMISED,
            attention: None,
            is_reserved: false,
            can_reset: true,
            failure: None,
            reverses_after: None,
        }
    }
}

pub fn designator(kind: u8, bytes: &[u8]) -> Vec<u8> {
    [&[1, kind, 0, bytes.len() as u8], bytes].concat()
}

impl Settings {
    /// What a port lets through in each state is as in LIO.
    fn refusal(&mut self, opcode: u8) -> Option<[u8; 3]> {
        if let Some([asc, ascq]) = self.attention.take_if(|_| !matches!(opcode, 0x12 | 0xa0)) {
            return Some([6, asc, ascq]);
        }
        match (self.port_state, opcode) {
            (_, 0x12 | 0xa0 | 0xa3) | (STANDBY, 0x1a | 0x25 | 0x9e) => None,
            (STANDBY, _) => Some([2, 4, 0x0b]),
            (UNAVAILABLE, _) => Some([2, 4, 0x0c]),
            _ => None,
        }
    }

    fn serve(&mut self, line: &mut Line, command: &CommandIu) {
        line.reset_result = if self.can_reset { TaskResult::DONE } else { TaskResult::UNSUPPORTED };
        if let Some(sense) = self.refusal(command.cdb[0]) {
            return line.fail(command, sense);
        }
        if let Some((_, sense)) = &self.failure.take_if(|it| it.0 == command.cdb[0]) {
            let status = Status::CHECK_CONDITION;
            return line.respond(ResponseIu { status, sense, ..ResponseIu::good(command.tag) });
        }
        let Some(names) = self.luns.get(command.lun.0 as usize) else {
            return line.fail(command, [5, 0x25, 0]);
        };
        let answer = match command.cdb {
            [0x00 | 0x28 | 0x2a, ..] if self.is_reserved => {
                let status = Status::RESERVATION_CONFLICT;
                return line.respond(ResponseIu { status, ..ResponseIu::good(command.tag) });
            }
            [0x28 | 0x2a, ..] => return line.serve(command, 0),
            [0x12, 0, ..] => [&[0, 0, 6, 2, 31, 0x10, 0, 0][..], self.vendor, &[b'd'; 20]].concat(),
            [0x12, 1, 0x83, ..] => {
                let body = [&names[..], &[1, 0x15, 0, 4, 0, 0, 0, 9]].concat();
                [&[0, 0x83], &(body.len() as u16).to_be_bytes(), &body[..]].concat()
            }
            [0x1a, ..] => vec![7, 0, 0x10, 0, 8, 2, u8::from(self.has_write_cache) << 2, 0],
            [0xa0, ..] => {
                let luns = (0..self.luns.len() as u8).flat_map(|it| [0, it, 0, 0, 0, 0, 0, 0]);
                [0, 0, 0, 8 * self.luns.len() as u8, 0, 0, 0, 0].into_iter().chain(luns).collect()
            }
            [0xa3, 0x0a, ..] => vec![0, 0, 0, 8, self.port_state, 0x0f, 0, 9, 0, 0, 0, 0],
            _ => return line.describe(command),
        };
        line.answer(command, &answer);
        if self.reverses_after.take_if(|opcode| *opcode == command.cdb[0]).is_some() {
            self.luns.reverse();
            self.attention = Some([0x3f, 0x0e]);
        }
    }
}

pub struct Scripted {
    pub puppet: Puppet,
    settings: Arc<Mutex<Settings>>,
}

impl Scripted {
    pub fn start(port: &Port, settings: Settings) -> Self {
        let settings = Arc::new(Mutex::new(settings));
        let shared = Arc::clone(&settings);
        let serve =
            move |line: &mut Line, command: &CommandIu| shared.lock().unwrap().serve(line, command);
        Self { puppet: Puppet::answering_all(port, serve), settings }
    }

    pub fn settings(&self) -> MutexGuard<'_, Settings> {
        self.settings.lock().unwrap()
    }
}

pub fn paths_to(client: &Port, targets: &[&Scripted]) -> InitiatorBuilder {
    let builder = Initiator::builder().depth(2);
    targets.iter().fold(builder, |builder, it| builder.path(client, &it.puppet.address))
}
