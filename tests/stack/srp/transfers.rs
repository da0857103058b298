//! Moving data while all is well.

use std::os::unix::fs::FileExt;

use ferrib::sim::{Fabric, Faults};
use ferrib::srp::scsi::{Inquiry, Lun, SenseKey};
use ferrib::srp::{Error, FileBackend, Initiator, Request, Target};
use ferrib::verbs::Buffer;
use ferrib::verbs::runtime::Runtime;

use super::memory::Memory;
use super::{SIZE, Setup, assert_says, filled, read, serve};
use crate::rig::{Rig, noise};

fn write_and_read_back(rig: &Rig) {
    let Setup { mut initiator, disk, memory, target: _target, .. } = Setup::new(rig);
    let data = noise(300_000, 5);
    initiator.write_at(&disk, 4096, &data).unwrap();
    initiator.flush(&disk).unwrap();
    assert!(memory.state().stable[4096..][..data.len()] == data);
    assert!(read(&mut initiator, &disk, 4096, data.len()) == data);
}

#[test]
fn what_is_written_is_read_back() {
    Rig::every_way(write_and_read_back);
}

#[test]
fn one_seed_gives_the_same_packets_twice() {
    let packets = |seed| {
        let faults = Faults::default().loss(0.01).duplicate(0.01).reorder(0.01);
        let fabric = Fabric::builder().runtime(Runtime::virtual_time(seed)).seed(seed).record(true);
        let rig = Rig::on(fabric.faults(faults));
        write_and_read_back(&rig);
        let packets = rig.testbed.fabric().take_packets();
        packets.iter().map(|packet| (packet.time(), packet.bytes().to_vec())).collect::<Vec<_>>()
    };
    let first = packets(3);
    assert!(first.len() > 150 && first == packets(3));
    assert!(first != packets(4));
}

#[test]
fn any_range_of_bytes_spares_its_neighbours() {
    for block_size in [512, 4096] {
        let (rig, memory, mut expected) = (Rig::new(), Memory::new(32768, 1), noise(32768, 1));
        let target = Target::builder().port(&rig.port("server")).lun(memory.clone()).allow_any();
        let target = target.block_size(block_size).start().unwrap();
        let mut initiator = Initiator::connect(&rig.port("client"), target.address()).unwrap();
        let disk = initiator.open(0).unwrap();
        assert_eq!(disk.block_size(), block_size);
        for (offset, len) in [
            (0, 1),
            (5, 0),
            (511, 2),
            (100, 12000),
            (4096, 100),
            (4000, 4192),
            (32767, 1),
            (32768, 0),
        ] {
            let data = noise(len, offset as u64 + 2);
            initiator.write_at(&disk, offset as u64, &data).unwrap();
            expected[offset..][..len].copy_from_slice(&data);
            assert!(memory.state().cached == expected, "{len} bytes at {offset}");
            assert_eq!(read(&mut initiator, &disk, offset as u64, len), data);
        }
    }
}

#[test]
fn more_requests_than_credits_all_complete_on_several_channels() {
    for channels in [1, 3] {
        let rig = Rig::new();
        let Setup { mut initiator, disk, target: _target, .. } =
            Setup::with(&rig, |it| it.depth(200).channels(channels));
        let (pool, expected) = (initiator.pool(512, 201).unwrap(), noise(SIZE, 1));
        for offset in (0..200).map(|index| index * 512) {
            initiator
                .submit(Request::read(&disk, offset, pool.take().unwrap()).tag(offset))
                .unwrap();
        }
        assert!(
            initiator
                .submit(Request::read(&disk, 0, pool.take().unwrap()))
                .unwrap_err()
                .is_back_pressure()
        );
        // A blocking call goes between them, and swallows no completion.
        assert_eq!(read(&mut initiator, &disk, 7, 9), expected[7..16]);
        let completions: Vec<_> = std::iter::from_fn(|| initiator.wait()).collect();
        assert!(completions.iter().all(|it| it.bytes() == &expected[it.tag() as usize..][..512]));
        assert_eq!(completions.len(), 200);
    }
}

#[test]
fn a_bad_request_changes_nothing_and_returns_its_buffer() {
    let rig = Rig::new();
    let Setup { mut initiator, disk, memory, target, .. } = Setup::new(&rig);
    let foreign =
        Initiator::connect(&rig.port("other"), target.address()).unwrap().open(0).unwrap();
    for (disk, offset, len, complaint) in [
        (&disk, SIZE as u64 - 512, 1024, "past the end"),
        (&disk, u64::MAX - 511, 1024, "past the end"),
        (&disk, 1, 512, "whole blocks"),
        (&disk, 0, 500, "whole blocks"),
        (&foreign, 0, 512, "another initiator"),
    ] {
        let rejected =
            initiator.submit(Request::write(disk, offset, filled(&initiator, len, 1))).unwrap_err();
        assert_says(&rejected, &[complaint]);
        assert_eq!(rejected.into_buffer().unwrap().len(), len);
    }
    assert!(matches!(
        initiator.write_at(&disk, SIZE as u64 - 1, &[1, 2]),
        Err(Error::OutOfRange { .. })
    ));
    assert!(matches!(initiator.open(1), Err(Error::NoSuchDisk { lun: Lun(1), .. })));
    assert_eq!((initiator.pending(), memory.state().writes), (0, 0));
}

