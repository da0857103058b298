//! The steps of a self-test, in their order. It goes on after a failure while the device lives.

use std::time::Instant;

use ferrib::DeviceName;
use ferrib::internal::DeviceNameExt;
use ferrib::verbs::{self, Device, ErrorKind, Port};
use serde_json::{Value, json};

use super::journal::Journal;
use super::loopback::{self, Loopback};
use crate::commands::info;
use crate::common::{Context, Result};

pub struct Steps<'a> {
    context: &'a Context,
    journal: &'a Journal,
    pub results: Vec<Value>,
    pub failures: Vec<String>,
    /// Whether the traffic stayed inside the adapter, for want of an active port.
    pub forced_loopback: bool,
    /// The first failure to print a step's line, which must not keep the device from its teardown.
    pub printed: Result,
}

impl<'a> Steps<'a> {
    pub fn new(context: &'a Context, journal: &'a Journal) -> Self {
        Self {
            context,
            journal,
            results: Vec::new(),
            failures: Vec::new(),
            forced_loopback: false,
            printed: Ok(()),
        }
    }

    pub fn run_all(
        &mut self,
        name: &DeviceName,
        open: impl FnOnce() -> verbs::Result<Device>,
        wait_active: impl FnOnce(&Port) -> Result,
    ) {
        let journal = self.journal;
        let Some(port) = self.step("boot", || Ok(port_of(&open()?, name)?)) else { return };
        self.exercise(&port, wait_active);
        self.step("teardown", || {
            let health = port.device().check();
            drop(port);
            health?;
            journal.expect_last_command("DISABLE_HCA")
        });
    }

    fn exercise(&mut self, port: &Port, wait_active: impl FnOnce(&Port) -> Result) {
        let journal = self.journal;
        let device = port.device();
        self.step_on(device, "queries", || {
            info::describe(device).map(|(text, _)| journal.write(text))
        });
        let address = self.step_on(device, "link", || {
            wait_active(port)?;
            loopback::own_address(port)
        });
        self.forced_loopback =
            address.is_none() && device.attributes().forced_loopback && device.check().is_ok();
        if self.forced_loopback {
            self.show("going on with forced loopback, which needs no link");
        }
        for test in loopback::TESTS {
            let has_path = address.is_some() || (self.forced_loopback && !test.needs_link);
            if !(test.offered)(device.attributes()) {
                self.conclude(test.name, "not offered by the device", json!({}));
            } else if !has_path && device.check().is_ok() {
                self.conclude(test.name, "skipped: it needs an active port", json!({}));
            } else {
                self.step_on(device, test.name, || (test.run)(&mut Loopback::new(port, address)?));
            }
        }
    }

    /// A step that is skipped once `device` has failed.
    fn step_on<T>(
        &mut self,
        device: &Device,
        name: &str,
        work: impl FnOnce() -> Result<T>,
    ) -> Option<T> {
        if device.check().is_err() {
            self.conclude(name, "skipped: the device has failed", json!({}));
            return None;
        }
        self.step(name, work)
    }

    /// A step also fails if anything warns during it, but still gives its value.
    fn step<T>(&mut self, name: &str, work: impl FnOnce() -> Result<T>) -> Option<T> {
        self.journal.write(format_args!("== {name}"));
        let start = Instant::now();
        let outcome = work();
        let warning = self.journal.take_warning();
        let error = outcome.as_ref().err().map(ToString::to_string).or(warning);
        if let Some(error) = &error {
            self.journal.write(error);
            self.failures.push(format!("the step \"{name}\" failed: {error}"));
        }
        let details = json!({ "seconds": start.elapsed().as_secs_f64(), "error": error });
        self.conclude(name, if error.is_none() { "ok" } else { "failed" }, details);
        outcome.ok()
    }

    fn conclude(&mut self, name: &str, result: &str, mut details: Value) {
        self.show(&format!("{name:24}{result}"));
        (details["step"], details["result"]) = (json!(name), json!(result));
        self.results.push(details);
    }

    fn show(&mut self, line: &str) {
        self.journal.write(line);
        if !self.context.json && self.printed.is_ok() {
            self.printed = self.context.print(line);
        }
    }
}

