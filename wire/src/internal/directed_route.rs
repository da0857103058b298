//! How a directed SMP finds its way before any port has a LID.

use crate::Lid;
use crate::mad::Mad;
use crate::mad::smp::header::MAX_HOPS;

/// What a node does next with a directed SMP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hop {
    /// It is for this node's agent or subnet manager.
    Local,
    /// Send it out of this port, to the permissive LID.
    Port(u8),
    /// The directed part has ended at this switch: send it on to this LID.
    Lid(Lid),
    /// It is malformed, or asks an adapter to forward it.
    Discard,
}

/// What the subnet management interface (SMI) of a node does to a directed SMP.
pub trait DirectedRoute {
    /// Advances an SMP that this node's own agent or manager sends.
    fn route_outgoing(&mut self, is_switch: bool) -> Hop;

    /// Advances an SMP that came in by `port`.
    fn route_incoming(&mut self, port: u8, is_switch: bool) -> Hop;
}

impl DirectedRoute for Mad {
    fn route_outgoing(&mut self, is_switch: bool) -> Hop {
        let pointer = self.hop_pointer();
        let count = self.hop_count();
        match self.returning() {
            _ if usize::from(count) > MAX_HOPS => Hop::Discard,
            false if pointer == 0 => self.step_out(is_switch),
            true if pointer == count + 1 => self.step_back(is_switch),
            _ => Hop::Discard,
        }
    }

    fn route_incoming(&mut self, port: u8, is_switch: bool) -> Hop {
        let pointer = self.hop_pointer();
        let count = self.hop_count();
        if usize::from(count) > MAX_HOPS || pointer > count + 1 {
            return Hop::Discard;
        }
        let hop = match self.returning() {
            // A LID-routed part brought it to the switch where the directed part starts.
            false if pointer == 0 && is_switch => self.step_out(is_switch),
            false if (1..=count).contains(&pointer) => {
                let mut path = self.return_path();
                path[usize::from(pointer)] = port;
                self.set_return_path(path).step_out(is_switch)
            }
            // It has finished its directed part, and come the rest of the way by LID.
            false if pointer == count + 1 => Hop::Local,
            true if pointer == 0 => Hop::Local,
            true => self.step_back(is_switch),
            false => Hop::Discard,
        };
        if is_switch || hop == Hop::Local { hop } else { Hop::Discard }
    }
}

impl Mad {
    fn step_out(&mut self, is_switch: bool) -> Hop {
        let next = self.hop_pointer() + 1;
        self.set_hop_pointer(next);
        if next <= self.hop_count() {
            return Hop::Port(self.initial_path()[usize::from(next)]);
        }
        end_of_route(self.route_dlid(), is_switch)
    }

    fn step_back(&mut self, is_switch: bool) -> Hop {
        let next = self.hop_pointer() - 1;
        self.set_hop_pointer(next);
        if next > 0 {
            return Hop::Port(self.return_path()[usize::from(next)]);
        }
        end_of_route(self.route_slid(), is_switch)
    }
}

fn end_of_route(lid: Lid, is_switch: bool) -> Hop {
    match lid {
        Lid::PERMISSIVE => Hop::Local,
        _ if is_switch => Hop::Lid(lid),
        _ => Hop::Discard,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mad::{Class, Method, Status};

    fn directed(ports: &[u8]) -> Mad {
        *Mad::with_header(Class::SMP_DIRECTED, Method::GET, 0x11).set_route(ports)
    }

    #[test]
    fn smp_crosses_a_switch_and_returns_the_way_it_came() {
        let mut smp = directed(&[1, 7]);
        assert_eq!(smp.route_outgoing(false), Hop::Port(1));
        assert_eq!(smp.route_incoming(3, true), Hop::Port(7));
        assert_eq!(smp.route_incoming(2, false), Hop::Local);
        assert_eq!(smp.hop_pointer(), 3);
        let mut reply = smp.response(Status::OK);
        assert_eq!(reply.route_outgoing(false), Hop::Port(2));
        assert_eq!(reply.route_incoming(7, true), Hop::Port(3));
        assert_eq!(reply.route_incoming(1, false), Hop::Local);
        assert_eq!((reply.hop_pointer(), reply.raw_status()), (0, 0x8000));
    }

    #[test]
    fn empty_route_is_local_both_ways() {
        let mut smp = directed(&[]);
        assert_eq!(smp.route_outgoing(false), Hop::Local);
        assert_eq!(smp.response(Status::OK).route_outgoing(false), Hop::Local);
    }

    #[test]
    fn adapter_forwards_nothing() {
        let mut smp = directed(&[1, 2]);
        smp.route_outgoing(false);
        assert_eq!(smp.route_incoming(1, false), Hop::Discard);
    }

    #[test]
    fn no_pointer_or_count_panics() {
        for bits in 0..1u32 << 17 {
            let [_, returning, pointer, count] = bits.to_be_bytes();
            let mut smp = Mad::new().with_hop_pointer(pointer).with_hop_count(count);
            smp.set_returning(returning == 1);
            let hops = [{ smp }.route_outgoing(true), { smp }.route_incoming(1, true)];
            assert!(count <= 63 || hops == [Hop::Discard; 2]);
        }
    }
}
