//! The data that a taker leaves on disk for its successor, which may be a different version.
//!
//! All of it carries a format version. A taker reads every earlier format, and leaves data in a later format untouched.

mod heartbeat;
pub mod lasting;
pub mod site_folder;
pub mod spool;

use std::io;

/// The part of a record that every format has. It is read first, since the rest may have any shape.
#[derive(serde::Deserialize)]
pub struct Stamp {
    pub format: u32,
}

impl Stamp {
    pub fn check(self, what: impl std::fmt::Display, known: u32) -> io::Result<()> {
        let Self { format } = self;
        if format > known {
            return Err(io::Error::other(format!(
                "{what} has format {format}, which only a newer job-taker can read"
            )));
        }
        Ok(())
    }
}

/// A hash for the names of folders that a later taker must find. It must never change between versions.
pub fn fingerprint(text: &str) -> u64 {
    space_model::template::Path::ROOT.holding(text)
}
