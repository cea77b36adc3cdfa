//! The data types and formats that Jobspace's programs share. This crate does no I/O.
//!
//! Only what `space-client` re-exports is stable, so depend on that crate instead.

pub mod expression;
pub mod id;
pub mod job;
pub mod jsdl;
pub mod limits;
pub mod list;
pub mod page;
pub mod service;
#[doc(hidden)]
pub mod slurm;
pub mod spec;
pub mod spreadsheet;
pub mod template;
pub mod text;
pub mod units;
pub mod wire;
pub mod workflow;
pub mod xml;

/// The namespace of envelopes, template conditions and JSDL extensions.
pub const NAMESPACE: &str = "urn:jobspace:1";

/// Input that cannot be used. The message names the cause and, where there is one, the fix.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// Returns early with an [`Invalid`] built like `format!`.
#[macro_export]
macro_rules! invalid {
    ($($message:tt)*) => {
        return Err($crate::Invalid(format!($($message)*)).into())
    };
}

impl Invalid {
    /// Prefixes the message with where the problem is, such as the name of a file.
    #[doc(hidden)]
    pub fn within(self, place: impl std::fmt::Display) -> Self {
        Self(format!("{place}: {}", self.0))
    }
}
