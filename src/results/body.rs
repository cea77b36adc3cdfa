//! Reads, compares and writes the contents of a file that is being saved. This code blocks, so it runs under [`run_blocking`].

use crate::failure::{Exit, Result};
use space_client::{Client, Content, Error, hash_file};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

/// Runs work that blocks on the disk, and that may [`wait`] for the server.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| Err(Exit::Usage.because(error)))
}

pub fn wait<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Handle::current().block_on(future)
}

/// Why a file was not saved.
pub enum SaveError {
    /// A file with different contents is already at the target path.
    Differs(String),
    /// The target path cannot be written, though another path may work.
    Unwritable(String),
    /// The server has lost or damaged this file. Other files may be intact.
    Lost(String),
    Server(Error),
}

impl SaveError {
    pub fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Unwritable(format!("{}: {error}", path.display()))
    }
}

#[derive(Clone, Copy)]
pub enum Body<'a> {
    Bytes(&'a [u8]),
    /// A file on the server: its hash, and its size if known.
    Stored(&'a Client, &'a str, Option<u64>),
    File(&'a Path),
}

impl<'a> Body<'a> {
    pub fn of(client: &'a Client, content: &'a Content) -> Self {
        match &content.hash {
            Some(hash) => Self::Stored(client, hash, Some(content.size).filter(|size| *size > 0)),
            None => Self::Bytes(content.data.as_deref().unwrap_or_default()),
        }
    }

    /// Whether the file at `path`, which has this `size`, holds these bytes.
    pub fn is_in(self, path: &Path, size: u64) -> bool {
        let hash = |path| wait(hash_file(path)).ok().map(|file| file.hash);
        match self {
            Self::Bytes(bytes) => size == bytes.len() as u64 && fs::read(path).is_ok_and(|own| own == bytes),
            Self::Stored(_, wanted, known) => {
                known.is_none_or(|known| known == size) && hash(path).is_some_and(|own| own == wanted)
            }
            Self::File(other) => {
                other.metadata().is_ok_and(|other| other.len() == size)
                    && hash(path).is_some_and(|own| Some(own) == hash(other))
            }
        }
    }

    /// Writes the contents to `file`. `path` is used only in error messages.
    pub fn write(self, mut file: &File, path: &Path) -> Result<(), SaveError> {
        let (client, hash) = match self {
            Self::Bytes(bytes) => return file.write_all(bytes).map_err(SaveError::at(path)),
            Self::File(other) => {
                let copied = File::open(other).and_then(|mut other| io::copy(&mut other, &mut file));
                return copied.map(drop).map_err(SaveError::at(path));
            }
            Self::Stored(client, hash, _) => (client, hash),
        };
        let mut sink = tokio::fs::File::from_std(file.try_clone().map_err(SaveError::at(path))?);
        wait(client.download(hash, &mut sink)).map_err(|error| match &error {
            // The server's own message for a missing file is about job inputs, and would mislead here.
            Error::Refused(problem) if problem.is_ours() && problem.status == 404 => {
                SaveError::Lost("the server has lost it".into())
            }
            Error::Refused(problem) if problem.is_ours() && matches!(problem.status, 500 | 507) => {
                SaveError::Lost(error.to_string())
            }
            Error::BadReply(_) => SaveError::Lost(error.to_string()),
            Error::Local(_) => SaveError::Unwritable(format!("{}: {error}", path.display())),
            _ => SaveError::Server(error),
        })
    }
}
