//! Tells damage from other failures of sled and its files.

use space_core::error::{Error, Kind, damaged};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

pub fn is_damage(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof)
}

/// Whether a read error counts as damage to the file. Lacking permission, descriptors or memory does not.
pub fn is_file_damage(error: &io::Error) -> bool {
    use rustix::io::Errno;
    let own = [Errno::ACCESS, Errno::PERM, Errno::MFILE, Errno::NFILE, Errno::NOMEM];
    Errno::from_io_error(error).is_none_or(|errno| !own.contains(&errno))
}

pub fn failure(folder: &Path, error: &io::Error) -> Error {
    // sled prefixes each cause with its source location, which is dropped here.
    let text = error.to_string();
    let cause = text.rsplit(" -> ").next().unwrap_or_default();
    match is_damage(error) {
        false => Kind::Stuck.because(format!("storage error in {}: {cause}", folder.display())),
        true if cause.contains(&*folder.to_string_lossy()) => damaged(cause),
        true => damaged(format_args!("{cause} in {}", folder.display())),
    }
}

/// Turns a panic into an error, since sled panics on some kinds of damage.
pub fn catch<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let fault = |panic: Box<dyn std::any::Any + Send>| {
        // sled forgets why its background thread has failed, such as a full disk, and later panics on finding it gone.
        if panic.downcast_ref::<String>().is_some_and(|message| message.contains("log to compact to worker"))
        {
            return Err(io::Error::other("sled could not compact its metadata"));
        }
        Err(io::Error::new(io::ErrorKind::InvalidData, "sled cannot use what it finds"))
    };
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(fault)
}
