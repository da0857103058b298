"""nfs_acls.py make|show FOLDER: makes files with POSIX ACLs, and prints who may do what."""

import os
import struct
import sys

ACCESS = "system.posix_acl_access"
# The tags and the layout are those of include/uapi/linux/posix_acl.h and posix_acl_xattr.h.
OWNER, USER, GROUP, NAMED_GROUP, MASK, OTHER = 1, 2, 4, 8, 0x10, 0x20
NOBODY = 0xFFFFFFFF
ENTRY = struct.Struct("<HHI")


def encode(entries: list[tuple[int, int, int]]) -> bytes:
    return struct.pack("<I", 2) + b"".join(ENTRY.pack(*entry) for entry in entries)


def acl(users: list[int], group: int, mask: int) -> bytes:
    named = [(USER, 6, user) for user in users]
    rest = [(GROUP, group, NOBODY), (MASK, mask, NOBODY), (OTHER, 0, NOBODY)]
    return encode([(OWNER, 6, NOBODY), *named, *rest])


def make() -> None:
    for name, value in [
        ("inherits-none", None),
        # It fits no inline message.
        ("long", acl(list(range(2000, 2400)), group=4, mask=6)),
        ("masked", acl([], group=4, mask=6)),
        ("shared", acl([1234], group=0, mask=6)),
    ]:
        os.close(os.open(name, os.O_CREAT))
        os.chown(name, 7, 8)
        os.chmod(name, 0o640)
        if value:
            os.setxattr(name, ACCESS, value)
    os.setxattr(".", "system.posix_acl_default", acl([4321], group=4, mask=6))


def rights(name: str) -> list[tuple[int, int, int]]:
    """The effective ones, since NFSv4 has no mask."""
    if ACCESS not in os.listxattr(name):
        mode = os.stat(name).st_mode
        classes = [(OWNER, 6), (GROUP, 3), (OTHER, 0)]
        return [(tag, mode >> shift & 7, NOBODY) for tag, shift in classes]
    entries = list(ENTRY.iter_unpack(os.getxattr(name, ACCESS)[4:]))
    mask = next(bits for tag, bits, _ in entries if tag == MASK)
    limits = {OWNER: 7, USER: mask, GROUP: mask, NAMED_GROUP: mask, OTHER: 7}
    return [(tag, bits & limits[tag], who) for tag, bits, who in entries if tag != MASK]


os.chdir(sys.argv[2])
if sys.argv[1] == "make":
    make()
for file in sorted(os.listdir()):
    print(file, os.stat(file).st_uid, os.stat(file).st_gid, rights(file))
