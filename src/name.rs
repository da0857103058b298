//! The names of devices.

use ferrib_inet::ethernet::IpConfigExt;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use ferrib_files::directory::{check_private, run_directory_path};
use ferrib_hca::bus::Bus;
use ferrib_hca::ipc::Connection;
use ferrib_hca::vfio::{PciAddress, VfioBus};
use ferrib_verbs::internal::{Opener, OwnAddresses, services};
use ferrib_verbs::runtime::Runtime;
use ferrib_verbs::{Device, Error, IpConfig, Port, Result, internal};
use ferrib_wire::internal::escape;
use ferrib_wire::packet::LinkLayer;

const FORMS: &str = "name a PCI function such as 0000:03:00.0, or a software adapter as \
                     sim:FABRIC/NODE or sim:FABRIC";

/// How long a `ferrib up` has to answer. It may be booting a card.
const PATIENCE: Duration = Duration::from_secs(60);

/// The name of an adapter and one of its ports, as `--device` and `FERRIB_DEVICE` take it.
///
/// | Name | Meaning |
/// |---|---|
/// | `0000:03:00.0`, `03:00.0` | A PCI function that is bound to vfio-pci |
/// | `sim:FABRIC/NODE` | A software adapter on a running fabric. A node keeps its GUID |
/// | `sim:FABRIC` | The same, as a new node |
///
/// Options follow after commas, as in `03:00.0,ip=192.0.2.2/24,tos=104`. All but the first are the
/// [settings](IpConfig) of an Ethernet port. An InfiniBand port takes `ip` and `gateway`, and
/// answers for the addresses by IPoIB and ATS for as long as the [`Port`] or a clone lives.
///
/// | Option | Meaning |
/// |---|---|
/// | `port=N` | Another port than the first |
/// | `ip=ADDRESS/PREFIX` | An IPv4 or IPv6 address; may be repeated |
/// | `gateway=ADDRESS` | The router to other networks; one for each IP version |
/// | `mtu=BYTES` | The largest IP packet, by default 1500 |
/// | `vlan=N` | The VLAN of all frames |
/// | `tos=N` | The type of service, from 0 to 255 |
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceName {
    location: Location,
    options: Options,
}

/// Where an adapter is.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Location {
    Pci(PciAddress),
    Software { fabric: String, node: Option<String> },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Options {
    port: Option<u8>,
    addresses: Vec<(IpAddr, u8)>,
    gateways: Vec<IpAddr>,
    mtu: Option<u16>,
    vlan: Option<u16>,
    tos: Option<u8>,
}

impl DeviceName {
    /// The number of the port.
    pub fn port(&self) -> u8 {
        self.options.port.unwrap_or(1)
    }

    /// Does what [`open`](crate::open) does.
    pub fn open(&self) -> Result<Port> {
        self.open_within(PATIENCE)
    }
}

/// The parts of a [`DeviceName`], and the steps of opening it.
pub trait DeviceNameExt {
    /// The fabric of a software adapter, and its node if the name has one.
    fn software(&self) -> Option<(&str, Option<&str>)>;

    /// The name of the adapter alone, without options.
    fn adapter(&self) -> String;

    /// The name of the socket at which the adapter's owner listens, in the run directory.
    fn socket_name(&self) -> String;

    /// Connects to the `ferrib up` that holds the adapter, if one does. It has `patience` to answer.
    fn find_owner(&self, patience: Duration) -> Result<Option<Arc<Connection>>>;

    /// [`DeviceName::open`], with that patience.
    fn open_within(&self, patience: Duration) -> Result<Port>;

    /// Opens the adapter in this process.
    fn own(&self) -> Result<Port>;

    /// The bus that the name stands for.
    fn bus(&self, runtime: &Runtime) -> Result<Arc<dyn Bus>>;

    /// The port of an open `device` that the options choose, set up as they say.
    fn port_of(&self, device: &Device) -> Result<Port>;
}

impl DeviceNameExt for DeviceName {
    fn software(&self) -> Option<(&str, Option<&str>)> {
        match &self.location {
            Location::Pci(_) => None,
            Location::Software { fabric, node } => Some((fabric, node.as_deref())),
        }
    }

