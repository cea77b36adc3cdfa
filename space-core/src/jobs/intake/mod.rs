//! Receives a batch page by page, keeps it invisible meanwhile, and publishes it with one record.

mod draft;
mod growth;
mod page;
mod publish;
mod upload;

pub use draft::Drafts;
pub(super) use page::PageInfo;
pub use page::PreparedPage;
pub use upload::Upload;
