//! Interoperability tests against Linux in QEMU.

fn main() {}
