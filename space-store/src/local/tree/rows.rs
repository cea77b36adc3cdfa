//! Defines how a tree's rows are read, whether through sled or straight from its files.

use bytes::Bytes;
use std::io;

/// Receives a row's key and value, and returns whether to continue.
pub type Visitor<'a> = dyn FnMut(&[u8], &[u8]) -> io::Result<bool> + 'a;

/// The rows of a tree.
pub trait Rows {
    fn row(&self, key: &[u8]) -> io::Result<Option<Bytes>>;

    /// Visits the rows from a key on, in order, for as long as `visit` returns true.
    fn each_from(&self, first: &[u8], visit: &mut Visitor<'_>) -> io::Result<()>;

    /// Whether a record with a missing part counts as absent. Otherwise it is an error.
    fn is_lenient(&self) -> bool {
        false
    }
}