#[test]
fn chained_buffers_and_immediate_data_land_in_order() {
    // The last limit leaves no room for a list, so the chain goes as one copy.
    for (immediate, limit, reads) in [(false, 324, 3), (true, 8260, 0), (false, 64, 1)] {
        let rig = Rig::on(Fabric::builder().runtime(Runtime::virtual_time(1)).record(true));
        let (memory, data) = (Memory::new(SIZE, 1), noise(2048, 9));
        let target = serve(&rig.port("server"), memory.clone());
        let address = format!("{},max_it_iu_size={limit}", target.address()).parse().unwrap();
        let builder =
            Initiator::builder().path(&rig.port("client"), &address).immediate_data(immediate);
        let mut initiator = builder.depth(1).connect().unwrap();
        let disk = initiator.open(0).unwrap();
        let chain = |initiator: &Initiator, bytes: &[u8]| {
            let piece = |part: &[u8]| {
                let mut buffer = filled(initiator, part.len(), 0);
                buffer.copy_from_slice(part);
                buffer
            };
            [&bytes[..100], &bytes[100..1500], &bytes[1500..]]
                .map(piece)
                .into_iter()
                .reduce(Buffer::chain)
                .unwrap()
        };
        drop(initiator.execute(Request::write(&disk, 512, chain(&initiator, &data))).unwrap());
        assert_eq!(memory.state().cached[512..2560], data);
        const RDMA_READ_REQUEST: u8 = 0x0c;
        let packets = rig.testbed.fabric().take_packets();
        assert_eq!(
            packets.iter().filter(|packet| packet.bytes()[8] == RDMA_READ_REQUEST).count(),
            reads
        );

        let back =
            initiator.execute(Request::read(&disk, 512, chain(&initiator, &[0; 2048]))).unwrap();
        let pieces: Vec<_> =
            back.into_buffer().unwrap().pieces().map(|piece| piece.to_vec()).collect();
        assert_eq!((pieces.len(), pieces.concat()), (3, data));
    }
}

#[test]
fn raw_commands_return_their_length_or_their_sense() {
    let rig = Rig::new();
    let Setup { mut initiator, target: _target, .. } = Setup::new(&rig);
    let inquiry = initiator
        .execute(Request::raw_in(0, &[0x12, 0, 0, 0, 200, 0], filled(&initiator, 200, 9)))
        .unwrap();
    assert_eq!(
        (inquiry.transferred(), Inquiry::parse(inquiry.bytes()).unwrap().vendor()),
        (96, "ferrib".into())
    );
    for (lun, cdb, code) in
        [(0, [0x04, 0, 0, 0, 0, 0], 0x20), (0, [0x08, 0x1f, 0, 0, 1, 0], 0x21), (9, [0; 6], 0x25)]
    {
        let sense = initiator.execute(Request::raw(lun, &cdb)).unwrap_err().sense().unwrap();
        assert_eq!((sense.key(), sense.code()), (SenseKey::ILLEGAL_REQUEST, (code, 0)));
    }
}

#[test]
fn unmap_frees_only_whole_blocks() {
    let rig = Rig::new();
    let Setup { mut initiator, disk, memory, target: _target, .. } = Setup::new(&rig);
    initiator.unmap(&disk, 100, 5000).unwrap();
    assert_eq!(memory.state().discarded, [(512, 4096)]);
}

#[test]
fn many_luns_are_told_apart() {
    let rig = Rig::new();
    let builder = Target::builder().port(&rig.port("server")).allow_any();
    let target =
        (1..=5).fold(builder, |it, n| it.lun(Memory::new(512 * n, n as u64))).start().unwrap();
    let mut initiator = Initiator::connect(&rig.port("client"), target.address()).unwrap();
    assert_eq!(initiator.luns().unwrap(), [0, 1, 2, 3, 4].map(Lun));
    for n in 1..=5 {
        let disk = initiator.open(n - 1).unwrap();
        assert_eq!(disk.identifier().unwrap().to_string(), format!("naa.300000000000000{n}"));
        assert_eq!(
            read(&mut initiator, &disk, 0, disk.size() as usize),
            noise(512 * n as usize, n)
        );
    }
}

#[test]
fn a_sparse_five_tebibyte_disk_is_right_at_its_ends_and_around_two() {
    const TIB: u64 = 1 << 40;
    let (rig, image) = (Rig::new(), tempfile::NamedTempFile::new().unwrap());
    image.as_file().set_len(5 * TIB).unwrap();
    let target = serve(&rig.port("server"), FileBackend::open(&image).unwrap().mapped());
    let mut initiator = Initiator::connect(&rig.port("client"), target.address()).unwrap();
    let disk = initiator.open(0).unwrap();
    assert_eq!(disk.size(), 5 * TIB);
    let places =
        [0, 2 * TIB - 12288, 2 * TIB - 2048, 2 * TIB + 4096, 4 * TIB + 8192, 5 * TIB - 4096];
    places.iter().for_each(|&at| initiator.write_at(&disk, at, &noise(4096, at)).unwrap());
    for at in places {
        let mut stored = vec![0; 4096];
        image.as_file().read_exact_at(&mut stored, at).unwrap();
        assert!(
            stored == noise(4096, at) && read(&mut initiator, &disk, at, 4096) == stored,
            "at {at}"
        );
    }
    initiator.unmap(&disk, 2 * TIB - (2 << 30), 3 << 30).unwrap();
    assert_eq!(read(&mut initiator, &disk, 2 * TIB - 2048, 4096), [0; 4096]);
}
