//! One line for each information unit, as a packet dump shows it.

use std::fmt::{self, Display, Formatter};

use super::{
    CommandIu, Data, InitiatorIu, LoginAccept, LoginRequest, Residual, ResponseIu, TargetIu,
    TaskFunction,
};
use crate::scsi::Sense;
use crate::scsi::cdb::Command;

impl Display for CommandIu<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "CMD tag {:#x} LUN {} {}", self.tag, self.lun, Command::parse(self.cdb))?;
        let size = self.data.size();
        match self.data {
            Data::None => Ok(()),
            Data::In([_]) => write!(f, ", in {size} bytes"),
            Data::Out([_]) => write!(f, ", out {size} bytes"),
            Data::In(list) => write!(f, ", in {size} bytes in {} pieces", list.len()),
            Data::Out(list) => write!(f, ", out {size} bytes in {} pieces", list.len()),
            Data::Immediate { .. } => write!(f, ", {size} immediate bytes"),
        }
    }
}

impl Display for InitiatorIu<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Command(command) => command.fmt(f),
            Self::Task(task) => {
                write!(f, "TSK_MGMT tag {:#x} LUN {} ", task.tag, task.lun)?;
                match task.function {
                    TaskFunction::ABORT_TASK => write!(f, "ABORT TASK {:#x}", task.task_tag),
                    TaskFunction::LUN_RESET => f.write_str("LUN RESET"),
                    TaskFunction(other) => write!(f, "function {other:#04x}"),
                }
            }
            Self::CreditResponse { tag } => write!(f, "CRED_RSP tag {tag:#x}"),
            Self::EventResponse { tag } => write!(f, "AER_RSP tag {tag:#x}"),
            Self::Logout { tag } => write!(f, "I_LOGOUT tag {tag:#x}"),
        }
    }
}

fn sense(f: &mut Formatter<'_>, bytes: &[u8]) -> fmt::Result {
    Sense::parse(bytes).map_or(Ok(()), |sense| write!(f, ", {sense}"))
}

impl Display for ResponseIu<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.result {
            Some(result) => write!(f, "RSP tag {:#x} result {}", self.tag, result.0)?,
            None => write!(f, "RSP tag {:#x} {}", self.tag, self.status)?,
        }
        sense(f, self.sense)?;
        for residual in [self.data_out, self.data_in] {
            match residual {
                Residual::None => {}
                Residual::Under(count) => write!(f, ", {count} bytes under")?,
                Residual::Over(count) => write!(f, ", {count} bytes over")?,
            }
        }
        write!(f, ", credits {:+}", self.credits)
    }
}

impl Display for TargetIu<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Response(response) => response.fmt(f),
            Self::CreditRequest { tag, credits } => {
                write!(f, "CRED_REQ tag {tag:#x}, credits {credits:+}")
            }
            Self::Event { tag, credits, lun, sense: bytes } => {
                write!(f, "AER_REQ tag {tag:#x} LUN {lun}, credits {credits:+}")?;
                sense(f, bytes)
            }
            Self::Logout { reason } => write!(f, "T_LOGOUT reason {reason}"),
        }
    }
}

impl Display for LoginRequest {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let initiator = self.initiator;
        let target = u128::from_be_bytes(self.target);
        write!(
            f,
            "LOGIN_REQ initiator {initiator} target {target:#034x}, IUs of {} bytes",
            self.max_iu_len
        )?;
        f.write_str(if self.add_channel { ", a further channel" } else { "" })
    }
}

impl Display for LoginAccept {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "LOGIN_RSP credits {}, IUs of {} bytes",
            self.credits, self.max_initiator_iu_len
        )?;
        f.write_str(if self.immediate_data { ", immediate data" } else { "" })
    }
}
