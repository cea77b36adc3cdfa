//! Why a request was not carried out.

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
    /// The event log no longer reaches back that far.
    TooFarBehind,
    TooLarge,
    BadRange,
    /// A limit on concurrent work is reached; the same request may succeed later.
    Busy,
    /// A quota is used up, and comes free as the user's jobs or tuples go.
    OverQuota,
    /// The request cannot fit its user's quota until somebody acts.
    BeyondQuota,
    /// The request's body came too slowly.
    Stalled,
    Stopping,
    /// Something that the request needs is out of reach for now.
    Unavailable,
    /// The database cannot be reached, and a commit may or may not have happened.
    Lost,
    /// A later epoch has begun, and nothing was committed.
    Fenced,
    /// The store's disk has no room for this request, and nothing was changed.
    Full,
    /// The file store failed.
    Files,
    /// The store cannot be written to. The space is loaded anew once it can.
    Storage,
    /// The store failed in a way that only a new process gets over.
    Stuck,
    /// The store is damaged, or the server has a bug. It stops.
    Damaged,
}

/// A refusal or a failure. Its text names the cause and, where there is one, the fix.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{detail}")]
pub struct Error {
    pub(crate) kind: Kind,
    pub(crate) detail: String,
}

impl Kind {
    pub fn because(self, detail: impl Into<String>) -> Error {
        Error { kind: self, detail: detail.into() }
    }
}

impl Error {
    /// Whether the space's state can no longer be trusted.
    pub(crate) fn ends_owner(&self) -> bool {
        self.is_retryable() || matches!(self.kind, Kind::Stuck | Kind::Damaged)
    }

    /// Whether the store has failed in a way that this process can get over.
    pub(crate) fn is_retryable(&self) -> bool {
        matches!(self.kind, Kind::Storage | Kind::Lost | Kind::Fenced)
    }

    /// Whether the disk, the database or S3 failed, so that the program may do better when it is executed again.
    pub fn is_passing(&self) -> bool {
        self.is_retryable() || matches!(self.kind, Kind::Stuck | Kind::Unavailable)
    }

    /// Whether another server has the data folder.
    pub fn is_busy(&self) -> bool {
        self.kind == Kind::Busy
    }

    /// Whether stored data is not as it was written.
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
macro_rules! refuse {
    ($kind:ident, $($message:tt)*) => {
        return Err($crate::error::Kind::$kind.because(format!($($message)*)))
    };
}
pub(crate) use refuse;

/// The store holds something that this program would not have written.
pub fn damaged(what: impl std::fmt::Display) -> Error {
    Kind::Damaged.because(format!(
        "the store is damaged: {what}; restore a backup with `space-server restore`, or save what can be read of a data folder with `space-server check --salvage DIR`"
    ))
}
