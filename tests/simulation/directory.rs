//! ATS: the server registers an address, and the client looks it up.

use std::net::{IpAddr, Ipv4Addr};

use fastrand::Rng;
use ferrib::cm::{Ats, AtsRegistration};
use ferrib::verbs::Port;
use ferrib::wire::Gid;
use tokio::runtime::Handle;

use super::{Outcome, SERVER, Workload, network};

pub const SERVER_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));

#[derive(Default)]
pub struct Directory {
    registration: Option<AtsRegistration>,
    server: Gid,
    client: Option<Ats>,
    successes: u64,
}

impl Workload for Directory {
    fn start(&mut self, side: usize, port: &Port, _: &Handle) -> Outcome {
        match side {
            SERVER if self.registration.is_none() => {
                self.server = port.gid(0)?;
                self.registration = Some(Ats::open(port)?.register(SERVER_ADDRESS)?);
            }
            SERVER => {}
            _ => self.client = Some(Ats::open(port)?),
        }
        Ok(())
    }

    fn stop(&mut self, side: usize) {
        match side {
            SERVER => self.registration = None,
            _ => self.client = None,
        }
    }

    fn step(&mut self, random: Option<&mut Rng>) {
        // A look-up blocks, and meanwhile the other programs stand still.
        let (Some(client), Some(0)) = (&self.client, random.map(|it| it.u8(..4))) else { return };
        if let Ok(gids) = client.resolve(SERVER_ADDRESS) {
            assert_eq!(gids, [self.server]);
            self.successes += 1;
        }
    }

    fn successes(&self) -> u64 {
        self.successes
    }

    fn unsettled(&self) -> Option<String> {
        let found = self.client.as_ref().map(|client| client.addresses(self.server));
        // IPoIB registers the server's other address.
        let expected = [SERVER_ADDRESS, network::ADDRESSES[SERVER].into()];
        let is_right = |all: &Vec<_>| all.len() == 2 && expected.iter().all(|it| all.contains(it));
        (!matches!(&found, Some(Ok(all)) if is_right(all))).then(|| format!("has {found:?}"))
    }
}
