//! The report of a self-test. It is written line by line, so that a crash leaves what came before.

use std::fmt::{Debug, Display};
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use ferrib::verbs::lock;
use ferrib_hca::provider::COMMAND_LOG;
use tracing::field::Field;
use tracing::{Dispatch, Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::common::Result;

#[derive(Clone)]
pub struct Journal {
    start: Instant,
    state: Arc<Mutex<State>>,
    /// The program's ordinary log, which still gets what it wants.
    outer: Dispatch,
}

#[derive(Default)]
struct State {
    file: Option<(File, String)>,
    write_error: Option<String>,
    commands: usize,
    last_command: String,
    warning: Option<String>,
}

impl Journal {
    pub fn new(path: Option<&Path>) -> Result<Self> {
        let create = |path: &Path| {
            let complaint = format!("cannot write the report {}", path.display());
            let file = File::create(path).map_err(|error| format!("{complaint}: {error}"))?;
            Ok::<_, String>((file, complaint))
        };
        let state = State { file: path.map(create).transpose()?, ..State::default() };
        let outer = tracing::dispatcher::get_default(Dispatch::clone);
        Ok(Self { start: Instant::now(), state: Arc::new(Mutex::new(state)), outer })
    }

    /// Runs `work`, and notes what it and the tasks that it starts log.
    pub fn record<T>(&self, work: impl FnOnce() -> T) -> T {
        let wanted =
            Targets::new().with_default(Level::DEBUG).with_target(COMMAND_LOG, Level::TRACE);
        tracing::subscriber::with_default(
            tracing_subscriber::registry().with(wanted).with(self.clone()),
            work,
        )
    }

    pub fn write(&self, text: impl Display) {
        let line = format!("[{:10.6}] {text}\n", self.start.elapsed().as_secs_f64());
        let state = &mut *lock(&self.state);
        if let Some((file, complaint)) = &mut state.file
            && let Err(error) = file.write_all(line.as_bytes())
        {
            state.write_error = Some(format!("{complaint}: {error}"));
        }
    }

    pub fn commands(&self) -> usize {
        lock(&self.state).commands
    }

    pub fn expect_last_command(&self, name: &str) -> Result {
        match &lock(&self.state).last_command {
            last if last.starts_with(name) && last.ends_with("-> ok") => Ok(()),
            last => Err(format!("it should end with {name}, but ended with {last}").into()),
        }
    }

    /// The first warning since the last call.
    pub fn take_warning(&self) -> Option<String> {
        lock(&self.state).warning.take()
    }

    /// Fails if any of the report could not be written.
    pub fn finish(&self) -> Result {
        lock(&self.state).write_error.take().map_or(Ok(()), |error| Err(error.into()))
    }
}

impl<S: Subscriber> Layer<S> for Journal {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let metadata = event.metadata();
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => text.insert_str(0, &format!("{value:?}")),
            name => text += &format!(" {name}={value:?}"),
        });
        if self.outer.enabled(metadata) {
            self.outer.event(event);
        }
        self.write(format_args!("  {text}"));
        let mut state = lock(&self.state);
        if metadata.target() == COMMAND_LOG {
            state.commands += 1;
            state.last_command = text;
        } else if *metadata.level() <= Level::WARN {
            state.warning.get_or_insert(text);
        }
    }
}
