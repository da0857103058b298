//! What an operator is shown of the paths.

use super::Multipath;
use crate::InitiatorId;
use crate::status::{Path, PathState, Session};

impl Multipath {
    /// The paths in their order, under the ID that the first logs in with. They are one session,
    /// though each port has an ID of its own.
    pub fn status(&self, luns: &[u64]) -> Option<Session> {
        let mut ids = self.paths.iter().map(|it| InitiatorId::for_target(&it.port, &it.target));
        Some(Session {
            initiator: ids.find_map(Result::ok)?,
            luns: luns.into(),
            paths: (0..self.paths.len()).map(|index| self.path_status(index)).collect(),
        })
    }

    fn path_status(&self, index: usize) -> Path {
        let path = &self.paths[index];
        let present = self.session.as_ref().filter(|session| session.path == index);
        let session = present.or(path.standby.session.as_ref());
        let state = match present {
            _ if path.link_failure().is_some() => PathState::Down,
            Some(_) if self.was_admitted => PathState::Active,
            Some(_) => PathState::Connecting,
            None if session.is_some_and(|it| !it.was_closed_by_target()) => PathState::Standby,
            None if path.has_failed => PathState::Down,
            None if self.session.is_none() => PathState::Connecting,
            None => PathState::Standby,
        };
        Path {
            port: path.port.to_string(),
            peer: path.target.route.to_string(),
            state,
            channels: session.map_or(0, |session| session.channels.len()),
        }
    }
}
