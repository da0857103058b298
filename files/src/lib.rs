//! What ferrib keeps in the filesystem, for cards and software adapters alike.
//!
//! This crate serves ferrib's other crates, and any of it may change in any release.
//!
//! | Module | Job |
//! |---|---|
//! | [`directory`] | Directories that only this user can enter, and the one that holds sockets |
//! | `capture` | Writing packets to a pcap file |

#![forbid(unsafe_code)]

mod capture;
pub mod directory;

pub use capture::CaptureFile;
