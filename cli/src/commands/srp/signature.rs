//! Telling whether a disk is in use, by the marks that formats leave near its start.

/// How much of a disk's start is looked at.
pub const REACH: usize = 256 << 10;

/// Each mark's offset, its bytes, and what it stands for. The least specific come last.
const SIGNATURES: &[(usize, &[u8], &str)] = &[
    (0x438, b"\x53\xef", "an ext2, ext3 or ext4 filesystem"),
    (0, b"XFSB", "an XFS filesystem"),
    (0x1_0040, b"_BHRfS_M", "a Btrfs filesystem"),
    (0x400, b"\x10\x20\xf5\xf2", "an F2FS filesystem"),
    (0x400, b"\xe2\xe1\xf5\xe0", "an EROFS filesystem"),
    (0, b"hsqs", "a SquashFS filesystem"),
    (0x8001, b"CD001", "an ISO 9660 filesystem"),
    (0x8001, b"BEA01", "a UDF filesystem"),
    (0x8000, b"JFS1", "a JFS filesystem"),
    (0x1_0000, b"\x01\x16\x19\x70", "a GFS2 filesystem"),
    (0x400, b"OCFSV2", "an OCFS2 filesystem"),
    (0x2000, b"OCFSV2", "an OCFS2 filesystem"),
    (3, b"NTFS    ", "an NTFS filesystem"),
    (3, b"EXFAT   ", "an exFAT filesystem"),
    (0x36, b"FAT1", "a FAT filesystem"),
    (0x52, b"FAT32", "a FAT filesystem"),
    (0, b"LUKS\xba\xbe", "a LUKS volume"),
    (0x200, b"LABELONE", "an LVM physical volume"),
    (0, b"\xfc\x4e\x2b\xa9", "a member of an MD array"),
    (0x1000, b"\xfc\x4e\x2b\xa9", "a member of an MD array"),
    (0x1_ffd8, b"\x11\x7a\x0c\xb1\x7a\xda\x10\x02", "a member of a ZFS pool"),
    (0, b"bluestore block device", "a Ceph OSD"),
    (0xff6, b"SWAPSPACE2", "swap space"),
    (0xfff6, b"SWAPSPACE2", "swap space"),
    (0x200, b"EFI PART", "a GPT partition table"),
    (0x1000, b"EFI PART", "a GPT partition table"),
    (0x1fe, b"\x55\xaa", "an MBR partition table"),
];

/// What a disk that starts with `start` holds, if that is known.
pub fn identify(start: &[u8]) -> Option<&'static str> {
    let has =
        |offset: usize, mark: &[u8]| start.get(offset..).is_some_and(|rest| rest.starts_with(mark));
    SIGNATURES.iter().find(|(offset, mark, _)| has(*offset, mark)).map(|(.., name)| *name)
}