    fn adapter(&self) -> String {
        self.location.to_string()
    }

    fn socket_name(&self) -> String {
        format!("{}.up", self.adapter().replace('/', "+"))
    }

    fn find_owner(&self, patience: Duration) -> Result<Option<Arc<Connection>>> {
        let directory = run_directory_path();
        // An owner listens nowhere else, and whoever does may be another user.
        if check_private(&directory).is_err() {
            return Ok(None);
        }
        Connection::open(&directory.join(self.socket_name()), &self.adapter(), patience)
    }

    fn open_within(&self, patience: Duration) -> Result<Port> {
        match self.find_owner(patience)? {
            Some(owner) => internal::join(&owner, self.to_string(), self.port()),
            None => self.own(),
        }
    }

    fn own(&self) -> Result<Port> {
        let runtime = Runtime::system();
        self.port_of(&internal::open(self.bus(&runtime)?, runtime)?)
    }

    fn port_of(&self, device: &Device) -> Result<Port> {
        let port = device.port(self.port())?;
        let config = self.options.ip_config();
        let asked = self.options.has_ip_settings();
        let present = match port.link_layer() {
            LinkLayer::Ethernet => match internal::ip_config(&port) {
                None => return port.configure_ip(&config).map(|()| port),
                present => present,
            },
            LinkLayer::InfiniBand => {
                let own = if asked {
                    Some(self.options.start_ipoib(&port)?)
                } else {
                    OwnAddresses::of(&port)
                };
                own.map(|own| {
                    services::keep(&port, Arc::clone(&own));
                    own.config.clone()
                })
            }
        };
        // Whoever shares the device depends on its addresses.
        if asked && present.as_ref() != Some(&config) {
            let present = present.unwrap_or_default().options();
            let cure = "name it without IP options, or give them to whatever opens it first";
            return Err(Error::invalid(format_args!(
                "{port} has other IP settings, {present}; {cure}"
            )));
        }
        Ok(port)
    }

    fn bus(&self, runtime: &Runtime) -> Result<Arc<dyn Bus>> {
        match &self.location {
            Location::Pci(address) => Ok(Arc::new(VfioBus::open(*address).map_err(Error::system)?)),
            #[cfg(feature = "sim")]
            Location::Software { fabric, node } => {
                let profile = ferrib_sim::Profile::default();
                let adapter =
                    ferrib_sim::internal::Adapter::join(runtime, fabric, node.as_deref(), profile);
                Ok(Arc::new(adapter.map_err(Error::system)?))
            }
            #[cfg(not(feature = "sim"))]
            Location::Software { .. } => {
                _ = runtime;
                let cure = "build ferrib with its feature `sim`";
                Err(Error::unsupported(format_args!("{self} is a software adapter; {cure}")))
            }
        }
    }
}

/// How the owner of `ports` sets a port up for a client.
///
/// An Ethernet port keeps any settings that it has now. Otherwise a sole client's replace the last.
pub fn opener(ports: &[Port]) -> Box<Opener> {
    let ports = ports.to_vec();
    let is_set_up =
        |port: &&Port| internal::ip_config(port).is_some_and(|it| it != IpConfig::new());
    let fixed = Vec::from_iter(ports.iter().filter(is_set_up).map(Port::number));
    Box::new(move |name, is_alone| {
        let name: DeviceName = name.parse()?;
        let device = ports.first().ok_or_else(|| Error::invalid("no port is held"))?.device();
        let port = device.port(name.port())?;
        let config = name.options.ip_config();
        if name.options.has_ip_settings() {
            let may_change = is_alone() && !fixed.contains(&name.port());
            if may_change && internal::ip_config(&port).is_some_and(|present| present != config) {
                port.configure_ip(&config)?;
            }
        } else if port.link_layer() == LinkLayer::InfiniBand {
            // It must not keep another client's addresses.
            return Ok(port);
        }
        name.port_of(device)
    })
}

impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parts = text.split(',').map(str::trim);
        let parsed = Location::parse(parts.next().unwrap_or_default()).and_then(|location| {
            let mut options = Options::default();
            parts.filter(|part| !part.is_empty()).try_for_each(|part| options.take(part))?;
            options.ip_config().check().map_err(|error| error.to_string())?;
            Ok(Self { location, options })
        });
        parsed.map_err(|problem| {
            Error::invalid(format_args!("\"{}\" is no device: {problem}", escape(text.as_bytes())))
        })
    }
}

impl Location {
    fn parse(text: &str) -> Result<Self, String> {
        let software = text.split_once(':').filter(|(kind, _)| kind.eq_ignore_ascii_case("sim"));
        let Some((_, names)) = software else {
            return text.parse().map(Self::Pci).map_err(|_| FORMS.to_owned());
        };
        let (fabric, node) = names.split_once('/').map_or((names, None), |(a, b)| (a, Some(b)));
        if fabric.is_empty() || node == Some("") || names.contains(char::is_control) {
            return Err(FORMS.to_owned());
        }
        Ok(Self::Software { fabric: fabric.to_owned(), node: node.map(str::to_owned) })
    }
}

impl Options {
    fn take(&mut self, option: &str) -> Result<(), String> {
        let (key, value) = option.split_once('=').unwrap_or((option, ""));
        let (key, value) = (key.trim().to_ascii_lowercase(), value.trim());
        match key.as_str() {
            "port" => set(&mut self.port, &key, value, "a port's number, from 1"),
            "ip" => parse_network(value).map(|network| self.addresses.push(network)),
            "gateway" => parse(&key, value, "an IP address").map(|it| self.gateways.push(it)),
            "mtu" => set(&mut self.mtu, &key, value, "a number of bytes, such as 1500"),
            "vlan" => set(&mut self.vlan, &key, value, "a number from 1 to 4094"),
            "tos" => set(&mut self.tos, &key, value, "a number from 0 to 255"),
            _ => Err(format!(
                "\"{}\" is no option; there are port, ip, gateway, mtu, vlan and tos",
                escape(key.as_bytes())
            )),
        }
    }

    /// What answers for the addresses of an InfiniBand port. It may be there already.
    fn start_ipoib(&self, port: &Port) -> Result<Arc<OwnAddresses>> {
        let start = || {
            if self.mtu.is_some() || self.vlan.is_some() || self.tos.is_some() {
                let problem =
                    "its link layer is InfiniBand, and mtu=, vlan= and tos= are for Ethernet";
                return Err(Error::unsupported(problem));
            }
            ferrib_ipoib::internal::answer_for(
                port,
                self.ip_config(),
                &self.addresses,
                &self.gateways,
            )
        };
        services::shared(port.device(), port.number(), start)
            .map_err(|error| error.during(format_args!("setting up {port}")))
    }

    fn has_ip_settings(&self) -> bool {
        *self != Self { port: self.port, ..Self::default() }
    }

    fn ip_config(&self) -> IpConfig {
        let address = |config: IpConfig, &(ip, prefix_len)| config.address(ip, prefix_len);
        let config = self.addresses.iter().fold(IpConfig::new(), address);
        let config = self.gateways.iter().copied().fold(config, IpConfig::gateway);
        let config = self.mtu.into_iter().fold(config, IpConfig::mtu);
        let config = self.vlan.into_iter().fold(config, IpConfig::vlan);
        self.tos.into_iter().fold(config, IpConfig::tos)
    }
}

fn parse_network(value: &str) -> Result<(IpAddr, u8), String> {
    let expected = "an address and the length of its prefix, such as 192.0.2.2/24";
    let (address, prefix_len) = value.split_once('/').unwrap_or((value, ""));
    Ok((parse("ip", address, expected)?, parse("ip", prefix_len, expected)?))
}

fn parse<T: FromStr>(key: &str, value: &str, expected: &str) -> Result<T, String> {
    value.parse().map_err(|_| format!("{key}= takes {expected}"))
}

