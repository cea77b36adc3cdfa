//! Why a request was not carried out.

use space_model::Invalid;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Invalid,
    Unauthorized,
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
    Stopping,
    /// The file store failed.
    Files,
    /// The store failed or is damaged. This ends the space's owner.
    Storage,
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
    Kind::Storage.because(format!("the store is damaged: {what}"))
}
