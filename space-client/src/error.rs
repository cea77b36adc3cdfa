//! Defines the client's error type, and classifies errors for retries.

use space_model::wire::Problem;
use std::fmt::Display;

/// The result of a call to a server.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The text names the cause and, where there is one, the fix.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No server is configured, or its access file cannot be read.
    #[error("{0}")]
    NoServer(String),
    /// The server did not answer, also after repeated tries. A change may or may not have been made.
    #[error("{0}")]
    Unreachable(String),
    /// The TLS handshake failed, because of a certificate or because the other side does not speak TLS.
    #[error("{0}")]
    Untrusted(String),
    /// The server, or a proxy in front of it, refused the request.
    #[error("{}", .0.detail)]
    Refused(Problem),
    /// The input cannot be used, and was not sent.
    #[error("{0}")]
    Invalid(String),
    /// A file on this machine cannot be read or written.
    #[error("{0}")]
    Local(String),
    /// The reply is not what a Jobspace server sends, or its bytes do not match their hash.
    #[error("{0}")]
    BadReply(String),
    /// A call of a service was queued, and its job has not succeeded.
    #[error("job {}: {}", .0.id, .0.reason.as_deref().unwrap_or("it has not succeeded"))]
    CallFailed(Box<crate::JobInfo>),
}

impl Error {
    /// The HTTP status of a refusal.
    pub fn status(&self) -> Option<u16> {
        match self {
            Self::Refused(problem) => Some(problem.status),
            _ => None,
        }
    }

    /// Whether the same call may succeed later.
    pub fn is_transient(&self) -> bool {
        match self {
            // Some proxies answer 404 while they have no server behind them.
            Self::Refused(problem) if !problem.is_ours() => {
                matches!(problem.status, 404 | 408 | 429 | 500..)
            }
            Self::Refused(problem) => {
                matches!(problem.status, 408 | 429 | 502..=504) && !problem.kind.ends_with(":beyond-quota")
            }
            error => matches!(error, Self::Unreachable(_)),
        }
    }

    /// Whether the server is waiting for a file from the site that keeps it.
    #[doc(hidden)]
    pub fn is_in_transit(&self) -> bool {
        matches!(self, Self::Refused(problem) if problem.kind.ends_with(":in-transit"))
    }

    /// True for proxy and TLS errors. They are specific to one URL and are not the server's answer, so another URL may work.
    pub fn is_specific_to_url(&self) -> bool {
        match self {
            // A 413 is final, since the request would be just as large on a retry.
            Self::Refused(problem) => !problem.is_ours() && problem.status != 413,
            error => matches!(error, Self::Untrusted(_)),
        }
    }

    /// How long the server asked the client to wait before retrying, capped at an hour.
    pub fn retry_after(&self) -> Option<std::time::Duration> {
        let Self::Refused(problem) = self else { return None };
        problem.retry_after_seconds.map(|seconds| std::time::Duration::from_secs(seconds.min(3600)))
    }
}

impl From<space_model::Invalid> for Error {
    fn from(invalid: space_model::Invalid) -> Self {
        Self::Invalid(invalid.0)
    }
}

/// Puts the file, or other place, that an error is about before its text. The kind of error stays.
pub(crate) trait ErrorContext<T> {
    fn within(self, place: impl Display) -> Result<T>;
}

impl<T> ErrorContext<T> for Result<T> {
    fn within(mut self, place: impl Display) -> Result<T> {
        if let Err(error) = &mut self {
            let (Error::NoServer(text)
            | Error::Unreachable(text)
            | Error::Untrusted(text)
            | Error::Refused(Problem { detail: text, .. })
            | Error::Invalid(text)
            | Error::Local(text)
            | Error::BadReply(text)) = error
            else {
                return self;
            };
            *text = format!("{place}: {text}");
        }
        self
    }
}

impl<T> ErrorContext<T> for Result<T, space_model::Invalid> {
    fn within(self, place: impl Display) -> Result<T> {
        self.map_err(|invalid| invalid.within(place).into())
    }
}

impl<T> ErrorContext<T> for std::io::Result<T> {
    fn within(self, place: impl Display) -> Result<T> {
        self.map_err(|error| Error::Local(format!("{place}: {error}")))
    }
}

impl<T> ErrorContext<T> for walkdir::Result<T> {
    fn within(self, place: impl Display) -> Result<T> {
        self.map_err(|error| Error::Local(format!("{place}: {error}")))
    }
}
