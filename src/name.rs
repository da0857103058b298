//! The names of devices.

use std::fmt;
use std::str::FromStr;

use ferrib_hca::vfio::PciAddress;
use ferrib_verbs::{Error, Result};
use ferrib_wire::escape;

const FORMS: &str = "name a PCI function such as 0000:03:00.0, or a software adapter as \
                     sim:FABRIC/NODE or sim:FABRIC";

/// The name of an adapter and one of its ports, as `--device` and `FERRIB_DEVICE` take it.
///
/// | Name | Meaning |
/// |---|---|
/// | `0000:03:00.0`, `03:00.0` | A PCI function that is bound to vfio-pci |
/// | `sim:FABRIC/NODE` | A software adapter on a running fabric. A node keeps its GUID |
/// | `sim:FABRIC` | The same, as a new node |
///
/// Options follow after commas: `03:00.0,port=2` chooses another port than the first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceName {
    location: Location,
    options: Options,
}

/// Where an adapter is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Location {
    Pci(PciAddress),
    Software { fabric: String, node: Option<String> },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Options {
    port: Option<u8>,
}

impl DeviceName {
    /// The number of the port.
    pub fn port(&self) -> u8 {
        self.options.port.unwrap_or(1)
    }

    /// The fabric of a software adapter, and its node if the name has one.
    pub fn software(&self) -> Option<(&str, Option<&str>)> {
        match &self.location {
            Location::Pci(_) => None,
            Location::Software { fabric, node } => Some((fabric, node.as_deref())),
        }
    }

    /// The name of the adapter alone, without options.
    pub fn adapter(&self) -> String {
        self.location.to_string()
    }

    pub(crate) fn location(&self) -> &Location {
        &self.location
    }
}

impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parts = text.split(',').map(str::trim);
        let parsed = Location::parse(parts.next().unwrap_or_default()).and_then(|location| {
            let mut options = Options::default();
            parts.filter(|part| !part.is_empty()).try_for_each(|part| options.take(part))?;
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
        if fabric.is_empty() || node == Some("") {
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
            _ => Err(format!("\"{}\" is no option; there is only port", escape(key.as_bytes()))),
        }
    }
}

fn set<T: FromStr>(
    option: &mut Option<T>,
    key: &str,
    value: &str,
    expected: &str,
) -> Result<(), String> {
    let value = value.parse().map_err(|_| format!("{key}= takes {expected}"))?;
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
        self.options.port.iter().try_for_each(|port| write!(f, ",port={port}"))
    }
}

#[cfg(test)]
mod tests {
    use super::DeviceName;

    #[test]
    fn names_are_taken_as_people_type_them() {
        for (typed, meant) in [
            ("03:00.0", "0000:03:00.0"),
            (" 0000:AF:00.1, Port = 2,\n", "0000:af:00.1,port=2"),
            ("sim:lab/a", "sim:lab/a"),
            ("SIM:lab", "sim:lab"),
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
            ("03:00.0,port=x", "port= takes"),
            ("03:00.0,port=1,port=2", "given twice"),
            ("\x1b[2J", "\\x1b[2J"),
        ] {
            let error = typed.parse::<DeviceName>().unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }
}
