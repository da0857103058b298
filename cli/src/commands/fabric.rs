//! `ferrib fabric`: a switch that this user's other processes can join.

use std::os::fd::AsFd;
use std::time::Duration;

use ferrib::internal::close_testbed;
use ferrib::mad::Partitions;
use ferrib::sim::{Fabric, FabricBuilder, Faults, Testbed};
use ferrib::wire::PKey;
use ferrib::wire::packet::LinkLayer;
use ferrib_sim::internal::{MAX_PORTS, capture_until};

use crate::common::{Capture, Context, Result, device, misuse, resources, stream, units};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// What devices call it: sim:NAME/NODE
    #[arg(value_parser = device::fabric_name)]
    name: String,

    /// What its cables carry [default: infiniband, or with --uplink, ethernet]
    #[arg(long, value_enum, ignore_case = true)]
    link: Option<Layer>,

    /// Join an Ethernet fabric to a tap, a veth or a real interface
    #[arg(long, value_name = "IFACE")]
    uplink: Option<String>,

    /// Start no subnet manager, so that another, such as OpenSM, can manage the fabric
    #[arg(long)]
    no_sm: bool,

    /// Make every port a member of this partition too
    #[arg(long, value_name = "P", value_parser = units::partition)]
    #[arg(conflicts_with_all = ["no_sm", "uplink"])]
    pkey: Vec<PKey>,

    /// How many nodes the switch has room for, beside its own subnet manager
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u8).range(1..=254))]
    ports: u8,

    #[command(flatten)]
    faults: FaultArgs,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Layer {
    #[value(alias = "ib")]
    Infiniband,
    #[value(alias = "eth", alias = "roce")]
    Ethernet,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Faults, each a chance from 0 to 1 for every packet")]
struct FaultArgs {
    /// It vanishes
    #[arg(long, value_name = "P", default_value = "0", value_parser = chance)]
    loss: f64,

    /// It arrives twice
    #[arg(long, value_name = "P", default_value = "0", value_parser = chance)]
    duplicate: f64,

    /// Its sender's next packet overtakes it
    #[arg(long, value_name = "P", default_value = "0", value_parser = chance)]
    reorder: f64,

    /// One of its bits flips
    #[arg(long, value_name = "P", default_value = "0", value_parser = chance)]
    corrupt: f64,

    /// Decides which packets are struck [default: a fresh one, shown in the ready line]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

fn chance(text: &str) -> Result<f64, &'static str> {
    let chance = text.trim().parse().ok().filter(|chance| (0.0..=1.0).contains(chance));
    chance.ok_or("give a chance from 0 to 1, such as 0.02 for 2%")
}

impl Args {
    /// The fabric, and the seed of its faults if it has any.
    fn describe(&self) -> Result<(FabricBuilder, Option<u64>)> {
        let layer = match (self.link, &self.uplink) {
            (Some(Layer::Infiniband), Some(_)) => {
                return Err(misuse("only an Ethernet fabric can have an --uplink"));
            }
            (Some(Layer::Ethernet), _) if !self.pkey.is_empty() => {
                return Err(misuse("--pkey needs InfiniBand: Ethernet has only one partition"));
            }
            (Some(Layer::Infiniband) | None, None) => LinkLayer::InfiniBand,
            (Some(Layer::Ethernet), _) | (None, Some(_)) => LinkLayer::Ethernet,
        };
        let FaultArgs { loss, duplicate, reorder, corrupt, seed } = self.faults;
        let faults = Faults::default().loss(loss).duplicate(duplicate);
        let faults = faults.reorder(reorder).corrupt(corrupt);
        let seed = seed.unwrap_or_else(|| ferrib::verbs::runtime::Runtime::system().random() >> 32);

        let builder = Fabric::builder().name(&self.name).layer(layer).ports(self.ports);
        let builder = self.uplink.iter().fold(builder, FabricBuilder::uplink);
        Ok((builder.faults(faults).seed(seed), (faults != Faults::default()).then_some(seed)))
    }
}

pub fn run(args: Args, context: &Context) -> Result {
    let (builder, seed) = args.describe()?;
    let capture = context.capture.as_ref().map(Capture::path);
    // A pipe's reader is awaited here, where that can be interrupted. `build` reports any error.
    let _pipe = capture.map(stream::open_fifo);
    let stop = context.stop()?;
    // Each node costs the switch, and the subnet manager, a few descriptors.
    resources::raise_file_limit();

    let builder = capture.into_iter().fold(builder, FabricBuilder::capture);
    let fabric = capture_until(builder, stop.as_fd().try_clone_to_owned()?).build()?;
    let testbed = (!args.no_sm).then(|| Testbed::on(fabric.clone())).transpose()?;
    let manager = testbed.as_ref().and_then(Testbed::manager);
    if manager.is_some() && args.ports == MAX_PORTS {
        context.note(format_args!(
            "warning: no switch has more than {MAX_PORTS} ports, and the subnet manager takes one"
        ));
    }
    if let Some(manager) = manager.filter(|_| !args.pkey.is_empty()) {
        let pkeys = [PKey::DEFAULT].into_iter().chain(args.pkey);
        manager.set_partitions(Partitions::default().others(pkeys)).wait()?;
    }

    let seed = seed.map(|seed| format!(" seed {seed}")).unwrap_or_default();
    context.print(format_args!("ready sim:{}{seed}", args.name))?;
    while !stop.wait(Duration::MAX) {}
    let verdicts = testbed.map_or(Ok(()), close_testbed);
    fabric.flush_capture()?;
    Ok(verdicts?)
}
