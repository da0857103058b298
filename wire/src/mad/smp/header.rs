//! The SMP header.

use crate::Lid;
use crate::mad::Mad;

pub(crate) const MAX_HOPS: usize = 63;

crate::fields!(#[doc(hidden)] Mad {
    reserved = 32;
    /// In a directed SMP: whether it is on its way back.
    returning: bool = 1;
    reserved = 15;
    /// In a directed SMP: how far along its route it is.
    hop_pointer: u8 = 8;
    /// In a directed SMP: the length of its route.
    hop_count: u8 = 8;
    reserved = 192;
    /// In a directed SMP: permissive, unless the route starts with a LID-routed part.
    route_slid: Lid = 16;
    /// In a directed SMP: permissive, unless the route ends with a LID-routed part.
    route_dlid: Lid = 16;
    reserved = 736;
    /// In a directed SMP: the port to leave by at each hop, from index 1.
    initial_path: [u8; 64] = 512;
    /// In a directed SMP: the port that it arrived by at each hop, from index 1.
    return_path: [u8; 64] = 512;
});

const _: () = {
    crate::fields!(Mad {
        reserved = 192;
        /// In an SMP: the key that protects the port's management.
        m_key: u64 = 64;
    });
};

impl Mad {
    /// Makes a directed SMP leave each node by the next of `ports`, of which 63 fit.
    pub fn set_route(&mut self, ports: &[u8]) -> &mut Self {
        let ports = &ports[..ports.len().min(MAX_HOPS)];
        let mut path = [0; MAX_HOPS + 1];
        path[1..=ports.len()].copy_from_slice(ports);
        self.set_initial_path(path).set_hop_count(ports.len() as u8).set_hop_pointer(0);
        self.set_route_slid(Lid::PERMISSIVE).set_route_dlid(Lid::PERMISSIVE)
    }
}
