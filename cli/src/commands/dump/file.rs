//! Reading the records of a capture file: which format it has, and the formats without blocks.

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::ops::ControlFlow;
use std::time::Duration;

use super::link::{self, erf};
use super::{compression, pcapng};

/// Far more than any link carries. A greater length is damage, and not a file that is cut off.
pub const MAX_RECORD: usize = 1 << 20;

/// Room for a few of the longest packets, by which a pcap file's dialect is told.
pub const LOOKAHEAD: usize = 256 << 10;

/// One captured frame.
pub struct Record<'a> {
    /// Since 1970, if the file says.
    pub time: Option<Duration>,
    /// Its link type, as pcap numbers them.
    pub link: u16,
    pub bytes: &'a [u8],
    /// How long it was before the capture cut it.
    pub original_len: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("it is not a pcap or pcapng file. If Wireshark opens it, convert it with `editcap`")]
    NotACapture,
    #[error("it is empty, so it is not a pcap or pcapng file")]
    Empty,
    #[error("it must be unpacked first, as by `{0} FILE | ferrib dump -`")]
    Packed(&'static str),
    #[error("it ends in the middle of a packet")]
    CutOff,
    #[error("it is damaged ({0})")]
    Damaged(String),
    #[error(transparent)]
    Read(io::Error),
}

impl From<io::Error> for FileError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            _ if error.raw_os_error().is_some() => Self::Read(error),
            io::ErrorKind::UnexpectedEof => Self::CutOff,
            // From a decompressor.
            _ => Self::Damaged(error.to_string()),
        }
    }
}

/// The byte order of a file's numbers.
#[derive(Clone, Copy)]
pub enum Order {
    Little,
    Big,
}

impl Order {
    /// The number that all of `bytes`, which are at most eight, make.
    pub fn number(self, bytes: &[u8]) -> u64 {
        let append = |number: u64, byte: &u8| number << 8 | u64::from(*byte);
        match self {
            Self::Little => bytes.iter().rev().fold(0, append),
            Self::Big => bytes.iter().fold(0, append),
        }
    }

    /// The number in the 32-bit word at `index`.
    pub fn word(self, bytes: &[u8], index: usize) -> usize {
        self.number(&bytes[4 * index..][..4]) as usize
    }
}

/// A file after decompression.
pub struct Input<'a>(Box<dyn BufRead + 'a>);

impl Input<'_> {
    pub fn has_ended(&mut self) -> Result<bool, FileError> {
        Ok(self.0.fill_buf()?.is_empty())
    }

    pub fn take(&mut self, len: usize) -> Result<Vec<u8>, FileError> {
        if len > MAX_RECORD {
            return Err(FileError::Damaged(format!("a record claims to have {len} bytes")));
        }
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    pub fn skip(&mut self, len: usize) -> Result<(), FileError> {
        let skipped = io::copy(&mut self.0.by_ref().take(len as u64), &mut io::sink())?;
        if skipped == len as u64 { Ok(()) } else { Err(FileError::CutOff) }
    }
}

/// Up to `len` bytes from the start of `input`, and all of it again.
pub fn peek<R: Read>(mut input: R, len: u64) -> Result<(Vec<u8>, impl Read + use<R>), FileError> {
    let mut start = Vec::new();
    input.by_ref().take(len).read_to_end(&mut start)?;
    Ok((start.clone(), Cursor::new(start).chain(input)))
}

