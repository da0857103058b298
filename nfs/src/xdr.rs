//! The few types of XDR (RFC 4506) that RPC and NFS are made of.

use crate::Cause;

const CUT_OFF: Cause = Cause::Malformed("it ends too soon");

/// Appends XDR.
pub trait Emit {
    /// Bytes whose number the protocol fixes, with their padding.
    fn fixed(&mut self, bytes: &[u8]) -> &mut Self;

    fn words<const N: usize>(&mut self, values: &[u32; N]) -> &mut Self;

    #[inline]
    fn u32(&mut self, value: u32) -> &mut Self {
        self.words(&[value])
    }

    #[inline]
    fn u64(&mut self, value: u64) -> &mut Self {
        self.words(&[(value >> 32) as u32, value as u32])
    }

    fn opaque(&mut self, bytes: &[u8]) -> &mut Self {
        self.u32(bytes.len() as u32).fixed(bytes)
    }
}

impl Emit for Vec<u8> {
    #[inline]
    fn fixed(&mut self, bytes: &[u8]) -> &mut Self {
        self.extend_from_slice(bytes);
        if !bytes.len().is_multiple_of(4) {
            self.resize(self.len() + bytes.len().wrapping_neg() % 4, 0);
        }
        self
    }

    #[inline]
    fn words<const N: usize>(&mut self, values: &[u32; N]) -> &mut Self {
        self.extend_from_slice(values.map(u32::to_be_bytes).as_flattened());
        self
    }
}

/// Consumes XDR. It never panics, and allocates nothing for a length that a peer claims.
pub struct Parser<'a>(pub &'a [u8]);

impl<'a> Parser<'a> {
    /// `N` is a multiple of 4.
    pub fn fixed<const N: usize>(&mut self) -> Result<[u8; N], Cause> {
        let Some((bytes, rest)) = self.0.split_first_chunk() else { return Err(CUT_OFF) };
        self.0 = rest;
        Ok(*bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32, Cause> {
        self.fixed().map(u32::from_be_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64, Cause> {
        self.fixed().map(u64::from_be_bytes)
    }

    #[inline]
    pub fn bool(&mut self) -> Result<bool, Cause> {
        match self.u32()? {
            0 => Ok(false),
            1 => Ok(true),
            _ => Err(Cause::Malformed("a boolean is neither 0 nor 1")),
        }
    }

    pub fn opaque(&mut self) -> Result<&'a [u8], Cause> {
        let len = self.u32()? as usize;
        let split = len.checked_next_multiple_of(4).and_then(|at| self.0.split_at_checked(at));
        let Some((padded, rest)) = split else { return Err(CUT_OFF) };
        self.0 = rest;
        Ok(&padded[..len])
    }
}

/// Fails with `complaint` unless a reply is as it must be.
#[inline]
pub fn require(holds: bool, complaint: &'static str) -> Result<(), Cause> {
    if holds { Ok(()) } else { Err(Cause::Malformed(complaint)) }
}
