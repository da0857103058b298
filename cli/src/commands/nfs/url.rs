//! `nfs://ADDRESS[:PORT]/PATH`.

use std::ffi::OsString;
use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, PathBuf};

use clap::builder::{OsStringValueParser, TypedValueParser};

use crate::common::Result;

const FORM: &str = "write it as nfs://ADDRESS[:PORT]/PATH, with an IPv6 address in brackets";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    host: String,
    port: u16,
    pub path: PathBuf,
}

impl Url {
    /// A path need not be UTF-8.
    pub fn parser() -> impl TypedValueParser<Value = Self> {
        OsStringValueParser::new().try_map(|text| Self::parse(text.as_encoded_bytes()))
    }

    fn parse(text: &[u8]) -> Result<Self, &'static str> {
        let rest = text.strip_prefix(b"nfs://").ok_or(FORM)?;
        let (authority, path) =
            rest.split_at(rest.iter().position(|&it| it == b'/').unwrap_or(rest.len()));
        let authority = str::from_utf8(authority).map_err(|_| FORM)?;
        let (host, port) = match authority.rsplit_once(':').filter(|_| !authority.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok().filter(|&port| port != 0).ok_or(FORM)?),
            None => (authority, ferrib::nfs::PORT),
        };
        let is_name = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(address) if address.parse::<Ipv6Addr>().is_ok() => address,
            None if !host.is_empty() && host.bytes().all(is_name) => host,
            _ => return Err(FORM),
        };
        if path.contains(&b'?') {
            return Err("the URL takes no options after a ?; write %3F for one in a name");
        }
        let path =
            PathBuf::from(OsString::from_vec(decode(if path.is_empty() { b"/" } else { path })?));
        if path.components().any(|it| it == Component::ParentDir) {
            return Err("give the path without `..`");
        }
        Ok(Self { host: host.into(), port, path })
    }

    pub fn resolve(&self) -> Result<SocketAddr> {
        let Self { host, port, .. } = self;
        let found = (host.as_str(), *port).to_socket_addrs().ok().and_then(|mut all| all.next());
        Ok(found.ok_or_else(|| {
            format!("cannot resolve {host}; give the server's address on the fabric")
        })?)
    }
}

fn decode(mut text: &[u8]) -> Result<Vec<u8>, &'static str> {
    let mut bytes = Vec::new();
    while let Some(&byte) = text.split_off_first() {
        let mut digit = || {
            let digit = text.split_off_first().and_then(|&digit| char::from(digit).to_digit(16));
            digit.ok_or("a % starts two hexadecimal digits; write %25 for one in a name")
        };
        bytes.push(if byte == b'%' { (digit()? << 4 | digit()?) as u8 } else { byte });
    }
    Ok(bytes)
}

/// A name as it can stand in a URL.
pub fn encode(name: &[u8]) -> String {
    let encode = |&byte: &u8| match byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    name.iter().map(encode).collect()
}

#[cfg(test)]
mod tests {
    use super::{Url, decode, encode};

    const GOOD: [(&str, &str, &str); 4] = [
        ("nfs://192.0.2.1", "192.0.2.1:20049", "/"),
        ("nfs://192.0.2.1:7/a b/c%25%0a", "192.0.2.1:7", "/a b/c%\n"),
        ("nfs://[2001:db8::1]/x", "[2001:db8::1]:20049", "/x"),
        ("nfs://[2001:db8::1]:7/x:y", "[2001:db8::1]:7", "/x:y"),
    ];

    #[test]
    fn a_url_names_a_server_and_a_path() {
        for (text, server, path) in GOOD {
            let url = Url::parse(text.as_bytes()).unwrap();
            assert_eq!((url.resolve().unwrap(), url.path), (server.parse().unwrap(), path.into()));
        }
        let bad_paths = ["nfs://a/5%", "nfs://a/b/../c", "nfs://a/b?version=4"];
        for bad in ["a:/b", "nfs:///a", "nfs://a:0/", "nfs://::1/"].iter().chain(&bad_paths) {
            assert!(Url::parse(bad.as_bytes()).is_err(), "{bad}");
        }
    }

    #[test]
    fn fuzz_urls() {
        let target = |input: &[u8]| {
            assert_eq!(decode(encode(input).as_bytes()).unwrap(), input);
            if let Ok(url) = Url::parse(input) {
                ferrib_fuzz::reached("parsed");
                assert!(url.path.is_absolute() && url.host.bytes().all(|it| it.is_ascii_graphic()));
            }
        };
        ferrib_fuzz::run(target, &GOOD.map(|it| it.0), 2000, &["parsed"]);
    }
}
