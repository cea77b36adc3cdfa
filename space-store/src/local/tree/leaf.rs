//! Decodes one of sled's leaves.

use bytes::{Buf, Bytes};

/// The rows with keys from `low` up to `high`, which is where the next leaf starts.
#[derive(Default)]
pub struct Leaf {
    pub low: Bytes,
    pub high: Option<Bytes>,
    pub rows: Vec<(Bytes, Bytes)>,
    /// The number of changes since the leaf was created.
    pub version: u64,
    /// The leaf's size in memory, in bytes.
    pub size: usize,
}

impl Leaf {
    /// sled writes leaves with bincode: numbers have eight bytes, and each string or list is prefixed with its length.
    pub fn decode(mut bytes: Bytes) -> Option<Self> {
        fn string(bytes: &mut Bytes) -> Option<Bytes> {
            let length = usize::try_from(bytes.try_get_u64_le().ok()?).ok()?;
            (length <= bytes.len()).then(|| bytes.split_to(length))
        }
        let (size, bytes) = (bytes.len(), &mut bytes);
        let low = string(bytes)?;
        let high = if bytes.try_get_u8().ok()? == 0 { None } else { Some(string(bytes)?) };
        let (_prefix_length, count) = (bytes.try_get_u64_le().ok()?, bytes.try_get_u64_le().ok()?);
        let rows = (0..count).map(|_| Some((string(bytes)?, string(bytes)?))).collect::<Option<_>>()?;
        let (_size_in_sled, version) = (bytes.try_get_u64_le().ok()?, bytes.try_get_u64_le().ok()?);
        bytes.is_empty().then_some(Self { low, high, rows, version, size })
    }
}
