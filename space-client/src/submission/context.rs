//! Holds what a submission would otherwise take from its process: a folder, standard input, and a place for warnings.

use crate::error::{ErrorContext, Result};
use space_model::invalid;
use std::borrow::Cow;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

/// A message for the user that does not stop a submission.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Notice {
    /// Something is probably a mistake, such as a sweep whose values the command does not use.
    Warning(String),
    /// A decision that the user should know of, such as the environment that the jobs run in.
    Note(String),
}

/// Where a submission finds its files and standard input, and where its notices go. Clones share the last two.
#[derive(Clone)]
pub struct Context {
    folder: PathBuf,
    /// The input is taken out by its first reader.
    stdin: Option<Arc<Mutex<Option<Input>>>>,
    on_notice: Arc<dyn Fn(Notice) + Send + Sync>,
    /// The jobs also get files from earlier steps, so a file that is missing here may be no mistake.
    pub(super) has_step_inputs: bool,
}

/// An open file, or standard input.
pub(super) enum Input {
    /// A regular file, which can be read twice.
    File(File),
    /// A pipe, a device or any other reader, which may never end.
    Stream(Box<dyn Read + Send>),
}

impl From<File> for Input {
    fn from(file: File) -> Self {
        let is_regular = file.metadata().is_ok_and(|metadata| metadata.is_file());
        if is_regular { Self::File(file) } else { Self::Stream(Box::new(file)) }
    }
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::File(file) => file.read(buffer),
            Self::Stream(stream) => stream.read(buffer),
        }
    }
}

/// What messages call an input: its path, or "standard input" for `-`.
pub fn input_name(path: &Path) -> Cow<'_, str> {
    if path == "-" { "standard input".into() } else { path.to_string_lossy() }
}

impl Context {
    /// Relative paths start from `folder`. Give an absolute path to be independent of the process's working directory.
    /// There is no standard input yet, and notices go to the `tracing` log.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        let log = |notice| match notice {
            Notice::Warning(text) => tracing::warn!("{text}"),
            Notice::Note(text) => tracing::info!("{text}"),
        };
        Self { folder: folder.into(), stdin: None, on_notice: Arc::new(log), has_step_inputs: false }
    }

    /// Sets what the file name `-` reads. Only one option can read it.
    pub fn stdin(self, input: impl Read + Send + 'static) -> Self {
        self.with_stdin(Input::Stream(Box::new(input)))
    }

    /// Like [`Self::stdin`], but a regular file is not held to the size limit for streams.
    pub fn stdin_file(self, file: File) -> Self {
        self.with_stdin(file.into())
    }

    fn with_stdin(self, input: Input) -> Self {
        Self { stdin: Some(Arc::new(Mutex::new(Some(input)))), ..self }
    }

    /// Calls `handler` with each notice as it arises.
    pub fn on_notice(self, handler: impl Fn(Notice) + Send + Sync + 'static) -> Self {
        Self { on_notice: Arc::new(handler), ..self }
    }

    /// Opens a file, or standard input for `-`.
    pub fn open(&self, path: &Path) -> Result<Box<dyn Read + Send>> {
        Ok(Box::new(self.input(path)?))
    }

    pub(super) fn input(&self, path: &Path) -> Result<Input> {
        if path != "-" {
            return Ok(File::open(self.locate(path)).within(path.display())?.into());
        }
        let Some(stdin) = &self.stdin else {
            invalid!("there is no standard input to read for -; name a file, or give the context one")
        };
        match stdin.lock().unwrap_or_else(PoisonError::into_inner).take() {
            Some(input) => Ok(input),
            None => invalid!("standard input can be read only once; give - to one option"),
        }
    }

    /// Whether the input is a pipe, or a standard input that is no regular file. Nothing is opened.
    pub(super) fn is_pipe(&self, path: &Path) -> bool {
        if path != "-" {
            return self.locate(path).metadata().is_ok_and(|found| found.file_type().is_fifo());
        }
        let stdin = self.stdin.as_ref().map(|stdin| stdin.lock().unwrap_or_else(PoisonError::into_inner));
        stdin.is_some_and(|stdin| matches!(*stdin, Some(Input::Stream(_))))
    }

    /// Where a path that the user wrote lies on disk. Every access to a user's file goes through here, while names and messages
    /// use the path as it was written. An empty path still names nothing.
    pub(super) fn locate(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        if path.as_os_str().is_empty() { PathBuf::new() } else { self.folder.join(path) }
    }

    /// The folder's absolute path without links, for jobs that run in it.
    pub(super) fn real_folder(&self) -> io::Result<PathBuf> {
        self.locate(".").canonicalize()
    }

    /// The same context, with relative paths that start from `folder`.
    pub(super) fn in_folder(&self, folder: &Path) -> Self {
        Self { folder: self.folder.join(folder), ..self.clone() }
    }

    pub(super) fn warn(&self, text: impl Display) {
        (self.on_notice)(Notice::Warning(text.to_string()));
    }

    pub(super) fn note(&self, text: impl Display) {
        (self.on_notice)(Notice::Note(text.to_string()));
    }
}
