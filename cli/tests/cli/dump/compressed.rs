//! A file in each compression, as two streams of which the second starts in mid-file.

use std::io::Write;

use ruzstd::encoding::{CompressionLevel, compress_to_vec};

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    let skippable = [0x50, 0x2a, 0x4d, 0x18, 1, 0, 0, 0, 7];
    [&skippable[..], &compress_to_vec(bytes, CompressionLevel::Fastest)].concat()
}

fn lz4(bytes: &[u8]) -> Vec<u8> {
    let blocks = lz4_flex::frame::FrameInfo::new().block_size(lz4_flex::frame::BlockSize::Max64KB);
    let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(blocks, Vec::new());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn forms(file: &[u8]) -> [(&'static str, Vec<u8>); 3] {
    let (start, rest) = file.split_at(30);
    let twice = |compress: fn(&[u8]) -> Vec<u8>| [compress(start), compress(rest)].concat();
    [("gzip", twice(gzip)), ("zstd", twice(zstd)), ("lz4", twice(lz4))]
}
