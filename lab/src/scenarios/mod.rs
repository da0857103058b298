//! The scenarios, one file a topic.

use ferrib_lab::Scenario;

mod arm64;
mod binding;
mod fabric;
mod harness;
mod instructions;
mod ipoib;
mod ipoib_addresses;
mod layouts;
mod libmlx5;
mod management;
mod mlx5;
mod mlx5e;
mod nbd;
mod neighbours;
mod nfs;
mod programs;
mod pyverbs;
mod rdmacm;
mod readme;
mod rxe;
mod sharing;
mod soft_roce;
mod srp;
mod storage;
mod systemd;
mod traffic;
mod vfio;

pub fn all() -> Vec<Scenario> {
    let mut all = Vec::new();
    all.extend(harness::SCENARIOS);
    all.extend(layouts::SCENARIOS);
    all.extend(neighbours::SCENARIOS);
    all.extend(libmlx5::SCENARIOS);
    all.extend(rxe::SCENARIOS);
    all.extend(mlx5::SCENARIOS);
    all.extend(mlx5e::SCENARIOS);
    all.extend(storage::SCENARIOS);
    all.extend(binding::SCENARIOS);
    all.extend(vfio::SCENARIOS);
    all.extend(arm64::SCENARIOS);
    all.extend(fabric::SCENARIOS);
    all.extend(management::SCENARIOS);
    all.extend(traffic::SCENARIOS);
    all.extend(rdmacm::SCENARIOS);
    all.extend(programs::all());
    all.extend(pyverbs::SCENARIOS);
    all.extend(nbd::SCENARIOS);
    all.extend(srp::SCENARIOS);
    all.extend(nfs::SCENARIOS);
    all.extend(ipoib::SCENARIOS);
    all.extend(ipoib_addresses::SCENARIOS);
    all.extend(sharing::SCENARIOS);
    all.extend(systemd::SCENARIOS);
    all.extend(readme::SCENARIOS);
    all.extend(instructions::SCENARIOS);
    all
}
