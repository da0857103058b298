//! Takes what is logged about a client's programs to that client.

use std::fmt::{self, Write};

use ferrib_hca::ipc::Notifier;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Dispatch, Event, Metadata, Subscriber};

use crate::client::{Notice, verbosity_of};

/// A longer line is cut.
const MAX_CHARACTERS: usize = 2000;

pub(super) fn to_client(notifier: Notifier, verbosity: u8) -> Dispatch {
    Dispatch::new(Forwarder { notifier, verbosity })
}

struct Forwarder {
    notifier: Notifier,
    verbosity: u8,
}

impl Subscriber for Forwarder {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && verbosity_of(*metadata.level()) <= self.verbosity
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            _ = match field.name() {
                "message" => write!(line, "{value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        let line = line.chars().take(MAX_CHARACTERS).collect();
        self.notifier
            .offer(&Notice::Log { verbosity: verbosity_of(*event.metadata().level()), line });
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
