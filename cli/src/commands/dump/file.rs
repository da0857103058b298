//! Reading the records of a pcap or pcapng file.

use std::io::{self, Read};
use std::ops::ControlFlow;
use std::time::Duration;

use pcap_file::pcap::PcapReader;
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption,
};
use pcap_file::pcapng::{Block, PcapNgReader};
use pcap_file::{DataLink, PcapError, TsResolution};

const PCAPNG_MAGIC: [u8; 4] = [0x0a, 0x0d, 0x0d, 0x0a];

/// One captured frame.
pub struct Record<'a> {
    /// Since 1970.
    pub time: Duration,
    pub link: DataLink,
    pub bytes: &'a [u8],
    /// Whether the capture kept only the start of the frame.
    pub snapped: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("it is not a pcap or pcapng file")]
    NotACapture,
    #[error("it ends in the middle of a packet")]
    CutOff,
    #[error("it is damaged ({0})")]
    Damaged(String),
    #[error(transparent)]
    Read(io::Error),
}

impl From<PcapError> for FileError {
    fn from(error: PcapError) -> Self {
        match error {
            PcapError::IoError(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Self::CutOff
            }
            PcapError::IoError(error) => Self::Read(error),
            other => Self::Damaged(other.to_string()),
        }
    }
}

/// Gives each record to `show`, until that breaks off.
pub fn read<B>(
    mut input: impl Read,
    show: impl FnMut(Record<'_>) -> ControlFlow<B>,
) -> Result<ControlFlow<B>, FileError> {
    let mut magic = Vec::new();
    input.by_ref().take(4).read_to_end(&mut magic).map_err(FileError::Read)?;
    let input = magic.chain(input);
    if magic == PCAPNG_MAGIC {
        read_pcapng(PcapNgReader::new(input).map_err(|_| FileError::NotACapture)?, show)
    } else {
        read_pcap(PcapReader::new(input).map_err(|_| FileError::NotACapture)?, show)
    }
}

fn read_pcap<B>(
    mut reader: PcapReader<impl Read>,
    mut show: impl FnMut(Record<'_>) -> ControlFlow<B>,
) -> Result<ControlFlow<B>, FileError> {
    let header = reader.header();
    let nanos_a_unit = if header.ts_resolution == TsResolution::NanoSecond { 1 } else { 1000 };
    // Raw, since the checked reader refuses a frame that was longer than the snap length.
    while let Some(packet) = reader.next_raw_packet().transpose()? {
        let fraction = Duration::from_nanos(u64::from(packet.ts_frac) * nanos_a_unit);
        let time = Duration::from_secs(packet.ts_sec.into()) + fraction;
        let snapped = packet.incl_len < packet.orig_len;
        let flow = show(Record { time, link: header.datalink, bytes: &packet.data, snapped });
        if flow.is_break() {
            return Ok(flow);
        }
    }
    Ok(ControlFlow::Continue(()))
}

fn read_pcapng<B>(
    mut reader: PcapNgReader<impl Read>,
    mut show: impl FnMut(Record<'_>) -> ControlFlow<B>,
) -> Result<ControlFlow<B>, FileError> {
    while let Some(block) = reader.next_block().transpose()? {
        // The reader takes every unit of time for a nanosecond.
        let (interface, units, len, bytes) = match block {
            Block::EnhancedPacket(it) => {
                (it.interface_id, it.timestamp.as_nanos(), it.original_len, it.data.into_owned())
            }
            Block::Packet(it) => {
                (it.interface_id.into(), it.timestamp.into(), it.original_len, it.data.into_owned())
            }
            Block::SimplePacket(it) => (0, 0, it.original_len, it.data.into_owned()),
            _ => continue,
        };
        let interface = reader.interfaces().get(interface as usize);
        let interface = interface.ok_or(FileError::Damaged("a packet has no interface".into()))?;
        let nanos = units * 1_000_000_000 / units_a_second(interface);
        let time = Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX));
        let snapped = bytes.len() < len as usize;
        let flow = show(Record { time, link: interface.linktype, bytes: &bytes, snapped });
        if flow.is_break() {
            return Ok(flow);
        }
    }
    Ok(ControlFlow::Continue(()))
}

fn units_a_second(interface: &InterfaceDescriptionBlock<'_>) -> u128 {
    let resolution = interface.options.iter().find_map(|option| match option {
        InterfaceDescriptionOption::IfTsResol(resolution) => Some(*resolution),
        _ => None,
    });
    match resolution.unwrap_or(6) {
        decimal @ ..0x80 => 10_u128.saturating_pow(decimal.into()),
        binary => 1 << (binary & 0x7f),
    }
}
