//! What a target sends once it has accepted a login.

use zerocopy::big_endian::U32;

use super::{Header, Malformed, Writer, opcode, split};
use crate::scsi::{Lun, Status, clip, wire_structs};

wire_structs! {
    struct ResponseBody {
        reserved: [u8; 2],
        flags: u8,
        status: u8,
        out_residual: U32,
        in_residual: U32,
        sense_len: U32,
        result_len: U32,
    }

    struct EventBody {
        reserved: U32,
        lun: [u8; 8],
        sense_len: U32,
        reserved_2: U32,
    }
}

const HAS_RESULT: u8 = 1 << 0;
const HAS_SENSE: u8 = 1 << 1;
const OUT_OVER: u8 = 1 << 2;
const OUT_UNDER: u8 = 1 << 3;
const IN_OVER: u8 = 1 << 4;
const IN_UNDER: u8 = 1 << 5;

/// How a command's data differed from its buffer in length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Residual {
    #[default]
    None,
    /// So many bytes at the buffer's end were not transferred.
    Under(u32),
    /// So many bytes more were wanted.
    Over(u32),
}

impl Residual {
    /// The residual of a command that needs `wanted` bytes and was given a buffer of `offered`.
    #[inline]
    pub fn between(wanted: u32, offered: u32) -> Self {
        match wanted.cmp(&offered) {
            std::cmp::Ordering::Equal => Self::None,
            std::cmp::Ordering::Less => Self::Under(offered - wanted),
            std::cmp::Ordering::Greater => Self::Over(wanted - offered),
        }
    }

    #[inline]
    fn parse(flags: u8, under: u8, over: u8, count: U32) -> Result<Self, Malformed> {
        match (flags & under != 0, flags & over != 0, count.get()) {
            (true, true, _) => Err(Malformed::Residuals),
            (false, false, _) | (_, _, 0) => Ok(Self::None),
            (true, false, count) => Ok(Self::Under(count)),
            (false, true, count) => Ok(Self::Over(count)),
        }
    }

    #[inline]
    fn emit(self, under: u8, over: u8) -> (u8, U32) {
        match self {
            Self::None => (0, U32::ZERO),
            Self::Under(count) => (under, count.into()),
            Self::Over(count) => (over, count.into()),
        }
    }
}

/// How a task management request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskResult(pub u8);

impl TaskResult {
    pub const DONE: Self = Self(0);
    pub const UNSUPPORTED: Self = Self(4);
    pub const FAILED: Self = Self(5);
}

/// The answer to a command or to task management.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResponseIu<'a> {
    pub tag: u64,
    pub credits: i32,
    pub status: Status,
    pub data_out: Residual,
    pub data_in: Residual,
    pub result: Option<TaskResult>,
    pub sense: &'a [u8],
}

