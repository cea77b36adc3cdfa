//! A batch is appended page by page, unseen, and published by one record.

mod draft;
mod growth;
mod page;
mod publish;
mod upload;

pub use draft::Drafts;
pub(super) use page::PageInfo;
pub use page::PreparedPage;
pub use upload::Upload;
