//! The InfiniBand communication manager.
