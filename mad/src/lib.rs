//! InfiniBand management datagrams, the SA client and an embedded subnet manager.
