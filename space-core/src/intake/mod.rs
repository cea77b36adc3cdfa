//! Receives a batch page by page, keeps it invisible meanwhile, and publishes it with one record.

mod draft;
mod growth;
mod load;
mod page;
mod publish;
mod streams;
mod upload;

pub use draft::Drafts;
pub use growth::grow;
pub use streams::Streams;
pub use upload::Upload;