/// Takes a record, and may break off.
pub type Show<'a, B> = &'a mut dyn FnMut(Record<'_>) -> ControlFlow<B>;
pub type Outcome<B> = Result<ControlFlow<B>, FileError>;

/// Gives each record to `show`, until that breaks off.
pub fn read<B>(input: impl Read, mut show: impl FnMut(Record<'_>) -> ControlFlow<B>) -> Outcome<B> {
    let (start, input) = peek(compression::decompress(input)?, erf::HEADER as u64)?;
    let input = &mut Input(Box::new(BufReader::with_capacity(LOOKAHEAD, input)));
    let magic = start.get(..4).unwrap_or_default();
    let pcap = |order: Order| Some((order, PcapKind::of(order.number(magic))?));
    if let Some((order, kind)) = pcap(Order::Little).or(pcap(Order::Big)) {
        read_pcap(input, order, kind, &mut show)
    } else if Order::Big.number(magic) == pcapng::SECTION as u64 {
        pcapng::read(input, &mut show)
    } else if start.starts_with(b"snoop\0\0\0") {
        read_snoop(input, &mut show)
    } else if erf::could_start_file(&start) {
        read_erf(input, &mut show)
    } else {
        Err(if start.is_empty() { FileError::Empty } else { FileError::NotACapture })
    }
}

struct PcapKind {
    nanos_a_unit: u64,
    /// The usual length of a record's header, and those of dialects with the same magic number.
    record_header: usize,
    dialects: &'static [usize],
}

impl PcapKind {
    fn of(magic: u64) -> Option<Self> {
        let (nanos_a_unit, record_header, dialects): (_, _, &[_]) = match magic {
            // The dialects are Nokia's and Red Hat 6.1's.
            0xa1b2_c3d4 => (1000, 16, &[20, 24]),
            0xa1b2_3c4d => (1, 16, &[]),
            // Wireshark's "modified" pcap, which adds an interface's index to each record.
            // The dialect is SuSE 6.3's.
            0xa1b2_cd34 => (1000, 24, &[28]),
            _ => return None,
        };
        Some(Self { nanos_a_unit, record_header, dialects })
    }

    /// The length of a record's header, judged by the first `records`. In doubt it is the usual one.
    fn guess_header(&self, order: Order, records: &[u8]) -> usize {
        let fits = |&header: &usize| count_records(order, records, header);
        let dialect = self.dialects.iter().find(|header| fits(header).is_some_and(|it| it > 1));
        *dialect.filter(|_| fits(&self.record_header).is_none()).unwrap_or(&self.record_header)
    }
}

/// How many pcap records start in `bytes` if each has such a `header`, unless one makes no sense.
fn count_records(order: Order, mut bytes: &[u8], header: usize) -> Option<usize> {
    let mut count = 0;
    while bytes.len() >= header {
        let [_, micros, len, original_len] = std::array::from_fn(|at| order.word(bytes, at));
        if micros >= 1_000_000 || len == 0 || !(len..=MAX_RECORD).contains(&original_len) {
            return None;
        }
        bytes = bytes.get(header + len..).unwrap_or_default();
        count += 1;
    }
    Some(count)
}

fn time(seconds: usize, nanos: u64) -> Option<Duration> {
    Some(Duration::from_secs(seconds as u64) + Duration::from_nanos(nanos))
}

fn read_pcap<B>(input: &mut Input, order: Order, kind: PcapKind, show: Show<B>) -> Outcome<B> {
    // The upper half says whether frames end in their FCS.
    let link = order.word(&input.take(24)?, 5) as u16;
    // Only what has come is looked at, so that a pipe's first packet does not wait for its second.
    let record_header = kind.guess_header(order, input.0.fill_buf()?);
    while !input.has_ended()? {
        let header = input.take(record_header)?;
        let [seconds, units, len, original_len] = std::array::from_fn(|at| order.word(&header, at));
        let time = time(seconds, units as u64 * kind.nanos_a_unit);
        let flow = show(Record { time, link, bytes: &input.take(len)?, original_len });
        if flow.is_break() {
            return Ok(flow);
        }
    }
    Ok(ControlFlow::Continue(()))
}

/// RFC 1761.
fn read_snoop<B>(input: &mut Input, show: Show<B>) -> Outcome<B> {
    const ETHERNET: usize = 4;
    const RECORD_HEADER: usize = 24;
    if Order::Big.word(&input.take(16)?, 3) != ETHERNET {
        return Err(FileError::NotACapture);
    }
    while !input.has_ended()? {
        let header = input.take(RECORD_HEADER)?;
        let [original_len, len, stored_len, _drops, seconds, micros] =
            std::array::from_fn(|at| Order::Big.word(&header, at));
        let body = input.take(stored_len.saturating_sub(RECORD_HEADER))?;
        let bytes = body.get(..len).ok_or_else(too_short)?;
        let time = time(seconds, micros as u64 * 1000);
        let flow = show(Record { time, link: link::ETHERNET, bytes, original_len });
        if flow.is_break() {
            return Ok(flow);
        }
    }
    Ok(ControlFlow::Continue(()))
}

/// Endace's records with no file around them, as its InfiniBand capture cards write.
fn read_erf<B>(input: &mut Input, show: Show<B>) -> Outcome<B> {
    while !input.has_ended()? {
        let mut bytes = input.take(erf::HEADER)?;
        let len = erf::record_len(&bytes).checked_sub(erf::HEADER).ok_or_else(too_short)?;
        bytes.extend(input.take(len)?);
        if erf::kind(&bytes) == erf::PADDING {
            continue;
        }
        let [fraction, seconds] = [0, 1].map(|at| Order::Little.word(&bytes, at));
        let time = time(seconds, (fraction as u64 * 1_000_000_000) >> 32);
        let flow = show(Record { time, link: link::ERF, bytes: &bytes, original_len: bytes.len() });
        if flow.is_break() {
            return Ok(flow);
        }
    }
    Ok(ControlFlow::Continue(()))
}

pub fn too_short() -> FileError {
    FileError::Damaged("a record is too short for what it holds".into())
}
