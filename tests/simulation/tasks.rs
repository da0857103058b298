//! The futures of a node's programs.

use std::time::Duration;

use ferrib::verbs::runtime::Runtime;
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinSet;

/// The step of tokio's timers.
const RESOLUTION: Duration = Duration::from_millis(1);

/// Runs one node's tasks, in turns. Dropping it ends them all at once, as the end of a process does.
pub struct Executor {
    tokio: tokio::runtime::Runtime,
    runtime: Runtime,
}

impl Executor {
    pub fn new(runtime: &Runtime) -> Self {
        let mut builder = Builder::new_current_thread();
        let builder = match runtime.is_virtual() {
            true => builder.enable_time().start_paused(true),
            false => builder.enable_all(),
        };
        let tokio = builder.build().unwrap();
        // Tokio drops tasks in an order that follows the low bits of their IDs, which count on
        // through the process. A seed must replay alike after any other. The tasks that use up IDs
        // are another runtime's, since their number would shift the order of this one's.
        let other = Builder::new_current_thread().build().unwrap();
        let next_id = || other.spawn(async {}).id().to_string().parse::<u64>().unwrap();
        while !next_id().is_multiple_of(16) {}
        Self { tokio, runtime: runtime.clone() }
    }

    pub fn handle(&self) -> &Handle {
        self.tokio.handle()
    }

    /// In virtual time its clock runs only meanwhile, so its timers are late.
    pub fn run_for(&self, duration: Duration) {
        self.tokio.block_on(async {
            self.runtime.join_executor().unwrap();
            if duration < RESOLUTION {
                tokio::task::yield_now().await;
            } else {
                tokio::time::sleep(RESOLUTION * duration.as_millis() as u32).await;
            }
        });
    }
}

/// The tasks of one program. Dropping it aborts them.
pub struct Tasks<T> {
    set: JoinSet<T>,
    executor: Handle,
}

impl<T: Send + 'static> Tasks<T> {
    pub fn on(executor: &Handle) -> Self {
        Self { set: JoinSet::new(), executor: executor.clone() }
    }

    pub fn spawn(&mut self, task: impl Future<Output = T> + Send + 'static) {
        self.set.spawn_on(task, &self.executor);
    }

    pub fn running(&self) -> usize {
        self.set.len()
    }

    /// A task's panic goes on here.
    pub fn next_ended(&mut self) -> Option<T> {
        let ended = self.set.try_join_next()?;
        Some(ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())))
    }
}
