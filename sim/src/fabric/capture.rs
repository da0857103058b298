//! Recording packets: in a file, in memory, and for listeners in other processes.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use ferrib_files::CaptureFile;
use ferrib_wire::packet::LinkLayer;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::capture_pipe::{DRAIN_TIMEOUT, Interruptible};
use super::control::{Message, Socket};
use super::error::Cause;
use super::switch::OwnedPacket;

const MAX_RECORDED: usize = 256 << 20;
const MAX_BACKLOG: usize = 32 << 20;
/// What holding a packet costs beside its bytes.
const OVERHEAD: usize = 64;

/// A packet that crossed a fabric, as its receiver got it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Captured {
    time: Duration,
    bytes: Vec<u8>,
}

impl Captured {
    pub(super) fn new(time: Duration, bytes: Vec<u8>) -> Self {
        Self { time, bytes }
    }

    /// When it crossed the switch: since the fabric started, or from a tap, since 1970.
    pub fn time(&self) -> Duration {
        self.time
    }

    /// The whole packet, with its CRCs.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

/// A listener. One that falls behind misses packets and is told so; it never slows the fabric.
struct Listener {
    socket: Socket,
    backlog: VecDeque<(Message, usize)>,
    backlog_bytes: usize,
    skipped: u32,
}

impl Listener {
    fn offer(&mut self, time: Duration, bytes: &[u8]) {
        let cost = bytes.len() + OVERHEAD;
        if self.backlog_bytes + cost > MAX_BACKLOG {
            self.skipped = self.skipped.saturating_add(1);
            return;
        }
        let skipped = std::mem::take(&mut self.skipped);
        self.backlog.push_back((Message::Packet { time, skipped, bytes: bytes.to_vec() }, cost));
        self.backlog_bytes += cost;
    }

    /// Sends what the socket takes. If the listener has gone, the switch will soon hear of it.
    fn flush(&mut self) {
        while let Some((message, cost)) = self.backlog.front() {
            if self.socket.send(message, &[]).is_err() {
                return;
            }
            self.backlog_bytes -= cost;
            self.backlog.pop_front();
        }
    }
}

/// Everyone who wants to see a switch's packets.
pub(super) struct Capture {
    layer: LinkLayer,
    start: (Instant, Duration),
    file: Option<(PathBuf, io::Result<CaptureFile>)>,
    recorded: Option<VecDeque<Captured>>,
    recorded_bytes: usize,
    listeners: Vec<(u64, Listener)>,
}

impl Capture {
    pub fn new(
        layer: LinkLayer,
        path: Option<PathBuf>,
        stop: Option<Arc<OwnedFd>>,
        record: bool,
        now: Instant,
    ) -> Result<Self, Cause> {
        let create = |path: &PathBuf| match stop {
            Some(stop) => CaptureFile::new(Interruptible::create(path, stop)?, layer),
            None => CaptureFile::create(path, layer),
        };
        let mut capture = Self {
            layer,
            start: (now, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()),
            file: path.map(|path| (path.clone(), create(&path))),
            recorded: record.then(VecDeque::new),
            recorded_bytes: 0,
            listeners: Vec::new(),
        };
        capture.finish().map(|()| capture)
    }

    /// Whether it must see every packet.
    pub fn is_active(&self) -> bool {
        matches!(self.file, Some((_, Ok(_))))
            || self.recorded.is_some()
            || !self.listeners.is_empty()
    }

    /// The answer goes at the next flush, by when every packet comes through the switch.
    pub fn add_listener(&mut self, id: u64, socket: Socket) {
        let backlog = [(Message::Done(self.layer), 0)].into();
        self.listeners.push((id, Listener { socket, backlog, backlog_bytes: 0, skipped: 0 }));
    }

    pub fn remove_listener(&mut self, id: u64) {
        self.listeners.retain(|(other, _)| *other != id);
    }

    pub fn see(&mut self, packet: &OwnedPacket, now: Instant) {
        if !self.is_active() {
            return;
        }
        let bytes = packet.to_wire(self.layer);
        let elapsed = now.saturating_duration_since(self.start.0);
        let time = self.start.1 + elapsed;
        self.with_file(|file| file.write(time, &bytes));
        self.listeners.iter_mut().for_each(|(_, listener)| listener.offer(time, &bytes));
        if let Some(recorded) = &mut self.recorded {
            self.recorded_bytes += bytes.len() + OVERHEAD;
            recorded.push_back(Captured::new(elapsed, bytes));
            while let Some(oldest) = recorded.pop_front_if(|_| self.recorded_bytes > MAX_RECORDED) {
                self.recorded_bytes -= oldest.bytes.len() + OVERHEAD;
            }
        }
    }

    fn with_file(&mut self, write: impl FnOnce(&mut CaptureFile) -> io::Result<()>) {
        if let Some((path, file)) = &mut self.file
            && let Ok(Err(error)) = file.as_mut().map(write)
        {
            tracing::error!("the capture has stopped: cannot write {}: {error}", path.display());
            *file = Err(error);
        }
    }

    /// Writes out what it holds, and says whether a listener has yet to take some.
    pub fn flush(&mut self) -> bool {
        self.with_file(CaptureFile::flush);
        self.listeners.iter_mut().for_each(|(_, listener)| listener.flush());
        self.listeners.iter().any(|(_, listener)| !listener.backlog.is_empty())
    }

    pub fn finish(&mut self) -> Result<(), Cause> {
        self.flush();
        match &self.file {
            Some((path, Err(error))) => {
                Err(Cause::Refused(format!("cannot write {}: {error}", path.display())))
            }
            _ => Ok(()),
        }
    }

    pub fn take_recorded(&mut self) -> Vec<Captured> {
        self.recorded_bytes = 0;
        self.recorded.as_mut().map(std::mem::take).unwrap_or_default().into()
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        for (_, listener) in &mut self.listeners {
            listener.backlog.push_back((Message::End { skipped: listener.skipped }, 0));
        }
        let start = Instant::now();
        while self.flush() && start.elapsed() < DRAIN_TIMEOUT {
            self.listeners.retain(|(_, it)| !it.backlog.is_empty() && !it.socket.is_closed());
            let room = self.listeners.iter().map(|(_, it)| PollFd::new(&it.socket, PollFlags::OUT));
            let pause = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
            _ = poll(&mut Vec::from_iter(room), Some(&pause));
        }
    }
}
