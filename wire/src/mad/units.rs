//! Encoded quantities that several attributes share.

use std::fmt;
use std::time::Duration;

use crate::record::{Span, Value, copy_prefix};

/// A time of 4.096 µs × 2ⁿ, sent as the exponent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timeout(u8);

impl Timeout {
    const LARGEST: u8 = 31;

    /// The timeout with this exponent, or with 31 if it is larger.
    pub const fn new(exponent: u8) -> Self {
        Self(if exponent < Self::LARGEST { exponent } else { Self::LARGEST })
    }

    /// The shortest timeout that lasts for `duration`, or else the longest.
    pub fn at_least(duration: Duration) -> Self {
        let mut timeouts = (0..Self::LARGEST).map(Self);
        timeouts.find(|timeout| timeout.duration() >= duration).unwrap_or(Self(Self::LARGEST))
    }

    /// The exponent.
    pub const fn get(self) -> u8 {
        self.0
    }

    /// How long it lasts.
    pub const fn duration(self) -> Duration {
        Duration::from_nanos(4096 << self.0)
    }
}

crate::number_value!(Timeout: |n| Timeout::new(n as u8), |v| v.0.into(););

/// The speed of a path or a multicast group. The codes are in no order: compare [`Rate::mbps`].
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Rate(u8);

impl Rate {
    const FIRST_CODE: u8 = 2;
    const MBPS: [u32; 23] = [
        2_500, 10_000, 30_000, 5_000, 20_000, 40_000, 60_000, 80_000, 120_000, 14_000, 56_000,
        112_000, 168_000, 25_000, 100_000, 200_000, 300_000, 28_000, 50_000, 400_000, 600_000,
        800_000, 1_200_000,
    ];

    /// The rate with this code.
    pub const fn new(code: u8) -> Self {
        Self(code)
    }

    /// The fastest rate that is no faster than `mbps`, or else the slowest.
    pub fn at_most(mbps: u32) -> Self {
        let rates = (Self::FIRST_CODE..).zip(Self::MBPS);
        let best = rates.filter(|&(_, speed)| speed <= mbps).max_by_key(|&(_, speed)| speed);
        Self(best.map_or(Self::FIRST_CODE, |(code, _)| code))
    }

    /// The code on the wire.
    pub const fn get(self) -> u8 {
        self.0
    }

    /// Megabits a second, if the code is known.
    pub fn mbps(self) -> Option<u32> {
        Self::MBPS.get(usize::from(self.0.checked_sub(Self::FIRST_CODE)?)).copied()
    }
}

impl fmt::Debug for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rate({self})")
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.mbps() {
            Some(mbps) => write!(f, "{} Gb/s", f64::from(mbps) / 1000.0),
            None => write!(f, "rate code {}", self.0),
        }
    }
}

crate::number_value!(Rate: |n| Rate(n as u8), |v| v.0.into(););

/// A name in `N` bytes, padded with zeros. It may come from a peer, so it prints escaped.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Text<const N: usize>([u8; N]);

impl<const N: usize> Text<N> {
    /// The first `N` bytes of `text`.
    pub fn new(text: impl AsRef<[u8]>) -> Self {
        let mut bytes = [0; N];
        copy_prefix(&mut bytes, text.as_ref());
        Self(bytes)
    }

    /// The bytes before the first zero.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

impl<const N: usize> fmt::Display for Text<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&crate::internal::escape(self.as_bytes()))
    }
}

impl<const N: usize> fmt::Debug for Text<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}

impl<const N: usize> Value for Text<N> {
    fn read(bytes: &[u8], span: Span) -> Self {
        Self::new(&bytes[span.bytes()])
    }

    fn write(self, bytes: &mut [u8], span: Span) {
        copy_prefix(&mut bytes[span.bytes()], &self.0);
    }
}
