//! Undoing the compressions that Wireshark reads: gzip, Zstandard and LZ4.

use std::io::{self, BufRead, BufReader, Read};

use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use super::file::{FileError, LOOKAHEAD, peek};

/// The bytes that `input` stands for. If it is cut off, reading ends in `UnexpectedEof`.
pub fn decompress<'a>(input: impl Read + 'a) -> Result<Box<dyn Read + 'a>, FileError> {
    let (magic, input) = peek(input, 4)?;
    let input = BufReader::with_capacity(LOOKAHEAD, input);
    Ok(match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        // The second starts a frame that is to be skipped, as the files of pzstd do.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            Box::new(Zstandard { decoder: FrameDecoder::new(), input, cut_off: false })
        }
        [0x04, 0x22, 0x4d, 0x18] => Box::new(Lz4(lz4_flex::frame::FrameDecoder::new(input))),
        [0xfd, b'7', b'z', b'X'] => return Err(FileError::Packed("xzcat")),
        [b'B', b'Z', b'h', _] => return Err(FileError::Packed("bzcat")),
        [b'P', b'K', 3, 4] => return Err(FileError::Packed("unzip -p")),
        _ => Box::new(input),
    })
}

/// Any number of frames. The decoder by itself stops after one.
struct Zstandard<R> {
    decoder: FrameDecoder,
    input: R,
    cut_off: bool,
}

impl<R: BufRead> Zstandard<R> {
    fn advance(&mut self) -> io::Result<()> {
        let step = match self.decoder.is_finished() {
            true => self.decoder.reset(&mut self.input),
            false => {
                let one = BlockDecodingStrategy::UptoBlocks(1);
                self.decoder.decode_blocks(&mut self.input, one).map(drop)
            }
        };
        match step {
            Ok(()) => Ok(()),
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => {
                io::copy(&mut self.input.by_ref().take(length.into()), &mut io::sink()).map(drop)
            }
            Err(_) if self.input.fill_buf()?.is_empty() => {
                self.cut_off = true;
                // The decoder holds back megabytes until a frame ends, so end it: an empty last
                // block, and room for a checksum.
                _ = self
                    .decoder
                    .decode_blocks(&[1, 0, 0, 0, 0, 0, 0][..], BlockDecodingStrategy::All);
                Ok(())
            }
            Err(error) => Err(io::Error::new(io::ErrorKind::InvalidData, error)),
        }
    }
}

impl<R: BufRead> Read for Zstandard<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.decoder.can_collect() == 0 {
            if self.cut_off {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            if self.decoder.is_finished() {
                let stored = self.decoder.get_checksum_from_data();
                if stored.is_some() && stored != self.decoder.get_calculated_checksum() {
                    return Err(io::Error::new(io::ErrorKind::InvalidData, "a checksum is wrong"));
                }
                if self.input.fill_buf()?.is_empty() {
                    return Ok(0);
                }
            }
            self.advance()?;
        }
        self.decoder.read(buffer)
    }
}

/// Any number of frames. The decoder by itself reports an end after each.
struct Lz4<R: Read>(lz4_flex::frame::FrameDecoder<R>);

impl<R: BufRead> Read for Lz4<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let len = self.0.read(buffer)?;
            if len > 0 || buffer.is_empty() || self.0.get_mut().fill_buf()?.is_empty() {
                return Ok(len);
            }
        }
    }
}
