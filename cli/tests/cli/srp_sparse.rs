//! `srp read` and `srp write` on a thin disk.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use crate::rig::Rig;

const SIZE: u64 = 64 << 20;

#[test]
fn a_copy_leaves_holes_at_the_target_and_reads_none() {
    for (block_size, offset) in [(512, 0), (4096, 1000)] {
        let rig = Rig::new();
        let _fabric = rig.serve("fabric f");
        let mut expected = vec![9; SIZE as usize];
        fs::write(rig.path("disk"), &expected).unwrap();
        let image = File::create(rig.path("image")).unwrap();
        image.set_len(SIZE - 3000).unwrap();
        // Zeros that take space are as good as a hole.
        image.write_all_at(&vec![0; 6 << 20], 20 << 20).unwrap();
        [5 << 20, 22 << 20].iter().for_each(|&at| image.write_all_at(&[1; 5000], at).unwrap());
        let image = fs::read(rig.path("image")).unwrap();
        expected[offset..][..image.len()].copy_from_slice(&image);

        let options = format!("--lun disk --allow-any --block-size {block_size} --control control");
        let mut target = rig.serve(&format!("srp target --device sim:f/t {options}"));
        let session = format!("--device sim:f/i --target {}", target.ready());
        rig.run(&format!("srp write {session} --force --offset {offset} image"));
        rig.run(&format!("srp read {session} --offset {offset} copy"));
        let counted = &rig.json("srp status --control control")["luns"][0];
        let moved = ["read", "write"].map(|kind| counted[kind]["bytes"].as_u64().unwrap());
        assert!(moved.iter().all(|bytes| (10_000..1 << 20).contains(bytes)), "{moved:?}");
        assert!(fs::metadata(rig.path("disk")).unwrap().blocks() * 512 < 1 << 20);
        assert!(fs::read(rig.path("disk")).unwrap() == expected);
        assert!(fs::read(rig.path("copy")).unwrap() == expected[offset..]);
        let hole = rig.run(&format!("srp read {session} --offset 8MiB --length 9 -"));
        assert_eq!(hole, "\0".repeat(9));
        target.stop();
    }
}
