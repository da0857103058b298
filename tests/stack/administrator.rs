//! administrator.