/// An Ethernet port whose firmware refuses its addresses can still force loopback.
fn port_of(device: &Device, name: &DeviceName) -> verbs::Result<Port> {
    let port = device.port(name.port())?;
    if port.link_layer() == verbs::LinkLayer::InfiniBand {
        // No step needs its addresses, and answering for them would take QP1, which one does need.
        return Ok(port);
    }
    name.port_of(device).or_else(|error| {
        if error.kind() != ErrorKind::Refused || device.attributes().ports > 1 {
            return Err(error);
        }
        tracing::warn!("{error}");
        device.port(1)
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use ferrib::sim::{Fabric, LinkLayer, Profile, Testbed};
    use ferrib::verbs::runtime::Runtime;
    use ferrib_hca::mlx5::layout::Opcode;
    use ferrib_sim::internal::{FabricExt, Fault, ProfileExt, Status, When};

    use super::*;

    const REFUSAL: Fault = Fault::Refuse(Status::InternalError);
    const LINKED_ONLY: [&str; 3] = ["unreliable connection", "datagram", "QP1"];

    /// The names of the steps that failed, and of those that were skipped. The others passed.
    fn run(layer: LinkLayer, profile: Profile) -> [Vec<String>; 2] {
        // The program always has one. While a journal is the only subscriber, `tracing` lets another
        // test's thread, which has none, switch a line of the log off for the whole process.
        _ = tracing::subscriber::set_global_default(tracing_subscriber::registry());
        let fabric = Fabric::builder().layer(layer).runtime(Runtime::virtual_time(1));
        let testbed = Testbed::on(fabric.build().unwrap()).unwrap();
        let fabric = testbed.fabric();
        let monitor = profile.monitor();
        let bus = Arc::new(fabric.adapter("a", profile).unwrap());
        let name = "sim:lab/a".parse().unwrap();
        let open = || ferrib::verbs::internal::open(bus, fabric.runtime().clone());
        let wait_active = |port: &Port| Ok(port.wait_active(Duration::from_secs(5)).map(drop)?);
        let context = Context::new(true, None, Duration::ZERO).unwrap();
        let journal = Journal::new(None).unwrap();
        let mut steps = Steps::new(&context, &journal);
        journal.record(|| steps.run_all(&name, open, wait_active));
        assert_eq!((steps.results.len(), monitor.verdicts()), (15, Vec::new()));
        ["failed", "skipped"].map(|result| {
            let ended_so = |step: &&Value| step["result"].as_str().unwrap().starts_with(result);
            let names = steps.results.iter().filter(ended_so).map(|step| &step["step"]);
            names.map(|name| name.as_str().unwrap().to_owned()).collect()
        })
    }

    fn failing_at(fault: Fault, opcode: Opcode) -> Profile {
        let profile = Profile::default();
        profile.monitor().inject(fault, When::Opcode(opcode.0));
        profile
    }

    #[test]
    fn a_card_with_no_link_moves_data_by_forced_loopback() {
        for layer in [LinkLayer::InfiniBand, LinkLayer::Ethernet] {
            let [failed, skipped] =
                run(layer, Profile::default().slow_link(Duration::from_secs(3600)));
            assert_eq!(failed, ["link"]);
            assert_eq!(skipped, LINKED_ONLY);
        }
    }

    #[test]
    fn the_steps_after_a_failure_or_a_warning_still_run() {
        for (profile, step) in [
            (failing_at(REFUSAL, Opcode::CREATE_QP), "queues"),
            (failing_at(REFUSAL, Opcode::CREATE_RMP), "shared receive queue"),
            (Profile::default().refuses_optional_commands(true), "boot"),
        ] {
            assert_eq!(run(LinkLayer::InfiniBand, profile), [vec![step], vec![]]);
        }
    }

    #[test]
    fn an_ethernet_port_without_a_raw_queue_still_moves_data() {
        let [failed, skipped] = run(LinkLayer::Ethernet, failing_at(REFUSAL, Opcode::CREATE_TIR));
        assert_eq!(failed, ["boot", "link"]);
        assert_eq!(skipped, LINKED_ONLY);
    }

    #[test]
    fn the_steps_after_the_death_of_the_device_are_skipped() {
        let [failed, skipped] =
            run(LinkLayer::InfiniBand, failing_at(Fault::Fatal, Opcode::CREATE_RMP));
        assert_eq!(failed, ["shared receive queue", "teardown"]);
        assert_eq!(skipped, [&LINKED_ONLY[..], &["flush"]].concat());
    }
}
