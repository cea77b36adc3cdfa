//! Bounds the work that one request does in a round.

/// The work that one slice may do. A unit is one check of a Bloom filter or an index entry.
pub struct Budget(usize);

impl Budget {
    /// One slice takes about a tenth of a millisecond, which is how long other requests may have to wait.
    pub fn slice() -> Self {
        Self::slices(1)
    }

    pub fn slices(count: usize) -> Self {
        Self(1500 * count)
    }

    /// Spends `units`, and returns whether any budget is left.
    pub fn spend(&mut self, units: usize) -> bool {
        self.0 = self.0.saturating_sub(units);
        self.0 > 0
    }

    /// Spends the cost of reading and parsing a document.
    pub fn spend_on_text(&mut self, bytes: usize) -> bool {
        self.spend(50 + bytes / 4)
    }
}
