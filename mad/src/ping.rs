//! Ping and system status, as `ibping` and `ibsysstat` speak them. Both need only QP1.

use std::sync::Arc;
use std::time::Duration;

use ferrib_verbs::internal::services;
use ferrib_wire::internal::escape;
use ferrib_wire::internal::vendor::{OPENIB_OUI, Sysstat};
use ferrib_wire::mad::{Class, Mad, Method, Status};

use crate::internal::{Context, PendingExt, Registration};
use crate::{Address, Claim, Error, MadPort, Message, Pending, Received, Result, Retry};

fn get(class: Class, attribute: u16) -> Mad {
    Mad::with_header(class, Method::GET, attribute).with_oui(OPENIB_OUI)
}

fn text_of(response: &Received) -> &[u8] {
    response.message().data().split(|&byte| byte == 0).next().unwrap_or_default()
}

/// Sends one ping, and gives the host name that comes back within `timeout`, escaped.
pub fn ping(port: &MadPort, to: &Address, timeout: Duration) -> Pending<String> {
    let response = port.request_with(to, get(Class::PING, 0), Retry::every(timeout, 1));
    response.map(|response| Ok(escape(text_of(&response?))))
}

/// Answers pings with this host's name, and system status requests with that and its CPUs.
///
/// All responders of a port are one, which stops when the last is dropped. An agent that is started
/// later for the same classes takes over from it. On an adapter that `ferrib up` holds, that answers.
#[derive(Clone, Debug)]
#[must_use = "dropping a responder stops it"]
pub struct Responder {
    _running: Arc<Running>,
}

#[derive(Debug)]
struct Running {
    _registration: Registration,
}

impl Responder {
    /// Starts to answer on `port`.
    pub fn start(port: &MadPort) -> Result<Self> {
        let make = || Ok::<_, Error>(Running::start(port));
        Ok(Self { _running: services::shared(port.port().device(), port.port().number(), make)? })
    }
}

impl Running {
    fn start(port: &MadPort) -> Self {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let name = read("/proc/sys/kernel/hostname");
        let domain = read("/proc/sys/kernel/domainname");
        let host = match domain.trim() {
            "" | "(none)" => name.trim().to_owned(),
            domain => format!("{}.{domain}", name.trim()),
        };
        let cpus = describe_cpus(&read("/proc/cpuinfo"));
        let agent = move |cx: &mut Context<'_>, request: Received| {
            cx.respond(&request, answer(request.mad(), &host, &cpus));
        };
        let claim = |class| Claim::vendor(class, OPENIB_OUI).methods([Method::GET]);
        let claims = vec![claim(Class::PING), claim(Class::SYSSTAT)];
        Self { _registration: port.add(port.unique_id(), claims, agent) }
    }
}

fn answer(request: &Mad, host: &str, cpus: &str) -> Message {
    let text = match (request.class(), Sysstat::new(request.attribute_id())) {
        (Class::PING, _) | (_, Sysstat::HOST) => host,
        (_, Sysstat::CPU) => cpus,
        (_, Sysstat::PING) => "",
        _ => return request.response(Status::UNSUPPORTED).into(),
    };
    let response = request.response(Status::OK);
    let text = [text.as_bytes(), &[0]].concat();
    match text.len() <= response.data().len() {
        true => response.with_data(&text).into(),
        false => Message::long(response, text),
    }
}

/// A line for each processor in the text of `/proc/cpuinfo`.
fn describe_cpus(cpuinfo: &str) -> String {
    let processors = cpuinfo.split("\n\n").filter(|block| block.starts_with("processor"));
    let lines = processors.enumerate().map(|(number, block)| {
        let value = |key| {
            let mut fields = block.lines().filter_map(|line| line.split_once(':'));
            fields.find(|(name, _)| name.trim() == key).map_or("unknown", |(_, value)| value.trim())
        };
        format!("cpu {number}: model {} MHZ {}\n", value("model name"), value("cpu MHz"))
    });
    lines.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_cpus_are_answered_by_rmpp() {
        let cpus = |count| describe_cpus(&"processor\t: 0\nmodel name\t: Z80\n\n".repeat(count));
        let ask = |count| answer(&get(Class::SYSSTAT, 0x12), "", &cpus(count));
        assert!(ask(1).data().starts_with(b"cpu 0: model Z80 MHZ unknown\n\0"));
        assert_eq!([ask(7).is_long(), ask(8).is_long()], [false, true]);
    }
}
