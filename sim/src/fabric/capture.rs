//! Recording packets: in a file, in memory, and for listeners in other processes.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use ferrib_wire::packet::LinkLayer;
use pcap_file::pcap::PcapHeader;
use pcap_file::{DataLink, Endianness, TsResolution};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::control::{Message, Socket};
use super::error::Cause;
use super::switch::Parcel;

const MAX_RECORDED: usize = 256 << 20;
const MAX_BACKLOG: usize = 32 << 20;
const LAST_CHANCE: Timespec = Timespec { tv_sec: 3, tv_nsec: 0 };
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

/// A pcap file that Wireshark opens: ERF records for InfiniBand, plain frames for Ethernet.
#[derive(Debug)]
pub struct CaptureFile {
    file: BufWriter<File>,
    layer: LinkLayer,
}

impl CaptureFile {
    /// Creates or empties the file.
    pub fn create(path: &Path, layer: LinkLayer) -> io::Result<Self> {
        let datalink = match layer {
            LinkLayer::InfiniBand => DataLink::ERF,
            LinkLayer::Ethernet => DataLink::ETHERNET,
        };
        let (ts_resolution, endianness) = (TsResolution::NanoSecond, Endianness::Little);
        let header = PcapHeader { datalink, ts_resolution, endianness, ..PcapHeader::default() };
        let mut file = BufWriter::with_capacity(1 << 16, File::create(path)?);
        header.write_to(&mut file).map_err(io::Error::other)?;
        file.flush()?;
        Ok(Self { file, layer })
    }

    /// Adds a packet, CRCs and all, that was seen at `time` since 1970.
    pub fn write(&mut self, time: Duration, packet: &[u8]) -> io::Result<()> {
        let erf = erf_header(time, packet.len());
        let erf = if self.layer == LinkLayer::InfiniBand { &erf[..] } else { &[] };
        let len = (erf.len() + packet.len()) as u32;
        let record = [time.as_secs() as u32, time.subsec_nanos(), len, len].map(u32::to_le_bytes);
        [record.as_flattened(), erf, packet].iter().try_for_each(|part| self.file.write_all(part))
    }

    /// Writes out what has been added.
    pub fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

fn erf_header(time: Duration, len: usize) -> [u8; 16] {
    const INFINIBAND: u8 = 21;
    const VARYING_LENGTH: u8 = 4;
    let fixed_point = ((time.as_nanos() << 32) / 1_000_000_000) as u64;
    let mut header = [0; 16];
    header[..8].copy_from_slice(&fixed_point.to_le_bytes());
    header[8..10].copy_from_slice(&[INFINIBAND, VARYING_LENGTH]);
    header[10..12].copy_from_slice(&((16 + len) as u16).to_be_bytes());
    header[14..].copy_from_slice(&(len as u16).to_be_bytes());
    header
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

impl Drop for Listener {
    /// A fabric that stops gives a listener its last packets, for as long as it keeps reading.
    fn drop(&mut self) {
        loop {
            let before = self.backlog.len();
            let mut room = [PollFd::new(&self.socket, PollFlags::OUT)];
            if before == 0 || poll(&mut room, Some(&LAST_CHANCE)) == Ok(0) {
                break;
            }
            self.flush();
            if self.backlog.len() == before {
                break;
            }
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
        record: bool,
        now: Instant,
    ) -> Result<Self, Cause> {
        let mut capture = Self {
            layer,
            start: (now, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()),
            file: path.map(|path| (path.clone(), CaptureFile::create(&path, layer))),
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
        let gone = self.listeners.extract_if(.., |(other, _)| *other == id);
        gone.for_each(|(_, mut listener)| listener.backlog.clear());
    }

    pub fn see(&mut self, parcel: &Parcel, now: Instant) {
        if !self.is_active() {
            return;
        }
        let bytes = parcel.to_wire(self.layer);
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
