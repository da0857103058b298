//! ipoib.