fn set<T: FromStr>(
    option: &mut Option<T>,
    key: &str,
    value: &str,
    expected: &str,
) -> Result<(), String> {
    let value = parse(key, value, expected)?;
    option.replace(value).map_or(Ok(()), |_| Err(format!("{key}= is given twice")))
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pci(address) => address.fmt(f),
            Self::Software { fabric, node } => {
                write!(f, "sim:{}", escape(fabric.as_bytes()))?;
                node.iter().try_for_each(|node| write!(f, "/{}", escape(node.as_bytes())))
            }
        }
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.location.fmt(f)?;
        let Options { port, addresses, gateways, mtu, vlan, tos } = &self.options;
        port.iter().try_for_each(|port| write!(f, ",port={port}"))?;
        addresses.iter().try_for_each(|(ip, prefix_len)| write!(f, ",ip={ip}/{prefix_len}"))?;
        gateways.iter().try_for_each(|gateway| write!(f, ",gateway={gateway}"))?;
        mtu.iter().try_for_each(|mtu| write!(f, ",mtu={mtu}"))?;
        vlan.iter().try_for_each(|vlan| write!(f, ",vlan={vlan}"))?;
        tos.iter().try_for_each(|tos| write!(f, ",tos={tos}"))
    }
}

#[cfg(test)]
mod tests {
    use ferrib_fuzz as fuzz;

    use super::{DeviceName, DeviceNameExt};

    fn fuzz_name(input: &[u8]) {
        let shown = match String::from_utf8_lossy(input).parse::<DeviceName>() {
            Ok(name) => {
                fuzz::reached(if name.software().is_some() { "software" } else { "PCI" });
                let shown = name.to_string();
                // What had to be escaped is for people to read.
                assert!(shown.contains('\\') || shown.parse() == Ok(name), "{shown}");
                shown
            }
            Err(error) => error.to_string(),
        };
        assert!(!shown.contains(char::is_control) && shown.len() < 200 + 24 * input.len());
    }

    #[test]
    fn fuzzed_names_print_safely_and_as_they_are_typed() {
        let samples = [
            "0000:03:00.0,port=2",
            "af:00.1,ip=192.0.2.2/24,gateway=192.0.2.1,mtu=9000",
            "sim:lab/a,ip=2001:db8::2/64,gateway=fe80::1,vlan=7,tos=104",
            "sim:lab",
            "sim:\0\0\0",
        ];
        fuzz::run(fuzz_name, &samples, 5000, &["software", "PCI"]);
    }

    #[test]
    fn names_are_taken_as_people_type_them() {
        for (typed, meant) in [
            ("03:00.0", "0000:03:00.0"),
            (" 0000:AF:00.1, Port = 2,\n", "0000:af:00.1,port=2"),
            ("sim:lab/a", "sim:lab/a"),
            ("SIM:lab", "sim:lab"),
            (
                "sim:lab,tos=104,ip=192.0.2.2/24,vlan=7,ip=2001:DB8::2/64,gateway=192.0.2.1,mtu=9000",
                "sim:lab,ip=192.0.2.2/24,ip=2001:db8::2/64,gateway=192.0.2.1,mtu=9000,vlan=7,tos=104",
            ),
        ] {
            assert_eq!(typed.parse::<DeviceName>().unwrap().to_string(), meant);
        }
    }

    #[test]
    fn a_bad_name_is_told_what_is_wrong() {
        for (typed, complaint) in [
            ("mlx5_0", "such as 0000:03:00.0"),
            ("", "such as 0000:03:00.0"),
            ("sim:", "sim:FABRIC/NODE"),
            ("sim:lab/", "sim:FABRIC/NODE"),
            ("03:00.0,prot=1", "\"prot\" is no option"),
            ("03:00.0,ip=192.0.2.2", "such as 192.0.2.2/24"),
            ("03:00.0,ip=192.0.2.2/24,gateway=10.0.0.1", "none of the port's networks"),
            ("03:00.0,tos=256", "from 0 to 255"),
            ("03:00.0,port=x", "port= takes"),
            ("03:00.0,port=1,port=2", "given twice"),
            ("\x1b[2J", "\\x1b[2J"),
        ] {
            let error = typed.parse::<DeviceName>().unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }
}
