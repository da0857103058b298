//! The software ConnectX and its fabric, for programs and tests that have no adapter.
//!
//! A [`Testbed`] is a fabric that is ready for use:
//!
//! ```
//! let testbed = ferrib::sim::Testbed::new()?;
//! let (a, b) = (testbed.port("a")?, testbed.port("b")?);
//! assert_ne!(a.attributes()?.lid, b.attributes()?.lid);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub(crate) mod testbed;

pub use ferrib_sim::{
    Captured, Card, Fabric, FabricBuilder, FabricError, Faults, LinkLayer, Profile, UnknownCard,
};
use ferrib_verbs::{Error, GlobalRoute, Peer, QueuePair, Result, Sending};
use ferrib_wire::Psn;
use testbed::ACTIVATION;
pub use testbed::Testbed;

/// Connects two new RC or UC queue pairs of this process to each other, on either link layer.
///
/// It needs no listener and no second thread, so it suits tests, in virtual time too. The two wait
/// 2 s for an acknowledgement before they repeat a packet, which a busy machine does not reach.
pub fn connect(a: &QueuePair, b: &QueuePair) -> Result<()> {
    const ACK_TIMEOUT: u8 = 19;

    let (a, b) = (a.control(), b.control());
    if (a.kind(), a.port().link_layer()) != (b.kind(), b.port().link_layer()) {
        let problem = "they differ in kind or in link layer";
        return Err(Error::invalid(format_args!("cannot connect {a:?} to {b:?}: {problem}")));
    }
    for (ours, theirs) in [(a, b), (b, a)] {
        let (here, there) = (ours.port().attributes()?, theirs.port().attributes()?);
        let gid = theirs.port().gid(0)?;
        let mut address = ours.port().address_to(there.lid, gid, ACTIVATION)?;
        if there.grh_required {
            address.global.get_or_insert(GlobalRoute::new(gid));
        }
        let mut sending = Sending::new(Psn::new(0));
        sending.ack_timeout = ACK_TIMEOUT;
        let mtu = here.active_mtu.min(there.active_mtu);
        ours.connect(&Peer::new(address, theirs.number(), sending.psn, mtu), &sending)?;
    }
    Ok(())
}
