//! The owner's side of one client of a port.

use ferrib_hca::ipc::{Request, check_limit, reply};

use super::Call;
use crate::name::Name;
use crate::{Port, Result};

/// An SRP initiator has one for each of its paths.
const MAX_NAMES: usize = 1024;

/// Sets up the port that a device's name stands for, as its options say.
///
/// Before it changes addresses it calls its second argument. That waits until those of dead clients
/// are withdrawn, and tells whether this client is the only one.
pub type Opener = dyn Fn(&str, &dyn Fn() -> bool) -> Result<Port> + Send + Sync;

/// Answers one client's requests about a port's addresses.
pub struct Session {
    port: Port,
    /// Keeps the addresses that the client has asked for.
    opened: Option<Port>,
    names: Vec<Name>,
}

impl Session {
    /// The client gets the addresses that `port` has.
    pub fn new(port: &Port) -> Self {
        Self { port: port.clone(), opened: None, names: Vec::new() }
    }

    /// Returns what keeps the client's addresses. Dropping that waits for the SA.
    pub fn end(self) -> Option<Port> {
        self.opened
    }

    /// Returns the reply.
    pub fn serve(
        &mut self,
        request: &Request,
        open: &dyn Fn(&str) -> Result<Port>,
    ) -> Result<Vec<u8>> {
        let port = &self.port;
        match request.read()? {
            Call::Open { name } => reply(_ = self.opened.replace(open(&name)?)),
            Call::Addresses => reply(port.ip_addresses()),
            Call::Obstacle => reply(port.address_obstacle()?),
            Call::Resolve { peer, source, is_anew } => reply(port.ask_for(peer, source, is_anew)?),
            Call::TakeName { name } => {
                check_limit(self.names.len(), MAX_NAMES, "logins")?;
                let (name, others) = Name::take(port, name)?;
                self.names.push(name);
                reply(others)
            }
            Call::DropName { name } => {
                let place = self.names.iter().position(|it| it.bytes() == name);
                drop(place.map(|place| self.names.swap_remove(place)));
                reply(())
            }
        }
    }
}
