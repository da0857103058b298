//! The packets of a pcapng file.
//!
//! Only what they need is parsed. `pcap-file` refuses a whole capture for one option that it
//! dislikes, such as a comment that is not UTF-8.

use std::ops::ControlFlow;
use std::time::Duration;

use super::file::{FileError, Input, Order, Outcome, Record, Show, too_short};

/// The same in either byte order.
pub const SECTION: usize = 0x0a0d_0d0a;
const INTERFACE: usize = 1;
const OLD_PACKET: usize = 2;
const SIMPLE_PACKET: usize = 3;
const ENHANCED_PACKET: usize = 6;

const BYTE_ORDER_MAGIC: usize = 0x1a2b_3c4d;
/// A block's type, and its length at both ends.
const FRAMING: usize = 12;
const MAX_INTERFACES: usize = 1 << 16;

struct Interface {
    link: u16,
    /// Zero if there is no limit.
    snap_len: usize,
    units_a_second: u128,
    offset_seconds: i64,
}

impl Interface {
    fn parse(order: Order, body: &[u8]) -> Result<Self, FileError> {
        const END: u64 = 0;
        const RESOLUTION: u64 = 9;
        const OFFSET: u64 = 14;
        let (fixed, mut options) = body.split_at_checked(8).ok_or_else(too_short)?;
        let mut interface = Self {
            link: order.number(&fixed[..2]) as u16,
            snap_len: order.word(fixed, 1),
            units_a_second: 1_000_000,
            offset_seconds: 0,
        };
        while let Some((header, rest)) = options.split_at_checked(4) {
            let len = order.number(&header[2..]) as usize;
            match (order.number(&header[..2]), rest.get(..len).unwrap_or_default()) {
                (END, _) => break,
                (RESOLUTION, &[power @ ..0x80]) => {
                    interface.units_a_second = 10_u128.saturating_pow(power.into());
                }
                (RESOLUTION, &[power]) => interface.units_a_second = 1 << (power & 0x7f),
                (OFFSET, value) if len == 8 => {
                    interface.offset_seconds = order.number(value) as i64
                }
                _ => {}
            }
            options = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
        }
        Ok(interface)
    }

    fn time(&self, high: usize, low: usize) -> Duration {
        let units = (high as u128) << 32 | low as u128;
        let nanos = (units * 1_000_000_000 / self.units_a_second) as i128;
        let nanos = nanos + i128::from(self.offset_seconds) * 1_000_000_000;
        Duration::from_nanos(nanos.clamp(0, u64::MAX.into()) as u64)
    }
}

/// Each section has its own byte order and its own interfaces.
struct Section {
    order: Order,
    interfaces: Vec<Interface>,
}

impl Section {
    fn start(magic: &[u8]) -> Result<Self, FileError> {
        let fits = |order: &Order| order.word(magic, 0) == BYTE_ORDER_MAGIC;
        let order = [Order::Little, Order::Big].into_iter().find(fits);
        let order = order.ok_or(FileError::Damaged("a section has no byte order".into()))?;
        Ok(Self { order, interfaces: Vec::new() })
    }

    fn interface(&self, index: usize) -> Result<&Interface, FileError> {
        self.interfaces.get(index).ok_or(FileError::Damaged("a packet has no interface".into()))
    }

    fn simple_packet<'a>(&self, body: &'a [u8]) -> Result<Record<'a>, FileError> {
        let (fixed, data) = body.split_at_checked(4).ok_or_else(too_short)?;
        let &Interface { link, snap_len, .. } = self.interface(0)?;
        let original_len = self.order.word(fixed, 0);
        let len = if snap_len == 0 { original_len } else { original_len.min(snap_len) };
        Ok(Record { time: None, link, bytes: data.get(..len).unwrap_or(data), original_len })
    }

    /// An old packet block has a count of drops in the second half of its interface's number.
    fn packet<'a>(&self, body: &'a [u8], index_len: usize) -> Result<Record<'a>, FileError> {
        let (fixed, data) = body.split_at_checked(20).ok_or_else(too_short)?;
        let interface = self.interface(self.order.number(&fixed[..index_len]) as usize)?;
        let [_, high, low, len, original_len] =
            std::array::from_fn(|at| self.order.word(fixed, at));
        let bytes = data.get(..len).ok_or_else(too_short)?;
        Ok(Record {
            time: Some(interface.time(high, low)),
            link: interface.link,
            bytes,
            original_len,
        })
    }
}

pub fn read<B>(input: &mut Input, show: Show<B>) -> Outcome<B> {
    let mut section = Section { order: Order::Little, interfaces: Vec::new() };
    while !input.has_ended()? {
        let header = input.take(8)?;
        let kind = section.order.word(&header, 0);
        let mut framing = FRAMING;
        if kind == SECTION {
            section = Section::start(&input.take(4)?)?;
            framing += 4;
        }
        // Some writers leave the padding out of the count.
        let total = section.order.word(&header, 1).next_multiple_of(4);
        let len = total.checked_sub(framing).ok_or_else(too_short)?;
        let body = match kind {
            INTERFACE | OLD_PACKET | SIMPLE_PACKET | ENHANCED_PACKET => input.take(len)?,
            _ => input.skip(len).map(|()| Vec::new())?,
        };
        if section.order.word(&input.take(4)?, 0).next_multiple_of(4) != total {
            return Err(FileError::Damaged("the two lengths of a block differ".into()));
        }
        let record = match kind {
            OLD_PACKET => section.packet(&body, 2)?,
            ENHANCED_PACKET => section.packet(&body, 4)?,
            SIMPLE_PACKET => section.simple_packet(&body)?,
            INTERFACE if section.interfaces.len() < MAX_INTERFACES => {
                section.interfaces.push(Interface::parse(section.order, &body)?);
                continue;
            }
            _ => continue,
        };
        let flow = show(record);
        if flow.is_break() {
            return Ok(flow);
        }
    }
    Ok(ControlFlow::Continue(()))
}
