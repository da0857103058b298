//! A queue of whole Ethernet frames, for what RoCE leaves to the host: ARP, ICMP and ICMPv6.

mod objects;
mod steering;

use std::sync::Arc;

use objects::Objects;

use super::layout::segments::WQEBB;
use super::port::GroupMacs;
use super::queue::{CompletionRing, ReceiveRing, SendRing};
use super::{Adapter, Cq, Key, Pd};
use crate::attributes::Access;
use crate::dma::DmaMemory;
use crate::error::{at_most, during};
use crate::provider::{self, Cq as _, KeyConfig, Outcome, Sge};
use crate::{Result, WorkError};

const RECEIVES: u32 = 64;
const SENDS: u32 = 32;
/// More than any port lets through, since a frame that does not fit would stop the queue.
const FRAME_ROOM: usize = 16 << 10;
/// The adapter does not pad a frame, and refuses short ones.
const SHORTEST_FRAME: usize = 60;
/// What fits in a WQE of two WQEBBs beside a data segment. It covers any headers that the
/// adapter wants there.
const INLINE_LEN: usize = 82;
/// Every frame makes a WQE of this size, from the shortest up.
const WQEBBS_PER_SEND: u32 = 2;

pub struct RawQueue {
    completions: CompletionRing,
    receives: ReceiveRing,
    sends: SendRing,
    /// Counts of frames, which wrap.
    received: u32,
    posted: u32,
    sent: u32,
    /// The buffers of the receives, and then those of the sends.
    frames: Arc<DmaMemory>,
    _objects: Objects,
    _groups: GroupMacs,
    key: Key,
    cq: Arc<Cq>,
}

impl RawQueue {
    pub fn new(adapter: &Arc<Adapter>, port: u8, groups: &[[u8; 6]]) -> Result<Self> {
        during("creating the queue for ARP and neighbour discovery", || {
            let groups = GroupMacs::new(adapter, port, groups)?;
            let pd = Pd::new(adapter)?;
            let cq = Cq::new(adapter, RECEIVES + SENDS, None)?;
            let frames =
                Arc::new(adapter.dma().alloc((RECEIVES + SENDS) as usize * FRAME_ROOM, WQEBB)?);
            let key = Key::new(&pd, KeyConfig::whole(frames.clone(), Access::LOCAL_WRITE))?;
            let objects = Objects::new(&pd, &cq)?;
            // SAFETY: the queues are new, and this value is their one user and keeps their memory.
            let (completions, receives, sends) = unsafe {
                (
                    cq.ring(),
                    ReceiveRing::new(objects.receive_geometry(adapter)),
                    SendRing::new(objects.send_geometry(adapter), adapter.registers()),
                )
            };
            let mut queue = Self {
                completions,
                receives,
                sends,
                received: 0,
                posted: 0,
                sent: 0,
                frames,
                _objects: objects,
                _groups: groups,
                key,
                cq,
            };
            (0..RECEIVES).for_each(|slot| queue.post_receive(slot));
            Ok(queue)
        })
    }

    /// Copies the start of the oldest receive, and posts its buffer again.
    fn take_frame(&mut self, len: usize) -> Vec<u8> {
        let slot = self.received % RECEIVES;
        let mut frame = vec![0; len];
        self.frames.read(slot as usize * FRAME_ROOM, &mut frame);
        self.received = self.received.wrapping_add(1);
        self.post_receive(slot);
        frame
    }

    fn post_receive(&mut self, slot: u32) {
        // SAFETY: each slot has one WQE, which has completed or never been posted, and the slot is
        // not read again until the new one completes.
        unsafe { self.receives.write(std::iter::once(self.sge(slot, FRAME_ROOM).into())) };
        self.receives.publish();
    }

    fn sge(&self, slot: u32, len: usize) -> Sge {
        let address = self.frames.iova() + slot as usize * FRAME_ROOM;
        Sge { address: address.0, len: len as u32, key: self.key.value }
    }
}

impl provider::RawQueue for RawQueue {
    fn cq_number(&self) -> u32 {
        self.cq.number
    }

    fn arm(&mut self, events: u8) {
        self.completions.arm(events, false);
    }

    fn receive(&mut self) -> Result<Option<Vec<u8>>> {
        while let Some(entry) = self.completions.peek() {
            self.completions.consume();
            // Only its kind tells the queue of an entry: that of a receive has no queue number.
            let len = entry.bytes() as usize;
            match entry.outcome() {
                Outcome::Sent if self.sent != self.posted => self.sent = self.sent.wrapping_add(1),
                Outcome::Received if len <= FRAME_ROOM => return Ok(Some(self.take_frame(len))),
                Outcome::ReceiveFailed if !stops_queue(entry.error()) => drop(self.take_frame(0)),
                Outcome::SendFailed | Outcome::ReceiveFailed => {
                    return Err(self
                        .cq
                        .adapter()
                        .fail(format_args!("its raw queue stopped: {}", entry.error())));
                }
                _ => {
                    return Err(self
                        .cq
                        .adapter()
                        .fail("its raw queue has a completion that makes no sense"));
                }
            }
        }
        Ok(None)
    }

    fn can_send(&self) -> bool {
        self.posted.wrapping_sub(self.sent) < SENDS
    }

    fn send(&mut self, mut frame: Vec<u8>) -> Result<()> {
        at_most("the length of a frame", frame.len() as u64, FRAME_ROOM as u64)?;
        at_most("the number of frames in flight", self.posted.wrapping_sub(self.sent) + 1, SENDS)?;
        frame.resize(frame.len().max(SHORTEST_FRAME), 0);
        let (head, tail) = frame.split_at(frame.len().min(INLINE_LEN));
        let slot = RECEIVES + self.posted % SENDS;
        self.frames.write(slot as usize * FRAME_ROOM, tail);
        let rest = (!tail.is_empty()).then(|| self.sge(slot, tail.len()));
        // SAFETY: sends complete in order and fewer than `SENDS` are outstanding, so the ring has
        // room and the slot is unused. It is not written again until this one has completed.
        unsafe { self.sends.write_frame(head, rest) };
        self.sends.ring_doorbell();
        self.posted = self.posted.wrapping_add(1);
        Ok(())
    }
}

/// Any other error of a receive costs one frame, as in Linux's `cqe_syndrome_needs_recover`.
fn stops_queue(error: WorkError) -> bool {
    matches!(error, WorkError::LocalOperation | WorkError::LocalProtection | WorkError::Flushed)
}