impl ResponseIu<'_> {
    /// Success, with one credit.
    #[inline]
    pub fn good(tag: u64) -> Self {
        let data_out = Residual::None;
        let data_in = Residual::None;
        Self { tag, credits: 1, status: Status::GOOD, data_out, data_in, result: None, sense: &[] }
    }

    /// Whether it says GOOD, with no residual and no response code.
    #[inline]
    pub(crate) fn is_plainly_good(&self) -> bool {
        self.status == Status::GOOD
            && self.data_in == Residual::None
            && self.data_out == Residual::None
            && self.result.is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TargetIu<'a> {
    Response(ResponseIu<'a>),
    CreditRequest { tag: u64, credits: i32 },
    Event { tag: u64, credits: i32, lun: Lun, sense: &'a [u8] },
    Logout { reason: u32 },
}

impl<'a> TargetIu<'a> {
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let (header, rest) = split::<Header>(bytes)?;
        let tag = header.tag.get();
        let credits = header.value.get().cast_signed();
        Ok(match header.opcode {
            opcode::RESPONSE => {
                let (body, rest) = split::<ResponseBody>(rest)?;
                let len =
                    |flag, len: U32| if body.flags & flag == 0 { 0 } else { len.get() as usize };
                let (result, rest) = rest
                    .split_at_checked(len(HAS_RESULT, body.result_len))
                    .ok_or(Malformed::Truncated)?;
                Self::Response(ResponseIu {
                    tag,
                    credits,
                    status: Status(body.status),
                    data_out: Residual::parse(body.flags, OUT_UNDER, OUT_OVER, body.out_residual)?,
                    data_in: Residual::parse(body.flags, IN_UNDER, IN_OVER, body.in_residual)?,
                    result: result.get(3).copied().map(TaskResult),
                    sense: clip(rest, len(HAS_SENSE, body.sense_len)),
                })
            }
            opcode::CREDIT_REQUEST => Self::CreditRequest { tag, credits },
            opcode::EVENT_REQUEST => {
                let (body, rest) = split::<EventBody>(rest)?;
                let sense = clip(rest, body.sense_len.get() as usize);
                Self::Event { tag, credits, lun: Lun::from_bytes(body.lun), sense }
            }
            opcode::TARGET_LOGOUT => Self::Logout { reason: header.value.get() },
            other => return Err(Malformed::Opcode(other)),
        })
    }

    /// Writes the IU, and returns its length.
    #[inline(always)]
    pub fn emit(&self, bytes: &mut [u8]) -> usize {
        let mut iu = Writer::new(bytes);
        let header = |opcode, credits: i32, tag| Header::new(opcode, credits.cast_unsigned(), tag);
        match *self {
            Self::Response(response) => {
                let (out_flag, out_residual) = response.data_out.emit(OUT_UNDER, OUT_OVER);
                let (in_flag, in_residual) = response.data_in.emit(IN_UNDER, IN_OVER);
                let result = response.result.map(|result| [0, 0, 0, result.0]);
                let result = result.as_slice().as_flattened();
                let has = |flag, part: &[u8]| if part.is_empty() { 0 } else { flag };
                let body = ResponseBody {
                    reserved: [0; 2],
                    flags: out_flag
                        | in_flag
                        | has(HAS_RESULT, result)
                        | has(HAS_SENSE, response.sense),
                    status: response.status.0,
                    out_residual,
                    in_residual,
                    sense_len: (response.sense.len() as u32).into(),
                    result_len: (result.len() as u32).into(),
                };
                iu.put(&header(opcode::RESPONSE, response.credits, response.tag));
                iu.put(&body).put(result).put(response.sense)
            }
            Self::CreditRequest { tag, credits } => {
                iu.put(&header(opcode::CREDIT_REQUEST, credits, tag))
            }
            Self::Event { tag, credits, lun, sense } => {
                let lun = lun.to_bytes();
                let sense_len = (sense.len() as u32).into();
                iu.put(&header(opcode::EVENT_REQUEST, credits, tag));
                iu.put(&EventBody { lun, sense_len, ..EventBody::default() }).put(sense)
            }
            Self::Logout { reason } => iu.put(&Header::new(opcode::TARGET_LOGOUT, reason, 0)),
        }
        .len
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn emit(iu: TargetIu) -> Vec<u8> {
        let mut bytes = vec![0xee; 128];
        let len = iu.emit(&mut bytes);
        bytes.truncate(len);
        assert_eq!(TargetIu::parse(&bytes), Ok(iu));
        bytes
    }

    #[test]
    fn the_result_comes_before_the_sense() {
        let (result, data_in) = (Some(TaskResult::FAILED), Residual::Under(3));
        let response = ResponseIu { result, data_in, sense: b"xy", ..ResponseIu::good(1) };
        let bytes = emit(TargetIu::Response(response));
        assert_eq!((bytes[0], bytes[18], bytes[27], bytes[31], bytes[35]), (0xc1, 0x23, 3, 2, 4));
        assert_eq!(bytes[36..], [0, 0, 0, 5, b'x', b'y']);
    }

    #[test]
    fn a_target_may_take_credits_back() {
        let bytes = emit(TargetIu::CreditRequest { tag: 1, credits: -2 });
        assert_eq!(bytes[..8], [0x81, 0, 0, 0, 0xff, 0xff, 0xff, 0xfe]);
    }

    #[test]
    fn an_event_carries_its_lun_and_sense() {
        let bytes = emit(TargetIu::Event { tag: 1, credits: 0, lun: Lun(2), sense: b"s" });
        assert_eq!((bytes.len(), bytes[21], bytes[31], bytes[36]), (37, 2, 1, b's'));
    }
}
