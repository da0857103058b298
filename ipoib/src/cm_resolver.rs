//! Lets the CM find peers by the interface's ARP and neighbour discovery. Linux answers nothing else.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrib_cm::internal::{Answer, Resolved, Resolver};
use ferrib_verbs::lock;
use ferrib_verbs::runtime::Signal;
use ferrib_wire::PKey;

use crate::link::{Link, NO_CARRIER};
use crate::network::{NextHop, Routes};

/// Time for two ARP requests. A host that only ATS knows costs each connection about this long.
const BRIEF: Duration = Duration::from_millis(250);

struct Lookup {
    address: IpAddr,
    pkey: Option<PKey>,
    is_brief: bool,
    /// When the interface first saw it.
    since: Option<Instant>,
    answer: Answer,
}

/// The CM's look-ups of addresses on our networks.
pub(crate) struct CmResolver {
    routes: Mutex<Arc<Routes>>,
    wake: Arc<Signal>,
    open: Mutex<Vec<Lookup>>,
}

impl CmResolver {
    pub(crate) fn new(routes: Routes, wake: &Arc<Signal>) -> Arc<Self> {
        let wake = Arc::clone(wake);
        let resolver = Self { routes: Mutex::default(), wake, open: Mutex::default() };
        resolver.set_routes(routes);
        Arc::new(resolver)
    }

    /// Sets the addresses that the CM has through the interface: at its start, and at each change.
    pub(crate) fn set_routes(&self, routes: Routes) {
        *lock(&self.routes) = Arc::new(routes);
    }

    fn routes(&self) -> Arc<Routes> {
        Arc::clone(&lock(&self.routes))
    }

    /// Answers the look-ups that `link` can. For the others, its ARP timers wake the task again.
    pub(crate) fn answer(&self, mut link: Option<&mut Link>, now: Instant) {
        let open = std::mem::take(&mut *lock(&self.open));
        for mut lookup in open {
            let outcome = match &mut link {
                Some(link) => self.resolve_on(link, &mut lookup, now),
                None => Err(NO_CARRIER.into()),
            };
            match outcome.transpose() {
                Some(outcome) => (lookup.answer)(outcome),
                None => lock(&self.open).push(lookup),
            }
        }
    }

    fn resolve_on(
        &self,
        link: &mut Link,
        lookup: &mut Lookup,
        now: Instant,
    ) -> Result<Option<Resolved>, String> {
        let ours = link.pkey();
        if let Some(wanted) = lookup.pkey.filter(|wanted| wanted.full() != ours) {
            return Err(format!(
                "the IPoIB interface on its network has P_Key {ours}, not {wanted}"
            ));
        }
        let since = *lookup.since.get_or_insert(now);
        let routes = self.routes();
        match link.locate(lookup.address, &routes, now)? {
            Some(peer) => {
                let source = routes.source_for(lookup.address);
                Ok(Some(Resolved {
                    gid: peer.gid,
                    fallbacks: Vec::new(),
                    pkey: Some(ours),
                    source,
                }))
            }
            None if lookup.is_brief && now >= since + BRIEF => {
                Err("no IPoIB neighbour has answered yet".into())
            }
            None => Ok(None),
        }
    }

    fn ask(&self, address: IpAddr, pkey: Option<PKey>, is_brief: bool, answer: Answer) {
        let routes = self.routes();
        if !routes.is_on_link(address) || routes.next_hop(address) != NextHop::Neighbour(address) {
            return answer(Err("it is on no network of an IPoIB interface".into()));
        }
        lock(&self.open).push(Lookup { address, pkey, is_brief, since: None, answer });
        self.wake.raise();
    }
}

impl Resolver for CmResolver {
    fn resolve(&self, address: IpAddr, pkey: Option<PKey>, answer: Answer) {
        self.ask(address, pkey, false, answer);
    }

    fn resolve_briefly(&self, address: IpAddr, pkey: Option<PKey>, answer: Answer) {
        self.ask(address, pkey, true, answer);
    }

    fn has_address(&self, address: IpAddr) -> bool {
        self.routes().has(address)
    }

    fn networks(&self) -> Vec<ferrib_inet::Network> {
        self.routes().networks.clone()
    }
}

impl Drop for CmResolver {
    fn drop(&mut self) {
        for lookup in std::mem::take(&mut *lock(&self.open)) {
            (lookup.answer)(Err("the IPoIB interface on its network has stopped".into()));
        }
    }
}
