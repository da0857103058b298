//! `ferrib run`: lets unmodified programs use our port as they would one of the kernel's.
//!
//! The program gets the library of `ferrib-host` preloaded, and that crate serves its verbs and its
//! CM. For libibumad it talks to `server`, which keeps a `session` for each port that is opened.

mod server;
mod session;

use std::ffi::OsString;
use std::time::Duration;

use ferrib::mad::MadPort;
use ferrib::verbs::Port;
use ferrib::verbs::runtime::Signal;
use ferrib::wire::mad::smp::PortState;
use server::Server;

use crate::common::{Context, DeviceArgs, Exit, Program, Result, device, resources, units};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceArgs,

    /// Once there is a link, how long to wait for a subnet manager. The program runs in any case
    #[arg(long, default_value = "3", value_name = "SECONDS", value_parser = units::seconds)]
    sm_wait: Duration,

    /// The program, such as rping, ib_write_bw, opensm or bash, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn run(args: Args, context: &Context) -> Result {
    let port = context.open(&args.device.device)?;
    let mut server = Server::start(MadPort::open(&port)?)?;
    let _devices = ferrib_host::Programs::serve(&port, server.directory())?;
    await_fabric(&args, &port, context)?;

    let library = ferrib_host::Library::place(server.directory())?;
    let mut words = args.command.into_iter();
    let name = words.next().ok_or("name a program to run")?;
    let mut environment = vec![(ferrib_host::DIRECTORY_VARIABLE.into(), server.directory().into())];
    // With its hooks, UCX would make these system calls behind the library's back.
    environment.push(("UCX_MEM_MMAP_HOOK_MODE".into(), "none".into()));
    let program = Program {
        name,
        arguments: words.collect(),
        environment,
        preload: Some(library.path().into()),
    };
    let ended = Signal::new()?;
    let outcome = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("umad".into());
        thread.spawn_scoped(scope, || server.serve_until(&ended)).map_err(resources::no_thread)?;
        let _end_server = RaiseOnDrop(&ended);
        context.run_program(program)
    });
    let status = outcome.as_ref().err().and_then(|error| error.downcast_ref::<Exit>());
    // These statuses stand for signals, which the fabric is not to blame for.
    let has_failed = status.is_some_and(|&Exit(status)| !(129..=192).contains(&status));
    if let Some(cause) = likely_cause(&port, &server, has_failed) {
        context.note(format_args!("ferrib: {cause}"));
    }
    outcome
}

/// Raises its signal even if the command is cancelled.
struct RaiseOnDrop<'a>(&'a Signal);

impl Drop for RaiseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.raise();
    }
}

/// What is wrong with the fabric, if the program suffered from it. The tools seldom say.
fn likely_cause(port: &Port, server: &Server, has_failed: bool) -> Option<String> {
    if server.was_manager() || !(has_failed || server.is_sa_silent()) {
        return None;
    }
    let attributes = port.attributes().ok()?;
    if let Some(obstacle) = device::obstacle(port).ok()? {
        return Some(format!("{port} is not active: {obstacle}"));
    }
    server.is_sa_silent().then(|| {
        let lid = attributes.sm_lid;
        format!("the subnet manager at LID {lid} did not answer; check that it is still running")
    })
}

/// Waits for an active port. A timeout is no failure: the program may be the subnet manager, or a
/// diagnostic tool.
fn await_fabric(args: &Args, port: &Port, context: &Context) -> Result {
    let runtime = port.device().runtime();
    let events = port.device().events()?;
    let deadline = runtime.deadline(args.device.wait);
    let mut has_told_user = false;
    while port.attributes()?.state == PortState::DOWN && runtime.now() < deadline {
        let event = events.wait(Duration::from_millis(500));
        if event.is_none() && !has_told_user {
            has_told_user = true;
            let why = device::obstacle(port)?.map(|why| format!(": {why}")).unwrap_or_default();
            context.note(format_args!(
                "waiting up to {:?} for a link on {port}{why}",
                args.device.wait
            ));
        }
    }
    if let Err(error) = port.wait_active(args.sm_wait.min(args.device.wait)) {
        tracing::info!("{error}");
    }
    Ok(())
}
