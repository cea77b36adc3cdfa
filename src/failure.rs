//! Defines the programs' exit statuses and their error type.

use space_client::Error;
use std::fmt::Display;

pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    /// A job, a host or a check did not succeed.
    Failed = 1,
    Usage = 2,
    Server = 3,
    Timeout = 4,
    Interrupted = 130,
    /// The reader of our output has closed the pipe, as `head` does.
    PipeClosed = 141,
}

#[derive(Debug)]
pub struct Failure {
    pub exit: Exit,
    /// Empty if the error has already been printed.
    pub message: String,
}

impl Exit {
    pub fn because(self, message: impl Display) -> Failure {
        Failure { exit: self, message: message.to_string() }
    }
}

/// Sets the exit status without a message, for a command that has already printed its failures.
pub fn verdict(all_succeeded: bool) -> Result {
    if all_succeeded { Ok(()) } else { Err(Exit::Failed.because("")) }
}

/// The error for a command that needs the server, the taker or the scheduler, in a build that has none.
#[cfg(not(feature = "local"))]
pub fn needs_local_feature(what: &str) -> Failure {
    Exit::Usage.because(format_args!(
        "{what} needs the cargo feature \"local\", which this program was built without; build it without --no-default-features"
    ))
}

/// Returns early for bad usage or input, with a message built like `format!`.
macro_rules! usage {
    ($($message:tt)*) => {
        return Err($crate::failure::Exit::Usage.because(format!($($message)*)))
    };
}
pub(crate) use usage;

/// Names the file, or other place, that an error is about.
pub trait ErrorContext<T> {
    fn within(self, place: impl Display) -> Result<T>;
}

impl<T, E: Display> ErrorContext<T> for Result<T, E> {
    fn within(self, place: impl Display) -> Result<T> {
        self.map_err(|error| Exit::Usage.because(format_args!("{place}: {error}")))
    }
}

impl From<space_model::Invalid> for Failure {
    fn from(invalid: space_model::Invalid) -> Self {
        Exit::Usage.because(invalid)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::NoServer(_) | Error::Unreachable(_) => Exit::Server.because(format_args!(
                "{error}\nStart a server with `space-server`, name one with --access FILE, or run jobs without one: `space run --local …`"
            )),
            Error::Invalid(_) | Error::Local(_) => Exit::Usage.because(error),
            _ if matches!(error.status(), Some(400 | 413)) => Exit::Usage.because(error),
            _ => Exit::Server.because(error),
        }
    }
}

#[cfg(feature = "local")]
impl From<job_taker::Error> for Failure {
    fn from(error: job_taker::Error) -> Self {
        match error {
            job_taker::Error::Server(error) => Exit::Server.because(error),
            error => Exit::Usage.because(error),
        }
    }
}
