//! The JSON messages of the REST interface.

mod access;
mod batches;
mod exchange;
mod health;
mod history;
mod services;
mod summaries;
mod tuples;

pub use access::*;
pub use batches::*;
pub use exchange::*;
pub use health::*;
pub use history::*;
pub use services::*;
pub use summaries::*;
pub use tuples::*;

pub const DEFAULT_SPACE: &str = "main";
pub const IDEMPOTENCY_KEY: &str = "idempotency-key";
/// The header with the creation time of the batch that a change is meant for.
pub const BATCH_CREATED: &str = "jobspace-batch-created";
pub const REQUEST_ID: &str = "x-request-id";

/// Declares a message. All its fields have defaults, so that client and server may be of different versions.
macro_rules! message {
    ($($(#[$meta:meta])* pub struct $name:ident { $($body:tt)* })*) => {$(
        #[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        $(#[$meta])*
        #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
        #[cfg_attr(not(feature = "programs"), non_exhaustive)]
        #[serde(default)]
        pub struct $name { $($body)* }
    )*};
}
pub(crate) use message;

message! {
    /// An RFC 9457 problem document.
    pub struct Problem {
        /// `urn:jobspace:problem:` followed by a word that programs can test.
        #[serde(rename = "type")]
        pub kind: String,
        pub title: String,
        pub status: u16,
        /// The cause and the fix.
        pub detail: String,
        /// How long to wait before the request is sent again, as in the header Retry-After.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub retry_after_seconds: Option<u64>,
    }

    /// A file in the server's store.
    pub struct StoredFile {
        pub hash: String,
        pub size: u64,
    }

    /// A list of hashes.
    pub struct Hashes {
        pub hashes: Vec<String>,
    }

    /// How much of an unfinished upload the server has.
    pub struct Received {
        pub size: u64,
    }

    /// A file or folder that the server stores under a name.
    pub struct Data {
        pub name: String,
        /// The `source` to use for it in a job's input.
        pub source: String,
        pub size: u64,
        /// The server sets this field.
        pub owner: String,
    }

    pub struct DataList {
        pub data: Vec<Data>,
    }
}

/// The server's default data folder, given the values of `XDG_DATA_HOME` and `HOME`.
pub fn default_data_folder(
    variable: impl Fn(&'static str) -> Option<std::ffi::OsString>,
) -> Option<std::path::PathBuf> {
    let folder = |name| variable(name).filter(|value| !value.is_empty()).map(std::path::PathBuf::from);
    Some(folder("XDG_DATA_HOME").or_else(|| Some(folder("HOME")?.join(".local/share")))?.join("jobspace"))
}

#[doc(hidden)]
impl Problem {
    const TYPES: &str = "urn:jobspace:problem:";

    pub fn type_named(word: &str) -> String {
        format!("{}{word}", Self::TYPES)
    }

    /// Whether one of our programs wrote it, and not a proxy.
    pub fn is_ours(&self) -> bool {
        self.kind.starts_with(Self::TYPES)
    }
}
