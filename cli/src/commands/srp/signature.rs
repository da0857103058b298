//! Telling whether a disk is in use, by the marks that formats leave near its start.
//!
//! Marks at a disk's end, as MD arrays of versions 0.90 and 1.0 have, are not looked for.

/// How much of a disk's start is looked at.
pub const SCAN_LEN: usize = 4 << 20;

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
    (0x800, b"OCFSV2", "an OCFS2 filesystem"),
    (0x1000, b"OCFSV2", "an OCFS2 filesystem"),
    (0x2000, b"OCFSV2", "an OCFS2 filesystem"),
    (0x10_0000, b"\x0d\xd0\x01\xc0", "a VMFS volume"),
    (0x20_0000, b"\x5e\xf1\xab\x2f", "a VMFS filesystem"),
    (0x1018, b"\xc6\x85\x73\xf6", "a bcache device or a bcachefs filesystem"),
    (0x1_0034, b"ReIsEr", "a ReiserFS filesystem"),
    (0x1_0000, b"ReIsEr4", "a Reiser4 filesystem"),
    (0x255c, b"\x54\x19\x01\x00", "a UFS filesystem"),
    (0x1_055c, b"\x19\x01\x54\x19", "a UFS filesystem"),
    (0x400, b"\xf5\xfc\x01\xa5", "a VxFS filesystem"),
    (0x400, b"H+\0\x04", "an HFS+ filesystem"),
    (0x20, b"NXSB", "an APFS container"),
    (0, b"\0\0\0ReFS\0", "a ReFS filesystem"),
    (3, b"-FVE-FS-", "a BitLocker volume"),
    (3, b"NTFS    ", "an NTFS filesystem"),
    (3, b"EXFAT   ", "an exFAT filesystem"),
    (0x36, b"FAT1", "a FAT filesystem"),
    (0x52, b"FAT32", "a FAT filesystem"),
    (0, b"LUKS\xba\xbe", "a LUKS volume"),
    (0x200, b"LABELONE", "an LVM physical volume"),
    (0, b"dmvdo001", "a VDO volume"),
    (0x20, b"ORCLDISK", "an Oracle ASM disk"),
    (0, b"\xfc\x4e\x2b\xa9", "a member of an MD array"),
    (0x1000, b"\xfc\x4e\x2b\xa9", "a member of an MD array"),
    (0x1_ffd8, b"\x11\x7a\x0c\xb1\x7a\xda\x10\x02", "a member of a ZFS pool"),
    (0, b"bluestore block device", "a Ceph OSD"),
    (0xff6, b"SWAPSPACE2", "swap space"),
    (0x3ff6, b"SWAPSPACE2", "swap space"),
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
