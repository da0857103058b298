//! InfiniBand and RoCE packet and management formats.
