//! An InfiniBand and RoCE stack that runs wholly in Linux userspace.
