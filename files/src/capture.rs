//! Writing packets to a pcap file.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::Duration;

use ferrib_wire::packet::LinkLayer;
use pcap_file::pcap::PcapHeader;
use pcap_file::{DataLink, Endianness, TsResolution};

/// A pcap file that Wireshark opens: ERF records for InfiniBand, plain frames for Ethernet.
pub struct CaptureFile {
    file: BufWriter<Box<dyn Write + Send>>,
    layer: LinkLayer,
}

impl CaptureFile {
    /// Creates or empties the file.
    pub fn create(path: &Path, layer: LinkLayer) -> io::Result<Self> {
        Self::new(File::create(path)?, layer)
    }

    /// Starts a capture on `output`.
    pub fn new(output: impl Write + Send + 'static, layer: LinkLayer) -> io::Result<Self> {
        let datalink = match layer {
            LinkLayer::InfiniBand => DataLink::ERF,
            LinkLayer::Ethernet => DataLink::ETHERNET,
        };
        let (ts_resolution, endianness) = (TsResolution::NanoSecond, Endianness::Little);
        let header = PcapHeader { datalink, ts_resolution, endianness, ..PcapHeader::default() };
        let mut file = BufWriter::with_capacity(1 << 16, Box::new(output) as Box<dyn Write + Send>);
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
