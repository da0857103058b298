//! The driver's instructions beside libmlx5's, each in a guest, on the same model.

use ferrib_lab::{Lab, Scenario, assert_contains};

pub const SCENARIOS: &[Scenario] = &[Scenario::new("speed/instructions", beside_libmlx5)
    .release()
    .benches(&["instructions"])
    .seconds(900)];

/// One function for each driver: ours on the kernel's VFIO, libmlx5 on the kernel's mlx5_ib.
fn beside_libmlx5(lab: &Lab) {
    std::fs::write("peer.c", include_str!("instructions.c")).expect("writing the program");
    for (name, define) in [("post-send", ""), ("wr-api", "-DWR_API")] {
        lab.host.run(&format!(
            r#"gcc -O2 -Wall -Werror {define} --sysroot "$LAB_ROOT" -B "$LAB_ROOT/usr/lib/x86_64-linux-gnu" \
               peer.c -o {name} -libverbs -Wl,-z,now,--allow-shlib-undefined"#
        ));
    }
    let fabric = lab.fabric_without_capture("");
    let guest = lab.guest("a").adapter(&fabric.device("linux")).adapter(&fabric.device("ours"));
    let guest = guest.iommu().kernel("mlx5_core.prof_sel=1").memory(1024).boot();
    let ours = guest.bind_vfio(1);
    guest.run("modprobe -a mlx5_ib ib_uverbs");
    guest.wait_active("mlx5_0");
    let report = guest.run(&format!(
        "FERRIB_DEVICE={ours} MLX5_SINGLE_THREADED=1 bin/instructions-* ./post-send ./wr-api"
    ));
    assert_contains(&report, "ratio");
    println!("{report}");
}
