//! The errors of a taker as a whole, and of one job. Each text names the cause and, where there is one, the fix.

use space_model::Invalid;
use space_model::units::format_size;
use std::fmt::Display;
use std::io;

/// Why a taker cannot start or go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The site is set up wrongly: its file, an option or its network.
    #[error("{0}")]
    Site(String),
    /// This machine's folders, accounts, ports or programs cannot be used.
    #[error(transparent)]
    Host(#[from] io::Error),
    /// The batch system does not answer, or refuses or loses a batch job.
    #[error("{0}")]
    Batch(String),
    #[error(transparent)]
    Server(#[from] space_client::Error),
}

impl Error {
    pub(crate) fn site(cause: impl Display) -> Self {
        Self::Site(cause.to_string())
    }
}

/// Why a job cannot be started, or its files cannot be staged. The text is for the job's owner.
///
/// The taker repeats only what is `Transient`. It reports all others as a failure to start or to stage, which the server may try
/// at another site.
#[derive(Debug, thiserror::Error)]
pub enum JobError {
    /// The job's description cannot be carried out.
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// This site does not allow or support what the job asks for. Another may.
    #[error("{0}")]
    NotAllowed(String),
    /// A transfer has failed, and is worth another try.
    #[error("{0}")]
    Transient(String),
    /// A transfer has failed for good.
    #[error("{0}")]
    Transfer(String),
    /// A file on this machine cannot be used, or lies where staging may not go.
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the job was ended")]
    Ended,
}

impl JobError {
    pub fn invalid(cause: impl Display) -> Self {
        Self::Invalid(Invalid(cause.to_string()))
    }

    pub fn transient(cause: impl Display) -> Self {
        Self::Transient(cause.to_string())
    }

    pub fn transfer(cause: impl Display) -> Self {
        Self::Transfer(cause.to_string())
    }

    pub fn too_large(most_bytes: u64) -> Self {
        Self::NotAllowed(format!("it passes this site's limit of {} for a file", format_size(most_bytes)))
    }
}

/// Says more about an error, and keeps its kind.
pub trait Context<E> {
    fn context(self, text: impl FnOnce(&E) -> String) -> Self;
}

impl<T> Context<io::Error> for io::Result<T> {
    fn context(self, text: impl FnOnce(&io::Error) -> String) -> Self {
        self.map_err(|error| io::Error::new(error.kind(), text(&error)))
    }
}

impl<T> Context<JobError> for Result<T, JobError> {
    fn context(self, text: impl FnOnce(&JobError) -> String) -> Self {
        self.map_err(|error| match (text(&error), error) {
            (text, JobError::Invalid(_)) => Invalid(text).into(),
            (text, JobError::NotAllowed(_)) => JobError::NotAllowed(text),
            (text, JobError::Transient(_)) => JobError::Transient(text),
            (text, JobError::Transfer(_)) => JobError::Transfer(text),
            (text, JobError::Io(error)) => io::Error::new(error.kind(), text).into(),
            (_, JobError::Ended) => JobError::Ended,
        })
    }
}
