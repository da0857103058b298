//! The two modes of IPoIB.

/// How an interface sends unicast packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// As datagrams, with the broadcast group's MTU: usually 2,044.
    #[default]
    Datagram,
    /// Over a reliable connection to each peer that has this mode too, with an MTU of 65,520.
    Connected,
}
