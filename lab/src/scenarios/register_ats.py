"""register_ats.py IPV4: registers it for Linux's first port under P_Key 0, as early stacks did."""

import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

ENABLE_PKEY, REGISTER_AGENT = 0x1B03, 0xC01C1B01
SA_CLASS, SA_VERSION, SET, SERVICE_RECORD = 3, 2, 2, 0x31
# The service ID, GID, P_Key, lease, name and 16 bytes of data.
COMPONENTS = 0x7FFFD7

port = Path("/sys/class/infiniband/mlx5_0/ports/1")
gid = socket.inet_pton(socket.AF_INET6, (port / "gids/0").read_text().strip())
manager = int((port / "sm_lid").read_text(), 16)
name = b"DAPL Address Translation Service"
address = socket.inet_aton(sys.argv[1])
record = struct.pack(">Q16sH2xI16x64s12x4s", 0x10000CE100415453, gid, 0, 0xFFFFFFFF, name, address)
fields = (1, SA_CLASS, SA_VERSION, SET, 1, SERVICE_RECORD, COMPONENTS, record)
mad = struct.pack(">4B4xQH30xQ200s", *fields)

umad = os.open("/dev/infiniband/umad0", os.O_RDWR)
fcntl.ioctl(umad, ENABLE_PKEY)
agent = fcntl.ioctl(umad, REGISTER_AGENT, struct.pack("20x3B5x", 1, SA_CLASS, SA_VERSION))[:4]
header = agent + struct.pack("4x2I4x", 10_000, 3) + struct.pack(">2IH34x", 1, 0x80010000, manager)
os.write(umad, header + mad)
reply = os.read(umad, 1024)
assert reply[4:8] == bytes(4), "the SA did not answer"
assert reply[len(header):][4:6] == bytes(2), "the SA refused the record"
