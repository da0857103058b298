//! The driver's instructions beside libmlx5's, each in a guest, on the same model.

use ferrib_lab::{Lab, Scenario};

pub const SCENARIOS: &[Scenario] = &[Scenario::new("speed/instructions", beside_libmlx5)
    .release()
    .alone()
    .benches(&["instructions"])
    .seconds(900)];

/// One function for each driver: ours on the kernel's VFIO, libmlx5 on the kernel's mlx5_ib.
///
/// The benchmark fails if a ratio misses its target. It then runs as a client of `ferrib up`.
fn beside_libmlx5(lab: &Lab) {
    for (name, define) in [("plain", ""), ("extended", "-DEXTENDED")] {
        let options = format!("-O2 -Wl,-z,now {define}");
        lab.compile_for_guests(name, include_str!("instructions.c"), &options);
    }
    let fabric = lab.fabric_without_capture("");
    let guest = lab.guest("a").adapter(&fabric.device("linux")).adapter(&fabric.device("ours"));
    let guest = guest.iommu().kernel("mlx5_core.prof_sel=1").memory(1024).boot();
    let ours = guest.bind_vfio(1);
    guest.run("modprobe -a mlx5_ib ib_uverbs");
    guest.wait_active("mlx5_0");
    let report = guest.run(&format!(
        "FERRIB_DEVICE={ours} MLX5_SINGLE_THREADED=1 bin/instructions-* ./plain ./extended"
    ));
    println!("{report}");
    assert_eq!(report.matches(", ratio ").count(), 8, "four rows, each beside two peers");

    guest.serve(&format!("ferrib up --device {ours}"));
    let held = guest.run(&format!("FERRIB_DEVICE={ours} bin/instructions-*"));
    println!("As a client of `ferrib up`:\n{held}");
    let (owner, client) = (own_counts(&report), own_counts(&held));
    assert_eq!((owner.len(), client.len()), (4, 4));
    assert!(owner.iter().zip(client).all(|(owner, client)| client <= 1.05 * owner));
}

fn own_counts(report: &str) -> Vec<f64> {
    let count = |line: &str| line.split_once(": ")?.1.split_once(" (")?.0.parse().ok();
    report.lines().filter(|line| !line.starts_with(' ')).filter_map(count).collect()
}
