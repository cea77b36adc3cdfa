//! Defines the server's error type, which says why a request was not carried out.

use space_model::Invalid;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Invalid,
    Unauthorized,
    /// The caller is known, and their role does not allow this.
    Forbidden,
    NotFound,
    MethodNotAllowed,
    Conflict,
    /// The lease is not current.
    StaleLease,
    /// The event log no longer holds the requested events.
    TooFarBehind,
    TooLarge,
    BadRange,
    /// A call of a service was queued, and has not succeeded.
    CallFailed,
    /// A limit on concurrent work is reached; the same request may succeed later.
    Busy,
    /// A quota is used up, but frees up as the user's jobs end or their tuples are taken.
    OverQuota,
    /// The request will not fit the user's quota by waiting. Somebody has to delete data, send less or raise the quota.
    BeyondQuota,
    /// The request's body came too slowly.
    Stalled,
    Stopping,
    /// Something that the request needs is temporarily unreachable.
    Unavailable,
    /// A file is on its way from the site that keeps it.
    InTransit,
    /// The database cannot be reached, and a commit may or may not have happened.
    Lost,
    /// A later epoch has begun, so this instance no longer owns the space. Nothing was committed.
    Fenced,
    /// The store's disk has no room for this request, and nothing was changed.
    Full,
    /// The file store failed.
    Files,
    /// A bug made this request fail. The spaces are not affected.
    Internal,
    /// The store cannot be written to. The space is reloaded once it can.
    Storage,
    /// The store failed in a way that only restarting the process can fix.
    Stuck,
    /// The store is damaged, or the server has a bug. The server stops.
    Damaged,
}

/// A refusal or a failure. Its text names the cause and, where there is one, the fix.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{detail}")]
pub struct Error {
    pub kind: Kind,
    pub detail: String,
}

impl Kind {
    pub fn because(self, detail: impl Into<String>) -> Error {
        Error { kind: self, detail: detail.into() }
    }
}

impl Error {
    /// Whether the space's state can no longer be trusted.
    pub fn invalidates_state(&self) -> bool {
        self.is_retryable() || matches!(self.kind, Kind::Stuck | Kind::Damaged)
    }

    /// Whether this is a store failure that the process can recover from without a restart.
    pub fn is_retryable(&self) -> bool {
        matches!(self.kind, Kind::Storage | Kind::Lost | Kind::Fenced)
    }

    /// Whether the disk, the database or S3 failed, so that restarting the program may help.
    pub fn may_work_after_restart(&self) -> bool {
        self.is_retryable() || matches!(self.kind, Kind::Stuck | Kind::Unavailable)
    }

    /// Whether another server is using the data folder.
    pub fn is_busy(&self) -> bool {
        self.kind == Kind::Busy
    }

    /// Whether stored data is corrupt.
    pub fn is_damage(&self) -> bool {
        self.kind == Kind::Damaged
    }
}

impl From<Invalid> for Error {
    fn from(invalid: Invalid) -> Self {
        Kind::Invalid.because(invalid.0)
    }
}

/// Returns early with an error of a [`Kind`], built like `format!`.
#[macro_export]
macro_rules! refuse {
    ($kind:ident, $($message:tt)*) => {
        return Err($crate::error::Kind::$kind.because(format!($($message)*)))
    };
}
pub use refuse;

/// The error for a store that holds something this program would not have written.
pub fn damaged(what: impl std::fmt::Display) -> Error {
    Kind::Damaged.because(format!(
        "the store is damaged: {what}; restore a backup with `space-server restore`, or save what can be read of a data folder with `space-server check --salvage DIR`"
    ))
}

pub fn stopping() -> Error {
    Kind::Stopping.because("the server is stopping; try again")
}
