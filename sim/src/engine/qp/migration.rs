//! Automatic path migration, by section 17.2.8 of the InfiniBand specification.
//!
//! A QP with an alternate path sends MigReq = 0. When it hears the same, it is armed. It then
//! migrates when told to, when its retries run out, or when its peer has.

use ferrib_hca::mlx5::layout::{event_type, migration_state};

use super::Qp;
use crate::engine::Context;
use crate::engine::ingress::Incoming;

impl Qp {
    pub(in crate::engine) fn set_migration_state(&mut self, cx: &mut Context, state: u8) {
        self.has_refused_migration = false;
        if state != migration_state::MIGRATED || !self.migrate(cx) {
            self.context.set_pm_state(state);
            self.settings.bth.set_migrated(state == migration_state::MIGRATED);
        }
    }

    /// Follows the MigReq bit of a packet for a QP that has not migrated. Says whether to take it.
    #[cold]
    pub(in crate::engine) fn follow_migration(
        &mut self,
        cx: &mut Context,
        packet: &Incoming,
    ) -> bool {
        if !packet.bth.migrated() {
            if self.settings.path.leads_to_sender_of(packet.origin) {
                self.context.set_pm_state(migration_state::ARMED);
            }
        } else if self.context.pm_state() == migration_state::ARMED {
            if self.alternate.is_some_and(|path| path.leads_to_sender_of(packet.origin)) {
                return self.migrate(cx);
            }
            // Once, or any node could overrun the event queue.
            if !std::mem::replace(&mut self.has_refused_migration, true) {
                cx.report(event_type::PATH_MIGRATION_FAILED, self.number);
            }
            return false;
        }
        true
    }

    /// Takes the alternate path, if the QP is armed. Says whether it was.
    #[cold]
    pub(super) fn migrate(&mut self, cx: &mut Context) -> bool {
        let is_armed = self.context.pm_state() == migration_state::ARMED;
        let Some(path) = self.alternate.take_if(|_| is_armed) else { return false };
        let given = *self.context.secondary_address_path();
        self.context.set_primary_address_path(&given).set_pm_state(migration_state::MIGRATED);
        self.settings.path = path;
        self.settings.pkey_index = given.pkey_index().into();
        self.settings.bth.set_migrated(true);
        self.requester.retries = 0;
        cx.report(event_type::PATH_MIGRATED, self.number);
        true
    }
}
