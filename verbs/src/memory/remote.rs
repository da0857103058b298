//! Naming a peer's memory.

/// A range of some node's memory, and the key that admits RDMA operations to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RemoteBuffer {
    address: u64,
    key: u32,
    len: u64,
}

impl RemoteBuffer {
    /// The size of [`to_bytes`](Self::to_bytes).
    pub const ENCODED_LEN: usize = 20;

    /// Names what a peer has offered.
    #[inline]
    pub const fn new(address: u64, key: u32, len: u64) -> Self {
        Self { address, key, len }
    }

    /// The first byte's address.
    #[inline]
    pub const fn address(&self) -> u64 {
        self.address
    }

    /// The R_Key.
    #[inline]
    pub const fn key(&self) -> u32 {
        self.key
    }

    /// The size in bytes.
    #[inline]
    pub const fn len(&self) -> u64 {
        self.len
    }

    /// Whether the range has no bytes.
    #[inline]
    pub const fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A part of the range, if it lies within it.
    #[inline]
    pub fn slice(&self, offset: u64, len: u64) -> Option<Self> {
        let address = self.address.checked_add(offset)?;
        (offset.checked_add(len)? <= self.len).then_some(Self { address, key: self.key, len })
    }

    /// The address, the key and the length, big-endian, to be sent to a peer.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        bytes[..8].copy_from_slice(&self.address.to_be_bytes());
        bytes[8..12].copy_from_slice(&self.key.to_be_bytes());
        bytes[12..].copy_from_slice(&self.len.to_be_bytes());
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote from the start of `bytes`, if they suffice.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (address, rest) = bytes.split_first_chunk()?;
        let (key, rest) = rest.split_first_chunk()?;
        let len = u64::from_be_bytes(*rest.first_chunk()?);
        Some(Self::new(u64::from_be_bytes(*address), u32::from_be_bytes(*key), len))
    }
}

#[cfg(test)]
mod tests {
    use super::RemoteBuffer;

    #[test]
    fn the_encoding_is_big_endian_address_key_length() {
        let remote = RemoteBuffer::new(0x0102, 0x0304, 0x0506);
        let bytes = [0, 0, 0, 0, 0, 0, 1, 2, 0, 0, 3, 4, 0, 0, 0, 0, 0, 0, 5, 6];
        assert_eq!(remote.to_bytes(), bytes);
        assert_eq!(RemoteBuffer::from_bytes(&bytes), Some(remote));
        assert_eq!(RemoteBuffer::from_bytes(&bytes[..19]), None);
    }

    #[test]
    fn a_slice_stays_within_the_range() {
        let remote = RemoteBuffer::new(100, 7, 10);
        assert_eq!(remote.slice(4, 6), Some(RemoteBuffer::new(104, 7, 6)));
        assert_eq!(remote.slice(4, 7), None);
        assert_eq!(remote.slice(1, u64::MAX), None);
    }
}
