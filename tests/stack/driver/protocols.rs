//! The device fails at every command that a protocol runs as it starts.

use std::any::Any;
use std::net::SocketAddr;

use ferrib::cm::{Ats, Listener};
use ferrib::ipoib::{Interface, Mode};
use ferrib::mad::MadPort;
use ferrib::srp::{FileBackend, Initiator, Target};
use ferrib::verbs::Port;
use ferrib_sim::internal::{Fault, ProfileExt, Status, When};

use super::*;
use crate::rig::Rig;

type Started = std::result::Result<Box<dyn Any>, Box<dyn std::error::Error>>;

/// A healthy node for the failing one to reach.
struct Server {
    target: Target,
    port: Port,
}

fn serve(port: &Port) -> std::result::Result<Target, ferrib::srp::Error> {
    let image = tempfile::NamedTempFile::new().unwrap();
    image.as_file().set_len(1 << 16).unwrap();
    Target::builder().port(port).lun(FileBackend::open(image.path())?).allow_any().start()
}

type Start = fn(&Port, &Server) -> Started;

/// For a protocol above the management agent, which is running by then.
fn fail_every_command(start: Start) {
    fail_every_command_after(|port| drop(MadPort::open(port).unwrap()), start);
}

fn fail_every_command_after(prepare: fn(&Port), start: Start) {
    let rig = Rig::new();
    let port = rig.port("server");
    let server = Server { target: serve(&port).unwrap(), port };
    let node = || {
        let profile = Profile::default();
        let monitor = profile.monitor();
        let port = rig.port_with("a", profile);
        prepare(&port);
        // The control task has nothing more to ask by then.
        rig.runtime().sleep(Duration::from_millis(10));
        (port, monitor)
    };
    let opcodes = {
        let (port, monitor) = node();
        monitor.log_commands();
        let _started = start(&port, &server).unwrap();
        Vec::from_iter(monitor.take_commands().iter().map(|it| Opcode(it.opcode).to_string()))
    };
    let mut errors = 0;
    for (fault, cause, seconds) in [
        (Fault::Refuse(Status::InternalError), "refused by the firmware", 5),
        (Fault::Hang, "did not finish", 65),
        (Fault::Fatal, "its firmware reports", 5),
        (Fault::Vanish, "all ones", 5),
        (Fault::GarbledCompletion, "has a completion for", 5),
    ] {
        for ahead in 0..opcodes.len() as u64 {
            let (port, monitor) = node();
            monitor.inject(fault, When::Command(monitor.command_count() + ahead));
            let deadline = rig.runtime().deadline(Duration::from_secs(seconds));
            let error = start(&port, &server).err();
            assert!(rig.runtime().now() < deadline, "{fault:?} at {ahead}: {error:?}");
            errors += usize::from(error.is_some());
            // Work in the background asks again after a refusal, and may fail after the start.
            let error = error.or_else(|| Some(port.device().check().err()?.into()));
            let Some(text) = error.map(|error| error.to_string()) else { continue };
            // Tasks run in any order, so it need not be the command that had this number before.
            let names_step =
                fault == Fault::GarbledCompletion || opcodes.iter().any(|it| text.contains(it));
            assert!(names_step && text.contains(cause), "{fault:?} at {ahead}: {text}");
        }
    }
    assert!(errors > 2 * opcodes.len(), "{errors} errors from {opcodes:?}");
}

#[test]
fn opening_the_management_agent_and_asking_for_a_path() {
    fail_every_command_after(
        |_| (),
        |port, server| Ok(Box::new(MadPort::open(port)?.sa()?.path(server.port.gid(0)?).wait()?)),
    );
}

#[test]
fn listening_at_a_published_address() {
    fail_every_command(|port, _| {
        let address = SocketAddr::from(([192, 0, 2, 1], 7471));
        let registration = Ats::open(port)?.register(address.ip())?;
        Ok(Box::new((Listener::bind_ip(port, address)?, registration)))
    });
}

#[test]
fn logging_in_to_an_srp_target() {
    fail_every_command(|port, server| {
        let mut initiator =
            Initiator::builder().path(port, server.target.address()).depth(2).connect()?;
        Ok(Box::new((initiator.open(0)?, initiator)))
    });
}

#[test]
fn starting_an_srp_target() {
    fail_every_command(|port, _| Ok(Box::new(serve(port)?)));
}

#[test]
fn starting_an_ipoib_interface() {
    fail_every_command(|port, _| {
        let builder =
            Interface::builder(port).address("192.0.2.1/24".parse()?).mode(Mode::Connected);
        let (interface, packets) = builder.start()?;
        interface.wait_up(Duration::from_secs(100))?;
        Ok(Box::new((interface, packets)))
    });
}
