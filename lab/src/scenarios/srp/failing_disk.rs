//! Our target on a file whose disk fails beneath it.

use ferrib_lab::{Lab, Signal, assert_contains};

const SECTORS: u32 = 32 << 11;

/// The target maps its file, so a page that cannot be read would raise SIGBUS.
pub fn under_a_mapped_lun(lab: &Lab) {
    let guest = lab.guest("a").boot();
    let load = |table: &str| {
        guest.run(&format!(
            "dmsetup load disk --table '0 {SECTORS} {table}'; dmsetup --noudevsync --nolockfs resume disk"
        ))
    };
    let hash = guest.run(&format!(
        "modprobe -a loop dm-mod ext4; truncate -s 32M /tmp/image
         losetup /dev/loop0 /tmp/image; dmsetup --noudevsync create disk --table '0 {SECTORS} linear /dev/loop0 0'
         mke2fs -q -t ext4 -O ^has_journal /dev/dm-0; mount /dev/dm-0 /media
         head -c 4M /dev/urandom | tee /media/lun | sha256sum; sync"
    ));
    guest.serve("ferrib fabric inner");
    let target = guest.serve("ferrib srp target --device sim:inner --lun /media/lun --allow-any");
    let session = format!("--device sim:inner --target {}", target.ready());
    let read = format!("ferrib srp read {session} - | sha256sum");
    assert_eq!(guest.run(&read), hash);

    // The target has seen those pages in the cache, and so goes on reading them through its mapping.
    load("error");
    guest.run(&format!(
        "python3 -c \"{EVICT}\" {}; echo 1 > /proc/sys/vm/drop_caches",
        target.pid()
    ));
    assert_contains(&guest.fails(&read), "MEDIUM ERROR");
    let write = format!(
        "head -c 4K /dev/zero | ferrib srp write --force --length 4K --offset 1M {session} -"
    );
    assert_contains(&guest.fails(&write), "MEDIUM ERROR");

    load("linear /dev/loop0 0");
    let start = guest.run(&format!("ferrib srp read {session} --length 1M - | sha256sum"));
    assert_eq!(start, guest.run("head -c 1M /media/lun | sha256sum"));
    target.signal(Signal::TERM);
    assert_eq!(target.wait().status, 1);
    assert_contains(&target.stderr(), "an earlier flush lost writes");
}

/// Has the kernel reclaim the pages that a process has mapped of the LUN, by `process_madvise`.
const EVICT: &str = "
import ctypes, os, sys
line = next(line for line in open(f'/proc/{sys.argv[1]}/maps') if line.endswith('/lun\\n'))
start, end = (int(word, 16) for word in line.split()[0].split('-'))
span = (ctypes.c_size_t * 2)(start, end - start)
assert ctypes.CDLL(None).syscall(440, os.pidfd_open(int(sys.argv[1])), span, 1, 21, 0) == end - start
";
