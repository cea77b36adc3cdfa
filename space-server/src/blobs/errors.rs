//! Words the errors of the file store.

use space_core::error::{Error, Kind, Result};
use std::io;

pub fn failure(error: io::Error) -> Error {
    tracing::error!("storage error in the file store: {error}");
    Kind::Files.because(format!("storage error in the server's file store: {error}"))
}

/// The error for a missing file, and also for one that the caller may not read.
pub fn no_file(hash: &str) -> Error {
    Kind::NotFound.because(format!("there is no file {hash} that you may read; upload it first"))
}

pub fn unless_missing<T>(result: io::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some).map_err(failure),
    }
}
